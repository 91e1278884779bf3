//! Walking a subnet by directed routes, one ring of nodes at a time.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::SystemTime,
};

use super::{
    Progress,
    attributes::{self, Attribute, Data, KEYS_IN_BLOCK, NodeInfo, PortInfo, Route},
    exchange::{Answer, Exchange, Wire, field},
};
use crate::{
    End, Error, Guid, Node, NodeKind, PhysicalState, Result, Snapshot, Speed, Unanswered, snapshot::Rate,
    values::trim_table,
};

/// A subnet has 49,151 LIDs. More nodes than twice that means that the answers make no sense.
const NODE_LIMIT: usize = 100_000;

/// Blocks of keys are asked for in batches of about this many, as one switch can claim half a million.
const BATCH: usize = 1 << 14;

/// A way to ask one switch, or one port of an adapter.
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
    /// The port to name if there is no answer.
    about: End,
}

/// What answered from behind a port.
struct Sighting {
    route: Route,
    info: NodeInfo,
}

struct Scan<'a, W> {
    exchange: &'a mut Exchange<W>,
    report: &'a mut dyn FnMut(&Progress),
    progress: Progress,
    snapshot: Snapshot,
    agents: Vec<Agent>,
    /// The first agent of each node with this GUID.
    by_guid: HashMap<Guid, Vec<usize>>,
    rates: HashMap<End, Rate>,
    /// Sightings of switches whose GUID was known. The view from the other side tells whether it is the same switch.
    doubts: BTreeMap<End, Sighting>,
}

pub fn scan<W: Wire>(exchange: &mut Exchange<W>, report: &mut dyn FnMut(&Progress)) -> Result<Snapshot> {
    let taken = SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs());
    let mut scan = Scan {
        exchange,
        report,
        progress: Progress::default(),
        snapshot: Snapshot { taken, ..Snapshot::default() },
        agents: vec![],
        by_guid: HashMap::new(),
        rates: HashMap::new(),
        doubts: BTreeMap::new(),
    };
    scan.walk()?;
    if scan.exchange.options.keys {
        scan.read_keys()?;
    }
    Ok(scan.finish())
}

impl Agent {
    fn is_switch(&self) -> bool {
        self.info.kind == NodeKind::Switch
    }

    /// The ports that it speaks for. The first is its own.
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

    fn look_through(&self, about: End) -> Option<Query> {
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
        let info = self.ask(&[here])?[0].and_then(|data| NodeInfo::decode(&data)).ok_or_else(|| {
            Error::Subnet("this host's own port does not answer; a protected subnet needs its M_Key".into())
        })?;
        let start = self.admit(Sighting { route: Route::default(), info }, None);
        let mut visited = 0;
        while visited < self.agents.len() {
            if self.snapshot.nodes.len() > NODE_LIMIT {
                return Err(Error::Subnet(format!("the scan passed its limit of {NODE_LIMIT} nodes")));
            }
            let ring = visited..self.agents.len();
            visited = ring.end;
            self.describe(ring.clone())?;
            self.look_around(ring)?;
            if visited == self.agents.len() {
                self.settle_doubts()?;
            }
        }
        match self.snapshot.port(start).physical_state {
            Some(state) if state != PhysicalState::LinkUp && info.kind != NodeKind::Switch => Err(
                Error::Subnet(format!("this host's port has no link: it is in the physical state {state}")),
            ),
            _ => Ok(()),
        }
    }

    fn ask(&mut self, queries: &[Query]) -> Result<Vec<Option<Data>>> {
        let key = self.exchange.options.management_key;
        let mut answers = vec![None; queries.len()];
        (self.progress.nodes, self.progress.links) = (self.snapshot.nodes.len(), self.snapshot.links.len());
        let request = |index: usize| {
            queries[index].route.request(queries[index].attribute, queries[index].modifier, key)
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

    fn ask_and_note_silence(&mut self, queries: &[Query]) -> Result<Vec<Option<Data>>> {
        let answers = self.ask(queries)?;
        queries
            .iter()
            .zip(&answers)
            .filter(|(_, answer)| answer.is_none())
            .for_each(|(query, _)| self.note_silence(query));
        Ok(answers)
    }

    fn note_silence(&mut self, query: &Query) {
        let attribute = format!("{:?}", query.attribute).as_str().into();
        self.snapshot.unanswered.push(Unanswered { at: query.about, attribute, route: query.route.text() });
    }

    /// Adds a new node, or a further port of the adapter `node`. Returns the port that was seen.
    fn admit(&mut self, Sighting { route, info }: Sighting, node: Option<usize>) -> End {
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

    fn describe(&mut self, ring: std::ops::Range<usize>) -> Result<()> {
        let (mut queries, mut askers) = (vec![], vec![]);
        for index in ring {
            let agent = &self.agents[index];
            queries.push(agent.query(Attribute::NodeDescription, 0, agent.own_end()));
            if agent.is_switch() && self.exchange.options.keys {
                queries.push(agent.query(Attribute::SwitchInfo, 0, agent.own_end()));
            }
            queries.extend(agent.ends().map(|end| agent.query(Attribute::PortInfo, end.port.into(), end)));
            askers.resize(queries.len(), index);
        }
        let answers = self.ask_and_note_silence(&queries)?;
        let (mut own, mut maybe_fdr10) = (None, vec![]);
        for ((query, answer), asker) in queries.iter().zip(&answers).zip(askers) {
            let (agent, end) = (&mut self.agents[asker], query.about);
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
                    if asker == 0 && is_own {
                        self.snapshot.manager_lid =
                            Some(PortInfo(data).manager_lid()).filter(|&lid| lid != 0);
                    }
                    self.rates.insert(end, rate);
                }
            }
        }
        for (query, answer) in maybe_fdr10.iter().zip(self.ask(&maybe_fdr10)?) {
            if let (Some(data), Some(rate)) = (answer, self.rates.get_mut(&query.about)) {
                attributes::add_fdr10(&data, self.snapshot.port_mut(query.about), rate);
            }
        }
        Ok(())
    }

    /// Asks who is behind each port that may have a cable which is not known yet.
    fn look_around(&mut self, ring: std::ops::Range<usize>) -> Result<()> {
        let mut queries = vec![];
        for index in ring {
            for end in self.agents[index].ends() {
                let port = self.snapshot.port(end);
                if end.port != 0
                    && port.link.is_none()
                    && port.physical_state.is_none_or(|state| state == PhysicalState::LinkUp)
                {
                    match self.agents[index].look_through(end) {
                        Some(query) => queries.push(query),
                        None => self.note_silence(&self.agents[index].query(Attribute::NodeInfo, 0, end)),
                    }
                }
            }
        }
        for (answer, query) in self.ask(&queries)?.into_iter().zip(queries) {
            match answer.and_then(|data| NodeInfo::decode(&data)).filter(|info| info.port != 0) {
                Some(info) => self.meet(query.about, Sighting { route: query.route, info }),
                None if self.snapshot.port(query.about).physical_state.is_some() => self.note_silence(&query),
                None => {}
            }
        }
        Ok(())
    }

    /// The known nodes that a sighting may be of, as their first agents.
    fn candidates(&self, info: &NodeInfo) -> Vec<usize> {
        let fits = |&index: &usize| {
            let known = &self.agents[index];
            (known.info.kind, known.info.port_count) == (info.kind, info.port_count)
                && self.snapshot.link_at(End { node: known.node, port: info.port }).is_none()
        };
        self.by_guid.get(&info.guid).into_iter().flatten().copied().filter(fits).collect()
    }

    fn meet(&mut self, from: End, sighting: Sighting) {
        if sighting.info.kind == NodeKind::Switch && self.by_guid.contains_key(&sighting.info.guid) {
            self.doubts.insert(from, sighting);
            return;
        }
        // An adapter is met once through each port. Meeting a port again is meeting another adapter with its GUID.
        let nodes = self.candidates(&sighting.info).into_iter().map(|index| self.agents[index].node);
        let same =
            nodes.into_iter().find(|&node| self.snapshot.nodes[node].port(sighting.info.port).is_none());
        let end = self.admit(sighting, same);
        self.snapshot.connect([from, end], Rate::default());
    }

    /// Joins the switches that see each other. What is left is a further switch with a known GUID.
    fn settle_doubts(&mut self) -> Result<()> {
        let mut twins = HashSet::new();
        for from in self.doubts.keys().copied().collect::<Vec<_>>() {
            let Some(info) = self.doubts.get(&from).map(|sighting| sighting.info) else { continue };
            if let Some(end) = self.other_side(from, &info)? {
                self.doubts.remove(&from);
                self.doubts.remove(&end);
                self.snapshot.connect([from, end], Rate::default());
            // Other doubts about this GUID may be about the same twin, so they wait until it has been visited.
            } else if let Some(sighting) =
                twins.insert(info.guid).then(|| self.doubts.remove(&from)).flatten()
            {
                let end = self.admit(sighting, None);
                self.snapshot.connect([from, end], Rate::default());
            }
        }
        Ok(())
    }

    fn other_side(&mut self, from: End, info: &NodeInfo) -> Result<Option<End>> {
        let guid = self.snapshot.nodes[from.node].guid;
        let leads_back = |seen: &NodeInfo| Some(seen.guid) == guid && seen.port == from.port;
        let end_of = |agent: &Agent| End { node: agent.node, port: info.port };
        let mut candidates = self.candidates(info);
        candidates.retain(|&index| end_of(&self.agents[index]) != from);
        let mut ends = candidates.iter().map(|&index| end_of(&self.agents[index]));
        if let Some(end) = ends.find(|end| self.doubts.get(end).is_some_and(|back| leads_back(&back.info))) {
            return Ok(Some(end));
        }
        for index in candidates {
            // The view back was lost, or the link has come up since: look again before claiming a twin.
            let end = end_of(&self.agents[index]);
            let Some(query) = self.agents[index].look_through(end) else { continue };
            let is_same = match self.ask(&[query])?[0].and_then(|data| NodeInfo::decode(&data)) {
                Some(seen) => leads_back(&seen),
                None => self.snapshot.unanswered.iter().any(|silence| silence.at == end),
            };
            if is_same {
                return Ok(Some(end));
            }
        }
        Ok(None)
    }

    fn read_keys(&mut self) -> Result<()> {
        self.progress.is_reading_keys = true;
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
        let mut answers = &self.ask_and_note_silence(queries)?[..];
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
            // An end that could not be asked about FDR10 shows it as QDR.
            let Rate { width, speed } =
                if a.higher(b).speed == Some(Speed::Fdr10) { a.higher(b) } else { a.lower(b) };
            (link.width, link.speed) = (width, speed);
        }
        let mut unanswered = std::mem::take(&mut snapshot.unanswered);
        // A node that was silent on one route may have answered on another.
        unanswered.retain(|silence| {
            silence.attribute.as_str() != "NodeInfo" || snapshot.link_at(silence.at).is_none()
        });
        unanswered.dedup();
        Snapshot { unanswered, ..snapshot }
    }
}
