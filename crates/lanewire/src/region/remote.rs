//! The remote side of a put, a get or an atomic, and how the operation completes.

use std::{sync::Arc, time::Duration};

use super::{Key, LocalCounter};
use crate::{
    error::{Error, Result},
    memory::{Layout, Span},
    message::{Endpoint, Envelope, Level},
    redaction::impl_debug,
    wire::access::TargetLayout,
};

/// The target of a put, a get or an atomic in a peer's memory, and how the operation completes. Offsets are
/// in bytes from the start of the key's range.
///
/// ```
/// # use lanewire::{Layout, Level, Remote};
/// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
/// # let (peer, key) = (worker.connect(&worker.address())?, lanewire::Key::default());
/// let at_64 = Remote::at(peer, key, 64).level(Level::Local);
/// let column = Remote::laid_out(peer, key, Layout::strided(0, 8, &[(4, 64)])?)?;
/// let two_pages = Remote::pages(peer, [(key, 8192, 4096), (key, 0, 4096)])?.notice(7);
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Remote {
    pub(crate) peer: Endpoint,
    pub(crate) key: Key,
    pub(crate) offset: usize,
    /// A non-contiguous target. If set, it replaces `key` and `offset`.
    pub(crate) shape: Option<Arc<TargetLayout>>,
    pub(crate) local: Option<Layout>,
    pub(crate) counter: Option<(Key, usize)>,
    pub(crate) local_counter: Option<LocalCounter>,
    pub(crate) notice: Option<Envelope>,
    pub(crate) level: Level,
    pub(crate) timeout: Option<Duration>,
}

impl Remote {
    /// The most pages or blocks that one transfer can have at its target.
    pub const MAX_PAGES: usize = TargetLayout::MAX_BLOCKS;

    /// A contiguous target that starts at `offset`, and is as long as the local side.
    #[inline(always)]
    pub const fn at(peer: Endpoint, key: Key, offset: usize) -> Self {
        Self {
            peer,
            key,
            offset,
            shape: None,
            local: None,
            counter: None,
            local_counter: None,
            notice: None,
            level: Level::Delivered,
            timeout: None,
        }
    }

    /// A target whose bytes a layout selects. The local side must have the same length.
    pub fn laid_out(peer: Endpoint, key: Key, layout: Layout) -> Result<Self> {
        Self::of_parts(peer, vec![(key, layout)])
    }

    /// A table of `(key, offset, length)` pages, in one or several of the peer's regions.
    pub fn pages(peer: Endpoint, pages: impl IntoIterator<Item = (Key, usize, usize)>) -> Result<Self> {
        let pages: Vec<_> = pages.into_iter().take(Self::MAX_PAGES + 1).collect();
        if pages.len() > Self::MAX_PAGES {
            return Err(TargetLayout::too_many_blocks());
        }
        let part = |run: &[(Key, usize, usize)]| {
            Ok((run[0].0, Layout::blocks(run.iter().map(|page| (page.1, page.2)))?))
        };
        Self::of_parts(peer, pages.chunk_by(|a, b| a.0 == b.0).map(part).collect::<Result<_>>()?)
    }

    fn of_parts(peer: Endpoint, parts: Vec<(Key, Layout)>) -> Result<Self> {
        let parts = parts.into_iter().map(|(key, layout)| (key.to_bits(), layout)).collect();
        Ok(Self { shape: Some(Arc::new(TargetLayout::new(parts)?)), ..Self::at(peer, Key::default(), 0) })
    }

    /// The same target at another peer.
    pub fn peer(mut self, peer: Endpoint) -> Self {
        self.peer = peer;
        self
    }

    /// Uses only the bytes of the local buffer that this layout selects.
    pub fn local(mut self, layout: Layout) -> Self {
        self.local = Some(layout);
        self
    }

    /// Makes a put advance the peer's [`Counter`](crate::Counter) with this key, by the number of bytes that
    /// have arrived.
    #[inline]
    pub fn counter(mut self, key: Key) -> Self {
        self.counter = Some((key, 0));
        self
    }

    /// Makes a put send an empty tagged message once its bytes have arrived. A put that fails sends none.
    #[inline]
    pub fn notice(mut self, envelope: impl Into<Envelope>) -> Self {
        self.notice = Some(envelope.into());
        self
    }

    /// Sets the completion level of a put. The default is [`Level::Delivered`]: its bytes have arrived. At
    /// [`Level::Local`] it may complete as soon as its buffer can be reused, and the next
    /// [`flush`](crate::Worker::flush) then reports any error. Puts are not matched, so [`Level::Matched`]
    /// counts as `Delivered`.
    #[inline]
    pub fn level(mut self, level: Level) -> Self {
        self.level = level.min(Level::Delivered);
        self
    }

    /// Fails the operation with `TimedOut` if it has not completed in this time. It may still take effect.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Whether both sides are contiguous, and there is no counter or notice.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.shape.is_none()
            && self.local.is_none()
            && self.counter.is_none()
            && self.local_counter.is_none()
            && self.notice.is_none()
    }

    /// Applies the local layout to `buffer`, and checks that both sides have the same length.
    #[inline]
    pub(crate) fn select(&self, buffer: Span) -> Result<Span> {
        let local = match &self.local {
            Some(layout) => buffer.select(layout)?,
            None => buffer,
        };
        match &self.shape {
            Some(shape) if shape.len != local.len() => Err(Error::invalid(format!(
                "the local side has {} bytes, and the remote side {}",
                local.len(),
                shape.len
            ))),
            _ => Ok(local),
        }
    }
}

impl_debug!(Remote, |self| { peer, level, .. });
