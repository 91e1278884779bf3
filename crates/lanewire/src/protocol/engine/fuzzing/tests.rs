//! Seeded scripts, and the orders of frames that real links do not give reliably.

use std::time::Duration;

use proptest::{collection::vec, num::u8::ANY};

use super::*;
use crate::{link::Protocol, region::LocalCounter};

proptest::proptest! {
    #![proptest_config(crate::os::seeded(300))]

    #[test]
    fn no_sequence_of_frames_breaks_the_engine(script in vec(ANY, 0..3000)) {
        check(&script);
    }
}

impl Run {
    fn announce(&mut self, peer: usize) {
        assert!(self.deliver(peer, Head::new(Kind::Tagged, Mode::Announced, 0), &[1, 5000, 7], 0));
    }

    /// Starts a receive from any source, and gives the peer whose message it matches.
    fn receive(&mut self) -> (OpId, Endpoint) {
        let op =
            self.engine.start_receive(&Filter::any().timeout(Duration::from_secs(60)), Destination::Allocate);
        (op, self.engine.core.ops[op.index()].status.source)
    }

    /// Both peers announce a message, and a receive times out on the first. That pings both.
    fn after_a_stall() -> Self {
        let mut run = Self::new();
        (0..2).for_each(|peer| run.announce(peer));
        let (op, source) = run.receive();
        assert_eq!(source, run.peers[0]);
        run.engine.expire(op.index());
        run
    }
}

#[test]
fn a_sender_whose_answer_is_outstanding_goes_before_one_that_has_stalled() {
    let mut run = Run::after_a_stall();
    assert_eq!(run.receive().1, run.peers[1]);
}

#[test]
fn a_ping_does_not_count_against_the_next_session() {
    let mut run = Run::after_a_stall();
    run.deliver(0, Head::new(Kind::Abort, Mode::Whole, 0), &[1, 0], 0);
    run.engine.on_goodbye(run.peers[1].slot());
    run.connect(1);
    run.announce(1);
    run.deliver(0, Head::new(Kind::Tagged, Mode::Whole, 0), &[7], 8);
    assert_eq!(run.receive().1, run.peers[1]);
}

#[test]
fn a_send_is_complete_once_its_receiver_accepts_no_bytes() {
    let mut run = Run::new();
    let op = run.engine.start_tagged(run.peers[0], &Envelope::tag(7).level(Level::Matched), Span::EMPTY);
    run.deliver(0, Head::new(Kind::Accept, Mode::Whole, 0), &[1, 0], 0);
    // The receiver has its message, and may close without reading any further.
    run.engine.on_goodbye(run.peers[0].slot());
    run.engine.collect(op).unwrap();
}

#[test]
fn a_wait_for_a_counter_ends_with_its_peers_session() {
    let mut run = Run::new();
    let backing = Backing::allocate(run.engine.core.regions.clone(), 64).unwrap();
    let counter = LocalCounter::new(Arc::new(backing), 0).unwrap();
    let op = run.engine.start_watch(&counter, 1, run.peers[0], None);
    assert!(!run.engine.is_done(op));
    run.engine.on_goodbye(run.peers[0].slot());
    assert!(run.engine.is_done(op));
}
