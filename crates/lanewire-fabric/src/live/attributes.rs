//! The attributes of a node's subnet management agent, as laid out in the InfiniBand specification.

use super::exchange::{DIRECTED_ROUTE, Packet, field, put, request, u16_at};
use crate::{
    Guid, NodeKind, PhysicalState, Pkey, Port, PortState, Speed, Text, Width,
    snapshot::{Rate, Rates},
};

/// An attribute's bytes.
pub type Data = [u8; 64];

pub const KEYS_IN_BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attribute {
    NodeDescription = 0x10,
    NodeInfo = 0x11,
    SwitchInfo = 0x12,
    PortInfo = 0x15,
    PKeyTable = 0x16,
    /// Specific to Mellanox, and the only way to tell FDR10 from QDR.
    ExtendedPortInfo = 0xff90,
}

/// A directed route: the output port at each hop.
#[derive(Clone, Default)]
pub struct Route(Vec<u8>);

impl Route {
    /// This route with one more hop. `None` beyond the 63 hops that a packet has room for.
    pub fn through(&self, port: u8) -> Option<Self> {
        (self.0.len() < 63).then(|| Self([&self.0[..], &[port]].concat()))
    }

    pub fn text(&self) -> Text {
        crate::text::joined([0].iter().chain(&self.0), ",").as_str().into()
    }

    pub fn request(&self, attribute: Attribute, modifier: u32, management_key: u64) -> Packet {
        let mut packet = request(DIRECTED_ROUTE, attribute as u16, modifier);
        packet[7] = self.0.len() as u8;
        put(&mut packet, 24, management_key.to_be_bytes());
        // The permissive LID at both ends: the whole way is directed, so it works before any LID is set.
        put(&mut packet, 32, [0xff; 4]);
        packet[129..][..self.0.len()].copy_from_slice(&self.0);
        packet
    }
}

#[derive(Clone, Copy)]
pub struct NodeInfo {
    pub kind: NodeKind,
    pub port_count: u8,
    pub guid: Guid,
    pub port_guid: Guid,
    pub key_slots: u16,
    pub device_id: u16,
    /// The port that the request came in by.
    pub port: u8,
    pub vendor_id: u32,
}

impl NodeInfo {
    /// `None` if the node type or the port number is invalid.
    pub fn decode(data: &[u8]) -> Option<Self> {
        let info = Self {
            kind: *NodeKind::ALL.get(usize::from(data[2]).checked_sub(1)?)?,
            port_count: data[3],
            guid: Guid(u64::from_be_bytes(field(data, 12))),
            port_guid: Guid(u64::from_be_bytes(field(data, 20))),
            key_slots: u16_at(data, 28),
            device_id: u16_at(data, 30),
            port: data[36],
            vendor_id: u32::from_be_bytes(field(data, 36)) & 0xff_ffff,
        };
        (info.port <= info.port_count).then_some(info)
    }

    /// Mellanox's chips from ConnectX-3 and SwitchX to HDR, and Bull's products that hold them.
    pub fn may_run_fdr10(&self) -> bool {
        matches!(self.device_id, 0x1003..=0x101b | 0xa2d2 | 0xc738..=0xd2f0) || self.vendor_id == 0x119f
    }
}

pub fn description(data: &Data) -> Text {
    String::from_utf8_lossy(data.split(|&byte| byte == 0).next().unwrap_or(data)).as_ref().into()
}

/// A SwitchInfo's PartitionEnforcementCap: the size of each external port's P_Key table.
pub fn enforcement_slots(switch_info: &[u8]) -> u16 {
    u16_at(switch_info, 14)
}

pub fn keys(block: &[u8]) -> impl Iterator<Item = Pkey> {
    (0..KEYS_IN_BLOCK).map(|slot| Pkey(u16_at(block, 2 * slot)))
}

pub struct PortInfo<'a>(pub &'a Data);

impl PortInfo<'_> {
    pub fn manager_lid(&self) -> u16 {
        u16_at(self.0, 18)
    }

    /// Fills in a port and returns its rate. A switch states its capabilities only in port 0, which is `own`.
    pub fn fill(&self, port: &mut Port, own: &Self, is_endpoint: bool) -> Rate {
        let data = self.0;
        port.state = PortState::from_code(data[32] & 0xf);
        port.physical_state =
            usize::from(data[33] >> 4).checked_sub(1).and_then(|at| PhysicalState::ALL.get(at).copied());
        if is_endpoint {
            (port.lid, port.lmc) = (Some(u16_at(data, 16)), data[34] & 7);
        } else {
            (port.enforces_inbound, port.enforces_outbound) = (data[43] & 8 != 0, data[43] & 4 != 0);
        }
        let capabilities = u32::from_be_bytes(field(own.0, 20));
        let has_extended = capabilities & 0x4000 != 0;
        let has_second = has_extended && capabilities & 0x8000 != 0 && u16_at(own.0, 60) & 0x800 != 0;
        let rates = |widths: u8, basic: u8, extended: u8, second: u8| {
            use {Speed::*, Width::*};
            let mut rates = Rates::default();
            chosen(widths, &[X1, X4, X8, X12, X2]).for_each(|width| rates.add_width(width));
            chosen(basic, &[Sdr, Ddr, Qdr])
                .chain(chosen(if has_extended { extended } else { 0 }, &[Fdr, Edr, Hdr, Ndr]))
                .chain(chosen(if has_second { second } else { 0 }, &[Xdr]))
                .for_each(|speed| rates.add_speed(speed));
            rates
        };
        if port.number != 0 {
            // 30 stands for "extended speeds are disabled".
            let extended = Some(data[63] & 0x1f).filter(|&bits| bits != 30).unwrap_or(0);
            port.enabled = Some(rates(data[29], data[35] & 0xf, extended, data[56] & 7));
            port.supported = Some(rates(data[30], data[32] >> 4, data[62] & 0xf, data[56] >> 3 & 3));
        }
        rates(data[31], data[35] >> 4, data[62] >> 4, data[56] >> 5 & 3).best()
    }
}

fn chosen<T: Copy>(bits: u8, values: &[T]) -> impl Iterator<Item = T> {
    values.iter().enumerate().filter(move |(bit, _)| bits >> bit & 1 != 0).map(|(_, value)| *value)
}

/// Adds the FDR10 support and speed that an ExtendedPortInfo reports.
pub fn add_fdr10(data: &Data, port: &mut Port, rate: &mut Rate) {
    for (at, rates) in [(7, &mut port.supported), (11, &mut port.enabled)] {
        if let (1, Some(rates)) = (data[at] & 1, rates) {
            rates.add_speed(Speed::Fdr10);
        }
    }
    if data[15] & 1 != 0 {
        rate.speed = Some(Speed::Fdr10);
    }
}
