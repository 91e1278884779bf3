//! What many ranks on one host cost it: shared memory, page faults and barriers. Each rank is a process.
#![allow(unsafe_code)]

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use lanewire::{Address, Job};

use crate::support::{Child, KIB, MIB, Parent, Role, Transport, eventually, usage::field_of, watched};

/// From now on, this thread and those that it starts are denied cross-process copies, as in a container, so that
/// the rings carry everything. A barrier that interrupts other processes kills this one.
fn confine() {
    const MEMBARRIER_CMD_GLOBAL_EXPEDITED: u32 = 2;
    let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, offset);
    let skip_if = |value, jt, jf| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, jt, jf, value);
    let answer = |action| step(libc::BPF_RET | libc::BPF_K, 0, 0, action);
    let (call, first_argument) = (0, 16);
    let mut steps = [
        load(call),
        skip_if(libc::SYS_process_vm_readv as u32, 1, 0),
        skip_if(libc::SYS_process_vm_writev as u32, 0, 1),
        answer(libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        skip_if(libc::SYS_membarrier as u32, 0, 3),
        load(first_argument),
        skip_if(MEMBARRIER_CMD_GLOBAL_EXPEDITED, 0, 1),
        answer(libc::SECCOMP_RET_KILL_PROCESS),
        answer(libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, and the library copes with the denied calls.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program), 0);
    }
}

fn page_faults() -> usize {
    // SAFETY: zeros are a valid `rusage`, and the call writes only that.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage.ru_minflt as usize
    }
}

/// Runs the all-to-alls that the parent asks for, reports their page faults, and makes no call in between.
fn serve_all_to_alls(parent: Parent) {
    confine();
    let worker = Transport::SHM.worker();
    parent.say(worker.address());
    let addresses: Vec<Address> = (0..parent.hear()).map(|_: usize| parent.hear()).collect();
    let (own, size) = (addresses.iter().position(|it| *it == worker.address()).unwrap(), addresses.len());
    let mut job = Job::from_addresses(worker, &addresses).unwrap();
    let world = job.world().unwrap();
    let block = |from: usize, to: usize, len| vec![(from * size + to) as u32; len / 4];
    loop {
        let (len, rounds): (usize, usize) = (parent.hear(), parent.hear());
        let input = (0..size).map(|to| block(own, to, len)).collect::<Vec<_>>().concat();
        let (mut output, before) = (input.clone(), page_faults());
        (0..rounds).for_each(|_| world.all_to_all(&mut job, &input, &mut output).unwrap());
        let faults = page_faults() - before;
        assert!(output.chunks(len / 4).enumerate().all(|(from, got)| got == block(from, own, len)));
        parent.say(faults);
    }
}

struct Ranks(Vec<Child>);

impl Ranks {
    fn start(count: usize) -> Self {
        let role = Role::new("rank", serve_all_to_alls);
        let mut ranks: Vec<_> = (0..count).map(|_| role.spawn()).collect();
        let addresses: Vec<Address> = ranks.iter_mut().map(|rank| rank.hear()).collect();
        for rank in &mut ranks {
            rank.say(count);
            addresses.iter().for_each(|address| rank.say(address));
        }
        Self(ranks)
    }

    fn pids(&self) -> Vec<u32> {
        self.0.iter().map(Child::pid).collect()
    }

    /// Returns a rank's average of page faults, and the most shared memory that it was seen to hold.
    fn all_to_all(&mut self, len: usize, rounds: usize) -> (usize, usize) {
        let (pids, (running, end)) = (self.pids(), mpsc::channel::<()>());
        let sampler = thread::spawn(move || {
            let is_running =
                || end.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout);
            std::iter::from_fn(|| is_running().then(|| shared_memory_per_rank(&pids))).max().unwrap_or(0)
        });
        self.0.iter_mut().for_each(|rank| rank.say(format_args!("{len}\n{rounds}")));
        let faults: usize = self.0.iter_mut().map(|rank| rank.hear::<usize>()).sum();
        drop(running);
        (faults / self.0.len(), sampler.join().unwrap())
    }

    fn assert_memory_is_bounded(&mut self, len: usize, rounds: usize) {
        let (faults, peak) = self.all_to_all(len, rounds);
        let pids = self.pids();
        println!("{} ranks, {rounds} × {len} B: {faults} faults, at most {} KiB", pids.len(), peak / KIB);
        assert!(peak <= 4 * MIB + pids.len() * 24 * KIB);
        eventually(|| shared_memory_per_rank(&pids) <= 4 * MIB);
        println!("    and then {} KiB", shared_memory_per_rank(&pids) / KIB);
    }

    /// Waits until no thread of any rank runs for a third of a second.
    fn await_rest(&self) {
        let switches = || -> Vec<String> {
            let threads = |pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
            let status = |thread: std::fs::DirEntry| format!("{}/status", thread.path().display());
            let all = self.pids().into_iter().flat_map(threads);
            all.map(|thread| field_of(&status(thread.unwrap()), "voluntary_ctxt_switches")).collect()
        };
        eventually(|| {
            let before = switches();
            thread::sleep(Duration::from_millis(333));
            switches() == before
        });
    }
}

/// Each process is charged its proportion of each page, so the sum counts every page once.
fn shared_memory_per_rank(pids: &[u32]) -> usize {
    let of = |pid| field_of(&format!("/proc/{pid}/smaps_rollup"), "Pss_Shmem");
    let total: usize = pids.iter().map(|pid| of(pid).trim_end_matches(" kB").parse::<usize>().unwrap()).sum();
    total * KIB / pids.len()
}

#[test]
fn an_all_to_all_of_long_blocks_leaves_each_rank_4_mib_and_at_rest() {
    watched(|| {
        let mut ranks = Ranks::start(32);
        ranks.assert_memory_is_bounded(MIB, 1);
        ranks.await_rest();
    });
}

/// `TEST_RANKS=128` runs it at the size of a large host, which takes 9 GiB.
#[test]
fn repeated_all_to_alls_stay_within_4_mib_and_keep_their_pages() {
    watched(|| {
        let count = std::env::var("TEST_RANKS").map_or(16, |count| count.parse().unwrap());
        let (mut ranks, long) = (Ranks::start(count), if count > 64 { MIB / 4 } else { MIB });
        for (len, rounds) in [(64, 100), (4 * KIB, 20), (64 * KIB, 10), (long, 5)] {
            ranks.assert_memory_is_bounded(len, rounds);
        }
        let (faults, pages_moved) = (ranks.all_to_all(long, 5).0, 5 * count * long / (4 * KIB));
        println!("{faults} faults for {pages_moved} pages");
        assert!(faults < pages_moved / 4);
        ranks.await_rest();
    });
}

#[test]
fn two_ranks_pay_no_page_faults_once_warm() {
    watched(|| {
        let mut ranks = Ranks::start(2);
        ranks.all_to_all(MIB, 100);
        thread::sleep(Duration::from_millis(300));
        let (faults, _) = ranks.all_to_all(MIB, 20);
        assert!(faults < 32, "{faults} page faults");
    });
}
