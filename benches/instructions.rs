//! Passes small messages between two workers of one thread, for `instructions.py` to count under callgrind.
//!
//! Only instructions inside `counted` are counted. The two sides alternate, so no counted call waits or polls
//! without finding a message.

use std::{
    collections::VecDeque,
    env,
    hint::black_box,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use lanewire::{Context, Endpoint, Filter, Request, Result, Worker};

struct Side {
    worker: Worker,
    peer: Endpoint,
    handled: Arc<AtomicU64>,
    posted: VecDeque<Request<[u64; 1]>>,
}

/// Sends or receives the given number of messages.
type Step = fn(&mut Side, u64) -> Result<()>;

fn send(side: &mut Side, count: u64) -> Result<()> {
    (0..count).try_for_each(|number| side.worker.send(side.peer, 0, black_box(&[number][..])))
}

fn recv(side: &mut Side, count: u64) -> Result<()> {
    let (filter, mut number) = (Filter::tag(0).source(side.peer), [0u64]);
    for expected in 0..count {
        side.worker.recv(filter, black_box(&mut number[..]))?;
        assert_eq!(number, [expected]);
    }
    Ok(())
}

fn start_recv(side: &mut Side, count: u64) -> Result<()> {
    for expected in 0..count {
        let request = side.worker.start_recv(Filter::tag(0).source(side.peer), [0u64]);
        assert_eq!(side.worker.wait(request)?.1, [expected]);
    }
    Ok(())
}

/// Posts all the receives first, and then takes them from the completion queue.
fn completions(side: &mut Side, count: u64) -> Result<()> {
    for token in 0..count {
        let request = side.worker.start_recv(Filter::tag(0).source(side.peer), [0u64]);
        assert!(side.worker.completions().add(&request, token));
        side.posted.push_back(request);
    }
    while let Some(request) = side.posted.pop_front() {
        let token = side.worker.completions().wait(None)?;
        assert_eq!(Some(side.worker.wait(request)?.1[0]), token);
    }
    Ok(())
}

fn send_active(side: &mut Side, count: u64) -> Result<()> {
    (0..count).try_for_each(|number| side.worker.send_active(side.peer, 0, black_box(&[number][..])))
}

fn handle(side: &mut Side, count: u64) -> Result<()> {
    side.handled.store(0, Relaxed);
    while side.handled.load(Relaxed) < count {
        side.worker.wait_for_activity(None)?;
    }
    Ok(())
}

#[inline(never)]
fn counted(step: Step, side: &mut Side, count: u64) -> Result<()> {
    black_box(step(side, count))
}

fn connect() -> Result<[Side; 2]> {
    let context = Context::new()?;
    let side = |mut worker: Worker, address| -> Result<Side> {
        let (peer, handled) = (worker.connect(address)?, Arc::new(AtomicU64::new(0)));
        let count = handled.clone();
        worker.on_message(0, move |message| {
            count.store(count.load(Relaxed) + message.payload().len() as u64 / 8, Relaxed)
        });
        Ok(Side { worker, peer, handled, posted: VecDeque::new() })
    };
    let workers = [context.worker()?, context.worker()?];
    let (addresses, [one, other]) = (workers.each_ref().map(Worker::address), workers);
    Ok([side(one, &addresses[1])?, side(other, &addresses[0])?])
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [call, burst, messages] = &arguments[..] else { panic!("usage: instructions CALL BURST MESSAGES") };
    let [burst, messages] = [burst, messages].map(|number| number.parse::<u64>().expect("a number"));
    let (sending, receiving): (Step, Step) = match call.as_str() {
        "send" | "recv" => (send, recv),
        "start_recv" => (send, start_recv),
        "completions" => (send, completions),
        "send_active" | "handle" => (send_active, handle),
        _ => panic!("no such call: {call}"),
    };
    let [mut sender, mut receiver] = connect()?;
    // The first half warms up: it connects, and lets the credit and the tables grow.
    for round in 0..2 * messages / burst {
        let is_warm = round >= messages / burst;
        for (step, side, is_sender) in [(sending, &mut sender, true), (receiving, &mut receiver, false)] {
            if is_warm && is_sender == call.starts_with("send") {
                counted(step, side, burst)?;
            } else {
                step(side, burst)?;
            }
            // Progress sends any batched messages, and takes in new credit.
            if is_sender {
                side.worker.progress()?;
            }
        }
    }
    Ok(())
}
