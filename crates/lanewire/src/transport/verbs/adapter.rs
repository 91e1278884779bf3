//! A worker's queues on each device, and the connections that use them.

use std::{
    collections::VecDeque,
    io,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use slab::Slab;

use super::{
    CompletionReader, Loopback, Piece, PortIndices, Purpose, RdmaWork,
    builder::WorkRequestBuilder,
    connection::{Connection, Fault, SEND_SLOTS, SharedResources},
    receives::BLOCK,
    slots::SLOT,
};
use crate::{
    os::{
        self,
        poller::{Interest, Poller},
        verbs::{Completion, Device, PortState, QueuePair, Queues, Route},
    },
    wire::{
        Malformed,
        verbs::{QueuePairInfo, cut_send},
    },
};

/// The most receive buffers of one completion queue. A worker with too many peers for them opens another.
const RECEIVES: usize = 4096;
const COMPLETIONS: usize = 8192;
/// The number of polls that drain a full completion queue.
pub const MAX_BACKLOG: usize = COMPLETIONS / Queues::BATCH;
const SEND_DEPTH: usize = 128;
/// About how much memory one worker pins on one device, with its first connections.
pub const LOCKED_MEMORY: usize = (2 * BLOCK + SEND_SLOTS) * SLOT + (1 << 20);
/// A stopped queue pair is kept this long for its last completions. Otherwise the shared receive buffers that
/// it consumed would leak.
const DRAIN_TIME: Duration = Duration::from_secs(1);
const MAX_STOPPED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(usize);

/// A peer's slot, and the number of its lane.
type Owner = (usize, u8);

/// All verbs resources of one worker.
#[derive(Default)]
pub struct Adapters {
    /// Declared first, so that every queue pair is destroyed before the buffers are.
    connections: Slab<Connection>,
    adapters: Slab<Adapter>,
    /// Above the index of every adapter.
    end: usize,
    stopped: VecDeque<(Instant, usize)>,
    pub loopback: Option<Loopback>,
}

struct Adapter {
    queues: Arc<Queues>,
    /// `None` while the engine has taken it to process its completions.
    reader: Option<Box<CompletionReader>>,
    shared: SharedResources,
    by_number: HashMap<u32, usize>,
    /// The connections whose peers may be running out of credit.
    short_of_credit: Vec<usize>,
    /// How many batches of completions it has given.
    batches: u64,
}

/// What a completion means to the lane that it belongs to.
pub enum Outcome<'a> {
    /// Work requests have completed.
    Done,
    /// A send has come, with its position in the stream and its bytes.
    Received(Result<(u64, &'a [u8]), Malformed>),
    Failed(Fault),
}

/// A new connection, and the parameters that the peer needs to connect to it.
pub struct Proposal {
    pub id: ConnectionId,
    pub qp_info: QueuePairInfo,
}

impl Adapter {
    fn open(device: &Arc<Device>) -> io::Result<Self> {
        let queues = Arc::new(Queues::new(device.clone(), COMPLETIONS, RECEIVES)?);
        let (reader, shared) = (Some(Box::default()), SharedResources::new(&queues)?);
        Ok(Self {
            queues,
            reader,
            shared,
            by_number: HashMap::default(),
            short_of_credit: Vec::new(),
            batches: 0,
        })
    }

    fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.queues.device, device)
    }
}

impl Adapters {
    /// The indices among which all adapters are.
    #[inline]
    pub fn indices(&self) -> std::ops::Range<usize> {
        0..self.end
    }

    /// An adapter on this device with room for another connection. The descriptors of a new one are added to the poller,
    /// under the `tokens` for completions and for events.
    pub fn find_or_open(
        &mut self,
        device: &Arc<Device>,
        poller: &Poller,
        tokens: [u64; 2],
    ) -> io::Result<usize> {
        let on_device = || self.adapters.iter().filter(|(_, adapter)| adapter.is_on(device));
        if let Some((index, _)) = on_device().find(|(_, adapter)| adapter.shared.receives.has_room()) {
            return Ok(index);
        }
        let (is_first, adapter) = (on_device().next().is_none(), Adapter::open(device)?);
        let events = device.event_descriptors().map(|descriptor| (descriptor, tokens[1]));
        let all = [(adapter.queues.as_fd(), tokens[0]), events[0], events[1]];
        let watched = &all[..if is_first { 3 } else { 1 }];
        if let Err(cause) = watched.iter().try_for_each(|&(it, token)| poller.add(it, token, Interest::Read))
        {
            watched.iter().for_each(|&(descriptor, _)| drop(poller.remove(descriptor)));
            return Err(cause);
        }
        let index = self.adapters.insert(adapter);
        self.end = self.end.max(index + 1);
        Ok(index)
    }

    /// Creates a queue pair that is not connected yet.
    pub fn propose(
        &mut self,
        index: usize,
        (link, slots): (&PortState, PortIndices),
        owner: (usize, u8),
    ) -> io::Result<Proposal> {
        let Adapter { queues, shared, by_number, .. } = &mut self.adapters[index];
        let (pair, zeros) =
            (QueuePair::new(queues, SEND_DEPTH, slots.port, slots.pkey)?, shared.zeros.registration.keys);
        let described = describe_pair(&pair, &queues.device, link)?;
        let (window, credit) = shared.receives.open(&pair)?;
        let qp_info =
            QueuePairInfo { credit, flush_address: zeros.address, flush_key: zeros.remote, ..described };
        let key = self.connections.insert(Connection::new(pair, window, index, owner));
        by_number.insert(qp_info.pair, key);
        Ok(Proposal { id: ConnectionId(key), qp_info })
    }

    pub fn connect(
        &mut self,
        Proposal { id, qp_info: own }: &Proposal,
        theirs: &QueuePairInfo,
        route: &Route,
    ) -> io::Result<()> {
        let connection = &mut self.connections[id.0];
        connection.max_message = own.max_message.min(theirs.max_message) as usize;
        (connection.zeros, connection.credit) =
            ((theirs.flush_address, theirs.flush_key), theirs.credit.into());
        connection.pair.connect(route)
    }

    #[inline]
    pub fn builder(&mut self, id: ConnectionId) -> WorkRequestBuilder<'_> {
        let connection = &mut self.connections[id.0];
        let Adapter { shared, queues, .. } = &mut self.adapters[connection.adapter];
        WorkRequestBuilder { connection, shared, device: &queues.device }
    }

    pub fn work(&self, id: ConnectionId) -> RdmaWork {
        self.connections[id.0].work
    }

    /// A number that grows whenever the connection's adapter has completions, for any connection.
    pub fn activity(&self, id: ConnectionId) -> u64 {
        self.adapters[self.connections[id.0].adapter].batches
    }

    /// Stops a connection, so that the adapter accesses no more memory for it. Returns its outstanding
    /// pieces.
    pub fn stop(&mut self, id: ConnectionId) -> Vec<(Purpose, Piece)> {
        let connection = &mut self.connections[id.0];
        let (pieces, has_stopped) = (connection.disown(), connection.pair.stop().is_ok());
        if has_stopped {
            self.stopped.push_back((os::now() + DRAIN_TIME, id.0));
        } else {
            self.destroy(id.0);
        }
        pieces
    }

    /// Destroys the stopped connections that are due, and returns when the next is. The completion queues
    /// must just have been drained, as a driver discards a queue pair's completions when it is destroyed.
    pub fn destroy_stopped(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(_, key)) =
            self.stopped.front().filter(|&&(at, _)| at <= now || self.stopped.len() > MAX_STOPPED)
        {
            self.stopped.pop_front();
            self.destroy(key);
        }
        self.stopped.front().map(|&(at, _)| at)
    }

    fn destroy(&mut self, key: usize) {
        let connection = self.connections.remove(key);
        let adapter = &mut self.adapters[connection.adapter];
        adapter.by_number.remove(&connection.pair.number());
        adapter.short_of_credit.retain(|&other| other != key);
        connection.destroy(&mut adapter.shared);
    }

    /// Reads its device's events, and says why that has failed, if it has.
    pub fn failure(&self, adapter: usize) -> Option<String> {
        let device = &self.adapters[adapter].queues.device;
        device.read_events();
        device.failure().map(|reason| format!("the adapter has failed, and is opened again: {reason}"))
    }

    /// Returns an adapter whose device has failed, with the reason and the owners of its
    /// connections. Once those are stopped, [`remove`](Self::remove) must follow.
    pub fn find_failed(&self) -> Option<(usize, String, Vec<Owner>)> {
        let (index, reason) =
            self.adapters.iter().find_map(|(index, _)| Some((index, self.failure(index)?)))?;
        let owners = self.adapters[index].by_number.values().filter_map(|&key| self.connections[key].owner);
        Some((index, reason, owners.collect()))
    }

    pub fn remove(&mut self, index: usize, poller: &Poller) {
        self.stopped.retain(|&(_, key)| self.connections[key].adapter != index);
        self.connections.retain(|_, connection| connection.adapter != index);
        let Adapter { queues, .. } = &self.adapters.remove(index);
        self.loopback.take_if(|loopback| Arc::ptr_eq(&loopback.queues.device, &queues.device));
        for descriptor in [queues.as_fd()].into_iter().chain(queues.device.event_descriptors()) {
            // An earlier adapter on the same device may have removed the device's.
            let _ = poller.remove(descriptor);
        }
    }

    #[inline]
    pub fn take_reader(&mut self, adapter: usize) -> Option<Box<CompletionReader>> {
        self.adapters.get_mut(adapter)?.reader.take()
    }

    /// Releases the reader's last batch of completions and polls for the next. False if there are none.
    #[inline]
    pub fn poll(&mut self, adapter: usize, reader: &mut CompletionReader) -> bool {
        let Adapter { queues, shared, batches, .. } = &mut self.adapters[adapter];
        let has_any = reader.poll(queues, &mut shared.receives);
        *batches += u64::from(has_any);
        has_any
    }

    /// Follows a batch of completions, so that the replies of its handlers could carry the credit instead.
    #[inline]
    pub fn return_credit(&mut self, adapter: usize) {
        let Adapter { shared, queues, short_of_credit, .. } = &mut self.adapters[adapter];
        short_of_credit.retain(|&key| {
            let (connection, device) = (&mut self.connections[key], &queues.device);
            // A queue pair that refuses the request is in the error state, which its peer finds and reports.
            connection.owner.is_some()
                && matches!(WorkRequestBuilder { connection, shared, device }.return_credit(), Ok(false))
        });
    }

    #[inline]
    pub fn return_reader(&mut self, adapter: usize, reader: Box<CompletionReader>) {
        self.adapters[adapter].reader = Some(reader);
    }

    pub fn is_being_read(&self) -> bool {
        self.adapters.iter().any(|(_, adapter)| adapter.reader.is_none())
    }

    /// Processes a completion. Returns the connection's peer and lane with the outcome, unless the connection
    /// was stopped. `on_piece` is called for each piece that it completes.
    #[inline]
    pub fn complete<'a>(
        &mut self,
        adapter: usize,
        completion: &Completion,
        received: Option<&'a [u8]>,
        on_piece: impl FnMut((usize, u8), Purpose, &Piece, Option<&[u8]>),
    ) -> Option<((usize, u8), Outcome<'a>)> {
        let Adapter { shared, by_number, short_of_credit, .. } = &mut self.adapters[adapter];
        let key = *by_number.get(&completion.pair())?;
        let connection = &mut self.connections[key];
        let outcome = match (received, completion.failure()) {
            (None, _) => {
                connection.complete(shared, completion, on_piece).map_or(Outcome::Done, Outcome::Failed)
            }
            (Some(_), Some(failure)) => Outcome::Failed((failure, None)),
            (Some(send), None) => {
                let was_low = connection.window.is_low();
                shared.receives.on_send(&mut connection.window);
                short_of_credit.extend((!was_low && connection.window.is_low()).then_some(key));
                Outcome::Received(cut_send(send).map(|(position, bytes, credit)| {
                    connection.credit += usize::from(credit);
                    connection.work.received += bytes.len() as u64;
                    connection.work.copied += bytes.len() as u64;
                    (position, bytes)
                }))
            }
        };
        connection.owner.zip(Some(outcome))
    }

    pub fn describe(&self, adapter: usize, completion: &Completion) -> String {
        self.adapters[adapter].queues.describe(completion)
    }

    /// Clears the completion channels and requests the next event. The caller must then poll for completions
    /// that came earlier. A worker does this only before it sleeps: while it is busy, it leaves the channels
    /// readable and so takes no interrupts.
    pub fn rearm(&self) {
        self.adapters.iter().for_each(|(_, adapter)| adapter.queues.rearm());
    }
}

/// What the other end needs to connect to a queue pair, without credit and without a flush address.
pub(super) fn describe_pair(
    pair: &QueuePair,
    device: &Device,
    link: &PortState,
) -> io::Result<QueuePairInfo> {
    Ok(QueuePairInfo {
        pair: pair.number(),
        first_packet: os::random_id()? as u32 >> 8,
        lid: link.lid,
        mtu: link.mtu,
        reads_answered: device.reads().1,
        needs_global_route: link.needs_global_route,
        max_message: link.max_message,
        credit: 0,
        flush_address: 0,
        flush_key: 0,
    })
}
