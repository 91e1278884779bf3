//! What an async server learns of its callers, and what a faulty handler does to it.

use std::{future::poll_fn, pin::Pin, time::Duration};

use futures_core::Stream;
use lanewire::{Active, ErrorKind, PeerEvent, Worker};

use crate::{
    rig::{Pair, Rig, Wakes, fill_inboxes, within_polls},
    support::failure,
};

on_every_rig!(
    a_task_hears_that_its_call_was_dropped_or_has_timed_out,
    a_call_stays_cancelled_when_its_caller_comes_back,
    events_come_as_a_stream_that_ends_with_the_worker,
    a_handlers_panic_fails_only_its_own_call,
);

async fn a_task_hears_that_its_call_was_dropped_or_has_timed_out(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (inbox, call) = (far.serve(1).unwrap(), near.call(to_far, 1, b""));
    let incoming = inbox.recv().await.unwrap();
    assert!(incoming.deadline().is_none() && !incoming.is_cancelled());
    let (mut cancelled, wakes) = (Box::pin(incoming.cancelled()), Wakes::new());
    wakes.park(&mut cancelled);
    drop(call);
    rig.until(|| wakes.count() != 0).await;
    cancelled.await;
    assert!(incoming.is_cancelled());

    let call = near.call(to_far, Active::handler(1).timeout(Duration::from_millis(20)), b"");
    let incoming = inbox.recv().await.unwrap();
    incoming.cancelled().await;
    assert!(incoming.deadline().is_some() && incoming.is_cancelled());
    failure(call.await, ErrorKind::TimedOut);

    let _call = near.call(to_far, 1, b"");
    let incoming = inbox.recv().await.unwrap();
    far.close().await.unwrap();
    incoming.cancelled().await;
    assert!(incoming.is_cancelled());
}

async fn a_call_stays_cancelled_when_its_caller_comes_back(rig: Rig) {
    let pair = rig.pair_with(&[("unmatched_budget", "1M")]).await;
    let Pair { near, far, to_far, to_near } = &pair;
    let (inbox, taken_call) = (far.serve(1).unwrap(), near.call(*to_far, 1, b"one"));
    let taken = inbox.recv().await.unwrap();
    // This call's handler runs only in the next session.
    let full = fill_inboxes(&pair, 2).await;
    let held_call = near.call(*to_far, 1, b"old");
    near.disconnect(*to_far).await.unwrap();
    for call in [taken_call, held_call] {
        failure(call.await, ErrorKind::Closed);
    }

    let to_far = near.connect(&far.address()).unwrap();
    let _call = near.call(to_far, 1, b"new");
    near.send(to_far, 1, b"").await.unwrap();
    far.recv_payload(1).await.unwrap();
    drop(full);
    let (held, new) = (inbox.recv().await.unwrap(), inbox.recv().await.unwrap());
    assert_eq!((held.payload(), new.payload(), new.source()), (&b"old"[..], &b"new"[..], *to_near));
    assert_eq!([&taken, &held, &new].map(|call| call.is_cancelled()), [true, true, false]);
    taken.cancelled().await;
    held.cancelled().await;
    assert!(within_polls(3, new.cancelled()).await.is_none());
}

async fn events_come_as_a_stream_that_ends_with_the_worker(rig: Rig) {
    let [server, client] = [(); 2].map(|()| rig.share(rig.transport.worker()));
    let (mut events, place) = (server.peer_events().unwrap(), server.listen("127.0.0.1:0").unwrap());
    for aborts in [false, true] {
        assert!(within_polls(2, events.recv()).await.is_none());
        let to_server = client.dial(&place.to_string()).await.unwrap();
        assert_eq!(client.peer_addr(to_server).unwrap(), Some(place));
        let Some(Ok(PeerEvent::Connected(peer))) = events.recv().await else { panic!("no connection") };
        assert_eq!(server.accept().await.unwrap(), peer);
        if aborts { client.abort(to_server) } else { client.disconnect(to_server).await }.unwrap();
        match poll_fn(|task| Pin::new(&mut events).poll_next(task)).await.unwrap().unwrap() {
            PeerEvent::Closed(closed) => assert!(closed == peer && !aborts),
            PeerEvent::Lost(lost, error) => {
                assert!(lost == peer && aborts && error.kind() == ErrorKind::PeerLost)
            }
            other => panic!("{other:?}"),
        }
    }
    let ended = rig.spawn(async move { assert!(events.recv().await.is_none()) });
    rig.pause(Duration::from_millis(2)).await;
    server.close().await.unwrap();
    ended.await;
}

async fn a_handlers_panic_fails_only_its_own_call(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let set = |worker: &mut Worker| {
        worker.on_message(1, |message| message.reply(&[6 / message.args()[0]], b"").unwrap());
        Ok(())
    };
    far.with(set).unwrap();
    let receive = far.recv_payload(1);
    failure(near.call(to_far, Active::handler(1).args(&[0]), b"").await, ErrorKind::Rejected);
    assert_eq!(near.call(to_far, Active::handler(1).args(&[2]), b"").await.unwrap().args(), [3]);
    near.send(to_far, 1, b"kept").await.unwrap();
    assert_eq!(&receive.await.unwrap().1[..], b"kept");
    far.close().await.unwrap();
}
