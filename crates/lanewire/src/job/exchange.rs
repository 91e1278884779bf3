//! A non-blocking halo exchange, as a task: all puts and waits run concurrently, and then the faces are
//! copied out of their slots.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{
    Group,
    faces::{Face, Slot},
    group::Members,
    halo_barrier::ExchangeId,
    ledger::HaloId,
    supervised::{CollectiveBody, Supervised},
};
use crate::{
    api::{Region, Request, Worker},
    error::Result,
    memory::Span,
    protocol::{Engine, OpId, Program, Task},
    wire::{access::Action, collective::CollectiveKind},
};

pub struct Exchange {
    group: Group,
    halo: HaloId,
    id: ExchangeId,
    /// Releasing this reference frees the halo for its next exchange.
    region: Option<Arc<Region>>,
    /// These keep their counters alive, even if the halo is dropped.
    faces: Vec<Face>,
    program: Program,
    /// Each slot, and where it is copied to.
    copies: Vec<(Span, Span)>,
}

impl Exchange {
    pub fn new(group: Group, halo: HaloId, region: Arc<Region>, faces: Vec<Face>) -> Self {
        let (id, program, copies) = Default::default();
        Self { group, halo, id, region: Some(region), faces, program, copies }
    }

    /// `spans` gives each face's source and sink.
    ///
    /// # Safety
    /// They must lie in the buffer.
    pub unsafe fn start<B: Send + 'static>(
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
        for face @ &Face { number, len, .. } in &self.faces {
            let (&Slot { ref remote, offset, ref landed }, due) = face.next_step();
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
        self.program.rewind()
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
