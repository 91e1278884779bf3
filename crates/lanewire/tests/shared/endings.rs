//! However the worker closes, every future ends.

use std::time::Duration;

use lanewire::{Envelope, ErrorKind, Filter, SharedWorker};

use crate::{
    rig::{Pair, Rig, Test, Wakes, block_on, within_polls},
    support::{KIB, MIB, assert_mentions, assert_pattern, failure, pattern},
};

on_every_rig!(
    closing_ends_every_future,
    dropping_the_driver_ends_every_future,
    a_callbacks_panic_ends_every_future,
    results_from_before_the_close_are_kept,
    dropping_the_last_handle_delivers_and_ends_the_driver,
    closing_gives_up_at_its_deadline,
);

/// Leaves one future of each kind waiting. What it gives checks that they were woken, and fail for this cause.
fn wait_in_every_way(rig: Rig, shared: &SharedWorker, cause: &'static str) -> Test {
    shared.listen("127.0.0.1:0").unwrap();
    let (inbox, counter) = (shared.serve(9).unwrap(), shared.context().counter().unwrap());
    let (receive, wait, handle) =
        (shared.recv(9, vec![7u8]), shared.wait_counter(&counter, 1), shared.clone());
    let futures: [Test; 4] = [
        Box::pin(async move {
            let failed = receive.await.unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffer), (ErrorKind::Closed, vec![7]));
            assert_mentions(failed.error, &[cause]);
        }),
        Box::pin(async move { drop(failure(wait.await, ErrorKind::Closed)) }),
        Box::pin(async move { assert_mentions(failure(inbox.recv().await, ErrorKind::Closed), &[cause]) }),
        Box::pin(async move { assert_mentions(failure(handle.accept().await, ErrorKind::Closed), &[cause]) }),
    ];
    let (mut futures, shared) = (futures.map(|future| (future, Wakes::new())), shared.clone());
    futures.iter_mut().for_each(|(future, wakes)| wakes.park(future));
    Box::pin(async move {
        for (future, wakes) in futures {
            rig.until(|| wakes.count() != 0).await;
            future.await;
        }
        assert_mentions(failure(shared.recv_payload(1).await, ErrorKind::Closed), &[cause]);
        failure(shared.connect(&shared.address()), ErrorKind::Closed);
    })
}

async fn closing_ends_every_future(rig: Rig) {
    let Pair { near, far, to_far, to_near } = rig.pair().await;
    let (_silent, all_ended) = (far.serve(1).unwrap(), wait_in_every_way(rig, &near, "`close` was called"));
    let (call, receive) = (near.call(to_far, 1, b""), far.recv_payload(Filter::any().source(to_near)));
    // It goes on without its future.
    within_polls(2, near.close()).await;
    all_ended.await;
    failure(call.await, ErrorKind::Closed);
    failure(receive.await, ErrorKind::Closed);
    near.close().await.unwrap();
}

async fn dropping_the_driver_ends_every_future(rig: Rig) {
    let (shared, mut driver) = rig.transport.worker().share().unwrap();
    let all_ended = wait_in_every_way(rig, &shared, "driver was dropped");
    Wakes::new().park(&mut driver);
    drop(driver);
    all_ended.await;
    shared.close().await.unwrap();
}

async fn a_callbacks_panic_ends_every_future(rig: Rig) {
    let (near, mut worker) = (rig.share(rig.transport.worker()), rig.transport.worker());
    worker.on_close(|_| panic!("on purpose"));
    let far = rig.share(worker);
    let all_ended = wait_in_every_way(rig, &far, "panicked: on purpose");
    let to_far = near.connect(&far.address()).unwrap();
    failure(near.call(to_far, 1, b"").await, ErrorKind::Rejected);
    near.disconnect(to_far).await.unwrap();
    all_ended.await;
    assert_mentions(failure(far.close().await, ErrorKind::Closed), &["on purpose"]);
}

async fn results_from_before_the_close_are_kept(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (allocated, placed) = (far.recv_payload(1), far.recv(1, vec![0u8; 100]));
    let sends = [MIB, 100].map(|len| near.send(to_far, Envelope::tag(1).synchronous(), pattern(1, len)));
    near.close().await.unwrap();
    far.close().await.unwrap();
    for send in sends {
        send.await.unwrap();
    }
    assert_pattern(&allocated.await.unwrap().1, 1, MIB);
    assert_pattern(&placed.await.unwrap().1, 1, 100);
}

async fn dropping_the_last_handle_delivers_and_ends_the_driver(rig: Rig) {
    let far = rig.share(rig.transport.worker());
    let (near, driver) = rig.transport.worker().share().unwrap();
    let driver = rig.spawn(async { driver.await.unwrap() });
    let to_far = near.connect(&far.address()).unwrap();
    (0..4).for_each(|seed| drop(near.send(to_far, 1, pattern(seed, KIB))));
    drop(near);
    driver.await;
    for seed in 0..4 {
        assert_pattern(&far.recv_payload(1).await.unwrap().1, seed, KIB);
    }
}

async fn closing_gives_up_at_its_deadline(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair_with(&[("LANEWIRE_CLOSE_TIMEOUT", "30ms")]).await;
    let other = near.dial(&far.listen("127.0.0.1:0").unwrap().to_string()).await.unwrap();
    // Nothing receives these, and the drivers fall asleep over them.
    let sends = [other, to_far].map(|to| near.send(to, 1, pattern(1, MIB)));
    rig.pause(Duration::from_millis(5)).await;
    assert_mentions(failure(near.disconnect(other).await, ErrorKind::TimedOut), &["LANEWIRE_CLOSE_TIMEOUT"]);
    assert_mentions(failure(near.close().await, ErrorKind::TimedOut), &["LANEWIRE_CLOSE_TIMEOUT"]);
    for send in sends {
        assert_pattern(&send.await.unwrap_err().buffer, 1, MIB);
    }
}

#[test]
fn a_runtime_that_shuts_down_ends_futures_elsewhere() {
    crate::support::watched(|| {
        let (shared, driver) = crate::support::Transport::SHM.worker().share().unwrap();
        let (runtime, receive) = (crate::rig::runtime(), shared.recv_payload(1));
        runtime.spawn(driver.on_tokio());
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(5)).await });
        let waiter = std::thread::spawn(|| block_on(receive));
        drop(runtime);
        assert_mentions(failure(waiter.join().unwrap(), ErrorKind::Closed), &["driver was dropped"]);
    });
}

#[test]
fn a_disconnect_that_ends_late_leaves_the_next_session_its_endpoint() {
    crate::support::watched(|| {
        let [mut far, mut other, near] = [(); 3].map(|()| crate::support::Transport::SHM.worker());
        let (near, driver) = near.share().unwrap();
        let disconnect = near.disconnect(near.connect(&far.address()).unwrap());
        let to_far = near.connect(&far.address()).unwrap();
        driver.spawn_thread().unwrap();
        block_on(disconnect).unwrap();
        block_on(near.wait_connected(to_far)).unwrap();
        let to_near = far.connect(&near.address()).unwrap();
        far.wait_connected(to_near).unwrap();
        far.close().unwrap();

        // So many departures make a worker forget the endpoints that nobody holds.
        let listener = other.listen("127.0.0.1:0").unwrap().to_string();
        for _ in 0..70 {
            block_on(near.disconnect(block_on(near.dial(&listener)).unwrap())).unwrap();
        }
        let error = failure(block_on(near.wait_connected(to_far)), ErrorKind::Closed);
        assert_mentions(error, &["has closed the connection"]);
    });
}
