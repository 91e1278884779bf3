//! Waits for counters. A peer updates a mapped counter without sending a frame, so each turn polls every awaited
//! counter. A counter's waits are in a heap, so only the least value is compared.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use foldhash::HashMap;

use crate::{
    error::{Error, ErrorKind, Result},
    message::{Endpoint, Status},
    protocol::{
        core::Core,
        ops::{OpId, Phase},
    },
    region::CounterView,
};

/// Values and operations, the least value first. One that was withdrawn stays until it is met or swept out.
type Waits = BinaryHeap<Reverse<(u64, u64)>>;

/// The waits for one counter that name the same peer.
struct CounterWaits {
    view: CounterView,
    from: Endpoint,
    waits: Waits,
    live: usize,
}

/// All counter waits of a worker.
#[derive(Default)]
pub struct Watches {
    counters: Vec<CounterWaits>,
    /// The index of each entry of `counters`, by its counter's address and its peer.
    places: HashMap<(u64, Endpoint), usize>,
    /// Emptied, and kept for their memory.
    spares: Vec<Waits>,
}

impl Watches {
    fn waits_for(&mut self, view: &CounterView, from: Endpoint) -> &mut CounterWaits {
        let place = *self.places.entry((view.address(), from)).or_insert(self.counters.len());
        if place == self.counters.len() {
            let waits = self.spares.pop().unwrap_or_default();
            self.counters.push(CounterWaits { view: view.clone(), from, waits, live: 0 });
        }
        &mut self.counters[place]
    }

    /// The last entry of `counters` takes its index.
    fn remove(&mut self, place: usize) {
        let CounterWaits { view, from, mut waits, .. } = self.counters.swap_remove(place);
        self.places.remove(&(view.address(), from));
        self.places.extend(self.counters.get(place).map(|moved| ((moved.view.address(), moved.from), place)));
        waits.clear();
        self.spares.push(waits);
    }

    /// Starts an operation that is done when a counter has reached a value, and fails if `from` is lost first. The caller
    /// looks at that peer before this looks at the counter, as the peer may have moved it and then left.
    pub fn start(
        &mut self,
        core: &mut Core,
        view: &CounterView,
        value: u64,
        from: Endpoint,
        is_open: Result<()>,
    ) -> Result<OpId> {
        if !Arc::ptr_eq(&view.backing.registry, &core.regions) {
            return Err(Error::invalid("this counter belongs to another context"));
        }
        let may_continue = is_open.and_then(|()| may_change(view));
        if view.value() >= value {
            return Ok(core.completed_op(Status::of(from, 0)));
        }
        may_continue?;
        let (id, op) = core.ops.open(Phase::Watching, Status::of(from, 0));
        op.transfer = view.address();
        let counter = self.waits_for(view, from);
        counter.waits.push(Reverse((value, id.0)));
        counter.live += 1;
        core.add_task();
        Ok(id)
    }

    /// Ends the waits whose value has been reached, or never will be.
    pub fn poll(&mut self, core: &mut Core) {
        for place in (0..self.counters.len()).rev() {
            let CounterWaits { view, from, waits, live } = &mut self.counters[place];
            let is_open = if *from == Endpoint::ANY { Ok(()) } else { core.open_slot(*from).map(drop) };
            let (may_continue, reached) = (is_open.and_then(|()| may_change(view)), view.value());
            while let Some(&Reverse((value, id))) = waits.peek()
                && (value <= reached || may_continue.is_err())
            {
                waits.pop();
                if core.ops.phase(OpId(id)) == Phase::Watching {
                    *live -= 1;
                    core.remove_task();
                    match &may_continue {
                        Err(error) if value > reached => core.fail(OpId(id).index(), error.clone()),
                        _ => core.complete(OpId(id).index()),
                    }
                }
            }
            if *live == 0 {
                self.remove(place);
            }
        }
    }

    pub fn withdraw(&mut self, core: &mut Core, index: usize) {
        let op = &core.ops[index];
        let Some(&place) = self.places.get(&(op.transfer, op.status.source)) else { return };
        let counter = &mut self.counters[place];
        counter.live -= 1;
        core.remove_task();
        if counter.live == 0 {
            self.remove(place);
        } else if counter.waits.len() > 4 * counter.live {
            counter.waits.retain(|&Reverse((_, id))| core.ops.phase(OpId(id)) == Phase::Watching);
        }
    }

    /// Arranges for the worker's descriptor to become readable when an awaited counter moves. They must be polled once
    /// more after this.
    pub fn wake_on_change(&self, core: &Core) {
        self.counters.iter().for_each(|counter| counter.view.ask_to_wake(core.reactor.wake_fd()));
    }
}

fn may_change(view: &CounterView) -> Result<()> {
    let text = "the counter was dropped before it had reached the awaited value";
    if view.may_change() { Ok(()) } else { Err(Error::new(ErrorKind::Closed, text)) }
}
