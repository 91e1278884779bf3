//! What only the stand-in can show: calls that fail, and what is held. Each test has a process of its own.

use lanewire::{DeviceBuffer, ErrorKind, Layout, MemorySupport, Operation, Remote, Rights};

use crate::{
    assert_filled, bytes_of,
    collectives::{array, job},
    driver::{self, count, fail},
    filled,
    mappings::{Link, receiver},
    messages::LONG,
    support::{
        KIB, MIB, Pair, Role, Side, Transport, assert_mentions, eventually, failure, isolated, pattern,
        watched,
    },
    zeroed,
};

on_every_transport!(a_failed_call_is_an_error_and_never_wrong_bytes, nothing_is_left_and_pinning_is_bounded);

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
                                pair.receiver().cancel(&receive);
                                assert!(pair.finish(Side::Receiver, receive).is_err());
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
        assert!(count("events") <= count("pinned bytes") >> 19, "{}", count("events"));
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
            assert_eq!(link.ask("count mappings"), "0");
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
                assert_eq!(link.ask("count mappings"), "0");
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
