//! The promises of byte streams.

use std::{
    io::{self, ErrorKind::*, IoSlice},
    time::Duration,
};

use lanewire::{ByteStream, Error, ErrorKind, StreamListener};
use tokio::io::{AsyncReadExt, AsyncWriteExt, split};

use crate::{
    rig::{Pair, Rig, Wakes, echo, fill_inboxes, within_polls},
    support::{KIB, MIB, Random, Role, assert_pattern, failure, pattern},
};

pub const PORT: u16 = 80;
const FIRST_WINDOW: usize = 128 * KIB;
const BACKLOG: usize = 1024;

on_every_rig!(
    both_directions_flow_at_once_in_separate_tasks,
    a_half_close_leaves_the_other_direction_open,
    slow_readers_hold_up_only_their_own_writers,
    a_window_grows_only_within_the_budget,
    bytes_flow_while_unmatched_messages_fill_the_budget,
    a_drop_is_an_error_unless_the_stream_was_shut_down,
    a_write_fails_once_its_reader_is_gone,
    connects_are_refused_without_a_listener_and_past_the_backlog,
    dropped_futures_lose_nothing,
    a_new_session_does_not_continue_the_streams_of_the_old,
    full_inboxes_do_not_hide_the_end_of_a_peer,
    closing_a_worker_ends_the_streams_on_both_sides,
    a_dialled_stream_delivers_and_then_disconnects,
    dialled_streams_leave_no_endpoints_behind,
    a_killed_peer_is_an_error_after_the_last_byte,
    a_writer_waits_for_a_stopped_peer_and_goes_on,
);

pub async fn open(pair: &Pair, listener: &mut StreamListener) -> (ByteStream, ByteStream) {
    (pair.near.connect_stream(pair.to_far, PORT).await.unwrap(), listener.accept().await.unwrap())
}

async fn one_stream(rig: Rig) -> (Pair, ByteStream, ByteStream) {
    let pair = rig.pair().await;
    let (near, far) = open(&pair, &mut pair.far.listen_for_streams(PORT).unwrap()).await;
    (pair, near, far)
}

/// What a stream gives until it ends, and how it ends.
async fn drain(stream: &mut ByteStream) -> (Vec<u8>, io::Result<usize>) {
    let mut bytes = Vec::new();
    let end = stream.read_to_end(&mut bytes).await;
    (bytes, end)
}

#[track_caller]
fn cause<T: std::fmt::Debug>(result: io::Result<T>, kind: io::ErrorKind) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error.downcast().unwrap()
}

/// Returns once each side has handled all that the other sent before.
pub async fn settle(pair: &Pair) {
    for (from, to) in [(&pair.near, pair.to_far), (&pair.far, pair.to_near)] {
        failure(from.connect_stream(to, PORT + 1).await, ErrorKind::Rejected);
    }
}

/// Writes until the window is used up, and returns how much that took.
async fn fill(pair: &Pair, stream: &mut ByteStream, bytes: &[u8]) -> usize {
    let (mut written, mut idle_rounds) = (0, 0);
    while idle_rounds < 2 {
        match within_polls(3, stream.write(&bytes[written..])).await {
            Some(len) => (written, idle_rounds) = (written + len.unwrap(), 0),
            None => idle_rounds += 1,
        }
        assert!(written < bytes.len(), "nothing stops the writer");
        settle(pair).await;
    }
    written
}

async fn both_directions_flow_at_once_in_separate_tasks(rig: Rig) {
    const LEN: usize = 5 * MIB + 3;
    let (pair, near, far) = one_stream(rig).await;
    assert_eq!((near.peer(), far.peer()), (pair.to_far, pair.to_near));
    let mut tasks = Vec::new();
    for (seed, stream) in [(0, near), (1, far)] {
        let (mut reader, mut writer) = split(stream);
        tasks.push(rig.spawn(async move {
            let (bytes, mut random) = (pattern(seed, LEN), Random(seed));
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let mut ahead = rest;
                let slices = [(); 5]
                    .map(|()| IoSlice::new(ahead.split_off(..random.length(18).min(ahead.len())).unwrap()));
                rest = &rest[writer.write_vectored(&slices).await.unwrap()..];
            }
            writer.shutdown().await.unwrap();
        }));
        tasks.push(rig.spawn(async move {
            let (mut bytes, mut random, mut buffer) = (Vec::new(), Random(seed), vec![0; MIB]);
            while let len @ 1.. = reader.read(&mut buffer[..1 + random.length(19)]).await.unwrap() {
                bytes.extend_from_slice(&buffer[..len]);
            }
            assert_pattern(&bytes, 1 - seed, LEN);
        }));
    }
    for task in tasks {
        task.await;
    }
}

async fn a_half_close_leaves_the_other_direction_open(rig: Rig) {
    let (_pair, mut near, mut far) = one_stream(rig).await;
    let slices = [&b"qu"[..], b"", b"estion"].map(IoSlice::new);
    assert_eq!(near.write_vectored(&slices).await.unwrap(), 8);
    near.shutdown().await.unwrap();
    near.shutdown().await.unwrap();
    cause(near.write(b"late").await, BrokenPipe);
    for expected in [&b"question"[..], b""] {
        let (bytes, end) = drain(&mut far).await;
        assert_eq!((&bytes[..], end.unwrap()), (expected, expected.len()));
    }
    far.write_u32(42).await.unwrap();
    assert_eq!(near.read_u32().await.unwrap(), 42);
}

async fn slow_readers_hold_up_only_their_own_writers(rig: Rig) {
    // The unread bytes come to four times the budget.
    let pair = rig.pair_with(&[("unmatched_budget", "1M")]).await;
    let (mut listener, bytes) = (pair.far.listen_for_streams(PORT).unwrap(), pattern(1, MIB));
    let mut stalled = Vec::new();
    for _ in 0..32 {
        let (mut near, far) = open(&pair, &mut listener).await;
        assert_eq!(fill(&pair, &mut near, &bytes).await, FIRST_WINDOW);
        stalled.push((near, far));
    }
    let server = rig.spawn(echo(&pair.far, 1));
    assert_eq!(pair.near.call(pair.to_far, 1, b"call").await.unwrap().payload(), b"call");
    let (fresh, resumed) = (open(&pair, &mut listener).await, stalled.pop().unwrap());
    for ((mut near, mut far), written) in [(fresh, 0), (resumed, FIRST_WINDOW)] {
        let writer = rig.spawn(async move {
            near.write_all(&pattern(1, MIB)[written..]).await.unwrap();
            near.shutdown().await.unwrap();
        });
        assert_pattern(&drain(&mut far).await.0, 1, MIB);
        writer.await;
    }
    pair.far.close().await.unwrap();
    server.await;
}

async fn a_window_grows_only_within_the_budget(rig: Rig) {
    let most = if rig.transport.name == "shm" { MIB } else { 2 * MIB };
    let pair = rig.pair_with(&[("unmatched_budget", "20M")]).await;
    let (mut listener, mut buffer) = (pair.far.listen_for_streams(PORT).unwrap(), vec![0; 5 * MIB]);
    // Each stream gives its share back, or the later ones would get less.
    for _ in 0..4 {
        let ((mut near, mut far), mut window) = (open(&pair, &mut listener).await, 0);
        for _ in 0..6 {
            window = fill(&pair, &mut near, &buffer).await;
            far.read_exact(&mut buffer[..window]).await.unwrap();
        }
        assert!(most / 2 < window && window <= most, "the window has {window} bytes");
    }
}

/// Without credit, each chunk takes a rendezvous.
async fn bytes_flow_while_unmatched_messages_fill_the_budget(rig: Rig) {
    let pair = rig.pair_with(&[("unmatched_budget", "1M")]).await;
    let (mut near, mut far) = open(&pair, &mut pair.far.listen_for_streams(PORT).unwrap()).await;
    for _ in 0..160 {
        pair.near.send(pair.to_far, 1, vec![0u8; 8 * KIB]).await.unwrap();
    }
    settle(&pair).await;
    let rendezvous = || {
        pair.near.with(|worker| worker.stats()).unwrap().lanes.iter().map(|lane| lane.rendezvous).sum::<u64>()
    };
    let before = rendezvous();
    let writer = rig.spawn(async move {
        near.write_all(&pattern(1, MIB)).await.unwrap();
        near.shutdown().await.unwrap();
    });
    let (bytes, end) = drain(&mut far).await;
    writer.await;
    end.unwrap();
    assert_pattern(&bytes, 1, MIB);
    assert!(rendezvous() > before);
    for _ in 0..160 {
        pair.far.recv_payload(1).await.unwrap();
    }
}

async fn a_drop_is_an_error_unless_the_stream_was_shut_down(rig: Rig) {
    let pair = rig.pair().await;
    let mut listener = pair.far.listen_for_streams(PORT).unwrap();
    for (len, is_shut_down) in [(0, false), (100 * KIB, false), (0, true), (100 * KIB, true)] {
        let mut near = pair.near.connect_stream(pair.to_far, PORT).await.unwrap();
        near.write_all(&pattern(1, len)).await.unwrap();
        if is_shut_down {
            near.shutdown().await.unwrap();
        }
        drop(near);
        settle(&pair).await;
        let mut far = listener.accept().await.unwrap();
        let (bytes, end) = drain(&mut far).await;
        assert_pattern(&bytes, 1, len);
        for end in [end, far.read(&mut [0]).await] {
            match is_shut_down {
                true => _ = end.unwrap(),
                false => {
                    assert!(cause(end, ConnectionReset).to_string().contains("without shutting it down"))
                }
            }
        }
    }
}

async fn a_write_fails_once_its_reader_is_gone(rig: Rig) {
    let (pair, mut near, far) = one_stream(rig).await;
    fill(&pair, &mut near, &pattern(1, MIB)).await;
    let (mut write, wakes) = (Box::pin(near.write(b"more")), Wakes::new());
    wakes.park(&mut write);
    drop(far);
    rig.until(|| wakes.count() != 0).await;
    assert_eq!(cause(write.await, BrokenPipe).peer(), Some(pair.to_far));
    // Its bytes were never read.
    cause(near.shutdown().await, BrokenPipe);
}

async fn connects_are_refused_without_a_listener_and_past_the_backlog(rig: Rig) {
    let pair = rig.pair().await;
    let connect = async || pair.near.connect_stream(pair.to_far, PORT).await;
    let assert_refused = async || {
        assert!(
            failure(connect().await, ErrorKind::Rejected)
                .to_string()
                .contains("no listener on stream port 80")
        );
    };
    assert_refused().await;
    let mut listener = pair.far.listen_for_streams(PORT).unwrap();
    failure(pair.far.listen_for_streams(PORT), ErrorKind::InvalidInput);
    let mut waiting = Vec::new();
    for _ in 0..BACKLOG {
        waiting.push(connect().await.unwrap());
    }
    failure(connect().await, ErrorKind::Limit);
    let _accepted = listener.accept().await.unwrap();
    let mut last = connect().await.unwrap();
    drop(listener);
    cause(last.read(&mut [0]).await, ConnectionReset);
    assert_refused().await;
    waiting[0].write_all(b"it outlives its listener").await.unwrap();
    drop(pair.far.listen_for_streams(PORT).unwrap());
}

async fn dropped_futures_lose_nothing(rig: Rig) {
    const LEN: usize = 2 * MIB;
    let pair = rig.pair().await;
    let mut listener = pair.far.listen_for_streams(PORT).unwrap();
    assert!(within_polls(2, listener.accept()).await.is_none());
    drop(within_polls(1, pair.near.connect_stream(pair.to_far, PORT)).await);
    cause(listener.accept().await.unwrap().read(&mut [0]).await, ConnectionReset);

    let (mut near, mut far) = open(&pair, &mut listener).await;
    let (bytes, mut buffer, mut random) = (pattern(1, LEN), vec![0; LEN], Random(1));
    let (mut written, mut read) = (0, 0);
    while read < LEN {
        let write = near.write(&bytes[written..LEN.min(written + random.length(19))]);
        written += within_polls(1, write).await.map_or(0, Result::unwrap);
        let next = far.read(&mut buffer[read..LEN.min(read + random.length(18))]);
        read += within_polls(1, next).await.map_or(0, Result::unwrap);
    }
    assert_pattern(&buffer, 1, LEN);
}

async fn a_new_session_does_not_continue_the_streams_of_the_old(rig: Rig) {
    let (mut pair, mut near, mut far) = one_stream(rig).await;
    near.write_all(b"old").await.unwrap();
    pair.near.disconnect(pair.to_far).await.unwrap();
    pair.to_far = pair.near.connect(&pair.far.address()).unwrap();
    let (mut new_near, mut new_far) = open(&pair, &mut pair.far.listen_for_streams(PORT).unwrap()).await;

    let (bytes, end) = drain(&mut far).await;
    assert_eq!((&bytes[..], cause(end, ConnectionReset).kind()), (&b"old"[..], ErrorKind::Closed));
    for stream in [&mut near, &mut far] {
        cause(stream.read(&mut [0]).await, ConnectionReset);
        cause(stream.write(b"x").await, BrokenPipe);
    }
    new_near.write_u8(7).await.unwrap();
    assert_eq!(new_far.read_u8().await.unwrap(), 7);
}

async fn full_inboxes_do_not_hide_the_end_of_a_peer(rig: Rig) {
    for aborts in [false, true] {
        let pair = rig.pair_with(&[("unmatched_budget", "1M")]).await;
        let mut listener = pair.far.listen_for_streams(PORT).unwrap();
        let (mut near, mut far) = open(&pair, &mut listener).await;
        let (_unread, mut writer) = open(&pair, &mut listener).await;
        let blocked = rig.spawn(async move { _ = writer.write_all(&pattern(1, MIB)).await.unwrap_err() });
        let inbox = fill_inboxes(&pair, 1).await;
        for number in 0..3 {
            pair.near.send_active(pair.to_far, 1, [number]).await.unwrap();
            near.write_u8(number).await.unwrap();
        }
        pair.near.send(pair.to_far, 1, b"").await.unwrap();
        pair.far.recv_payload(1).await.unwrap();
        assert!(within_polls(3, far.read_u8()).await.is_none(), "the inbox is not full");

        if aborts { pair.near.abort(pair.to_far) } else { pair.near.disconnect(pair.to_far).await }.unwrap();
        let (bytes, end) = drain(&mut far).await;
        let kind = if aborts { ErrorKind::PeerLost } else { ErrorKind::Closed };
        assert_eq!((&bytes[..], cause(end, ConnectionReset).kind()), (&[0, 1, 2][..], kind));
        blocked.await;
        // The messages that were overtaken are all there, in their order.
        assert_eq!(inbox.recv().await.unwrap().payload().len(), 2 * MIB);
        for number in 0..3 {
            assert_eq!(inbox.recv().await.unwrap().payload(), [number]);
        }
    }
}

async fn closing_a_worker_ends_the_streams_on_both_sides(rig: Rig) {
    let (pair, mut near, _never_read) = one_stream(rig).await;
    let mut listener = pair.far.listen_for_streams(PORT).unwrap();
    let (_silent, mut far) = open(&pair, &mut listener).await;
    let (mut unread, mut holder) = open(&pair, &mut listener).await;
    unread.write_all(b"kept").await.unwrap();
    settle(&pair).await;
    let tasks = [
        rig.spawn(async move { _ = failure(listener.accept().await, ErrorKind::Closed) }),
        rig.spawn(async move { _ = cause(far.read(&mut [0]).await, ConnectionReset) }),
        rig.spawn(async move { _ = cause(near.write_all(&pattern(1, MIB)).await, BrokenPipe) }),
    ];
    rig.pause(Duration::from_millis(5)).await;
    pair.far.close().await.unwrap();
    for task in tasks {
        task.await;
    }
    let (bytes, end) = drain(&mut holder).await;
    assert_eq!((&bytes[..], cause(end, ConnectionReset).kind()), (&b"kept"[..], ErrorKind::Closed));
    cause(holder.shutdown().await, BrokenPipe);
}

async fn a_dialled_stream_delivers_and_then_disconnects(rig: Rig) {
    let [client, server] = [(); 2].map(|()| rig.share(rig.transport.worker()));
    let (mut listener, place) =
        (server.listen_for_streams(PORT).unwrap(), server.listen("127.0.0.1:0").unwrap());
    let mut near = client.dial_stream(&place.to_string(), PORT).await.unwrap();
    near.write_all(&pattern(1, FIRST_WINDOW)).await.unwrap();
    near.shutdown().await.unwrap();
    drop(near);
    let mut far = listener.accept().await.unwrap();
    rig.until(|| server.with(|worker| worker.is_connected(far.peer())).is_err()).await;
    let (bytes, end) = drain(&mut far).await;
    end.unwrap();
    assert_pattern(&bytes, 1, FIRST_WINDOW);
}

async fn dialled_streams_leave_no_endpoints_behind(rig: Rig) {
    const REMEMBERED: usize = 64;
    let [client, server] = [(); 2].map(|()| rig.share(rig.transport.worker()));
    let (mut listener, place) =
        (server.listen_for_streams(PORT).unwrap(), server.listen("127.0.0.1:0").unwrap().to_string());
    let mut ends = Vec::new();
    for round in 0..REMEMBERED + 4 {
        let mut near = client.dial_stream(&place, PORT).await.unwrap();
        let mut far = listener.accept().await.unwrap();
        ends.push((near.peer(), far.peer()));
        if round == 0 {
            server.abort(far.peer()).unwrap();
            cause(near.read_u8().await, ConnectionReset);
        }
        drop(near);
        cause(far.read_u8().await, ConnectionReset);
    }
    for &(near, far) in &ends[..2] {
        rig.until(|| client.peer_addr(near).is_err() && server.peer_addr(far).is_err()).await;
    }
}

/// A process that serves until it is killed.
fn server(rig: Rig, serve: impl AsyncFnOnce(StreamListener)) -> Role {
    Role::new("server", |parent| {
        let shared = Rig { drive: crate::rig::Drive::Thread, ..rig }.share(rig.transport.worker());
        let listener = shared.listen_for_streams(PORT).unwrap();
        parent.say(shared.address());
        crate::rig::block_on(serve(listener));
    })
}

async fn a_killed_peer_is_an_error_after_the_last_byte(rig: Rig) {
    let mut child = server(rig, async |mut listener| {
        let (mut first, mut second) = (listener.accept().await.unwrap(), listener.accept().await.unwrap());
        first.write_all(&pattern(1, 50 * KIB)).await.unwrap();
        second.write_u8(1).await.unwrap();
        std::future::pending().await
    })
    .spawn();
    let shared = rig.share(rig.transport.worker());
    let peer = shared.connect(&child.hear()).unwrap();
    let mut first = shared.connect_stream(peer, PORT).await.unwrap();
    let mut second = shared.connect_stream(peer, PORT).await.unwrap();
    second.read_u8().await.unwrap();
    let (mut reader, mut writer) = split(second);
    let tasks = [
        rig.spawn(
            async move { assert_eq!(cause(reader.read_u8().await, ConnectionReset).peer(), Some(peer)) },
        ),
        rig.spawn(async move { _ = cause(writer.write_all(&pattern(1, MIB)).await, ConnectionReset) }),
    ];
    rig.pause(Duration::from_millis(20)).await;
    child.kill();
    for task in tasks {
        task.await;
    }
    let (bytes, end) = drain(&mut first).await;
    assert_pattern(&bytes, 1, 50 * KIB);
    assert_eq!(cause(end, ConnectionReset).kind(), ErrorKind::PeerLost);
    cause(first.shutdown().await, ConnectionReset);
    failure(shared.connect_stream(peer, PORT).await, ErrorKind::PeerLost);
}

/// The link runs out of credit long before the windows do.
async fn a_writer_waits_for_a_stopped_peer_and_goes_on(rig: Rig) {
    const STREAMS: u64 = 24;
    let mut child = server(rig, async |mut listener| {
        for seed in 0..STREAMS {
            let mut stream = listener.accept().await.unwrap();
            assert_pattern(&drain(&mut stream).await.0, seed, FIRST_WINDOW);
            stream.shutdown().await.unwrap();
        }
        std::future::pending().await
    })
    .spawn();
    let shared = rig.share(rig.transport.worker());
    let (peer, mut streams) = (shared.connect(&child.hear()).unwrap(), Vec::new());
    for _ in 0..STREAMS {
        streams.push(shared.connect_stream(peer, PORT).await.unwrap());
    }
    child.stop();
    let write = |(seed, mut stream): (u64, ByteStream)| {
        rig.spawn(async move {
            stream.write_all(&pattern(seed, FIRST_WINDOW)).await.unwrap();
            stream.shutdown().await.unwrap();
            assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        })
    };
    let tasks: Vec<_> = (0..).zip(streams).map(write).collect();
    rig.pause(Duration::from_millis(50)).await;
    child.resume();
    for task in tasks {
        task.await;
    }
}
