//! The exchange behind every halo: each face is put into a slot at the neighbour, and advances a counter
//! there.
//!
//! A face has two slots, for even and for odd steps. Two are enough, because a neighbour needs this rank's
//! face to finish each step, and so cannot get two steps ahead.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    time::Duration,
};

use super::{
    Group, Made, Side, Torus,
    exchange::Exchange,
    fit::{Outline, check_fit},
    group::{Members, WRONG_WORKER},
    halo_barrier::ExchangeId,
    ledger::HaloId,
    making::Make,
    supervised::{CollectiveBody, Supervised},
};
use crate::{
    api::{EngineGuard, Region, Request, Worker},
    error::{Error, Result},
    memory::{Element, Layout},
    message::{Endpoint, Flow, Level},
    protocol::{Engine, OpId},
    region::{Key, LocalCounter, Remote, Rights},
    wire::collective::CollectiveKind,
};

/// Counters and slots each start a pair of cache lines, which processors fetch together.
const SPACING: usize = 128;
/// A wait polls for this many turns before it becomes an operation that can sleep.
const QUICK_TURNS: usize = 64;

/// The index of a face: the low and then the high face of each dimension.
pub fn face_number(dimension: usize, side: Side) -> usize {
    2 * dimension + side as usize
}

/// The slots, counters and step counts of a halo's faces.
pub struct Faces {
    group: Group,
    /// They are dropped first, so that the region has no other user and need not wait for its writers.
    faces: Vec<Face>,
    /// An [`Exchange`] holds a reference for as long as it is in progress.
    region: Arc<Region>,
    id: HaloId,
    /// The exchange that has been started and not yet waited for, and how many faces take part in it.
    started: Option<(ExchangeId, usize)>,
}

#[derive(Clone)]
pub struct Face {
    pub number: usize,
    peer: Endpoint,
    /// Whether it wraps onto this rank itself.
    is_own: bool,
    pub len: usize,
    steps: u64,
    /// By the parity of the step.
    slots: Arc<[Slot; 2]>,
}

/// A face's slot at the neighbour, and the slot here in which the neighbour's face arrives.
#[derive(Clone)]
pub struct Slot {
    pub remote: Remote,
    /// Its place in this rank's region.
    pub offset: usize,
    /// Counts the bytes that have arrived in it.
    pub landed: LocalCounter,
}

impl Face {
    /// The slot of the next step, and the value that its counter has once the face has arrived.
    #[inline]
    pub fn next_step(&self) -> (&Slot, u64) {
        (&self.slots[self.steps as usize % 2], (self.steps / 2 + 1) * self.len as u64)
    }
}

/// The offsets of a face's counter and slot in a rank's region, given that rank's face lengths by dimension.
fn offsets(lens: &[usize], number: usize, parity: usize) -> (usize, usize) {
    let room = |number: usize| lens[number / 2].next_multiple_of(SPACING);
    let before = (0..number).map(|other| 2 * room(other)).sum::<usize>()
        + parity * room(number.min(2 * lens.len() - 1));
    ((2 * number + parity) * SPACING, 4 * lens.len() * SPACING + before)
}

impl Faces {
    /// Starts the collective that creates the faces, for elements of type `T`. `wrap` builds the halo from
    /// them. `picks` selects each face within its source array, and is empty if each face is a whole slice.
    pub fn start_making<T: Element, M: Send + 'static>(
        torus: &Torus,
        worker: &mut Worker,
        outline: Outline,
        picks: Vec<Layout>,
        wrap: impl FnOnce(Self) -> Result<M> + Send + 'static,
    ) -> Request<Made<M>> {
        let context = worker.context().clone();
        let begin = |_: &mut Engine, number| {
            let region = context.allocate(offsets(&outline.lens, 2 * outline.lens.len(), 0).1)?;
            let own = [region.key(.., Rights::ALL)?.to_bits()].into_iter().chain(outline.words()).collect();
            let torus = torus.clone();
            let make: Make<M> = Box::new(move |engine, contributions| {
                let outline_of =
                    |contribution: &&[u64]| Outline::from_words(&contribution[1..], outline.lens.len());
                let outlines: Vec<_> = contributions.iter().map(outline_of).collect();
                check_fit(&torus, &outlines)?;
                let made = Self::new(engine, &torus, number, region, &picks, contributions, &outlines)
                    .and_then(wrap);
                // The other ranks have created their halos, and would wait for this one for ever.
                made.inspect_err(|error| torus.members.fail(engine, number + 1, error.clone()))
            });
            Ok((own, make))
        };
        let element = torus.element_type::<T>();
        torus.start_making(worker, |engine| torus.begin_making(engine, CollectiveKind::Halo, element, begin))
    }

    /// Each rank's contribution starts with its region's key.
    fn new(
        engine: &mut Engine,
        torus: &Torus,
        number: u64,
        region: Region,
        picks: &[Layout],
        contributions: &[&[u64]],
        outlines: &[Outline],
    ) -> Result<Self> {
        let lens = &outlines[torus.rank()].lens;
        let mut faces = Vec::new();
        for number in 0..2 * lens.len() {
            let (len, side) = (lens[number / 2], [Side::Low, Side::High][number % 2]);
            let Some(rank) = torus.neighbour(number / 2, side).filter(|_| len != 0) else { continue };
            let (peer, key) = (torus.members.route(engine, rank)?.0, Key::from_bits(contributions[rank][0]));
            let slot = |parity| -> Result<Slot> {
                let (counter, offset) = offsets(&outlines[rank].lens, number ^ 1, parity);
                let (local, remote) =
                    (picks.get(number).cloned(), Remote::at(peer, key, offset).level(Level::Local));
                let remote =
                    Remote { counter: Some((key, counter)), local, timeout: torus.timeout, ..remote };
                let (counter, offset) = offsets(lens, number, parity);
                Ok(Slot { remote, offset, landed: LocalCounter::new(region.backing.clone(), counter)? })
            };
            faces.push(Face {
                number,
                peer,
                is_own: rank == torus.rank(),
                len,
                steps: 0,
                slots: Arc::new([slot(0)?, slot(1)?]),
            });
        }
        // Faces that wrap onto this rank come last. So those for other ranks are sent first and, as the wait
        // goes in reverse, awaited last.
        faces.sort_by_key(|face| face.is_own);
        let (grid, size) = (torus.grid(), torus.size());
        // Every rank must decide alike, and the middle of a line of three sees both others.
        let connects_all = |at: usize| {
            grid.extents()[at] == size && lens[at] != 0 && size <= 2 + usize::from(grid.periodic()[at])
        };
        let id = HaloId { number, is_fully_connected: size == 1 || (0..lens.len()).any(connects_all) };
        Ok(Self { group: Group::clone(torus), region: Arc::new(region), faces, id, started: None })
    }

    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        if mem::replace(&mut self.group.timeout, timeout) != timeout {
            let slots = self.faces.iter_mut().flat_map(|face| Arc::make_mut(&mut face.slots));
            slots.for_each(|slot| slot.remote.timeout = timeout);
        }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    #[inline]
    fn check_idle(&self) -> Result<()> {
        if self.started.is_some() || Arc::strong_count(&self.region) != 1 {
            return Err(Error::invalid("this halo has been started; wait for it before starting it again"));
        }
        Ok(())
    }

    #[inline]
    fn check_worker(&self, worker: u64) -> Result<()> {
        if worker == self.group.members.worker { Ok(()) } else { Err(Error::invalid(WRONG_WORKER)) }
    }

    /// Describes the next exchange, and counts it as started. If this fails, the caller must refuse the
    /// collective.
    pub fn next_exchange(&mut self, worker: u64) -> Result<Exchange> {
        self.check_worker(worker)?;
        self.check_idle()?;
        let exchange = Exchange::new(self.group.clone(), self.id, self.region.clone(), self.faces.clone());
        self.faces.iter_mut().for_each(|face| face.steps += 1);
        Ok(exchange)
    }

    /// The numbers of the faces that wrap onto this rank itself.
    pub fn own(&self) -> impl Iterator<Item = usize> {
        self.faces.iter().filter(|face| face.is_own).map(|face| face.number)
    }

    /// Sends each face from the array that `source` returns for its number. The arrays may be reused on
    /// return. Without `with_own`, the faces that wrap onto this rank are left to the caller.
    pub fn start<'a, T: Element>(
        &mut self,
        worker: &mut Worker,
        with_own: bool,
        source: impl Fn(usize) -> &'a [T],
    ) -> Result<()> {
        self.check_idle().map_err(|error| self.group.refused(worker, error))?;
        let (members, mut guard) = (&self.group.members, worker.enter()?);
        members.check_worker(guard.owner_state.id)?;
        let id @ ExchangeId { number, .. } = members.begin_exchange(&mut guard.engine, self.id);
        if id.agreed_to_send != 0 || members.has_failed(&mut guard.engine, number) {
            self.run_wait(&mut guard, number, ExchangeWait { arrival: None, agreed: id.agreed_to_send })?;
        }
        drop(guard);
        let count = self.faces.len() - if with_own { 0 } else { self.own().count() };
        let send = |face: &Face| {
            let (remote, values) = (&face.next_step().0.remote, source(face.number));
            match worker.try_put(remote, values)? {
                Flow::Accepted => Ok(()),
                Flow::Full => worker.put(remote, values),
            }
        };
        // A callback may panic while a put waits. The group must then fail, as a half-sent step cannot be
        // repeated.
        let sent = catch_unwind(AssertUnwindSafe(|| self.faces[..count].iter().try_for_each(send)));
        let mut guard = worker.enter()?;
        match sent {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                members.fail(&mut guard.engine, number, error);
                return self.run_wait(&mut guard, number, ExchangeWait { arrival: None, agreed: u64::MAX });
            }
            Err(panic) => {
                members.cancel(&mut guard.engine, number);
                resume_unwind(panic);
            }
        }
        guard.engine.pump_all();
        self.started = Some((id, count));
        Ok(())
    }

    /// Blocks the exchange with this number. If the group has failed, it returns that error.
    fn run_wait(&self, guard: &mut EngineGuard<'_>, number: u64, wait: ExchangeWait) -> Result<()> {
        let mut task = Supervised::new(&*self.group.members, CollectiveKind::Exchange, number, wait);
        guard.run_task(&mut task, self.group.timeout)
    }

    /// Calls `take(number, region, offset)` for each face, once it has arrived.
    pub fn wait(
        &mut self,
        worker: &mut Worker,
        take: impl FnMut(usize, &Region, usize) -> Result<()>,
    ) -> Result<()> {
        let started = self.started.ok_or_else(|| Error::invalid("this halo has not been started"))?;
        let mut guard = worker.enter()?;
        self.check_worker(guard.owner_state.id)?;
        let result = self.finish(&mut guard, started, take);
        // After a failure too, so that the next step gets the group's error.
        self.started = None;
        result
    }

    #[inline]
    fn finish(
        &mut self,
        guard: &mut EngineGuard<'_>,
        (ExchangeId { number, agreed_to_complete, .. }, count): (ExchangeId, usize),
        mut take: impl FnMut(usize, &Region, usize) -> Result<()>,
    ) -> Result<()> {
        let members = &*self.group.members;
        if agreed_to_complete != 0 {
            self.run_wait(guard, number, ExchangeWait { arrival: None, agreed: agreed_to_complete })?;
        }
        for face in self.faces[..count].iter().rev() {
            let (Slot { offset, landed: counter, .. }, due) = face.next_step();
            let turns = if guard.spins() == 0 { 0 } else { QUICK_TURNS };
            if !(0..=turns).any(|_| counter.value() >= due || guard.poll() && counter.value() >= due) {
                let arrival = Some(guard.engine.start_watch(counter, due, face.peer, None));
                self.run_wait(guard, number, ExchangeWait { arrival, agreed: 0 })?;
            }
            let taken = take(face.number, &self.region, *offset);
            taken.inspect_err(|error| members.fail(&mut guard.engine, number, error.clone()))?;
        }
        for face in &mut self.faces[..count] {
            if !face.is_own {
                self.region.recycle(face.next_step().0.offset, face.len);
            }
            face.steps += 1;
        }
        Ok(())
    }
}

/// A wait of a blocking exchange: for a face to arrive, or until all members have agreed on so many collectives.
struct ExchangeWait {
    arrival: Option<OpId>,
    agreed: u64,
}

impl CollectiveBody for ExchangeWait {
    fn advance(&mut self, members: &Members, engine: &mut Engine, _: bool) -> Result<Option<usize>> {
        if self.arrival.is_none() {
            return Ok((members.ledger.get(engine).agreed >= self.agreed).then_some(0));
        }
        self.arrival.take_if(|op| engine.is_done(*op)).map(|op| engine.collect(op).map(|_| 0)).transpose()
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.arrival.into_iter().for_each(visit);
    }

    fn abandon(&mut self, engine: &mut Engine) {
        self.arrival.take().into_iter().for_each(|op| engine.abandon(op));
    }
}
