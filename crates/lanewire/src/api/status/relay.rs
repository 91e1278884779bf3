//! Spreads a query over a job. Each worker passes it on to the peers that it is connected to, and passes their reports back
//! the way that the query came.

use std::{
    sync::{Arc, Mutex, OnceLock, PoisonError, mpsc::SyncSender},
    time::{Duration, Instant},
};

use super::{Process, Report};
use crate::{
    message::{Endpoint, Envelope, Status},
    os,
    protocol::{Engine, GroupListener, STATUS_CHANNEL},
    wire::{
        collective::CONTROL,
        decode, encode,
        status::{Bytes, PIECE_LEN, Piece, StatusMessage},
    },
};

/// A query is remembered for this long, so that it is answered once however many ways it comes.
pub const LIFETIME: Duration = Duration::from_secs(10);
const MAX_QUERIES: usize = 256;

/// Where the reports for a query go.
#[derive(Clone)]
pub enum Asker {
    Local(SyncSender<Piece>),
    Peer(Endpoint),
}

#[derive(Default)]
pub struct Relay {
    queries: Mutex<Vec<(u64, Asker, Instant)>>,
    process: OnceLock<Box<Process>>,
}

impl Asker {
    fn pass(&self, engine: &mut Engine, query: u64, piece: Piece) {
        match self {
            Self::Local(client) => _ = client.try_send(piece),
            Self::Peer(peer) => send(engine, *peer, &encode(&StatusMessage::Piece { query, piece })),
        }
    }
}

/// It makes no operation that the program would wait for, and drops the message if the send queue is full.
fn send(engine: &mut Engine, to: Endpoint, bytes: &[u8]) {
    let envelope = Envelope { channel: STATUS_CHANNEL, ..Envelope::tag(CONTROL) };
    if engine.is_member(to) && envelope.try_send(engine, to, bytes).is_ok() {
        engine.wake_peer(to);
    }
}

fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

impl Relay {
    /// The engine passes it the queries for as long as the result lives.
    pub fn attach(engine: &mut Engine) -> Arc<Self> {
        let relay = Arc::new(Self::default());
        engine.add_group(STATUS_CHANNEL, None, relay.clone());
        relay
    }

    /// Sends this worker's own report.
    pub(super) fn answer(&self, engine: &mut Engine, query: u64, asker: &Asker) {
        let report = Report {
            process: Process::clone(self.process.get_or_init(|| Box::new(Process::of(None)))),
            ..engine.report()
        };
        let bytes = encode(&report);
        for (index, part) in bytes.chunks(PIECE_LEN).enumerate() {
            let (offset, total) = ((index * PIECE_LEN) as u32, bytes.len() as u32);
            asker.pass(
                engine,
                query,
                Piece { worker: report.worker, offset, total, bytes: Bytes(part.into()) },
            );
        }
    }

    pub(super) fn spread(&self, engine: &mut Engine, id: u64, asker: Asker) {
        let (mut queries, now) = (self.queries.lock().unwrap_or_else(PoisonError::into_inner), os::now());
        queries.retain(|query| now - query.2 < LIFETIME);
        if queries.len() == MAX_QUERIES || queries.iter().any(|query| query.0 == id) {
            return;
        }
        queries.push((id, asker.clone(), now));
        drop(queries);
        self.answer(engine, id, &asker);
        let query = encode(&StatusMessage::Query { id, user: own_user() });
        for peer in
            engine.members().into_iter().filter(|&peer| !matches!(asker, Asker::Peer(from) if from == peer))
        {
            send(engine, peer, &query);
        }
    }
}

impl GroupListener for Relay {
    fn on_control(&self, engine: &mut Engine, status: Status, bytes: &[u8]) {
        engine.discount_status_message();
        match decode(bytes) {
            _ if !engine.is_member(status.source) => {}
            Ok(StatusMessage::Query { id, user }) if user == own_user() => {
                self.spread(engine, id, Asker::Peer(status.source));
            }
            Ok(StatusMessage::Piece { query, piece }) => {
                let queries = self.queries.lock().unwrap_or_else(PoisonError::into_inner);
                let asker = queries.iter().find(|it| it.0 == query).map(|it| it.1.clone());
                drop(queries);
                asker.inspect(|asker| asker.pass(engine, query, piece));
            }
            _ => {}
        }
    }
}
