//! Says what is wrong. Each finding goes to the workers that it concerns.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    mpi::Envelope,
    text::{awaited, list, operation},
    view::{Finding, JOIN, State, Wait, Worker},
};

/// A worker counts as stuck once it has waited so many seconds in which no operation began or ended.
const STUCK_AFTER: f64 = 1.0;

type Findings = Vec<(Vec<usize>, Finding)>;

pub fn add(workers: &mut [Worker]) {
    let mut findings = Findings::new();
    let mut found = |kind, concerned: Vec<usize>, text| findings.push((concerned, Finding { kind, text }));
    let (stuck, mut fallbacks) = (stuck_waits(workers), BTreeMap::<_, Vec<usize>>::new());
    for (index, worker @ Worker { label, .. }) in workers.iter().enumerate() {
        let is_for_it = |wait: &Wait| wait.peers.iter().any(|peer| peer.process == Some(worker.process));
        let with_waiters =
            || stuck.iter().filter(|it| is_for_it(it.1)).map(|it| it.0).chain([index]).collect();
        match worker.state {
            State::Stopped => {
                found("stopped", with_waiters(), format!("{label} is stopped, by a signal or a debugger"))
            }
            State::Unresponsive => {
                let why = if worker.is_local {
                    "it may be inside a handler, or get no time on a core"
                } else {
                    "it may be stopped, cut off or another user's"
                };
                found("unresponsive", with_waiters(), format!("{label} does not answer; {why}"));
            }
            State::Joining => {
                let is_stuck = |wait: &&Wait| wait.operation == JOIN && wait.seconds >= STUCK_AFTER;
                for wait in worker.waits.iter().filter(is_stuck) {
                    let text = match wait.peers.len() {
                        0 => "not every rank has joined the job; a missing one is not `joining` in `lanewire status` on its host".into(),
                        1 => format!("{} has not joined the job, for which others wait", awaited(wait)),
                        _ => format!("{} have not joined the job, for which others wait", awaited(wait)),
                    };
                    found("not_joined", vec![index], text);
                }
            }
            _ => {}
        }
        for (lane, peer) in
            worker.lanes.iter().filter(|lane| !lane.up).filter_map(|lane| Some((lane, lane.peer.as_ref()?)))
        {
            found(
                "lane_down",
                vec![index],
                format!("the lane {} from {label} to {} is down", lane.name, peer.label),
            );
        }
        for how in worker.peers.iter().filter_map(|peer| peer.fallback.as_ref()) {
            fallbacks.entry((worker.job, how)).or_default().push(index);
        }
    }
    for ((_, how), mut concerned) in fallbacks {
        concerned.dedup();
        let labels: Vec<_> = concerned.iter().map(|&index| workers[index].label.clone()).collect();
        found("fallback", concerned, format!("peers of {} are reached by {how}", list(&labels, ", ")));
    }
    for &(index, wait) in &stuck {
        let worker = &workers[index];
        other_tags(worker, wait).into_iter().for_each(|text| found("tag_mismatch", vec![index], text));
        for peer in worker.peers.iter().filter(|peer| wait.peers.iter().any(|it| it.label == peer.peer.label))
        {
            let text = |outage| format!("{} waits for {}, which {outage}", worker.label, peer.peer.label);
            peer.outage.iter().for_each(|outage| found("not_connected", vec![index], text(outage)));
        }
    }
    for (concerned, text) in absences(workers, &stuck) {
        found("not_entered", concerned, text);
    }
    for cycle in cycles(workers, &stuck) {
        let step = |&(index, wait): &(usize, &Wait)| {
            format!("{} waits in {} for {}", workers[index].label, operation(wait), awaited(wait))
        };
        let steps: Vec<_> = cycle.iter().map(step).collect();
        found(
            "cycle",
            cycle.iter().map(|it| it.0).collect(),
            format!(
                "a cycle of waits, and a deadlock unless another thread or task ends one of them: {}",
                list(&steps, "; ")
            ),
        );
    }
    for (concerned, finding) in findings {
        for index in concerned {
            let own = &mut workers[index].findings;
            own.extend((!own.contains(&finding)).then(|| finding.clone()));
        }
    }
}

/// Each with the index of its worker.
pub fn stuck_waits(workers: &[Worker]) -> Vec<(usize, &Wait)> {
    let is_stuck = |worker: &Worker| worker.state == State::Waiting && worker.quiet_seconds >= STUCK_AFTER;
    let stuck = workers.iter().enumerate().filter(|it| is_stuck(it.1));
    stuck
        .flat_map(|(index, worker)| {
            worker.waits.iter().filter(|wait| wait.seconds >= STUCK_AFTER).map(move |wait| (index, wait))
        })
        .collect()
}

/// For a receive whose sender has sent other tags than it asks for.
fn other_tags(worker: &Worker, wait: &Wait) -> Option<String> {
    let wanted = wait.tag.filter(|_| matches!(&*wait.operation, "receive" | "probe"))?;
    let arrived = worker.unmatched.iter().filter_map(|message| {
        let is_awaited = wait.peers.first().is_none_or(|peer| {
            let place =
                |envelope: Option<Envelope>| envelope.and_then(|it| Some((it.communicator, it.source?)));
            peer.label == message.peer.label
                || (peer.rank.is_some() && peer.rank == message.rank)
                || place(wait.envelope).is_some_and(|it| Some(it) == place(message.envelope))
        });
        let tag = message.tag.filter(|tag| {
            is_awaited && ((tag ^ wanted) & wait.mask != 0 || message.channel != wait.channel)
        })?;
        let channel = if message.channel == wait.channel {
            String::new()
        } else {
            format!(" on channel {}", message.channel)
        };
        Some(format!("tag {tag}{channel} from {}", message.peer.label))
    });
    let arrived: Vec<_> = arrived.collect::<BTreeSet<_>>().into_iter().collect();
    let (own, waits, from) = (&worker.label, operation(wait), awaited(wait));
    (!arrived.is_empty()).then(|| {
        format!("{own} waits in {waits} for {from}, but what has arrived has {}", list(&arrived, ", "))
    })
}

fn of_process(workers: &[Worker], process: usize) -> impl Iterator<Item = &Worker> {
    workers[process..]
        .iter()
        .take_while(move |it| it.job == workers[process].job)
        .filter(move |it| it.process == process)
}

/// Whether a process has entered a collective that another waits in. `None` if it is not known to be a member.
fn has_entered(workers: &[Worker], process: usize, wait: &Wait) -> Option<bool> {
    let is_awaited = wait.peers.iter().any(|peer| peer.process == Some(process));
    workers[process].state.has_answered().then_some(())?;
    let Some(number) = wait.number else {
        let kind = |wait: &Wait| (wait.group, wait.envelope.map(|it| it.kind));
        return is_awaited
            .then(|| of_process(workers, process).flat_map(|it| &it.waits).any(|it| kind(it) == kind(wait)));
    };
    let groups =
        of_process(workers, process).flat_map(|it| &it.groups).filter(|it| Some(it.id) == wait.group);
    groups.map(|it| it.started >= number).max().or(is_awaited.then_some(false))
}

fn absences(workers: &[Worker], stuck: &[(usize, &Wait)]) -> Vec<(Vec<usize>, String)> {
    let mut collectives = BTreeMap::<_, Vec<_>>::new();
    for &(index, wait) in stuck.iter().filter(|it| it.1.group.is_some()) {
        collectives.entry((workers[index].job, wait.group, wait.number)).or_default().push((index, wait));
    }
    let absence = |((job, ..), waiting): ((usize, _, _), Vec<(usize, &Wait)>)| {
        let wait = waiting[0].1;
        let awaited =
            waiting.iter().flat_map(|it| it.1.peers.iter().filter_map(|peer| Some((peer.process?, it.1))));
        let members = workers.iter().filter(|it| it.job == job).map(|it| (it.process, wait));
        let absent: BTreeSet<_> = awaited
            .chain(members)
            .filter(|&(process, wait)| has_entered(workers, process, wait) == Some(false))
            .map(|it| it.0)
            .collect();
        let doing = |&process: &usize| {
            // Ranks begin to wait at slightly different times, so this one may not count as stuck yet.
            let waiting = of_process(workers, process).filter(|it| it.state == State::Waiting);
            let stuck = stuck.iter().filter(|it| workers[it.0].process == process).map(|it| it.1);
            let instead = stuck.chain(waiting.flat_map(|it| &it.waits)).next();
            let doing = instead.map_or("is busy elsewhere".into(), |it| {
                format!("waits in {}", operation(it).replace("an MPI", "another MPI"))
            });
            format!("{}, which {doing},", workers[process].label)
        };
        let (names, verb) =
            (absent.iter().map(doing).collect::<Vec<_>>(), if absent.len() == 1 { "has" } else { "have" });
        let seconds = waiting.iter().map(|it| it.1.seconds).fold(0.0, f64::max);
        let text = format!(
            "{} {verb} not entered {}, in which others have waited for {seconds:.0} s",
            list(&names, " "),
            operation(wait)
        );
        (!absent.is_empty()).then(|| (waiting.iter().map(|it| it.0).chain(absent).collect(), text))
    };
    collectives.into_iter().filter_map(absence).collect()
}

/// Cycles that have no process in common.
fn cycles<'a>(workers: &[Worker], stuck: &[(usize, &'a Wait)]) -> Vec<Vec<(usize, &'a Wait)>> {
    let mut edges = vec![Vec::new(); workers.len()];
    for &(index, wait) in stuck {
        // The members of one collective wait for each other without fault, and so may the threads of one process.
        let is_edge = |&to: &usize| {
            to != workers[index].process
                && (wait.group.is_none() || has_entered(workers, to, wait) != Some(true))
        };
        let targets = wait.peers.iter().filter_map(|peer| peer.process).filter(is_edge);
        edges[workers[index].process].extend(targets.map(|to| (to, (index, wait))));
    }
    let mut cycles = Vec::new();
    for start in 0..workers.len() {
        // A search in depth, which takes each edge once. The path has each process, and the wait that leads on from it.
        let (mut path, mut at) = (Vec::<(usize, (usize, &Wait))>::new(), start);
        loop {
            if let Some(first) = path.iter().position(|step| step.0 == at) {
                path[first..].iter().for_each(|step| edges[step.0].clear());
                cycles.push(path.drain(first..).map(|step| step.1).collect());
            } else if let Some((to, wait)) = edges[at].pop() {
                path.push((std::mem::replace(&mut at, to), wait));
            } else if let Some((back, _)) = path.pop() {
                at = back;
            } else {
                break;
            }
        }
    }
    cycles
}
