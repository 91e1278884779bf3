//! `lanewire ping`: whether, how and how quickly another host can be reached.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use lanewire::{Active, Context, ErrorKind, Worker};
use serde_json::json;

use crate::{
    arguments::{self, parse_size},
    output::{self, explanation_json, figure, note, print},
};

const ECHO: u16 = 1;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("side").required(true))]
#[command(after_help = "Both sides must have the same LANEWIRE_SECRET in their environment.")]
pub struct Options {
    /// Where `lanewire ping --listen` runs
    #[arg(value_name = "HOST:PORT", group = "side")]
    server: Option<String>,
    /// The same, spelt as for `bench`
    #[arg(long, value_name = "HOST:PORT", group = "side")]
    connect: Option<String>,
    /// Answer pings on this port until interrupted
    #[arg(long, value_name = "[ADDR:]PORT", group = "side")]
    listen: Option<String>,
    /// The number of round trips
    #[arg(short, long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    count: u32,
    /// The bytes in each ping
    #[arg(long, default_value = "8", value_parser = parse_size)]
    size: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let worker = Context::new()?.worker()?;
    match options.server.as_ref().or(options.connect.as_ref()) {
        Some(server) => ping(worker, server, options),
        None => answer(worker, options.listen.as_deref().unwrap_or_default()),
    }
}

fn answer(mut worker: Worker, host_port: &str) -> Result<()> {
    worker.on_message(ECHO, |message| message.reply(&[], message.payload()).unwrap_or_else(note));
    worker.on_error(|error| note(error));
    arguments::listen(&mut worker, host_port)?;
    loop {
        let client = worker.accept()?;
        // A quick client may have left already.
        if let Ok(explanation) = worker.explain(client) {
            note(format_args!("answering {}", explanation.peer));
        }
    }
}

fn ping(mut worker: Worker, server: &str, options: &Options) -> Result<()> {
    let payload = arguments::buffer(options.size, options.size.saturating_mul(2))?;
    let peer = worker.dial(server)?;
    let round_trip = |_| {
        let start = Instant::now();
        let reply = match worker.call(peer, Active::handler(ECHO).timeout(REPLY_TIMEOUT), &payload) {
            Err(error) if error.kind() == ErrorKind::Rejected => Err(error)
                .with_context(|| format!("{server} does not answer as `lanewire ping --listen` does"))?,
            reply => reply?,
        };
        let microseconds = start.elapsed().as_nanos() as f64 / 1e3;
        ensure!(reply.payload() == payload, "{server} echoed other bytes than it was sent");
        Ok(microseconds)
    };
    let mut times = (0..options.count).map(round_trip).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    let (min, median, max) = (times[0], times[times.len() / 2], times[times.len() - 1]);

    let explanation = worker.explain(peer)?;
    worker.close()?;
    if options.json {
        let mut report = explanation_json(&explanation);
        report["count"] = options.count.into();
        report["size"] = options.size.into();
        report["round_trip_us"] = json!({ "min": min, "median": median, "max": max });
        return print(report);
    }
    let ([min, median, max], size) = ([min, median, max].map(figure), output::size(options.size));
    print(format_args!(
        "{explanation}\n{} round trips of {size}: min {min} us, median {median} us, max {max} us",
        options.count
    ))
}
