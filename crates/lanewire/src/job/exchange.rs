//! A non-blocking halo exchange, as a task: all puts and waits run concurrently, and then the faces are
//! copied out of their slots.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{
    Group,
    faces::Slot,
    group::Members,
    halo_barrier::ExchangeId,
    ledger::HaloId,
    supervised::{CollectiveBody, Supervised},
};
use crate::{
    api::{Region, Request, Worker, target_of},
    error::Result,
    memory::{Element, Layout, Span},
    protocol::{Engine, OpId, Program, Task},
    wire::{access::Action, collective::CollectiveKind},
};

/// The put and the wait for one face, in one exchange.
pub struct FaceTransfer {
    pub number: usize,
    pub slot: Slot,
    /// The neighbour's face has arrived once the slot's counter has reached this.
    pub due: u64,
    pub len: usize,
}

pub struct Exchange {
    group: Group,
    halo: HaloId,
    id: ExchangeId,
    /// Releasing this reference frees the halo for its next exchange.
    region: Option<Arc<Region>>,
    /// These keep their counters alive, even if the halo is dropped.
    transfers: Vec<FaceTransfer>,
    program: Program,
    /// Each slot, and where it is copied to.
    copies: Vec<(Span, Span)>,
}

impl Exchange {
    pub fn new(group: Group, halo: HaloId, region: Arc<Region>, transfers: Vec<FaceTransfer>) -> Self {
        let (id, program, copies) = Default::default();
        Self { group, halo, id, region: Some(region), transfers, program, copies }
    }

    /// Starts the exchange on an array. `ghosts` is indexed by face.
    pub fn start_on_array<T: Element, B>(self, worker: &mut Worker, array: B, ghosts: &[Layout]) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, array, |array| {
            // SAFETY: the request keeps the array in place.
            let all = unsafe { target_of(array) };
            ghosts.iter().map(|ghost| Ok((all.clone(), all.clone().select(ghost)?))).collect()
        })
    }

    /// Starts the exchange on the outgoing and incoming slices of `owner`, both indexed by face.
    pub fn start_on_slices<T: Element, B: Send + 'static>(
        self,
        worker: &mut Worker,
        owner: B,
        slices: fn(&mut B) -> [&mut Vec<Vec<T>>; 2],
    ) -> Request<B> {
        self.start(worker, owner, |owner| {
            let [outgoing, incoming] = slices(owner);
            // SAFETY: the request keeps their owner in place.
            Ok(outgoing
                .iter_mut()
                .zip(incoming)
                .map(|(from, to)| unsafe { (target_of(from), target_of(to)) })
                .collect())
        })
    }

    /// `spans` gives each face's source and sink, which lie in the buffer.
    fn start<B: Send + 'static>(
        mut self,
        worker: &mut Worker,
        buffer: B,
        spans: impl FnOnce(&mut B) -> Result<Vec<(Span, Span)>>,
    ) -> Request<B> {
        Request::try_start(worker.enter(), buffer, |guard, buffer| {
            let (members, timeout) = (self.group.members.clone(), self.group.timeout);
            let described = spans(buffer).and_then(|spans| self.describe(&spans));
            described.inspect_err(|error| members.refuse(&mut guard.engine, &error.to_string()))?;
            self.id = members.begin_exchange(&mut guard.engine, self.halo);
            let op = guard
                .launch(Supervised::new(members, CollectiveKind::Exchange, self.id.number, self), timeout);
            guard.engine.pump_all();
            Ok(op)
        })
    }

    fn describe(&mut self, spans: &[(Span, Span)]) -> Result<()> {
        let region = self.region.as_ref().expect("it is let go once the task has ended");
        for &FaceTransfer { number, slot: Slot { ref remote, offset, ref landed }, due, len } in
            &self.transfers
        {
            let (source, sink) = spans[number].clone();
            // SAFETY: the bytes were located in the region, which the task keeps.
            self.copies
                .push((unsafe { Span::new(region.backing.locate(offset, len)?, len) }.in_region(), sink));
            let (view, from, remote) = (landed.view(), remote.peer, remote.clone());
            self.program.add_queue();
            self.program
                .add_step(move |engine, _| engine.start_put(&remote, Action::Copy, source.clone(), true));
            self.program.add_queue();
            self.program.add_step(move |engine, _| engine.start_watch(&view, due, from, None));
        }
        self.program.rewind();
        Ok(())
    }
}

impl CollectiveBody for Exchange {
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>> {
        let agreed = members.ledger.get(engine).agreed;
        let succeeded =
            agreed >= self.id.agreed_to_send && self.program.advance(engine, is_owner).transpose()?.is_some();
        if !succeeded || agreed < self.id.agreed_to_complete {
            return Ok(None);
        }
        self.copies.iter().for_each(|(slot, sink)| slot.copy_into(0, slot.len(), sink, 0));
        self.region = None;
        Ok(Some(self.copies.iter().map(|(slot, _)| slot.len()).sum()))
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.program.awaited(visit);
    }

    fn abandon(&mut self, engine: &mut Engine) {
        self.program.withdraw(engine);
        self.region = None;
    }
}
