//! The workers in words.

use std::collections::BTreeSet;

use super::{
    findings::stuck_waits,
    view::{JOIN, State, Wait, Worker},
};
use crate::output::table;

/// The most rows of one kind for a worker, and the most names in a sentence. The JSON has more.
const MAX_ROWS: usize = 8;

pub fn list(items: &[String], separator: &str) -> String {
    let more =
        items.len().checked_sub(MAX_ROWS).filter(|&more| more != 0).map(|more| format!("and {more} more"));
    items.iter().take(MAX_ROWS).cloned().chain(more).collect::<Vec<_>>().join(separator)
}

fn on_channel(channel: u64) -> String {
    if channel == 0 { String::new() } else { format!(" on channel {channel}") }
}

pub fn operation(wait: &Wait) -> String {
    let (name, group) = (
        &wait.operation,
        wait.group.filter(|&id| id > 1).map_or(String::new(), |id| format!(" of group {id:x}")),
    );
    let mask =
        if wait.mask == u64::MAX { String::new() } else { format!(" under the mask {:#x}", wait.mask) };
    let channel = on_channel(wait.channel);
    match (wait.number, wait.tag) {
        (Some(number), _) => format!("{name} (collective {number}{group})"),
        (_, Some(tag)) => format!("{name} (tag {tag}{mask}{channel})"),
        _ if wait.group.is_some() => format!("an MPI collective{channel}"),
        _ => format!("{name}{channel}"),
    }
}

pub fn awaited(wait: &Wait) -> String {
    let labels: Vec<_> = wait.peers.iter().map(|peer| peer.label.clone()).collect();
    match labels[..] {
        [] if wait.operation == JOIN => "the other ranks".into(),
        [] => "any peer".into(),
        _ => list(&labels, ", "),
    }
}

pub fn state(worker: &Worker) -> &'static str {
    match worker.state {
        State::Waiting => "waiting",
        State::Computing => "computing",
        State::Joining => "joining",
        State::Stopped => "stopped",
        State::Unresponsive => "unresponsive",
    }
}

/// Each finding once.
pub fn findings(workers: &[Worker]) -> Vec<&str> {
    let mut seen = std::collections::HashSet::new();
    workers.iter().flat_map(|it| &it.findings).map(|it| &*it.text).filter(|text| seen.insert(*text)).collect()
}

fn section(title: &str, count: u64, rows: impl Iterator<Item = String>) -> impl Iterator<Item = Vec<String>> {
    let more =
        count.checked_sub(MAX_ROWS as u64).filter(|&more| more != 0).map(|more| format!("and {more} more"));
    rows.take(MAX_ROWS)
        .chain(more)
        .enumerate()
        .map(move |(at, row)| vec![String::new(), if at == 0 { title } else { "" }.into(), row])
}

fn describe_worker(worker: &Worker) -> String {
    // Receives from any source tell the least.
    let (open, directed): (Vec<_>, Vec<_>) = worker.waits.iter().partition(|wait| wait.peers.is_empty());
    let waits = directed
        .into_iter()
        .chain(open)
        .map(|wait| format!("{} for {}, since {:.1} s", operation(wait), awaited(wait), wait.seconds));
    let unmatched = worker.unmatched.iter().map(|it| {
        let what = it.tag.map_or("a collective's message".into(), |tag| format!("tag {tag}"));
        format!("{what}{} from {}, {} bytes", on_channel(it.channel), it.peer.label, it.bytes)
    });
    let lanes = worker.lanes.iter().map(|lane| {
        let to = lane.peer.as_ref().map_or("peers that have gone", |peer| &peer.label);
        let way = |way| {
            format!(
                "{way} {} messages of {} bytes",
                lane.count(&format!("messages_{way}")),
                lane.count(&format!("bytes_{way}"))
            )
        };
        let down = if lane.up || lane.peer.is_none() { "" } else { ", down" };
        format!("{} to {to}{down}: {}, {}", lane.name, way("sent"), way("received"))
    });
    let groups = worker.groups.iter().filter(|it| it.started != 0).map(|it| {
        let (failed, last) = (if it.failed { ", failed" } else { "" }, it.last_collectives.join(", "));
        format!(
            "{:x}, as rank {} of {}{failed}: {} collectives, lately {last}",
            it.id, it.rank, it.size, it.started
        )
    });
    let events = worker.events.iter().rev().map(|it| format!("{:.1} s ago: {}", it.seconds_ago, it.text));
    let rows = section("waits", worker.wait_count, waits)
        .chain(section("unmatched", worker.unmatched_count, unmatched))
        .chain(section("lanes", worker.lanes.len() as u64, lanes))
        .chain(section("groups", groups.clone().count() as u64, groups))
        .chain(section("events", 0, events));
    let head = format!("{}: {}", format!("{} {}", worker.label, worker.program).trim_end(), state(worker));
    format!("{head}\n{}", table(&rows.collect::<Vec<_>>(), |_| false)).trim_end().into()
}

pub fn describe(workers: &[Worker]) -> String {
    let verdict = match &findings(workers)[..] {
        _ if workers.is_empty() => "No process of this user has a worker of Lanewire here.".into(),
        [] => "Nothing here shows a fault.".into(),
        found => format!("What looks wrong:\n  {}", found.join("\n  ")),
    };
    let unseen =
        stuck_waits(workers).into_iter().flat_map(|it| &it.1.peers).filter(|peer| peer.process.is_none());
    let unseen = Vec::from_iter(unseen.map(|peer| peer.label.clone()).collect::<BTreeSet<_>>());
    let hint = format!(
        "Awaited, but not examined: {}. `--job` reaches the ranks on other hosts.",
        list(&unseen, ", ")
    );
    workers
        .iter()
        .map(describe_worker)
        .chain([verdict])
        .chain((!unseen.is_empty()).then_some(hint))
        .collect::<Vec<_>>()
        .join("\n\n")
}
