//! The messages of wireup: their plaintext envelope, and the bodies that travel encrypted inside it.

use std::net::IpAddr;

use super::{
    Malformed, Partition, VERSION,
    address::Address,
    codec::{Field, Reader, Writer, wire_enum, wire_struct},
    verbs::PortOffer,
};

const MAGIC: [u8; 4] = *b"LNWR";
/// The envelope's head never changes, so that any two releases can name each other's version.
pub const HEAD_LEN: usize = 9;
pub const MAX_BODY: usize = 8192;
const MALFORMED: Malformed = Malformed("its handshake is malformed");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandshakeStep {
    /// Sent in the clear in place of any other step.
    Refusal,
    Request,
    Reply,
    Commit,
    CommitReply,
}

wire_enum!(HandshakeStep: 0 => Refusal, 1 => Request, 2 => Reply, 3 => Commit, 4 => CommitReply, else _ =>
    Err(MALFORMED));

/// The start of an envelope. Of another wire version's, only the version is read.
#[derive(Debug, PartialEq, Eq)]
pub enum Head {
    Ours { step: HandshakeStep, len: usize },
    OtherVersion(u16),
}

pub fn envelope(step: HandshakeStep, body: &[u8]) -> Vec<u8> {
    let mut out = Writer::default();
    out.put(&MAGIC).put(&VERSION).put(&step).sized(body);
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
    match (input.get()?, input.get(), usize::from(input.get::<u16>()?)) {
        (VERSION, Ok(step), len @ ..=MAX_BODY) => Ok(Some(Head::Ours { step, len })),
        (VERSION, ..) => Err(MALFORMED),
        (other, ..) => Ok(Some(Head::OtherVersion(other))),
    }
}

/// The first message. `worker` is the one that the dialler wants, or 0 for whichever owns the listener.
#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub worker: u64,
    /// Noise's first message: a public key and a tag.
    pub noise: [u8; 48],
}

wire_struct!(Request: worker, noise);

impl Request {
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

wire_enum!(Refusal: 0 => Other(text), 1 => Version, 2 => Secret, 3 => OtherWorker, 4 => Limit(text), 5 =>
    Busy(text),
    else input => input.get().map(Self::Other));

/// A worker's address, settings and resources. It sends them only to a peer that has authenticated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerInfo {
    pub address: Address,
    pub name: String,
    pub rank: Option<u32>,
    /// A bit for each allowed transport that needs only a handshake.
    pub transports: u16,
    pub encryption: Encryption,
    pub partition: Partition,
    pub devices: Vec<DeviceOffer>,
    /// The usable RDMA ports. If there are none, `verbs_refusal` says why.
    pub ports: Vec<PortOffer>,
    pub verbs_refusal: String,
}

wire_struct!(PeerInfo: address, name, rank, transports, encryption, partition,
    devices, ports, verbs_refusal);
wire_struct!(Partition: 0);

/// Which tcp and udp lanes a worker wants encrypted. The stricter of two workers' settings applies to the
/// pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encryption {
    Never,
    BetweenHosts,
    Always,
}

wire_enum!(Encryption: 0 => Never, 1 => BetweenHosts, 2 => Always, else _ => Err(MALFORMED));

impl Encryption {
    pub fn applies(self, stays_on_host: bool) -> bool {
        self == Self::Always || (self == Self::BetweenHosts && !stays_on_host)
    }
}

/// An IP address of a worker, and the network device that has it. Addresses on one device make only one rail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceOffer {
    pub name: String,
    pub ip: IpAddr,
}

// The limit keeps every handshake message within `MAX_BODY`.
wire_struct!(DeviceOffer: name, ip; at most 48);

impl PeerInfo {
    /// Each address that another host can dial, with the name of its device, or an empty one if that was not told.
    pub fn offers(&self) -> Vec<DeviceOffer> {
        let named = |ip| self.devices.iter().find(|device| device.ip == ip).cloned();
        let ips = self.address.ips.iter().filter(|ip| !ip.is_loopback());
        ips.map(|&ip| named(ip).unwrap_or(DeviceOffer { name: String::new(), ip })).collect()
    }
}

/// A worker's devices, as it tells them to a connected peer in a note.
#[derive(Debug, PartialEq, Eq)]
pub struct DeviceNote(pub Vec<DeviceOffer>);

impl DeviceNote {
    /// Its first byte, where other notes have the number of a verbs lane.
    pub const LANE: u8 = u8::MAX;

    /// The last devices are left out if the note would be too long.
    pub fn encode(mut self) -> Vec<u8> {
        while super::encode(&self.0).len() >= super::verbs::MAX_NOTE {
            self.0.pop();
        }
        [&[Self::LANE][..], &super::encode(&self.0)].concat()
    }

    /// `None` for another kind of note.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, super::Malformed> {
        bytes.strip_prefix(&[Self::LANE]).map(|list| super::decode(list).map(Self)).transpose()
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

wire_struct!(SessionPosition: session, epoch, received, credit, adds_rail, udp_port, locality);

/// The dialler's choice of this connection among those that answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub session_position: SessionPosition,
    /// The listener that the session came through, or `None` for the one session between two addresses.
    pub listener_port: Option<u16>,
    pub info: PeerInfo,
}

wire_struct!(Commit: session_position, listener_port, info);

/// The answer to a request: the worker's [`PeerInfo`], and the port of the public listener that was reached,
/// if any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub listener_port: Option<u16>,
    pub info: PeerInfo,
}

wire_struct!(Reply: listener_port, info);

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

wire_enum!(CommitReply: 0 => Accepted(position), 1 => Crossed, 2 => Forgotten, 3 => ClosedInOrder,
    else _ => Err(Malformed("its answer is unknown")));
