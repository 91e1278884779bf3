//! A worker's open streams and its listeners, and what each message from a peer does to them.

use std::{
    collections::{BTreeSet, VecDeque, hash_map::Entry},
    io::IoSlice,
};

use foldhash::HashMap;
use tokio::io::ReadBuf;

use super::{
    receiving::{Pool, Receiving},
    sending::{Sending, arguments},
};
use crate::{
    api::StreamId,
    error::{Error, ErrorKind, Result, ensure},
    memory::{Source, View},
    message::Endpoint,
    protocol::{Engine, SessionEnd},
    shared::waiting::WaitKey,
    wire::{
        byte_stream::{OpenReply, StreamKind, StreamMessage},
        frame::{Header, Invocation, Kind},
    },
};

/// The most streams that wait for one listener to accept them.
const BACKLOG: usize = 1024;

struct Stream {
    /// Unique in its worker, unlike the numbers that peers choose.
    serial: u64,
    /// How many sessions had ended when this side opened it. The report of such an end may still come, and is not for it.
    earlier_ends: u64,
    receiving: Receiving,
    sending: Sending,
}

impl Stream {
    fn new(serial: u64, earlier_ends: u64) -> Self {
        Self { serial, earlier_ends, receiving: Receiving::new(), sending: Sending::new() }
    }

    /// Returns the keys of the tasks to wake.
    fn fail(&mut self, error: &Error) -> [WaitKey; 2] {
        self.receiving.end_with(Err(error.clone()));
        self.sending.fail(error.clone(), None);
        [WaitKey::Reader(self.serial), WaitKey::Writer(self.serial)]
    }
}

pub struct Table {
    /// By peer and number.
    streams: HashMap<Endpoint, HashMap<u64, Stream>>,
    /// The streams that each port's listener has yet to accept, with their serials.
    backlogs: HashMap<u16, VecDeque<(StreamId, u64)>>,
    last_serial: u64,
    pool: Pool,
    /// The writers that wait for a message to leave a peer's queue: its id, and their serial.
    queued: HashMap<Endpoint, BTreeSet<(u64, u64)>>,
    /// The tasks to wake at the end of the turn.
    changed: Vec<WaitKey>,
    /// A temporary buffer, used within one write.
    joined: Vec<u8>,
}

fn find(streams: &mut HashMap<Endpoint, HashMap<u64, Stream>>, id: StreamId) -> Option<&mut Stream> {
    streams.get_mut(&id.peer)?.get_mut(&id.number)
}

const IS_OPEN: &str = "a stream stays in the table until its handle is dropped";

/// The calls of the streams' users. Where one gets an error in place of the engine, the worker has closed.
impl Table {
    pub fn new(budget: usize) -> Self {
        let (streams, backlogs, last_serial, queued, changed, joined) = Default::default();
        Self { streams, backlogs, last_serial, pool: Pool::new(budget), queued, changed, joined }
    }

    pub fn listen(&mut self, port: u16) -> Result<()> {
        ensure!(!self.backlogs.contains_key(&port), "stream port {port} has a listener already");
        self.backlogs.insert(port, VecDeque::new());
        Ok(())
    }

    pub fn accept(&mut self, port: u16) -> Option<(StreamId, u64)> {
        self.backlogs.get_mut(&port)?.pop_front()
    }

    pub fn stop_listening(&mut self, mut engine: Option<&mut Engine>, port: u16) {
        for (id, _) in self.backlogs.remove(&port).unwrap_or_default() {
            self.close(engine.as_deref_mut(), id);
        }
    }

    /// Adds a stream, which the caller must then open at the peer.
    pub fn open(&mut self, engine: &mut Engine, peer: Endpoint) -> (StreamId, u64) {
        self.last_serial += 1;
        let (number, stream) =
            (2 * self.last_serial, Stream::new(self.last_serial, engine.watch_session_ends()));
        self.streams.entry(peer).or_default().insert(number, stream);
        (StreamId { peer, number }, self.last_serial)
    }

    pub fn close(&mut self, engine: Option<&mut Engine>, id: StreamId) {
        let Entry::Occupied(mut of_peer) = self.streams.entry(id.peer) else { return };
        let Some(Stream { receiving, sending, .. }) = of_peer.get_mut().remove(&id.number) else { return };
        if of_peer.get().is_empty() {
            of_peer.remove();
        }
        if let Some(engine) = engine.filter(|_| !sending.has_failed()) {
            tell(engine, id, StreamKind::Close, receiving.position());
            engine.flush_links();
        }
        receiving.release(&mut self.pool);
    }

    /// `None` if the reader must wait. Bytes that still lie in a ring are copied from there, which is checked up to `spins`
    /// more times if it is empty.
    pub fn read(
        &mut self,
        engine: Result<&mut Engine>,
        id: StreamId,
        buffer: &mut ReadBuf<'_>,
        spins: u32,
    ) -> Option<Result<()>> {
        let receiving = &mut find(&mut self.streams, id).expect(IS_OPEN).receiving;
        let start = receiving.position();
        receiving.read(buffer, &mut self.pool);
        let engine = match engine {
            Ok(engine) => engine,
            Err(_) if receiving.position() != start => return Some(Ok(())),
            Err(closed) => return receiving.end().or(Some(Err(closed))),
        };
        if receiving.is_waiting() && buffer.remaining() != 0 {
            engine.read_in_place(
                id.peer,
                if receiving.position() == start { spins } else { 0 },
                |args, payload| {
                    let is_own = |it: &StreamMessage| {
                        it.number == id.number && matches!(it.kind, StreamKind::Data | StreamKind::LastData)
                    };
                    StreamMessage::decode(args)
                        .filter(is_own)
                        .is_some_and(|it| receiving.take(it, payload, buffer))
                },
            );
        }
        if receiving.position() == start {
            return receiving.end();
        }
        let is_local = || engine.carriage(id.peer).is_ok_and(|it| it.is_shared_memory);
        if let Some(limit) = receiving.grant(is_local, &mut self.pool) {
            tell(engine, id, StreamKind::Grant, limit);
            engine.flush_links();
        }
        Some(Ok(()))
    }

    /// `None` if the writer must wait. After a last try, it is woken when it can go on.
    pub fn write(
        &mut self,
        engine: &mut Engine,
        id: StreamId,
        slices: &[IoSlice<'_>],
        is_last_try: bool,
    ) -> Option<Result<usize>> {
        let Stream { sending, serial, .. } = find(&mut self.streams, id).expect(IS_OPEN);
        let written = sending.write(engine, id, slices, is_last_try, &mut self.joined);
        if !matches!(written, Ok(0)) || slices.iter().all(|slice| slice.is_empty()) {
            return Some(written);
        }
        if is_last_try && let Some(message) = sending.queued(engine, id) {
            self.queued.entry(id.peer).or_default().insert((message, *serial));
        }
        None
    }

    pub fn finish(&mut self, engine: Result<&mut Engine>, id: StreamId) -> Result<()> {
        find(&mut self.streams, id).expect(IS_OPEN).sending.finish(engine, id)
    }

    /// Passes `wake` the key of each task that may be able to go on.
    pub fn take_changes(&mut self, engine: &Engine, mut wake: impl FnMut(WaitKey)) {
        self.changed.drain(..).for_each(&mut wake);
        self.queued.retain(|&peer, writers| {
            while let Some(&(_, serial)) = writers.first().filter(|it| !engine.is_queued(peer, it.0)) {
                wake(WaitKey::Writer(serial));
                writers.pop_first();
            }
            !writers.is_empty()
        });
    }
}

/// What arrives from peers.
impl Table {
    /// False for a message that means nothing here.
    pub fn receive(
        &mut self,
        engine: &mut Engine,
        source: Endpoint,
        invocation: &Invocation,
        payload: View<'_>,
    ) -> bool {
        let Some(message) = StreamMessage::decode(invocation.args.as_slice()) else { return false };
        let id = StreamId { peer: source, number: message.number };
        match (message.kind, invocation.call) {
            (StreamKind::Open, Some(call)) => {
                let reply = Header::new(Kind::Reply, 0, Some(call), &[self.admit(id, message.value) as u64]);
                // A caller that has gone needs no answer.
                let _ = engine.send_or_copy(source, reply, Source::of(&[]));
            }
            (_, None) => self.apply(engine, id, message, payload),
            _ => return false,
        }
        true
    }

    fn admit(&mut self, id: StreamId, port: u64) -> OpenReply {
        let is_new = !id.number.is_multiple_of(2) && find(&mut self.streams, id).is_none();
        let port = u16::try_from(port).ok().filter(|_| is_new);
        let Some((port, backlog)) = port.and_then(|port| Some((port, self.backlogs.get_mut(&port)?))) else {
            return OpenReply::NoListener;
        };
        if backlog.len() == BACKLOG {
            return OpenReply::BacklogFull;
        }
        self.last_serial += 1;
        backlog.push_back((id, self.last_serial));
        self.streams.entry(id.peer).or_default().insert(id.number, Stream::new(self.last_serial, 0));
        self.changed.push(WaitKey::Port(port));
        OpenReply::Opened
    }

    fn apply(&mut self, engine: &mut Engine, id: StreamId, message: StreamMessage, payload: View<'_>) {
        // The peer sends until it hears that this side has dropped the stream.
        let Some(stream) = find(&mut self.streams, id) else { return };
        let Stream { serial, ref mut receiving, ref mut sending, .. } = *stream;
        match message.kind {
            StreamKind::Data | StreamKind::LastData if receiving.keep(message, payload, &mut self.pool) => {
                self.changed.push(WaitKey::Reader(serial));
            }
            StreamKind::End if message.value == receiving.received() => {
                receiving.end_with(Ok(()));
                self.changed.push(WaitKey::Reader(serial));
            }
            StreamKind::Grant => {
                sending.raise_limit(message.value);
                self.changed.push(WaitKey::Writer(serial));
            }
            StreamKind::Close => {
                let about = |what| engine.error_about(id.peer, ErrorKind::Closed, what);
                sending.fail(about("has dropped the stream, and reads no more"), Some(message.value));
                self.changed.extend(stream.fail(&about("dropped the stream without shutting it down")));
            }
            _ if sending.has_failed() => {}
            _ => {
                tell(engine, id, StreamKind::Close, receiving.position());
                let what = "sent bytes that leave a gap in a stream, or exceed its window";
                self.changed.extend(stream.fail(&engine.error_about(id.peer, ErrorKind::Protocol, what)));
            }
        }
    }

    pub fn end_session(&mut self, peer: Endpoint, end: &SessionEnd) {
        let streams = self.streams.get_mut(&peer).into_iter().flat_map(HashMap::values_mut);
        self.changed
            .extend(streams.filter(|it| it.earlier_ends < end.count).flat_map(|it| it.fail(&end.error)));
    }
}

fn tell(engine: &mut Engine, id: StreamId, kind: StreamKind, value: u64) {
    // Without a payload it fails only at the end of the session, which fails the stream on both sides.
    let _ = engine.send_or_queue(id.peer, &arguments(id, kind, value), &[]);
}
