#![allow(unsafe_code)]

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use super::{chooser::Chooser, *};
use crate::{
    os::{self, mapping::Mapping, socket::Socket},
    region::{BufferMemory, Mappings, Registry},
    transport::shm::{self, PAIR_LEN, tests::budget},
};

const LEN: usize = 4 * PIECE;
const WATCHDOG: Duration = Duration::from_secs(60);

fn pair() -> (Sender, Receiver) {
    let name = format!("lanewire-test-{}", os::random_id().unwrap());
    let listener = Socket::listen_unix(&name).unwrap();
    let (near, far) = (Socket::dial_unix(&name).unwrap(), listener.accept().unwrap());
    let (mapping, file) = Mapping::create(PAIR_LEN).unwrap();
    let (near, _) = shm::open(mapping, Some(near), true, budget());
    let (far, _) = shm::open(Mapping::attach(&file, PAIR_LEN).unwrap(), Some(far), false, budget());
    (near.single_copy(SingleCopyMode::Both).0, far.single_copy(SingleCopyMode::Both).1)
}

fn share(receiver: &mut Receiver, buffer: &mut [u8]) -> u64 {
    // SAFETY: each test closes the share before it reads or drops the buffer.
    unsafe { receiver.share(Target { start: buffer.as_mut_ptr(), buffer: None }, 0..buffer.len()) }.unwrap()
}

#[test]
fn the_two_sides_claim_each_piece_once() {
    let ((mut sender, mut receiver), mut payload, mut buffer) = (pair(), vec![7u8; LEN], vec![0u8; LEN]);
    let ticket = share(&mut receiver, &mut buffer);
    assert!(matches!(receiver.poll(ticket, 0, false), ShareState::Pending));
    assert!(matches!(receiver.poll(ticket, 0, true), ShareState::Claimed(PIECE)));
    // SAFETY: the payload has that length.
    let mut help = || unsafe { sender.help(ticket, (payload.as_mut_ptr(), LEN), |_, _, _| None) };
    assert!(matches!(
        [help(), help(), help(), help()],
        [Help::More, Help::More, Help::Last, Help::NothingLeft]
    ));
    assert!(matches!(receiver.poll(ticket, PIECE, true), ShareState::Written(LEN)));
    assert!(buffer[..PIECE].iter().all(|&byte| byte == 0) && buffer[PIECE..].iter().all(|&byte| byte == 7));
}

#[test]
fn a_share_beyond_the_payload_is_refused() {
    let ((mut sender, mut receiver), mut payload, mut buffer) = (pair(), vec![7u8; LEN - 1], vec![0u8; LEN]);
    let ticket = share(&mut receiver, &mut buffer);
    // SAFETY: the payload has that length.
    unsafe { sender.help(ticket, (payload.as_mut_ptr(), LEN - 1), |_, _, _| None) };
    assert!(matches!(receiver.poll(ticket, 0, true), ShareState::Refused));
    assert!(buffer.iter().all(|&byte| byte == 0));
}

/// Has the sender claim a piece and block. The share is then closed, and the sender goes on.
fn close_under_a_blocked_sender(mut sender: Sender, mut receiver: Receiver, ticket: u64, mappings: Mappings) {
    let ((claimed, has_claimed), (closed, has_closed)) = (mpsc::channel(), mpsc::channel());
    let sending = thread::spawn(move || {
        let (piece, mut payload) = (sender.claim(ticket).unwrap(), vec![7u8; LEN]);
        claimed.send(()).unwrap();
        has_closed.recv_timeout(WATCHDOG).expect("the close waits for the sender");
        let locate = |key, offset, len| mappings.locate_buffer(key, offset, len);
        // SAFETY: the payload has that length, and the mappings keep what they locate.
        unsafe { sender.write(piece, (payload.as_mut_ptr(), LEN), locate) };
    });
    has_claimed.recv_timeout(WATCHDOG).unwrap();
    receiver.close(ticket);
    closed.send(()).unwrap();
    sending.join().unwrap();
}

#[test]
fn a_claimed_piece_is_not_written_once_its_share_is_closed() {
    let ((sender, mut receiver), mut buffer) = (pair(), vec![1u8; LEN]);
    let ticket = share(&mut receiver, &mut buffer);
    close_under_a_blocked_sender(sender, receiver, ticket, Mappings::default());
    assert!(buffer.iter().all(|&byte| byte == 1));
}

#[test]
fn a_claimed_piece_does_not_reach_a_message_buffer_once_its_share_is_closed() {
    let ((sender, mut receiver), registry) = (pair(), Arc::new(Registry::new()));
    let (memory, mut mappings) = (BufferMemory::allocate(&registry, LEN).unwrap(), Mappings::default());
    let start = memory.backing.base();
    mappings.add(std::os::fd::AsFd::as_fd(memory.file()).try_clone_to_owned().unwrap()).unwrap();
    let target = Target { start, buffer: Some((memory.clone(), memory.key(), 0)) };
    // SAFETY: the buffer has that length, and nothing else uses it.
    let ticket = unsafe {
        start.write_bytes(1, LEN);
        receiver.share(target, 0..LEN).unwrap()
    };
    close_under_a_blocked_sender(sender, receiver, ticket, mappings);
    // SAFETY: as above, and the sender has ended.
    assert!(unsafe { std::slice::from_raw_parts(start, LEN) }.iter().all(|&byte| byte == 1));
    assert!(registry.buffer_at(start, LEN).is_none(), "peers would no longer see all of its bytes");
}

#[test]
fn nothing_is_read_between_a_recall_and_its_frame() {
    let ((sender, mut receiver), payload, mut buffer) = (pair(), [7u8; 64], [0u8; 64]);
    let (source, target) = (Source::Remote(payload.as_ptr().expose_provenance() as u64), buffer.as_mut_ptr());
    // SAFETY: the buffer has that length.
    let copy = |receiver: &mut Receiver, bytes| unsafe { receiver.copy(source, target, bytes, 64) }.unwrap();
    sender.recall();
    assert!(!copy(&mut receiver, 0..16));
    receiver.on_recall();
    assert!(copy(&mut receiver, 16..32));
    drop(sender);
    assert!(!copy(&mut receiver, 32..64));
    assert_eq!(buffer, [[0; 16], [7; 16], [0; 16], [0; 16]].concat()[..]);
}

/// Passes messages that take the given times, and counts those that take the single copy.
fn single_copies(chooser: &mut Chooser, len: usize, count: usize, mut time: impl FnMut(Way) -> u32) -> usize {
    let pass = |_| {
        let way = chooser.way(len);
        chooser.record(len, way, Some(time(way)));
        way
    };
    (0..count).map(pass).filter(|&way| way == Way::SingleCopy).count()
}

fn costs(ring: u32, single_copy: u32) -> impl Fn(Way) -> u32 {
    move |way| if way == Way::Ring { ring } else { single_copy }
}

#[test]
fn each_size_takes_its_faster_way_as_the_times_change() {
    let chooser = &mut Chooser::default();
    assert!(single_copies(chooser, 1 << 20, 10_000, costs(100, 30)) > 9800);
    assert!(single_copies(chooser, 64 << 10, 40_000, costs(30, 100)) < 1000);
    single_copies(chooser, 1 << 20, 10_000, costs(30, 100));
    assert!(single_copies(chooser, 1 << 20, 10_000, costs(30, 100)) < 100);
}

#[test]
fn one_interrupted_message_decides_nothing() {
    for interrupted in 0..40 {
        let mut times = (0..).map(|at| if at == interrupted { 1000 } else { 1 });
        let time = |way| costs(30, 100)(way) * times.next().unwrap();
        assert!(single_copies(&mut Chooser::default(), 1 << 20, 200, time) < 20);
    }
}

#[test]
fn a_trial_without_times_ends() {
    let chooser = &mut Chooser::default();
    single_copies(chooser, 1 << 20, 25, costs(30, 100));
    assert_eq!(chooser.way(1 << 20), Way::SingleCopy);
    (0..600).for_each(|_| chooser.record(1 << 20, Way::Ring, None));
    assert_eq!(chooser.way(1 << 20), Way::Ring);
}
