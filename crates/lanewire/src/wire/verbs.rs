//! The messages of the verbs transport: ports, queue pair parameters and memory windows.

use std::net::Ipv6Addr;

use super::{
    Malformed,
    codec::{Reader, Writer},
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
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
    /// A kind from a newer release. It pairs with nothing.
    Unknown = 255,
}

impl PortOffer {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.text(&self.name).put(self.pkey.to_le_bytes()).put(self.latency_nanos.to_le_bytes());
        out.put(self.megabytes_per_second.to_le_bytes()).put([self.gids.len() as u8]);
        for gid in &self.gids {
            out.put(gid.value.octets()).put([gid.kind as u8, gid.prefix]);
        }
        out.0
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        let (name, pkey) = (input.text()?, input.u16()?);
        let (latency_nanos, megabytes_per_second) = (input.u32()?, input.u32()?);
        let gids = (0..usize::from(input.u8()?).min(MAX_GIDS)).map(|_| {
            let (value, [kind, prefix]) = (input.array::<16>()?.into(), input.array()?);
            let kinds = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
            let kind = kinds.get(usize::from(kind)).copied().unwrap_or(GidKind::Unknown);
            Ok(Gid { value, kind, prefix: prefix.min(128) })
        });
        Ok(Self { name, pkey, latency_nanos, megabytes_per_second, gids: gids.collect::<Result<_, _>>()? })
    }
}

/// One end of a path: a port and one of its GIDs, as indices into the offered lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    pub flush_byte: (u64, u32),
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

impl QueuePairInfo {
    fn write(&self, out: &mut Writer) {
        out.put(self.pair.to_le_bytes()).put(self.first_packet.to_le_bytes()).put(self.lid.to_le_bytes());
        out.put([self.mtu, self.reads_answered, self.needs_global_route.into()]);
        out.put(self.max_message.to_le_bytes())
            .put(self.flush_byte.0.to_le_bytes())
            .put(self.flush_byte.1.to_le_bytes());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        let qp_info = Self {
            pair: input.u32()?,
            first_packet: input.u32()?,
            lid: input.u16()?,
            mtu: input.u8()?,
            reads_answered: input.u8()?,
            needs_global_route: input.u8()? != 0,
            max_message: input.u32()?,
            flush_byte: (input.u64()?, input.u32()?),
        };
        let is_possible =
            qp_info.mtu != 0 && qp_info.max_message >= 256 && (qp_info.pair | qp_info.first_packet) < 1 << 24;
        is_possible.then_some(qp_info).ok_or(Malformed("its queue pair is impossible"))
    }
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.put([self.lane]).put(self.attempt.to_le_bytes());
        match &self.event {
            LaneEvent::Connect { from, to, qp_info } => {
                qp_info.write(out.put([0, from.port, from.gid, to.port, to.gid]))
            }
            LaneEvent::Accept(qp_info) => qp_info.write(out.put([1])),
            LaneEvent::Down(reason) => drop(out.put([2]).text(reason.as_deref().unwrap_or_default())),
        }
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        let (lane, attempt) = (input.u8()?, input.u32()?);
        let event = match input.u8()? {
            _ if usize::from(lane) >= MAX_LANES => return Err(Malformed("it has too many verbs lanes")),
            0 => {
                let mut end = || input.array().map(|[port, gid]| End { port, gid });
                LaneEvent::Connect { from: end()?, to: end()?, qp_info: QueuePairInfo::read(&mut input)? }
            }
            1 => LaneEvent::Accept(QueuePairInfo::read(&mut input)?),
            2 => LaneEvent::Down(Some(input.text()?).filter(|reason| !reason.is_empty())),
            _ => return Err(Malformed("a note is of an unknown kind")),
        };
        Ok(Self { lane, attempt, event })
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
        self.remote_keys
            .iter()
            .find(|remote_key| remote_key.0 == port)
            .map(|&(_, address, key)| (address, key))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.put(self.len.to_le_bytes()).put([
            self.rights,
            self.address_low_byte,
            self.remote_keys.len() as u8,
        ]);
        for (port, address, key) in &self.remote_keys {
            out.put([*port]).put(address.to_le_bytes()).put(key.to_le_bytes());
        }
        out.0
    }

    /// Empty input decodes to a window that gives no access.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let mut input = Reader(bytes);
        let (len, [rights, address_low_byte, count]) = (input.u64()?, input.array()?);
        let remote_keys =
            (0..usize::from(count).min(MAX_PORTS)).map(|_| Ok((input.u8()?, input.u64()?, input.u32()?)));
        Ok(Self { len, rights, address_low_byte, remote_keys: remote_keys.collect::<Result<_, _>>()? })
    }
}
