//! The messages of the verbs transport: ports, queue pair parameters and memory windows.

use std::net::Ipv6Addr;

use super::{
    Malformed,
    codec::{Field, Reader, Writer, decode, encode, wire_enum, wire_struct},
};

pub const MAX_PORTS: usize = 8;
pub const MAX_GIDS: usize = 8;
pub const MAX_LANES: usize = 4;
/// A lane may have this many queue pairs. The n-th of lane l has the number `l + n * MAX_LANES`.
pub const PAIRS_PER_LANE: usize = 4;
pub const MAX_PAIRS: usize = MAX_LANES * PAIRS_PER_LANE;
pub const MAX_NOTE: usize = 512;
/// The least credit that a connection starts with. Less would make the two ends return credit to each other for ever.
pub const LEAST_CREDIT: usize = 4;
/// How many bytes can be read at a queue pair's flush address. That is the largest MTU.
pub const FLUSH_LEN: usize = 4096;
pub const SEND_HEAD_LEN: usize = 12;

/// Starts a send that has `len` bytes of the stream from `position` on, and lets its receiver post `credit` more sends.
/// Any further bytes are padding.
#[inline]
pub fn send_head(position: u64, len: u16, credit: u16) -> [u8; SEND_HEAD_LEN] {
    let mut head = [0; SEND_HEAD_LEN];
    head[..8].copy_from_slice(&position.to_le_bytes());
    head[8..10].copy_from_slice(&len.to_le_bytes());
    head[10..].copy_from_slice(&credit.to_le_bytes());
    head
}

/// A send's position, its bytes of the stream and its credit.
#[inline]
pub fn cut_send(send: &[u8]) -> Result<(u64, &[u8], u16), Malformed> {
    const SHORT: Malformed = Malformed("a send is cut short");
    let (&[position @ .., l0, l1, c0, c1], rest) = send.split_first_chunk::<SEND_HEAD_LEN>().ok_or(SHORT)?;
    let position = Some(u64::from_le_bytes(position)).filter(|&position| position <= i64::MAX as u64);
    Ok((
        position.ok_or(Malformed("a send lies past the end of any stream"))?,
        rest.get(..u16::from_le_bytes([l0, l1]).into()).ok_or(SHORT)?,
        u16::from_le_bytes([c0, c1]),
    ))
}

/// An RDMA port, as a worker offers it in the handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortOffer {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub latency_nanos: u32,
    pub megabytes_per_second: u32,
    pub gids: Vec<Gid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub value: Ipv6Addr,
    pub kind: GidKind,
    /// How many of its leading bits name its subnet.
    pub prefix: u8,
    /// The partition key to use with it. A port lists a GID once for each key that it offers.
    pub pkey: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
    /// A kind from a newer release. It pairs with nothing.
    Unknown,
}

wire_struct!(PortOffer: name, latency_nanos, megabytes_per_second, gids; at most MAX_PORTS);
wire_struct!(Gid: value, kind, prefix, pkey; at most MAX_GIDS);
wire_enum!(GidKind: 0 => InfiniBand, 1 => RoceV1, 2 => RoceV2, 255 => Unknown, else _ => Ok(Self::Unknown));

/// One end of a path: a port and one of its GIDs, as indices into the offered lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct End {
    pub port: u8,
    pub gid: u8,
}

/// What the other end needs to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePairInfo {
    pub pair: u32,
    /// The first packet sequence number (PSN).
    pub first_packet: u32,
    pub lid: u16,
    pub mtu: u8,
    /// How many incoming RDMA reads may be outstanding (`max_dest_rd_atomic`).
    pub reads_answered: u8,
    pub needs_global_route: bool,
    pub max_message: u32,
    /// How many sends the other end may post at first.
    pub credit: u16,
    /// The address and remote key of the zeros that are read to flush RDMA writes, and to probe the path.
    pub flush_address: u64,
    pub flush_key: u32,
}

/// A control message about a verbs lane. It travels in a TCP record outside the stream, as the stream may
/// have no working lane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    /// The number of the lane's queue pair.
    pub lane: u8,
    /// Counts the dialler's tries, so that a note which comes late or twice is skipped.
    pub attempt: u32,
    pub event: LaneEvent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LaneEvent {
    Connect {
        from: End,
        to: End,
        qp_info: QueuePairInfo,
    },
    Accept(QueuePairInfo),
    /// The lane is down. Without a reason, the path works, and only the queue pairs must be connected anew.
    Down(Option<String>),
    /// The lane is down because its sender's adapter has failed, perhaps with writes that it had acknowledged.
    Reset(String),
}

wire_struct!(End: port, gid);
wire_struct!(QueuePairInfo: pair, first_packet, lid, mtu, reads_answered, needs_global_route, max_message,
    credit, flush_address, flush_key);
wire_struct!(Note: lane, attempt, event);
wire_enum!(LaneEvent: 0 => Connect { from, to, qp_info }, 1 => Accept(qp_info), 2 => Down(reason), 3 => Reset(reason),
    else _ => Err(Malformed("a note is of an unknown kind")));

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let note: Self = decode(bytes)?;
        match note.event {
            _ if usize::from(note.lane) >= MAX_PAIRS => Err(Malformed("it has too many verbs lanes")),
            LaneEvent::Connect { qp_info: info, .. } | LaneEvent::Accept(info)
                if !(1..=5).contains(&info.mtu)
                    || info.max_message < 256
                    || usize::from(info.credit) < LEAST_CREDIT
                    || (info.pair | info.first_packet) >= 1 << 24 =>
            {
                Err(Malformed("its queue pair is impossible"))
            }
            _ => Ok(note),
        }
    }
}

/// Memory that its owner has registered for RDMA by this side.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub len: u64,
    pub rights: u8,
    /// The low byte of its virtual address at the owner, from which a counter's alignment is checked.
    pub address_low_byte: u8,
    /// The owner's port through which atomics must go, if they may be the adapter's.
    pub atomic_port: Option<u8>,
    pub remote_keys: Vec<RemoteKey>,
}

/// The RDMA address and the remote key of a window's first byte, and where they are valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    pub scope: Scope,
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// On every connection to this port of the owner's.
    Port(u8),
    /// On one connection alone, as a memory window is tied to its queue pair.
    Pair { number: u8, attempt: u32 },
}

wire_struct!(Window: len, rights, address_low_byte, atomic_port, remote_keys);
wire_struct!(RemoteKey: scope, address, key; at most MAX_PAIRS);
wire_enum!(Scope: 0 => Port(port), 1 => Pair { number, attempt },
    else _ => Err(Malformed("a remote key has an unknown scope")));

impl Window {
    /// The address and the key that are valid in any of these scopes.
    pub fn remote_key(&self, scopes: &[Scope]) -> Option<(u64, u32)> {
        self.remote_keys.iter().find(|it| scopes.contains(&it.scope)).map(|it| (it.address, it.key))
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Empty input decodes to a window that gives no access.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.is_empty() { Ok(Self::default()) } else { decode(bytes) }
    }
}
