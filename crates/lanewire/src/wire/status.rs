//! A worker's report on itself, and the messages that ask for it and carry it. None holds a payload, a key or a secret.
#![allow(missing_docs, reason = "these types serve the command, and are not API")]

use super::{
    Malformed,
    codec::{Field, Reader, Writer, wire_enum, wire_struct},
};

/// The most bytes of a report in one [`Piece`], so that this fits a control message.
pub const PIECE_LEN: usize = 4000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub worker: u64,
    pub process: Process,
    /// Its rank in a job of Lanewire's own.
    pub rank: Option<u32>,
    /// Whether its owner is in the library, polls it or sleeps on it.
    pub is_waiting: bool,
    /// If its owner waits for the other ranks to join, the size of the job, or 0 if that is not known.
    pub joining: Option<u32>,
    /// For how long at least no operation has begun or ended.
    pub quiet_millis: u64,
    pub peers: Box<[Peer]>,
    pub lanes: Box<[Lane]>,
    /// The oldest and the newest of `wait_count`.
    pub waits: Box<[Wait]>,
    pub wait_count: u64,
    /// The oldest of `unmatched_count`.
    pub unmatched: Box<[Unmatched]>,
    pub unmatched_count: u64,
    pub unmatched_bytes: u64,
    pub strangers: u64,
    pub dropped_packets: u64,
    pub groups: Box<[Group]>,
    pub events: Box<[Event]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub host: String,
    pub pid: u32,
    pub program: String,
    /// The rank that a launcher gave it.
    pub rank: Option<u32>,
    /// It is the same for the processes that one launcher started on this host.
    pub launch: u64,
    /// How many those are, if the launcher says.
    pub local_ranks: Option<u32>,
    /// `open-mpi`, `mpich` or nothing, and then `ucp`, `ofi` or nothing.
    pub mpi: String,
    pub route: String,
    pub is_stopped: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub worker: u64,
    pub rank: Option<u32>,
    /// `host:pid`, as the peer has said it.
    pub name: String,
    /// Whether it is connected by its address, and so passes on a query.
    pub is_member: bool,
    /// Why it is not connected.
    pub outage: Option<String>,
    /// Why a faster transport that both should have is not used.
    pub fallback: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lane {
    pub name: String,
    /// `None` for the sums of the lanes that have ended.
    pub peer: Option<u64>,
    pub is_up: bool,
    pub counters: Box<[Counter]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counter {
    pub name: String,
    pub value: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wait {
    pub operation: String,
    /// The workers that it waits for.
    pub peers: Box<[u64]>,
    pub channel: u32,
    pub tag: Option<u64>,
    pub mask: u64,
    /// For how long at least it has waited.
    pub millis: u64,
    /// For a collective, its group and its number there.
    pub group: Option<u64>,
    pub number: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unmatched {
    pub peer: u64,
    pub channel: u32,
    pub tag: u64,
    pub len: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Group {
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    pub started: u64,
    pub has_failed: bool,
    /// Its last calls, the newest last.
    pub recent: Box<[String]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    pub millis_ago: u64,
    pub text: String,
}

/// A part of one worker's encoded report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub worker: u64,
    pub offset: u32,
    pub total: u32,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StatusMessage {
    /// Asks a worker and all that it is connected to for their reports, on behalf of this user.
    Query {
        id: u64,
        user: u32,
    },
    Piece {
        query: u64,
        piece: Piece,
    },
    /// The first message to a local client: the workers that are being asked.
    Workers(Box<[u64]>),
}

wire_struct!(Report: worker, process, rank, is_waiting, joining, quiet_millis, peers, lanes, waits, wait_count, unmatched,
    unmatched_count, unmatched_bytes, strangers, dropped_packets, groups, events);
wire_struct!(Process: host, pid, program, rank, launch, local_ranks, mpi, route, is_stopped);
wire_struct!(Peer: worker, rank, name, is_member, outage, fallback);
wire_struct!(Lane: name, peer, is_up, counters);
wire_struct!(Counter: name, value);
wire_struct!(Wait: operation, peers, channel, tag, mask, millis, group, number);
wire_struct!(Unmatched: peer, channel, tag, len);
wire_struct!(Group: id, rank, size, started, has_failed, recent);
wire_struct!(Event: millis_ago, text);
wire_struct!(Piece: worker, offset, total, bytes);
wire_enum!(StatusMessage:
    1 => Query { id, user },
    2 => Piece { query, piece },
    3 => Workers(workers),
    else _ => Err(Malformed("it is of an unknown kind"))
);

impl Field for Bytes {
    fn write(&self, out: &mut Writer) {
        out.sized(&self.0);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self(input.sized()?.into()))
    }
}

/// A list of any length. Each entry has its length, so that a newer release can add fields to it.
impl<T: Field> Field for Box<[T]> {
    fn write(&self, out: &mut Writer) {
        out.put(&(self.len() as u32));
        self.iter().for_each(|entry| out.sized(&super::encode(entry)));
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        (0..input.get::<u32>()?).map(|_| super::decode(input.sized()?)).collect()
    }
}

/// Takes one message, after its length, from the start of a stream. `None` if it has not all come.
pub fn take_message(stream: &mut &[u8]) -> Option<Result<StatusMessage, Malformed>> {
    let mut input = Reader(stream);
    let message = super::decode(input.sized().ok()?);
    *stream = input.0;
    Some(message)
}
