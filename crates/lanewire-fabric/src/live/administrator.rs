//! Queries for single records from the subnet administrator (SA).

use std::{fmt, net::Ipv6Addr};

use serde::Serialize;

use super::{
    Subnet,
    attributes::{self, KEYS_IN_BLOCK, NodeInfo},
    exchange::{ADMINISTRATION, Answer, Recipient, field, put, request, u16_at},
};
use crate::{Error, NodeKind, Pkey, Result, snapshot::Address, text::or_dash, values::trim_table};

const NODE_RECORD: u16 = 0x11;
const SWITCH_INFO_RECORD: u16 = 0x14;
const KEY_TABLE_RECORD: u16 = 0x33;
const PATH_RECORD: u16 = 0x35;

type Record = [u8; 200];

/// A port's key table as the subnet administrator has it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KeyTable {
    /// The LID of the port, or of its switch.
    pub lid: u16,
    /// The port's number.
    pub port: u8,
    /// The block of 32 slots, if only one was asked for.
    pub block: Option<u16>,
    /// The slots that the whole table has.
    pub capacity: u16,
    /// The keys by slot, from the start of the block or of the table up to the last slot in use.
    pub pkeys: Vec<Pkey>,
}

/// How to send from one port to another.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PathRecord {
    /// The sender's LID.
    pub source_lid: u16,
    /// The receiver's LID.
    pub destination_lid: u16,
    /// The sender's GID.
    pub source_gid: Ipv6Addr,
    /// The receiver's GID.
    pub destination_gid: Ipv6Addr,
    /// The partition.
    pub pkey: Pkey,
    /// The service level.
    pub service_level: u8,
    /// The largest payload, in bytes.
    pub mtu: Option<u16>,
    /// The rate in gigabits a second.
    pub gigabits: Option<f64>,
    /// A packet lives for 4.096 µs times 2 to this power.
    pub packet_lifetime: u8,
    /// Whether the path also works the other way.
    pub reversible: bool,
}

impl Subnet {
    /// The key table of the port at `lid`, which by default is this host's.
    ///
    /// `port` picks a port of a switch, and `block` picks 32 slots. The administrator needs its SA_Key for
    /// this.
    pub fn key_table(&mut self, lid: Option<u16>, port: Option<u8>, block: Option<u16>) -> Result<KeyTable> {
        let lid = lid.unwrap_or(self.exchange.wire.general.lid);
        let node = self.node_at(lid)?;
        let is_switch = node.kind == NodeKind::Switch;
        let port = match port {
            Some(port) if is_switch && port > node.port_count => {
                return Err(Error::Question(format!(
                    "the switch at LID {lid} has ports 0 to {}",
                    node.port_count
                )));
            }
            Some(port) if is_switch => port,
            None if is_switch => 0,
            None | Some(0) => node.port,
            Some(port) if port == node.port => port,
            Some(port) => {
                return Err(Error::Question(format!(
                    "LID {lid} is port {} of its node, not {port}",
                    node.port
                )));
            }
        };
        let mut capacity = node.key_slots;
        if is_switch && port != 0 {
            let record = self.get(SWITCH_INFO_RECORD, 1, &lid.to_be_bytes(), 0)?;
            capacity = record.map_or(0, |record| attributes::enforcement_slots(&record[4..]));
        }
        let blocks = capacity.div_ceil(KEYS_IN_BLOCK as u16);
        if let Some(block) = block.filter(|&block| block >= blocks) {
            return Err(Error::Question(format!(
                "the table has {capacity} slots, so it has no block {block}"
            )));
        }
        let mut pkeys = vec![];
        for block in block.map_or(0..blocks, |block| block..block + 1) {
            let wanted = [&lid.to_be_bytes()[..], &block.to_be_bytes(), &[port]].concat();
            let record =
                self.get(KEY_TABLE_RECORD, 0b111, &wanted, self.exchange.options.administration_key)?;
            let record = record.ok_or_else(|| {
                Error::Subnet(format!(
                    "the subnet administrator shows this host no key table for port {port} at LID {lid}"
                ))
            })?;
            pkeys.extend(attributes::keys(&record[8..]));
        }
        trim_table(&mut pkeys);
        Ok(KeyTable { lid, port, block, capacity, pkeys })
    }

    /// The path from one port to another, in a given partition or in any. `None` if the administrator has
    /// none.
    ///
    /// Ports are named by LID, GUID or host. Finding a host takes a scan.
    pub fn path(&mut self, from: &str, to: &str, pkey: Option<Pkey>) -> Result<Option<PathRecord>> {
        const LIDS_AND_COUNT: u64 = 1 << 4 | 1 << 5 | 1 << 12;
        const KEY: u64 = 1 << 13;
        let pkey = pkey.map(Pkey::checked).transpose()?;
        let mut snapshot = None;
        let (source, destination) = (self.lid_of(from, &mut snapshot)?, self.lid_of(to, &mut snapshot)?);
        let mut wanted = [0; 64];
        put(&mut wanted, 40, destination.to_be_bytes());
        put(&mut wanted, 42, source.to_be_bytes());
        wanted[49] = 1;
        put(&mut wanted, 50, pkey.map_or(0, |key| key.0 | 0x8000).to_be_bytes());
        let record = self.get(PATH_RECORD, LIDS_AND_COUNT | pkey.map_or(0, |_| KEY), &wanted, 0)?;
        Ok(record.as_ref().map(PathRecord::decode))
    }

    fn lid_of(&mut self, name: &str, scanned: &mut Option<crate::Snapshot>) -> Result<u16> {
        const PORT_GUID: u64 = 1 << 8;
        match Address::parse(name) {
            Some(Address::Lid(lid)) => return self.node_at(lid).map(|_| lid),
            Some(Address::Guid(guid)) => {
                let wanted = [&[0; 24][..], &guid.0.to_be_bytes()].concat();
                if let Some(record) = self.get(NODE_RECORD, PORT_GUID, &wanted, 0)? {
                    return Ok(u16_at(&record, 0));
                }
            }
            None => {}
        }
        // The administrator matches only whole descriptions.
        let snapshot = match scanned {
            Some(snapshot) => snapshot,
            None => scanned.insert(self.scan_names()?),
        };
        match snapshot.find_ports(name)?[..] {
            [end] => snapshot
                .port(end)
                .lids()
                .next()
                .ok_or_else(|| Error::Question(format!("{} has no LID", snapshot.label(end)))),
            ref ends => Err(snapshot.ambiguous(name, ends)),
        }
    }

    fn node_at(&mut self, lid: u16) -> Result<NodeInfo> {
        // A LID of 0 would match every node.
        let record = if lid == 0 && self.exchange.wire.general.lid != 0 {
            None
        } else {
            self.get(NODE_RECORD, 1, &lid.to_be_bytes(), 0)?
        };
        record.and_then(|record| NodeInfo::decode(&record[4..])).ok_or_else(|| {
            Error::Question(format!("the subnet administrator shows this host no port with LID {lid}"))
        })
    }

    /// Gets the one record that equals `wanted` in the fields that the component mask `mask` selects.
    fn get(&mut self, attribute: u16, mask: u64, wanted: &[u8], key: u64) -> Result<Option<Record>> {
        const INVALID: u16 = 0x200;
        const NO_RECORD: u16 = 0x300;
        const SEVERAL_RECORDS: u16 = 0x400;
        let (name, manager) = (self.exchange.wire.general.name(), self.exchange.wire.general.manager_lid);
        if manager == 0 {
            return Err(Error::Subnet(format!(
                "{name} knows no subnet manager; is its link up, and is one running?"
            )));
        }
        let mut packet = request(ADMINISTRATION, attribute, 0);
        put(&mut packet, 36, key.to_be_bytes());
        put(&mut packet, 48, mask.to_be_bytes());
        packet[56..][..wanted.len()].copy_from_slice(wanted);
        let hint = if attribute == KEY_TABLE_RECORD {
            "; key tables need its SA_Key, which is sa_key in opensm.conf"
        } else {
            ""
        };
        let failure =
            |what: &str| Err(Error::Subnet(format!("the subnet administrator at LID {manager} {what}")));
        let mut outcome = Ok(None);
        self.exchange.run(
            1,
            |_| (Recipient::Administrator, packet),
            |_, answer| {
                outcome = match answer {
                    Answer::Data(reply) => Ok(Some(field(reply, 56))),
                    Answer::Refused(NO_RECORD) => Ok(None),
                    Answer::Refused(SEVERAL_RECORDS) => failure("has several records where one was expected"),
                    Answer::Refused(INVALID) => failure(&format!("calls the request invalid{hint}")),
                    Answer::Refused(status) => failure(&format!("refuses with status {status:#06x}{hint}")),
                    Answer::TimedOut => failure(&format!("does not answer{hint}")),
                };
            },
        )?;
        outcome
    }
}

impl PathRecord {
    pub(crate) fn decode(record: &Record) -> Self {
        /// The rates by their code in a path record, starting at code 2.
        const GIGABITS: [f64; 23] = [
            2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300., 28.,
            50., 400., 600., 800., 1200.,
        ];
        let [mtu, rate, packet_lifetime] = field(record, 54).map(|byte| byte & 0x3f);
        Self {
            destination_gid: field::<16>(record, 8).into(),
            source_gid: field::<16>(record, 24).into(),
            destination_lid: u16_at(record, 40),
            source_lid: u16_at(record, 42),
            reversible: record[49] & 0x80 != 0,
            pkey: Pkey(u16_at(record, 50)),
            service_level: record[53] & 0xf,
            mtu: (1..=5).contains(&mtu).then(|| 128 << mtu),
            gigabits: usize::from(rate).checked_sub(2).and_then(|at| GIGABITS.get(at).copied()),
            packet_lifetime,
        }
    }
}

impl fmt::Display for KeyTable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let block = self.block.map_or(String::new(), |block| format!(", block {block}"));
        write!(out, "LID {} port {}, {} slots{block}", self.lid, self.port, self.capacity)?;
        let slots = usize::from(self.block.unwrap_or(0)) * KEYS_IN_BLOCK..;
        for (slot, key) in slots.zip(&self.pkeys).filter(|(_, key)| !key.is_empty()) {
            write!(out, "\n  [{slot}] {key}, {}", key.membership())?;
        }
        if self.pkeys.is_empty() { out.write_str("\n  no keys") } else { Ok(()) }
    }
}

impl fmt::Display for PathRecord {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "from             LID {}, {}", self.source_lid, self.source_gid)?;
        writeln!(out, "to               LID {}, {}", self.destination_lid, self.destination_gid)?;
        writeln!(out, "key              {}", self.pkey)?;
        writeln!(out, "service level    {}", self.service_level)?;
        writeln!(out, "MTU              {}", or_dash(self.mtu))?;
        writeln!(out, "rate             {} Gb/s", or_dash(self.gigabits))?;
        writeln!(out, "packet lifetime  {:.3} ms", 4.096e-3 * 2f64.powi(self.packet_lifetime.into()))?;
        write!(out, "reversible       {}", if self.reversible { "yes" } else { "no" })
    }
}
