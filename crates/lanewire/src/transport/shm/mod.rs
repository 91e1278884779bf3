//! The shared-memory transport. Each pair of workers maps one sealed `memfd`, with a ring for each direction.
//! The Unix socket that passed the `memfd` carries wake-ups, and its closing reports the peer's death. The
//! `self` transport is one such ring, read by its writer.
//!
//! Long messages go through the ring too, so that both cores copy at once and the data stays in cache, unless a
//! [single copy](single_copy) is faster.
//!
//! # Cache-line ownership
//!
//! What slows a ring most is a writer that finds its cache lines shared with the reader. On AMD's Zen 3 to 5,
//! a store to a shared line takes several times as long as one to a line that is not cached, and prefetching
//! does not help. On those processors the reader therefore stores to each line that it has read, which evicts
//! the line from the writer's cache. This makes shm two to eight times as fast on Zen 4. On Zen 5 it doubles
//! the message rate between cores that share no cache, but slows long payloads by a fifth, so it stops at 4
//! KiB there. For all other payloads, `route.rs` chooses between plain and non-temporal stores.
#![allow(unsafe_code)]

mod area;
mod budget;
mod doorbell;
mod half;
#[cfg(all(test, loom))]
mod models;
mod producer;
mod ring;
mod route;
pub mod single_copy;
#[cfg(all(test, not(loom)))]
mod tests;

use std::{cell::Cell, hint, ptr, sync::Arc};

pub use budget::PageBudget;
use budget::{Demand, Share};
pub use doorbell::WakeRequest;
use doorbell::{FRAMES, SPACE};
use half::Half;
use producer::Producer;
pub use ring::INLINE;
use ring::{Consumer, FrameLocation, Memory, fits_slot};
use route::{Route, Router};
use single_copy::{Control, SingleCopyMode};

use crate::{
    memory::{
        Source, View, can_bypass_caches, copy, copy_by_lines, copy_to_memory, longest_worth_taking,
        prefetch_to_write, take_lines,
    },
    os::{self, barrier, mapping::Mapping, socket::Socket, sync::Ordering},
    wire::{
        Malformed,
        frame::{Frame, Head},
    },
};

pub const MAX_PAYLOAD: usize = Half::BULK_LIMIT;
/// The most bytes of payloads that a ring holds.
pub const CAPACITY: usize = Half::LEN;
/// The size of a pair's mapping. Only the pages that the [`PageBudget`] has granted take memory.
pub const PAIR_LEN: usize = 2 * Half::LEN;

/// The chunk of a ring whose share of the budget would not hold two of the longest frames.
const SHORT_CHUNK: usize = area::LEAST_BULK_PAGES * Half::PAGE;

/// Cache-line ownership is managed only for payloads of at least this length.
const LONG: usize = 192;
/// After a payload shorter than this, the writer takes ownership of the cache lines for another of the same
/// length. That overlaps with the peer's work on this one.
const PREPARE_NEXT_BELOW: usize = 4096;

/// What the writer and the reader of a lane share.
struct RingPair {
    _mapping: Mapping,
    socket: Option<Socket>,
}

impl RingPair {
    #[cold]
    #[inline(never)]
    fn ring(&self) {
        // A full socket holds a wake-up already, and a broken one is reported by its reader.
        let _ = self.socket.as_ref().map(|socket| socket.write(&[1]));
    }

    /// A lane that leads back to its writer needs no wake-ups.
    fn ask(&self, incoming: Half, event: u32) -> WakeRequest {
        if self.socket.is_some() { incoming.doorbell().ask(event) } else { WakeRequest::Standing }
    }
}

/// Opens a mapping of [`PAIR_LEN`] bytes as a lane. Without a socket, the lane leads back to its writer.
pub fn open(
    mapping: Mapping,
    socket: Option<Socket>,
    is_dialler: bool,
    budget: Arc<PageBudget>,
) -> (Writer, Reader) {
    assert_eq!(mapping.len(), PAIR_LEN);
    // SAFETY: the second half starts within the mapping.
    let halves = [Half(mapping.base()), Half(unsafe { mapping.base().add(Half::LEN) })];
    let outgoing = halves[usize::from(is_dialler)];
    let incoming = if socket.is_some() { halves[usize::from(!is_dialler)] } else { outgoing };
    if socket.is_some() {
        outgoing.doorbell().start_fenced();
    }
    let ownership_limit = if socket.is_some() { longest_worth_taking() } else { 0 };
    let router =
        (socket.is_some() && ownership_limit < MAX_PAYLOAD && can_bypass_caches()).then(Box::default);
    let pair = Arc::new(RingPair { _mapping: mapping, socket });
    let writer = Writer {
        producer: Producer::new::<Half>(budget),
        outgoing,
        incoming,
        pair: pair.clone(),
        woken_at: 0,
        idle_fences: 0,
        router,
        ownership_limit,
    };
    let (consumer, was_unfenced) = (Consumer::new::<Half>(), Cell::new(false));
    (writer, Reader { consumer, incoming, outgoing, pair, ownership_limit, idle_fences: 0, was_unfenced })
}

/// The writing half of a shared-memory lane.
pub struct Writer {
    producer: Producer,
    outgoing: Half,
    incoming: Half,
    pair: Arc<RingPair>,
    /// The number of frames written at the last [`force_wake`](Self::force_wake).
    woken_at: u64,
    idle_fences: u8,
    router: Option<Box<Router>>,
    ownership_limit: usize,
}

impl Writer {
    #[inline(always)]
    pub fn write(&mut self, head: Head, words: &[u64], payload: Source<'_>) -> bool {
        if payload.len() >= LONG {
            return self.write_long(head, words, payload);
        }
        // SAFETY: the ring reserved room for the payload.
        self.write_frame(
            head,
            words,
            payload.len(),
            #[inline(always)]
            |_, to| unsafe { payload.copy_to(to) },
        )
    }

    #[inline(never)]
    fn write_long(&mut self, head: Head, words: &[u64], payload: Source<'_>) -> bool {
        let len = payload.len();
        // SAFETY: the ring reserved room for the payload, and one this long lies in a block.
        let is_written = self.write_frame(head, words, len, |writer, to| unsafe {
            match payload.run() {
                Some(from) if len <= writer.ownership_limit => copy_by_lines(from, to, len),
                Some(from) => writer.route_block(from, to, len),
                None => payload.copy_to(to),
            }
        });
        let head = head.sized(words.len(), len);
        if is_written & (len <= self.ownership_limit)
            && len < PREPARE_NEXT_BELOW
            && let Some(place) = self.producer.peek_next::<Half>(head)
        {
            // SAFETY: the reader has freed this block, which has room for such a payload.
            unsafe { take_lines(self.outgoing.parts(head, place).1, len) };
        }
        is_written
    }

    /// Writes one frame, or returns false if the ring is full. `fill` copies the payload's `len` bytes to the
    /// address that it is given.
    #[inline(always)]
    fn write_frame(
        &mut self,
        head: Head,
        words: &[u64],
        len: usize,
        fill: impl FnOnce(&mut Self, *mut u8),
    ) -> bool {
        assert!(len <= MAX_PAYLOAD && words.len() < 16);
        let head = head.sized(words.len(), len);
        let Some(place) = self.producer.reserve(&self.outgoing, head) else { return false };
        let (words_at, payload_at) = self.outgoing.parts(head, place);
        // SAFETY: the ring reserved room for a frame of these lengths, and words are aligned in it.
        unsafe {
            words
                .iter()
                .enumerate()
                .for_each(|(index, word)| words_at.cast::<u64>().add(index).write(word.to_le()));
        }
        fill(self, payload_at);
        self.producer.commit(&self.outgoing, head, place);
        if self.outgoing.doorbell().must_ring(FRAMES, &mut self.idle_fences) {
            self.pair.ring();
        }
        true
    }

    /// # Safety
    /// As for [`copy`].
    unsafe fn route_block(&mut self, from: *const u8, to: *mut u8, len: usize) {
        let (route, is_timed) = self
            .router
            .as_mut()
            .filter(|_| len >= route::LEAST)
            .map_or((Route::Caches, false), |router| router.next(len));
        // The barrier drains the store buffer, so that the time covers the whole copy.
        let clock = || {
            barrier::full();
            os::now()
        };
        let start = is_timed.then(clock);
        // SAFETY: the caller guarantees that both ranges are valid.
        unsafe {
            match route {
                Route::Caches => copy(from, to, len),
                Route::Memory => copy_to_memory(from, to, len),
            }
        }
        if let (Some(start), Some(router)) = (start, &mut self.router)
            && let Some(routes) = router.record(len, clock() - start)
        {
            self.outgoing.routes().store(routes, Ordering::Relaxed);
        }
    }

    /// Asks to be woken when space is freed. The caller must check the ring again before it sleeps.
    pub fn wake_on_space(&self) -> WakeRequest {
        self.pair.ask(self.incoming, SPACE)
    }

    /// The longest payload that a chunk should have now.
    pub fn chunk_len(&self) -> usize {
        let holds_two = self.producer.bulk_pages_in_reach() * Half::PAGE >= 2 * MAX_PAYLOAD;
        if holds_two { MAX_PAYLOAD } else { SHORT_CHUNK }
    }

    pub fn pages_written(&self) -> u64 {
        self.producer.pages_written()
    }

    /// What the ring asks of a [review](PageBudget::review). With `ages`, its earlier traffic counts half.
    pub fn demands(&mut self, ages: bool) -> [Demand; 3] {
        self.producer.demands(&self.outgoing, ages)
    }

    /// Gives back the pages beyond a review's shares. True if the peer has yet to read some of them.
    pub fn shrink_to(&mut self, shares: [Share; 3]) -> bool {
        self.producer.shrink_to(&self.outgoing, shares)
    }

    /// Prefetches the next slot for writing, as a reply is likely to follow.
    #[inline(always)]
    pub fn prepare(&self) {
        prefetch_to_write(ptr::from_ref(self.outgoing.head(self.producer.next_slot::<Half>())).cast());
    }

    /// Signals the peer's socket although the peer did not ask to be woken, so that its service thread reads
    /// the ring while its program computes. Does nothing if no frame was written since the last call.
    pub fn force_wake(&mut self) {
        if std::mem::replace(&mut self.woken_at, self.producer.frames()) != self.producer.frames() {
            self.pair.ring();
        }
    }

    pub fn frames(&self) -> u64 {
        self.producer.frames()
    }

    /// This side's parts in single copies to the peer and from it.
    pub fn single_copy(&self, mode: SingleCopyMode) -> (single_copy::Sender, single_copy::Receiver) {
        let [outgoing, incoming] =
            [self.outgoing, self.incoming].map(|half| Control::new(half, self.pair.clone()));
        (single_copy::Sender::new(outgoing, mode), single_copy::Receiver::new(incoming, mode))
    }

    pub fn socket(&self) -> Option<&Socket> {
        self.pair.socket.as_ref()
    }
}

/// The reading half of a shared-memory lane.
pub struct Reader {
    consumer: Consumer,
    incoming: Half,
    outgoing: Half,
    pair: Arc<RingPair>,
    /// The reader takes ownership of the cache lines of slots, and of payloads up to this length, so that the
    /// writer does not find them shared. 0 turns that off.
    ownership_limit: usize,
    idle_fences: u8,
    /// Whether a request for frames was unfenced since the last call of [`may_park`](Self::may_park).
    was_unfenced: Cell<bool>,
}

/// The head of a ring's oldest frame.
#[derive(Clone, Copy)]
pub struct Oldest(Head);

impl Oldest {
    #[inline(always)]
    pub fn head(self) -> Head {
        self.0
    }

    #[inline(always)]
    pub fn payload_len(self) -> usize {
        Head(self.0.0 & !(ring::NEW_LAP | ring::PUBLISH)).payload_len()
    }

    /// Whether the frame lies wholly in its slot. Branching on this lets the compiler specialise the inlined
    /// code for such frames.
    #[inline(always)]
    pub fn fits_slot(self) -> bool {
        fits_slot(self.0)
    }
}

/// The oldest frame of a ring. It stays there until it is released.
pub struct Unread<'a> {
    reader: &'a mut Reader,
    head: Head,
    place: FrameLocation,
}

impl Reader {
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.consumer.peek(&self.incoming).is_some()
    }

    /// The oldest frame's head.
    #[inline(always)]
    pub fn peek(&self) -> Option<Oldest> {
        self.consumer.peek(&self.incoming).map(Oldest)
    }

    /// Like [`peek`](Self::peek), but polls up to `spins` more times if there is no frame.
    #[inline(always)]
    pub fn await_frame(&self, spins: u32) -> Option<Oldest> {
        // Without the pause, the reader keeps taking the cache line from a writer that is about to fill it.
        self.peek().or_else(|| {
            (0..spins).find_map(|_| {
                hint::spin_loop();
                self.peek()
            })
        })
    }

    #[inline(always)]
    pub fn open(&mut self, Oldest(head): Oldest) -> Result<Unread<'_>, Malformed> {
        self.consumer.locate::<Half>(head).map(|(head, place)| Unread { reader: self, head, place })
    }

    /// It is one cold call, so that the callers of `release` keep no registers for it.
    #[cold]
    #[inline(never)]
    fn publish(&mut self) {
        self.consumer.publish(&self.incoming);
        if self.outgoing.doorbell().must_ring(SPACE, &mut self.idle_fences) {
            self.pair.ring();
        }
    }

    /// Asks to be woken when a frame is written. The caller must check the ring again before it sleeps.
    pub fn wake_on_frames(&self) -> WakeRequest {
        let request = self.pair.ask(self.incoming, FRAMES);
        self.was_unfenced.set(self.was_unfenced.get() || request == WakeRequest::Unfenced);
        request
    }

    /// Withdraws that request, for a caller that polls the ring.
    pub fn stay_awake(&self) {
        self.incoming.doorbell().withdraw(FRAMES);
    }

    /// Whether the ring needs no more polling, given that a request for frames stands. After an unfenced request,
    /// the first call says no. So calls must lie far enough apart for a store to become visible.
    pub fn may_park(&self) -> bool {
        !self.was_unfenced.take() && !self.has_frame()
    }

    pub fn frames(&self) -> u64 {
        self.consumer.frames()
    }
}

impl Unread<'_> {
    #[inline(always)]
    pub fn frame(&self) -> Frame<'_> {
        let (head, (words, payload)) = (self.head, self.reader.incoming.parts(self.head, self.place));
        let len = head.payload_len();
        // SAFETY: `locate` kept both within the mapping, which the reader keeps alive.
        let (words, mut payload) = unsafe { (View::new(words, head.words_len()), View::new(payload, len)) };
        if !fits_slot(head) && len >= LONG {
            if len <= self.reader.ownership_limit {
                // SAFETY: the mapping is writable, and the block is this reader's until it is released.
                payload = unsafe { payload.taken() };
            } else if len >= route::LEAST
                && self.reader.incoming.routes().load(Ordering::Relaxed) >> route::class(len) & 1 != 0
            {
                payload = payload.uncached();
            }
        }
        Frame { head, words, payload }
    }

    #[inline(always)]
    pub fn release(self) {
        let Reader { consumer, incoming, ownership_limit, .. } = self.reader;
        if *ownership_limit != 0 {
            // SAFETY: the slot is still this reader's, and no view of it outlives `self`. The head is not touched.
            unsafe { take_lines(incoming.behind_head(self.place), 1) };
        }
        if consumer.release::<Half>(self.place) {
            self.reader.publish();
        }
    }
}
