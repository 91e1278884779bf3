//! Floods, and the limits on memory, descriptors and cores.

use std::{sync::Arc, thread, time::Duration};

use lanewire::{Error, ErrorKind, Filter};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use crate::{
    server::{echo, serve},
    support::{
        KIB, MIB, Role, Settings, Transport, assert_mentions, assert_pattern, eventually, isolated, pattern,
        ranks, record_errors,
        usage::{
            descriptors, is_under_valgrind, processor_time_of_thread, repeats, resident_memory,
            shared_mappings,
        },
    },
};

between_workers!(
    a_flood_stays_under_the_budget,
    a_million_tiny_messages_take_memory_by_their_size,
    a_server_past_its_descriptor_limit_names_it_and_goes_on,
    a_client_past_its_descriptor_limit_names_it_and_goes_on,
    thousands_of_connections_leave_nothing_behind,
    five_ranks_on_two_cores_do_not_spin_each_other_out,
);

/// How much a receiver grows that polls and posts nothing while all these messages come.
fn growth_in_a_flood(transport: Transport, settings: Settings<'_>, count: usize, len: usize) -> usize {
    let receiver = Role::new("receiver", |parent| {
        let (mut worker, before) = (transport.worker_with(settings), resident_memory());
        parent.say(worker.address());
        while worker.stats().unwrap().unmatched_messages < count {
            worker.wait_for_activity(None).unwrap();
        }
        parent.say(resident_memory() - before);
        let (mut buffer, expected) = (vec![0u8; len], pattern(1, len));
        for tag in 0..count as u64 {
            assert!(worker.recv(Filter::any(), &mut buffer).unwrap().tag() == tag && buffer == expected);
        }
        parent.wait();
    });
    let (mut receiver, mut worker) = (receiver.spawn(), transport.worker());
    let (to, bytes) = (worker.connect(&receiver.hear()).unwrap(), Arc::<[u8]>::from(pattern(1, len)));
    worker.wait_connected(to).unwrap();
    let sends: Vec<_> = (0..count as u64).map(|tag| worker.start_send(to, tag, bytes.clone())).collect();
    sends.into_iter().for_each(|send| drop(worker.wait(send).unwrap()));
    let growth = receiver.hear();
    receiver.say("end");
    receiver.finish();
    transport.assert_used_by(&mut worker);
    growth
}

fn a_flood_stays_under_the_budget(transport: Transport) {
    let growth = growth_in_a_flood(transport, &[("unmatched_budget", "16M")], 4000, 50 * KIB);
    // Beside the budget there are the lane's buffers, the announcements and code that was first run.
    assert!((8 * MIB..22 * MIB).contains(&growth) || is_under_valgrind(), "it grew by {growth} bytes");
}

fn a_million_tiny_messages_take_memory_by_their_size(transport: Transport) {
    let growth = growth_in_a_flood(transport, &[], repeats(1_000_000), 8);
    assert!(growth < 128_000_000 || is_under_valgrind(), "it grew by {growth} bytes");
}

fn allow_more_descriptors(count: usize) {
    let current = Some((descriptors().len() + count) as u64);
    setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) }).unwrap();
}

/// Connects until that fails, and checks that the error names the limit and that the others go on.
fn exhaust<T>(mut connect: impl FnMut() -> Result<T, Error>, mut check: impl FnMut(&mut T)) -> Vec<T> {
    let mut connected = Vec::new();
    let error = (0..100).find_map(|_| connect().map(|peer| connected.push(peer)).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
    assert_mentions(error, &["RLIMIT_NOFILE", "ulimit -n"]);
    assert!(connected.len() >= 5);
    connected.iter_mut().for_each(&mut check);
    connected
}

fn a_server_past_its_descriptor_limit_names_it_and_goes_on(transport: Transport) {
    let server = Role::new("server", |parent| {
        let worker = transport.worker();
        allow_more_descriptors(10);
        serve(&parent, worker);
    });
    let (mut server, context) = (server.spawn(), transport.context(&[]));
    let address = server.hear();
    let connect = || {
        let mut client = context.worker().unwrap();
        let to = client.connect(&address).unwrap();
        echo(&mut client, to, 8).map(|()| (client, to))
    };
    let clients = exhaust(connect, |(client, to)| {
        echo(client, *to, MIB).unwrap();
        transport.assert_used_by(client);
    });
    drop(clients);
    eventually(|| connect().is_ok());
}

fn a_client_past_its_descriptor_limit_names_it_and_goes_on(transport: Transport) {
    let server = Role::new("server", |parent| {
        let mut worker = transport.worker();
        parent.say(worker.listen("127.0.0.1:0").unwrap());
        serve(&parent, worker);
    });
    isolated(|| {
        let (mut server, worker) = (server.spawn(), std::cell::RefCell::new(transport.worker()));
        let listener = server.hear::<String>();
        allow_more_descriptors(10);
        let servers = exhaust(
            || worker.borrow_mut().dial(&listener),
            |&mut to| echo(&mut worker.borrow_mut(), to, MIB).unwrap(),
        );
        let mut worker = worker.into_inner();
        servers.into_iter().for_each(|to| worker.disconnect(to).unwrap());
        worker.dial(&listener).unwrap();
        transport.assert_used_by(&mut worker);
    });
}

fn thousands_of_connections_leave_nothing_behind(transport: Transport) {
    let [warm_up, count] = [200, 3000].map(|count| repeats(count) as u64);
    isolated(|| {
        let [mut server, mut client] = [(); 2].map(|()| transport.worker());
        let (listener, errors) =
            (server.listen("127.0.0.1:0").unwrap().to_string(), record_errors(&mut server));
        let (at_first, mut warm) = (descriptors().len(), 0);
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..warm_up + count)
                    .for_each(|seed| assert_pattern(&server.recv_payload(1).unwrap().1, seed, 100));
            });
            for seed in 0..warm_up + count {
                let to = client.dial_lazily(&listener).unwrap();
                client.send(to, 1, &pattern(seed, 100)).unwrap();
                client.disconnect(to).unwrap();
                if seed == warm_up {
                    warm = resident_memory();
                }
            }
        });
        eventually(|| descriptors().len() == at_first && shared_mappings().is_empty());
        let growth = resident_memory().saturating_sub(warm);
        assert!(growth < MIB || is_under_valgrind(), "it grew by {growth} bytes");
        assert!(errors.try_recv().is_err());
        transport.assert_used_by(&mut server);
    });
}

fn five_ranks_on_two_cores_do_not_spin_each_other_out(transport: Transport) {
    const LAPS: u32 = 300;
    let (allowed, mut two) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(2).for_each(|core| two.set(core));
    sched_setaffinity(None, &two).unwrap();
    ranks(transport, 5, |rank| {
        let (next, mut token) = (rank.next(), [0u32]);
        for lap in 0..LAPS {
            if rank.index == 0 {
                rank.worker.send(next, 1, &[lap]).unwrap();
            }
            rank.worker.recv(1, &mut token).unwrap();
            assert_eq!(token, [lap]);
            if rank.index != 0 {
                rank.worker.send(next, 1, &token).unwrap();
            }
        }
        // A rank that kept its core while it waited would burn a scheduler's slice or more in each lap.
        let per_lap = processor_time_of_thread() / LAPS;
        assert!(per_lap < Duration::from_millis(1) || is_under_valgrind(), "{per_lap:?}");
    });
}
