//! Numbered messages from several senders into one receiver, for the comparisons on shaped and failing links.
//!
//! `flood receive ADDR:PORT SENDERS SECONDS` prints `name value` lines. `flood send HOST:PORT` goes on until
//! the receiver closes.

use std::{
    collections::{HashMap, VecDeque},
    env,
    error::Error,
    time::{Duration, Instant},
};

use lanewire::{Context, ErrorKind, Worker};

const WORDS: usize = 8 << 10;
const WINDOW: usize = 16;
const WARM_UP: Duration = Duration::from_millis(500);

fn send(worker: &mut Worker, server: &str) -> lanewire::Result<()> {
    let (server, mut window) = (worker.dial(server)?, VecDeque::new());
    for number in 0u64.. {
        if window.len() == WINDOW {
            window.pop_front().map(|send| worker.wait(send)).transpose()?;
        }
        window.push_back(worker.start_send(server, 1, vec![number; WORDS]));
    }
    Ok(())
}

fn receive(worker: &mut Worker, address: &str, senders: usize, time: Duration) -> Result<(), Box<dyn Error>> {
    worker.listen(address)?;
    println!("listening");
    // For each sender, the next number and the messages since the warm-up.
    let (mut counts, mut words) = (HashMap::new(), vec![0; WORDS]);
    let (mut start, mut last, mut pause) = (None, Instant::now(), Duration::ZERO);
    while start.is_none_or(|start| last < start + time) {
        let (source, now) = (worker.recv(1, &mut words)?.source(), Instant::now());
        let (next, counted): &mut (u64, u64) = counts.entry(source).or_default();
        if words.iter().any(|word| word != next) {
            return Err(format!("message {next} arrived changed or out of order").into());
        }
        *next += 1;
        if start.is_some_and(|start| now > start) {
            *counted += 1;
            pause = pause.max(now - last);
        }
        last = now;
        if counts.len() == senders && start.is_none() {
            start = Some(now + WARM_UP);
            println!("flowing");
        }
    }
    let seconds = start.map_or(time, |start| last - start).as_secs_f64();
    let rates = counts.values().map(|&(_, counted)| (counted * 64 * WORDS as u64) as f64 / seconds / 1e6);
    println!("megabits {}", rates.clone().sum::<f64>());
    println!("least_megabits {}", rates.fold(f64::MAX, f64::min));
    println!("pause_seconds {}", pause.as_secs_f64());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut worker, arguments) = (Context::new()?.worker()?, env::args().skip(1).collect::<Vec<_>>());
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["send", server] => match send(&mut worker, server) {
            Err(error) if error.kind() != ErrorKind::Closed => Err(error.into()),
            _ => Ok(()),
        },
        ["receive", address, senders, seconds] => {
            receive(&mut worker, address, senders.parse()?, Duration::try_from_secs_f64(seconds.parse()?)?)
        }
        _ => Err("usage: flood send HOST:PORT | flood receive ADDR:PORT SENDERS SECONDS".into()),
    }
}
