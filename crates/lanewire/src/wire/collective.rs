//! The messages on a group's channel: the tag and the signature of a collective's data, and the control
//! messages with which members compare their calls and report failures.

use super::{
    Malformed,
    address::Address,
    codec::{Field, Reader, Writer, codes, decode_all, wire_enum, wire_struct},
};

/// The tag of a group's control messages. No tag of a collective's data has this bit.
pub const CONTROL: u64 = 1 << 63;
/// A longer control message is dropped unread.
pub const MAX_CONTROL_LEN: usize = 4096;
/// The most calls that one inquiry lists.
pub const MAX_RECORDS: usize = 16;
const NUMBER_BITS: u32 = 24;
const NUMBER_MASK: u64 = (1 << NUMBER_BITS) - 1;

/// A long collective moves up to this many segments at once, each in a *stage* of its own.
pub const MAX_STAGES: usize = 4;
const STAGE_SHIFT: u32 = 63 - MAX_STAGES.ilog2();

/// The tag of a collective's data. Ranks whose calls have ever differed have different digests, so their data
/// never matches.
#[inline(always)]
pub fn data_tag(number: u64, digest: u64) -> u64 {
    digest >> (64 - STAGE_SHIFT + NUMBER_BITS) << NUMBER_BITS | number & NUMBER_MASK
}

/// The same collective's tag for one of its stages. That of stage 0 is the [`data_tag`].
#[inline(always)]
pub fn in_stage(tag: u64, stage: usize) -> u64 {
    tag & ((1 << STAGE_SHIFT) - 1) | (stage as u64) << STAGE_SHIFT
}

/// How far a tag's collective lies behind or ahead of the one with this number.
pub fn distance(tag: u64, number: u64) -> i64 {
    (tag.wrapping_sub(number) << (64 - NUMBER_BITS)).cast_signed() >> (64 - NUMBER_BITS)
}

/// The tag, on the parent group's channel, that tells the groups made by a split that it failed at another
/// member.
pub fn split_failure_tag(split: u64) -> u64 {
    CONTROL | (split + 1)
}

/// The tag of an [`Invitation`], on the channel for meetings.
pub const INVITATION_TAG: u64 = 0;

/// The tag of the [`Vote`]s of one round, on the same channel, from a digest of the group and the round.
pub fn vote_tag(digest: u64) -> u64 {
    digest >> 1 | 1
}

codes! {
    pub enum CollectiveKind {
        Barrier = 0,
        Broadcast = 1,
        Reduce = 2,
        Allreduce = 3,
        Allgather = 4,
        AllToAll = 5,
        Split = 6,
        Torus = 7,
        Halo = 8,
        Exchange = 9,
        ReduceScatter = 10,
        Gather = 11,
        Scatter = 12,
        Scan = 13,
        ExclusiveScan = 14,
        Subgroup = 15,
        Admit = 16,
    }
}

impl CollectiveKind {
    /// A call that has no operation, root or length.
    #[inline(always)]
    pub fn call(self, element: u32, detail: u64) -> Call {
        Call { signature: Signature::new(self, 0, 0, element), len: 0, detail }
    }

    /// Whether each rank's result depends on a message from every other, directly or not.
    #[inline(always)]
    pub fn involves_all(self) -> bool {
        use CollectiveKind::*;
        !(self.has_root() || matches!(self, Scan | ExclusiveScan | Exchange))
    }

    #[inline(always)]
    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    #[inline(always)]
    pub fn is_reduction(self) -> bool {
        use CollectiveKind::*;
        matches!(self, Reduce | Allreduce | ReduceScatter | Scan | ExclusiveScan)
    }

    pub fn name(self) -> String {
        match self {
            Self::AllToAll => "all_to_all".into(),
            Self::ReduceScatter => "reduce_scatter".into(),
            Self::ExclusiveScan => "exclusive_scan".into(),
            Self::Exchange => "halo exchange".into(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }
}

/// What a rank called. It is the `data` word of each of the collective's messages.
///
/// Bits 0–4: kind. 5–8: operation. 9–21: root. 22: the collective is moved in segments. 23: the sender gave plain bytes, and passes on another
/// rank's type. 24–47: element type, or 0 for plain bytes. 48–63: the low bits of the previous call's element
/// type, if not all ranks have compared that yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub u64);

impl Signature {
    pub const TYPE_BITS: u32 = 24;
    /// Larger roots are encoded as this value.
    pub const LAST_ROOT: usize = 0x1fff;
    const IS_SEGMENTED: u64 = 1 << 22;
    const IS_PASSED_ON: u64 = 1 << 23;
    const TYPE: u64 = 0xff_ffff << 24;
    const PREVIOUS_TYPE: u64 = 0xffff << 48;

    #[inline(always)]
    pub fn new(kind: CollectiveKind, operation: u8, root: usize, element: u32) -> Self {
        let root = root.min(Self::LAST_ROOT) as u64;
        Self(kind as u64 | u64::from(operation) << 5 | root << 9 | u64::from(element) << 24)
    }

    #[inline(always)]
    pub fn after(self, previous_element: u32) -> Self {
        Self(self.0 | u64::from(previous_element as u16) << 48)
    }

    #[inline(always)]
    pub fn kind(self) -> Option<CollectiveKind> {
        CollectiveKind::from_code(self.0 & 31)
    }

    pub fn operation(self) -> u8 {
        (self.0 >> 5) as u8 & 15
    }

    pub fn root(self) -> usize {
        (self.0 >> 9) as usize & Self::LAST_ROOT
    }

    pub fn segmented(self) -> Self {
        Self(self.0 | Self::IS_SEGMENTED)
    }

    pub fn is_segmented(self) -> bool {
        self.0 & Self::IS_SEGMENTED != 0
    }

    pub fn is_type_passed_on(self) -> bool {
        self.0 & Self::IS_PASSED_ON != 0
    }

    #[inline(always)]
    pub fn element(self) -> u32 {
        ((self.0 & Self::TYPE) >> 24) as u32
    }

    pub fn previous_element(self) -> u16 {
        (self.0 >> 48) as u16
    }

    /// The kind, the operation and the root.
    #[inline(always)]
    pub fn without_types(self) -> u64 {
        self.0 & !(Self::IS_PASSED_ON | Self::TYPE | Self::PREVIOUS_TYPE)
    }

    /// Combines two ranks' signatures, or returns `None` if they disagree. Plain bytes agree with any type.
    pub fn merged(self, other: Self) -> Option<Self> {
        let agree =
            |field: u64| self.0 & field == 0 || other.0 & field == 0 || (self.0 ^ other.0) & field == 0;
        let learnt = if self.element() == 0 && other.element() != 0 { Self::IS_PASSED_ON } else { 0 };
        (self.without_types() == other.without_types() && agree(Self::TYPE) && agree(Self::PREVIOUS_TYPE))
            .then_some(Self(self.0 | other.0 & !Self::IS_PASSED_ON | learnt))
    }
}

/// One call of a collective, as far as all ranks must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub signature: Signature,
    /// In bytes.
    pub len: u64,
    /// It depends on the kind: the whole root and the size of an element, a digest of counts, or a halo's number.
    pub detail: u64,
}

/// A call, with its place among the group's collectives and the digest of all calls up to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub number: u64,
    pub digest: u64,
    pub call: Call,
}

impl Record {
    /// For a halo exchange, the number of the collective that created its halo.
    pub fn exchanged_halo(&self) -> Option<u64> {
        (self.call.signature.kind() == Some(CollectiveKind::Exchange)).then_some(self.call.detail)
    }
}

/// Why a collective failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Rejected,
    Lost,
    Cancelled,
    TimedOut,
}

/// How far a member had come when it learnt of its group's failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// How many collectives it had started.
    pub started: u64,
    pub is_waiting: bool,
}

/// The report of a failure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailureReport {
    pub cause: Cause,
    /// The collective that failed.
    pub number: u64,
    /// The first collective that fails with it.
    pub from: u64,
    /// The rank in the group's roster that the failure concerns.
    pub culprit: u32,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ControlMessage {
    /// Sent by a rank that has waited long, so that the receiver can check for a mismatch. It lists the
    /// sender's last calls, up to the one that it waits in.
    Inquiry(Vec<Record>),
    /// A failure, with the sender's position.
    Failure(FailureReport, Position),
}

/// One member's message in one round of a shrink.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vote {
    /// The sender's channel for the new group.
    pub channel: u32,
    /// Whether it is the sender's last. It is then the decision, unless it lists the sender.
    pub is_final: bool,
    /// The ranks that are left out, in order.
    pub lost: Vec<u32>,
}

/// Tells a new process of the group that admits it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invitation {
    pub group: u64,
    /// By rank.
    pub addresses: Vec<Address>,
}

// Their lists go on to the end of the message, as a `Vec` on the wire has at most 255 entries.
impl Field for Vote {
    fn write(&self, out: &mut Writer) {
        self.lost.iter().fold(out.put(&self.channel).put(&self.is_final), Writer::put);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { channel: input.get()?, is_final: input.get()?, lost: decode_all(input.0)? })
    }
}

impl Field for Invitation {
    fn write(&self, out: &mut Writer) {
        self.addresses.iter().fold(out.put(&self.group), Writer::put);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { group: input.get()?, addresses: decode_all(input.0)? })
    }
}

wire_struct!(Signature: 0);
wire_struct!(Call: signature, len, detail);
wire_struct!(Record: number, digest, call; at most MAX_RECORDS);
wire_struct!(Position: started, is_waiting);
wire_struct!(FailureReport: cause, number, from, culprit, text);
wire_enum!(Cause: 0 => Rejected, 1 => Lost, 2 => Cancelled, 3 => TimedOut, else _ => Err(UNKNOWN));
wire_enum!(ControlMessage: 0 => Inquiry(records), 1 => Failure(report, position), else _ => Err(UNKNOWN));

const UNKNOWN: Malformed = Malformed("it is of an unknown kind");

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::wire::{decode, encode};

    #[test]
    fn control_messages_round_trip_and_are_refused_when_cut_short() {
        let record =
            Record { number: 1, digest: 2, call: Call { signature: Signature(3), len: 4, detail: 5 } };
        let report =
            FailureReport { cause: Cause::TimedOut, number: 6, from: 7, culprit: 8, text: "late".into() };
        let failure = ControlMessage::Failure(report, Position { started: 9, is_waiting: true });
        for control in [ControlMessage::Inquiry(vec![record; MAX_RECORDS]), failure] {
            let bytes = encode(&control);
            assert!((0..bytes.len()).all(|len| decode::<ControlMessage>(&bytes[..len]).is_err()));
            assert_eq!(decode(&bytes), Ok(control));
        }
    }

    #[test]
    fn distances_hold_where_the_number_in_a_tag_wraps() {
        for number in [2, NUMBER_MASK, NUMBER_MASK + 1, 5 << 40] {
            let tags = [number - 2, number, number + 2].map(|number| data_tag(number, u64::MAX));
            assert_eq!(tags.map(|tag| (distance(tag, number), tag & CONTROL)), [(-2, 0), (0, 0), (2, 0)]);
        }
    }
}
