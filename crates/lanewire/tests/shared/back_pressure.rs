//! What a peer can make an inbox hold, and who waits for it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use lanewire::{Active, Address};

use crate::{
    rig::{Drive, Pair, Rig, echo},
    support::{KIB, MIB, Role, Transport, assert_pattern, pattern},
};

on_every_rig!(a_full_inbox_holds_back_only_its_sender, calls_may_wait_for_later_ones);

async fn a_full_inbox_holds_back_only_its_sender(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair_with(&[("unmatched_budget", "1M")]).await;
    let (inbox, server) = (far.serve(1).unwrap(), rig.spawn(echo(&far, 2)));
    let flood: Vec<_> = (0..100).map(|seed| near.send_active(to_far, 1, pattern(seed, 60 * KIB))).collect();
    // Only what the inbox has no room for waits in the engine.
    rig.until(|| far.with(|worker| worker.stats()).unwrap().unmatched_bytes > 500 * KIB).await;

    let other = rig.share(rig.transport.worker());
    let to = other.connect(&far.address()).unwrap();
    for seed in 0..100 {
        assert_pattern(other.call(to, 2, pattern(seed, 60 * KIB)).await.unwrap().payload(), seed, 60 * KIB);
    }
    // It gets its turn in the full inbox too.
    other.send_active(to, 1, b"other").await.unwrap();
    other.call(to, 2, b"").await.unwrap();
    let mut seeds = 0..100;
    for turn in 0..=100 {
        match inbox.recv().await.unwrap().payload() {
            b"other" => assert!(turn < 2, "it came as number {turn}"),
            bytes => assert_pattern(bytes, seeds.next().unwrap(), 60 * KIB),
        }
    }
    for send in flood {
        send.await.unwrap();
    }
    far.close().await.unwrap();
    server.await;
}

async fn calls_may_wait_for_later_ones(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let inbox = far.serve(1).unwrap();
    let calls: Vec<_> =
        (0..500).map(|number| near.call(to_far, Active::handler(1).args(&[number]), b"")).collect();
    let mut taken = Vec::new();
    for _ in &calls {
        taken.push(inbox.recv().await.unwrap());
    }
    taken.iter().for_each(|call| call.reply(call.args(), b"").unwrap());
    for (number, call) in (0..).zip(calls) {
        assert_eq!(call.await.unwrap().args(), [number]);
    }
}

between_workers!(a_stopped_caller_gets_few_replies_made);

fn a_stopped_caller_gets_few_replies_made(transport: Transport) {
    const CALLS: usize = 200;
    let role = Role::new("caller", move |parent| {
        let mut worker = transport.worker();
        let to = worker.connect(&parent.hear::<Address>()).unwrap();
        let calls: Vec<_> = (0..CALLS).map(|_| worker.start_call(to, 1, [0u8; 0])).collect();
        worker.send(to, lanewire::Envelope::tag(1).level(lanewire::Level::Delivered), b"").unwrap();
        parent.say("called");
        calls
            .into_iter()
            .for_each(|call| assert_eq!(worker.wait(call).unwrap().1.reply.payload().len(), MIB));
    });
    let rig = Rig { transport, drive: Drive::Thread };
    rig.block_on(Box::pin(async move {
        let (server, mut child) = (rig.share(transport.worker()), role.spawn());
        let (inbox, replies) = (server.serve(1).unwrap(), Arc::new(AtomicUsize::new(0)));
        child.say(server.address());
        child.hear::<String>();
        child.stop();
        let count = replies.clone();
        let serving = rig.spawn(async move {
            let reply = vec![1u8; MIB];
            for _ in 0..CALLS {
                inbox.recv().await.unwrap().reply(&[], &reply).unwrap();
                count.fetch_add(1, SeqCst);
            }
        });
        rig.until(|| replies.load(SeqCst) >= 4).await;
        rig.pause(Duration::from_millis(700)).await;
        assert!(replies.load(SeqCst) < 32, "{replies:?} replies were made");
        child.resume();
        serving.await;
        child.finish();
    }));
}
