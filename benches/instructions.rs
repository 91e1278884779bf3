//! Passes small messages between two workers of one thread, for `instructions.py` to count under callgrind.
//!
//! Only the instructions inside one function of `steps` are counted, from the call of `end_warm_up` on. The two sides
//! alternate, so no counted call waits or polls without finding a message.

use std::{
    env,
    hint::black_box,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use lanewire::{Context, Endpoint, Filter, Request, Result, Worker};

/// The most messages that pass in a row.
const MAX_BURST: usize = 64;

struct Side {
    worker: Worker,
    peer: Endpoint,
    /// The tag of each message of a burst, which is also its payload.
    tags: [u64; MAX_BURST],
    requests: [Option<Request<[u64; 1]>>; MAX_BURST],
    buffers: [u64; MAX_BURST],
    handled: Arc<AtomicU64>,
}

/// Each sends or receives the given number of messages. A step that starts operations starts them all before it waits.
#[expect(unsafe_code, reason = "the raw calls are counted too")]
mod steps {
    use lanewire::raw::Started;

    use super::*;

    /// The numbers of a burst's messages.
    #[inline(always)]
    fn numbers(count: usize) -> std::ops::Range<usize> {
        0..count.min(MAX_BURST)
    }

    /// Fills an empty place. An assignment would add the code that drops an old request to the count.
    #[inline(always)]
    fn keep<T>(place: &mut Option<T>, request: T) {
        std::mem::forget(place.replace(request));
    }

    #[inline(always)]
    fn filter<const ANY: bool>(tag: u64, peer: Endpoint) -> Filter {
        if ANY { Filter::tag(tag) } else { Filter::tag(tag).source(peer) }
    }

    #[inline(never)]
    pub fn send(Side { worker, peer, tags, .. }: &mut Side, count: usize) -> Result<()> {
        numbers(count).try_for_each(|at| worker.send(*peer, tags[at], black_box(&[tags[at]][..])))
    }

    #[inline(never)]
    pub fn start_send(Side { worker, peer, tags, requests, .. }: &mut Side, count: usize) -> Result<()> {
        for at in numbers(count) {
            keep(&mut requests[at], worker.start_send(*peer, tags[at], [tags[at]]));
        }
        for at in numbers(count) {
            worker.wait(requests[at].take().unwrap())?;
        }
        Ok(())
    }

    #[inline(never)]
    pub fn recv(Side { worker, peer, .. }: &mut Side, count: usize) -> Result<()> {
        let (filter, mut number) = (Filter::tag(0).source(*peer), [u64::MAX]);
        for _ in 0..count {
            worker.recv(filter, black_box(&mut number[..]))?;
            assert!(number == [0]);
        }
        Ok(())
    }

    #[inline(never)]
    pub fn start_recv<const ANY: bool>(
        Side { worker, peer, tags, requests, .. }: &mut Side,
        count: usize,
    ) -> Result<()> {
        for at in numbers(count) {
            keep(&mut requests[at], worker.start_recv(filter::<ANY>(tags[at], *peer), [u64::MAX]));
        }
        for at in numbers(count) {
            assert!(worker.wait(requests[at].take().unwrap())?.1 == [tags[at]]);
        }
        Ok(())
    }

    #[inline(never)]
    pub fn completions<const ANY: bool>(
        Side { worker, peer, tags, requests, .. }: &mut Side,
        count: usize,
    ) -> Result<()> {
        for at in numbers(count) {
            keep(&mut requests[at], worker.start_recv(filter::<ANY>(tags[at], *peer), [u64::MAX]));
            assert!(worker.completions().add(requests[at].as_ref().unwrap(), at as u64));
        }
        for _ in 0..count {
            let at = worker.completions().wait(None)?.unwrap() as usize % MAX_BURST;
            assert!(worker.wait(requests[at].take().unwrap())?.1 == [tags[at]]);
        }
        Ok(())
    }

    #[inline(always)]
    fn post_raw<const ANY: bool>(
        Side { worker, peer, tags, buffers, .. }: &mut Side,
        count: usize,
    ) -> Result<()> {
        for at in numbers(count) {
            buffers[at] = u64::MAX;
            // SAFETY: the side keeps the buffer in place, and reads it only once the receive has ended.
            let started = unsafe {
                worker.raw().recv(filter::<ANY>(tags[at], *peer), (&raw mut buffers[at]).cast(), 8, at as u64)
            };
            assert!(matches!(started?, Started::Pending(_)));
        }
        Ok(())
    }

    #[inline(never)]
    pub fn raw_poll<const ANY: bool>(side: &mut Side, mut count: usize) -> Result<()> {
        post_raw::<ANY>(side, count)?;
        while count != 0 {
            if let Some(completion) = side.worker.raw().poll()? {
                let at = completion.token as usize % MAX_BURST;
                assert!(completion.result?.len() == 8 && side.buffers[at] == side.tags[at]);
                count -= 1;
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub fn raw_drain<const ANY: bool>(side: &mut Side, mut count: usize) -> Result<()> {
        post_raw::<ANY>(side, count)?;
        while count != 0 {
            side.worker.raw().drain(|completion| {
                let at = completion.token as usize % MAX_BURST;
                assert!(completion.result.unwrap().len() == 8 && side.buffers[at] == side.tags[at]);
                count -= 1;
            })?;
        }
        Ok(())
    }

    #[inline(never)]
    pub fn send_active(Side { worker, peer, .. }: &mut Side, count: usize) -> Result<()> {
        (0..count as u64).try_for_each(|number| worker.send_active(*peer, 0, black_box(&[number][..])))
    }

    #[inline(never)]
    pub fn handle(side: &mut Side, count: usize) -> Result<()> {
        side.handled.store(0, Relaxed);
        while side.handled.load(Relaxed) < count as u64 {
            side.worker.wait_for_activity(None)?;
        }
        Ok(())
    }
}

#[inline(never)]
fn end_warm_up() {
    black_box("warm");
}

/// With `has_tags`, each message of a burst has its own tag. With `is_reversed`, the receives are posted in the opposite
/// order to their messages.
fn connect(burst: usize, has_tags: bool, is_reversed: bool) -> Result<[Side; 2]> {
    let context = Context::new()?;
    let side = |mut worker: Worker, address, is_reversed: bool| -> Result<Side> {
        let (peer, handled) = (worker.connect(address)?, Arc::new(AtomicU64::new(0)));
        let count = handled.clone();
        worker.on_message(0, move |message| {
            count.store(count.load(Relaxed) + message.payload().len() as u64 / 8, Relaxed)
        });
        let mut tags = std::array::from_fn(|at| if has_tags { at as u64 } else { 0 });
        if is_reversed {
            tags[..burst].reverse();
        }
        let (requests, buffers) = ([const { None }; MAX_BURST], [0; MAX_BURST]);
        Ok(Side { worker, peer, tags, requests, buffers, handled })
    };
    let workers = [context.worker()?, context.worker()?];
    let (addresses, [one, other]) = (workers.each_ref().map(Worker::address), workers);
    Ok([side(one, &addresses[1], false)?, side(other, &addresses[0], is_reversed)?])
}

type Step = fn(&mut Side, usize) -> Result<()>;

/// The sender's step and the receiver's. With `ANY`, receives take any source.
fn steps_of<const ANY: bool>(call: &str) -> (Step, Step) {
    use steps::*;
    match call {
        "send" | "recv" => (send, recv),
        "start_send" | "start_recv" => (start_send, start_recv::<ANY>),
        "completions" => (send, completions::<ANY>),
        "raw_poll" => (send, raw_poll::<ANY>),
        "raw_drain" => (send, raw_drain::<ANY>),
        "send_active" | "handle" => (send_active, handle),
        _ => panic!("no such call: {call}"),
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [call, burst, matching, messages] = &arguments[..] else {
        panic!("usage: instructions CALL BURST MATCHING MESSAGES")
    };
    let [burst, messages] = [burst, messages].map(|number| number.parse::<usize>().expect("a number"));
    assert!((1..=MAX_BURST).contains(&burst));
    let has = |word| matching.split(',').any(|other| other == word);
    let (sending, receiving) = if has("any") { steps_of::<true>(call) } else { steps_of::<false>(call) };
    let [mut sender, mut receiver] = connect(burst, has("tags"), has("reversed"))?;
    // The first half warms up: it connects, and lets the credit and the tables grow.
    for round in 0..2 * messages / burst {
        if round == messages / burst {
            end_warm_up();
        }
        sending(&mut sender, burst)?;
        // Progress sends any batched messages, and takes in new credit.
        sender.worker.progress()?;
        receiving(&mut receiver, burst)?;
    }
    Ok(())
}
