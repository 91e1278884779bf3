//! The workers as users see them: peers have ranks and names, and MPI's tags are decoded. This is also the JSON.

use std::collections::{BTreeMap, HashMap};

use lanewire::status::{self, Report};
use serde::Serialize;

use super::{
    gather::Found,
    mpi::{Envelope, Layout},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Waiting,
    Computing,
    Stopped,
    Unresponsive,
}

impl State {
    pub fn has_answered(self) -> bool {
        matches!(self, Self::Waiting | Self::Computing)
    }
}

#[derive(Serialize)]
pub struct Worker {
    pub host: String,
    pub pid: u32,
    pub program: String,
    pub worker: String,
    pub rank: Option<u32>,
    pub state: State,
    pub quiet_seconds: f64,
    pub waits: Vec<Wait>,
    pub wait_count: u64,
    pub unmatched: Vec<Unmatched>,
    pub unmatched_count: u64,
    pub unmatched_bytes: u64,
    pub lanes: Vec<Lane>,
    pub peers: Vec<Peer>,
    pub strangers: u64,
    pub dropped_packets: u64,
    pub groups: Vec<Group>,
    pub events: Vec<Event>,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub label: String,
    #[serde(skip)]
    pub is_local: bool,
    /// The index of its process's first worker, and of some worker that stands for its job.
    #[serde(skip)]
    pub process: usize,
    #[serde(skip)]
    pub job: usize,
}

/// The other side of a wait, a message or a lane.
#[derive(Clone)]
pub struct Party {
    pub label: String,
    pub rank: Option<u32>,
    /// As [`Worker::process`], if it has been found.
    pub process: Option<usize>,
}

impl Serialize for Party {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&self.label)
    }
}

#[derive(Serialize)]
pub struct Wait {
    pub operation: String,
    pub ranks: Vec<u32>,
    pub peers: Vec<Party>,
    pub tag: Option<u64>,
    /// Under MPI, the number of the communicator.
    pub channel: u64,
    pub seconds: f64,
    /// For a collective: its group, and its number there from 1, which MPI does not tell.
    pub group: Option<u64>,
    pub number: Option<u64>,
    #[serde(skip)]
    pub mask: u64,
    #[serde(skip)]
    pub envelope: Option<Envelope>,
}

#[derive(Serialize)]
pub struct Unmatched {
    pub peer: Party,
    pub rank: Option<u32>,
    /// `None` for a message of an MPI's collective.
    pub tag: Option<u64>,
    pub channel: u64,
    pub bytes: u64,
    #[serde(skip)]
    pub envelope: Option<Envelope>,
}

#[derive(Serialize)]
pub struct Lane {
    pub name: String,
    pub peer: Option<Party>,
    #[serde(skip)]
    pub peer_worker: Option<u64>,
    pub up: bool,
    pub counters: BTreeMap<String, u64>,
}

#[derive(Serialize)]
pub struct Peer {
    pub peer: Party,
    pub rank: Option<u32>,
    pub outage: Option<String>,
    pub fallback: Option<String>,
}

#[derive(Serialize)]
pub struct Group {
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    pub started: u64,
    pub failed: bool,
    pub last_collectives: Vec<String>,
}

#[derive(Serialize)]
pub struct Event {
    pub seconds_ago: f64,
    pub text: String,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub text: String,
}

impl Lane {
    pub fn count(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

/// Who is who among the workers that were found.
struct Directory {
    /// By index.
    parties: Vec<Party>,
    jobs: Vec<usize>,
    by_worker: HashMap<u64, usize>,
    by_name: HashMap<String, usize>,
    by_rank: HashMap<(usize, u32), usize>,
}

fn root(parents: &mut [usize], mut at: usize) -> usize {
    while parents[at] != at {
        parents[at] = parents[parents[at]];
        at = parents[at];
    }
    at
}

impl Directory {
    fn new(found: &[Found]) -> Self {
        let (mut by_name, mut by_worker, mut by_launch) = (HashMap::new(), HashMap::new(), HashMap::new());
        let (mut by_process, mut parties) = (HashMap::new(), Vec::new());
        for (index, Found { report, local_pid, .. }) in found.iter().enumerate() {
            let (host, rank) = (&report.process.host, report.rank.or(report.process.rank));
            let pid = local_pid.filter(|&pid| pid != 0).unwrap_or(report.process.pid);
            let process = *by_process.entry((host, pid)).or_insert(index);
            by_name.insert(format!("{host}:{}", report.process.pid), index);
            by_worker.extend((report.worker != 0).then_some((report.worker, index)));
            let label = rank.map_or(format!("{host}:{pid}"), |rank| format!("rank {rank} ({host}:{pid})"));
            parties.push(Party { label, rank, process: Some(process) });
        }
        let mut all =
            Self { parties, jobs: (0..found.len()).collect(), by_worker, by_name, by_rank: HashMap::new() };
        // A job is the ranks of one launch, and all that are connected to them.
        for (index, Found { report, .. }) in found.iter().enumerate() {
            let launched =
                all.parties[index].rank.map(|_| *by_launch.entry(report.process.launch).or_insert(index));
            let peers = report.peers.iter().filter(|peer| peer.is_member).filter_map(|peer| all.find(peer));
            for other in peers.chain(launched).chain(all.parties[index].process).collect::<Vec<_>>() {
                let (one, other) = (root(&mut all.jobs, index), root(&mut all.jobs, other));
                all.jobs[one.max(other)] = one.min(other);
            }
        }
        for index in 0..found.len() {
            all.jobs[index] = root(&mut all.jobs, index);
            all.by_rank.extend(all.parties[index].rank.map(|rank| ((all.jobs[index], rank), index)));
        }
        all
    }

    fn find(&self, peer: &status::Peer) -> Option<usize> {
        self.by_worker.get(&peer.worker).or_else(|| self.by_name.get(&peer.name)).copied()
    }

    fn ranked(&self, job: usize, rank: u32) -> Party {
        let unknown = || Party { label: format!("rank {rank}"), rank: Some(rank), process: None };
        self.by_rank.get(&(job, rank)).map_or_else(unknown, |&index| self.parties[index].clone())
    }

    fn party(&self, job: usize, peer: &status::Peer) -> Party {
        match (self.find(peer), peer.rank, &*peer.name) {
            (Some(index), ..) => self.parties[index].clone(),
            (_, Some(rank), "") => self.ranked(job, rank),
            (_, rank @ Some(number), name) => {
                Party { label: format!("rank {number} ({name})"), rank, process: None }
            }
            (_, None, "") => {
                Party { label: format!("worker {:016x}", peer.worker), rank: None, process: None }
            }
            (_, None, name) => Party { label: name.into(), rank: None, process: None },
        }
    }

    fn view(&self, index: usize, Found { report, state, local_pid }: Found) -> Worker {
        let (job, own) = (self.jobs[index], &self.parties[index]);
        let layout = Layout::of(&report.process).filter(|_| report.rank.is_none());
        let Report { process, peers, .. } = &report;
        let parties: HashMap<_, _> = peers.iter().map(|peer| (peer.worker, self.party(job, peer))).collect();
        let party = |&worker: &u64| {
            parties
                .get(&worker)
                .cloned()
                .unwrap_or_else(|| self.party(job, &status::Peer { worker, ..Default::default() }))
        };
        let is_shown = |channel| layout.is_none_or(|layout| layout.is_programs(channel));
        let wait = |wait: &status::Wait| {
            let mut view = Wait {
                operation: wait.operation.clone(),
                ranks: Vec::new(),
                peers: wait.peers.iter().map(party).collect(),
                tag: wait.tag,
                channel: wait.channel.into(),
                seconds: seconds(wait.millis),
                group: wait.group,
                number: wait.group.map(|_| wait.number + 1),
                mask: wait.mask,
                envelope: layout.zip(wait.tag).map(|(layout, tag)| layout.read(tag, wait.mask)),
            };
            if let Some(envelope) = view.envelope {
                (view.tag, view.mask, view.channel) = (envelope.tag, u64::MAX, envelope.communicator);
                view.peers.extend(envelope.source.filter(|_| wait.peers.is_empty()).map(|rank| {
                    match envelope.communicator {
                        0 => self.ranked(job, rank),
                        _ => Party {
                            label: format!("rank {rank} of its communicator"),
                            rank: None,
                            process: None,
                        },
                    }
                }));
                if envelope.is_collective {
                    (view.operation, view.group) = ("collective".into(), Some(envelope.communicator));
                }
            }
            Wait { ranks: view.peers.iter().filter_map(|peer| peer.rank).collect(), ..view }
        };
        let unmatched = |it: &status::Unmatched| {
            let (peer, envelope) = (party(&it.peer), layout.map(|layout| layout.read(it.tag, u64::MAX)));
            let (tag, channel) =
                envelope.map_or((Some(it.tag), it.channel.into()), |it| (it.tag, it.communicator));
            let in_world = envelope.filter(|it| it.communicator == 0).and_then(|it| it.source);
            Unmatched { rank: peer.rank.or(in_world), peer, tag, channel, bytes: it.len, envelope }
        };
        let lane = |lane: &status::Lane| Lane {
            name: lane.name.clone(),
            peer: lane.peer.as_ref().map(party),
            peer_worker: lane.peer,
            up: lane.is_up,
            counters: lane.counters.iter().map(|it| (it.name.clone(), it.value)).collect(),
        };
        let peer = |it: &status::Peer| {
            let peer = party(&it.worker);
            Peer { rank: peer.rank, peer, outage: it.outage.clone(), fallback: it.fallback.clone() }
        };
        let group = |it: &status::Group| Group {
            id: it.id,
            rank: it.rank,
            size: it.size,
            started: it.started,
            failed: it.has_failed,
            last_collectives: it.recent.to_vec(),
        };
        let waits: Vec<_> = report
            .waits
            .iter()
            .filter(|it| it.operation != "receive" || is_shown(it.channel))
            .map(wait)
            .collect();
        Worker {
            host: process.host.clone(),
            pid: local_pid.filter(|&pid| pid != 0).unwrap_or(process.pid),
            program: process.program.clone(),
            worker: format!("{:016x}", report.worker),
            rank: own.rank,
            state,
            quiet_seconds: seconds(report.quiet_millis),
            wait_count: report.wait_count.saturating_sub((report.waits.len() - waits.len()) as u64),
            waits,
            unmatched: report.unmatched.iter().filter(|it| is_shown(it.channel)).map(unmatched).collect(),
            unmatched_count: report.unmatched_count,
            unmatched_bytes: report.unmatched_bytes,
            lanes: report.lanes.iter().map(lane).collect(),
            peers: peers.iter().map(peer).collect(),
            strangers: report.strangers,
            dropped_packets: report.dropped_packets,
            groups: report.groups.iter().map(group).collect(),
            events: report
                .events
                .iter()
                .map(|it| Event { seconds_ago: seconds(it.millis_ago), text: it.text.clone() })
                .collect(),
            findings: Vec::new(),
            label: own.label.clone(),
            is_local: local_pid.is_some(),
            process: own.process.unwrap_or(index),
            job,
        }
    }
}

/// Sorted by job and rank.
pub fn resolve(mut found: Vec<Found>) -> Vec<Worker> {
    found.sort_by_key(|it| (it.report.rank.or(it.report.process.rank), it.local_pid, it.report.process.pid));
    let mut jobs = Directory::new(&found).jobs.into_iter();
    let mut found: Vec<_> = found.into_iter().map(|it| (jobs.next(), it)).collect();
    found.sort_by_key(|it| it.0);
    let found: Vec<_> = found.into_iter().map(|it| it.1).collect();
    let directory = Directory::new(&found);
    found.into_iter().enumerate().map(|(index, found)| directory.view(index, found)).collect()
}
