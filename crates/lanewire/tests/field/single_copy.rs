//! Long messages that take one copy between two processes on a host, and what a stopped or killed peer can do to them.

use std::{thread, time::Duration};

use lanewire::{
    Address, Endpoint, Envelope, ErrorKind, Filter, Layout, Level, MessageBuffer, Request, Worker,
};

use crate::support::{
    Child, MIB, Pair, Role, Side, Transport, assert_pattern, eventually, failure, lane_totals, pattern,
    watched,
};

const SHM: Transport = Transport::SHM;
const BOTH: &[(&str, &str)] = &[("single_copy", "both")];
const EAGER: usize = 64 << 10;

fn single_copies(worker: &mut Worker) -> u64 {
    lane_totals(worker, |lane| lane.single_copies)
}

fn contents(buffer: &MessageBuffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read(0, &mut bytes).unwrap();
    bytes
}

/// A buffer of either kind, for the same test.
enum Buffer {
    Ordinary(Vec<u8>),
    Mapped(MessageBuffer),
}

enum Started {
    Ordinary(Request<Vec<u8>>),
    Mapped(Request<MessageBuffer>),
}

impl Buffer {
    /// A message buffer starts `offset` bytes into its allocation.
    fn of(worker: &Worker, bytes: Vec<u8>, offset: Option<usize>) -> Self {
        let Some(offset) = offset else { return Self::Ordinary(bytes) };
        let buffer = worker.context().message_buffer(offset + bytes.len()).unwrap().slice(offset..).unwrap();
        buffer.write(0, &bytes).unwrap();
        Self::Mapped(buffer)
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Ordinary(bytes) => bytes.clone(),
            Self::Mapped(buffer) => contents(buffer),
        }
    }

    fn fill(&mut self, bytes: &[u8]) {
        match self {
            Self::Ordinary(own) => own.copy_from_slice(bytes),
            Self::Mapped(buffer) => buffer.write(0, bytes).unwrap(),
        }
    }

    fn send(self, worker: &mut Worker, to: Endpoint, envelope: impl Into<Envelope>) -> Started {
        match self {
            Self::Ordinary(bytes) => Started::Ordinary(worker.start_send(to, envelope, bytes)),
            Self::Mapped(buffer) => Started::Mapped(worker.start_send_from(to, envelope, buffer)),
        }
    }

    fn recv(self, worker: &mut Worker, filter: impl Into<Filter>) -> Started {
        match self {
            Self::Ordinary(bytes) => Started::Ordinary(worker.start_recv(filter, bytes)),
            Self::Mapped(buffer) => Started::Mapped(worker.start_recv_into(filter, buffer)),
        }
    }
}

impl Started {
    fn test(&self, worker: &mut Worker) -> bool {
        match self {
            Self::Ordinary(request) => worker.test(request),
            Self::Mapped(request) => worker.test(request),
        }
    }

    fn wait(self, worker: &mut Worker) -> (Result<usize, ErrorKind>, Buffer) {
        match self {
            Self::Ordinary(request) => match worker.wait(request) {
                Ok((status, bytes)) => (Ok(status.len()), Buffer::Ordinary(bytes)),
                Err(failed) => (Err(failed.error.kind()), Buffer::Ordinary(failed.buffer)),
            },
            Self::Mapped(request) => match worker.wait(request) {
                Ok((status, buffer)) => (Ok(status.len()), Buffer::Mapped(buffer)),
                Err(failed) => (Err(failed.error.kind()), Buffer::Mapped(failed.buffer)),
            },
        }
    }

    fn finish(self, pair: &mut Pair, side: Side) -> (Result<usize, ErrorKind>, Buffer) {
        pair.until(|pair| self.test(pair.side(side)));
        self.wait(pair.side(side))
    }
}

/// Passes one message into a buffer of `room` bytes, checks every byte, and says whether it took one copy.
fn pass(pair: &mut Pair, (from, to): (Option<usize>, Option<usize>), len: usize, room: usize) -> bool {
    let (before, peer) = (single_copies(pair.receiver()), pair.to_receiver);
    let source = Buffer::of(pair.sender(), pattern(len as u64, len), from);
    let receive = Buffer::of(pair.receiver(), vec![0xee; room], to).recv(pair.receiver(), 1);
    let send = source.send(pair.sender(), peer, 1);
    let (result, target) = receive.finish(pair, Side::Receiver);
    assert_eq!(result, if len <= room { Ok(len) } else { Err(ErrorKind::Truncated) });
    let bytes = target.bytes();
    assert!(
        bytes[..len.min(room)] == pattern(len as u64, len)[..len.min(room)],
        "{from:?} {to:?} {len} {room}"
    );
    assert!(bytes[len.min(room)..].iter().all(|&byte| byte == 0xee));
    assert_eq!(send.finish(pair, Side::Sender).0, Ok(len));
    single_copies(pair.receiver()) > before
}

#[test]
fn every_kind_of_buffer_gets_every_byte_and_no_more() {
    watched(|| {
        let places = [None, Some(0), Some(4099)];
        for mode in ["off", "receiver", "both"] {
            let mut pair = Pair::with(SHM, &[("single_copy", mode)]);
            for (from, to) in places.into_iter().flat_map(|from| places.map(|to| (from, to))) {
                for (len, room) in
                    [(EAGER + 1, EAGER + 9), (EAGER, 100), (MIB + 77, MIB + 77), (MIB, 300_001), (MIB, 0)]
                {
                    let took_one_copy = pass(&mut pair, (from, to), len, room);
                    // Whether an eager message's offer is taken in time depends on the scheduler.
                    if len == room {
                        assert_eq!(
                            took_one_copy,
                            mode != "off" || from.is_some() || to == Some(0),
                            "{mode} {from:?} {to:?}"
                        );
                    }
                }
            }
            pair.expect_nothing_left();
        }
    });
}

#[test]
fn eager_messages_take_one_copy_where_either_side_has_a_message_buffer() {
    watched(|| {
        for places in [(Some(0), None), (None, Some(0)), (Some(0), Some(0))] {
            let mut pair = Pair::with(SHM, &[("single_copy", "off")]);
            eventually(|| pass(&mut pair, places, EAGER, EAGER));
        }
    });
}

#[test]
fn denied_system_calls_cost_only_speed() {
    for (call, takes_one_copy) in [(libc::SYS_process_vm_writev, true), (libc::SYS_process_vm_readv, false)] {
        // The filter applies to this new thread, and to the service threads that it starts.
        watched(move || {
            crate::support::seccomp::deny(call);
            let mut pair = Pair::with(SHM, BOTH);
            (0..3).for_each(|_| assert_eq!(pass(&mut pair, (None, None), 4 * MIB, 4 * MIB), takes_one_copy));
            pass(&mut pair, (None, None), EAGER, EAGER);
            pass(&mut pair, (None, Some(7)), MIB, MIB);
            for places in [(Some(0), None), (None, Some(0)), (Some(0), Some(0))] {
                assert!(pass(&mut pair, places, MIB, MIB));
            }
        });
    }
}

#[test]
fn the_default_tries_both_ways() {
    watched(|| {
        let mut pair = Pair::new(SHM);
        let copies = (0..40).filter(|_| pass(&mut pair, (None, None), MIB, MIB)).count();
        assert!((5..35).contains(&copies), "{copies}");
    });
}

#[test]
fn an_offered_eager_send_needs_no_receive() {
    watched(|| {
        let mut pair = Pair::with(SHM, BOTH);
        let sends: Vec<_> = (0..3).map(|seed| pair.start_send(1, seed, EAGER)).collect();
        // Only the sender's polling drives this.
        eventually(|| sends.iter().all(|send| pair.sender().test(send)));
        pair.expect_sent(sends);
        (0..3).for_each(|seed| _ = pair.expect_next(1, seed, EAGER));
        pair.expect_nothing_left();
    });
}

#[test]
fn a_share_that_only_the_sender_can_copy_outlasts_many_later_ones() {
    watched(|| {
        let role = Role::new("sender", |parent| {
            let mut worker = SHM.worker_with(BOTH);
            let to = worker.connect(&parent.hear::<Address>()).unwrap();
            let _sends: Vec<_> =
                (0..100).map(|seed| worker.start_send(to, 1, pattern(seed, 300_000))).collect();
            worker.send(to, Envelope::tag(2).level(Level::Delivered), b"").unwrap();
            parent.say("sent");
            parent.wait();
        });
        let (mut child, mut worker) = (role.spawn(), SHM.worker_with(BOTH));
        child.say(worker.address());
        child.hear::<String>();
        child.stop();
        let buffer = worker.context().message_buffer(300_000).unwrap();
        let first = worker.start_recv_into(1, buffer);
        (1..100).for_each(|seed| assert_pattern(&worker.recv_payload(1).unwrap().1, seed, 300_000));
        child.resume();
        assert_pattern(&contents(&worker.wait(first).unwrap().1), 0, 300_000);
    });
}

#[test]
fn a_strided_receive_takes_an_offered_message_in_chunks() {
    watched(|| {
        let mut pair = Pair::with(SHM, BOTH);
        for len in [EAGER, MIB] {
            let layout = Layout::strided(0, len / 2, &[(2, len)]).unwrap();
            let receive = pair.receiver().start_recv_laid_out(1, vec![0u8; 2 * len], &layout);
            let send = pair.start_send(1, 5, len);
            let bytes = pair.finish(Side::Receiver, receive).unwrap().1;
            assert_pattern(&[&bytes[..len / 2], &bytes[len..len + len / 2]].concat(), 5, len);
            pair.expect_sent([send]);
        }
        assert_eq!(single_copies(pair.receiver()), 0);
    });
}

#[test]
fn a_message_buffer_refuses_bytes_that_it_lacks() {
    let context = SHM.context(&[("max_allocation", "1M")]);
    let slice = context.message_buffer(100).unwrap().slice(10..20).unwrap();
    failure(slice.write(3, &[0u64]), ErrorKind::InvalidInput);
    failure(slice.read(usize::MAX, &mut [0u8]), ErrorKind::InvalidInput);
    failure(slice.slice(..11), ErrorKind::InvalidInput);
    failure(context.message_buffer(MIB + 1), ErrorKind::Limit);
    assert!(context.message_buffer(0).unwrap().is_empty());
}

/// Sends the same long message again and again.
fn streaming_sender(offset: Option<usize>) -> Role {
    Role::new("sender", move |parent| {
        let mut worker = SHM.worker_with(BOTH);
        let to = worker.connect(&parent.hear::<Address>()).unwrap();
        let mut buffer = Buffer::of(&worker, pattern(1, 16 * MIB), offset);
        loop {
            let result;
            (result, buffer) = buffer.send(&mut worker, to, 1).wait(&mut worker);
            result.unwrap();
        }
    })
}

fn a_stopped_sender_writes_no_buffer_that_was_handed_back(from: Option<usize>, to: Option<usize>) {
    let role = streaming_sender(from);
    let (mut child, mut worker) = (role.spawn(), SHM.worker_with(BOTH));
    child.say(worker.address());
    let marker = vec![0x55; 16 * MIB];
    for round in 0..12 {
        let buffer = Buffer::of(&worker, marker.clone(), to);
        worker.probe(1).unwrap();
        let receive =
            buffer.recv(&mut worker, Filter::tag(1).timeout(Duration::from_millis(1 + round % 3 * 20)));
        // This shares the copy. The sender is stopped at some point of its half.
        worker.progress().unwrap();
        thread::sleep(Duration::from_micros(round * 40));
        child.stop();
        let (result, mut buffer) = receive.wait(&mut worker);
        match result {
            Ok(len) => assert_pattern(&buffer.bytes()[..len], 1, 16 * MIB),
            Err(kind) => assert_eq!(kind, ErrorKind::TimedOut),
        }
        buffer.fill(&marker);
        child.resume();
        // The second of these comes only once the sender has gone on.
        (0..2).for_each(|_| assert_pattern(&worker.recv_payload(1).unwrap().1, 1, 16 * MIB));
        assert!(buffer.bytes() == marker, "the buffer was written after round {round} had ended");
    }
    assert!(single_copies(&mut worker) >= 12);
}

#[test]
fn a_stopped_sender_writes_no_ordinary_buffer_that_was_handed_back() {
    watched(|| a_stopped_sender_writes_no_buffer_that_was_handed_back(None, None));
}

#[test]
fn a_stopped_sender_writes_no_message_buffer_that_was_handed_back() {
    watched(|| a_stopped_sender_writes_no_buffer_that_was_handed_back(Some(0), Some(0)));
}

#[test]
fn a_stopped_sender_of_ordinary_memory_writes_no_message_buffer_that_was_handed_back() {
    watched(|| a_stopped_sender_writes_no_buffer_that_was_handed_back(None, Some(0)));
}

/// Receives messages until it gets an empty one, and checks their bytes.
fn checking_receiver() -> Role {
    Role::new("receiver", |parent| {
        let mut worker = SHM.worker_with(BOTH);
        parent.say(worker.address());
        let mut buffer = vec![0u8; 16 * MIB];
        while let len @ 1.. = worker.recv(1, &mut buffer).unwrap().len() {
            assert!(
                buffer[..len] == vec![7; len],
                "a message had bytes that were written after its send had ended"
            );
        }
    })
}

#[test]
fn a_stopped_receiver_gets_nothing_that_was_written_after_the_send_timed_out() {
    watched(|| {
        let role = checking_receiver();
        for offset in [None, Some(0)] {
            let (mut child, mut worker): (Child, _) = (role.spawn(), SHM.worker_with(BOTH));
            let to = worker.connect(&child.hear::<Address>()).unwrap();
            let mut buffer = Buffer::of(&worker, vec![0; 16 * MIB], offset);
            let (good, bad) = (vec![7; 16 * MIB], vec![9; 16 * MIB]);
            for round in 0..10 {
                worker.send(to, Envelope::tag(1).level(Level::Matched), &[7u8]).unwrap();
                buffer.fill(&good);
                let send = buffer.send(&mut worker, to, Envelope::tag(1).timeout(Duration::from_millis(10)));
                thread::sleep(Duration::from_micros(round * 100));
                child.stop();
                buffer = send.wait(&mut worker).1;
                buffer.fill(&bad);
                child.resume();
            }
            worker.send(to, Envelope::tag(1).level(Level::Matched), b"").unwrap();
            child.finish();
        }
    });
}

#[test]
fn a_killed_sender_fails_the_receive_or_completes_it_whole() {
    watched(|| {
        let role = streaming_sender(None);
        for round in 0..4 {
            let (mut child, mut worker) = (role.spawn(), SHM.worker_with(BOTH));
            child.say(worker.address());
            let from = worker.probe(1).unwrap().source();
            let receive = worker.start_recv(Filter::tag(1).source(from), vec![0u8; 16 * MIB]);
            (0..round).for_each(|_| _ = worker.progress().unwrap());
            child.kill();
            match worker.wait(receive) {
                Ok((_, bytes)) => assert_pattern(&bytes, 1, 16 * MIB),
                Err(failed) => assert_eq!(failed.error.kind(), ErrorKind::PeerLost),
            }
        }
    });
}

/// The bytes of the lanes, regions and message buffers that this process has mapped.
fn mapped_bytes() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let len = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    maps.lines().filter(|line| line.contains("memfd:lanewire")).map(len).sum()
}

#[test]
fn a_peer_maps_only_the_buffers_that_were_used_with_it_and_forgets_those_that_have_gone() {
    watched(|| {
        crate::support::isolated(|| {
            let mut pair = Pair::new(SHM);
            let _unused = pair.sender().context().message_buffer(64 * MIB).unwrap();
            pair.settle();
            let before = mapped_bytes();
            (0..20).for_each(|_| assert!(pass(&mut pair, (Some(0), Some(0)), MIB, MIB)));
            assert!(mapped_bytes() < before + 3 * MIB, "{} more bytes are mapped", mapped_bytes() - before);
        })
    });
}
