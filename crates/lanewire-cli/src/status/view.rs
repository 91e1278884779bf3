//! The workers as users see them: peers have ranks and names, and MPI's tags are decoded. This is also the JSON.

use std::collections::{BTreeMap, HashMap, HashSet};

use lanewire::status::{self, Report};
use serde::Serialize;

use super::{
    gather::Found,
    mpi::{Envelope, Layout},
    torch,
};

/// The operation of a worker that waits for the other ranks to join.
pub const JOIN: &str = "join";
/// As many as `lanewire run` starts.
const MAX_LOCAL_RANKS: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Waiting,
    Computing,
    Joining,
    Stopped,
    Unresponsive,
}

impl State {
    pub fn has_answered(self) -> bool {
        matches!(self, Self::Waiting | Self::Computing | Self::Joining)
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
    /// Under MPI the number of the communicator, and under PyTorch that of the process group.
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
    /// The launch and the rank of each worker that is joining, or has not answered.
    joining: HashSet<(u64, u32)>,
    torch: torch::Names,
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
        let may_join = found
            .iter()
            .zip(&parties)
            .filter(|it| it.0.report.joining.is_some() || !it.0.state.has_answered());
        let joining =
            may_join.filter_map(|(found, party)| Some((found.report.process.launch, party.rank?))).collect();
        let (jobs, by_rank, torch) = ((0..found.len()).collect(), HashMap::new(), torch::Names::default());
        let mut all = Self { parties, jobs, by_worker, by_name, by_rank, joining, torch };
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

    /// The ranks that a joining worker waits for. They are known only if the launcher has started all ranks on this host.
    fn not_joining(&self, job: usize, report: &Report) -> Vec<Party> {
        let size = report.joining.filter(|_| report.joining == report.process.local_ranks).unwrap_or(0);
        let is_absent = |&rank: &u32| !self.joining.contains(&(report.process.launch, rank));
        (0..size.min(MAX_LOCAL_RANKS)).filter(is_absent).map(|rank| self.ranked(job, rank)).collect()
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
        let of_torch = |channel, tag| self.torch.read(report.groups.iter().map(|it| it.id), channel, tag);
        // Only a message tells which peer has a rank in a communicator.
        let sender_of = |communicator, rank| {
            let is_from_it = |it: Envelope| (it.communicator, it.source) == (communicator, Some(rank));
            let message = report
                .unmatched
                .iter()
                .find(|it| layout.is_some_and(|layout| is_from_it(layout.read(it.tag, u64::MAX))));
            message.map(|it| party(&it.peer)).filter(|it| it.process.is_some())
        };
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
                        communicator => sender_of(communicator, rank).unwrap_or(Party {
                            label: format!("rank {rank} of its communicator"),
                            rank: None,
                            process: None,
                        }),
                    }
                }));
                if envelope.is_collective {
                    (view.operation, view.group) = ("collective".into(), Some(envelope.communicator));
                }
            } else if let Some((tag, group)) = wait.tag.and_then(|tag| of_torch(wait.channel, tag)) {
                (view.tag, view.channel) = (Some(tag), group);
            } else if wait.operation == JOIN {
                view.peers = self.not_joining(job, &report);
            }
            Wait { ranks: view.peers.iter().filter_map(|peer| peer.rank).collect(), ..view }
        };
        let unmatched = |it: &status::Unmatched| {
            let (peer, envelope) = (party(&it.peer), layout.map(|layout| layout.read(it.tag, u64::MAX)));
            let (tag, channel) = of_torch(it.channel, it.tag).unwrap_or((it.tag, it.channel.into()));
            let (tag, channel) = envelope.map_or((Some(tag), channel), |it| (it.tag, it.communicator));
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

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(rank: u32, report: Report) -> Found {
        let process = status::Process { pid: rank + 1, rank: Some(rank), ..report.process.clone() };
        Found {
            report: Report { worker: u64::from(rank) + 1, process, ..report },
            state: State::Waiting,
            local_pid: None,
        }
    }

    fn receive(channel: u32, tag: u64) -> status::Wait {
        status::Wait {
            operation: "receive".into(),
            channel,
            tag: Some(tag),
            mask: u64::MAX,
            ..Default::default()
        }
    }

    /// The digest is from Python's `hashlib`, for the process group "3" and the group 1.
    #[test]
    fn only_a_tag_of_pytorch_is_decoded() {
        let (channel, base) = (0xc04d, 0x24252e01 << 32);
        let report = Report {
            groups: [status::Group { id: 1, ..Default::default() }].into(),
            waits: [receive(channel, base | 7), receive(channel + 1, base | 7)].into(),
            unmatched: [status::Unmatched { channel, tag: base | 8, ..Default::default() }].into(),
            ..Report::default()
        };
        let Worker { waits, unmatched, .. } = &resolve(vec![waiting(0, report)])[0];
        assert_eq!(
            (waits[0].tag, waits[0].channel, unmatched[0].tag, unmatched[0].channel),
            (Some(7), 3, Some(8), 3)
        );
        assert_eq!(waits[1].tag, Some(base | 7));
    }

    #[test]
    fn a_waiting_message_tells_who_has_a_rank_in_a_communicator() {
        let tag = |tag: u64, source: u64, communicator: u64| tag << 40 | source << 20 | communicator;
        let report = Report {
            process: status::Process { mpi: "open-mpi".into(), route: "ucp".into(), ..Default::default() },
            waits: [receive(0, tag(7, 1, 3)), receive(0, tag(7, 1, 4)), receive(0, tag(7, 0, 3))].into(),
            unmatched: [status::Unmatched { peer: 6, tag: tag(8, 1, 3), ..Default::default() }].into(),
            ..Report::default()
        };
        let workers = resolve(vec![waiting(0, report), waiting(5, Report::default())]);
        assert_eq!(workers[0].waits.iter().map(|it| &*it.ranks).collect::<Vec<_>>(), [&[5][..], &[], &[]]);
    }
}
