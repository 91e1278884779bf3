//! A queue pair that is connected to itself, through which this process has its own adapter execute an atomic.
#![allow(unsafe_code)]

use std::{hint, io, sync::Arc, time::Duration};

use super::{
    PortIndices,
    adapter::describe_pair,
    slots::{Buffers, SLOT},
};
use crate::{
    os::{
        self,
        verbs::{
            Access, Atomic, Completion, Device, Local, PortState, QueuePair, Queues, Request, Route, Verb,
        },
    },
    wire::verbs::QueuePairInfo,
};

/// The worker spins meanwhile. An adapter that works takes microseconds.
const TIME_LIMIT: Duration = Duration::from_secs(1);

pub struct Loopback {
    /// Declared first, so that it is destroyed before the buffer is.
    pair: QueuePair,
    pub queues: Arc<Queues>,
    result: Buffers,
}

impl Loopback {
    pub fn new(
        device: &Arc<Device>,
        (link, slots): (&PortState, PortIndices),
        route_to: impl FnOnce(&QueuePairInfo) -> Route,
    ) -> io::Result<Self> {
        let queues = Arc::new(Queues::new(device.clone(), Queues::BATCH, 0)?);
        let pair = QueuePair::new(&queues, 1, slots.port, slots.pkey)?;
        pair.connect(&route_to(&describe_pair(&pair, device, link)?))?;
        Ok(Self { pair, queues, result: Buffers::new(device, SLOT, Access::TARGET)? })
    }

    /// Returns the old value. A failure consumes the queue pair, as the request may still be outstanding.
    pub fn execute(self, remote: (u64, u32), atomic: Atomic) -> io::Result<(Self, u64)> {
        let request =
            Request::new(0, Verb::Atomic(remote, atomic), Local::Registered(self.result.place(0), 8), true);
        // SAFETY: the buffer is read only after the completion, and outlives the queue pair.
        unsafe { self.pair.post(&mut [request]) }?;
        let (deadline, mut completion) = (os::now() + TIME_LIMIT, [Completion::default()]);
        loop {
            let is_late = os::now() > deadline;
            if self.queues.poll(&mut completion) != 0 {
                break;
            } else if is_late {
                return Err(io::ErrorKind::TimedOut.into());
            }
            hint::spin_loop();
        }
        if completion[0].failure().is_some() {
            return Err(io::Error::other(self.queues.describe(&completion[0])));
        }
        // SAFETY: the adapter has written the start of the buffer, which is aligned to a page.
        let old = unsafe { self.result.start(0).cast::<u64>().read_volatile() };
        Ok((self, old))
    }
}
