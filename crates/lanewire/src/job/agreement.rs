//! Finds the call on which a group's members disagree.
//!
//! The messages of ranks that disagree have different tags and never match, so those ranks keep waiting.
//! After a long wait, a rank sends an inquiry with its recent calls to the ranks that it waits for, and they
//! compare those with their own. Element types, and the lengths of an all-to-all's blocks, are not in the
//! tag. They are compared as each message is received.

use std::mem;

use super::{
    combine::NAMED_FUNCTION,
    element_type::{ElementType, name_of},
    group::Members,
    ledger::CollectiveId,
};
use crate::{
    error::Error,
    memory::Operation,
    message::{Endpoint, Status},
    protocol::Engine,
    wire::{
        collective::{
            CONTROL, Call,
            CollectiveKind::{self, *},
            ControlMessage, Record, Signature, data_tag, distance, in_stage,
        },
        encode,
    },
};

impl Members {
    /// Records the start of a collective, and answers the inquiries that arrived before this rank had made
    /// the call.
    #[inline(always)]
    pub fn begin(
        &self,
        engine: &mut Engine,
        kind: CollectiveKind,
        call: Call,
        is_checked: bool,
    ) -> CollectiveId {
        let ledger = self.ledger.get(engine);
        let id = ledger.begin(kind, call, is_checked);
        if !ledger.early_inquiries.is_empty() {
            self.answer_early_inquiries(engine);
        }
        id
    }

    #[cold]
    fn answer_early_inquiries(&self, engine: &mut Engine) {
        for (rank, records) in mem::take(&mut self.ledger.get(engine).early_inquiries) {
            self.answer_inquiry(engine, rank, records);
        }
    }

    /// Sends this rank's recent calls to the peers for which a collective has waited long.
    #[cold]
    pub fn inquire(&self, engine: &mut Engine, number: u64, peers: &[Endpoint]) {
        let records = self.ledger.get(engine).records_up_to(number);
        if !self.check_unmatched_data(engine, u64::MAX) && !records.is_empty() {
            let bytes = encode(&ControlMessage::Inquiry(records)).into();
            for &peer in peers {
                self.rank_of(engine, peer).inspect(|&rank| self.send_control(engine, rank, CONTROL, &bytes));
            }
            engine.pump_all();
        }
    }

    /// Fails the group if a peer's calls differ from this rank's. If they agree, no reply is sent.
    pub fn answer_inquiry(&self, engine: &mut Engine, rank: usize, mut theirs: Vec<Record>) {
        let ledger = self.ledger.get(engine);
        let mut pairs = theirs.iter().filter_map(|other| Some((ledger.record(other.number)?, other)));
        let differing = pairs
            .find(|(own, other)| own.digest != other.digest || difference(&own.call, &other.call).is_some());
        if let Some((own, other)) = differing {
            let error = self.compare(engine, own.number, &own.call, (rank, &other.call), None);
            return self.disagree(engine, own.number, error);
        }
        theirs.retain(|other| other.number >= ledger.started);
        ledger.early_inquiries.retain(|(other, _)| *other != rank);
        if !theirs.is_empty() && ledger.started < ledger.failed_from {
            ledger.early_inquiries.push((rank, theirs));
        }
    }

    /// Looks among the unmatched messages for one that a peer sent from a different call than this rank's,
    /// up to the collective with the number `last`. If there is one, it fails the group and returns true. Unlike
    /// an inquiry, this works even if that peer has exited.
    pub fn check_unmatched_data(&self, engine: &mut Engine, last: u64) -> bool {
        let waiting: Vec<_> = engine.unmatched_data(self.channel).collect();
        let ledger = self.ledger.get(engine);
        let differing = waiting.iter().filter_map(|status| {
            let own =
                ledger.record(ledger.started.checked_add_signed(distance(status.tag, ledger.started))?)?;
            let mut other = Call { signature: Signature(status.data), ..own.call };
            // A message of these collectives carries the whole array, unless it is an empty one that was added to check
            // agreement, or a segment. A reduction by a user's function may send several arrays in one.
            let is_tree = matches!(other.signature.kind(), Some(Broadcast | Reduce))
                && !other.signature.is_segmented()
                && usize::from(other.signature.operation()) < Operation::ALL.len();
            if is_tree && status.len != 0 {
                other.len = status.len as u64;
            }
            let differs = in_stage(status.tag, 0) != data_tag(own.number, own.digest)
                && difference(&own.call, &other).is_some();
            (differs && own.number <= last).then_some((own, status.source, other))
        });
        let Some((own, source, other)) = differing.min_by_key(|(own, ..)| own.number) else { return false };
        let Some(rank) = self.rank_of(engine, source) else { return false };
        let error = self.compare(engine, own.number, &own.call, (rank, &other), None);
        self.disagree(engine, own.number, error);
        true
    }

    /// Checks a message whose signature or length is not exactly as expected. If they are compatible, it
    /// returns the merged signature for this rank's later messages, which passes on the element types that
    /// the sender knew.
    #[cold]
    pub fn check_message(
        &self,
        engine: &mut Engine,
        id: &CollectiveId,
        element: &ElementType,
        status: Status,
        expected: usize,
    ) -> Result<Signature, Error> {
        let (own, other) = (id.signature, Signature(status.data));
        if let Some(merged) = own.merged(other).filter(|_| status.len == expected) {
            return Ok(merged);
        }
        let rank = self.rank_of(engine, status.source).unwrap_or_default();
        let ours = Call { signature: own, len: expected as u64, detail: 0 };
        let theirs = Call { signature: other, len: status.len as u64, detail: 0 };
        let [us, them] = [self.rank, rank].map(|rank| self.name(&[rank]));
        let text = match difference(&ours, &theirs) {
            Some("length") => {
                let sent = format!("{them} sent {} bytes where {us} expected {expected}", status.len);
                format!("length of collective {}: {sent}", id.number + 1)
            }
            Some(_) => return Err(self.compare(engine, id.number, &ours, (rank, &theirs), Some(element))),
            None => {
                let [ours, theirs] =
                    [own, other].map(|it| name_of(it.previous_element().into(), 0xffff, None));
                format!("element type of collective {}: {us} has {ours}, but {them} has {theirs}", id.number)
            }
        };
        Err(self.disagreement(engine, &text, rank))
    }

    #[cold]
    pub fn functions_differ(&self, engine: &mut Engine, number: u64, rank: usize) -> Error {
        let (ranks, number) = (self.name(&[self.rank.min(rank), self.rank.max(rank)]), number + 1);
        let why = format!("the functions of {ranks} give different results for the same values");
        self.disagreement(engine, &format!("operation of collective {number}: {why}"), rank)
    }

    fn disagreement(&self, engine: &mut Engine, text: &str, rank: usize) -> Error {
        self.blame(
            engine,
            Error::invalid(format!("the ranks disagree on the {text}")),
            self.roster_rank(rank),
        )
    }

    fn compare(
        &self,
        engine: &mut Engine,
        number: u64,
        ours: &Call,
        (rank, theirs): (usize, &Call),
        own_type: Option<&ElementType>,
    ) -> Error {
        let ([us, them], number) = ([self.rank, rank].map(|rank| self.name(&[rank])), number + 1);
        let text = match difference(ours, theirs) {
            Some(what) => {
                let [ours, theirs] = [ours, theirs].map(|call| describe(call, what, own_type));
                format!("{what} of collective {number}: {us} called {ours}, but {them} called {theirs}")
            }
            None => format!("order of the halo exchanges before collective {number}, at {us} and {them}"),
        };
        self.disagreement(engine, &text, rank)
    }
}

/// The name of the first argument on which two calls disagree, if any.
fn difference(ours: &Call, theirs: &Call) -> Option<&'static str> {
    let (own, other) = (ours.signature, theirs.signature);
    Some(match own.kind() {
        _ if own.kind() != other.kind() => "kind",
        _ if own.operation() != other.operation() => "operation",
        _ if own.root() != other.root() => "root",
        _ if own.element() != other.element() && own.element() != 0 && other.element() != 0 => "element type",
        _ if ours.len != theirs.len => "length",
        _ if ours.detail == theirs.detail => return None,
        Some(Exchange) => "halo",
        _ if ours.detail >> 32 != theirs.detail >> 32 => "root",
        Some(ReduceScatter) if own.operation() == NAMED_FUNCTION => "counts or the name of the function",
        Some(Allgather | Gather | Scatter | ReduceScatter) => "counts",
        _ if own.operation() == NAMED_FUNCTION => "name of the function",
        _ => "size of an element",
    })
}

/// Describes a call for an error. Its length and its detail are shown only if they are `what` differs, as a
/// call that was rebuilt from a signature lacks them.
pub fn describe(call: &Call, what: &str, own_type: Option<&ElementType>) -> String {
    let Some(kind) = call.signature.kind() else { return "an unknown collective".into() };
    let (signature, mut arguments) = (call.signature, Vec::new());
    if kind.is_reduction() {
        let operation = Operation::ALL.get(usize::from(signature.operation()));
        let function =
            if signature.operation() == NAMED_FUNCTION { "a named function" } else { "a function" };
        arguments.push(
            operation.map_or(function.into(), |it| {
                format!("{it:?}").to_lowercase().replace("logical", "logical_")
            }),
        );
    }
    if kind.has_root() {
        let is_cut = signature.root() == Signature::LAST_ROOT;
        let root = signature.root().max(if is_cut { (call.detail >> 32) as usize } else { 0 });
        arguments.push(format!("root {root}"));
    }
    if !matches!(kind, Barrier | Split | Torus | Exchange | Subgroup | Admit) {
        let before =
            if signature.is_type_passed_on() { "plain bytes that another rank gives as " } else { "" };
        arguments.push(format!("{before}{:.80}", name_of(signature.element(), u32::MAX, own_type)));
    }
    arguments.extend(match what {
        "length" => Some(format!("{} bytes", call.len)),
        "counts" => Some(format!("counts with the digest {:x}", call.detail as u32)),
        "halo" => Some(format!("the halo that collective {} made", call.detail.wrapping_add(1))),
        "name of the function" => Some(format!("a name with the digest {:x}", call.detail as u32)),
        "size of an element" => Some(format!("elements of {} bytes", call.detail as u32)),
        _ => None,
    });
    if arguments.is_empty() { kind.name() } else { format!("{}({})", kind.name(), arguments.join(", ")) }
}
