//! What only the stand-in can show: calls that fail, and what is held. Each test has a process of its own.

use std::{sync::mpsc::channel, time::Duration};

use lanewire::{DeviceBuffer, Envelope, ErrorKind, Layout, MemorySupport, Operation, Remote, Rights};

use crate::{
    assert_filled, bytes_of,
    collectives::{array, job},
    driver::{self, Producer, count, fail},
    filled,
    mappings::{Link, receiver},
    messages::LONG,
    support::{
        KIB, MIB, Pair, Role, Side, Transport, assert_mentions, eventually, failure, isolated, pattern,
        watched,
    },
    zeroed,
};

on_every_transport!(
    a_failed_call_is_an_error_and_never_wrong_bytes,
    no_later_message_passes_for_a_failed_one,
    a_get_ends_when_its_targets_device_has_failed,
    nothing_is_left_and_pinning_is_bounded
);

const CALLS: [&str; 7] = [
    "cuMemcpy",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuEventQuery",
    "cuStreamSynchronize",
    "cuMemHostAlloc",
];

fn a_failed_call_is_an_error_and_never_wrong_bytes(transport: Transport) {
    isolated(|| {
        let (mut pair, mut failures, mut tag) = (Pair::new(transport), 0, 0);
        let to = pair.to_receiver;
        for len in [8, 200 * KIB, MIB + 3] {
            let (from, into, zeros) = (filled(1, len), zeroed(len), vec![0u8; len]);
            let region = pair.receiver().context().register_device(into.clone()).unwrap();
            let source = pair.receiver().context().register_device(from.clone()).unwrap();
            let [target, source] =
                [&region, &source].map(|it| Remote::at(to, it.key(.., Rights::ALL).unwrap(), 0));
            for (name, spared, way) in
                CALLS.into_iter().flat_map(|name| (0..9).map(move |at| (name, at / 3, at % 3)))
            {
                into.write(0, &zeros).unwrap();
                fail(name, spared, 1);
                tag += 1;
                let result = match way {
                    0 => {
                        let receive = pair.receiver().start_recv_into(tag, into.clone());
                        let send = pair.sender().start_send_from(to, tag, from.clone());
                        match pair.finish(Side::Sender, send) {
                            Ok(_) => pair.finish(Side::Receiver, receive).map(drop).map_err(Into::into),
                            Err(failed) => {
                                let error = pair.finish(Side::Receiver, receive).unwrap_err().error;
                                assert_mentions(error, &["device memory"]);
                                Err(failed.error)
                            }
                        }
                    }
                    1 => {
                        let put = pair.sender().start_put_from(&target, from.clone());
                        let put = pair.finish(Side::Sender, put).map(drop).map_err(Into::into);
                        put.and(pair.sender().flush(to))
                    }
                    _ => {
                        let get = pair.sender().start_get_into(&source, into.clone());
                        pair.finish(Side::Sender, get).map(drop).map_err(Into::into)
                    }
                };
                fail("", 0, 0);
                match result {
                    Ok(()) => assert_filled(&into, 1),
                    Err(error) => (assert_mentions(error, &["device memory"]), failures += 1).1,
                }
            }
        }
        assert!(failures > 40, "{failures}");
    });
}

fn no_later_message_passes_for_a_failed_one(transport: Transport) {
    isolated(|| {
        let (mut pair, (report, errors)) = (Pair::new(transport), channel());
        let (to, _other_tag) = (pair.to_receiver, pair.start_send(9, 9, 8));
        pair.sender().on_error(move |error| report.send(error.to_string()).unwrap());
        for (name, len) in ["cuMemcpy", "cuEventQuery"].into_iter().flat_map(|it| [(it, 8), (it, 100 * KIB)])
        {
            let (mut producer, from) = Producer::new(&zeroed(len), 5);
            drop(pair.sender().start_send_from(to, 1, from.clone()));
            fail(name, 0, i64::MAX);
            producer.release();
            let later = pair.start_send(1, 2, 8);
            pair.settle();
            let receive = pair.receiver().start_recv(1, vec![0u8; len]);
            assert_mentions(pair.finish(Side::Receiver, receive).unwrap_err().error, &["device memory"]);
            fail("", 0, 0);
            assert!(bytes_of(&from) == vec![5; len]);
            pair.expect_next(1, 2, 8);
            pair.expect_sent([later]);
            pair.settle();
            assert_mentions(errors.try_recv().unwrap(), &[name]);
        }
    });
}

fn a_get_ends_when_its_targets_device_has_failed(transport: Transport) {
    isolated(|| {
        let (mut pair, (mut producer, buffer)) = (Pair::new(transport), Producer::new(&zeroed(64), 5));
        producer.release();
        let region = pair.receiver().context().register_device(buffer).unwrap();
        let remote = Remote::at(pair.to_receiver, region.key(.., Rights::ALL).unwrap(), 0);
        fail("cuEventQuery", 0, i64::MAX);
        let get = pair.sender().start_get(&remote, vec![0u8; 64]);
        assert_mentions(pair.finish(Side::Sender, get).unwrap_err().error, &["device memory"]);
        fail("", 0, 0);
        let get = pair.sender().start_get(&remote, vec![0u8; 64]);
        assert_eq!(pair.finish(Side::Sender, get).unwrap().1, [5; 64]);
    });
}

#[test]
fn a_receive_that_waits_for_its_device_outlasts_the_record_of_its_sender() {
    watched(|| {
        isolated(|| {
            let context = Transport::TCP.context(&[]);
            let (mut receiver, (mut producer, into)) =
                (context.worker().unwrap(), Producer::new(&zeroed(LONG), 5));
            let (receive, address) = (receiver.start_recv_into(1, into), receiver.address());
            let connected = || {
                let mut worker = context.worker().unwrap();
                (worker.connect(&address).unwrap(), worker)
            };
            let (peer, mut sender) = connected();
            let soon = Envelope::tag(1).timeout(Duration::from_millis(200));
            failure(sender.send(peer, soon, &vec![0u8; LONG]), ErrorKind::TimedOut);
            drop(sender);
            for _ in 0..80 {
                let (peer, mut other) = connected();
                other.send(peer, 2, &[1u8]).unwrap();
                receiver.recv(2, &mut [0u8]).unwrap();
            }
            producer.release();
            let (peer, mut sender) = connected();
            sender.send(peer, 1, &[7u8]).unwrap();
            assert_eq!(receiver.wait(receive).unwrap().0.len(), 1);
        });
    });
}

fn nothing_is_left_and_pinning_is_bounded(transport: Transport) {
    isolated(|| {
        let (mut pair, from, into) = (Pair::new(transport), filled(1, LONG), zeroed(LONG));
        let to = pair.to_receiver;
        let sends: Vec<_> = (0..60).map(|_| pair.sender().start_send_from(to, 1, from.clone())).collect();
        let receives: Vec<_> = (0..60).map(|_| pair.receiver().start_recv_into(1, into.clone())).collect();
        sends.into_iter().for_each(|send| drop(pair.finish(Side::Sender, send).unwrap()));
        receives.into_iter().for_each(|receive| drop(pair.finish(Side::Receiver, receive).unwrap()));
        assert_filled(&into, 1);
        assert!(count("pinned bytes") < 40 * MIB as i64, "{}", count("pinned bytes"));
        drop((from, into));
        assert_eq!((count("allocations"), count("mappings")), (0, 0));
        // A chunk in the pool keeps the event of its last copy.
        assert!(count("events") <= count("pinned blocks"), "{}", count("events"));
    });
}

#[test]
fn a_program_without_device_buffers_never_starts_cuda() {
    watched(|| {
        let mut link = Link::new(&receiver(), &[]);
        assert!(!link.is_mapped(&filled(1, LONG), 1, "host"));
        assert_eq!(link.ask("count starts"), "0");
    });
}

#[test]
fn a_mapping_is_made_once_and_ends_with_its_buffer() {
    watched(|| {
        let mut link = Link::new(&receiver(), &[]);
        for (buffer, made) in [(zeroed(LONG), "2"), (driver::segments(3), "4")] {
            buffer.write(0, &pattern(1, buffer.len())).unwrap();
            assert!(link.is_mapped(&buffer, 1, "device"));
            eventually(|| link.ask("count mappings") == "0");
            (0..4).for_each(|_| assert!(link.is_mapped(&buffer, 1, "device")));
            assert_eq!([link.ask("count mappings"), link.ask("count mappings made")], ["1", made]);
            drop(buffer);
            assert_eq!(link.ask("count mappings"), "0");
        }
    });
}

#[test]
fn a_mapping_ends_when_its_exporter_dies() {
    watched(|| {
        let role = receiver();
        let sender = Role::new("sender", |parent| {
            let (mut worker, buffer) = (Transport::SHM.worker(), filled(1, LONG));
            let peer = worker.connect(&parent.hear()).unwrap();
            (0..2).for_each(|_| worker.send_from(peer, 1, &buffer).unwrap());
            parent.wait();
        });
        let (mut importer, mut exporter) = (role.spawn(), sender.spawn());
        exporter.say(importer.hear::<String>());
        let mut ask = |line: &str| (importer.say(line), importer.hear::<String>()).1;
        (0..2).for_each(|_| drop(ask(&format!("device 1 {LONG}"))));
        assert_eq!(ask("count mappings"), "1");
        exporter.kill();
        eventually(|| ask("count mappings") == "0");
    });
}

#[test]
fn a_payload_that_cannot_be_mapped_is_staged() {
    watched(|| {
        let role = receiver();
        isolated(|| {
            for name in
                ["cuIpcOpenMemHandle", "cuMemAddressReserve", "cuMemImport", "cuMemMap", "cuMemSetAccess"]
            {
                let (mut link, buffer) = (
                    Link::new(&role, &[]),
                    if name.contains("Ipc") { zeroed(LONG) } else { driver::segments(3) },
                );
                buffer.write(0, &pattern(1, buffer.len())).unwrap();
                link.ask(&format!("fail {name}"));
                assert!(!link.is_mapped(&buffer, 1, "device"));
                assert_mentions(link.way(), &["staged", "could not map"]);
                link.worker.send::<u8>(link.peer, 0, &[]).unwrap();
                assert_mentions(link.ask("explain"), &[name]);
                eventually(|| link.ask("count mappings") == "0");
            }
            let (mut link, buffer) = (Link::new(&role, &[]), filled(1, LONG));
            fail("cuIpcGetMemHandle", 0, 1);
            assert!(!link.is_mapped(&buffer, 1, "device"));
            assert_mentions(link.way(), &["cannot be exported", "cuIpcGetMemHandle"]);
        });
    });
}

#[test]
fn a_collective_whose_device_fails_ends_at_every_rank() {
    watched(|| {
        isolated(|| {
            job(Transport::SHM, 2, |job, world| {
                let values = array(&[1, 2]);
                world.barrier(job).unwrap();
                if world.rank() == 0 {
                    fail("cuMemcpy", 0, 1);
                }
                let _ = world.barrier(job);
                let sum = world.start_allreduce(job, values, Operation::Sum);
                assert_mentions(job.wait(sum).unwrap_err().error, &["cuMemcpyAsync"]);
            });
        });
    });
}

#[test]
fn a_column_takes_one_copy_and_devices_are_told_apart() {
    watched(|| {
        isolated(|| {
            let column = filled(1, MIB).select(&Layout::strided(0, 4, &[(1000, 64)]).unwrap()).unwrap();
            let before = count("copies");
            assert_eq!(bytes_of(&column)[4..8], pattern(1, 68)[64..]);
            assert_eq!(count("copies") - before, 1);

            let (mut pair, other) = (Pair::new(Transport::SHM), DeviceBuffer::allocate(1, LONG).unwrap());
            let to = pair.to_receiver;
            let send = pair.sender().start_send_from(to, 1, filled(2, LONG));
            pair.receiver().recv_into(1, &other).unwrap();
            pair.finish(Side::Sender, send).unwrap();
            assert_filled(&other, 2);
            assert_eq!(other.device(), 1);
            assert_eq!(MemorySupport::all()[1].devices, Ok(vec!["stand-in 0".into(), "stand-in 1".into()]));
        });
    });
}

#[test]
fn a_driver_that_does_not_start_is_named() {
    watched(|| {
        isolated(|| {
            fail("cuInit", 0, 2);
            assert_mentions(MemorySupport::all()[1].devices.as_ref().unwrap_err(), &["cuInit failed"]);
            assert_mentions(failure(DeviceBuffer::allocate(0, 8), ErrorKind::System), &["cuInit failed"]);
            assert_eq!(bytes_of(&zeroed(1)), [0]);
        });
    });
}
