//! Many users at once, and wakes at every moment of the driver's way to sleep.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use lanewire::Active;

use crate::{
    rig::{Pair, Rig, Wakes, echo},
    support::{Random, assert_pattern, pattern},
};

on_every_rig!(
    many_tasks_share_one_handle_and_one_inbox,
    no_wake_is_lost_as_the_driver_falls_asleep,
    a_waiting_future_is_woken_after_another_task_has_done_all_the_polling,
);

async fn many_tasks_share_one_handle_and_one_inbox(rig: Rig) {
    let Pair { near, far, to_far, .. } = rig.pair().await;
    let inbox = Arc::new(far.serve(1).unwrap());
    let servers = [(); 3].map(|()| {
        let (inbox, far) = (inbox.clone(), far.clone());
        rig.spawn(async move {
            while let Ok(call) = inbox.recv().await {
                let (_, bytes) = far.recv_payload(call.args()[0]).await.unwrap();
                call.reply(call.args(), &bytes).unwrap();
            }
        })
    });
    let clients = [0, 1, 2, 3, 4, 5, 6, 7].map(|tag| {
        let near = near.clone();
        rig.spawn(async move {
            let mut random = Random(tag);
            for _ in 0..100 {
                let (seed, len) = (random.next(), random.length(17));
                let call = near.call(to_far, Active::handler(1).args(&[tag]), b"");
                near.send(to_far, tag, pattern(seed, len)).await.unwrap();
                assert_pattern(call.await.unwrap().payload(), seed, len);
            }
        })
    });
    for client in clients {
        client.await;
    }
    far.close().await.unwrap();
    for server in servers {
        server.await;
    }
}

async fn no_wake_is_lost_as_the_driver_falls_asleep(rig: Rig) {
    for spin in ["0us", "20us"] {
        let Pair { near, far, to_far, .. } = rig.pair_with(&[("LANEWIRE_SPIN", spin)]).await;
        let (server, mut random) = (rig.spawn(echo(&far, 1)), Random(1));
        for number in 0..200u64 {
            let until = Instant::now() + Duration::from_micros(random.length(8) as u64);
            while Instant::now() < until {}
            assert_eq!(near.call(to_far, 1, [number]).await.unwrap().payload(), number.to_ne_bytes());
        }
        far.close().await.unwrap();
        server.await;
    }
}

async fn a_waiting_future_is_woken_after_another_task_has_done_all_the_polling(rig: Rig) {
    let Pair { near, far, to_near, .. } = rig.pair().await;
    let own = near.connect(&near.address()).unwrap();
    for _ in 0..10 {
        let (mut receive, wakes) = (near.recv_payload(1), Wakes::new());
        wakes.park(&mut receive);
        // Each of these ends by its own turn, which makes the driver nap.
        for _ in 0..300 {
            near.send(own, 2, b"").await.unwrap();
            near.recv(2, [0u8; 0]).await.unwrap();
        }
        far.send(to_near, 1, b"").await.unwrap();
        rig.until(|| wakes.count() == 1).await;
        receive.await.unwrap();
    }
}
