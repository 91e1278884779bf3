//! Collects the reports of this host's workers, and of their jobs.

use std::{collections::HashSet, thread, time::Duration};

use anyhow::{Context, Result};
use lanewire::status::{Answer, Listener, Process, Report, listeners};

use super::view::State;

/// A worker answers within milliseconds, unless it is stopped or its host is overloaded.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_THREADS: usize = 64;

/// A report, or as much as is known of a worker that gave none.
pub struct Found {
    pub report: Report,
    pub state: State,
    /// Its process id as this command sees it, which differs from its own in a container.
    pub local_pid: Option<u32>,
}

pub struct Gathered {
    pub workers: Vec<Found>,
    /// The processes of other users.
    pub foreign: Vec<u32>,
    /// Each with its workers that have answered.
    listeners: Vec<(Listener, Vec<u64>)>,
}

fn answered(report: Report, local_pid: Option<u32>) -> Found {
    let state = match report {
        Report { joining: Some(_), .. } => State::Joining,
        Report { is_waiting: true, .. } => State::Waiting,
        _ => State::Computing,
    };
    Found { state, report, local_pid }
}

fn ask(listener: &Listener) -> Vec<Found> {
    let silent = |worker| {
        let process = Process::of(Some(listener.pid));
        let state = if process.is_stopped { State::Stopped } else { State::Unresponsive };
        Found {
            report: Report { worker, process, ..Report::default() },
            state,
            local_pid: Some(listener.pid),
        }
    };
    // Most answer at once, and a stopped process then costs no long wait.
    let is_whole = |it: &Answer| it.workers.as_ref().is_some_and(|all| all.len() == it.reports.len());
    let mut answer = listener.ask(false, PATIENCE / 20);
    if answer.as_ref().is_some_and(|it| !is_whole(it)) {
        if let stopped @ Found { state: State::Stopped, .. } = silent(0) {
            return vec![stopped];
        }
        answer = listener.ask(false, PATIENCE);
    }
    let Some(Answer { workers, mut reports }) = answer else { return Vec::new() };
    let found = |worker| match reports.remove(&worker) {
        Some(report) => answered(report, Some(listener.pid)),
        None => silent(worker),
    };
    workers.unwrap_or(vec![0]).into_iter().map(found).collect()
}

pub fn host() -> Result<Gathered> {
    let all = listeners().context("cannot list the sockets in /proc/net/unix")?;
    let (allowed, foreign): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.is_allowed);
    let answers: Vec<_> = thread::scope(|scope| {
        let batches = allowed.chunks(allowed.len().div_ceil(MAX_THREADS).max(1));
        let asking: Vec<_> =
            batches.map(|batch| scope.spawn(|| batch.iter().map(ask).collect::<Vec<_>>())).collect();
        asking.into_iter().flat_map(|thread| thread.join().expect("asking does not panic")).collect()
    });
    let ids = |found: &Vec<Found>| {
        found.iter().filter(|it| it.state.has_answered()).map(|it| it.report.worker).collect()
    };
    let listeners = allowed.into_iter().zip(answers.iter().map(ids)).collect();
    let mut workers: Vec<_> = answers.into_iter().flatten().collect();
    // A stopped process may have several contexts.
    workers.dedup_by_key(|it| (it.local_pid, it.report.worker));
    Ok(Gathered { workers, foreign: foreign.iter().map(|it| it.pid).collect(), listeners })
}

impl Gathered {
    /// Adds the workers that the chosen processes' jobs have elsewhere.
    pub fn add_jobs(&mut self, is_chosen: impl Fn(&u32) -> bool) {
        let mut known: HashSet<_> = self.workers.iter().map(|it| it.report.worker).collect();
        let launch_of = |found: &Found| found.local_pid.map(|pid| (pid, found.report.process.launch));
        let local: Vec<_> = self.workers.iter().filter_map(launch_of).collect();
        let launches: HashSet<_> = local.iter().filter(|it| is_chosen(&it.0)).map(|it| it.1).collect();
        let (mut reached, mut silent) = (HashSet::new(), Vec::new());
        for (listener, ids) in &self.listeners {
            let is_of_job =
                local.iter().any(|(pid, launch)| *pid == listener.pid && launches.contains(launch));
            // One query reaches all that are connected, directly or not.
            if !is_of_job || ids.iter().all(|id| reached.contains(id)) {
                continue;
            }
            for (id, report) in listener.ask(true, PATIENCE).unwrap_or_default().reports {
                reached.insert(id);
                silent.extend(report.peers.iter().filter(|peer| peer.is_member).cloned());
                self.workers.extend(known.insert(id).then(|| answered(report, None)));
            }
        }
        let names: HashSet<_> = self
            .workers
            .iter()
            .map(|it| format!("{}:{}", it.report.process.host, it.report.process.pid))
            .collect();
        for peer in silent.into_iter().filter(|peer| !names.contains(&peer.name) && known.insert(peer.worker))
        {
            let (host, pid) = peer.name.rsplit_once(':').unwrap_or_default();
            let process = Process {
                host: host.into(),
                pid: pid.parse().unwrap_or(0),
                launch: peer.worker,
                ..Process::default()
            };
            let report = Report { worker: peer.worker, rank: peer.rank, process, ..Report::default() };
            self.workers.push(Found { report, state: State::Unresponsive, local_pid: None });
        }
    }
}
