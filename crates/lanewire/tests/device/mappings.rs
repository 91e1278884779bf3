//! Two processes on one host: which way a payload takes, and when a mapping ends.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::mpsc::{Sender, channel},
};

use lanewire::{DeviceBuffer, Endpoint, ErrorKind, Filter, Worker};

use crate::{
    assert_filled, driver, filled,
    messages::LONG,
    support::{
        Child, MIB, Role, STEP_TIMEOUT, Settings, Transport, assert_mentions, assert_pattern, failure,
        lane_totals, pattern, watched,
    },
    zeroed,
};

/// A process that obeys one line after another, and answers each.
pub fn receiver() -> Role {
    Role::new("receiver", |parent| {
        driver::load();
        let mut worker = Transport::SHM.worker();
        parent.say(worker.address());
        loop {
            let line: String = parent.hear();
            let words: Vec<_> = line.splitn(2, ' ').collect();
            match words[0] {
                "count" => parent.say(driver::count(words[1])),
                "fail" => {
                    driver::fail(words[1], 0, 1);
                    parent.say("it will");
                }
                "hold" | "stop_at" => {
                    driver::control(&format!("stand_in_{}", words[0]), words[1]);
                    parent.say("it will");
                }
                "length" => {
                    let into = zeroed(LONG);
                    parent.say(worker.recv_into(1, &into).map_or(0, |status| status.len()));
                }
                "explain" => {
                    let source = worker.recv::<u8>(0, &mut []).unwrap().source();
                    parent.say(worker.explain(source).unwrap().device_memory.unwrap());
                }
                place => {
                    let numbers = words[1].split(' ').map(|word| word.parse::<usize>().unwrap());
                    let [seed, len] = numbers.collect::<Vec<_>>()[..] else { panic!("{line}") };
                    if place == "device" {
                        let into = zeroed(len);
                        worker.recv_into(1, &into).unwrap();
                        assert_filled(&into, seed as u64);
                    } else {
                        assert_pattern(&worker.recv_payload(1).unwrap().1, seed as u64, len);
                    }
                    parent.say(lane_totals(&mut worker, |lane| lane.single_copies));
                }
            }
        }
    })
}

pub struct Link {
    pub child: Child,
    pub worker: Worker,
    pub peer: Endpoint,
    copies: u64,
}

impl Link {
    pub fn new(role: &Role, settings: Settings<'_>) -> Self {
        let (mut child, mut worker) = (role.spawn(), Transport::SHM.worker_with(settings));
        let peer = worker.connect(&child.hear()).unwrap();
        Self { child, worker, peer, copies: 0 }
    }

    /// Sends a buffer that has this pattern to the child's device or host, and says whether that copied it through a mapping.
    pub fn is_mapped(&mut self, buffer: &DeviceBuffer, seed: u64, place: &str) -> bool {
        self.child.say(format!("{place} {seed} {}", buffer.len()));
        self.worker.send_from(self.peer, 1, buffer).unwrap();
        let copies = self.child.hear();
        std::mem::replace(&mut self.copies, copies) != copies
    }

    pub fn way(&mut self) -> String {
        self.worker.explain(self.peer).unwrap().to_string()
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.child.say(line);
        self.child.hear()
    }
}

#[test]
fn explain_names_the_way_and_the_reason() {
    watched(|| {
        let role = receiver();
        let (mut link, long, short) = (Link::new(&role, &[]), filled(1, LONG), filled(2, MIB));
        assert!(!link.is_mapped(&filled(1, LONG), 1, "host"));
        assert_mentions(link.way(), &["staged", "has not started CUDA"]);
        assert!(!link.is_mapped(&short, 2, "device"));
        assert_mentions(link.way(), &["staged", "too short"]);
        assert!(link.is_mapped(&long, 1, "device"));
        assert_mentions(link.way(), &["for one copy"]);
        for (buffer, seed, place) in [(&short, 2, "device"), (&long, 1, "device"), (&long, 1, "host")] {
            assert!(link.is_mapped(buffer, seed, place));
            assert_mentions(link.way(), &["its mapping of the buffer"]);
        }

        let mut link = Link::new(&role, &[("single_copy", "off")]);
        assert!(!link.is_mapped(&long, 1, "device"));
        assert_mentions(link.way(), &["staged", "LANEWIRE_SINGLE_COPY"]);
    });
}

#[test]
fn a_slice_of_several_segments_is_mapped() {
    watched(|| {
        let (mut link, whole) = (Link::new(&receiver(), &[]), driver::segments(5));
        for seed in 0..3 {
            let slice = whole.slice(3 * MIB + seed..).unwrap().slice(..LONG).unwrap();
            slice.write(0, &pattern(seed as u64, LONG)).unwrap();
            assert!(link.is_mapped(&slice, seed as u64, "device"), "{}", link.way());
        }
    });
}

#[test]
fn a_reused_address_meets_no_old_mapping() {
    watched(|| {
        let mut link = Link::new(&receiver(), &[]);
        for seed in 0..6 {
            let buffer = filled(seed, LONG);
            (0..=seed % 3).for_each(|_| assert!(link.is_mapped(&buffer, seed, "device")));
        }
    });
}

#[test]
fn two_buffers_of_one_allocation_are_mapped_apart() {
    watched(|| {
        let (mut link, whole) = (Link::new(&receiver(), &[]), zeroed(2 * LONG));
        let [first, second] = [0, 1].map(|half| {
            let start = ptr::with_exposed_provenance_mut(whole.address().unwrap() + half * LONG);
            // SAFETY: the whole buffer keeps its halves.
            let buffer = unsafe { DeviceBuffer::from_raw(start, LONG, whole.clone()) }.unwrap();
            buffer.write(0, &pattern(half as u64, LONG)).unwrap();
            (0..2).for_each(|_| assert!(link.is_mapped(&buffer, half as u64, "device")));
            buffer
        });
        drop(first);
        assert!(link.is_mapped(&second, 1, "device"));
    });
}

#[test]
fn memory_outlives_the_mapping_of_a_stopped_or_killed_peer() {
    struct Owner(#[expect(dead_code, reason = "it is here to be dropped")] DeviceBuffer, Sender<()>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.send(()).unwrap();
        }
    }
    watched(|| {
        let role = receiver();
        for is_killed in [false, true] {
            let (mut link, memory, (freed, is_freed)) = (Link::new(&role, &[]), filled(1, LONG), channel());
            let start = ptr::with_exposed_provenance_mut(memory.address().unwrap());
            // SAFETY: the owner keeps the memory.
            let buffer = unsafe { DeviceBuffer::from_raw(start, LONG, Owner(memory, freed)) }.unwrap();
            (0..2).for_each(|_| assert!(link.is_mapped(&buffer, 1, "device")));
            link.child.stop();
            drop(buffer);
            assert!(is_freed.try_recv().is_err());
            if is_killed {
                link.child.kill()
            } else {
                link.child.resume()
            }
            is_freed.recv_timeout(STEP_TIMEOUT).unwrap();
        }
    });
}

#[test]
fn the_death_of_either_side_fails_the_transfer() {
    watched(|| {
        let role = receiver();
        let sender = Role::new("sender", |parent| {
            let (mut worker, buffer) = (Transport::SHM.worker(), filled(1, LONG));
            let peer = worker.connect(&parent.hear()).unwrap();
            (0..10_000).for_each(|_| worker.send_from(peer, 1, &buffer).unwrap());
        });
        let (mut child, mut worker, into) = (sender.spawn(), Transport::SHM.worker(), zeroed(LONG));
        child.say(worker.address());
        let source = (0..3).map(|_| worker.recv_into(1, &into).unwrap().source()).last().unwrap();
        let receives: Vec<_> =
            (0..50).map(|_| worker.start_recv_into(Filter::tag(1).source(source), zeroed(LONG))).collect();
        child.kill();
        let results: Vec<_> = receives.into_iter().map(|receive| worker.wait(receive)).collect();
        results.iter().flatten().for_each(|(_, buffer)| assert_filled(buffer, 1));
        failure(worker.recv_into(Filter::tag(1).source(source), &into), ErrorKind::PeerLost);

        let (mut link, buffer) = (Link::new(&role, &[]), filled(1, LONG));
        (0..2).for_each(|_| assert!(link.is_mapped(&buffer, 1, "device")));
        let send = link.worker.start_send_from(link.peer, 1, buffer);
        link.child.kill();
        failure(link.worker.wait(send), ErrorKind::PeerLost);
    });
}
