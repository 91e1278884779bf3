//! The engine's report on itself, for `lanewire status`.

use std::{sync::Arc, time::Instant};

use foldhash::HashSet;

use super::{Engine, GroupListener};
use crate::{
    link::LaneStats,
    message::{Endpoint, Pattern},
    os,
    protocol::{
        ops::{Condition, Phase},
        tagged::FIRST_RESERVED,
    },
    wire::{
        frame::Kind,
        status::{Counter, Event, Lane, Peer, Report, Unmatched, Wait},
    },
};

const MAX_WAITS: usize = 256;
const MAX_UNMATCHED: usize = 64;
const MAX_GROUPS: usize = 64;
const MAX_AWAITED: usize = 1024;

impl Engine {
    /// All but what the process says of itself.
    #[cold]
    pub fn report(&mut self) -> Report {
        let now = os::now();
        self.core.history.look(&self.core.ops, now, true);
        let (millis, stats) = (|since: Instant| (now - since).as_millis() as u64, self.stats());
        let mut waits = self.waits(now);
        let wait_count = waits.len() as u64;
        // The newest include the one that the program blocks in.
        if waits.len() > MAX_WAITS {
            waits.drain(MAX_WAITS / 2..waits.len() - MAX_WAITS / 2);
        }
        let listeners: Vec<Arc<dyn GroupListener>> = self.tagged.live_groups().cloned().collect();
        let mut groups: Vec<_> = listeners.iter().filter_map(|it| it.report(self)).collect();
        // Those that a collective waits in come first.
        groups.sort_by_key(|group| (waits.iter().all(|wait| wait.group != Some(group.id)), group.id));
        groups.truncate(MAX_GROUPS);
        let (core, drops) = (&self.core, stats.drops);
        let users =
            self.tagged.unmatched().iter().map(|it| it.status).filter(|it| it.channel < FIRST_RESERVED);
        let unmatched = users.take(MAX_UNMATCHED).map(|status| Unmatched {
            peer: core.worker_id_of(status.source).unwrap_or(0),
            channel: status.channel,
            tag: status.tag,
            len: status.len as u64,
        });
        let event = |(at, text): &(Instant, String)| Event { millis_ago: millis(*at), text: text.clone() };
        Report {
            worker: core.reactor.address().worker,
            rank: core.reactor.rank(),
            is_waiting: self.is_armed || core.history.is_owner_present(now),
            joining: core.history.joining.map(|(size, _)| size),
            quiet_millis: core.history.quiet_for(now).as_millis() as u64,
            peers: self.peers(&waits),
            lanes: stats.lanes.into_iter().map(|lane| self.lane(lane)).collect(),
            waits: waits.into(),
            wait_count,
            unmatched: unmatched.collect(),
            unmatched_count: stats.unmatched_messages as u64,
            unmatched_bytes: stats.unmatched_bytes as u64,
            strangers: stats.strangers,
            dropped_packets: drops.stray + drops.stale + drops.repeated + drops.forged,
            groups: groups.into(),
            events: core.history.events().map(event).collect(),
            ..Report::default()
        }
    }

    /// The program's operations that have not ended, the oldest first.
    fn waits(&mut self, now: Instant) -> Vec<Wait> {
        let (mut waits, mut parts) = (Vec::new(), HashSet::default());
        let Self { core, tasks, outbound, .. } = self;
        let millis = |since: Instant| (now - since).as_millis() as u64;
        let worker_of = |peer: Endpoint| core.worker_id_of(peer).into_iter().collect();
        let matching = |operation: &str, Pattern { tag, mask, source, channel }| Wait {
            operation: operation.into(),
            peers: worker_of(source),
            channel,
            tag: (mask != 0).then_some(tag),
            mask,
            ..Wait::default()
        };
        for (index, task) in tasks.iter() {
            let mut peers = Vec::new();
            task.awaited(&mut |op| {
                parts.insert(op.index());
                peers.extend(core.ops.awaited_peer(op).and_then(|peer| core.worker_id_of(peer)));
            });
            peers.sort_unstable();
            peers.dedup();
            peers.truncate(MAX_AWAITED);
            waits.push(Wait {
                peers: peers.into(),
                millis: millis(core.history.first_seen(index)),
                ..task.describe()
            });
        }
        for index in core.ops.indexes().filter(|index| !parts.contains(index)) {
            let op = &core.ops[index];
            let peer = op.status.source;
            let plain = |operation: &str| Wait {
                operation: operation.into(),
                peers: worker_of(peer),
                ..Wait::default()
            };
            let wait = match (op.phase, op.condition()) {
                (Phase::Free | Phase::Done | Phase::Running | Phase::Claimed, _) => continue,
                (Phase::Posted, _) => matching("receive", op.pattern),
                (Phase::Receiving, _) => Wait {
                    tag: Some(op.status.tag),
                    mask: u64::MAX,
                    channel: op.status.channel,
                    ..plain("payload")
                },
                (Phase::Sending, _) => {
                    match core.peer(peer).and_then(|_| outbound[peer.slot()].header_of(op.transfer)) {
                        Some(header) if header.kind == Kind::Tagged => Wait {
                            channel: header.aux,
                            tag: header.words().first().copied(),
                            mask: u64::MAX,
                            ..plain("send")
                        },
                        Some(header) if header.kind == Kind::Put => plain("put"),
                        _ => plain("send"),
                    }
                }
                (Phase::Unmapping, _) => plain("send"),
                (Phase::Calling | Phase::Answered, _) => plain("call"),
                (Phase::Fetching, _) => plain("get or flush"),
                (Phase::Copying, _) => plain("put or get"),
                (Phase::Watching, _) => plain("counter"),
                (_, Some(Condition::Message(pattern) | Condition::Claim(pattern))) => {
                    matching("probe", pattern)
                }
                (_, Some(Condition::Closed(_))) => plain("disconnect"),
                (_, Some(Condition::Client)) => plain("accept"),
                (_, Some(Condition::Cancelled(..) | Condition::PeerEvent(_))) => plain("watch"),
                (Phase::Waiting, _) => plain("connect"),
            };
            if wait.channel < FIRST_RESERVED {
                waits.push(Wait { millis: millis(core.history.first_seen(index)), ..wait });
            }
        }
        let probe = core.history.probe(now);
        waits.extend(
            probe.map(|(pattern, since)| Wait { millis: millis(since), ..matching("probe", pattern) }),
        );
        let join = |(_, since)| Wait { operation: "join".into(), millis: millis(since), ..Wait::default() };
        waits.extend(core.history.joining.map(join));
        waits.sort_by_key(|wait| std::cmp::Reverse(wait.millis));
        waits
    }

    /// Those that have had a session, and those that are awaited.
    fn peers(&self, waits: &[Wait]) -> Box<[Peer]> {
        let awaited: HashSet<_> = waits.iter().flat_map(|wait| &wait.peers).collect();
        let links = self.core.peers.iter().map(|(_, peer)| &peer.link);
        links
            .filter(|link| !link.is_idle() || awaited.contains(&link.worker()))
            .map(|link| link.report(&self.core.reactor))
            .collect()
    }

    fn lane(&self, mut lane: LaneStats) -> Lane {
        let counters = lane.sums().map(|(name, value)| Counter { name: name.into(), value: *value }).into();
        let peer = lane.peer.map(|peer| self.core.worker_id_of(peer).unwrap_or(0));
        Lane { name: lane.name, peer, is_up: lane.is_up, counters }
    }

    /// The other workers that are connected by their addresses, as a job's are.
    pub fn members(&self) -> Vec<Endpoint> {
        self.core
            .peers
            .iter()
            .filter(|(_, peer)| peer.link.is_member())
            .map(|(_, peer)| peer.endpoint)
            .collect()
    }

    pub fn is_member(&self, endpoint: Endpoint) -> bool {
        self.core.peer(endpoint).is_some_and(|peer| peer.link.is_member())
    }

    /// Makes a peer's service thread read what has been sent, should its program be computing.
    pub fn wake_peer(&mut self, peer: Endpoint) {
        self.core.slot_of(peer).into_iter().for_each(|slot| self.core.peers[slot].link.wake_peer());
    }

    /// A query must not pass for the program's progress.
    pub fn discount_status_message(&mut self) {
        self.core.history.look(&self.core.ops, os::now(), false);
    }
}
