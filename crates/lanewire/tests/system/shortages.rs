//! Shortages that pass must not cost a pair its shm lane, or a region its mapping. Root is exempt from the limit on
//! descriptors in flight, so the tests of descriptors run in a process of their own, as an ordinary user.

use std::{
    env,
    fs::{self, File},
    hint::black_box,
    io::IoSlice,
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
    process, thread,
    time::{Duration, Instant},
};

use lanewire::{ContextBuilder, Endpoint, Error, ErrorKind, Filter, Remote, Rights, Worker};
use rustix::{
    io::Errno,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
    process::{Resource, Rlimit, Signal, Uid, setrlimit},
    thread::set_thread_uid,
};

use crate::{
    defaults,
    hosts::Host,
    pattern,
    peer::{Peer, run_again},
    watched,
};

const IN_CHILD: &str = "SYSTEM_TEST_AS_USER";
const LIMIT: u64 = 64;
/// Many times the head start that shm has over tcp.
const SHORTAGE: Duration = Duration::from_millis(300);

fn as_ordinary_user(test: impl FnOnce() + Send + 'static) {
    as_ordinary_user_on(|_| (), test);
}

fn as_ordinary_user_on(prepare: fn(&Host), test: impl FnOnce() + Send + 'static) {
    let name = thread::current().name().unwrap().to_owned();
    watched(move || {
        if env::var_os(IN_CHILD).is_some() {
            setrlimit(Resource::Nofile, Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) }).unwrap();
            // The kernel counts for each user, so tests that run side by side need different ones.
            set_thread_uid(Uid::from_raw(20_000 + process::id() % 40_000)).unwrap();
            return test();
        }
        let host = Host::new();
        prepare(&host);
        // With an arena of its own, a service thread would still have memory when the test has used up the rest.
        let output = run_again(&name, &[]).env(IN_CHILD, "1").env("MALLOC_ARENA_MAX", "1").output().unwrap();
        let [report, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(report.contains("1 passed"), "{report}{errors}");
    });
}

/// Puts descriptors in flight until the kernel refuses more. They are given back when the sockets are dropped.
fn use_up_descriptors_in_flight() -> (UnixStream, UnixStream) {
    let (sockets, file) = (UnixStream::pair().unwrap(), File::open("/dev/null").unwrap());
    let send = || {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&sockets.0, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT).err()
    };
    assert_eq!((0..2 * LIMIT).find_map(|_| send()), Some(Errno::TOOMANYREFS));
    sockets
}

fn use_up_descriptors() -> Vec<File> {
    (0..LIMIT).map_while(|_| File::open("/dev/null").ok()).collect()
}

fn workers(settings: ContextBuilder) -> [Worker; 2] {
    [(); 2].map(|()| settings.clone().devices("lo").secret("shortage").build().unwrap().worker().unwrap())
}

/// Starts wireup, and gives it time to meet the shortage.
fn connect_during(client: &mut Worker, to: Endpoint, time: Duration) {
    let (_send, end) = (client.start_send(to, 1, b"hello"), Instant::now() + time);
    while Instant::now() < end {
        client.wait_for_activity(Some(Duration::from_millis(1))).unwrap();
    }
}

#[track_caller]
fn assert_lane(client: &mut Worker, to: Endpoint, lane: &str) {
    client.wait_connected(to).unwrap();
    let explanation = client.explain(to).unwrap();
    assert_eq!(explanation.lanes[0].local, lane, "{explanation}");
}

#[test]
fn a_pair_waits_for_room_for_descriptors_in_flight() {
    as_ordinary_user(|| {
        for by_listener in [false, true] {
            let [mut server, mut client] = workers(defaults());
            let in_flight = use_up_descriptors_in_flight();
            let to = match by_listener {
                true => client.dial_lazily(&server.listen("127.0.0.1:0").unwrap().to_string()),
                false => client.connect(&server.address()),
            };
            let to = to.unwrap();
            connect_during(&mut client, to, 4 * SHORTAGE);
            drop(in_flight);
            assert_lane(&mut client, to, "shm/memory");
        }
    });
}

#[test]
fn a_shortage_that_lasts_is_named() {
    as_ordinary_user(|| {
        let (_in_flight, hurried) = (use_up_descriptors_in_flight(), defaults().set("connect_timeout", "2s"));
        let [server, mut client] = workers(hurried.clone());
        let to = client.connect(&server.address()).unwrap();
        assert_lane(&mut client, to, "tcp/lo");
        assert!(client.explain(to).unwrap().to_string().contains("in flight than RLIMIT_NOFILE"));
        drop((client, server));

        let [server, mut client] = workers(hurried.transports("shm"));
        let to = client.connect(&server.address()).unwrap();
        let error = client.wait_connected(to).unwrap_err();
        assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("ulimit -n"), "{error}");
    });
}

/// With these few descriptors, the dialler's socket fails, or the peer's, or the shared memory's. tcp needs two.
#[test]
fn a_pair_waits_for_descriptors_that_are_soon_closed() {
    as_ordinary_user(|| {
        for free in 0..3 {
            let [server, mut client] = workers(defaults());
            let (to, mut files) = (client.connect(&server.address()).unwrap(), use_up_descriptors());
            files.truncate(files.len() - free);
            connect_during(&mut client, to, SHORTAGE / 6);
            drop(files);
            assert_lane(&mut client, to, "shm/memory");
        }
    });
}

#[test]
fn pairs_wait_for_room_in_a_backlog() {
    watched(|| {
        let host = Host::new();
        host.run("echo 1 > /proc/sys/net/core/somaxconn");
        let peer = Peer::start(&host, &[], &[]);
        peer.signal(Signal::STOP);
        let mut clients = [(); 6].map(|()| host.node(defaults()));
        let endpoints = clients.each_mut().map(|client| {
            let to = peer.connect(client.worker());
            connect_during(client.worker(), to, SHORTAGE / 3);
            to
        });
        peer.signal(Signal::CONT);
        for (client, to) in clients.iter_mut().zip(endpoints) {
            assert_lane(client.worker(), to, "shm/memory");
        }
    });
}

#[test]
fn a_region_is_mapped_once_a_shortage_has_passed() {
    const LEN: usize = 5 << 20;
    // The region has its keys and marks before its data.
    let mappings = || {
        let is_region = |line: &&str| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            let [start, end] = [start, end].map(|at| usize::from_str_radix(at, 16).unwrap());
            line.contains("memfd:lanewire") && (LEN..LEN + (1 << 20)).contains(&(end - start))
        };
        fs::read_to_string("/proc/self/maps").unwrap().lines().filter(is_region).count()
    };
    as_ordinary_user(move || {
        let shortages: [fn() -> Box<dyn Send>; 2] =
            [|| Box::new(use_up_descriptors_in_flight()), || Box::new(use_up_descriptors())];
        for shortage in shortages {
            let [server, mut client] = workers(defaults());
            let (region, to) =
                (server.context().allocate(LEN).unwrap(), client.connect(&server.address()).unwrap());
            let remote = Remote::at(to, region.key(.., Rights::ALL).unwrap(), 0);
            assert_lane(&mut client, to, "shm/memory");
            let mut get = || {
                client.get(&remote, &mut [0u64]).unwrap();
                client.wait_for_activity(Some(Duration::from_millis(5))).unwrap();
            };
            let shortage = shortage();
            (0..20).for_each(|_| get());
            drop(shortage);
            assert!((0..1000).any(|_| {
                get();
                mappings() == 2
            }));
        }
    });
}

fn limit(resource: Resource, bytes: u64) {
    setrlimit(resource, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap();
}

#[test]
fn messages_and_regions_work_under_a_limit_on_file_size() {
    as_ordinary_user(|| {
        // The first limit allows a pair's rings, but not the region.
        for (bytes, lane) in [(2 << 20, "shm/memory"), (0, "tcp/lo")] {
            limit(Resource::Fsize, bytes);
            let [server, mut client] = workers(defaults());
            let [to, own] = [server.address(), client.address()].map(|it| client.connect(&it).unwrap());
            assert_lane(&mut client, to, lane);
            assert_lane(&mut client, own, "self/memory");
            let region = server.context().allocate(4 << 20).unwrap();
            let remote = Remote::at(to, region.key(.., Rights::ALL).unwrap(), 0);
            for value in 1..100u64 {
                let mut read = [0u64];
                client.put(&remote, &[value]).unwrap();
                client.get(&remote, &mut read).unwrap();
                assert_eq!(read, [value]);
            }
        }
        let [server, mut client] = workers(defaults().transports("shm"));
        let to = client.connect(&server.address()).unwrap();
        let error = client.wait_connected(to).unwrap_err();
        assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("ulimit -f"), "{error}");
    });
}

#[test]
fn a_send_without_memory_for_its_lanes_buffer_gives_limit() {
    as_ordinary_user(|| {
        let [mut server, mut client] = workers(defaults().transports("tcp"));
        let to = client.connect(&server.address()).unwrap();
        client.send(to, 1, b"hello").unwrap();
        server.recv_payload(Filter::any()).unwrap();
        let outcome = without_memory(|| (0..1000).try_for_each(|_| client.send(to, 1, &[0u8; 8000])));
        assert_names_the_limit(&outcome.unwrap_err());
    });
}

/// Runs `work` while less than two pieces are left of the address space, on which the process has a cap.
fn without_memory<T>(work: impl FnOnce() -> T) -> T {
    const PIECE: usize = 64 << 10;
    let (mut pieces, spare) = (Vec::with_capacity(1 << 16), Vec::<u8>::with_capacity(PIECE));
    loop {
        let mut piece = Vec::<u8>::new();
        if piece.try_reserve_exact(PIECE).is_err() {
            break;
        }
        pieces.push(piece);
    }
    drop(black_box(spare));
    let outcome = work();
    drop(black_box(pieces));
    outcome
}

#[track_caller]
fn assert_names_the_limit(error: &Error) {
    let text = error.to_string();
    let is_named = text.contains("no memory for its buffers") && text.contains("ulimit -v");
    assert!(error.kind() == ErrorKind::Limit && is_named, "{error}");
}

/// A server and its client, which has sent it one message of this length.
fn warm_pair(settings: ContextBuilder, len: usize) -> (Worker, Worker, Endpoint) {
    let [mut server, mut client] = workers(settings);
    let (to, receive) = (client.connect(&server.address()).unwrap(), server.start_recv(1, vec![0u8; len]));
    client.send(to, 1, &pattern(len, 0)).unwrap();
    server.wait(receive).unwrap();
    (server, client, to)
}

/// A message of this length is sent from the user's buffer.
const LENT: usize = 250 << 10;

#[test]
fn a_send_without_memory_to_encrypt_it_gives_limit() {
    as_ordinary_user(|| {
        let (_server, mut client, to) =
            warm_pair(defaults().transports("tcp").eager_limit(LENT).encrypt(true), 100);
        let message = pattern(LENT, 0);
        assert_names_the_limit(&without_memory(|| client.send(to, 1, &message)).unwrap_err());
    });
}

#[test]
fn an_abandoned_send_without_memory_for_its_copy_gives_limit_and_no_wrong_bytes() {
    as_ordinary_user(|| {
        let (mut server, mut client, to) = warm_pair(defaults().transports("tcp").eager_limit(LENT), 100);
        let (message, receive) = (pattern(LENT, 0), server.start_recv(1, vec![0u8; LENT]));
        let mut message = without_memory(|| {
            let send = client.start_send(to, 1, message);
            client.abandon(send)
        });
        message.fill(0xff);
        assert_names_the_limit(&client.recv_payload(Filter::any().source(to)).unwrap_err());
        server.cancel(&receive);
        if let Ok((_, received)) = server.wait(receive) {
            assert!(received == pattern(LENT, 0));
        }
    });
}

#[test]
fn a_receive_without_memory_to_reorder_its_packets_gives_limit() {
    const LEN: usize = 4 << 20;
    let lose_packets =
        |host: &Host| host.firewall("filter hook input", "meta l4proto udp numgen random mod 100 < 20 drop");
    as_ordinary_user_on(lose_packets, || {
        let (mut server, mut client, to) = warm_pair(defaults().transports("udp"), LEN);
        let from = server.connect(&client.address()).unwrap();
        let (message, receive) =
            (pattern(LEN, 0), server.start_recv(Filter::tag(1).source(from), vec![0u8; LEN]));
        let (_send, outcome) = without_memory(|| (client.start_send(to, 1, message), server.wait(receive)));
        assert_names_the_limit(&outcome.map(drop).unwrap_err().error);
    });
}

#[test]
fn a_worker_without_memory_for_arriving_packets_gives_limit() {
    as_ordinary_user(|| {
        let [mut server, mut client] = workers(defaults().transports("udp"));
        let to = client.connect(&server.address()).unwrap();
        let receive = server.start_recv(1, vec![0u8; 1]);
        let outcome = without_memory(|| {
            client.send(to, 1, b"a").and_then(|()| client.recv_payload(Filter::any().source(to)))
        });
        let error = outcome.map(drop).unwrap_err();
        server.cancel(&receive);
        assert_names_the_limit(&error);
    });
}

/// Sends a long message over udp with no room for a buffer of 32 KiB, after one that has filled the client's outbox to its capacity.
fn send_over_udp_without_memory(prepare: fn(&mut Worker, Endpoint)) -> Result<(), Error> {
    let (mut server, mut client, to) = warm_pair(defaults().transports("udp").eager_limit(LENT), 16 << 10);
    // The server shares the process, and its outbox needs room for acknowledgements.
    let from = server.connect(&client.address()).unwrap();
    [1000, 0].into_iter().for_each(|len| server.send(from, 2, &pattern(len, 0)).unwrap());
    prepare(&mut client, to);
    let (message, receive) = (pattern(LENT, 1), server.start_recv(1, vec![0u8; LENT]));
    without_memory(|| {
        let _most_of_the_rest = black_box(Vec::<u8>::with_capacity(40 << 10));
        client.send(to, 1, &message)?;
        assert!(server.wait(receive)?.1 == message);
        Ok(())
    })
}

#[test]
fn a_send_without_memory_for_the_head_of_its_frame_gives_limit() {
    as_ordinary_user(|| assert_names_the_limit(&send_over_udp_without_memory(|_, _| ()).unwrap_err()));
}

#[test]
fn a_worker_without_memory_for_a_long_batch_sends_short_ones() {
    // One more message doubles the outbox, which leaves only the batch to grow.
    as_ordinary_user(|| send_over_udp_without_memory(|client, to| client.send(to, 2, b"").unwrap()).unwrap());
}
