//! `lanewire metrics`: this host's counters in Prometheus's text format.

use std::{collections::BTreeMap, fmt::Write};

use anyhow::{Result, anyhow};
use tiny_http::{Header, Response, Server};

use super::{gather, look, view::Worker};
use crate::output;

#[derive(clap::Args)]
pub struct Options {
    /// Where to serve /metrics. Whoever can connect there can read the counters
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9464")]
    listen: String,
    /// Print the counters once instead, as for node_exporter's textfile collector
    #[arg(long, conflicts_with = "listen")]
    once: bool,
}

type Measure = fn(&Worker) -> f64;

/// The name, the help text and the value of each metric of a worker.
const OF_WORKERS: [(&str, &str, Measure); 9] = [
    ("peers", "Peers that are connected.", |it| {
        it.peers.iter().filter(|peer| peer.outage.is_none()).count() as f64
    }),
    ("lanes_down", "Lanes to connected peers that are down.", |it| {
        it.lanes.iter().filter(|lane| lane.peer.is_some() && !lane.up).count() as f64
    }),
    ("waits", "Operations that have not ended.", |it| it.wait_count as f64),
    ("quiet_seconds", "The time since an operation last began or ended.", |it| it.quiet_seconds),
    ("oldest_wait_seconds", "The age of the oldest operation.", |it| {
        it.waits.first().map_or(0.0, |wait| wait.seconds)
    }),
    ("unmatched_messages", "Messages that wait for a receive.", |it| it.unmatched_count as f64),
    ("unmatched_bytes", "The memory that those take.", |it| it.unmatched_bytes as f64),
    ("strangers_total", "Connections that did not prove the secret.", |it| it.strangers as f64),
    ("dropped_packets_total", "Stray, stale, repeated and forged packets.", |it| it.dropped_packets as f64),
];

/// Each counter of a lane, with its metric's name and help text.
const OF_LANES: [(&str, &str, &str); 11] = [
    ("messages_sent", "sent_messages_total", "Messages sent."),
    ("bytes_sent", "sent_bytes_total", "Payload bytes sent."),
    ("messages_received", "received_messages_total", "Messages received."),
    ("bytes_received", "received_bytes_total", "Payload bytes received."),
    ("wire_sent", "wire_sent_bytes_total", "Bytes that a network lane was given."),
    ("wire_received", "wire_received_bytes_total", "Bytes that came on a network lane."),
    ("rendezvous", "rendezvous_total", "Messages whose payload waited for the receiver."),
    ("single_copies", "single_copies_total", "Messages that were received with one copy."),
    ("reconnects", "reconnects_total", "Broken connections that were replaced."),
    ("lost_packets", "lost_packets_total", "UDP packets that were sent again."),
    ("failures", "lane_failures_total", "Times that a lane has gone down."),
];

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn exposition() -> Result<String> {
    let (workers, mut text) = (look(gather::host()?), String::new());
    let of_process = |it: &Worker| {
        let rank = it.rank.map(|rank| rank.to_string()).unwrap_or_default();
        [label("pid", &it.pid.to_string()), label("program", &it.program), label("rank", &rank)].join(",")
    };
    let labels = |it: &Worker| format!("{},{}", of_process(it), label("worker", &it.worker));
    let mut metric = |name: &str, help: &str, samples: &mut dyn Iterator<Item = (String, f64)>| {
        // Peers are summed, as a series for each would swamp the server in a large job.
        let mut sums = BTreeMap::<_, f64>::new();
        samples.for_each(|(labels, value)| *sums.entry(labels).or_default() += value);
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(text, "# HELP lanewire_{name} {help}\n# TYPE lanewire_{name} {kind}")?;
        sums.iter().try_for_each(|(labels, value)| writeln!(text, "lanewire_{name}{{{labels}}} {value}"))
    };
    let answered = || workers.iter().filter(|it| it.state.has_answered());
    metric(
        "up",
        "Whether all workers of the process have answered.",
        &mut workers.iter().enumerate().filter(|(index, it)| it.process == *index).map(|(_, first)| {
            let is_up = workers.iter().all(|it| it.process != first.process || it.state.has_answered());
            (of_process(first), is_up.into())
        }),
    )?;
    let findings = workers.iter().flat_map(|it| it.findings.iter().map(move |finding| (it, finding.kind)));
    let mut findings = findings.map(|(it, kind)| (format!("{},{}", labels(it), label("kind", kind)), 1.0));
    metric("findings", "What lanewire status finds wrong.", &mut findings)?;
    for (name, help, measure) in OF_WORKERS {
        metric(name, help, &mut answered().map(|it| (labels(it), measure(it))))?;
    }
    for (counter, name, help) in OF_LANES {
        let lanes = answered().flat_map(|it| it.lanes.iter().map(move |lane| (it, lane)));
        metric(
            name,
            help,
            &mut lanes.map(|(it, lane)| {
                (format!("{},{}", labels(it), label("lane", &lane.name)), lane.count(counter) as f64)
            }),
        )?;
    }
    Ok(text)
}

pub fn run(options: &Options) -> Result<()> {
    if options.once {
        return output::print(exposition()?.trim_end());
    }
    let server = Server::http(options.listen.trim())
        .map_err(|cause| anyhow!("cannot listen on {:?}: {cause}", options.listen))?;
    output::note(format_args!("listening on {}", server.server_addr()));
    let format: Header =
        "Content-Type: text/plain; version=0.0.4; charset=utf-8".parse().expect("it is a header");
    loop {
        let request = server.recv()?;
        let (status, body) = match request.url().split('?').next() {
            Some("/metrics") => {
                exposition().map_or_else(|error| (500, format!("{error:#}\n")), |text| (200, text))
            }
            _ => (404, "The counters are at /metrics.\n".into()),
        };
        // A client that has gone concerns no other.
        let _ =
            request.respond(Response::from_string(body).with_status_code(status).with_header(format.clone()));
    }
}
