//! `lanewire top`: the live view in a terminal.

use std::{
    collections::HashMap,
    io::{self, IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr},
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};

use super::{
    gather, look, text,
    view::{Lane, Worker},
};
use crate::output::{figure, table};

#[derive(clap::Args)]
pub struct Options {
    /// The seconds between two views, from 0.1 to 3600
    #[arg(long, value_name = "SECONDS", default_value_t = 1.0)]
    interval: f64,
}

/// Messages sent and received, and then their bytes.
type Counts = [f64; 4];
/// By worker, peer and lane.
type Totals = HashMap<(String, u64, String), Counts>;

const RATES: [&str; 4] = ["OUT msg/s", "IN msg/s", "OUT MB/s", "IN MB/s"];

/// The terminal's other screen, without echo. Dropping it puts the terminal back.
struct Screen(Termios);

impl Screen {
    fn open() -> Result<Self> {
        let (screen, mut quiet) = tcgetattr(io::stdin()).map(|before| (Self(before.clone()), before))?;
        // Ctrl-C becomes a key, and Ctrl-Z cannot leave the terminal in this state.
        quiet.local_modes -= LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG;
        tcsetattr(io::stdin(), OptionalActions::Now, &quiet)?;
        write!(io::stdout(), "\x1b[?1049h\x1b[?25l\x1b[?7l")?;
        Ok(screen)
    }

    fn size(&self) -> (usize, usize) {
        let size = tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row != 0 && size.ws_col != 0);
        size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()))
    }

    fn show(&self, lines: &[String]) -> io::Result<()> {
        let (rows, columns) = self.size();
        let clipped = lines
            .iter()
            .take(rows)
            .map(|line| format!("\x1b[2K{}", line.chars().take(columns).collect::<String>()));
        write!(io::stdout(), "\x1b[H\x1b[J{}", clipped.collect::<Vec<_>>().join("\n"))?;
        io::stdout().flush()
    }

    /// Waits for a key or a signal, and says whether the user wants to leave.
    fn wait(&self, time: Duration) -> bool {
        let (input, mut keys) = (io::stdin(), [0; 64]);
        let is_ready =
            poll(&mut [PollFd::new(&input, PollFlags::IN)], Timespec::try_from(time).ok().as_ref()) == Ok(1);
        is_ready
            && rustix::io::read(&input, &mut keys)
                .ok()
                .is_none_or(|count| count == 0 || keys.iter().any(|key| b"qQ\x03\x04".contains(key)))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(io::stdout(), "\x1b[?7h\x1b[?25h\x1b[?1049l").and_then(|()| io::stdout().flush());
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Each open lane's rates since the `earlier` totals, which it replaces.
fn rates<'a>(
    workers: &'a [Worker],
    earlier: &mut Totals,
    seconds: f64,
) -> Vec<(&'a Worker, &'a Lane, Counts)> {
    let (before, mut rates) = (std::mem::take(earlier), Vec::new());
    for (worker, lane) in workers.iter().flat_map(|it| it.lanes.iter().map(move |lane| (it, lane))) {
        let Some(peer) = lane.peer_worker else { continue };
        // Only the wire's counts tell how several network lanes share a peer's bytes.
        let bytes = |way| {
            lane.count(&format!("wire_{way}")).max(if lane.count("wire_sent") == 0 {
                lane.count(&format!("bytes_{way}"))
            } else {
                0
            })
        };
        let now = [
            lane.count("messages_sent") as f64,
            lane.count("messages_received") as f64,
            bytes("sent") as f64 / 1e6,
            bytes("received") as f64 / 1e6,
        ];
        let key = (worker.worker.clone(), peer, lane.name.clone());
        let then = before.get(&key).unwrap_or(&now);
        rates.push((worker, lane, [0, 1, 2, 3].map(|at| (now[at] - then[at]).max(0.0) / seconds)));
        earlier.insert(key, now);
    }
    rates
}

/// The rows of a table that fit into `height` lines, after a blank one.
fn fit(head: &[&str], rows: Vec<Vec<String>>, height: usize, numbers: std::ops::Range<usize>) -> Vec<String> {
    let shown = if rows.len() + 2 <= height { rows.len() } else { height.saturating_sub(3) };
    let more = (shown < rows.len()).then(|| format!("and {} more", rows.len() - shown));
    let rows: Vec<_> = [head.iter().map(|&it| it.into()).collect()]
        .into_iter()
        .chain(rows.into_iter().take(shown))
        .collect();
    let table = table(&rows, |column| numbers.contains(&column));
    [""].into_iter().chain(table.lines()).map(str::to_owned).chain(more).collect()
}

fn view(
    workers: &[Worker],
    rates: &[(&Worker, &Lane, Counts)],
    (height, width): (usize, usize),
) -> Vec<String> {
    let cells = |rates: Counts| rates.map(|rate| if rate < 0.0005 { "0".into() } else { figure(rate) });
    let rank = |rank: Option<u32>| rank.map_or("-".into(), |rank| rank.to_string());
    let firsts: Vec<_> =
        workers.iter().enumerate().filter(|(index, it)| it.process == *index).map(|it| it.1).collect();
    let processes = firsts.iter().map(|first| {
        let own = rates.iter().filter(|it| it.0.process == first.process);
        let sums = own.fold([0.0; 4], |sums, it| [0, 1, 2, 3].map(|at| sums[at] + it.2[at]));
        let head =
            [first.program.clone(), text::state(first).into(), first.pid.to_string(), rank(first.rank)];
        head.into_iter().chain(cells(sums)).collect()
    });
    let mut busiest: Vec<_> = rates.iter().collect();
    busiest.sort_by(|one, other| (other.2[2] + other.2[3]).total_cmp(&(one.2[2] + one.2[3])));
    let lanes = busiest.into_iter().map(|(worker, lane, rates)| {
        let peer =
            lane.peer.as_ref().map(|it| it.rank.map_or(it.label.clone(), |rank| format!("rank {rank}")));
        let name = format!("{}{}", lane.name, if lane.up { "" } else { " (down)" });
        [name, peer.unwrap_or_default(), worker.pid.to_string(), rank(worker.rank)]
            .into_iter()
            .chain(cells(*rates))
            .collect()
    });
    let mut oldest: Vec<_> = workers.iter().filter_map(|it| Some((it, it.waits.first()?))).collect();
    oldest.sort_by(|one, other| other.1.seconds.total_cmp(&one.1.seconds));
    let waits = oldest.into_iter().map(|(worker, wait)| {
        vec![
            worker.pid.to_string(),
            rank(worker.rank),
            format!("{:.1}", wait.seconds),
            text::operation(wait),
            text::awaited(wait),
        ]
    });
    let mut lines =
        vec![format!("lanewire top: {} processes, {} workers. q quits.", firsts.len(), workers.len())];
    for text in text::findings(workers) {
        let letters: Vec<_> = text.chars().collect();
        let parts = letters.chunks(width.max(3) - 2).enumerate();
        lines
            .extend(parts.map(|(at, part)| {
                format!("{} {}", if at == 0 { '!' } else { ' ' }, String::from_iter(part))
            }));
    }
    lines.truncate(1 + height / 5);
    let left = |lines: &Vec<String>| height.saturating_sub(lines.len());
    lines.extend(fit(
        &[["PROGRAM", "STATE", "PID", "RANK"], RATES].concat(),
        processes.collect(),
        left(&lines) * 2 / 5,
        2..8,
    ));
    lines.extend(fit(
        &["PID", "RANK", "SECONDS", "WAITS IN", "FOR"],
        waits.collect(),
        left(&lines) / 2,
        0..3,
    ));
    lines.extend(fit(
        &[["LANE", "PEER", "PID", "RANK"], RATES].concat(),
        lanes.collect(),
        left(&lines),
        2..8,
    ));
    lines
}

pub fn run(options: &Options) -> Result<()> {
    ensure!((0.1..=3600.0).contains(&options.interval), "--interval must be from 0.1 to 3600 seconds");
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "top needs a terminal; use `lanewire status` or `lanewire metrics --once`"
    );
    let must_end = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, must_end.clone())?;
    }
    // It ends the wait, so that the view is drawn again at the new size.
    signal_hook::flag::register(SIGWINCH, Arc::default())?;
    let (screen, mut totals, mut last) = (Screen::open()?, Totals::new(), Instant::now());
    while !must_end.load(Ordering::Relaxed) {
        let (now, workers) = (Instant::now(), look(gather::host()?));
        let rates =
            rates(&workers, &mut totals, (now - std::mem::replace(&mut last, now)).as_secs_f64().max(1e-3));
        screen.show(&view(&workers, &rates, screen.size()))?;
        if must_end.load(Ordering::Relaxed) || screen.wait(Duration::from_secs_f64(options.interval)) {
            break;
        }
    }
    Ok(())
}
