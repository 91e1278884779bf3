//! One process of the soak. It takes the conductor's orders on its input, and reports on its output.

use std::{
    collections::{HashMap, HashSet},
    fmt::Display,
    io, mem, panic, process,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use lanewire::{Active, Address, Context, Endpoint, Error, ErrorKind, Filter, Result, Worker};
use tokio::{runtime, task::JoinHandle, time::sleep};

use super::{
    cast::{Part, Style},
    conversation::{CHANNELS, Conversation},
    data::{Random, assert_pattern, pattern},
    footprint::Footprint,
    handle::{Handle, Plain},
    setting, usage,
};
use crate::defaults;

/// The variables that make a process a member: its index in the cast, and a name that no other has had.
pub const PART: &str = "SOAK_PART";
pub const NAME: &str = "SOAK_NAME";
/// Tells a member's words from those of the test runner.
pub const MARK: &str = "member says: ";

/// Opens a conversation. Its arguments are the conversation's seed, its rounds and the caller's name.
const HELLO: u16 = 1;
/// Its arguments are the conversation's seed, the message's number, its length and that of the reply.
pub const NUMBERED: u16 = 2;
/// A worker remembers why this many of its last peers ended.
const REMEMBERED: usize = 64;
/// More operations than a member has under way at once.
const BUSIEST: usize = 300;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

static MEMBER: OnceLock<Member> = OnceLock::new();

pub struct Member {
    pub handle: Handle,
    pub context: Context,
    name: u64,
    runtime: runtime::Runtime,
    load: f64,
    /// The processor time that was used by some moment, from which the pace is reckoned.
    pace: Mutex<(Duration, Instant)>,
    is_finishing: AtomicBool,
    act: Mutex<Act>,
}

/// What is kept until the next rest.
#[derive(Default)]
struct Act {
    responders: Vec<JoinHandle<()>>,
    /// The number of the next active message, by conversation.
    next_active: HashMap<u64, u64>,
    failed_conversations: HashSet<u64>,
    lost_peers: HashSet<Endpoint>,
}

pub fn say(words: impl Display) {
    println!("{MARK}{}", words.to_string().replace('\n', " "));
}

fn member() -> &'static Member {
    MEMBER.wait()
}

pub fn play(part: &Part, load: f64) {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(1);
    }));
    let member = MEMBER.get_or_init(|| Member::new(part, load));
    if let Handle::Plain(plain) = &member.handle {
        member.runtime.spawn(plain.run());
    }
    say(format_args!("ready {}", member.handle.with(|worker| Ok(worker.address())).unwrap()));

    let (mut peers, mut initiators, mut strangers) = (HashSet::new(), Vec::new(), Vec::new());
    for order in io::stdin().lines().map(|line| line.unwrap()) {
        match order.split(' ').collect::<Vec<_>>()[..] {
            ["talk", name, address, seed] => {
                let peer = member.connect(&address.parse().unwrap());
                let talk = member.talk(peer, name.parse().unwrap(), Random(seed.parse().unwrap()));
                peers.insert(peer);
                initiators.push(member.runtime.spawn(talk));
                continue;
            }
            ["finish"] => {
                member.is_finishing.store(true, Relaxed);
                member.join(mem::take(&mut initiators));
                member.is_finishing.store(false, Relaxed);
            }
            ["sweep"] => member.sweep().iter().for_each(|lost| _ = peers.remove(lost)),
            ["part"] => {
                mem::take(&mut peers).into_iter().for_each(|peer| member.disconnect(peer));
            }
            ["measure"] => {
                member.crowd_out_ended_peers(&mut strangers);
                member.handle.with(fill_pools).unwrap();
                // A shared worker leaves it to its driver to free the dropped requests.
                thread::sleep(Duration::from_millis(200));
                say(format_args!("done {}", Footprint::of_this_process().to_text()));
                continue;
            }
            _ => panic!("an unknown order: {order}"),
        }
        say("done");
    }
}

/// A worker keeps blocks from its busiest moment for reuse. With as many at each measurement, they hide no leak.
fn fill_pools(worker: &mut Worker) -> Result<()> {
    let start = |worker: &mut Worker| -> Vec<_> {
        (0..BUSIEST).map(|_| worker.start_recv(Filter::any(), Vec::<u8>::new())).collect()
    };
    drop(start(worker));
    for receive in start(worker) {
        worker.cancel(&receive);
        worker.wait(receive).unwrap_err();
    }
    Ok(())
}

fn assert_is_a_loss(error: &Error, peer: Option<Endpoint>) {
    let is_a_loss = matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Unreachable);
    assert!(is_a_loss && peer.is_some() && error.peer() == peer, "towards {peer:?}: {error:?}");
}

impl Member {
    fn new(part: &Part, load: f64) -> Self {
        let settings =
            defaults().transports(part.transports).devices(part.devices).set("encrypt", part.encrypt);
        let context = settings.spin(Duration::from_micros(20)).build().unwrap();
        let mut worker = context.worker().unwrap();
        worker.on_error(|error| assert_is_a_loss(error, error.peer()));
        worker.on_lane_change(|change| say(format_args!("lane {change}")));
        let threads = if part.style == Style::Plain { 1 } else { 2 };
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build().unwrap();
        Self {
            handle: Self::serve(worker, part.style, &runtime),
            context,
            name: setting(NAME).unwrap(),
            runtime,
            load,
            pace: Mutex::new((usage::processor_time_of_process(), Instant::now())),
            is_finishing: AtomicBool::new(false),
            act: Mutex::default(),
        }
    }

    /// A reply fails if its caller has gone, which the conversations with that peer report.
    fn serve(mut worker: Worker, style: Style, runtime: &runtime::Runtime) -> Handle {
        if style == Style::Plain {
            for id in [HELLO, NUMBERED] {
                worker.on_message(id, move |message| {
                    let reply = member().answer(id, message.source(), message.args(), message.payload());
                    let _ = message.expects_reply().then(|| message.reply(message.args(), &reply));
                });
            }
            return Handle::Plain(Box::new(Plain::new(worker)));
        }
        let (shared, driver) = worker.share().unwrap();
        for id in [HELLO, NUMBERED] {
            let inbox = shared.serve(id).unwrap();
            runtime.spawn(async move {
                loop {
                    let message = inbox.recv().await.unwrap();
                    let reply = member().answer(id, message.source(), message.args(), message.payload());
                    drop(message.expects_reply().then(|| message.reply_from(message.args(), reply)));
                }
            });
        }
        if style == Style::SharedOnTokio {
            runtime.spawn(driver.on_tokio());
        } else {
            driver.spawn_thread().unwrap();
        }
        Handle::Shared(shared)
    }

    fn answer(&'static self, handler: u16, source: Endpoint, args: &[u64], payload: &[u8]) -> Vec<u8> {
        let mut act = self.act.lock().unwrap();
        match (handler, args) {
            (HELLO, &[seed, rounds, name]) => {
                assert!(act.next_active.insert(seed, 0).is_none(), "a call was repeated");
                act.responders.push(self.runtime.spawn(async move {
                    let outcome = Conversation::new(self, source, name, seed, false).hold(rounds).await;
                    outcome.unwrap_or_else(|error| self.report_loss(source, name, seed, &error));
                }));
                Vec::new()
            }
            (NUMBERED, &[seed, number, len, reply_len]) => {
                let next = act.next_active.get_mut(&seed).expect("an active message outlived its act");
                assert_eq!(mem::replace(next, number + 1), number, "an active message was lost or repeated");
                assert_pattern(payload, seed ^ number, len as usize);
                pattern(!seed ^ number, reply_len as usize)
            }
            _ => panic!("handler {handler} got the arguments {args:?}"),
        }
    }

    /// Starts one conversation after another, until the peer is lost or the act ends. The last one begins after
    /// all faults have been mended, so no loss is left to be noticed in the next act.
    async fn talk(&'static self, peer: Endpoint, name: u64, mut random: Random) {
        loop {
            let is_last = self.is_finishing.load(Relaxed);
            let (seed, rounds) = (random.next(), if is_last { 1 } else { 1 + random.below(6) as u64 });
            let mut conversation = Conversation::new(self, peer, name, seed, true);
            let hello =
                self.handle.call(peer, Active::handler(HELLO).args(&[seed, rounds, self.name]), vec![]);
            let outcome = match conversation.end("the opening call", hello).await {
                Ok(_) => conversation.hold(rounds).await,
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                return self.report_loss(peer, name, seed, &error);
            }
            if is_last {
                return;
            }
        }
    }

    fn report_loss(&self, peer: Endpoint, name: u64, seed: u64, error: &Error) {
        say(format_args!("lost {name} {error:?}"));
        assert_is_a_loss(error, Some(peer));
        let mut act = self.act.lock().unwrap();
        act.failed_conversations.insert(seed);
        act.lost_peers.insert(peer);
    }

    /// Waits while the process has used more than its share of a core. Idle time is saved up for a second only.
    pub async fn keep_pace(&self, random: &mut Random) {
        let is_ahead = || {
            let (mut pace, used) = (self.pace.lock().unwrap(), usage::processor_time_of_process());
            let due = pace.1 + used.saturating_sub(pace.0).div_f64(self.load);
            let now = Instant::now();
            *pace = (used, due.clamp(now - Duration::from_secs(1), now + Duration::from_secs(1)));
            due > now
        };
        // On a slow machine, answering the others alone may take more than the share.
        let deadline = Instant::now() + LONGEST_PAUSE;
        while is_ahead() && Instant::now() < deadline && !self.is_finishing.load(Relaxed) {
            sleep(Duration::from_millis(20 + random.below(200) as u64)).await;
        }
    }

    fn connect(&self, address: &Address) -> Endpoint {
        self.handle.with(|worker| worker.connect(address)).unwrap()
    }

    fn disconnect(&self, peer: Endpoint) {
        self.runtime.block_on(self.handle.disconnect(peer)).unwrap();
    }

    fn join(&self, tasks: Vec<JoinHandle<()>>) {
        tasks.into_iter().for_each(|task| self.runtime.block_on(task).unwrap());
    }

    /// Checks that only failed conversations have left messages, and releases the peers that were lost.
    fn sweep(&self) -> HashSet<Endpoint> {
        let responders = mem::take(&mut self.act.lock().unwrap().responders);
        self.join(responders);
        let failed = mem::take(&mut self.act.lock().unwrap().failed_conversations);
        let take_leftovers = |worker: &mut Worker| -> Result<()> {
            for channel in CHANNELS {
                while let Some(claim) = worker.try_claim(Filter::any().channel(channel))? {
                    assert!(
                        failed.contains(&claim.status().tag()),
                        "a message too many: {:?}",
                        claim.status()
                    );
                    // Its payload may have gone with its sender.
                    let _ = worker.recv_claimed_payload(claim);
                }
            }
            let stats = worker.stats()?;
            assert_eq!((stats.unmatched_messages, stats.posted_receives), (0, 0), "{stats:?}");
            Ok(())
        };
        self.handle.with(take_leftovers).unwrap();
        let lost = mem::take(&mut *self.act.lock().unwrap()).lost_peers;
        for &peer in &lost {
            // It says so if sends were lost with the peer.
            let outcome = self.runtime.block_on(self.handle.disconnect(peer));
            outcome.unwrap_or_else(|error| assert_is_a_loss(&error, Some(peer)));
        }
        lost
    }

    /// Fills the worker's memory of ended peers with the same ones each time, so that it hides no leak.
    fn crowd_out_ended_peers(&self, strangers: &mut Vec<Address>) {
        if strangers.is_empty() {
            let context = defaults().transports("shm").build().unwrap();
            strangers.resize_with(REMEMBERED, || context.worker().unwrap().address());
        }
        strangers.iter().for_each(|address| self.disconnect(self.connect(address)));
    }
}
