//! Describes the far side of a put, a get or an atomic, and how it ends.

use std::{fmt, sync::Arc, time::Duration};

use super::{Key, LocalCounter};
use crate::{
    error::{Error, Result},
    memory::{Layout, Span},
    message::{Endpoint, Envelope, Level},
    wire::access::Spread,
};

/// Where in a peer's memory a put, a get or an atomic goes, and how it ends. Offsets count bytes from the
/// start of the key's range.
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
    /// Stands in for the key and the offset.
    pub(crate) spread: Option<Arc<Spread>>,
    pub(crate) local: Option<Layout>,
    pub(crate) counter: Option<(Key, usize)>,
    pub(crate) local_counter: Option<LocalCounter>,
    pub(crate) notice: Option<Envelope>,
    pub(crate) level: Level,
    pub(crate) timeout: Option<Duration>,
}

impl Remote {
    /// The most pages or blocks that one transfer can have at its target.
    pub const MAX_PAGES: usize = Spread::MAX_BLOCKS;

    /// The bytes from `offset` on, as many as the local side has.
    #[inline(always)]
    pub const fn at(peer: Endpoint, key: Key, offset: usize) -> Self {
        Self {
            peer,
            key,
            offset,
            spread: None,
            local: None,
            counter: None,
            local_counter: None,
            notice: None,
            level: Level::Delivered,
            timeout: None,
        }
    }

    /// The bytes of a layout. The local side must have as many.
    pub fn laid_out(peer: Endpoint, key: Key, layout: Layout) -> Result<Self> {
        Self::spread(peer, vec![(key, layout)])
    }

    /// A table of `(key, offset, length)` pages, in one or several of the peer's regions.
    pub fn pages(peer: Endpoint, pages: impl IntoIterator<Item = (Key, usize, usize)>) -> Result<Self> {
        let pages: Vec<_> = pages.into_iter().take(Self::MAX_PAGES + 1).collect();
        if pages.len() > Self::MAX_PAGES {
            return Err(Spread::too_many_blocks());
        }
        let part = |run: &[(Key, usize, usize)]| {
            Ok((run[0].0, Layout::blocks(run.iter().map(|page| (page.1, page.2)))?))
        };
        Self::spread(peer, pages.chunk_by(|a, b| a.0 == b.0).map(part).collect::<Result<_>>()?)
    }

    fn spread(peer: Endpoint, parts: Vec<(Key, Layout)>) -> Result<Self> {
        let parts = parts.into_iter().map(|(key, layout)| (key.to_bits(), layout)).collect();
        Ok(Self { spread: Some(Arc::new(Spread::new(parts)?)), ..Self::at(peer, Key::default(), 0) })
    }

    /// Takes the local bytes from where this layout says in the buffer, and not all of it.
    pub fn local(mut self, layout: Layout) -> Self {
        self.local = Some(layout);
        self
    }

    /// Makes a put move the peer's [`Counter`](crate::Counter) with this key, by the bytes that have landed.
    #[inline]
    pub fn counter(mut self, key: Key) -> Self {
        self.counter = Some((key, 0));
        self
    }

    /// Makes a put send an empty tagged message once its bytes have landed. One that fails sends none.
    #[inline]
    pub fn notice(mut self, envelope: impl Into<Envelope>) -> Self {
        self.notice = Some(envelope.into());
        self
    }

    /// Chooses when a put completes. By default that is [`Level::Delivered`]: its bytes have landed. At
    /// [`Level::Local`] it may complete as soon as its buffer is free, and then its error comes from the next
    /// [`flush`](crate::Worker::flush). A put is not matched, so [`Level::Matched`] counts as `Delivered`.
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

    /// Whether it is one contiguous run, and nothing follows from reaching it.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.spread.is_none()
            && self.local.is_none()
            && self.counter.is_none()
            && self.local_counter.is_none()
            && self.notice.is_none()
    }

    /// The local bytes that take part.
    #[inline]
    pub(crate) fn select(&self, buffer: Span) -> Result<Span> {
        let local = match &self.local {
            Some(layout) => buffer.select(layout)?,
            None => buffer,
        };
        match &self.spread {
            Some(spread) if spread.len != local.len() => Err(Error::invalid(format!(
                "the local side has {} bytes, and the remote side {}",
                local.len(),
                spread.len
            ))),
            _ => Ok(local),
        }
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Remote")
            .field("peer", &self.peer)
            .field("level", &self.level)
            .finish_non_exhaustive()
    }
}
