//! Arguments past a limit, each under a cap on memory. The refusal names the limit, and so does `docs/limits.md`.

use std::{iter, time::Duration};

use lanewire::{
    Active, Context, Endpoint, Envelope, Error, ErrorKind, Filter, Flow, Grid, Job, Key, Layout, Operation,
    Part, Remote, Rights, Worker,
};

use crate::support::{
    KIB, MIB, Settings, Transport, assert_mentions, cap_memory, failure, isolated,
    usage::{field_of, repeats},
    watched,
};

const PAGE: &str = include_str!("../../../../docs/limits.md");
const ABSURD: usize = 1 << 60;
const ROOM: usize = 512 * MIB;

/// Gives a test a worker and its endpoint for itself, in a process that has little address space to spare.
fn capped(settings: Settings<'static>, test: fn(Worker, Endpoint)) {
    watched(move || {
        isolated(|| {
            let mut worker = Transport::SHM.worker_with(settings);
            let own = worker.connect(&worker.address()).unwrap();
            worker.wait_connected(own).unwrap();
            let used: usize =
                field_of("/proc/self/status", "VmSize").trim_end_matches(" kB").parse().unwrap();
            cap_memory((used * KIB + ROOM) as u64);
            test(worker, own);
        });
    });
}

/// Checks that the error and the page's row about `what` both give the limit.
#[track_caller]
fn assert_refused<T>(result: Result<T, impl Into<Error>>, what: &str, limit: usize) {
    assert_mentions(failure(result, ErrorKind::InvalidInput), &[&format!(" {limit} ")]);
    assert_mentions(row(what).replace(',', ""), &[&format!(" {limit} ")]);
}

#[track_caller]
fn assert_too_large<T>(result: Result<T, impl Into<Error>>, parts: &[&str]) {
    assert_mentions(failure(result, ErrorKind::Limit), parts);
}

#[track_caller]
fn row(what: &str) -> &'static str {
    PAGE.lines().find(|line| line.starts_with(&format!("| {what}"))).expect("the page has no such row")
}

/// So many bytes, all of them the buffer's first.
fn repeated(len: usize) -> lanewire::Result<Layout> {
    Layout::strided(0, 1, &[(len, 0)])
}

#[test]
fn the_page_names_settings_that_exist() {
    let settings = Context::builder().ignore_environment().transports("shm").build().unwrap().settings();
    let words = PAGE.split(|letter: char| !letter.is_ascii_uppercase() && letter != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("LANEWIRE_")).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(settings.iter().any(|setting| setting.name == name), "{name}");
    }
}

#[test]
fn layouts_past_their_limits() {
    capped(&[], |worker, own| {
        assert_eq!(repeated(Layout::MAX_LEN).unwrap().len(), Layout::MAX_LEN);
        for layout in [
            repeated(Layout::MAX_LEN + 1),
            Layout::strided(0, 8, &[(ABSURD, 8), (ABSURD, 0)]),
            Layout::strided(0, ABSURD, &[]),
            Layout::blocks([(0, Layout::MAX_LEN), (0, 1)]),
        ] {
            assert_refused(layout, "bytes of a layout", Layout::MAX_LEN);
        }
        let dimensions = [(1, 1); Layout::MAX_DIMENSIONS + 1];
        Layout::strided(0, 1, &dimensions[1..]).unwrap();
        assert_refused(Layout::strided(0, 1, &dimensions), "dimensions of a layout", Layout::MAX_DIMENSIONS);

        let region = worker.context().allocate(8).unwrap();
        for list in [
            Layout::blocks((0..ABSURD).map(|at| (2 * at, 1))).map(drop),
            // This one does not tell its length.
            Layout::blocks(iter::from_fn(|| Some((0, 0)))).map(drop),
            Part::pages(iter::repeat((&region, 0, 1))).map(drop),
        ] {
            assert_refused(list, "blocks of a list", Layout::MAX_BLOCKS);
        }

        let blocks = |count| Layout::blocks((0..count).map(|at| (2 * at, 1))).unwrap();
        drop(Remote::laid_out(own, Key::default(), blocks(Remote::MAX_PAGES)).unwrap());
        for remote in [
            Remote::laid_out(own, Key::default(), blocks(Remote::MAX_PAGES + 1)),
            Remote::pages(own, iter::repeat((Key::default(), 0, 1))),
        ] {
            assert_refused(remote, "blocks or pages at the target", Remote::MAX_PAGES);
        }
    });
}

#[test]
fn arguments_and_atomics_past_their_limits() {
    capped(&[], |mut worker, own| {
        let active = Active::handler(0).args(&[0; Active::MAX_ARGS + 1]);
        assert_refused(worker.send_active(own, active, b""), "arguments", Active::MAX_ARGS);
        assert_refused(worker.call(own, active, b""), "arguments", Active::MAX_ARGS);

        let region = worker.context().allocate(MIB).unwrap();
        let remote = Remote::at(own, region.key(.., Rights::ALL).unwrap(), 0);
        let [most, more] =
            [8192, 8193].map(|len| worker.start_fetch(&remote, Operation::Sum, vec![0u8; len]));
        worker.wait(most).unwrap();
        assert_refused(worker.wait(more), "bytes of a fetching atomic", 8192);
    });
}

#[test]
fn allocations_past_the_setting() {
    capped(&[("max_allocation", "8M")], |mut worker, own| {
        let (named, long) = (["LANEWIRE_MAX_ALLOCATION is 8388608"], vec![0u8; 8 * MIB + 1]);
        let region = worker.context().allocate(8 * MIB).unwrap();
        assert_too_large(worker.context().allocate(8 * MIB + 1), &named);
        assert_too_large(worker.try_send(own, 0, &long), &named);
        assert_too_large(worker.try_send_active(own, 0, &long), &named);
        let (key, huge) = (region.key(.., Rights::ALL).unwrap(), repeated(Layout::MAX_LEN).unwrap());
        let remote = Remote::laid_out(own, key, huge.clone()).unwrap().local(huge.clone());
        assert_too_large(worker.try_put(&remote, &[0u8]), &named);

        let _send = worker.start_send_laid_out(own, 1, [7u8], &huge);
        assert_too_large(worker.recv_payload(1), &named);
        let mut start = [0u8; 4];
        let status = failure(worker.recv(1, &mut start), ErrorKind::Truncated).status().unwrap();
        assert_eq!((status.len(), start), (Layout::MAX_LEN, [7; 4]));

        assert_eq!(worker.try_send(own, 2, &long[1..]).unwrap(), Flow::Accepted);
        assert_eq!(worker.try_send(own, 3, &long[1..]).unwrap(), Flow::Full);
        assert_eq!(worker.recv_payload(2).unwrap().1.len(), 8 * MIB);
    });
}

#[test]
fn allocations_past_the_address_space() {
    capped(&[], |mut worker, own| {
        assert_too_large(worker.context().allocate(2 * ROOM), &["RLIMIT_AS", "ulimit -v"]);
        let _send = worker.start_send_laid_out(own, 1, [7u8], &repeated(2 * ROOM).unwrap());
        assert_too_large(worker.recv_payload(1), &[&format!("cannot allocate {} bytes", 2 * ROOM)]);
        failure(worker.recv(1, &mut [0u8]), ErrorKind::Truncated);

        let addresses = [worker.address()];
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let torus = job.world().unwrap().torus(&mut job, &Grid::new(&[1], &[true]).unwrap()).unwrap();
        // Its region fits, as that has four such faces, but the slices that it lends do not.
        assert_too_large(torus.staged_halo::<[u64; 32]>(&mut job, &[ROOM / 5 / 256]), &["for a halo's face"]);
    });
}

#[test]
fn grids_and_halos_past_their_limits() {
    capped(&[], |worker, _| {
        const MOST_RANKS: usize = i32::MAX as usize;
        let grid = |result| failure::<Grid>(result, ErrorKind::InvalidInput);
        for error in [Grid::balanced(ABSURD, &[true; 3]), Grid::new(&[ABSURD; 2], &[true; 2])].map(grid) {
            assert_mentions(error, &[&format!("1 to {MOST_RANKS} ranks")]);
        }
        assert_mentions(row("ranks of a job").replace(',', ""), &[&MOST_RANKS.to_string()]);
        assert_eq!(Grid::balanced(MOST_RANKS, &[true; Grid::MAX_DIMENSIONS]).unwrap().size(), MOST_RANKS);
        let flags = [true; Grid::MAX_DIMENSIONS + 1];
        assert_refused(Grid::balanced(1, &flags), "dimensions of a grid", Grid::MAX_DIMENSIONS);

        let addresses = [worker.address()];
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let torus = job.world().unwrap().torus(&mut job, &Grid::new(&[1, 1], &[true; 2]).unwrap()).unwrap();
        assert_refused(torus.halo::<f64>(&mut job, &[ABSURD; 2], 1), "bytes of a halo", 1 << 56);
        assert_refused(torus.staged_halo::<f64>(&mut job, &[ABSURD; 2]), "bytes of a halo", 1 << 56);
        assert_too_large(torus.staged_halo::<f64>(&mut job, &[1 << 40; 2]), &["LANEWIRE_MAX_ALLOCATION"]);
    });
}

#[test]
fn absurd_settings_and_timeouts_mean_no_limit() {
    const SETTINGS: Settings<'_> = &[
        ("unmatched_budget", "99999999999T"),
        ("send_queue", "99999999999T"),
        ("eager_limit", "99999999999T"),
        ("max_allocation", "99999999999T"),
        ("peer_timeout", "99999999999h"),
        ("connect_timeout", "99999999999h"),
        ("close_timeout", "99999999999h"),
    ];
    capped(SETTINGS, |mut worker, own| {
        for timeout in [Duration::MAX, Duration::from_secs(1 << 62)] {
            let receive = worker.start_recv_payload(Filter::tag(1).timeout(timeout));
            assert_eq!(worker.wait_any(std::slice::from_ref(&receive), Some(Duration::from_millis(5))), None);
            worker.send(own, 1, &vec![1u8; MIB]).unwrap();
            assert_eq!(worker.wait(receive).unwrap().1.len(), MIB);
        }
        assert_too_large(worker.context().allocate(ABSURD), &["RLIMIT_AS"]);
        worker.close().unwrap();
    });
}

#[test]
fn sends_past_the_limit_on_transfers_wait_in_order() {
    const LIMIT: usize = 1 << 20;
    assert_mentions(row("unfinished messages").replace(',', ""), &[&format!(" {LIMIT} ")]);
    watched(|| {
        isolated(|| {
            // With the default budget, the limit on announcements comes first.
            let mut worker = Transport::OWN.worker_with(&[("unmatched_budget", "1G")]);
            let (own, count) = (worker.connect(&worker.address()).unwrap(), repeats(LIMIT + 100));
            let start = |tag| worker.start_send(own, Envelope::tag(tag).synchronous(), [0u8; 0]);
            let sends: Vec<_> = (0..count as u64).map(start).collect();
            while worker.progress().unwrap() {}
            assert_eq!(worker.stats().unwrap().unmatched_messages, count.min(LIMIT));
            for (tag, send) in (0..).zip(sends) {
                assert_eq!(worker.recv::<u8>(Filter::any(), &mut []).unwrap().tag(), tag);
                worker.wait(send).unwrap();
            }
        });
    });
}

#[test]
fn only_the_last_ended_endpoints_give_their_cause() {
    assert_mentions(row("ended endpoints"), &["the last 64 "]);
    capped(&[], |mut worker, _| {
        let context = worker.context().clone();
        let end_one = |_| {
            let other = context.worker().unwrap();
            let endpoint = worker.connect(&other.address()).unwrap();
            worker.wait_connected(endpoint).unwrap();
            worker.disconnect(endpoint).unwrap();
            endpoint
        };
        let ended: Vec<_> = (0..66).map(end_one).collect();
        for (index, endpoint) in ended.into_iter().enumerate() {
            let error = failure(worker.send(endpoint, 1, b""), ErrorKind::Closed).to_string();
            assert_eq!(error.contains("was closed from this side"), index >= 2, "{index}: {error}");
        }
    });
}
