//! Many messages, and many operations on them, at once.

use std::{
    net::TcpListener,
    pin::pin,
    sync::{Arc, mpsc},
    task::{self, Waker},
    time::Duration,
};

use lanewire::{Context, Envelope, Filter, Level, Request, Result};

use crate::{Case, Pair, scattered};

pub const CASES: &[Case] = &[
    ("sends that wait for their receives", |mut pair, count| {
        let sends = start_sends(&mut pair, count);
        pair.progress_until_idle()?;
        let receives: Vec<_> = scattered(count).map(|tag| pair.far.start_recv(tag as u64, [0u8])).collect();
        assert_eq!(pair.finish(sends)?, receives.len());
        Ok(())
    }),
    ("receives that wait for their messages", |mut pair, count| {
        let receives = start_receives(&mut pair, count, Duration::from_secs(3600));
        let back = pair.far.connect(&pair.near.address())?;
        scattered(count).for_each(|tag| drop(pair.far.start_send(back, tag as u64, [1u8])));
        assert_eq!(pair.finish(receives)?, count);
        Ok(())
    }),
    ("receives that time out", |mut pair, count| {
        let receives = start_receives(&mut pair, count, Duration::from_millis(1));
        assert_eq!(pair.finish(receives)?, 0);
        Ok(())
    }),
    ("receives that are cancelled", |mut pair, count| {
        let receives = start_receives(&mut pair, count, Duration::MAX);
        scattered(count).for_each(|at| pair.near.cancel(&receives[at]));
        assert_eq!(pair.finish(receives)?, 0);
        Ok(())
    }),
    ("queued sends that are cancelled", |mut pair, count| {
        // A listener that never answers keeps them in the queue.
        let silent_listener = TcpListener::bind("127.0.0.1:0")
            .and_then(|silent_listener| Ok((silent_listener.local_addr()?, silent_listener)));
        let (address, _listener) = silent_listener.expect("a port on loopback");
        let settings =
            Context::builder().ignore_environment().transports("tcp").devices("lo").secret("scaling");
        pair.near = settings.build()?.worker()?;
        pair.to = pair.near.dial_lazily(&address.to_string())?;
        let sends = start_sends(&mut pair, count);
        scattered(count).for_each(|at| pair.near.cancel(&sends[at]));
        assert_eq!(pair.finish(sends)?, 0);
        Ok(())
    }),
    ("announced sends that are cancelled", |mut pair, count| {
        let sends = start_sends(&mut pair, count);
        pair.progress_until_idle()?;
        scattered(count).for_each(|at| pair.near.cancel(&sends[at]));
        assert_eq!(pair.finish(sends)?, 0);
        Ok(())
    }),
    ("receives that are dropped, once matched", |mut pair, count| {
        fill(&mut pair, count, Envelope::tag)?;
        drop(scattered(count).map(|tag| pair.far.start_recv(tag as u64, [0u8])).collect::<Vec<_>>());
        assert_eq!(pair.far.stats()?.unmatched_messages, count);
        pair.far.probe(0).map(drop)
    }),
    ("probes, and claims that are given back", |mut pair, count| {
        fill(&mut pair, count, Envelope::tag)?;
        scattered(count)
            .try_for_each(|tag| pair.far.probe(tag as u64).and(pair.far.claim(tag as u64)).map(drop))
    }),
    ("channels", |mut pair, count| {
        fill(&mut pair, count, |at| Envelope::tag(at >> 16).channel(at as u16))?;
        let filter = |at: usize| Filter::tag(at as u64 >> 16).channel(at as u16);
        scattered(count).try_for_each(|at| pair.far.recv(filter(at), &mut [0u8]).map(drop))
    }),
    ("handlers, and calls that await replies", |mut pair, count| {
        let (keep, tokens) = mpsc::channel();
        for (id, keep) in (0..count).map(|id| (id as u16, keep.clone())) {
            pair.far.on_message(id, move |message| drop(keep.send(message.defer())));
        }
        let calls: Vec<_> = (0..count).map(|id| pair.near.start_call(pair.to, id as u16, [0u8])).collect();
        pair.progress_until_idle()?;
        for token in tokens.try_iter().collect::<Vec<_>>().into_iter().rev() {
            drop(pair.far.start_reply(token?, &[], [0u8]));
        }
        assert_eq!(pair.finish(calls)?, count);
        Ok(())
    }),
    ("long active messages that a close declines", |mut pair, count| {
        let payload = Arc::<[u8]>::from(vec![0; 1 << 17]);
        let sends: Vec<_> =
            (0..count).map(|_| pair.near.start_send_active(pair.to, 0, payload.clone())).collect();
        // The service thread receives them, but runs no handler.
        pair.near.send(pair.to, Envelope::tag(0).level(Level::Delivered), &[0u8])?;
        pair.far.close()?;
        assert!(sends.into_iter().all(|send| pair.near.wait(send).is_err()));
        Ok(())
    }),
    ("futures on the shared handle", |Pair { mut near, far, to }, count| {
        let ((shared, _driver), mut task) = (far.share()?, task::Context::from_waker(Waker::noop()));
        let mut futures: Vec<_> = (0..count as u64).map(|tag| shared.recv(tag, [0u8])).collect();
        assert!(futures.iter_mut().all(|future| pin!(future).poll(&mut task).is_pending()));
        for tag in scattered(count) {
            near.send(to, tag as u64, &[1u8])?;
            while pin!(&mut futures[tag]).poll(&mut task).is_pending() {}
        }
        Ok(())
    }),
];

fn start_sends(pair: &mut Pair, count: usize) -> Vec<Request<[u8; 1]>> {
    (0..count as u64)
        .map(|tag| pair.near.start_send(pair.to, Envelope::tag(tag).synchronous(), [1]))
        .collect()
}

fn start_receives(pair: &mut Pair, count: usize, timeout: Duration) -> Vec<Request<[u8; 1]>> {
    (0..count as u64).map(|tag| pair.near.start_recv(Filter::tag(tag).timeout(timeout), [0])).collect()
}

/// Leaves `count` messages unmatched at the far worker.
fn fill(pair: &mut Pair, count: usize, envelope: fn(u64) -> Envelope) -> Result<()> {
    (0..count as u64).for_each(|at| drop(pair.near.start_send(pair.to, envelope(at), [1u8])));
    while pair.far.stats()?.unmatched_messages < count {
        pair.progress_until_idle()?;
    }
    Ok(())
}
