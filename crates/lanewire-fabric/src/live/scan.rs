//! Discovering a subnet by directed routes, breadth first.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::SystemTime,
};

use super::{
    Progress,
    attributes::{self, Attribute, Data, KEYS_IN_BLOCK, NodeInfo, PortInfo, Route},
    counters,
    exchange::{Answer, Exchange, Recipient, Wire, field},
};
use crate::{
    End, Error, Guid, Node, NodeKind, PhysicalState, Result, Snapshot, Speed, Unanswered, snapshot::Rate,
    values::trim_table,
};

/// A subnet has 49,151 unicast LIDs. Finding twice as many nodes means that the responses are bogus.
const NODE_LIMIT: usize = 100_000;

/// P_Key blocks are queried in batches of about this many, since one switch can claim to have half a million.
const BATCH: usize = 1 << 14;

/// The subnet management agent of a switch or of an adapter's port, and the route to it.
struct Agent {
    node: usize,
    route: Route,
    info: NodeInfo,
    enforcement_slots: u16,
}

struct Query {
    route: Route,
    attribute: Attribute,
    modifier: u32,
    /// The port to report if there is no response.
    about: End,
}

/// The node at the far end of a port's cable, and the route that reached it.
struct Neighbour {
    route: Route,
    info: NodeInfo,
}

/// The state of a scan.
struct Scan<'a, W> {
    exchange: &'a mut Exchange<W>,
    report: &'a mut dyn FnMut(&Progress),
    progress: Progress,
    snapshot: Snapshot,
    agents: Vec<Agent>,
    /// The first agent of each node with this GUID.
    by_guid: HashMap<Guid, Vec<usize>>,
    rates: HashMap<End, Rate>,
    /// Neighbours that are switches with a known GUID, by the port that leads to them. GUIDs may be
    /// duplicated, so the view from the other end must confirm that it is the same switch.
    unconfirmed: BTreeMap<End, Neighbour>,
}

pub fn scan<W: Wire>(exchange: &mut Exchange<W>, report: &mut dyn FnMut(&Progress)) -> Result<Snapshot> {
    let taken = SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs());
    let mut scan = Scan {
        exchange,
        report,
        progress: Progress { stage: "finding nodes", ..Progress::default() },
        snapshot: Snapshot { taken, ..Snapshot::default() },
        agents: vec![],
        by_guid: HashMap::new(),
        rates: HashMap::new(),
        unconfirmed: BTreeMap::new(),
    };
    scan.walk()?;
    let start = scan.agents[0].own_end();
    if scan.exchange.options.keys {
        scan.read_keys()?;
    }
    if scan.exchange.options.counters {
        scan.progress.stage = "reading error counters";
        counters::read(scan.exchange, &mut scan.snapshot, start, &mut || {
            scan.progress.queries += 1;
            (scan.report)(&scan.progress);
        });
    }
    Ok(scan.finish())
}

impl Agent {
    fn is_switch(&self) -> bool {
        self.info.kind == NodeKind::Switch
    }

    /// The ports that this agent reports on. The first is its own.
    fn ends(&self) -> impl Iterator<Item = End> + use<> {
        let numbers =
            if self.is_switch() { 0..=self.info.port_count } else { self.info.port..=self.info.port };
        let node = self.node;
        numbers.map(move |port| End { node, port })
    }

    fn own_end(&self) -> End {
        End { node: self.node, port: if self.is_switch() { 0 } else { self.info.port } }
    }

    fn query(&self, attribute: Attribute, modifier: u32, about: End) -> Query {
        Query { route: self.route.clone(), attribute, modifier, about }
    }

    /// The NodeInfo query for the node behind a port. `None` if the route would be too long.
    fn neighbour_query(&self, about: End) -> Option<Query> {
        Some(Query {
            route: self.route.through(about.port)?,
            attribute: Attribute::NodeInfo,
            modifier: 0,
            about,
        })
    }
}

impl<W: Wire> Scan<'_, W> {
    fn walk(&mut self) -> Result<()> {
        let here = Query {
            route: Route::default(),
            attribute: Attribute::NodeInfo,
            modifier: 0,
            about: End { node: 0, port: 0 },
        };
        let info =
            self.send_queries(&[here])?[0].and_then(|data| NodeInfo::decode(&data)).ok_or_else(|| {
                Error::Subnet(
                    "this host's own port does not answer; a protected subnet needs its M_Key".into(),
                )
            })?;
        let start = self.add_agent(Neighbour { route: Route::default(), info }, None);
        let mut visited = 0;
        while visited < self.agents.len() {
            if self.snapshot.nodes.len() > NODE_LIMIT {
                return Err(Error::Subnet(format!("the scan passed its limit of {NODE_LIMIT} nodes")));
            }
            let level = visited..self.agents.len();
            visited = level.end;
            self.read_attributes(level.clone())?;
            self.find_neighbours(level)?;
            if visited == self.agents.len() {
                self.confirm_switches()?;
            }
        }
        match self.snapshot.port(start).physical_state {
            Some(state) if state != PhysicalState::LinkUp && info.kind != NodeKind::Switch => Err(
                Error::Subnet(format!("this host's port has no link: it is in the physical state {state}")),
            ),
            _ => Ok(()),
        }
    }

    fn send_queries(&mut self, queries: &[Query]) -> Result<Vec<Option<Data>>> {
        let key = self.exchange.options.management_key;
        let mut answers = vec![None; queries.len()];
        (self.progress.nodes, self.progress.links) = (self.snapshot.nodes.len(), self.snapshot.links.len());
        let request = |index: usize| {
            (
                Recipient::Route,
                queries[index].route.request(queries[index].attribute, queries[index].modifier, key),
            )
        };
        self.exchange.run(queries.len(), request, |index, answer| {
            if let Answer::Data(packet) = answer {
                answers[index] = Some(field(packet, 64));
            }
            self.progress.queries += 1;
            (self.report)(&self.progress);
        })?;
        Ok(answers)
    }

    fn send_and_record_unanswered(&mut self, queries: &[Query]) -> Result<Vec<Option<Data>>> {
        let answers = self.send_queries(queries)?;
        queries
            .iter()
            .zip(&answers)
            .filter(|(_, answer)| answer.is_none())
            .for_each(|(query, _)| self.record_unanswered(query));
        Ok(answers)
    }

    fn record_unanswered(&mut self, query: &Query) {
        let attribute = format!("{:?}", query.attribute).as_str().into();
        self.snapshot.unanswered.push(Unanswered { at: query.about, attribute, route: query.route.text() });
    }

    /// Adds a new node, or another port of the adapter `node`. Returns the port that was reached.
    fn add_agent(&mut self, Neighbour { route, info }: Neighbour, node: Option<usize>) -> End {
        let node = node.unwrap_or_else(|| {
            let (vendor_id, device_id) = (Some(info.vendor_id), Some(info.device_id));
            self.snapshot.nodes.push(Node {
                vendor_id,
                device_id,
                ..Node::new(info.kind, Some(info.guid), "", info.port_count)
            });
            self.by_guid.entry(info.guid).or_default().push(self.agents.len());
            self.snapshot.nodes.len() - 1
        });
        let agent = Agent { node, route, info, enforcement_slots: 0 };
        for end in agent.ends() {
            self.snapshot.port_mut(end);
        }
        self.snapshot.port_mut(agent.own_end()).guid = Some(info.port_guid);
        self.agents.push(agent);
        End { node, port: info.port }
    }

    /// Reads the descriptions and the port attributes of these agents.
    fn read_attributes(&mut self, level: std::ops::Range<usize>) -> Result<()> {
        let (mut queries, mut agent_indexes) = (vec![], vec![]);
        for index in level {
            let agent = &self.agents[index];
            queries.push(agent.query(Attribute::NodeDescription, 0, agent.own_end()));
            if agent.is_switch() && self.exchange.options.keys {
                queries.push(agent.query(Attribute::SwitchInfo, 0, agent.own_end()));
            }
            queries.extend(agent.ends().map(|end| agent.query(Attribute::PortInfo, end.port.into(), end)));
            agent_indexes.resize(queries.len(), index);
        }
        let answers = self.send_and_record_unanswered(&queries)?;
        let (mut own, mut maybe_fdr10) = (None, vec![]);
        for ((query, answer), agent_index) in queries.iter().zip(&answers).zip(agent_indexes) {
            let (agent, end) = (&mut self.agents[agent_index], query.about);
            let is_own = end == agent.own_end();
            if is_own {
                own = answer.as_ref();
            }
            let Some(data) = answer else { continue };
            match query.attribute {
                Attribute::NodeDescription => {
                    self.snapshot.nodes[end.node].description = attributes::description(data)
                }
                Attribute::SwitchInfo => agent.enforcement_slots = attributes::enforcement_slots(data),
                _ => {
                    let port = self.snapshot.port_mut(end);
                    let mut rate = PortInfo(data).fill(port, &PortInfo(own.unwrap_or(data)), is_own);
                    if own.is_none() {
                        // Without the switch's capabilities, its speeds cannot be read.
                        (rate.speed, port.enabled, port.supported) = (None, None, None);
                    }
                    let is_up = end.port != 0 && port.physical_state == Some(PhysicalState::LinkUp);
                    if is_up && rate.speed == Some(Speed::Qdr) && agent.info.may_run_fdr10() {
                        maybe_fdr10.push(agent.query(Attribute::ExtendedPortInfo, end.port.into(), end));
                    }
                    if agent_index == 0 && is_own {
                        self.snapshot.manager_lid =
                            Some(PortInfo(data).manager_lid()).filter(|&lid| lid != 0);
                    }
                    self.rates.insert(end, rate);
                }
            }
        }
        for (query, answer) in maybe_fdr10.iter().zip(self.send_queries(&maybe_fdr10)?) {
            if let (Some(data), Some(rate)) = (answer, self.rates.get_mut(&query.about)) {
                attributes::add_fdr10(&data, self.snapshot.port_mut(query.about), rate);
            }
        }
        Ok(())
    }

    /// Queries the node behind each port that may have an undiscovered cable.
    fn find_neighbours(&mut self, level: std::ops::Range<usize>) -> Result<()> {
        let mut queries = vec![];
        for index in level {
            for end in self.agents[index].ends() {
                let port = self.snapshot.port(end);
                if end.port != 0
                    && port.link.is_none()
                    && port.physical_state.is_none_or(|state| state == PhysicalState::LinkUp)
                {
                    match self.agents[index].neighbour_query(end) {
                        Some(query) => queries.push(query),
                        None => {
                            self.record_unanswered(&self.agents[index].query(Attribute::NodeInfo, 0, end))
                        }
                    }
                }
            }
        }
        for (answer, query) in self.send_queries(&queries)?.into_iter().zip(queries) {
            match answer.and_then(|data| NodeInfo::decode(&data)).filter(|info| info.port != 0) {
                Some(info) => self.add_neighbour(query.about, Neighbour { route: query.route, info }),
                None if self.snapshot.port(query.about).physical_state.is_some() => {
                    self.record_unanswered(&query)
                }
                None => {}
            }
        }
        Ok(())
    }

    /// The known nodes that `info` may describe, each as the index of its first agent.
    fn candidates(&self, info: &NodeInfo) -> Vec<usize> {
        let fits = |&index: &usize| {
            let known = &self.agents[index];
            (known.info.kind, known.info.port_count) == (info.kind, info.port_count)
                && self.snapshot.link_at(End { node: known.node, port: info.port }).is_none()
        };
        self.by_guid.get(&info.guid).into_iter().flatten().copied().filter(fits).collect()
    }

    fn add_neighbour(&mut self, from: End, neighbour: Neighbour) {
        if neighbour.info.kind == NodeKind::Switch && self.by_guid.contains_key(&neighbour.info.guid) {
            self.unconfirmed.insert(from, neighbour);
            return;
        }
        // An adapter is reached once through each port. Reaching a port again means a second adapter with the
        // same GUID.
        let nodes = self.candidates(&neighbour.info).into_iter().map(|index| self.agents[index].node);
        let same =
            nodes.into_iter().find(|&node| self.snapshot.nodes[node].port(neighbour.info.port).is_none());
        let end = self.add_agent(neighbour, same);
        self.snapshot.connect([from, end], Rate::default());
    }

    /// Links the switches that see each other. An unconfirmed neighbour that remains is another switch with a
    /// duplicate GUID.
    fn confirm_switches(&mut self) -> Result<()> {
        let mut duplicates = HashSet::new();
        for from in self.unconfirmed.keys().copied().collect::<Vec<_>>() {
            let Some(info) = self.unconfirmed.get(&from).map(|neighbour| neighbour.info) else { continue };
            if let Some(end) = self.other_side(from, &info)? {
                self.unconfirmed.remove(&from);
                self.unconfirmed.remove(&end);
                self.snapshot.connect([from, end], Rate::default());
            // Other neighbours with this GUID may be the same duplicate, so they wait until it has been
            // visited.
            } else if let Some(neighbour) =
                duplicates.insert(info.guid).then(|| self.unconfirmed.remove(&from)).flatten()
            {
                let end = self.add_agent(neighbour, None);
                self.snapshot.connect([from, end], Rate::default());
            }
        }
        Ok(())
    }

    /// The port of a known switch whose cable leads back to `from`, if there is one.
    fn other_side(&mut self, from: End, info: &NodeInfo) -> Result<Option<End>> {
        let guid = self.snapshot.nodes[from.node].guid;
        let leads_back = |seen: &NodeInfo| Some(seen.guid) == guid && seen.port == from.port;
        let end_of = |agent: &Agent| End { node: agent.node, port: info.port };
        let mut candidates = self.candidates(info);
        candidates.retain(|&index| end_of(&self.agents[index]) != from);
        let mut ends = candidates.iter().map(|&index| end_of(&self.agents[index]));
        if let Some(end) =
            ends.find(|end| self.unconfirmed.get(end).is_some_and(|back| leads_back(&back.info)))
        {
            return Ok(Some(end));
        }
        for index in candidates {
            // The reverse query was lost, or the link has come up since. Query again before assuming a
            // duplicate GUID.
            let end = end_of(&self.agents[index]);
            let Some(query) = self.agents[index].neighbour_query(end) else { continue };
            let is_same = match self.send_queries(&[query])?[0].and_then(|data| NodeInfo::decode(&data)) {
                Some(seen) => leads_back(&seen),
                None => self.snapshot.unanswered.iter().any(|query| query.at == end),
            };
            if is_same {
                return Ok(Some(end));
            }
        }
        Ok(None)
    }

    fn read_keys(&mut self) -> Result<()> {
        self.progress.stage = "reading keys";
        let (mut queries, mut tables) = (vec![], vec![]);
        for agent in std::mem::take(&mut self.agents) {
            for end in agent.ends() {
                let slots =
                    if end == agent.own_end() { agent.info.key_slots } else { agent.enforcement_slots };
                // A port that did not answer before would only cost more time-outs.
                if slots == 0 || self.snapshot.port(end).state.is_none() {
                    continue;
                }
                let port = if agent.is_switch() { u32::from(end.port) } else { 0 };
                let blocks = 0..u32::from(slots).div_ceil(KEYS_IN_BLOCK as u32);
                queries
                    .extend(blocks.map(|block| agent.query(Attribute::PKeyTable, port << 16 | block, end)));
                tables.push((end, slots.into()));
                if queries.len() >= BATCH {
                    self.read_tables(&std::mem::take(&mut queries), std::mem::take(&mut tables))?;
                }
            }
        }
        self.read_tables(&queries, tables)
    }

    /// `tables` has the port and the slots of each table whose blocks the queries ask for.
    fn read_tables(&mut self, queries: &[Query], tables: Vec<(End, usize)>) -> Result<()> {
        let mut answers = &self.send_and_record_unanswered(queries)?[..];
        for (end, slots) in tables {
            let blocks;
            (blocks, answers) = answers.split_at(slots.div_ceil(KEYS_IN_BLOCK));
            if blocks.iter().all(Option::is_some) {
                let mut table =
                    blocks.iter().flatten().flat_map(|block| attributes::keys(block)).take(slots).collect();
                trim_table(&mut table);
                self.snapshot.port_mut(end).pkeys = Some(table);
            }
        }
        Ok(())
    }

    fn finish(self) -> Snapshot {
        let Self { mut snapshot, rates, .. } = self;
        for link in &mut snapshot.links {
            let [a, b] = link.ends.map(|end| rates.get(&end).copied().unwrap_or_default());
            let Rate { width, speed } = a.agreed_with(b);
            (link.width, link.speed) = (width, speed);
        }
        let mut unanswered = std::mem::take(&mut snapshot.unanswered);
        // A node that did not respond on one route may have responded on another.
        unanswered
            .retain(|query| query.attribute.as_str() != "NodeInfo" || snapshot.link_at(query.at).is_none());
        unanswered.dedup();
        Snapshot { unanswered, ..snapshot }
    }
}
