//! The messages of wireup: their plaintext envelope, and the bodies that travel encrypted inside it.

use std::net::IpAddr;

use super::{
    Malformed, Partition, VERSION,
    address::Address,
    codec::{Reader, Writer},
    verbs::{MAX_PORTS, PortOffer},
};

const MAGIC: [u8; 4] = *b"LNWR";
/// The envelope's head never changes, so that any two releases can name each other's version.
pub const HEAD_LEN: usize = 9;
pub const MAX_BODY: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandshakeStep {
    /// Sent in the clear in place of any other step.
    Refusal = 0,
    Request = 1,
    Reply = 2,
    Commit = 3,
    CommitReply = 4,
}

/// The start of an envelope. Of another wire version's, only the version is read.
#[derive(Debug, PartialEq, Eq)]
pub enum Head {
    Ours { step: HandshakeStep, len: usize },
    OtherVersion(u16),
}

pub fn envelope(step: HandshakeStep, body: &[u8]) -> Vec<u8> {
    let mut out = Writer::default();
    out.put(MAGIC).put(VERSION.to_le_bytes()).put([step as u8]).sized(body);
    out.0
}

/// Reads the start of an envelope. `None` means that more bytes are needed.
pub fn read_head(bytes: &[u8]) -> Result<Option<Head>, Malformed> {
    if bytes.iter().zip(MAGIC).any(|(&got, wanted)| got != wanted) {
        return Err(Malformed("it does not speak Lanewire"));
    }
    if bytes.len() < HEAD_LEN {
        return Ok(None);
    }
    let mut input = Reader(&bytes[MAGIC.len()..]);
    let (version, step, len) = (input.u16()?, input.u8()?, usize::from(input.u16()?));
    let steps = [
        HandshakeStep::Refusal,
        HandshakeStep::Request,
        HandshakeStep::Reply,
        HandshakeStep::Commit,
        HandshakeStep::CommitReply,
    ];
    match steps.get(usize::from(step)) {
        _ if version != VERSION => Ok(Some(Head::OtherVersion(version))),
        Some(&step) if len <= MAX_BODY => Ok(Some(Head::Ours { step, len })),
        _ => Err(Malformed("its handshake is malformed")),
    }
}

/// The first message. `worker` is the one that the dialler wants, or 0 for whichever owns the listener.
pub struct Request<'a> {
    pub worker: u64,
    pub noise: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn encode(&self) -> Vec<u8> {
        [&self.worker.to_le_bytes()[..], self.noise].concat()
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        Ok(Self { worker: input.u64()?, noise: input.0 })
    }

    /// What the handshake's keys are bound to.
    pub fn prologue(worker: u64) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &worker.to_le_bytes()].concat()
    }
}

/// Why a worker refuses a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Version,
    Secret,
    OtherWorker,
    Limit(String),
    /// A limit that the worker has reached because of its other handshakes, so a later try may succeed.
    Busy(String),
    Other(String),
}

impl Refusal {
    pub fn encode(&self) -> Vec<u8> {
        let (code, text) = match self {
            Self::Other(text) => (0, text.as_str()),
            Self::Version => (1, ""),
            Self::Secret => (2, ""),
            Self::OtherWorker => (3, ""),
            Self::Limit(text) => (4, text.as_str()),
            Self::Busy(text) => (5, text.as_str()),
        };
        let mut out = Writer::default();
        out.put([code]).text(text);
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        Ok(match (input.u8()?, input.text()?) {
            (1, _) => Self::Version,
            (2, _) => Self::Secret,
            (3, _) => Self::OtherWorker,
            (4, text) => Self::Limit(text),
            (5, text) => Self::Busy(text),
            (_, text) => Self::Other(text),
        })
    }
}

/// A worker's address, settings and resources. It sends them only to a peer that has authenticated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerInfo {
    pub address: Address,
    pub name: String,
    pub release: String,
    pub rank: Option<u32>,
    pub has_heavy_barrier: bool,
    pub allows_tcp: bool,
    pub allows_udp: bool,
    pub encryption: Encryption,
    pub partition: Partition,
    pub resources: Vec<Offer>,
    /// The usable RDMA ports. If there are none, `verbs_refusal` says why.
    pub ports: Vec<PortOffer>,
    pub verbs_refusal: String,
}

/// Which tcp and udp lanes a worker wants encrypted. The stricter of two workers' settings applies to the
/// pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encryption {
    Never,
    BetweenHosts,
    Always,
}

impl Encryption {
    pub fn applies(self, stays_on_host: bool) -> bool {
        self == Self::Always || (self == Self::BetweenHosts && !stays_on_host)
    }
}

/// One resource in a [`PeerInfo`]. The transport is given by name, so one that this release does not know is
/// just never chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub transport: String,
    pub device: String,
    pub ip: Option<IpAddr>,
    pub latency_nanos: u32,
    pub megabytes_per_second: u32,
}

impl PeerInfo {
    /// The most resources that are sent, so that a handshake message always fits [`MAX_BODY`].
    const MAX_RESOURCES: usize = 48;

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.sized(&self.address.to_bytes()).text(&self.name).text(&self.release);
        let [always, never] =
            [Encryption::Always, Encryption::Never].map(|setting| self.encryption == setting);
        let flags = [self.has_heavy_barrier, self.allows_tcp, self.allows_udp, always, never];
        let flags = flags.into_iter().rfold(0, |bits, flag| bits << 1 | u8::from(flag));
        out.put(self.rank.unwrap_or(u32::MAX).to_le_bytes()).put([flags]).put(self.partition.0.to_le_bytes());
        out.put([self.resources.len().min(Self::MAX_RESOURCES) as u8]);
        for offer in self.resources.iter().take(Self::MAX_RESOURCES) {
            let mut entry = Writer::default();
            entry
                .text(&offer.transport)
                .text(&offer.device)
                .text(&offer.ip.map_or(String::new(), |ip| ip.to_string()));
            entry.put(offer.latency_nanos.to_le_bytes()).put(offer.megabytes_per_second.to_le_bytes());
            out.sized(&entry.0);
        }
        out.text(&self.verbs_refusal).put([self.ports.len() as u8]);
        self.ports.iter().for_each(|port| _ = out.sized(&port.encode()));
        out.0
    }

    /// Skips any bytes after the known fields, here and in each resource, so that a newer release can add
    /// fields.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        let (address, name, release) = (Address::unpack(input.sized()?)?, input.text()?, input.text()?);
        let (rank, flags) = (Some(input.u32()?).filter(|&rank| rank != u32::MAX), input.u8()?);
        let [has_heavy_barrier, allows_tcp, allows_udp, always, never] =
            [1, 2, 4, 8, 16].map(|bit| flags & bit != 0);
        let encryption = match (always, never) {
            (true, _) => Encryption::Always,
            (false, true) => Encryption::Never,
            (false, false) => Encryption::BetweenHosts,
        };
        let partition = Partition(input.u16()?);
        let resources = (0..input.u8()?).map(|_| {
            let mut entry = Reader(input.sized()?);
            Ok(Offer {
                transport: entry.text()?,
                device: entry.text()?,
                ip: entry.text()?.parse().ok(),
                latency_nanos: entry.u32()?,
                megabytes_per_second: entry.u32()?,
            })
        });
        let (mut resources, verbs_refusal) = (resources.collect::<Result<Vec<_>, _>>()?, input.text()?);
        let ports = (0..input.u8()?).map(|_| PortOffer::decode(input.sized()?));
        let mut ports = ports.collect::<Result<Vec<_>, _>>()?;
        resources.truncate(Self::MAX_RESOURCES);
        ports.truncate(MAX_PORTS);
        Ok(Self {
            address,
            name,
            release,
            rank,
            has_heavy_barrier,
            allows_tcp,
            allows_udp,
            encryption,
            partition,
            resources,
            ports,
            verbs_refusal,
        })
    }
}

/// One side's state of a session, as the handshake exchanges it. A session outlives the connections that
/// carry it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionPosition {
    pub session: u64,
    /// Grows each time the session is connected anew, replacing its old connections.
    pub epoch: u32,
    /// How many bytes of the other side's stream this side has received.
    pub received: u64,
    /// The eager credit that a new session starts with.
    pub credit: u64,
    /// Whether the connection joins the session's others, and does not replace them.
    pub adds_rail: bool,
    /// The UDP port on which the accepting side receives the rail's packets, or 0.
    pub udp_port: u16,
    /// A digest of this side's host and of the connection's two ends, if it sees both on that host. Otherwise 0.
    pub locality: u128,
}

impl SessionPosition {
    fn write(&self, out: &mut Writer) {
        out.put(self.session.to_le_bytes()).put(self.epoch.to_le_bytes());
        out.put(self.received.to_le_bytes()).put(self.credit.to_le_bytes());
        out.put([self.adds_rail.into()]).put(self.udp_port.to_le_bytes()).put(self.locality.to_le_bytes());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            session: input.u64()?,
            epoch: input.u32()?,
            received: input.u64()?,
            credit: input.u64()?,
            adds_rail: input.u8()? != 0,
            udp_port: input.u16()?,
            locality: u128::from_le_bytes(input.array()?),
        })
    }
}

/// The dialler's choice of this connection among those that answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub session_position: SessionPosition,
    /// The listener that the session came through, or `None` for the one session between two addresses.
    pub listener_port: Option<u16>,
    pub info: PeerInfo,
}

impl Commit {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        self.session_position.write(&mut out);
        out.put(self.listener_port.unwrap_or(0).to_le_bytes()).sized(&self.info.encode());
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        let (session_position, port) = (SessionPosition::read(&mut input)?, input.u16()?);
        Ok(Self {
            session_position,
            listener_port: (port != 0).then_some(port),
            info: PeerInfo::decode(input.sized()?)?,
        })
    }
}

/// The answer to a request: the worker's [`PeerInfo`], and the port of the public listener that was reached,
/// if any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub listener_port: Option<u16>,
    pub info: PeerInfo,
}

impl Reply {
    pub fn encode(listener_port: Option<u16>, info: &PeerInfo) -> Vec<u8> {
        let mut out = Writer::default();
        out.put(listener_port.unwrap_or(0).to_le_bytes()).sized(&info.encode());
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        let port = input.u16()?;
        Ok(Self { listener_port: (port != 0).then_some(port), info: PeerInfo::decode(input.sized()?)? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitReply {
    Accepted(SessionPosition),
    /// Both sides dialled at once, and the other connection wins. That is the one dialled by the lower worker
    /// id.
    Crossed,
    /// The session to be resumed has ended here.
    Forgotten,
    /// The session has ended here with a goodbye, whose acknowledgement was lost.
    ClosedInOrder,
}

impl CommitReply {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        match self {
            Self::Accepted(session_position) => session_position.write(out.put([0])),
            Self::Crossed => drop(out.put([1])),
            Self::Forgotten => drop(out.put([2])),
            Self::ClosedInOrder => drop(out.put([3])),
        }
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        match input.u8()? {
            0 => SessionPosition::read(&mut input).map(Self::Accepted),
            1 => Ok(Self::Crossed),
            2 => Ok(Self::Forgotten),
            3 => Ok(Self::ClosedInOrder),
            _ => Err(Malformed("its verdict is unknown")),
        }
    }
}
