//! Two flows, with packets carried between them by hand.

use std::time::{Duration, Instant};

use proptest::{collection::vec, prelude::*, sample::Index};

use super::{Batch, Dropped, Flow, Start};
use crate::{
    memory::Source,
    os::seeded,
    transport::{
        cipher::{Secret, Secrets},
        stream::{Assembly, Outbox},
    },
    wire::packet,
};

type Packet = Vec<u8>;
const STEP: Duration = Duration::from_micros(100);

struct Side {
    flow: Flow,
    outbox: Outbox,
    written: Vec<u8>,
    assembly: Assembly,
    taken: Vec<u8>,
}

struct Pair {
    now: Instant,
    sender: Side,
    receiver: Side,
}

/// The kernel cuts a batch by its stride, and the reader by the lengths that the packets name.
fn cut(batch: &Batch) -> Vec<Packet> {
    let packets: Vec<_> = packet::each(&mut batch.bytes.clone()).map(|packet| packet.to_vec()).collect();
    assert!(batch.bytes.chunks(batch.stride).eq(&packets));
    packets
}

impl Side {
    fn write(&mut self, len: usize) {
        let bytes: Vec<_> = (self.written.len()..).take(len).map(|at| (at % 251) as u8).collect();
        self.outbox.append(0, &[], Source::of(&bytes));
        self.written.extend([0; 8].into_iter().chain(bytes));
    }

    fn send(&mut self, now: Instant) -> Vec<Packet> {
        let (mut batch, mut packets) = (Batch::default(), Vec::new());
        let mut keep = |batch: &Batch| packets.extend(cut(batch));
        if self.flow.write_probe(now, self.outbox.unsent(), &mut batch) {
            keep(&batch);
        }
        while let Some(taken) =
            self.flow.write_data(now, &self.outbox, self.outbox.sent()..self.outbox.end(), &mut batch)
        {
            self.outbox.mark_sent(taken);
            keep(&batch);
        }
        if self.flow.write_control(now, &mut batch).is_some() {
            keep(&batch);
        }
        packets
    }

    fn receive(&mut self, now: Instant, packet: &[u8]) -> Result<(), Dropped> {
        if let Some((position, bytes)) = self.flow.receive(now, &mut packet.to_vec(), &mut self.outbox)? {
            self.taken.extend(self.assembly.admit(position, bytes).unwrap());
            while let Some((position, block)) = self.assembly.take_due() {
                self.taken.extend(self.assembly.admit(position, &block).unwrap());
            }
        }
        self.flow.received = self.assembly.position;
        Ok(())
    }
}

impl Pair {
    fn new(is_encrypted: bool, largest_datagram: usize, first_number: u64) -> Self {
        let now = Instant::now();
        let side = |outbound: &[u8], inbound: &[u8]| {
            let secrets = Secrets { outbound: Secret::new(outbound), inbound: Secret::new(inbound) };
            let start = Start { secrets: &secrets, is_encrypted, round_trip: STEP, largest_datagram };
            let flow = Flow::numbered_after(first_number, now, &start);
            Side {
                flow,
                outbox: Outbox::default(),
                written: Vec::new(),
                assembly: Assembly::default(),
                taken: Vec::new(),
            }
        };
        Self { now, sender: side(b"one", b"other"), receiver: side(b"other", b"one") }
    }

    fn plain() -> Self {
        Self::new(false, 1200, 0)
    }

    /// Carries each packet that `passes`, until all has arrived and the sender knows it.
    fn run(&mut self, mut passes: impl FnMut(&[u8]) -> bool) {
        for _ in 0..200_000 {
            let mut carry = |from: &mut Side, to: &mut Side, now| {
                let packets = from.send(now);
                packets
                    .iter()
                    .filter(|packet| passes(packet))
                    .for_each(|packet| to.receive(now, packet).unwrap());
                packets.len()
            };
            let mut sent = carry(&mut self.sender, &mut self.receiver, self.now);
            self.now += STEP;
            sent += carry(&mut self.receiver, &mut self.sender, self.now);
            if self.sender.outbox.unacknowledged() == 0 {
                assert!(self.receiver.taken == self.sender.written);
                return;
            }
            if sent == 0 {
                let deadlines = [&self.sender, &self.receiver].map(|side| side.flow.deadline());
                self.now = deadlines.into_iter().flatten().min().expect("it hangs");
            }
        }
        panic!("it never ends");
    }
}

#[test]
fn a_gap_is_filled_after_one_round_trip_with_only_what_is_missing() {
    let Pair { now, mut sender, mut receiver } = Pair::plain();
    sender.write(10_000);
    let packets = sender.send(now);
    for (_, packet) in packets.iter().enumerate().filter(|&(index, _)| index != 1 && index != 4) {
        receiver.receive(now, packet).unwrap();
    }
    sender.receive(now, &receiver.send(now)[0]).unwrap();
    let again = sender.send(now);
    assert_eq!((again.len(), sender.flow.recovery.losses), (2, 2));
    again.iter().for_each(|packet| receiver.receive(now, packet).unwrap());
    assert!(receiver.taken == sender.written);
}

#[test]
fn a_packet_that_is_only_just_overtaken_is_not_sent_again() {
    let Pair { now, mut sender, mut receiver } = Pair::plain();
    sender.write(3000);
    let packets = sender.send(now);
    receiver.receive(now, &packets[2]).unwrap();
    sender.receive(now, &receiver.send(now)[0]).unwrap();
    assert_eq!(sender.send(now), [] as [Packet; 0]);
}

#[test]
fn an_answer_carries_the_acknowledgement_and_a_lone_message_gets_a_late_one() {
    let Pair { now, mut sender, mut receiver } = Pair::plain();
    sender.write(8);
    receiver.receive(now, &sender.send(now)[0]).unwrap();
    assert!(receiver.send(now).is_empty());
    receiver.write(8);
    sender.receive(now, &receiver.send(now)[0]).unwrap();
    assert!(receiver.flow.recovery.is_waiting() && !sender.flow.recovery.is_waiting());
    let due = sender.flow.deadline().unwrap();
    assert!(due < receiver.flow.deadline().unwrap());
    receiver.receive(due, &sender.send(due)[0]).unwrap();
    assert!(sender.flow.is_idle() && receiver.flow.is_idle());
}

#[test]
fn timeouts_follow_the_round_trip_and_back_off() {
    let first_timeout = |round_trip| {
        let Pair { mut now, mut sender, mut receiver } = Pair::plain();
        for _ in 0..30 {
            sender.flow.probe();
            receiver.receive(now, &sender.send(now)[0]).unwrap();
            let ack = receiver.send(now).remove(0);
            now += round_trip;
            sender.receive(now, &ack).unwrap();
        }
        sender.flow.probe();
        sender.send(now);
        let due = sender.flow.deadline().unwrap();
        assert_eq!(sender.send(due).len(), 1);
        assert_eq!(sender.flow.deadline().unwrap() - due, 2 * (due - now));
        due - now
    };
    for round_trip in [STEP, 300 * STEP] {
        assert!((round_trip..2 * round_trip).contains(&first_timeout(round_trip)));
    }
}

#[test]
fn the_window_grows_while_all_arrives_and_shrinks_once_for_each_loss_event() {
    let mut pair = Pair::plain();
    let first = pair.sender.flow.recovery.window();
    pair.sender.write(500_000);
    pair.run(|_| true);
    let (grown, mut count) = (pair.sender.flow.recovery.window(), 0);
    assert!(grown >= 4 * first);
    pair.sender.write(20_000);
    pair.run(|_| {
        count += 1;
        !(2..8).contains(&count)
    });
    assert!((pair.sender.flow.recovery.window() as f64 / grown as f64 - 0.7).abs() < 0.01);
}

#[test]
fn a_spurious_loss_is_undone_and_not_repeated() {
    let Pair { now, mut sender, mut receiver } = Pair::plain();
    for _ in 0..2 {
        let window = sender.flow.recovery.window();
        sender.write(10_000);
        let packets = sender.send(now);
        for part in [&packets[1..], &packets[..1]] {
            part.iter().for_each(|packet| receiver.receive(now, packet).unwrap());
            sender.receive(now, &receiver.send(now)[0]).unwrap();
        }
        assert_eq!((sender.flow.recovery.window(), sender.flow.recovery.losses), (window, 1));
    }
}

#[test]
fn marks_cut_the_window_once_in_a_round_trip() {
    let Pair { now, mut sender, mut receiver } = Pair::plain();
    let window = sender.flow.recovery.window();
    sender.write(10_000);
    for packet in sender.send(now) {
        receiver.flow.on_mark(now);
        receiver.receive(now, &packet).unwrap();
        sender.receive(now, &receiver.send(now)[0]).unwrap();
    }
    assert_eq!((sender.flow.recovery.window(), sender.flow.recovery.losses), (window * 7 / 10, 0));
}

#[test]
fn numbers_pass_every_boundary() {
    for (is_encrypted, boundary) in
        [(false, 1 << 16), (true, 1 << 16), (false, 1 << 32), (true, 1 << 32), (true, 1 << 63)]
    {
        let (mut pair, mut count) = (Pair::new(is_encrypted, 1200, boundary - 50), 0);
        pair.sender.write(200_000);
        pair.run(|_| {
            count += 1;
            count % 7 != 0
        });
    }
}

#[test]
fn the_size_is_found_behind_a_silent_hop_and_again_when_that_narrows() {
    let mut pair = Pair::new(false, 8972, 0);
    for limit in [8972, 1472, 1272, 900] {
        for _ in 0..20 {
            pair.sender.write(200_000);
            pair.run(|packet| packet.len() <= limit);
        }
        assert_eq!(pair.sender.flow.recovery.mtu.size(), limit);
    }
}

#[test]
fn repeated_and_stale_packets_are_told_apart() {
    let mut pair = Pair::plain();
    pair.sender.write(8);
    let first = pair.sender.send(pair.now).remove(0);
    assert_eq!([(); 2].map(|()| pair.receiver.receive(pair.now, &first)), [Ok(()), Err(Dropped::Repeated)]);
    pair.sender.write(6_000_000);
    pair.run(|_| true);
    assert_eq!(pair.receiver.receive(pair.now, &first), Err(Dropped::Stale));
}

#[test]
fn impossible_claims_are_forgeries() {
    let Pair { now, mut sender, mut receiver } = Pair::plain();
    sender.write(10_000);
    let packets = sender.send(now);
    // The number's top byte, and the position's.
    for at in [15, 27] {
        let mut packet = packets[0].clone();
        packet[at] = 1;
        assert_eq!(receiver.receive(now, &packet), Err(Dropped::Forged));
    }
    packets.iter().for_each(|packet| receiver.receive(now, packet).unwrap());
    let ack = receiver.send(now).remove(0);
    assert_eq!(Pair::plain().sender.receive(now, &ack), Err(Dropped::Forged));
    assert_eq!(sender.receive(now, &ack), Ok(()));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_pattern_of_loss_is_survived(fates in vec(prop::bool::weighted(0.7), 30..300), is_encrypted: bool, len in 0..150_000usize) {
        let (mut pair, mut fates) = (Pair::new(is_encrypted, 1472, 0), fates.into_iter().chain([true; 4]).cycle());
        pair.sender.write(len);
        pair.run(|_| fates.next().unwrap());
    }

    #[test]
    fn no_change_to_an_encrypted_packet_passes(at: Index, flip in 1..=255u8, is_cut: bool) {
        let Pair { now, mut sender, mut receiver } = Pair::new(true, 1200, 0);
        sender.write(100);
        let good = sender.send(now).remove(0);
        let mut bad = good.clone();
        if is_cut { bad.truncate(at.index(good.len())) } else { *at.get_mut(&mut bad) ^= flip }
        prop_assert!(receiver.receive(now, &bad).is_err() && receiver.flow.is_idle());
        prop_assert!(sender.receive(now, &good).is_err(), "a packet that is sent back must not pass either");
        prop_assert_eq!(receiver.receive(now, &good), Ok(()));
    }

    #[test]
    fn damaged_clear_packets_never_panic(damage in vec(any::<(Index, u8)>(), 1..4), len: Index) {
        let Pair { now, mut sender, mut receiver } = Pair::plain();
        sender.write(20_000);
        sender.send(now).iter().skip(1).for_each(|packet| receiver.receive(now, packet).unwrap());
        receiver.write(10);
        let mut packet = receiver.send(now).remove(0);
        damage.iter().for_each(|&(at, byte)| *at.get_mut(&mut packet) = byte);
        for packet in [&packet[..len.index(packet.len())], &packet] {
            let _ = sender.receive(now, packet);
            prop_assert!(sender.send(now).iter().all(|packet| packet.len() <= 1200));
        }
    }
}
