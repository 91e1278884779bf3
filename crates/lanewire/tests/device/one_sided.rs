//! Puts and gets from, into and between regions on a device.

use lanewire::{Context, DeviceBuffer, ErrorKind, Layout, Operation, Part, Plan, Remote, Rights};

use crate::{
    assert_filled, bytes_of, filled,
    messages::LONG,
    support::{KIB, MIB, SPREAD, Transport, assert_mentions, assert_pattern, failure, pattern},
    zeroed,
};

on_every_transport!(
    every_size_is_put_and_got,
    pages_move_between_regions,
    what_cannot_work_is_refused,
    nothing_lands_after_a_revocation,
);

/// The target makes no calls, so its service thread answers.
fn with_target(transport: Transport, body: impl FnOnce(&Context, &mut lanewire::Worker, lanewire::Endpoint)) {
    let context = transport.context(&[]);
    let (mut worker, target) = (context.worker().unwrap(), context.worker().unwrap());
    let peer = worker
        .connect(&if transport == Transport::OWN { worker.address() } else { target.address() })
        .unwrap();
    body(&context, &mut worker, peer);
    transport.assert_used_by(&mut worker);
}

fn every_size_is_put_and_got(transport: Transport) {
    with_target(transport, |context, worker, peer| {
        let (counter, mut counted) = (context.counter().unwrap(), 0);
        for region in
            [context.register_device(zeroed(LONG + 8)).unwrap(), context.allocate(LONG + 8).unwrap()]
        {
            let remote = Remote::at(peer, region.key(.., Rights::ALL).unwrap(), 8);
            for len in SPREAD.into_iter().chain([LONG, LONG]) {
                let (mut bytes, seed) = (vec![0u8; len], counted);
                let put = worker.start_put_from(&remote.clone().counter(counter.key()), filled(seed, len));
                worker.wait(put).unwrap();
                counted += len as u64;
                worker.wait_counter(&counter, counted).unwrap();
                region.read(8, &mut bytes).unwrap();
                assert_pattern(&bytes, seed, len);

                worker.put(&remote, &pattern(seed + 1, len)).unwrap();
                worker.fence(peer).unwrap();
                let get = worker.start_get_into(&remote, zeroed(len));
                assert_filled(&worker.wait(get).unwrap().1, seed + 1);

                region.write(8, &pattern(seed + 2, len)).unwrap();
                worker.get(&remote, &mut bytes).unwrap();
                assert_pattern(&bytes, seed + 2, len);
            }
        }
    });
}

fn pages_move_between_regions(transport: Transport) {
    const PAGE: usize = 16 * KIB;
    with_target(transport, |context, worker, peer| {
        let (one, two) = (
            context.register_device(filled(1, MIB)).unwrap(),
            context.register_device(filled(2, MIB)).unwrap(),
        );
        let target = context.register_device(zeroed(MIB)).unwrap();
        let pages =
            Part::pages((0..16).flat_map(|at| [(&one, at * 3 * PAGE, PAGE), (&two, at * PAGE, PAGE)]))
                .unwrap();
        let spread = Layout::strided(0, PAGE, &[(32, 2 * PAGE)]).unwrap();
        let mut plan = Plan::new();
        plan.queue()
            .put(Remote::laid_out(peer, target.key(.., Rights::WRITE).unwrap(), spread).unwrap(), pages);
        worker.run_plan(&mut plan).unwrap();
        worker.flush(peer).unwrap();

        let (bytes, sources) =
            (bytes_of(&target.into_buffer::<DeviceBuffer>().unwrap()), [pattern(1, MIB), pattern(2, MIB)]);
        for (at, pages) in bytes.chunks(2 * PAGE).enumerate() {
            let start = at / 2 * PAGE * [3, 1][at % 2];
            assert!(pages == [&sources[at % 2][start..start + PAGE], &[0; PAGE]].concat(), "page {at}");
        }
    });
}

fn what_cannot_work_is_refused(transport: Transport) {
    with_target(transport, |context, worker, peer| {
        let (device, host) = (context.register_device(zeroed(64)).unwrap(), context.allocate(64).unwrap());
        let [on_device, on_host] =
            [&device, &host].map(|it| Remote::at(peer, it.key(.., Rights::ALL).unwrap(), 0));
        let error = failure(worker.fetch(&on_device, Operation::Sum, 1u64), ErrorKind::Denied);
        assert_mentions(error, &["atomics", "device memory"]);
        assert_mentions(failure(device.words(), ErrorKind::InvalidInput), &["device"]);
        assert_mentions(
            failure(Part::pages([(&device, 0, 8), (&host, 0, 8)]), ErrorKind::InvalidInput),
            &["one device"],
        );

        let mut plan = Plan::new();
        plan.queue().accumulate::<u64>(on_host, Operation::Sum, device.part(..).unwrap());
        assert_mentions(failure(worker.run_plan(&mut plan), ErrorKind::InvalidInput), &["host memory"]);

        let get =
            worker.start_get_into(&Remote::at(peer, device.key(.., Rights::WRITE).unwrap(), 0), zeroed(8));
        failure(worker.wait(get), ErrorKind::Denied);
        let get = worker.start_get_into(&on_device, zeroed(65));
        failure(worker.wait(get), ErrorKind::Denied);
    });
}

fn nothing_lands_after_a_revocation(transport: Transport) {
    with_target(transport, |context, worker, peer| {
        let (memory, source, sink) = (zeroed(2 * LONG), filled(1, 2 * LONG), zeroed(2 * LONG));
        let (region, before, after) =
            (context.register_device(memory.clone()).unwrap(), pattern(1, 2 * LONG), vec![9u8; 2 * LONG]);
        for micros in [0, 100, 500, 1000, 1500, 2000, 3000, 5000, 10_000] {
            memory.write(0, &before).unwrap();
            let key = region.key(.., Rights::ALL).unwrap();
            let remote = Remote::at(peer, key, 0);
            let (put, get) = (
                worker.start_put_from(&remote, source.clone()),
                worker.start_get_into(&remote, sink.clone()),
            );
            worker.wait_any(std::slice::from_ref(&get), Some(std::time::Duration::from_micros(micros)));
            region.revoke(key).unwrap();
            memory.write(0, &after).unwrap();
            match worker.wait(get) {
                Ok((_, sink)) => assert!(bytes_of(&sink) == before, "a get read after the revocation"),
                Err(failed) => assert_eq!(failed.error.kind(), ErrorKind::Denied),
            }
            assert!(worker.wait(put).err().is_none_or(|failed| failed.error.kind() == ErrorKind::Denied));
            assert!(bytes_of(&memory) == after, "a put landed after the revocation");
        }
    });
}
