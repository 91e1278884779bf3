//! What a worker must still do once a burst has put it into its quickest mode.

use lanewire::{Remote, Rights};

use crate::support::{Pair, STEP_TIMEOUT, Transport};

between_workers!(
    a_busy_worker_that_leaves_is_stood_in_for,
    a_busy_worker_that_makes_no_progress_still_serves
);

/// A pair whose receiver has read so much in a row that it no longer relies on its poller.
fn after_a_burst(transport: Transport) -> Pair {
    let mut pair = Pair::new(transport);
    for seed in 0..500 {
        let send = pair.start_send(1, seed, 8);
        pair.expect_sent([send]);
        pair.expect_next(1, seed, 8);
    }
    pair
}

fn a_busy_worker_that_leaves_is_stood_in_for(transport: Transport) {
    let mut pair = after_a_burst(transport);
    let region = pair.receiver().context().register(vec![7u64]).unwrap();
    let remote = Remote::at(pair.to_receiver, region.key(.., Rights::READ).unwrap(), 0).timeout(STEP_TIMEOUT);
    let mut value = [0u64];
    pair.sender().get(&remote, &mut value).unwrap();
    assert_eq!(value, [7]);
}

fn a_busy_worker_that_makes_no_progress_still_serves(transport: Transport) {
    let mut pair = after_a_burst(transport);
    let region = pair.receiver().context().register(vec![7u64]).unwrap();
    let remote = Remote::at(pair.to_receiver, region.key(.., Rights::READ).unwrap(), 0).timeout(STEP_TIMEOUT);
    let get = pair.sender().start_get(&remote, vec![0u64]);
    while !pair.sender().test(&get) {
        // A call that makes no progress of its own keeps the service thread away.
        pair.receiver().stats().unwrap();
    }
    assert_eq!(pair.sender().wait(get).unwrap().1, [7]);
}
