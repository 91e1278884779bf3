//! No send ever finds the receiver without a buffer.

use lanewire::{Remote, Rights, Worker};

use crate::{
    adapter::Adapter,
    host::{connect, exchange, with_adapters, worker},
    support::{KIB, MIB, assert_pattern, eventually, pattern},
};

/// Runs `work` while the worker reads nothing, as if its process were stopped.
fn while_stopped(worker: &mut Worker, work: impl FnOnce() + Send + 'static) {
    let (mut work, itself) = (Some(work), worker.connect(&worker.address()).unwrap());
    let (done, is_done) = std::sync::mpsc::channel();
    worker.on_message(9, move |_| {
        work.take().unwrap()();
        done.send(()).unwrap();
    });
    worker.send_active(itself, 9, &[0u8; 0]).unwrap();
    eventually(|| worker.progress().is_ok() && is_done.try_recv().is_ok());
}

#[test]
fn a_hundred_senders_never_find_a_stopped_receiver_without_buffers() {
    const MESSAGES: u64 = 12;
    for srq in [1, 0] {
        with_adapters([Adapter::infiniband("mlx5_0", 1).with("srq", srq)], move |[device]| {
            let (mut receiver, context) = (worker(&[]), worker(&[]).context().clone());
            let connected = |_| context.worker().map(|mut it| (connect(&mut it, &receiver), it)).unwrap();
            let (mut senders, (give_back, given)): (Vec<_>, _) =
                ((0..100).map(connected).collect(), std::sync::mpsc::channel());
            while_stopped(&mut receiver, move || {
                for (peer, sender) in &mut senders {
                    for tag in 0..MESSAGES {
                        drop(sender.start_send(*peer, tag, pattern(tag, 8 * KIB)));
                        sender.progress().unwrap();
                    }
                }
                give_back.send(senders).unwrap();
            });
            for tag in (0..100).flat_map(|_| 0..MESSAGES) {
                let mut bytes = vec![0u8; 8 * KIB];
                receiver.recv(tag, &mut bytes).unwrap();
                assert_pattern(&bytes, tag, 8 * KIB);
            }
            assert_eq!(device.count("rnr_stalls"), 0);
            assert!(device.pairs().iter().all(|pair| pair.has_srq == srq));
            drop(given);
        });
    }
}

#[test]
fn reads_and_writes_pass_the_sends_that_wait_for_a_stopped_target() {
    with_adapters([Adapter::infiniband("mlx5_0", 1)], |[device]| {
        let (mut target, mut initiator) = (worker(&[]), worker(&[]));
        let (peer, region) = (connect(&mut initiator, &target), target.context().allocate(MIB).unwrap());
        let remote = Remote::at(peer, region.key(.., Rights::ALL).unwrap(), 0);
        initiator.put(&remote, &pattern(0, MIB)).unwrap();
        let (give_back, given) = std::sync::mpsc::channel();
        while_stopped(&mut target, move || {
            for _ in 0..600 {
                initiator.send(peer, 1, &[0u8; 8]).unwrap();
                initiator.progress().unwrap();
            }
            let mut back = vec![0u8; MIB];
            initiator.put(&remote, &pattern(1, MIB)).unwrap();
            initiator.put(&remote, &pattern(1, 8)).unwrap();
            initiator.get(&remote, &mut back).unwrap();
            assert_pattern(&back, 1, MIB);
            give_back.send(initiator).unwrap();
        });
        (0..600).for_each(|_| assert_eq!(target.recv(1, &mut [0u8; 8]).unwrap().len(), 8));
        assert_eq!(device.count("rnr_stalls"), 0);
        drop(given);
    });
}

#[test]
fn a_worker_with_more_peers_than_one_queue_serves_opens_another() {
    with_adapters(
        [Adapter::infiniband("a", 1).with("max_srq_wr", 256), Adapter::infiniband("b", 2)],
        |[a, _]| {
            let (mut server, context) =
                (worker(&[("devices", "lo,a")]), worker(&[("devices", "lo,b")]).context().clone());
            let mut clients: Vec<_> = (0..40).map(|_| context.worker().unwrap()).collect();
            clients.iter_mut().for_each(|client| exchange(client, &mut server, 60 * KIB));
            assert!(a.count("live_srqs") > 1 && a.count("rnr_stalls") == 0);
        },
    );
}
