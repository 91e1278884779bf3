//! Reads an InfiniBand fabric: its ports, links and partition keys. Nothing here changes one.
//!
//! **Its Rust items are not API.** The crate is published because `lanewire` and its command need it, and any release
//! may change them. Programs can rely on `lanewire fabric --json` and on the format of snapshots.
//!
//! [`local_ports`] lists this host's ports. The rest needs the default feature `subnet`: a `Subnet` asks the live
//! fabric, and a `Snapshot` answers questions about a scan or about the output of infiniband-diags.

mod error;
mod local;
mod text;
mod values;

pub use error::{Error, Result};
pub use local::{Gid, LocalPort, Technology, local_ports, local_ports_in_brief, local_ports_up_to_key};
pub use text::Text;
pub use values::{Guid, Pkey, PortState};

#[cfg(feature = "subnet")]
mod files;
#[cfg(feature = "subnet")]
mod live;
#[cfg(feature = "subnet")]
mod reports;
#[cfg(feature = "subnet")]
mod snapshot;
#[cfg(all(test, feature = "subnet"))]
mod testing;

#[cfg(feature = "subnet")]
pub use {
    files::{Destination, NodeNames, Partitions},
    live::{KeyTable, PathRecord, Progress, Subnet, SubnetOptions},
    reports::{Change, ChangeKind, Check, Diff, Fault, FaultKind, Obstacle, Pair, Place, Reach, View},
    snapshot::{End, Link, Node, NodeKind, PhysicalState, Port, Snapshot, Speed, Unanswered, Width},
};
