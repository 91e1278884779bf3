//! A seeded mix of every kind of operation, checked byte for byte.

use std::{collections::VecDeque, sync::mpsc::channel, thread, time::Duration};

use lanewire::{Active, Endpoint, Envelope, ErrorKind, Filter, Flow, Level, Request, Worker};

use crate::support::{Random, Settings, Transport, assert_pattern, failure, pattern, ranks_with, serve_echo};

between_workers!(with_the_default_limits, with_tight_limits);

const RANKS: usize = 3;
const ROUNDS: u64 = 40;
const MESSAGES_PER_ROUND: usize = 24;
const ECHO: u16 = 1;
const NOTE: u16 = 2;

fn with_the_default_limits(transport: Transport) {
    run(transport, 1, &[]);
}

fn with_tight_limits(transport: Transport) {
    run(transport, 2, &[("unmatched_budget", "128K"), ("send_queue", "32K"), ("spin", "5us")]);
}

#[derive(Clone, Copy)]
struct Message {
    from: usize,
    to: usize,
    tag: u64,
    seed: u64,
    len: usize,
}

/// All ranks derive the same messages, some of them to themselves. Each chooses alone how to handle its part.
fn run(transport: Transport, seed: u64, settings: Settings<'_>) {
    ranks_with(transport, RANKS, settings, |rank| {
        let (own, mut shared) = (rank.index, Random(seed));
        let mut player = Player { worker: &mut rank.worker, random: Random(seed << 8 | own as u64) };
        let (record, notes) = channel();
        serve_echo(player.worker, ECHO);
        player.worker.on_message(NOTE, move |note| {
            assert_pattern(note.payload(), note.args()[0], note.args()[1] as usize);
            record.send((note.source(), note.args()[0])).unwrap();
        });
        let mut expected_notes = vec![VecDeque::new(); RANKS];
        for _ in 0..ROUNDS {
            let mut draw = || Message {
                from: shared.below(RANKS),
                to: shared.below(RANKS),
                tag: shared.below(3) as u64,
                seed: shared.next(),
                len: shared.length(21),
            };
            let tagged: Vec<_> = (0..MESSAGES_PER_ROUND).map(|_| draw()).collect();
            let active: Vec<_> = (0..MESSAGES_PER_ROUND / 3).map(|_| draw()).collect();
            let mut sends = Vec::new();
            for (at, message) in tagged.iter().enumerate() {
                if message.from == own {
                    sends.extend(player.send(rank.peers[message.to], message));
                }
                if let Some(note) = active.get(at).filter(|note| note.from == own) {
                    sends.push(player.note(rank.peers[note.to], note));
                }
            }
            active
                .iter()
                .filter(|note| note.to == own)
                .for_each(|note| expected_notes[note.from].push_back(note.seed));
            player.receive_all(&rank.peers, tagged.into_iter().filter(|message| message.to == own).collect());
            sends.into_iter().for_each(|send| drop(player.worker.wait(send).unwrap()));
        }
        // A call runs behind the notes before it, and the last messages keep each rank serving until all are done.
        rank.peers.iter().for_each(|&peer| drop(player.worker.call(peer, ECHO, b"").unwrap()));
        rank.peers.iter().for_each(|&peer| player.worker.send(peer, u64::MAX, b"").unwrap());
        rank.peers.iter().for_each(|_| drop(player.worker.recv_payload(u64::MAX).unwrap()));
        for (source, seed) in notes.try_iter() {
            let from = rank.peers.iter().position(|&peer| peer == source).unwrap();
            assert_eq!(expected_notes[from].pop_front(), Some(seed));
        }
        assert!(expected_notes.iter().all(VecDeque::is_empty));
        let stats = player.worker.stats().unwrap();
        assert_eq!((stats.posted_receives, stats.unmatched_messages, stats.unmatched_bytes), (0, 0, 0));
    });
}

struct Player<'a> {
    worker: &'a mut Worker,
    random: Random,
}

impl Player<'_> {
    fn level(&mut self) -> Level {
        [Level::Local, Level::Local, Level::Delivered, Level::Matched][self.random.below(4)]
    }

    fn dawdle(&mut self) {
        match self.random.below(32) {
            0 => thread::sleep(Duration::from_micros(self.random.length(12) as u64)),
            turns => (0..turns % 4).for_each(|_| _ = self.worker.progress().unwrap()),
        }
    }

    fn send(&mut self, to: Endpoint, message: &Message) -> Option<Request<Vec<u8>>> {
        let (envelope, bytes) =
            (Envelope::tag(message.tag).data(message.seed), pattern(message.seed, message.len));
        let level = self.level();
        self.dawdle();
        match self.random.below(8) {
            0 if self.worker.try_send(to, envelope, &bytes).unwrap() == Flow::Accepted => return None,
            1 => {
                drop(self.worker.start_send_list(
                    to,
                    envelope,
                    bytes.chunks(3000).map(<[u8]>::to_vec).collect(),
                ));
                return None;
            }
            2 => self.send_in_vain(to, bytes.clone()),
            3 => assert!(self.worker.call(to, ECHO, &bytes).unwrap().payload() == bytes),
            _ => {}
        }
        Some(self.worker.start_send(to, envelope.level(level), bytes))
    }

    /// Nothing receives on this channel.
    fn send_in_vain(&mut self, to: Endpoint, bytes: Vec<u8>) {
        let send = self.worker.start_send(to, Envelope::tag(0).channel(1).synchronous(), bytes);
        self.dawdle();
        self.worker.cancel(&send);
        failure(self.worker.wait(send), ErrorKind::Cancelled);
    }

    fn note(&mut self, to: Endpoint, note: &Message) -> Request<Vec<u8>> {
        let args = [note.seed, note.len as u64];
        let active = Active::handler(NOTE).args(&args).level(self.level());
        self.worker.start_send_active(to, active, pattern(note.seed, note.len))
    }

    /// Takes the messages in any order that matching allows.
    fn receive_all(&mut self, peers: &[Endpoint], mut messages: Vec<Message>) {
        while !messages.is_empty() {
            let (wanted, takes_any_tag) =
                (messages[self.random.below(messages.len())], self.random.below(3) == 0);
            let is_match = |message: &Message| {
                message.from == wanted.from && (takes_any_tag || message.tag == wanted.tag)
            };
            let message = messages.remove(messages.iter().position(is_match).unwrap());
            let filter = if takes_any_tag { Filter::any() } else { Filter::tag(wanted.tag) };
            let filter = filter.source(peers[wanted.from]);
            let (status, bytes) = loop {
                if let Some(received) = self.try_to_receive(filter, message.len) {
                    break received;
                }
            };
            assert_eq!(
                (status.tag(), status.data(), status.len()),
                (message.tag, Some(message.seed), message.len)
            );
            assert_pattern(&bytes, message.seed, message.len);
        }
    }

    /// `None` if the attempt was given up, which must leave the message where it was.
    fn try_to_receive(&mut self, filter: Filter, len: usize) -> Option<(lanewire::Status, Vec<u8>)> {
        let way = self.random.below(8);
        let receive = match way {
            0 => {
                let mut bytes = vec![0; len];
                return Some((self.worker.recv(filter, &mut bytes).unwrap(), bytes));
            }
            1 => {
                return self
                    .worker
                    .recv_payload(filter)
                    .map(|(status, bytes)| Some((status, bytes.to_vec())))
                    .unwrap();
            }
            2 => {
                let claim = self.worker.claim(filter).unwrap();
                self.dawdle();
                (self.random.below(2) == 0).then(|| self.worker.start_recv_claimed(claim, vec![0; len]))?
            }
            3 => self.worker.start_recv_append(filter, Vec::with_capacity(len)),
            4 => self.worker.start_recv(
                filter.timeout(Duration::from_micros(self.random.length(10) as u64)),
                vec![0; len],
            ),
            _ => self.worker.start_recv(filter, vec![0; len]),
        };
        self.dawdle();
        match way {
            5 => return None,
            6 => self.worker.cancel(&receive),
            _ => {}
        }
        let expected = if way == 4 { ErrorKind::TimedOut } else { ErrorKind::Cancelled };
        self.worker
            .wait(receive)
            .inspect_err(|failed| assert_eq!(failed.error.kind(), expected, "{failed}"))
            .ok()
    }
}
