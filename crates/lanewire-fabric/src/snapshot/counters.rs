//! A port's error counters, and the counts from which they are a fault.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer, ser::SerializeMap};
use serde_json::Value;

use crate::values::string_enum;

string_enum! {
    /// The error counters, in the order of the attribute PortCounters and with the names that `perfquery` prints.
    Counter, "an error counter" {
        Symbol = "SymbolErrorCounter", Recovery = "LinkErrorRecoveryCounter", Downed = "LinkDownedCounter",
        Receive = "PortRcvErrors", RemotePhysical = "PortRcvRemotePhysicalErrors",
        SwitchRelay = "PortRcvSwitchRelayErrors", Discards = "PortXmitDiscards",
        SendConstraint = "PortXmitConstraintErrors", ReceiveConstraint = "PortRcvConstraintErrors",
        Integrity = "LocalLinkIntegrityErrors", Overrun = "ExcessiveBufferOverrunErrors", Vl15Dropped = "VL15Dropped",
    }
}

impl Counter {
    /// The value at which the counter stops in PortCounters.
    fn limit(self) -> u64 {
        match self {
            Self::Integrity | Self::Overrun => 0xf,
            Self::Recovery | Self::Downed | Self::SendConstraint | Self::ReceiveConstraint => 0xff,
            _ => 0xffff,
        }
    }

    /// The count from which it is a fault. The values are the examples in `error_thresholds` of infiniband-diags.
    pub(crate) fn threshold(self) -> Option<u64> {
        match self {
            // Multicast raises the first on a sound fabric, and any scan can raise the second.
            Self::SwitchRelay | Self::Vl15Dropped => None,
            Self::RemotePhysical | Self::Discards | Self::SendConstraint | Self::ReceiveConstraint => {
                Some(100)
            }
            _ => Some(10),
        }
    }
}

/// The counters of one port. It is stored as an object with a field for each counter that is not 0.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
pub(crate) struct Counters {
    nonzero: Box<[(Counter, u64)]>,
    /// Whether they come from PortCountersExtended, where each has 64 bits.
    pub is_extended: bool,
}

const EXTENDED: &str = "extended";

impl Counters {
    pub fn new(counts: impl IntoIterator<Item = (Counter, u64)>, is_extended: bool) -> Self {
        let mut nonzero: Box<[_]> = counts.into_iter().filter(|(_, count)| *count != 0).collect();
        nonzero.sort_unstable();
        Self { nonzero, is_extended }
    }

    pub fn nonzero(&self) -> impl Iterator<Item = (Counter, u64)> {
        self.nonzero.iter().copied()
    }

    pub fn get(&self, wanted: Counter) -> u64 {
        self.nonzero().find(|(counter, _)| *counter == wanted).map_or(0, |(_, count)| count)
    }

    /// Whether the counter has stopped at its highest value.
    pub fn is_saturated(&self, counter: Counter) -> bool {
        self.get(counter) == if self.is_extended { u64::MAX } else { counter.limit() }
    }

    /// "SymbolErrorCounter 12, LinkDownedCounter 255 (saturated)".
    pub fn describe(&self) -> String {
        let describe = |(counter, count)| {
            format!("{counter} {count}{}", if self.is_saturated(counter) { " (saturated)" } else { "" })
        };
        crate::text::joined(self.nonzero().map(describe), ", ")
    }
}

impl Serialize for Counters {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut map = out.serialize_map(None)?;
        self.nonzero().try_for_each(|(counter, count)| map.serialize_entry(&counter, &count))?;
        if self.is_extended {
            map.serialize_entry(EXTENDED, &true)?;
        }
        map.end()
    }
}

impl TryFrom<BTreeMap<String, Value>> for Counters {
    type Error = String;

    /// Ignores the fields that a later release may add.
    fn try_from(fields: BTreeMap<String, Value>) -> Result<Self, String> {
        let count = |&counter: &Counter| {
            let count = fields.get(counter.word())?.as_u64();
            Some(count.map(|count| (counter, count)).ok_or_else(|| format!("{counter} is not a count")))
        };
        let counts = Counter::ALL.iter().filter_map(count).collect::<Result<Vec<_>, _>>()?;
        Ok(Self::new(counts, fields.get(EXTENDED) == Some(&Value::Bool(true))))
    }
}
