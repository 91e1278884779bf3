//! The exchange behind every halo: each face is put into a slot at its neighbour, and moves a counter there.
//!
//! A face has two slots, for even and for odd steps. A neighbour cannot be two steps ahead, as it needs this
//! rank's face to end each step.

use std::{sync::Arc, time::Duration};

use super::{
    Grid, Group, Made, Side, Torus,
    exchange::{Exchange, Leg},
    group::Members,
    making::Make,
};
use crate::{
    api::{Region, Request, Worker},
    error::{Error, Result},
    memory::{Element, Layout},
    message::{Endpoint, Flow, Level},
    protocol::{Engine, OpId, Task},
    region::{Key, Remote, Rights, Tally},
};

/// Counters and slots each start a pair of cache lines, which processors fetch together.
const SPACING: usize = 128;
/// So many turns are taken before a wait becomes an operation that can sleep.
const QUICK_TURNS: usize = 64;

/// Faces are numbered so: the low and the high one of each dimension.
pub fn face_number(dimension: usize, side: Side) -> usize {
    2 * dimension + side as usize
}

pub struct Faces {
    group: Group,
    /// An [`Exchange`] shares it for as long as it is under way.
    region: Arc<Region>,
    faces: Vec<Face>,
    /// While an exchange is under way, how many faces take part.
    started: Option<usize>,
}

struct Face {
    number: usize,
    peer: Endpoint,
    len: usize,
    steps: u64,
    /// Each by the parity of the step.
    remotes: [Remote; 2],
    slots: [usize; 2],
    landed: [Tally; 2],
}

impl Face {
    /// The parity of the step that is due, and the value of its counter once the face has landed.
    #[inline]
    fn next_step(&self) -> (usize, u64) {
        (self.steps as usize % 2, (self.steps / 2 + 1) * self.len as u64)
    }
}

/// Where a face's counter and slot lie in the region of a rank whose faces have these lengths, by dimension.
fn places(lens: &[usize], number: usize, parity: usize) -> (usize, usize) {
    let room = |number: usize| lens[number / 2].next_multiple_of(SPACING);
    let before = (0..number).map(|other| 2 * room(other)).sum::<usize>()
        + parity * room(number.min(2 * lens.len() - 1));
    ((2 * number + parity) * SPACING, 4 * lens.len() * SPACING + before)
}

impl Faces {
    /// Starts a collective, which makes something of the faces. `lens` gives the bytes of each dimension's faces,
    /// and `picks` where each face lies in the array that it is sent from, if that holds more.
    pub fn start_making<M: Send + 'static>(
        torus: &Torus,
        worker: &mut Worker,
        lens: Vec<usize>,
        picks: Vec<Layout>,
        wrap: impl FnOnce(Self) -> Result<M> + Send + 'static,
    ) -> Request<Made<M>> {
        let context = worker.context().clone();
        torus.start_making(worker, |engine| {
            let opened = context.allocate(places(&lens, 2 * lens.len(), 0).1);
            let opened = opened.and_then(|region| Ok((region.key(.., Rights::ALL)?, region)));
            let (key, region) = opened.map_err(|error| torus.members.fail(engine, error))?;
            let own = [key.to_bits()].into_iter().chain(lens.iter().map(|&len| len as u64)).collect();
            let torus = torus.clone();
            let make: Make<M> = Box::new(move |engine, cards| {
                let faces = Self::new(&torus, region, &lens, &picks, &cards?)?;
                wrap(faces).map_err(|error| torus.members.fail(engine, error))
            });
            Ok((own, make))
        })
    }

    /// Each rank's card has its key, and then its `lens`.
    fn new(
        torus: &Torus,
        region: Region,
        lens: &[usize],
        picks: &[Layout],
        cards: &[&[u64]],
    ) -> Result<Self> {
        let lens_of = |card: &[u64]| card[1..].iter().map(|&len| len as usize).collect::<Vec<_>>();
        check_fit(torus.grid(), |rank, dimension| cards[rank][1 + dimension] as usize)?;

        let mut faces = Vec::new();
        for (dimension, side) in
            (0..lens.len()).flat_map(|dimension| [(dimension, Side::Low), (dimension, Side::High)])
        {
            let Some(rank) = torus.neighbour(dimension, side).filter(|_| lens[dimension] != 0) else {
                continue;
            };
            let (number, peer) = (face_number(dimension, side), torus.peers()[rank]);
            let (key, their_lens) = (Key::from_bits(cards[rank][0]), lens_of(cards[rank]));
            let remotes = [0, 1].map(|parity| {
                let (counter, slot) = places(&their_lens, number ^ 1, parity);
                let remote = Remote::at(peer, key, slot).level(Level::Local);
                let local = picks.get(number).cloned();
                Remote { counter: Some((key, counter)), local, timeout: torus.timeout, ..remote }
            });
            let [even, odd] = [0, 1].map(|parity| places(lens, number, parity));
            let landed =
                [Tally::new(region.backing.clone(), even.0)?, Tally::new(region.backing.clone(), odd.0)?];
            faces.push(Face {
                number,
                peer,
                len: lens[dimension],
                steps: 0,
                remotes,
                slots: [even.1, odd.1],
                landed,
            });
        }
        // What others wait for leaves first, and what they send is awaited last.
        faces.sort_by_key(|face| face.peer == torus.peers()[torus.rank()]);
        Ok(Self { group: Group::clone(torus), region: Arc::new(region), faces, started: None })
    }

    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.group.timeout = timeout;
        let remotes = self.faces.iter_mut().flat_map(|face| &mut face.remotes);
        remotes.for_each(|remote| remote.timeout = timeout);
    }

    #[inline]
    fn check_idle(&self) -> Result<()> {
        if self.started.is_some() || Arc::strong_count(&self.region) != 1 {
            return Err(Error::invalid("this halo has been started; wait for it before starting it again"));
        }
        Ok(())
    }

    /// The next step, as a task for this worker. It counts as taken.
    pub fn next_exchange(&mut self, worker: u64) -> Result<Exchange> {
        self.group.members.check_worker(worker)?;
        self.check_idle()?;
        let legs = self.faces.iter_mut().map(|face| {
            let (parity, due) = face.next_step();
            face.steps += 1;
            let (remote, landed) = (face.remotes[parity].clone(), face.landed[parity].clone());
            Leg { number: face.number, remote, landed, due, slot: face.slots[parity], len: face.len }
        });
        Ok(Exchange::new(self.group.clone(), self.region.clone(), legs.collect()))
    }

    /// The numbers of the faces that wrap onto this rank itself.
    pub fn own(&self) -> impl Iterator<Item = usize> {
        let own = self.group.peers()[self.group.rank()];
        self.faces.iter().filter(move |face| face.peer == own).map(|face| face.number)
    }

    /// Sends each face from the array that `source` gives for its number. None is in use on return. Without
    /// `with_own`, those that wrap onto this rank are left to the caller.
    pub fn start<'a, T: Element>(
        &mut self,
        worker: &mut Worker,
        with_own: bool,
        source: impl Fn(usize) -> &'a [T],
    ) -> Result<()> {
        self.check_idle()?;
        let mut turn = worker.enter()?;
        self.group.members.check_worker(turn.side.id)?;
        self.group.members.check(&mut turn.engine)?;
        drop(turn);
        let count = self.faces.len() - if with_own { 0 } else { self.own().count() };
        let sent = self.faces[..count].iter().try_for_each(|face| {
            let (remote, values) = (&face.remotes[face.steps as usize % 2], source(face.number));
            match worker.try_put(remote, values)? {
                Flow::Accepted => Ok(()),
                Flow::Full => worker.put(remote, values),
            }
        });
        sent.map_err(|error| self.group.give_up(worker, error))?;
        worker.enter()?.engine.pump_all();
        self.started = Some(count);
        Ok(())
    }

    /// Calls `take(number, region, offset)` for each face, once it has landed.
    pub fn wait(
        &mut self,
        worker: &mut Worker,
        mut take: impl FnMut(usize, &Region, usize) -> Result<()>,
    ) -> Result<()> {
        let count = self.started.ok_or_else(|| Error::invalid("this halo has not been started"))?;
        let mut turn = worker.enter()?;
        self.group.members.check_worker(turn.side.id)?;
        for face in self.faces[..count].iter().rev() {
            let (parity, due) = face.next_step();
            let tally = &face.landed[parity];
            let turns = if turn.spins() == 0 { 0 } else { QUICK_TURNS };
            if !(0..=turns).any(|_| tally.value() >= due || turn.poll() && tally.value() >= due) {
                let op = turn.engine.start_watch(tally, due, face.peer, None);
                turn.run_task(&mut Arrival { members: &self.group.members, op }, self.group.timeout)?;
            }
            take(face.number, &self.region, face.slots[parity])?;
        }
        let own = self.group.peers()[self.group.rank()];
        for face in &mut self.faces[..count] {
            if face.peer != own {
                self.region.recycle(face.slots[face.next_step().0], face.len);
            }
            face.steps += 1;
        }
        self.started = None;
        Ok(())
    }
}

/// Every rank checks every pair, so that all of them fail alike.
fn check_fit(grid: &Grid, len: impl Fn(usize, usize) -> usize) -> Result<()> {
    for (rank, dimension) in
        (0..grid.size()).flat_map(|rank| (0..grid.extents().len()).map(move |dimension| (rank, dimension)))
    {
        if let Some(next) = grid
            .neighbour(rank, dimension, Side::High)
            .filter(|&next| len(next, dimension) != len(rank, dimension))
        {
            let (ours, theirs) = (len(rank, dimension), len(next, dimension));
            return Err(Error::invalid(format!(
                "ranks {rank} and {next} are neighbours in dimension {dimension}, but their faces have {ours} and {theirs} bytes"
            )));
        }
    }
    Ok(())
}

impl Group {
    fn give_up(&self, worker: &mut Worker, error: Error) -> Error {
        match worker.enter() {
            Ok(mut turn) if turn.side.id == self.members.worker => self.members.fail(&mut turn.engine, error),
            _ => error,
        }
    }
}

/// The wait for one face, which also ends if any member has given up.
struct Arrival<'a> {
    members: &'a Members,
    op: OpId,
}

impl Task for Arrival<'_> {
    fn advance(&mut self, engine: &mut Engine, _: bool) -> Option<Result<usize>> {
        if engine.is_done(self.op) {
            return Some(
                engine.collect(self.op).map(|_| 0).map_err(|error| self.members.fail(engine, error)),
            );
        }
        let error = self.members.check(engine).err()?;
        engine.abandon(self.op);
        Some(Err(error))
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        engine.abandon(self.op);
        self.members.fail(engine, Members::withdrawn());
    }
}
