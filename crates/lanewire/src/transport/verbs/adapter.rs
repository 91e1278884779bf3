//! A worker's completion queue and shared receive queue on each device, and the connections that use them.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use slab::Slab;

use super::{
    CompletionReader, Piece, PortIndices, Purpose, RdmaWork,
    connection::{Connection, Fault, SharedResources, WorkRequestBuilder},
    slots::{Buffers, SLOT},
};
use crate::{
    os::{
        self,
        verbs::{Access, Completion, Device, PortState, QueuePair, Queues, Route},
    },
    wire::verbs::QueuePairInfo,
};

const RECEIVE_SLOTS: usize = 256;
const SEND_SLOTS: usize = 256;
const COMPLETIONS: usize = 8192;
/// The number of polls that drain a full completion queue.
pub const MAX_BACKLOG: usize = COMPLETIONS / Queues::BATCH;
const SEND_DEPTH: usize = 128;
/// About how much memory one worker pins on one device, with its first connections.
pub const LOCKED_MEMORY: usize = (RECEIVE_SLOTS + SEND_SLOTS) * SLOT + (1 << 20);
/// A stopped queue pair is kept this long for its last completions. Otherwise the shared receive buffers that
/// it consumed would leak.
const DRAIN_TIME: Duration = Duration::from_secs(1);
const MAX_STOPPED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(usize);

/// All verbs resources of one worker.
#[derive(Default)]
pub struct Adapters {
    /// Declared first, so that every queue pair is destroyed before the buffers are.
    connections: Slab<Connection>,
    adapters: Vec<Adapter>,
    stopped: VecDeque<(Instant, usize)>,
}

struct Adapter {
    queues: Arc<Queues>,
    /// `None` while the engine has taken it to process its completions.
    reader: Option<Box<CompletionReader>>,
    shared: SharedResources,
    by_number: HashMap<u32, usize>,
}

/// A new connection, and the parameters that the peer needs to connect to it.
pub struct Proposal {
    pub id: ConnectionId,
    pub qp_info: QueuePairInfo,
}

impl Adapter {
    fn open(device: &Arc<Device>) -> io::Result<Self> {
        let queues = Arc::new(Queues::new(device.clone(), COMPLETIONS, RECEIVE_SLOTS)?);
        let reader = Some(Box::new(CompletionReader::new(queues.clone())?));
        let buffers = Buffers::new(device, (SEND_SLOTS + 1) * SLOT, Access::TARGET)?;
        let flush_byte = Buffers::new(device, 1, Access::SOURCE.read_by_peers(true))?;
        let shared = SharedResources::new(buffers, SEND_SLOTS, flush_byte, queues.capacity - queues.receives);
        Ok(Self { queues, reader, shared, by_number: HashMap::default() })
    }
}

impl Adapters {
    #[inline]
    pub fn len(&self) -> usize {
        self.adapters.len()
    }

    /// Creates a queue pair that is not connected yet. If the worker has not used the device before, `watch`
    /// gets the descriptor of its completion channel.
    pub fn propose(
        &mut self,
        device: &Arc<Device>,
        (link, slots): (&PortState, PortIndices),
        owner: (usize, u8),
        watch: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<Proposal> {
        let known = self.adapters.iter().position(|adapter| Arc::ptr_eq(&adapter.queues.device, device));
        if known.is_none() {
            let adapter = Adapter::open(device)?;
            watch(adapter.queues.as_fd())?;
            self.adapters.push(adapter);
        }
        let index = known.unwrap_or(self.adapters.len() - 1);
        let adapter = &mut self.adapters[index];
        let (pair, flush_byte) = (
            QueuePair::new(&adapter.queues, SEND_DEPTH, slots.port, slots.pkey)?,
            adapter.shared.flush_byte(),
        );
        let qp_info = QueuePairInfo {
            pair: pair.number(),
            first_packet: os::random_id()? as u32 >> 8,
            lid: link.lid,
            mtu: link.mtu,
            reads_answered: device.reads().1,
            needs_global_route: link.needs_global_route,
            max_message: link.max_message,
            flush_address: flush_byte.address,
            flush_key: flush_byte.remote,
        };
        let key = self.connections.insert(Connection::new(pair, index, owner));
        adapter.by_number.insert(qp_info.pair, key);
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
        connection.flush_byte = (theirs.flush_address, theirs.flush_key);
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
        let mut connection = self.connections.remove(key);
        let adapter = &mut self.adapters[connection.adapter];
        adapter.by_number.remove(&connection.pair.number());
        connection.release_all(&mut adapter.shared);
    }

    #[inline]
    pub fn take_reader(&mut self, adapter: usize) -> Option<Box<CompletionReader>> {
        self.adapters[adapter].reader.take()
    }

    #[inline]
    pub fn return_reader(&mut self, adapter: usize, reader: Box<CompletionReader>) {
        self.adapters[adapter].reader = Some(reader);
    }

    pub fn is_being_read(&self) -> bool {
        self.adapters.iter().any(|adapter| adapter.reader.is_none())
    }

    /// Processes a completion. Returns the connection's peer and lane with any fault, unless the connection
    /// was stopped. `on_piece` is called for each piece that it completes.
    #[inline]
    pub fn complete(
        &mut self,
        adapter: usize,
        completion: &Completion,
        received: Option<&[u8]>,
        on_piece: impl FnMut((usize, u8), Purpose, &Piece, Option<&[u8]>),
    ) -> Option<((usize, u8), Option<Fault>)> {
        let Adapter { shared, by_number, .. } = &mut self.adapters[adapter];
        let connection = &mut self.connections[*by_number.get(&completion.pair())?];
        let fault = connection.complete(shared, completion, received, on_piece);
        connection.owner.zip(Some(fault))
    }

    pub fn describe(&self, adapter: usize, completion: &Completion) -> String {
        self.adapters[adapter].queues.describe(completion)
    }

    /// Clears the completion channels and requests the next event. The caller must then poll for completions
    /// that came earlier. A worker does this only before it sleeps: while it is busy, it leaves the channels
    /// readable and so takes no interrupts.
    pub fn rearm(&self) {
        self.adapters.iter().for_each(|adapter| adapter.queues.rearm());
    }
}
