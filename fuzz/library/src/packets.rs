//! Two connected UDP flows. The input is a script that delivers, drops, duplicates, corrupts and forges their
//! packets.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{
    input::Input,
    memory::Source,
    transport::{
        cipher::{Secret, Secrets},
        stream::{Assembly, Outbox},
        udp::{Batch, Dropped, Flow, Start},
    },
    wire::packet::{self, Ack, Body},
};

const DATAGRAMS: [usize; 4] = [512, 1200, 1472, 8972];
/// These keep one run short.
const MOST_WRITTEN: usize = 100_000;
const MOST_STEPS: usize = 200;

const WRITE: u8 = 0;
const CARRY: u8 = 1;
const LOSE: u8 = 2;
const REPEAT: u8 = 3;
const WAIT: u8 = 4;
const DAMAGE: u8 = 5;
const INVENT: u8 = 6;
const PROBE: u8 = 7;

struct Side {
    flow: Flow,
    largest_datagram: usize,
    outbox: Outbox,
    written: Vec<u8>,
    assembly: Assembly,
    taken: Vec<u8>,
    /// Its packets in flight.
    sent: VecDeque<Vec<u8>>,
}

impl Side {
    fn write(&mut self, len: usize) {
        if self.written.len() < MOST_WRITTEN {
            let (head, bytes) = (self.written.len() as u64, vec![len as u8; len]);
            self.outbox.append(head, &[], Source::of(&bytes));
            self.written.extend([&head.to_le_bytes()[..], &bytes].concat());
        }
    }

    fn send(&mut self, now: Instant) {
        let mut batch = Batch::default();
        let mut keep = |batch: &mut Batch| {
            assert!(batch.stride <= self.largest_datagram);
            let packets: Vec<_> = packet::each(&mut batch.bytes).map(|packet| packet.to_vec()).collect();
            assert!(batch.bytes.chunks(batch.stride).eq(&packets), "the reader cuts as the kernel does");
            self.sent.extend(packets);
        };
        if self.flow.write_probe(now, self.outbox.unsent(), &mut batch) {
            keep(&mut batch);
        }
        while let Some(taken) =
            self.flow.write_data(now, &self.outbox, self.outbox.sent()..self.outbox.end(), &mut batch)
        {
            self.outbox.mark_sent(taken);
            keep(&mut batch);
        }
        if self.flow.write_control(now, &mut batch).is_some() {
            keep(&mut batch);
        }
    }

    fn receive(&mut self, now: Instant, packet: &mut [u8]) -> Result<(), Dropped> {
        if let Some((position, bytes)) = self.flow.receive(now, packet, &mut self.outbox)? {
            self.taken.extend(self.assembly.admit(position, bytes).expect("the flow checks the window"));
            while let Some((position, block)) = self.assembly.take_due() {
                self.taken.extend(self.assembly.admit(position, &block).unwrap());
            }
        }
        self.flow.received = self.assembly.position;
        Ok(())
    }

    /// Receives arbitrary bytes, and returns whether any packet in them was accepted.
    fn receive_any(&mut self, now: Instant, mut read: Vec<u8>) -> bool {
        let (mut has_passed, mut left) = (false, read.len());
        for packet in packet::each(&mut read) {
            left -= packet.len();
            check_body(packet);
            let before = (self.outbox.acknowledged(), self.flow.deadline(), self.flow.has_control_to_send());
            match self.receive(now, packet) {
                Ok(()) => has_passed = true,
                Err(_) => assert_eq!(
                    (self.outbox.acknowledged(), self.flow.deadline(), self.flow.has_control_to_send()),
                    before
                ),
            }
        }
        assert_eq!(left, 0);
        has_passed
    }
}

fn check_body(packet: &mut [u8]) {
    let token = packet::token(packet);
    let Some((number, _, bytes)) = packet::split(packet) else { return };
    let (Ok(body), mut again) = (Body::decode(bytes), vec![]) else { return };
    body.encode(token.unwrap(), number, &mut again);
    assert_eq!(
        packet::split(&mut again).map(|(number, _, bytes)| (number, Body::decode(bytes))),
        Some((number, Ok(body)))
    );
}

/// The first byte picks encryption and the largest datagram. Each step is then an action, with its side in bit 3.
pub fn check(bytes: &[u8]) {
    let (mut input, mut now) = (Input(bytes), Instant::now());
    let setup = usize::from(input.u8());
    let (is_encrypted, largest_datagram) = (setup & 4 != 0, DATAGRAMS[setup & 3]);
    // Each run has its own keys, or the fuzzer would learn valid packets by tracing comparisons and replay
    // them as forgeries.
    let secret = |direction: u8| Secret::new(&[&[direction], bytes].concat());
    let mut sides = [[0, 1], [1, 0]].map(|[outbound, inbound]| {
        let secrets = Secrets { outbound: secret(outbound), inbound: secret(inbound) };
        let start = Start { secrets: &secrets, is_encrypted, round_trip: Duration::ZERO, largest_datagram };
        let (outbox, written, assembly, taken, sent) = Default::default();
        Side { flow: Flow::new(now, &start), largest_datagram, outbox, written, assembly, taken, sent }
    });
    // Without encryption a forgery may be accepted, and the stream's guarantees no longer hold. The flow
    // still must not panic.
    let mut has_accepted_forgery = false;
    for _ in 0..MOST_STEPS {
        if input.is_empty() {
            break;
        }
        let (step, count) = (input.u8(), input.u16());
        let side = usize::from(step >> 3 & 1);
        let [from, to] = sides.get_disjoint_mut([side, 1 - side]).unwrap();
        let picked = from.sent.get(count % from.sent.len().max(1)).cloned().unwrap_or_default();
        match step & 7 {
            WRITE => from.write(count),
            CARRY => carry(now, from, to, count, has_accepted_forgery),
            LOSE => drop(from.sent.drain(..count.min(from.sent.len()))),
            REPEAT => drop(to.receive_any(now, picked)),
            WAIT => now += Duration::from_micros((count * count) as u64 / 16),
            DAMAGE => {
                let (mut damaged, at, len) = (picked.clone(), input.u8(), input.u8() % 16);
                damaged
                    .iter_mut()
                    .skip(at.into())
                    .zip(input.take(len.into()))
                    .for_each(|(byte, flip)| *byte ^= flip);
                has_accepted_forgery |= damaged != picked && to.receive_any(now, damaged);
            }
            INVENT => has_accepted_forgery |= to.receive_any(now, input.take(count).into()),
            _ => from.flow.probe(),
        }
        assert!(!(has_accepted_forgery && is_encrypted), "a forgery has passed the cipher");
        sides.iter_mut().for_each(|side| side.send(now));
    }
    if !has_accepted_forgery {
        finish(now, sides);
    }
}

fn carry(now: Instant, from: &mut Side, to: &mut Side, count: usize, has_accepted_forgery: bool) {
    for mut packet in from.sent.drain(..count.min(from.sent.len())) {
        assert!(to.receive(now, &mut packet) != Err(Dropped::Forged) || has_accepted_forgery);
    }
}

/// Checks that, without further faults, all that was written arrives and is acknowledged.
fn finish(mut now: Instant, [mut a, mut b]: [Side; 2]) {
    for _ in 0..1000 {
        if a.outbox.unacknowledged() + b.outbox.unacknowledged() == 0 {
            return assert!(a.taken == b.written && b.taken == a.written);
        }
        if a.sent.is_empty() && b.sent.is_empty() {
            now = now
                .max(a.flow.deadline().into_iter().chain(b.flow.deadline()).min().expect("the flows hang"));
        }
        carry(now, &mut a, &mut b, usize::MAX, false);
        carry(now, &mut b, &mut a, usize::MAX, false);
        a.send(now);
        b.send(now);
    }
    panic!("the flows never end");
}

pub fn seeds() -> Vec<Vec<u8>> {
    const OTHER: u8 = 8;
    let steps = |steps: &[(u8, u16)]| -> Vec<u8> {
        steps.iter().flat_map(|&(step, count)| [step, count as u8, (count >> 8) as u8]).collect()
    };
    let lossy = steps(&[
        (WRITE, 9000),
        (WRITE | OTHER, 40),
        (LOSE, 2),
        (REPEAT, 3),
        (CARRY, 9),
        (WAIT, 400),
        (CARRY | OTHER, 9),
        (PROBE, 0),
    ]);
    let ack = Ack {
        largest: 3,
        delay_micros: 10,
        position: 100,
        is_congested: true,
        bitmap: &[[0b1010, 0, 0, 0, 0, 0, 0, 0]],
    };
    let mut packet = vec![];
    Body { is_urgent: true, ack: Some(ack), data: Some((0, b"data")) }.encode(0, 9, &mut packet);
    let invented = [steps(&[(INVENT | OTHER, packet.len() as u16)]), packet].concat();
    let damaged = [steps(&[(DAMAGE, 0)]), vec![20, 1, 4]].concat();
    let scripts =
        [lossy.clone(), [&lossy[..6], &invented, &lossy].concat(), [&lossy[..6], &damaged, &lossy].concat()];
    (0..8).flat_map(|setup| scripts.iter().map(move |script| [&[setup], &script[..]].concat())).collect()
}
