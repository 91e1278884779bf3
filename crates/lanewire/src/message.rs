//! Endpoints, envelopes, filters and statuses: where a message goes, which one a receive takes, and what
//! arrived.

use std::time::Duration;

use crate::redaction::{Redacted, impl_debug, impl_format};

/// A worker's connection to one peer worker. It is a plain identifier: copy it freely, and use it only with
/// the worker that returned it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint(u64);

impl Endpoint {
    /// Stands for "any source" in a filter and for "no peer" in an operation.
    pub(crate) const ANY: Self = Self(u64::MAX);

    /// `stamp` is unique in the process, so a stale endpoint, or one of another worker, never matches a live
    /// slot.
    pub(crate) const fn new(slot: usize, stamp: u32) -> Self {
        Self((stamp as u64) << 32 | slot as u64)
    }

    #[inline]
    pub(crate) fn slot(self) -> usize {
        self.0 as u32 as usize
    }

    /// The endpoint as a number, which means something only in this process.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`to_bits`](Self::to_bits). A worker refuses an endpoint that it has not given out.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits.min(Self::ANY.0 - 1))
    }
}

impl_format!(Debug for Endpoint, |self| "Endpoint({})", self.0 >> 32);

/// When a send counts as complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// The buffer may be reused. The message arrives unless this process is killed first.
    #[default]
    Local,
    /// The peer's worker has every byte.
    Delivered,
    /// A receive has matched the message, and has every byte.
    Matched,
}

/// How a tagged message is sent. A plain `u64` converts into an envelope with that tag.
///
/// ```
/// # use lanewire::Envelope;
/// let envelope = Envelope::tag(7).channel(2).data(99).synchronous();
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Envelope {
    pub(crate) tag: u64,
    pub(crate) data: Option<u64>,
    pub(crate) channel: u32,
    pub(crate) level: Level,
    pub(crate) timeout: Option<Duration>,
}

impl_debug!(Envelope, |self| { tag, data: Redacted(self.data), channel, level, timeout });

impl Envelope {
    /// A message with this tag, on channel 0.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { tag, data: None, channel: 0, level: Level::Local, timeout: None }
    }

    /// Sends on another channel. Each channel is a separate space of tags.
    #[inline]
    pub const fn channel(self, channel: u16) -> Self {
        Self { channel: channel as u32, ..self }
    }

    /// Adds 64 bits of user data, which are not matched on and appear in the receiver's [`Status`].
    #[inline]
    pub const fn data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Sets the completion level of the send.
    #[inline]
    pub const fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Completes only once a receive has matched the message: [`Level::Matched`].
    #[inline]
    pub const fn synchronous(self) -> Self {
        self.level(Level::Matched)
    }

    /// Fails the send with `TimedOut` if it has not completed in this time.
    #[inline]
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl From<u64> for Envelope {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// Which tagged messages a receive takes. A plain `u64` converts into a filter for that tag from any source.
///
/// ```
/// # use lanewire::Filter;
/// let upper_half_is_3 = Filter::tag(3 << 32).mask(0xffff_ffff << 32).channel(2);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Filter {
    pub(crate) pattern: Pattern,
    pub(crate) timeout: Option<Duration>,
}

impl Filter {
    /// Messages with exactly this tag, from any source, on channel 0.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { pattern: Pattern { tag, mask: u64::MAX, source: Endpoint::ANY, channel: 0 }, timeout: None }
    }

    /// Messages with any tag, from any source, on channel 0.
    #[inline]
    pub const fn any() -> Self {
        Self::tag(0).mask(0)
    }

    /// Compares only the bits of the tag that are set in `mask`.
    #[inline]
    pub const fn mask(mut self, mask: u64) -> Self {
        self.pattern.mask = mask;
        self
    }

    /// Takes messages from this peer only. The receive then fails if the peer fails.
    #[inline]
    pub const fn source(mut self, source: Endpoint) -> Self {
        self.pattern.source = source;
        self
    }

    /// Receives on another channel.
    #[inline]
    pub const fn channel(mut self, channel: u16) -> Self {
        self.pattern.channel = channel as u32;
        self
    }

    /// Fails the receive with `TimedOut` if it has not completed in this time. A message that it had matched stays
    /// for the next receive, unless it was too long for the buffer.
    #[inline]
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl From<u64> for Filter {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// The part of a filter that decides a match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub tag: u64,
    pub mask: u64,
    pub source: Endpoint,
    pub channel: u32,
}

impl Pattern {
    #[inline(always)]
    pub fn matches(&self, status: &Status) -> bool {
        (self.tag ^ status.tag) & self.mask == 0
            && self.channel == status.channel
            && (self.source == status.source || self.source == Endpoint::ANY)
    }
}

/// The result of a completed operation. For a receive or a probe, it has the message's source, tag and
/// length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub(crate) source: Endpoint,
    pub(crate) tag: u64,
    pub(crate) len: usize,
    pub(crate) data: u64,
    pub(crate) channel: u32,
    /// 0 or 1. A `bool` would leave padding, which the compiler copies in several small pieces.
    pub(crate) has_data: u32,
}

impl_debug!(Status, |self| { source, tag, len, data: Redacted(self.data()), channel });

impl Status {
    #[inline(always)]
    pub(crate) const fn of(source: Endpoint, len: usize) -> Self {
        Self { source, tag: 0, len, data: 0, channel: 0, has_data: 0 }
    }

    #[inline(always)]
    pub(crate) fn sent(to: Endpoint, envelope: &Envelope, len: usize) -> Self {
        let (data, has_data) = (envelope.data.unwrap_or(0), envelope.data.is_some().into());
        Self { source: to, tag: envelope.tag, len, data, channel: envelope.channel, has_data }
    }

    /// The peer at the other end: the sender of a received message.
    #[inline]
    pub fn source(&self) -> Endpoint {
        self.source
    }

    /// The message's whole tag.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The message's channel.
    #[inline]
    pub fn channel(&self) -> u16 {
        self.channel as u16
    }

    /// The 64 bits of user data, if the sender gave any.
    #[inline]
    pub fn data(&self) -> Option<u64> {
        (self.has_data != 0).then_some(self.data)
    }

    /// The message's length in bytes, not in elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the message has no payload.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// The outcome of a send that never waits. Back-pressure is a result, not an error.
///
/// No variant will be added, so a `match` needs no wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a full queue means that nothing was sent"]
pub enum Flow {
    /// The message was sent or copied, and the buffer may be reused.
    Accepted,
    /// The queue of copied messages to this peer is full. Nothing was sent: make progress and try again.
    Full,
}
