//! `am-lat` and `am-rate`: one-way active messages, which a handler counts.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Result, bail};
use lanewire::{LargeMessage, Placement};

use super::{Messenger, PingPong, Stream, Workload};
use crate::{
    arguments::buffer,
    bench::{
        catalogue::Case,
        pair::Pair,
        verify::{check, fill},
    },
};

const HANDLER: u16 = 0;

pub fn ping_pong<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    Ok(Box::new(PingPong(ActiveMessenger::<VERIFY>::new(pair, case.size)?)))
}

pub fn stream<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    Ok(Box::new(Stream(ActiveMessenger::<VERIFY>::new(pair, case.size)?)))
}

/// Exchanges active messages.
struct ActiveMessenger<const VERIFY: bool> {
    outgoing: Vec<u8>,
    inbox: Arc<Inbox>,
}

/// State that the handler shares with the measured loop. Both run on one thread, so relaxed loads and stores
/// are enough.
#[derive(Default)]
struct Inbox {
    count: AtomicU64,
    fault: OnceLock<String>,
    /// The receive buffer for large payloads. `None` while the library holds it.
    spare: Mutex<Option<Vec<u8>>>,
}

impl Inbox {
    fn swap_spare(&self, buffer: Option<Vec<u8>>) -> Option<Vec<u8>> {
        std::mem::replace(&mut *self.spare.lock().ok()?, buffer)
    }
}

impl<const VERIFY: bool> ActiveMessenger<VERIFY> {
    fn new(pair: &mut Pair, size: usize) -> Result<Self> {
        let (is_large, total_size) = (size > LargeMessage::THRESHOLD, size.saturating_mul(2));
        let inbox = Arc::new(Inbox::default());
        inbox.swap_spare(is_large.then(|| buffer(size, total_size)).transpose()?);

        let shared = inbox.clone();
        pair.worker.on_large_message(HANDLER, move |_| {
            shared.swap_spare(None).map_or_else(Placement::allocate, Placement::buffer)
        });
        let shared = inbox.clone();
        pair.worker.on_message(HANDLER, move |message| {
            let (number, payload) = (shared.count.load(Relaxed), message.payload());
            if let Err(fault) = check::<VERIFY>(payload, payload.len(), size, number) {
                shared.fault.get_or_init(|| fault.to_string());
            }
            shared.count.store(number + 1, Relaxed);
            if is_large && let Some(buffer) = message.into_buffer() {
                shared.swap_spare(Some(buffer));
            }
        });
        Ok(Self { outgoing: buffer(size, total_size)?, inbox })
    }
}

impl<const VERIFY: bool> Messenger for ActiveMessenger<VERIFY> {
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        fill::<VERIFY>(&mut self.outgoing, number);
        Ok(pair.worker.send_active(pair.peer, HANDLER, &self.outgoing)?)
    }

    #[inline(always)]
    fn receive(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        pair.wait_until(|| self.inbox.count.load(Relaxed) > number)?;
        if VERIFY && let Some(fault) = self.inbox.fault.get() {
            bail!("{fault}");
        }
        Ok(())
    }
}
