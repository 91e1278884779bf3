//! The messages of the verbs transport: ports, queue pair parameters and memory windows.

use std::net::Ipv6Addr;

use super::{
    Malformed,
    codec::{Field, Reader, Writer, decode, encode, wire_enum, wire_struct},
};

pub const MAX_PORTS: usize = 8;
pub const MAX_GIDS: usize = 8;
pub const MAX_LANES: usize = 4;
pub const MAX_NOTE: usize = 512;
/// Each send starts with the position of its bytes in the stream.
pub const SEND_HEAD_LEN: usize = 8;

#[inline]
pub fn send_head(position: u64) -> [u8; SEND_HEAD_LEN] {
    position.to_le_bytes()
}

#[inline]
pub fn cut_send(send: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    let (head, bytes) = send.split_first_chunk().ok_or(Malformed("a send is cut short"))?;
    let position = Some(u64::from_le_bytes(*head)).filter(|&position| position <= i64::MAX as u64);
    Ok((position.ok_or(Malformed("a send lies past the end of any stream"))?, bytes))
}

/// An RDMA port, as a worker offers it in the handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortOffer {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub pkey: u16,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
    /// A kind from a newer release. It pairs with nothing.
    Unknown,
}

wire_struct!(PortOffer: name, pkey, latency_nanos, megabytes_per_second, gids; at most MAX_PORTS);
wire_struct!(Gid: value, kind, prefix; at most MAX_GIDS);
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
    /// The address and remote key of the byte that is read to flush RDMA writes.
    pub flush_address: u64,
    pub flush_key: u32,
}

/// A control message about a verbs lane. It travels in a TCP record outside the stream, as the stream may
/// have no working lane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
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
}

wire_struct!(End: port, gid);
wire_struct!(QueuePairInfo: pair, first_packet, lid, mtu, reads_answered, needs_global_route, max_message,
    flush_address, flush_key);
wire_struct!(Note: lane, attempt, event);
wire_enum!(LaneEvent: 0 => Connect { from, to, qp_info }, 1 => Accept(qp_info), 2 => Down(reason),
    else _ => Err(Malformed("a note is of an unknown kind")));

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let note: Self = decode(bytes)?;
        match note.event {
            _ if usize::from(note.lane) >= MAX_LANES => Err(Malformed("it has too many verbs lanes")),
            LaneEvent::Connect { qp_info: info, .. } | LaneEvent::Accept(info)
                if info.mtu == 0 || info.max_message < 256 || (info.pair | info.first_packet) >= 1 << 24 =>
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
    /// For each of the owner's ports: its index, and the RDMA address and remote key of the first byte.
    pub remote_keys: Vec<(u8, u64, u32)>,
}

impl Window {
    pub fn remote_key(&self, port: u8) -> Option<(u64, u32)> {
        self.remote_keys.iter().find_map(|&(of, address, key)| (of == port).then_some((address, key)))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.put(&self.len).put(&[self.rights, self.address_low_byte, self.remote_keys.len() as u8]);
        self.remote_keys.iter().for_each(|(port, address, key)| _ = out.put(port).put(address).put(key));
        out.0
    }

    /// Empty input decodes to a window that gives no access.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let mut input = Reader(bytes);
        let (len, [rights, address_low_byte, count]) = (input.get()?, input.get()?);
        let remote_keys =
            (0..usize::from(count).min(MAX_PORTS)).map(|_| Ok((input.get()?, input.get()?, input.get()?)));
        Ok(Self { len, rights, address_low_byte, remote_keys: remote_keys.collect::<Result<_, _>>()? })
    }
}
