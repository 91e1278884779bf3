//! Buffers that each take many messages, packed end to end.

use std::collections::VecDeque;

use super::{Raw, target_of};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::Span,
    message::{Filter, Pattern, Status},
    protocol::{Destination, Engine, OpId},
    redaction::impl_debug,
};

/// A queue of receive buffers for one worker. Each takes messages until it is nearly full.
///
/// The buffers take only messages that no ordinary receive has matched, oldest buffer first, and only inside
/// [`poll`](Self::poll). So they do not slow the worker's other receives.
///
/// ```
/// use lanewire::raw::MultiReceive;
/// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
/// # let peer = worker.connect(&worker.address())?;
/// let (mut buffers, mut memory) = (MultiReceive::default(), [0u8; 8]);
/// // SAFETY: the array is not touched until the last event for its token.
/// unsafe { buffers.post(7, memory.as_mut_ptr(), 8, 4, 100) };
/// worker.send(peer, 7, b"abc")?;
/// worker.send(peer, 7, b"de")?;
/// while !buffers.poll(&mut worker.raw())?.is_some_and(|packed| packed.is_last) {
///     worker.progress()?;
/// }
/// assert_eq!(&memory[..5], b"abcde");
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Default)]
pub struct MultiReceive {
    open: VecDeque<Buffer>,
    /// Events that `poll` has not returned yet, oldest first.
    events: VecDeque<Event>,
    /// The engine's activity count when a poll last found nothing. Polls do no work until it changes.
    idle_at: Option<u64>,
    worker: Option<u64>,
}

/// An event of a [`MultiReceive`]: a message has arrived in a buffer, a buffer is released, or both.
#[derive(Debug)]
#[non_exhaustive]
pub struct Packed {
    /// The token that the buffer was posted with.
    pub token: u64,
    /// Where in the buffer the message begins.
    pub offset: usize,
    /// The message's status, or the error that released the buffer. `None` if the buffer is released because
    /// the next message does not fit.
    pub result: Option<Result<Status>>,
    /// Whether this is the buffer's last event, after which the caller owns it again.
    pub is_last: bool,
}

struct Buffer {
    token: u64,
    pattern: Pattern,
    storage: Storage,
}

/// The memory of a posted buffer: packed with many messages, or for a single one.
enum Storage {
    Many { start: usize, len: usize, used: usize, min_left: usize },
    Single(Span),
}

struct Event {
    token: u64,
    offset: usize,
    /// The receive that will supply the event's result.
    op: Option<OpId>,
    error: Option<Error>,
}

impl MultiReceive {
    /// Adds a buffer, which takes messages until fewer than `min_left` bytes are left or one does not fit.
    /// Only its first message can be truncated. The filter's timeout does not apply.
    ///
    /// # Safety
    /// The bytes must stay writable from any thread until the token's last event, or until the worker has
    /// closed. Until then, only messages that [`poll`](Self::poll) has reported may be touched. No two
    /// buffers may have the same token at once.
    pub unsafe fn post(
        &mut self,
        filter: impl Into<Filter>,
        buffer: *mut u8,
        len: usize,
        min_left: usize,
        token: u64,
    ) {
        self.add(
            filter.into(),
            Storage::Many { start: buffer.expose_provenance(), len, used: 0, min_left },
            token,
        );
    }

    /// Adds `(start, length)` pieces that take a single message. They queue in order with the other buffers.
    ///
    /// # Safety
    /// As for [`post`](Self::post), for each piece.
    pub unsafe fn post_single(
        &mut self,
        filter: impl Into<Filter>,
        pieces: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        self.add(filter.into(), Storage::Single(unsafe { target_of(pieces)? }), token);
        Ok(())
    }

    fn add(&mut self, filter: Filter, storage: Storage, token: u64) {
        self.open.push_back(Buffer { token, pattern: filter.pattern, storage });
        self.idle_at = None;
    }

    /// Whether every buffer has had its last event.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.events.is_empty()
    }

    /// Stops a buffer from taking messages, and releases it with `Cancelled`. It has no effect on a buffer
    /// that is already full.
    pub fn cancel(&mut self, token: u64) {
        if let Some(at) = self.open.iter().position(|buffer| buffer.token == token) {
            self.end(at, Some(Error::new(ErrorKind::Cancelled, "the receive was cancelled")));
        }
    }

    fn end(&mut self, at: usize, error: Option<Error>) {
        let ended =
            self.open.remove(at).map(|buffer| Event { token: buffer.token, offset: 0, op: None, error });
        self.events.extend(ended);
        self.idle_at = None;
    }

    /// Moves waiting messages into the buffers, and returns the next event. It does not make progress on the
    /// worker.
    #[inline]
    pub fn poll(&mut self, raw: &mut Raw<'_>) -> Result<Option<Packed>> {
        let mut guard = raw.0.enter()?;
        if *self.worker.get_or_insert(guard.owner_state.id) != guard.owner_state.id {
            return Err(Error::invalid("these buffers belong to another worker"));
        }
        Ok(if self.idle_at == Some(guard.engine.core.reactor.activity()) {
            None
        } else {
            self.advance(&mut guard.engine)
        })
    }

    fn advance(&mut self, engine: &mut Engine) -> Option<Packed> {
        loop {
            if let Some(packed) = self.next_event(engine) {
                return Some(packed);
            }
            if !self.take_message(engine) {
                self.idle_at = Some(engine.core.reactor.activity());
                return None;
            }
        }
    }

    /// True if an event was added.
    fn take_message(&mut self, engine: &mut Engine) -> bool {
        let mut tried = None;
        for at in 0..self.open.len() {
            let pattern = self.open[at].pattern;
            if tried.replace(pattern) == Some(pattern) {
                continue;
            }
            match engine.probe(&pattern) {
                Ok(None) => continue,
                Ok(Some(status)) => self.receive_into(at, status.len, engine),
                Err(error) => self.end(at, Some(error)),
            }
            return true;
        }
        false
    }

    fn receive_into(&mut self, at: usize, message_len: usize, engine: &mut Engine) {
        let Buffer { token, pattern, ref mut storage } = self.open[at];
        let (offset, target, is_full) = match storage {
            Storage::Single(target) => (0, target.clone(), true),
            Storage::Many { len, used, .. } if *used != 0 && message_len > *len - *used => {
                return self.end(at, None);
            }
            Storage::Many { start, len, used, min_left } => {
                let (offset, taken) = (*used, message_len.min(*len - *used));
                *used += taken;
                // SAFETY: this part lies within the buffer, and no other message gets it.
                let target = unsafe { Span::new(std::ptr::with_exposed_provenance(*start + offset), taken) };
                (offset, target, *len - *used < *min_left || (taken != 0 && used == len))
            }
        };
        // Claim first: if this message is withdrawn, a plain receive would match another one, whose length is
        // unknown.
        let Ok(Some((op, _))) = engine.claim(&pattern) else { return };
        engine.receive_claimed(op, Destination::Span(target));
        engine.core.ops.mark_raw(op);
        self.events.push_back(Event { token, offset, op: Some(op), error: None });
        if is_full {
            self.open.remove(at);
        }
    }

    /// Takes the first event that is ready. A slow sender delays only its own message and the release of the
    /// buffer that holds it.
    fn next_event(&mut self, engine: &mut Engine) -> Option<Packed> {
        let is_ready = |(at, event): (usize, &Event)| match event.op {
            Some(op) => engine.is_done(op),
            None => self.events.range(..at).all(|earlier| earlier.token != event.token),
        };
        let at = self.events.iter().enumerate().position(is_ready)?;
        let Event { token, offset, op, error } = self.events.remove(at)?;
        let is_last = self.open.iter().all(|buffer| buffer.token != token)
            && self.events.iter().all(|event| event.token != token);
        Some(Packed { token, offset, result: op.map(|op| engine.collect(op)).or(error.map(Err)), is_last })
    }
}

impl_debug!(MultiReceive, |self| { buffers: self.open.len(), .. });
