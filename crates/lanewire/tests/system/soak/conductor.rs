//! Starts the members, strikes them with faults, and judges what they report.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io::{BufRead, BufReader, Write},
    mem,
    process::{Child, Stdio},
    sync::mpsc::{Receiver, Sender, channel},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{
    LONGEST_ACT, STEP_TIMEOUT, TEST,
    cast::{Cast, Part},
    data::Random,
    faults::{self, HARMLESS, Step},
    footprint::Footprint,
    member::{MARK, NAME, PART},
    network::{Cut, Network},
    record::{Footprints, Record},
};
use crate::peer::run_again;

/// How long a member at rest may take to release what it no longer needs.
const SETTLING: Duration = Duration::from_secs(10);

/// The process that plays a part now.
struct Player {
    name: usize,
    process: Child,
    address: Option<String>,
    /// Brief and long stops may overlap.
    stops: usize,
    progressed_at: Instant,
    answer: Option<String>,
}

impl Drop for Player {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

struct Loss {
    at: Instant,
    parts: [usize; 2],
    text: String,
}

pub struct Conductor {
    cast: Cast,
    network: Network,
    /// The faults have their own, so that the seed alone decides them.
    fault_dice: Random,
    dice: Random,
    players: Vec<Player>,
    /// The part of each member that there has been, by name.
    parts: Vec<usize>,
    /// A member's name, and a line that it said or the end of its output.
    lines: (Sender<Line>, Receiver<Line>),
    is_talking: bool,
    cut_at: Instant,
    /// This act's cuts that were not harmless, and its losses of living peers, which those must explain.
    long_cuts: Vec<(Instant, Cut)>,
    losses: Vec<Loss>,
    record: Record,
}

type Line = (usize, Option<String>);

impl Conductor {
    pub fn new(cast: Cast, network: Network, seed: u64) -> Self {
        let mut conductor = Self {
            cast,
            network,
            fault_dice: Random(seed),
            dice: Random(!seed),
            players: Vec::new(),
            parts: Vec::new(),
            lines: channel(),
            is_talking: false,
            cut_at: Instant::now(),
            long_cuts: Vec::new(),
            losses: Vec::new(),
            record: Record::new(seed),
        };
        conductor.players = (0..cast.parts.len()).map(|part| conductor.start(part)).collect();
        conductor.await_addresses();
        conductor
    }

    fn start(&mut self, part: usize) -> Player {
        let (name, lines) = (self.parts.len(), self.lines.0.clone());
        self.parts.push(part);
        self.network.enter(self.cast.parts[part].host);
        let mut command = run_again(TEST, &[]);
        command.env(PART, part.to_string()).env(NAME, name.to_string()).stdin(Stdio::piped());
        let mut process = command.spawn().unwrap();
        self.record.note(format_args!("member {name} plays part {part}, as process {}", process.id()));
        let output = BufReader::new(process.stdout.take().unwrap());
        thread::spawn(move || {
            let said =
                output.lines().map_while(Result::ok).filter_map(|line| Some(line.split_once(MARK)?.1.into()));
            said.map(Some).chain([None]).try_for_each(|line| lines.send((name, line)))
        });
        Player { name, process, address: None, stops: 0, progressed_at: Instant::now(), answer: None }
    }

    /// Runs acts that add up to this length.
    pub fn perform(&mut self, length: Duration) {
        let acts = length.div_duration_f64(LONGEST_ACT).ceil() as u32;
        (0..acts).for_each(|_| self.act(length / acts));
    }

    fn act(&mut self, length: Duration) {
        let (start, all) = (Instant::now(), 0..self.players.len());
        self.record.note("an act begins");
        self.is_talking = true;
        for part in all.clone() {
            self.players[part].progressed_at = start;
            all.clone().for_each(|peer| self.introduce(part, peer));
        }
        // A step that comes late puts the others off, so that the pauses between them hold.
        let mut last = (Duration::ZERO, start);
        for (at, step) in faults::draw(&mut self.fault_dice, self.cast, length, self.network.can_reset()) {
            self.listen_until(last.1 + (at - last.0));
            self.strike(step);
            last = (at, Instant::now());
        }
        self.listen_until(start + length);
        self.await_addresses();
        self.record.note("the act ends");
        self.ask_all("finish");
        self.is_talking = false;
        self.ask_all("sweep");
        self.judge_losses();
    }

    fn introduce(&mut self, part: usize, peer: usize) {
        let Player { name, address: Some(address), .. } = &self.players[peer] else { return };
        let order = format!("talk {name} {address} {}", self.dice.next());
        self.order(part, order);
    }

    fn order(&mut self, part: usize, order: impl Display) {
        // If it has died, the end of its output says so.
        let _ = self.players[part].process.stdin.as_mut().unwrap().write_all(format!("{order}\n").as_bytes());
    }

    fn strike(&mut self, step: Step) {
        self.record.note(format_args!("{step:?}"));
        match step {
            Step::Kill(part) => {
                self.players[part].process.kill().unwrap();
                self.players[part] = self.start(part);
                self.record.count_fault("kills");
            }
            Step::Stop(part) => {
                self.players[part].stops += 1;
                self.signal(part, Signal::STOP);
                self.record.count_fault("stops");
            }
            Step::Continue(part) => {
                self.players[part].stops = self.players[part].stops.saturating_sub(1);
                if self.players[part].stops == 0 {
                    self.signal(part, Signal::CONT);
                }
            }
            Step::Reset(host, rails) => {
                self.network.reset(host, rails);
                self.record.count_fault("resets");
            }
            Step::Cut(cut) => {
                self.cut_at = Instant::now();
                self.network.cut(&cut);
            }
            Step::Mend(cut) => {
                self.network.mend(&cut);
                let is_long = self.cut_at.elapsed() > HARMLESS;
                self.record.count_fault(match (is_long, cut.rails.len()) {
                    (false, _) => "short cuts",
                    (true, 1) => "long cuts of one rail",
                    (true, _) => "long cuts of both rails",
                });
                self.long_cuts.extend(is_long.then_some((self.cut_at, cut)));
            }
        }
    }

    fn signal(&self, part: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.players[part].process), signal).unwrap();
    }

    fn listen_until(&mut self, deadline: Instant) {
        while Instant::now() < deadline {
            self.listen(deadline);
        }
    }

    fn await_all(&mut self, what: &str, is_done: fn(&Player) -> bool) {
        let deadline = Instant::now() + STEP_TIMEOUT + SETTLING;
        while let Some(late) = self.players.iter().find(|player| !is_done(player)) {
            assert!(Instant::now() < deadline, "member {} hangs, and does not {what}", late.name);
            self.listen(deadline);
        }
    }

    fn await_addresses(&mut self) {
        self.await_all("start", |player| player.address.is_some());
    }

    fn ask_all(&mut self, order: &str) -> Vec<String> {
        (0..self.players.len()).for_each(|part| self.order(part, order));
        self.await_all(order, |player| player.answer.is_some());
        self.players.iter_mut().filter_map(|player| player.answer.take()).collect()
    }

    /// Takes one line, if one comes in time.
    fn listen(&mut self, deadline: Instant) {
        // A member's own watchdog can say more, so it goes first.
        let is_stuck = |player: &&Player| player.progressed_at.elapsed() > STEP_TIMEOUT + SETTLING;
        if let Some(stuck) = self.players.iter().find(is_stuck).filter(|_| self.is_talking) {
            panic!("member {} makes no progress", stuck.name);
        }
        let Ok((name, line)) = self.lines.1.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        else {
            return;
        };
        let part = self.parts[name];
        let is_alive = self.players[part].name == name;
        let Some(line) = line else {
            assert!(
                !is_alive,
                "member {name} has failed, with {}",
                self.players[part].process.wait().unwrap()
            );
            return;
        };
        match line.split_once(' ').unwrap_or((&line, "")) {
            ("ready", address) if is_alive => self.welcome(part, address),
            ("done", answer) => self.players[part].answer = Some(answer.into()),
            ("did", report) => self.credit(part, report),
            ("lost", report) => self.hear_of_loss(name, report),
            _ => self.record.note(format_args!("member {name}: {line}")),
        }
    }

    fn welcome(&mut self, part: usize, address: &str) {
        self.players[part].address = Some(address.into());
        for peer in 0..self.players.len() {
            if self.is_talking && self.players[peer].address.is_some() {
                self.introduce(part, peer);
                if peer != part {
                    self.introduce(peer, part);
                }
            }
        }
    }

    fn credit(&mut self, part: usize, report: &str) {
        let [peer, transport, rails, operations, bytes] = report.split(' ').collect::<Vec<_>>()[..] else {
            panic!("a broken report: {report}")
        };
        let pair = [part, self.parts[peer.parse::<usize>().unwrap()]].map(|part| &self.cast.parts[part]);
        let mut route = transport.to_owned();
        if rails != "1" {
            route += &format!(", {rails} rails");
        }
        if ["tcp", "udp"].contains(&transport)
            && pair[0].host != pair[1].host
            && pair.iter().any(|part| part.encrypt != "0")
        {
            route += ", encrypted";
        }
        self.record.count_traffic(route, operations.parse().unwrap(), bytes.parse().unwrap());
        self.players[part].progressed_at = Instant::now();
    }

    fn hear_of_loss(&mut self, name: usize, report: &str) {
        let (peer, error) = report.split_once(' ').unwrap();
        let peer: usize = peer.parse().unwrap();
        let parts = [name, peer].map(|name| self.parts[name]);
        if self.players[parts[1]].name != peer {
            return self.record.count_fault("conversations ended by a kill");
        }
        let text = format!("member {name} lost member {peer}: {error}");
        self.record.note(&text);
        self.losses.push(Loss { at: Instant::now(), parts, text });
    }

    fn judge_losses(&mut self) {
        let long_cuts = mem::take(&mut self.long_cuts);
        for Loss { at, parts, text } in mem::take(&mut self.losses) {
            let pair = parts.map(|part| &self.cast.parts[part]);
            let is_explained = parts[0] != parts[1]
                && long_cuts.iter().any(|(since, cut)| *since < at && self.separates(cut, pair));
            assert!(is_explained, "it was neither killed nor cut off for long, but {text}");
            self.record.count_fault("conversations ended by a long cut");
        }
    }

    fn separates(&self, cut: &Cut, pair: [&Part; 2]) -> bool {
        let is_local = pair[0].host == pair[1].host && self.network.has_local_paths();
        let takes_all_rails = |part: &&Part| part.rails().all(|rail| cut.rails.contains(&rail));
        !is_local && pair.iter().any(|part| part.host == cut.host) && pair.iter().any(takes_all_rails)
    }

    /// The long-lived members' footprints, by part.
    fn measure(&mut self) -> BTreeMap<usize, Footprint> {
        self.listen_until(Instant::now() + Duration::from_millis(300));
        let footprints = self.ask_all("measure").into_iter().map(|text| Footprint::from_text(&text));
        footprints.enumerate().filter(|&(part, _)| !self.cast.parts[part].is_mortal).collect()
    }

    pub fn baseline(&mut self) -> Footprints {
        let connected = self.measure();
        self.ask_all("part");
        // A socket that is still closing would leave room for one that leaks.
        self.listen_until(Instant::now() + Duration::from_secs(1));
        Footprints { connected, alone: self.measure() }
    }

    /// Measures again until nothing has grown, or the members have had their time.
    fn settle(
        &mut self,
        before: &BTreeMap<usize, Footprint>,
        slack: Footprint,
    ) -> BTreeMap<usize, Footprint> {
        let deadline = Instant::now() + SETTLING;
        loop {
            let after = self.measure();
            let has_grown = after.iter().any(|(part, now)| now.growth_since(before[part], slack).is_some());
            if !has_grown || Instant::now() > deadline {
                return after;
            }
        }
    }

    /// Measures once more, prints the summary, and fails if anything has grown or a route has carried nothing.
    pub fn conclude(mut self, before: &Footprints) {
        let connected = self.settle(&before.connected, Footprint::SLACK_CONNECTED);
        self.ask_all("part");
        let alone = self.settle(&before.alone, Footprint::SLACK_ALONE);
        self.record.conclude(self.cast, before, &Footprints { connected, alone });
    }
}
