//! Drives an engine through fake links, by a script of bytes: any frames from two peers, among the user's own calls.
//!
//! Whatever the script, the engine must not panic, must come to rest, must keep what peers make it hold within its
//! budget, and must not touch a buffer after its operation has ended. The tests run seeded scripts, and `fuzz/` searches
//! for more.
#![allow(unsafe_code)]

use std::sync::{Arc, LazyLock};

use super::{Delivery, Engine, Host};
use crate::{
    config::ContextBuilder,
    handover::Service,
    link::{LocalResources, fake},
    memory::{Source, Span},
    message::{Endpoint, Envelope, Filter, Level},
    os::poller::Poller,
    protocol::{
        active::BufferChoice,
        ops::{OpId, Phase},
        receive::Body,
        tagged::Destination,
    },
    region::{Backing, Key, Registry, Remote, Rights},
    wire::{
        access::Action,
        address::Address,
        frame::{Frame, Head, Header, Invocation, Kind, Mode},
    },
};

const BUDGET: usize = 256 << 10;
const SEND_QUEUE: usize = 16 << 10;
const REGION_LEN: usize = 8 << 10;
/// They lie on both sides of the fake link's limits.
const LENS: [usize; 8] = [0, 1, 8, 16, 256, 300, 4096, 5000];
const ODD_WORDS: [u64; 4] = [u64::MAX, isize::MAX as u64, 1 << 40, 1 << 21];
/// What a buffer is filled with once its operation has ended.
const RETURNED: u8 = 0xa5;

/// Runs a script, and panics if the engine breaks a rule.
pub fn check(script: &[u8]) {
    let (mut script, mut run) = (Script(script.iter()), Run::new());
    while script.0.len() != 0 {
        run.step(&mut script);
        run.check_limits();
    }
    run.finish();
}

/// Past its end, a script gives zeros.
struct Script<'a>(std::slice::Iter<'a, u8>);

impl Script<'_> {
    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.0.next().copied().unwrap_or(0)) % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Handler 0 answers calls at length, handler 1 does nothing, and there is no other.
struct Handlers;

impl Host for Handlers {
    fn is_interrupted(&self) -> bool {
        false
    }

    fn run(&mut self, engine: &mut Engine, Delivery { source, invocation, .. }: Delivery<'_>) -> bool {
        if let (0, Some(call)) = (invocation.handler, invocation.call) {
            let _ = engine.send_or_copy(
                source,
                Header::new(Kind::Reply, 0, Some(call), &[]),
                Source::of(&[7; 1000]),
            );
        }
        invocation.handler < 2
    }

    fn place(&mut self, _: Endpoint, _: &Invocation, _: usize) -> BufferChoice {
        Ok(None)
    }
}

struct Run {
    engine: Engine,
    peers: [Endpoint; 2],
    key: Key,
    /// The user's operations that have not been collected, with the index of their buffer.
    ops: Vec<(OpId, usize)>,
    buffers: Vec<Vec<u8>>,
    /// Words of the engine's latest frames, by which a peer names its transfers and calls.
    echoes: [u64; 8],
    echoed: usize,
}

impl Run {
    fn new() -> Self {
        static SHARED: LazyLock<(Arc<LocalResources>, Service)> = LazyLock::new(|| {
            let builder = ContextBuilder::default().transports("self").max_allocation(1 << 20);
            let config = builder.unmatched_budget(BUDGET).send_queue(SEND_QUEUE).config().unwrap();
            (Arc::new(LocalResources::discover(config).unwrap()), Service::start(None).unwrap())
        });
        let (regions, poller) = (Arc::new(Registry::new()), Arc::new(Poller::new().unwrap()));
        let backing = Arc::new(Backing::allocate(regions.clone(), REGION_LEN).unwrap());
        let key = regions.open(&backing, 0..REGION_LEN, Rights::ALL).unwrap();
        let engine =
            Engine::new(SHARED.0.clone(), regions, poller, SHARED.1.service_request(), None).unwrap();
        let (peers, ops, buffers) = ([Endpoint::ANY; 2], Vec::new(), Vec::new());
        let mut run = Self { engine, peers, key, ops, buffers, echoes: [1; 8], echoed: 0 };
        (0..2).for_each(|peer| run.connect(peer));
        run
    }

    fn connect(&mut self, peer: usize) {
        let (worker, ips) = (peer as u64 + 1, Vec::new());
        let address = Address { worker, secret: [0; 16], host: 0, offers_shm: false, port: 0, ips };
        self.peers[peer] = self.engine.connect(&address, None);
        let slot = self.peers[peer].slot();
        if !self.engine.core.peers[slot].link.is_open() && !self.engine.core.peers[slot].link.has_ended() {
            let core = &mut self.engine.core;
            core.budget.make_first_grant(&mut core.peers[slot], &mut core.reactor);
            fake::open(&mut self.engine, slot, 10_000);
        }
    }

    fn step(&mut self, script: &mut Script<'_>) {
        let peer = script.below(2);
        match script.below(32) {
            0..=13 => self.send_frames(peer, 1, script),
            14 => self.send_frames(peer, 600, script),
            15..=17 => self.send_chunk(peer, script),
            18..=23 => self.call(self.peers[peer], script),
            24..=26 => self.read_link(peer),
            27 | 28 => drop(self.engine.progress(&mut Handlers)),
            29 if !self.ops.is_empty() => self.engine.cancel(script.pick(&self.ops).0),
            30 if !self.ops.is_empty() => {
                let (op, buffer) = self.ops.swap_remove(script.below(self.ops.len()));
                self.engine.abandon(op);
                self.buffers[buffer].fill(RETURNED);
            }
            _ if script.below(4) == 0 => self.engine.begin_close(self.peers[peer]),
            _ => {}
        }
        self.engine.handle_link_events();
        self.engine.core.notices.clear();
        self.collect();
        if self
            .engine
            .core
            .slot_of(self.peers[peer])
            .ok()
            .is_none_or(|slot| self.engine.core.peers[slot].link.has_ended())
        {
            self.connect(peer);
        }
    }

    fn word(&self, script: &mut Script<'_>) -> u64 {
        match script.below(16) {
            0..=6 => script.below(4) as u64,
            7..=11 => script.pick(&self.echoes),
            12 | 13 => script.pick(&LENS) as u64,
            14 => self.key.to_bits(),
            _ => script.pick(&ODD_WORDS),
        }
    }

    /// Sends a frame that mostly has the fields of its kind, or a flood of such frames with rising ids.
    fn send_frames(&mut self, peer: usize, count: u64, script: &mut Script<'_>) {
        const CONTROL: usize = Kind::DeviceOffer as usize;
        let code =
            if script.below(2) == 0 { 1 + script.below(8) } else { CONTROL + script.below(32 - CONTROL) };
        let Some(kind) = Head((code as u64) << 24).kind() else { return };
        let modes = [Mode::Whole, Mode::Whole, Mode::Pushed, Mode::Announced];
        let mode = if code < CONTROL { script.pick(&modes) } else { Mode::Whole };
        let (len, is_access) = (script.pick(&LENS), matches!(kind, Kind::Put | Kind::Get));
        let aux = if is_access {
            script.pick(&[0, 0, 0, 1, 0x302, 0x310, 1 << 16])
        } else {
            script.below(3) as u32
        };
        let mut words = match mode {
            Mode::Whole => Vec::new(),
            _ => vec![self.word(script), if script.below(8) == 0 { self.word(script) } else { len as u64 }],
        };
        words.push(self.word(script));
        if is_access {
            words.extend([self.key.to_bits(), script.pick(&LENS) as u64]);
            words.extend((kind == Kind::Get).then_some(len as u64));
        } else if code >= CONTROL {
            words.push(self.word(script));
        }
        match script.below(16) {
            0 => words.truncate(script.below(4)),
            1 => words.extend([self.word(script), self.word(script)]),
            _ => {}
        }
        let is_empty = mode != Mode::Whole || (kind == Kind::Get && aux < 2);
        // A transfer's first frame has a payload of 24 bytes if it is an offer.
        let offer_len = if mode != Mode::Whole && script.below(8) == 0 { 24 } else { 0 };
        for _ in 0..count {
            if !self.deliver(peer, Head::new(kind, mode, aux), &words, if is_empty { offer_len } else { len })
            {
                break;
            }
            words.iter_mut().take(1).for_each(|id| *id = id.wrapping_add(1));
        }
    }

    /// Sends the chunk that one of the peer's transfers waits for.
    fn send_chunk(&mut self, peer: usize, script: &mut Script<'_>) {
        let Ok(slot) = self.engine.core.slot_of(self.peers[peer]) else { return };
        let inbound = &self.engine.inbound[slot];
        let flowing =
            |id| inbound.get(id).filter(|transfer| transfer.is_flowing()).map(|transfer| (id, transfer));
        let Some((id, transfer)) = inbound.ids().into_iter().find_map(flowing) else { return };
        let (offset, rest) = (transfer.buffer.filled(), transfer.wanted() - transfer.buffer.filled());
        let head = Head::new(Kind::Chunk, Mode::Whole, 0);
        self.deliver(peer, head, &[id, offset as u64], rest.min(script.pick(&[100, 5000])));
    }

    fn deliver(&mut self, peer: usize, head: Head, words: &[u64], len: usize) -> bool {
        let is_open = |&slot: &usize| self.engine.core.peers[slot].link.is_open();
        let Some(slot) = self.engine.core.slot_of(self.peers[peer]).ok().filter(is_open) else {
            return false;
        };
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let frame = Frame {
            head: head.sized(words.len(), len),
            words: bytes[..].into(),
            payload: [1; 5000][..len].into(),
        };
        fake::deliver(&mut self.engine, slot, frame, &mut Handlers)
    }

    fn read_link(&mut self, peer: usize) {
        let Ok(slot) = self.engine.core.slot_of(self.peers[peer]) else { return };
        for word in self.engine.core.peers[slot].link.take_written() {
            (self.echoes[self.echoed % 8], self.echoed) = (word, self.echoed + 1);
        }
    }

    /// Starts one of the user's operations.
    fn call(&mut self, to: Endpoint, script: &mut Script<'_>) {
        let mut buffer = vec![0; script.pick(&LENS)];
        // SAFETY: the buffer outlives the engine, and is touched here only once its operation has ended.
        let span = unsafe { Span::new(buffer.as_mut_ptr(), buffer.len()) };
        let (tag, level) =
            (script.below(3) as u64, script.pick(&[Level::Local, Level::Delivered, Level::Matched]));
        let filter = if script.below(2) == 0 { Filter::any() } else { Filter::tag(tag).source(to) };
        let (engine, remote) = (&mut self.engine, Remote::at(to, self.key, 0));
        let op = match script.below(12) {
            0..=2 => engine.start_tagged(to, &Envelope::tag(tag).level(level), span),
            3..=5 => engine.start_receive(&filter, Destination::Span(span)),
            6 => engine.start_receive(&filter, Destination::Allocate),
            7 => {
                let Ok(Some((claim, _))) = engine.claim(&filter.pattern) else { return };
                if script.below(2) == 0 {
                    engine.receive_claimed(claim, Destination::Span(span));
                }
                claim
            }
            8 => engine.start_call(to, 0, &[], span, None),
            9 => engine.start_put(&remote, Action::Copy, span, true),
            10 => engine.start_get(&remote, Action::Copy, Span::EMPTY, span, true),
            _ => engine.start_flush(to, None),
        };
        self.ops.push((op, self.buffers.len()));
        self.buffers.push(buffer);
    }

    fn collect(&mut self) {
        self.ops.retain(|&(op, buffer)| {
            let is_done = self.engine.is_done(op);
            if is_done {
                drop(self.engine.collect(op));
                self.buffers[buffer].fill(RETURNED);
            }
            !is_done
        });
    }

    fn check_limits(&mut self) {
        let engine = &mut self.engine;
        let held_len = |body: &Body| if let Body::Held(bytes) = body { bytes.len() } else { 0 };
        let mut held: usize = engine.tagged.unmatched().iter().map(|arrival| held_len(&arrival.body)).sum();
        // Each of the user's operations may have given a message back, or have been copied.
        let allowance = self.buffers.len() * 5500;
        for slot in engine.core.slots() {
            held += engine.active.complete_messages(slot).map(|(_, bytes)| bytes.len()).sum::<usize>();
            let copied = engine.outbound[slot].copied();
            assert!(copied <= 4 * BUDGET + allowance, "copies take {copied} bytes");
        }
        // A sender that overdraws is cut off, but the message by which it did is kept.
        assert!(held <= BUDGET + allowance + engine.core.peers.len() * 5000, "messages take {held} bytes");
    }

    fn finish(mut self) {
        let is_at_rest = |_| {
            (0..2).for_each(|peer| self.read_link(peer));
            !self.engine.progress(&mut Handlers)
        };
        assert!((0..100_000).any(is_at_rest), "the engine never comes to rest");
        self.engine.shut();
        self.collect();
        for phase in self.ops.iter().map(|&(op, _)| self.engine.core.ops[op.index()].phase) {
            assert!(
                matches!(phase, Phase::Posted | Phase::Claimed | Phase::Answered),
                "{phase:?} has outlived its peer"
            );
        }
        for (op, buffer) in self.ops {
            self.engine.abandon(op);
            self.buffers[buffer].fill(RETURNED);
        }
        // The key and its region keep each other alive.
        self.engine.core.regions.revoke([self.key]);
        drop(self.engine);
        assert!(
            self.buffers.iter().flatten().all(|&byte| byte == RETURNED),
            "a buffer was written after its end"
        );
    }
}

#[cfg(all(test, not(loom)))]
mod tests;
