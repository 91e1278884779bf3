//! Users' code that the worker runs, and that uses a handle in turn.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex, mpsc::channel},
};

use lanewire::{ActiveMessage, Endpoint, ErrorKind, SharedWorker, Worker};

use crate::{
    rig::{Pair, Rig, Wakes, block_on},
    support::{MIB, assert_mentions, failure},
};

on_every_rig!(
    handlers_start_operations_in_order_on_each_others_workers,
    a_handler_can_start_cancel_and_drop_futures,
    a_buffers_drop_can_use_the_handle,
    a_handler_that_waits_panics_and_says_why,
    a_handler_can_drop_the_last_handle,
    a_driver_that_is_dropped_under_another_workers_lock_ends_its_futures,
);

fn handle(shared: &SharedWorker, handler: impl FnMut(ActiveMessage<'_>) + Send + 'static) {
    let set = |worker: &mut Worker| {
        worker.on_message(1, handler);
        Ok(())
    };
    shared.with(set).unwrap();
}

async fn handlers_start_operations_in_order_on_each_others_workers(rig: Rig) {
    const COUNT: u64 = 300;
    let Pair { near, far, to_far, to_near } = rig.pair().await;
    // Were each handler to take the other worker's lock, two of them at once would never return.
    for (own, other, to_own, to_other) in [(&near, &far, to_near, to_far), (&far, &near, to_far, to_near)] {
        let (first, second) = (own.clone(), other.clone());
        handle(own, move |message| {
            drop(first.send(to_other, 1, message.payload().to_vec()));
            drop(second.send(to_own, 2, message.payload().to_vec()));
        });
    }
    for number in 0..COUNT {
        drop((near.send_active(to_far, 1, [number]), far.send_active(to_near, 1, [number])));
    }
    for number in 0..COUNT {
        for (shared, tag) in [(&near, 1), (&near, 2), (&far, 1), (&far, 2)] {
            assert_eq!(shared.recv(tag, [0u64]).await.unwrap().1, [number]);
        }
    }
    near.close().await.unwrap();
    far.close().await.unwrap();
}

async fn a_handler_can_start_cancel_and_drop_futures(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (mut dropped, (record, records), shared) = (far.recv_payload(1), channel(), far.clone());
    Wakes::new().park(&mut dropped);
    let mut dropped = Some((dropped, far.serve(2).unwrap()));
    handle(&far, move |message| {
        drop(dropped.take());
        let (kept, cancelled) = (shared.recv_payload(1), shared.recv_payload(2));
        cancelled.cancel();
        record.send((kept, cancelled, shared.with(Worker::stats))).unwrap();
        message.reply(&[], b"").unwrap();
    });
    near.call(to_far, 1, b"").await.unwrap();
    let (kept, cancelled, stats) = records.try_recv().unwrap();
    assert_mentions(failure(stats, ErrorKind::InvalidInput), &["handler"]);
    failure(cancelled.await, ErrorKind::Cancelled);
    near.send(to_far, 1, b"kept").await.unwrap();
    assert_eq!(&kept.await.unwrap().1[..], b"kept");
    failure(near.call(to_far, 2, b"").await, ErrorKind::Rejected);
    far.close().await.unwrap();
}

/// As it is dropped, it takes a lock of the user's and tells a peer.
struct Lease {
    bytes: Vec<u8>,
    pool: Arc<Mutex<()>>,
    shared: SharedWorker,
    peer: Endpoint,
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _pool = self.pool.lock().unwrap();
        let was_unlocked = self.shared.with(Worker::stats).is_ok();
        drop(self.shared.send(self.peer, 2, [u8::from(was_unlocked)]));
    }
}

async fn a_buffers_drop_can_use_the_handle(rig: Rig) {
    let (Pair { near, far, to_far, .. }, pool) = (rig.pair().await, Arc::new(Mutex::new(())));
    let lease = || Lease { bytes: vec![0; MIB], pool: pool.clone(), shared: near.clone(), peer: to_far };
    drop(near.recv(1, lease()));
    assert_eq!(far.recv(2, [0u8]).await.unwrap().1, [1]);
    for _ in 0..5 {
        drop(near.send(to_far, 1, lease()));
    }
    for _ in 0..5 {
        far.recv_payload(1).await.unwrap();
        let _pool = pool.lock().unwrap();
        near.with(Worker::progress).unwrap();
    }
    for _ in 0..5 {
        assert_eq!(far.recv(2, [0u8]).await.unwrap().1, [1]);
    }
    let unmatched = near.recv(1, lease());
    near.close().await.unwrap();
    drop(unmatched);
}

async fn a_handler_that_waits_panics_and_says_why(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let (shared, (tell, told)) = (far.clone(), channel());
    handle(&far, move |_| {
        let panic = catch_unwind(AssertUnwindSafe(|| block_on(shared.recv_payload(1)))).unwrap_err();
        tell.send(panic.downcast_ref::<&str>().copied()).unwrap();
        resume_unwind(panic)
    });
    failure(near.call(to_far, 1, b"").await, ErrorKind::Rejected);
    assert!(told.try_recv().unwrap().unwrap().contains("cannot wait"));
    // The receive that the panic has dropped takes no message.
    near.send(to_far, 1, b"").await.unwrap();
    far.recv_payload(1).await.unwrap();
    far.close().await.unwrap();
}

async fn a_handler_can_drop_the_last_handle(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let mut last = Some(far.clone());
    handle(&far, move |_| drop(last.take()));
    drop(far);
    near.send_active(to_far, 1, b"").await.unwrap();
    failure(near.recv_payload(lanewire::Filter::any().source(to_far)).await, ErrorKind::Closed);
}

async fn a_driver_that_is_dropped_under_another_workers_lock_ends_its_futures(rig: Rig) {
    let other = rig.share(rig.transport.worker_with(&[]));
    let (shared, driver) = rig.transport.worker_with(&[]).share().unwrap();
    let (mut receive, wakes) = (shared.recv_payload(1), Wakes::new());
    wakes.park(&mut receive);
    let drop_driver = |_: &mut Worker| {
        drop(driver);
        Ok(())
    };
    other.with(drop_driver).unwrap();
    assert_ne!(wakes.count(), 0);
    assert_mentions(failure(receive.await, ErrorKind::Closed), &["driver was dropped"]);
}
