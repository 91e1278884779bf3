//! Futures that are dropped or leaked, at any point.

use std::{collections::BTreeSet, mem, time::Duration};

use lanewire::{Active, ErrorKind, Filter, Worker};

use crate::{
    rig::{Drive, Pair, Rig, Wakes, within_polls},
    support::{MIB, Random, Transport, assert_pattern, failure, pattern},
};

on_every_rig!(
    dropped_sends_and_receives_lose_no_message,
    dropped_calls_and_waits_for_them_lose_no_call,
    dropped_accepts_lose_no_client,
    a_dropped_dial_leaves_no_connection,
    a_woken_future_that_is_dropped_passes_its_item_on,
    leaked_futures_harm_nothing,
);

async fn dropped_sends_and_receives_lose_no_message(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let mut random = Random(rig.drive as u64);
    let lengths: Vec<_> = (0..300).map(|_| random.length(19)).collect();
    let (sent, mut senders_random, sender) = (lengths.clone(), Random(random.next()), near.clone());
    let sender = rig.spawn(async move {
        for (seed, len) in (0..).zip(sent) {
            let send = sender.send(to_far, 1, pattern(seed, len));
            within_polls(senders_random.below(4), send).await.transpose().unwrap();
        }
    });
    let mut drops = 0;
    for (seed, len) in (0..).zip(lengths) {
        let bytes = loop {
            let polls = if random.below(8) == 0 { usize::MAX } else { random.below(3) };
            let received = match random.below(2) {
                0 => within_polls(polls, far.recv_payload(1)).await.map(|done| done.unwrap().1.to_vec()),
                _ => within_polls(polls, far.recv(1, vec![0u8; MIB / 2])).await.map(|done| {
                    let (status, bytes) = done.unwrap();
                    bytes[..status.len()].to_vec()
                }),
            };
            match received {
                Some(bytes) => break bytes,
                None => drops += 1,
            }
        };
        assert_pattern(&bytes, seed, len);
    }
    sender.await;
    let stats = far.with(Worker::stats).unwrap();
    assert_eq!((stats.posted_receives, stats.unmatched_messages), (0, 0));
    assert!(drops > 50, "only {drops} receives were dropped");
}

async fn dropped_calls_and_waits_for_them_lose_no_call(rig: Rig) {
    const COUNT: u64 = 500;
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (inbox, mut random) = (far.serve(1).unwrap(), Random(rig.drive as u64));
    let server = rig.spawn(async move {
        let (mut next, mut random) = (0, Random(7));
        while next < COUNT {
            let call = match random.below(8) {
                0 => inbox.recv().await,
                polls => match within_polls(polls % 3, inbox.recv()).await {
                    Some(call) => call,
                    None => continue,
                },
            };
            let call = call.unwrap();
            assert_eq!(call.args(), [next]);
            drop(call.reply_from(&[next], call.payload().to_vec()));
            next += 1;
        }
    });
    for number in 0..COUNT {
        let len = random.length(17);
        let call = near.call(to_far, Active::handler(1).args(&[number]), pattern(number, len));
        let reply =
            if random.below(4) == 0 { Some(call.await) } else { within_polls(random.below(4), call).await };
        if let Some(reply) = reply.transpose().unwrap() {
            assert_eq!(reply.args(), [number]);
            assert_pattern(reply.payload(), number, len);
        }
    }
    server.await;
}

async fn dropped_accepts_lose_no_client(rig: Rig) {
    const COUNT: usize = 12;
    let [server, client] = [(); 2].map(|()| rig.share(rig.transport.worker()));
    let (place, dialler) = (server.listen("127.0.0.1:0").unwrap().to_string(), client.clone());
    let dialler = rig.spawn(async move {
        for _ in 0..COUNT {
            dialler.dial(&place).await.unwrap();
        }
    });
    let (mut clients, mut random) = (BTreeSet::new(), Random(rig.drive as u64));
    while clients.len() < COUNT {
        let mut accept = Box::pin(server.accept());
        match within_polls(random.below(3), &mut accept).await {
            Some(client) => assert!(clients.insert(client.unwrap())),
            // A client may come for it meanwhile.
            None => rig.pause(Duration::from_millis(1)).await,
        }
    }
    dialler.await;
    Wakes::new().park(&mut Box::pin(server.accept()));
}

async fn a_dropped_dial_leaves_no_connection(rig: Rig) {
    let [server, client] =
        [(); 2].map(|()| rig.share(rig.transport.worker_with(&[("LANEWIRE_SPIN", "0us")])));
    let place = server.listen("127.0.0.1:0").unwrap().to_string();
    for _ in 0..100 {
        let mut dial = Box::pin(client.dial(&place));
        // A whole handshake rarely fits into one poll.
        let has_ended = within_polls(1, &mut dial).await.is_some();
        let to_client = server.accept().await.unwrap();
        if !has_ended {
            drop(dial);
            failure(server.recv_payload(Filter::any().source(to_client)).await, ErrorKind::Closed);
            return;
        }
    }
    panic!("no dial was caught midway");
}

async fn a_woken_future_that_is_dropped_passes_its_item_on(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (inbox, place) = (far.serve(1).unwrap(), far.listen("127.0.0.1:0").unwrap().to_string());
    let mut calls = [(); 2].map(|()| Box::pin(inbox.recv()));
    let mut accepts = [(); 2].map(|()| Box::pin(far.accept()));
    let mut receives = [(); 2].map(|()| far.recv_payload(1));
    let wakes = [(); 2].map(|()| [(); 3].map(|()| Wakes::new()));
    // The last to wait is the first to be woken, except that receives match in the order of their calls.
    for (at, wakes) in wakes.iter().enumerate().rev() {
        wakes[0].park(&mut calls[at]);
        wakes[1].park(&mut accepts[at]);
        wakes[2].park(&mut receives[at]);
    }
    let counts = |at: usize| wakes[at].each_ref().map(|wakes| wakes.count());
    near.send_active(to_far, 1, b"active").await.unwrap();
    near.dial(&place).await.unwrap();
    near.send(to_far, 1, b"tagged").await.unwrap();
    rig.until(|| counts(0) == [1; 3]).await;
    // The driver may pass on an item that stays untaken, but never a message that has matched.
    assert_eq!(counts(1)[2], 0);

    let ([first_call, call], [first_accept, accept], [first_receive, receive]) = (calls, accepts, receives);
    drop((first_call, first_accept, first_receive));
    assert_eq!(counts(1), [1; 3]);
    assert_eq!(call.await.unwrap().payload(), b"active");
    accept.await.unwrap();
    assert_eq!(&receive.await.unwrap().1[..], b"tagged");
}

async fn leaked_futures_harm_nothing(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let mut receive = far.recv(1, vec![0u8; MIB]);
    Wakes::new().park(&mut receive);
    mem::forget((receive, near.send(to_far, 1, pattern(1, MIB)), near.send(to_far, 1, pattern(2, MIB))));
    assert_pattern(&far.recv_payload(1).await.unwrap().1, 2, MIB);

    let (inbox, wakes) = (far.serve(1).unwrap(), Wakes::new());
    let [mut leaked, mut kept] = [(); 2].map(|()| Box::pin(inbox.recv()));
    wakes.park(&mut kept);
    // It is the first to be woken.
    Wakes::new().park(&mut leaked);
    mem::forget(leaked);
    near.send_active(to_far, 1, b"kept").await.unwrap();
    rig.until(|| wakes.count() == 1).await;
    assert_eq!(kept.await.unwrap().payload(), b"kept");
    near.close().await.unwrap();
    far.close().await.unwrap();
}

#[test]
fn tokios_select_and_timeout_lose_no_message() {
    async fn test(rig: Rig) {
        let Pair { near, far, to_far, .. } = rig.pair().await;
        let sender = near.clone();
        let sender = rig.spawn(async move {
            let mut random = Random(1);
            for number in 0..200u64 {
                sender.send(to_far, number % 2, [number]).await.unwrap();
                if random.below(4) == 0 {
                    rig.pause(Duration::from_millis(2)).await;
                }
            }
        });
        let mut next = [0u64, 1];
        while next != [200, 201] {
            let (status, [number]) = tokio::select! {
                even = far.recv(0, [0u64]) => even.unwrap(),
                odd = tokio::time::timeout(Duration::from_micros(1), far.recv(1, [0u64])) => match odd {
                    Ok(odd) => odd.unwrap(),
                    Err(_) => continue,
                },
            };
            assert_eq!(mem::replace(&mut next[status.tag() as usize], number + 2), number);
        }
        sender.await;
    }
    for transport in [Transport::SHM, Transport::TCP] {
        Rig { transport, drive: Drive::TokioPool }.run(|rig| Box::pin(test(rig)));
    }
}
