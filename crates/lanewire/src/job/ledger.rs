//! A member's record of its group's collectives: which calls it has made, and how many all members are known
//! to agree on.
//!
//! Every tag contains a digest of all calls so far. So a collective in which each rank depends on a message
//! from every other, directly or not, completes only if all agree on it and on all earlier ones. A collective
//! with a root, a scan and a halo exchange are not of that kind. If one of them follows a collective that is still
//! unchecked, empty messages are added to make it so. A disagreement therefore fails every member by the next
//! collective at the latest.
//!
//! One case needs no such messages: consecutive exchanges of a halo in which all ranks are neighbours. A
//! rank's faces then show that it has completed the halo's previous exchange. That bound cannot be widened
//! to the neighbours' neighbours, because faces carry no digest: a rank that makes an extra call before an
//! exchange sends the same faces as one that does not.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::{failure::Failure, halo_barrier::HaloBarrier};
use crate::wire::collective::{Call, CollectiveKind, MAX_RECORDS, Record, Signature, data_tag};

/// A series of halo exchanges may have no barrier, so the log keeps only this many of them.
const LOGGED_EXCHANGES: usize = 256;

#[derive(Default)]
pub struct Ledger {
    /// How many collectives have been started.
    pub started: u64,
    /// The number of collectives that all members are known to agree on.
    pub agreed: u64,
    /// The first collective that has failed. All later ones fail too.
    pub failed_from: u64,
    digest: u64,
    previous: Previous,
    /// The calls that not all members are known to agree on, in order.
    log: VecDeque<Record>,
    /// The last calls, each at its number modulo their count.
    recent: [Option<Call>; 8],
    /// How many collectives wait for a peer.
    pub waiting: usize,
    /// The number and the step of the one collective that may send inquiries, which is the oldest that waits.
    /// One is enough: a peer keeps only each rank's latest inquiry, and agreement on a call implies agreement
    /// on all earlier ones.
    inquirer: Option<(u64, usize)>,
    /// The inquiries about calls that this rank has not made yet, at most one from each rank.
    pub early_inquiries: Vec<(usize, Vec<Record>)>,
    pub failure: Option<Box<Failure>>,
    pub is_shrunk: bool,
    /// How many subgroups this member has made, by the digest of their ranks.
    pub subgroups: HashMap<u64, u64>,
    #[expect(clippy::vec_box, reason = "a barrier must stay in place while it runs")]
    pub idle_barriers: Vec<Box<HaloBarrier>>,
}

/// What agreement needs to know of a halo.
#[derive(Clone, Copy)]
pub struct HaloId {
    /// The number of the collective that created it.
    pub number: u64,
    /// Whether every rank gets a face from every other.
    pub is_fully_connected: bool,
}

/// What is still unchecked after the latest collective.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Previous {
    #[default]
    Checked,
    /// It was an exchange of the halo with this number, without a barrier.
    Exchange(u64),
    /// Some ranks may have completed it although others disagree. This holds its element type.
    Unchecked(u32),
}

/// The identity of a collective that has been started: its number, and the tag and signature of its messages.
#[derive(Clone, Copy)]
pub struct CollectiveId {
    pub number: u64,
    pub tag: u64,
    pub signature: Signature,
    /// Whether its completion proves that all members agree on it.
    pub proves_agreement: bool,
}

impl Ledger {
    pub fn new(group: u64) -> Self {
        Self { failed_from: u64::MAX, digest: group, ..Self::default() }
    }

    /// Whether the next collective needs empty messages added, so that each rank depends on every other.
    #[inline(always)]
    pub fn must_check(&self, kind: CollectiveKind) -> bool {
        !kind.involves_all() && self.previous != Previous::Checked
    }

    /// Whether the next collective, an exchange of this halo, needs a barrier.
    #[inline(always)]
    pub fn must_check_exchange(&self, halo: HaloId) -> bool {
        match self.previous {
            Previous::Checked => false,
            Previous::Exchange(number) => number != halo.number || !halo.is_fully_connected,
            Previous::Unchecked(_) => true,
        }
    }

    /// How many collectives must be agreed on before this halo's next faces are sent.
    ///
    /// Where exchanges have no barrier, these faces tell a neighbour that the halo's previous exchange had the
    /// same place at both ranks. That holds only once the calls before that exchange are agreed on, and one
    /// of those may be a request that is still in progress.
    #[inline(always)]
    pub fn agreed_to_send(&self, halo: HaloId) -> u64 {
        if self.waiting == 0 || !halo.is_fully_connected {
            return 0;
        }
        let is_other = |record: &&Record| record.exchanged_halo() != Some(halo.number);
        self.log.iter().rev().skip_while(is_other).find(is_other).map_or(0, |record| record.number + 1)
    }

    /// Records a call, unless the group has already failed. `is_checked` says that empty messages are added.
    #[inline(always)]
    pub fn begin(&mut self, kind: CollectiveKind, call: Call, is_checked: bool) -> CollectiveId {
        let number = self.started;
        // Plain bytes agree with any type, so types stay out of the digest.
        let digest =
            mix(self.digest, mix(mix(mix(1, call.signature.without_types()), call.len), call.detail));
        let signature = match self.previous {
            Previous::Unchecked(element) => call.signature.after(element),
            _ => call.signature,
        };
        let proves_agreement = is_checked || kind.involves_all();
        if number < self.failed_from {
            self.previous = match kind {
                // Only its receiver sees that a block has the wrong length.
                CollectiveKind::AllToAll => Previous::Unchecked(0),
                _ if proves_agreement => Previous::Checked,
                CollectiveKind::Exchange => Previous::Exchange(call.detail),
                _ => Previous::Unchecked(call.signature.element()),
            };
            if kind == CollectiveKind::Exchange && self.log.len() >= LOGGED_EXCHANGES {
                let oldest = self.log.iter().position(|old| old.exchanged_halo().is_some());
                oldest.and_then(|oldest| self.log.remove(oldest));
            }
            self.recent[number as usize % self.recent.len()] = Some(call);
            self.log.push_back(Record { number, digest, call });
            (self.started, self.digest) = (number + 1, digest);
        }
        CollectiveId { number, tag: data_tag(number, digest), signature, proves_agreement }
    }

    /// Notes that all members agree on this collective, and so on all before it.
    #[inline(always)]
    pub fn agree_up_to(&mut self, number: u64) {
        if number + 1 == self.started {
            self.agreed = self.started;
            return self.log.clear();
        }
        self.agreed = self.agreed.max(number + 1);
        while self.log.front().is_some_and(|oldest| oldest.number <= number) {
            self.log.pop_front();
        }
    }

    /// Whether a collective that has waited long at this step should send an inquiry now.
    pub fn may_inquire(&mut self, number: u64, step: usize) -> bool {
        let may = self.inquirer.is_none_or(|(last, at)| number < last || number == last && step > at);
        if may {
            self.inquirer = Some((number, step));
        }
        may
    }

    /// Called when a collective stops waiting. Returns whether it was the inquirer.
    #[inline(always)]
    pub fn retire_inquirer(&mut self, number: u64) -> bool {
        self.inquirer.take_if(|(last, _)| *last == number).is_some()
    }

    /// The last calls, the newest last.
    pub fn recent(&self) -> impl Iterator<Item = &Call> {
        let (newer, older) = self.recent.split_at(self.started as usize % self.recent.len());
        older.iter().chain(newer).flatten()
    }

    pub fn record(&self, number: u64) -> Option<Record> {
        self.log.binary_search_by_key(&number, |record| record.number).ok().map(|at| self.log[at])
    }

    /// The latest calls up to this one, as many as fit in an inquiry.
    pub fn records_up_to(&self, number: u64) -> Vec<Record> {
        let end = self.log.partition_point(|record| record.number <= number);
        self.log.range(end.saturating_sub(MAX_RECORDS)..end).copied().collect()
    }
}

/// One step of a digest. It is a bijection of either argument, so calls that differ in one word get different
/// digests.
#[inline(always)]
pub fn mix(digest: u64, word: u64) -> u64 {
    let product = (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
