//! The counters of a verbs lane.

use std::fmt;

/// What a verbs lane has asked of its adapter, and what the processor has done for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaWork {
    /// Work requests: sends, RDMA writes and reads, atomics, and those that bind or invalidate a memory window.
    pub posts: u64,
    /// The sends and writes among them whose bytes went inside the request.
    pub inline_posts: u64,
    /// The calls that posted them.
    pub doorbells: u64,
    /// The completions that they asked for and got.
    pub completions: u64,
    /// Bytes that were copied into or out of the library's registered buffers.
    pub copied: u64,
    /// Bytes that went by RDMA write.
    pub written: u64,
    /// Bytes that came by RDMA read.
    pub read: u64,
    /// How often a region or a buffer was registered.
    pub registrations: u64,
    /// How often that failed, mostly for the locked-memory limit, so that the bytes were copied.
    pub refused_registrations: u64,
    /// How often a memory window was bound, to let the peer read one message.
    pub windows: u64,
    /// The atomics that the peer's adapter was asked to execute.
    pub atomics: u64,
    /// The queue pairs that were created.
    pub queue_pairs: u64,
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

impl RdmaWork {
    fn counters(&mut self) -> [(&'static str, &mut u64); 12] {
        [
            ("posts", &mut self.posts),
            ("inline_posts", &mut self.inline_posts),
            ("doorbells", &mut self.doorbells),
            ("completions", &mut self.completions),
            ("copied", &mut self.copied),
            ("written", &mut self.written),
            ("read", &mut self.read),
            ("registrations", &mut self.registrations),
            ("refused_registrations", &mut self.refused_registrations),
            ("windows", &mut self.windows),
            ("atomics", &mut self.atomics),
            ("queue_pairs", &mut self.queue_pairs),
        ]
    }

    pub(crate) fn plus(mut self, mut other: Self) -> Self {
        self.counters().into_iter().zip(other.counters()).for_each(|((_, sum), (_, part))| *sum += *part);
        Self { sent: self.sent + other.sent, received: self.received + other.received, ..self }
    }
}

impl fmt::Display for RdmaWork {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&{ *self }.counters().map(|(name, count)| format!("{name}={count}")).join(" "))
    }
}
