//! The payloads that this side offers for RDMA reads. The peer can read only those bytes, and only until the offer ends.
//!
//! A payload in a region is opened by a memory window on each connection that is to carry it. Any other is registered for
//! its offer alone.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::Rdma;
use crate::{
    memory::Span,
    os::{
        self,
        verbs::{Access, Binding, MemoryWindow},
    },
    region::{Registry, Rights},
    transport::verbs::{Ending, Pin, Purpose},
    wire::verbs::{MAX_PAIRS, RemoteKey, Window},
};

/// From this length on, a window and the receiver's read cost less than two copies.
pub const WORTH_A_WINDOW: usize = 32 << 10;
/// A shorter payload is opened only on the connection that carries the stream, so that its announcement need not wait for
/// the completion of a bind.
const WORTH_STRIPING: usize = 512 << 10;
/// mlx5 binds no longer window.
const MAX_WINDOW: usize = 1 << 31;
/// The most offers that may be open before their receivers have asked for the bytes: by windows, and by registrations,
/// which lock memory.
const MAX_EARLY: [usize; 2] = [256, 8];
/// An eager send waits this long for a receiver that is stopped, and is then copied.
const EAGER_TIME: Duration = Duration::from_millis(250);
/// After so many failed binds and invalidations in a row, the adapter's windows are no longer used.
const MAX_FAULTS: u8 = 3;
/// No offer has this id. It marks a bind whose completion nothing awaits, so that its failure still counts as a window's.
const NO_OFFER: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OfferTiming {
    /// With a message whose send must not wait for its receiver.
    Eager,
    /// With a message's announcement.
    Early,
    /// After the receiver has asked for the bytes.
    Late,
}

#[derive(Default)]
pub struct ReadOffers {
    open: HashMap<u64, ReadOffer>,
    /// How many of them have a registration of their own.
    registered: usize,
    /// Invalidated windows, with the number of their lane.
    spare: Vec<(u8, MemoryWindow)>,
    /// The eager offers, with when each expires. Some may have ended.
    deadlines: VecDeque<(Instant, u64)>,
    ended: VecDeque<(u64, Ending)>,
    faults: u8,
}

#[derive(Default)]
struct ReadOffer {
    window: Window,
    bindings: Vec<(u8, Binding)>,
    pin: Option<Pin>,
    /// A bit for each lane on which the completion of a bind or an invalidation is awaited.
    pending: u16,
    is_closing: bool,
}

const _: () = assert!(MAX_PAIRS <= u16::BITS as usize);

impl ReadOffers {
    fn remove(&mut self, id: u64) -> Option<ReadOffer> {
        self.open.remove(&id).inspect(|offer| self.registered -= usize::from(offer.pin.is_some()))
    }

    /// A bind or an invalidation has completed, or never will.
    pub fn on_completion(&mut self, id: u64, lane: u8) {
        let Some(offer) = self.open.get_mut(&id) else { return };
        offer.pending &= !(1 << lane);
        if offer.is_closing && offer.pending == 0 {
            let bindings = self.remove(id).map(|offer| offer.bindings).unwrap_or_default();
            if !bindings.is_empty() {
                self.faults = 0;
            }
            self.spare.extend(
                bindings.into_iter().filter_map(|(lane, binding)| Some((lane, binding.into_window()?))),
            );
            self.spare.truncate(MAX_EARLY[0]);
            self.ended.push_back((id, Ending::Succeeded));
        }
    }

    pub fn on_lane_lost(&mut self, lane: u8, culprit: Option<Purpose>) {
        self.faults = self.faults.saturating_add(matches!(culprit, Some(Purpose::OwnOffer(_))).into());
        self.spare.retain(|&(of, _)| of != lane);
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.open.entry(id).and_modify(|offer| offer.bindings.retain(|&(of, _)| of != lane));
            self.on_completion(id, lane);
        }
    }

    /// Reports the eager offers that have been open for too long, and returns when the next will have been.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(at, id)) = self.deadlines.front() {
            let is_open = self.open.get(&id).is_some_and(|offer| !offer.is_closing);
            if is_open && at > now {
                return Some(at);
            }
            self.ended.extend(is_open.then_some((id, Ending::Failed)));
            self.deadlines.pop_front();
        }
        None
    }

    pub fn take_ended(&mut self) -> Option<(Purpose, Ending)> {
        self.ended.pop_front().map(|(id, ending)| (Purpose::OwnOffer(id), ending))
    }
}

impl Rdma<'_> {
    /// Opens the first `len` bytes of a payload to the peer. False if they are better copied, and `None` if they had to be
    /// registered and could not be.
    ///
    /// # Safety
    /// The bytes must stay allocated until the offer has closed, has been revoked, or has ended with the session.
    pub unsafe fn open_offer(
        &mut self,
        id: u64,
        (source, len): (&Span, usize),
        timing: OfferTiming,
        regions: &Registry,
    ) -> Option<bool> {
        let register_from = self.reactor.local.config.register_from.0;
        let Some(start) =
            source.as_run().filter(|_| len >= WORTH_A_WINDOW.min(register_from) && self.is_up())
        else {
            return Some(false);
        };
        let ReadOffers { open, registered, faults, .. } = &self.verbs.offers;
        let is_late = timing == OfferTiming::Late;
        let may_bind = len <= MAX_WINDOW && *faults < MAX_FAULTS && (is_late || open.len() < MAX_EARLY[0]);
        let may_register =
            len >= register_from && (is_late || (timing == OfferTiming::Early && *registered < MAX_EARLY[1]));
        let region = regions.pin_at(source.kind(), start.addr()).filter(|pin| pin.covers(start.addr(), len));
        let mut offer =
            ReadOffer { window: Window { len: len as u64, ..Window::default() }, ..ReadOffer::default() };
        if let Some(pin) = region.filter(|_| may_bind) {
            self.bind(id, &mut offer, (&pin, start.addr(), len));
        }
        if offer.bindings.is_empty() && may_register {
            // SAFETY: the caller keeps the bytes allocated for as long as the offer holds the pin.
            let pin = unsafe { Pin::new(start, len, Access::SOURCE.read_by_peers(true)) };
            (offer.window, offer.pin) = (self.open_window(&pin, Rights::READ), Some(pin));
        }
        if offer.window.remote_keys.is_empty() {
            return offer.pin.is_none().then_some(false);
        }
        self.note_bulk();
        let offers = &mut self.verbs.offers;
        offers.registered += usize::from(offer.pin.is_some());
        offers.open.insert(id, offer);
        if timing == OfferTiming::Eager {
            let (at, is_first) = (os::now() + EAGER_TIME, offers.deadlines.is_empty());
            offers.deadlines.push_back((at, id));
            if is_first {
                self.maintain_at(at);
            }
        }
        Some(true)
    }

    fn bind(&mut self, id: u64, offer: &mut ReadOffer, range @ (_, _, len): (&Pin, usize, usize)) {
        let carrier = self.best_lane();
        for at in 0..self.verbs.lanes.len() {
            let lane = &self.verbs.lanes[at];
            let (number, [_, scope], is_carrier) = (lane.number, lane.scopes(), Some(lane.number) == carrier);
            let Some(connection) = lane.if_up().filter(|_| is_carrier || len >= WORTH_STRIPING) else {
                continue;
            };
            let spare = &mut self.verbs.offers.spare;
            let spare = spare.iter().rposition(|&(of, _)| of == number).map(|at| spare.swap_remove(at).1);
            let purpose = Purpose::OwnOffer(if is_carrier { NO_OFFER } else { id });
            match self.reactor.network.adapters.builder(connection).bind(spare, range, purpose, !is_carrier) {
                Ok(Some(binding)) => {
                    offer.window.remote_keys.push(RemoteKey {
                        scope,
                        address: binding.address,
                        key: binding.key,
                    });
                    offer.bindings.push((number, binding));
                    offer.pending |= u16::from(!is_carrier) << number;
                }
                Ok(None) => {}
                Err(_) => self.lose_lane(number, None, Some(Purpose::OwnOffer(id))),
            }
        }
    }

    /// What to tell the peer of an offer. `None` until its windows are bound, after which the link is written again.
    pub fn offered_window(&mut self, id: u64) -> Option<Vec<u8>> {
        let window =
            self.verbs.offers.open.get(&id).filter(|offer| offer.pending == 0).map(|it| it.window.encode());
        if window.is_none() {
            self.await_adapter();
        }
        window
    }

    /// Ends an offer that the peer has answered. False if it ends later, which [`take_ended`](Self::take_ended) reports.
    pub fn close_offer(&mut self, id: u64) -> bool {
        let Some(offer) = self.verbs.offers.open.get_mut(&id) else { return true };
        let (lanes, adapters, mut failed) =
            (&self.verbs.lanes, &mut self.reactor.network.adapters, Vec::new());
        offer.bindings.retain(|&(number, ref binding)| {
            let connection = lanes.iter().find(|lane| lane.number == number).and_then(|lane| lane.if_up());
            let posted = connection.map(|it| adapters.builder(it).invalidate(binding, Purpose::OwnOffer(id)));
            failed.extend(matches!(posted, Some(Err(_))).then_some(number));
            matches!(posted, Some(Ok(true)))
        });
        (offer.is_closing, offer.pending) =
            (true, offer.bindings.iter().map(|&(number, _)| 1 << number).sum());
        let has_ended = offer.pending == 0;
        if has_ended {
            self.verbs.offers.remove(id);
        } else {
            self.watch();
        }
        failed.into_iter().for_each(|number| self.lose_lane(number, None, Some(Purpose::OwnOffer(id))));
        has_ended
    }

    /// Ends an offer at once. If it `may_be_read`, its connections are closed too: a late read could otherwise meet a new
    /// window with the same key, and take other bytes for the message.
    pub fn revoke_offer(&mut self, id: u64, may_be_read: bool) {
        let offer = self.verbs.offers.remove(id);
        for &(number, _) in offer.iter().flat_map(|offer| &offer.bindings).filter(|_| may_be_read) {
            self.lose_lane(number, None, None);
        }
    }
}
