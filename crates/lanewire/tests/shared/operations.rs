//! Each kind of operation, as a future.

use std::{sync::Arc, time::Duration};

use lanewire::{Active, Envelope, ErrorKind, Filter, Job, Operation, Remote, Rights, Worker};

use crate::{
    rig::{Pair, Rig, Wakes, echo, within_polls},
    support::{KIB, MIB, SPREAD, assert_mentions, assert_pattern, failure, pattern},
};

on_every_rig!(
    messages_of_every_size_arrive_in_the_order_of_the_calls,
    short_sends_need_no_receive_even_without_credit,
    a_transfer_finishes_while_nobody_polls,
    a_deadline_and_a_cancel_give_the_buffer_back,
    tasks_serve_calls_and_one_way_messages,
    a_full_inbox_holds_its_sender_back_but_no_reply,
    puts_gets_atomics_and_counters_work,
    clients_dial_and_are_accepted,
    collectives_work_from_a_job,
    one_completion_wakes_one_future,
    a_task_that_never_has_to_wait_still_yields,
);

async fn messages_of_every_size_arrive_in_the_order_of_the_calls(rig: Rig) {
    let Pair { near, far, to_far, to_near } = rig.pair().await;
    let sends: Vec<_> = SPREAD.iter().map(|&len| near.send(to_far, 1, pattern(len as u64, len))).collect();
    for (index, len) in SPREAD.into_iter().enumerate() {
        if index % 2 == 0 {
            let (status, bytes) = far.recv(1, vec![0u8; len]).await.unwrap();
            assert_eq!((status.source(), status.len()), (to_near, len));
            assert_pattern(&bytes, len as u64, len);
        } else {
            assert_pattern(&far.recv_payload(1).await.unwrap().1, len as u64, len);
        }
    }
    for (send, len) in sends.into_iter().zip(SPREAD).rev() {
        assert_pattern(&send.await.unwrap().1, len as u64, len);
    }
    let parts = vec![b"head".to_vec(), b"body".to_vec()];
    near.start(parts, move |worker, parts| worker.start_send_list(to_far, 2, parts)).await.unwrap();
    assert_eq!(&far.recv_payload(2).await.unwrap().1[..], b"headbody");
}

async fn short_sends_need_no_receive_even_without_credit(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair_with(&[("LANEWIRE_UNMATCHED_BUDGET", "64K")]).await;
    for number in 0..50 {
        near.send(to_far, 3, pattern(number, 8 * KIB)).await.unwrap();
    }
    for number in 0..50 {
        assert_pattern(&far.recv_payload(3).await.unwrap().1, number, 8 * KIB);
    }
}

async fn a_transfer_finishes_while_nobody_polls(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (mut receive, wakes) = (far.recv(1, vec![0u8; 8 * MIB]), Wakes::new());
    wakes.park(&mut receive);
    let send = near.send(to_far, 1, pattern(1, 8 * MIB));
    rig.until(|| wakes.count() == 1).await;
    assert_pattern(&within_polls(2, receive).await.unwrap().unwrap().1, 1, 8 * MIB);
    send.await.unwrap();
}

async fn a_deadline_and_a_cancel_give_the_buffer_back(rig: Rig) {
    let Pair { near, to_far, far: _far, .. } = rig.pair().await;
    let soon = Duration::from_millis(5);
    let failed = near.recv(Filter::tag(1).timeout(soon), vec![7u8]).await.unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer), (ErrorKind::TimedOut, vec![7]));
    failure(
        near.send(to_far, Envelope::tag(1).synchronous().timeout(soon), [0u8]).await,
        ErrorKind::TimedOut,
    );

    let (mut receive, wakes) = (near.recv(1, vec![8u8]), Wakes::new());
    wakes.park(&mut receive);
    receive.cancel();
    assert_eq!(wakes.count(), 1);
    let failed = receive.await.unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer), (ErrorKind::Cancelled, vec![8]));
}

async fn tasks_serve_calls_and_one_way_messages(rig: Rig) {
    let Pair { near, far, to_far, to_near } = rig.pair().await;
    let (server, inbox) = (rig.spawn(echo(&far, 1)), far.serve(2).unwrap());
    assert_mentions(failure(far.serve(2), ErrorKind::InvalidInput), &["handler 2"]);
    for len in SPREAD {
        let reply = near.call(to_far, Active::handler(1).args(&[4, 5]), pattern(9, len)).await.unwrap();
        assert_eq!(reply.args(), [4, 5]);
        assert_pattern(reply.payload(), 9, len);
    }
    failure(near.call(to_far, Active::handler(1).args(&[0; 9]), b"").await, ErrorKind::InvalidInput);

    near.send_active(to_far, Active::handler(2).args(&[6]), b"one way").await.unwrap();
    let [large, unanswered, unseen] = [MIB, 1, 2].map(|len| near.call(to_far, 2, pattern(3, len)));
    let message = inbox.recv().await.unwrap();
    assert_eq!((message.source(), message.args(), message.payload()), (to_near, &[6][..], &b"one way"[..]));
    assert!(!message.expects_reply());
    failure(message.reply(&[], b""), ErrorKind::InvalidInput);

    let mut call = inbox.recv().await.unwrap();
    let payload = call.take_payload();
    call.reply_from(&[7], payload).await.unwrap();
    failure(call.reply_from(&[], b"").await, ErrorKind::InvalidInput);
    assert_pattern(large.await.unwrap().payload(), 3, MIB);

    drop(inbox.recv().await.unwrap());
    failure(unanswered.await, ErrorKind::Rejected);
    drop(inbox);
    failure(unseen.await, ErrorKind::Rejected);
    assert_mentions(failure(near.call(to_far, 2, b"").await, ErrorKind::Rejected), &["no handler 2"]);
    far.close().await.unwrap();
    server.await;
}

async fn a_full_inbox_holds_its_sender_back_but_no_reply(rig: Rig) {
    const COUNT: u64 = 20;
    /// Above every eager limit, so that no send completes by a copy.
    const LEN: usize = 300 * KIB;
    let Pair { near, far, to_far, to_near } = rig.pair_with(&[("LANEWIRE_UNMATCHED_BUDGET", "1M")]).await;
    let (inbox, server) = (far.serve(1).unwrap(), rig.spawn(echo(&near, 2)));
    let bytes: Arc<[u8]> = pattern(1, LEN).into();
    let mut sends: Vec<_> = (0..COUNT)
        .map(|number| near.send_active(to_far, Active::handler(1).args(&[number]), bytes.clone()))
        .collect();
    for send in sends.drain(..4) {
        send.await.unwrap();
    }
    // Each of these round trips would let another payload in.
    for len in [8, MIB].repeat(2).into_iter().chain([8; 2 * COUNT as usize]) {
        assert_pattern(far.call(to_near, 2, pattern(2, len)).await.unwrap().payload(), 2, len);
    }
    Wakes::new().park(&mut sends[2]);
    for number in 0..COUNT {
        let message = inbox.recv().await.unwrap();
        assert_eq!((message.args(), message.payload()), (&[number][..], &bytes[..]));
    }
    for send in sends {
        send.await.unwrap();
    }
    near.close().await.unwrap();
    server.await;
}

async fn puts_gets_atomics_and_counters_work(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (region, landed) = (far.context().allocate(2 * MIB).unwrap(), far.context().counter().unwrap());
    let key = region.key(.., Rights::ALL).unwrap();
    let (word, bulk) = (Remote::at(to_far, key, 0), Remote::at(to_far, key, MIB));
    // The first round goes as frames. On shm, the second finds the region mapped.
    for round in 1..=2 {
        let (mut wait, wakes) = (far.wait_counter(&landed, round * MIB as u64), Wakes::new());
        wakes.park(&mut wait);
        rig.pause(Duration::from_millis(5)).await;
        near.put(&bulk.clone().counter(landed.key()), pattern(round, MIB)).await.unwrap();
        rig.until(|| wakes.count() == 1).await;
        wait.await.unwrap();
        assert_pattern(&near.get(&bulk, vec![0u8; MIB]).await.unwrap().1, round, MIB);

        assert_eq!(near.fetch(&word, Operation::Sum, 5u64).await.unwrap(), 0);
        assert_eq!(near.compare_swap(&word, 5u64, 9).await.unwrap(), 5);
        drop(near.accumulate(&word, Operation::Sum, [2u64]));
        near.flush(to_far).await.unwrap();
        assert_eq!(near.fetch(&word, Operation::Replace, 0u64).await.unwrap(), 11);
    }
    failure(near.get(&Remote::at(to_far, key, 2 * MIB), [0u8]).await, ErrorKind::Denied);
}

async fn clients_dial_and_are_accepted(rig: Rig) {
    let [server, client] = [(); 2].map(|()| rig.share(rig.transport.worker()));
    failure(server.accept().await, ErrorKind::InvalidInput);
    let place = server.listen("127.0.0.1:0").unwrap();
    let (mut accept, wakes) = (Box::pin(server.accept()), Wakes::new());
    wakes.park(&mut accept);
    let to_server = client.dial(&place.to_string()).await.unwrap();
    rig.until(|| wakes.count() == 1).await;
    let to_client = accept.await.unwrap();
    rig.assert_used_by(&client);

    drop(client.send(to_server, 1, b"last words"));
    client.disconnect(to_server).await.unwrap();
    assert_eq!(&server.recv_payload(Filter::any().source(to_client)).await.unwrap().1[..], b"last words");
    failure(server.recv_payload(Filter::any().source(to_client)).await, ErrorKind::Closed);

    let mut accept = Box::pin(server.accept());
    wakes.park(&mut accept);
    server.with(|worker| worker.stop_listening(place)).unwrap();
    assert_eq!(wakes.count(), 1);
    failure(accept.await, ErrorKind::InvalidInput);
    failure(client.dial(&place.to_string()).await, ErrorKind::Unreachable);
}

async fn collectives_work_from_a_job(rig: Rig) {
    let workers = [(); 3].map(|()| rig.transport.worker());
    let addresses = workers.each_ref().map(Worker::address);
    let ranks = workers.map(|worker| {
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let (world, (shared, driver)) = (job.world().unwrap(), job.share().unwrap());
        rig.drive(driver);
        rig.spawn(async move {
            let rank = world.rank() as u64;
            // One that is dropped goes on, so the ranks stay in step.
            drop(shared.barrier(&world));
            assert_eq!(shared.broadcast(&world, 1, [rank]).await.unwrap().1, [1]);
            let sums = shared.allreduce(&world, vec![rank + 1; 50_000], Operation::Sum).await.unwrap().1;
            assert_eq!(sums, [6; 50_000]);
            let (_, [bits]) = shared.reduce(&world, 2, [1u64 << rank], |a: u64, b| a | b).await.unwrap();
            assert_eq!(bits, [1, 2, 7][world.rank()]);
            assert_eq!(shared.allgather(&world, [rank], [0; 3]).await.unwrap().1.1, [0, 1, 2]);
            let (_, (_, blocks)) =
                shared.all_to_all(&world, [0, 1, 2].map(|to| 10 * rank + to), [0; 3]).await.unwrap();
            assert_eq!(blocks, [rank, 10 + rank, 20 + rank]);
            shared.barrier(&world).await.unwrap();
            shared.close().await.unwrap();
        })
    });
    for rank in ranks {
        rank.await;
    }
}

async fn one_completion_wakes_one_future(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let inbox = far.serve(1).unwrap();
    let mut receives: Vec<_> = (0..300).map(|tag| (far.recv_payload(tag), Wakes::new())).collect();
    let mut servers: Vec<_> = (0..100).map(|_| (Box::pin(inbox.recv()), Wakes::new())).collect();
    receives.iter_mut().for_each(|(receive, wakes)| wakes.park(receive));
    servers.iter_mut().for_each(|(server, wakes)| wakes.park(server));
    near.send(to_far, 123, b"").await.unwrap();
    let start = std::time::Instant::now();
    near.send_active(to_far, 1, b"").await.unwrap();
    rig.until(|| receives[123].1.count() + servers[99].1.count() == 2).await;
    servers.pop().unwrap().0.await.unwrap();
    assert_eq!(receives.iter().map(|entry| entry.1.count()).sum::<usize>(), 1);
    // While the message was untaken, the driver may have woken one more server every 2 ms.
    let woken = servers.iter().map(|entry| entry.1.count()).sum::<usize>();
    assert!(woken as u128 <= start.elapsed().as_millis() / 2, "{woken}");
}

async fn a_task_that_never_has_to_wait_still_yields(rig: Rig) {
    let Pair { near, to_far, far: _far, .. } = rig.pair().await;
    let refused = async {
        for _ in 0..1000 {
            near.send_active(to_far, Active::handler(1).args(&[0; 9]), b"").await.unwrap_err();
        }
    };
    assert!(within_polls(1, refused).await.is_none());
}
