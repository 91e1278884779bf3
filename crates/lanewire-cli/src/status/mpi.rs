//! Reads an MPI's envelope out of the tag that it gives Lanewire. The layouts are those of Open MPI 4 and 5, and of MPICH 4.

use lanewire::status::Process;

/// The provider's channel for tagged messages. An MPI keeps receives posted on the others for its own use.
const TAGGED: u32 = 0;

#[derive(Clone, Copy)]
pub struct Layout {
    /// The first bit and the length of each field.
    tag: (u32, u32),
    /// Where there is none, the receive names the source's endpoint.
    source: Option<(u32, u32)>,
    context: (u32, u32),
    /// The bit that marks a collective's message: the sign of Open MPI's tag, or the lowest of MPICH's context.
    collective: u32,
}

#[derive(Clone, Copy)]
pub struct Envelope {
    /// `None` for any, and for a collective's.
    pub tag: Option<u64>,
    /// A collective's own tag, which differs between kinds.
    pub kind: Option<u64>,
    /// Its rank in the communicator.
    pub source: Option<u32>,
    /// 0 for `MPI_COMM_WORLD`.
    pub communicator: u64,
    pub is_collective: bool,
}

impl Layout {
    pub fn of(process: &Process) -> Option<Self> {
        Some(match (&*process.mpi, &*process.route) {
            ("open-mpi", "ucp") => {
                Self { tag: (40, 23), source: Some((20, 20)), context: (0, 20), collective: 63 }
            }
            ("open-mpi", "ofi") => Self { tag: (0, 31), source: None, context: (35, 29), collective: 31 },
            ("mpich", "ucp") => {
                Self { tag: (0, 29), source: Some((32, 16)), context: (49, 15), collective: 48 }
            }
            ("mpich", "ofi") => Self { tag: (0, 29), source: None, context: (32, 15), collective: 31 },
            _ => return None,
        })
    }

    pub fn is_programs(self, channel: u32) -> bool {
        self.source.is_some() || channel == TAGGED
    }

    pub fn read(self, tag: u64, mask: u64) -> Envelope {
        let field = |(first, len): (u32, u32)| {
            let ones = (1 << len) - 1;
            (mask >> first & ones == ones).then_some(tag >> first & ones)
        };
        let is_collective = field((self.collective, 1)) == Some(1);
        Envelope {
            tag: field(self.tag).filter(|_| !is_collective),
            kind: field(self.tag).filter(|_| is_collective),
            source: self.source.and_then(field).map(|rank| rank as u32),
            communicator: field(self.context).unwrap_or(0),
            is_collective,
        }
    }
}
