//! Reading error counters from the performance management agents. Their packets are routed by LID, so this
//! needs a subnet that a manager has configured.

use std::collections::HashMap;

use super::exchange::{Answer, Exchange, PERFORMANCE, Recipient, Wire, field, request, u16_at};
use crate::{
    End, NodeKind, Pkey, PortState, Result, Snapshot,
    snapshot::{Counter, Counters},
};

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

/// If this many agents of one kind are all silent, the others are not asked, as each would cost a time-out.
const SAMPLE: usize = 32;

/// The agent of a switch, or of one port of an adapter or a router.
#[derive(Clone, Copy)]
struct Agent {
    end: End,
    address: Recipient,
    has_extended: bool,
}

/// Reads the counters of every port that can be reached from `start`. Failures become remarks in the snapshot,
/// since the rest of a scan is still of use. `on_answer` is called after each query.
pub fn read<W: Wire>(
    exchange: &mut Exchange<W>,
    snapshot: &mut Snapshot,
    start: End,
    on_answer: &mut dyn FnMut(),
) {
    let own = snapshot.port(start);
    let remark = if own.lids().is_empty() || own.state != Some(PortState::Active) && start.port != 0 {
        "no error counters were read, because the port that made the scan was not active".into()
    } else {
        match (Reader { exchange, snapshot, on_answer }).read(start) {
            Ok(()) => return,
            Err(error) => format!("reading the error counters failed: {error}"),
        }
    };
    snapshot.remarks.push(remark.as_str().into());
}

struct Reader<'a, W> {
    exchange: &'a mut Exchange<W>,
    snapshot: &'a mut Snapshot,
    on_answer: &'a mut dyn FnMut(),
}

impl<W: Wire> Reader<'_, W> {
    fn read(&mut self, start: End) -> Result<()> {
        let (own, others): (Vec<_>, Vec<_>) =
            self.agents(start).into_iter().partition(|agent| agent.end == start);
        let mut answering = self.greet(&own)?;
        for &kind in NodeKind::ALL {
            let agents: Vec<_> = others
                .iter()
                .copied()
                .filter(|agent| self.snapshot.nodes[agent.end.node].kind == kind)
                .collect();
            // The sample is spread over the fabric, so that one dead rack does not decide.
            let stride = agents.len().div_ceil(SAMPLE);
            let part = |is_sample| -> Vec<_> {
                (0..agents.len()).filter(|at| (at % stride == 0) == is_sample).map(|at| agents[at]).collect()
            };
            let (sample, rest) = (self.greet(&part(true))?, part(false));
            if !sample.is_empty() {
                answering.extend(sample.into_iter().chain(self.greet(&rest)?));
            } else if !rest.is_empty() {
                let remark =
                    format!("no {kind} of a sample gave its error counters, so the others were not asked");
                self.snapshot.remarks.push(remark.as_str().into());
            }
        }
        let mut ports = vec![];
        for agent in answering {
            let ends = self.snapshot.ports_of(agent.end.node).map(|(end, _)| end);
            let is_served = |end: &End| if agent.end.port == 0 { end.port != 0 } else { *end == agent.end };
            ports.extend(ends.filter(is_served).map(|end| Agent { end, ..agent }));
        }
        self.read_ports(&ports)
    }

    /// The agents that packets from `start` can reach.
    fn agents(&mut self, start: End) -> Vec<Agent> {
        let snapshot = &*self.snapshot;
        let mut owners = HashMap::<_, usize>::new();
        snapshot
            .endpoints()
            .flat_map(|(_, port)| port.lids())
            .for_each(|lid| *owners.entry(lid).or_default() += 1);
        let is_limited = |end| snapshot.port(end).key_for(Pkey(0x7fff)).is_some_and(|key| !key.is_full());
        let mut agents = vec![];
        for (end, port) in snapshot.endpoints() {
            // With a repeated LID, the counters could be those of another node.
            let lid = port.lids().next().filter(|lid| owners[lid] == 1);
            if let (Some(lid), Some(guid), true) =
                (lid, port.guid, end.port == 0 || port.state == Some(PortState::Active))
            {
                agents.push(Agent { end, address: Recipient::Port { lid, guid }, has_extended: false });
            }
        }
        let count = agents.len();
        agents.retain(|agent| agent.end == start || !is_limited(start) || !is_limited(agent.end));
        if agents.len() < count {
            let remark = "the port that made the scan is a limited member of the default partition, so it cannot \
                          read the error counters of other limited members";
            self.snapshot.remarks.push(remark.into());
        }
        agents
    }

    /// Asks agents for their capabilities, and returns those that answer.
    fn greet(&mut self, agents: &[Agent]) -> Result<Vec<Agent>> {
        let mut answering = vec![];
        let ask = |index: usize| (agents[index].address, request(PERFORMANCE, CLASS_PORT_INFO, 0));
        self.exchange.run(agents.len(), ask, |index, answer| {
            (self.on_answer)();
            match answer {
                Answer::Data(packet) => answering
                    .push(Agent { has_extended: has_extended_errors(&packet[64..]), ..agents[index] }),
                Answer::Refused(_) => answering.push(agents[index]),
                Answer::TimedOut => {}
            }
        })?;
        answering.sort_by_key(|agent| agent.end);
        Ok(answering)
    }

    fn read_ports(&mut self, ports: &[Agent]) -> Result<()> {
        let ask = |index: usize| {
            let Agent { end, address, has_extended } = ports[index];
            let mut packet =
                request(PERFORMANCE, if has_extended { PORT_COUNTERS_EXTENDED } else { PORT_COUNTERS }, 0);
            packet[65] = end.port;
            (address, packet)
        };
        self.exchange.run(ports.len(), ask, |index, answer| {
            (self.on_answer)();
            let Agent { end, has_extended, .. } = ports[index];
            // To an agent, port 255 means the sum of all its ports.
            if let (Answer::Data(packet), 0..=254) = (answer, end.port) {
                self.snapshot.port_mut(end).errors = Some(decode(&packet[64..], has_extended));
            }
        })
    }
}

/// Whether a ClassPortInfo says that PortCountersExtended exists, and has the error counters.
fn has_extended_errors(info: &[u8]) -> bool {
    u16_at(info, 2) & 0x600 != 0 && u32::from_be_bytes(field(info, 4)) >> 5 & 2 != 0
}

fn decode(data: &[u8], is_extended: bool) -> Counters {
    let counts: [u64; 12] = if is_extended {
        std::array::from_fn(|index| u64::from_be_bytes(field(data, 72 + 8 * index)))
    } else {
        let (byte, word) = (|at: usize| u64::from(data[at]), |at| u64::from(u16_at(data, at)));
        let (integrity, overrun) = (byte(19) >> 4, byte(19) & 0xf);
        [
            word(4),
            byte(6),
            byte(7),
            word(8),
            word(10),
            word(12),
            word(14),
            byte(16),
            byte(17),
            integrity,
            overrun,
            word(22),
        ]
    };
    Counters::new(Counter::ALL.iter().copied().zip(counts), is_extended)
}
