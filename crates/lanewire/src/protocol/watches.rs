//! Waits for counters. A peer updates a mapped counter without sending a frame, so each turn polls every awaited
//! counter. A counter's waits are in a heap, so only the least value is compared.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc, time::Duration};

use foldhash::HashMap;

use super::{Engine, OpId, ops::Phase};
use crate::{
    error::{Error, ErrorKind, Result},
    message::{Endpoint, Status},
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
    lines: Vec<CounterWaits>,
    /// The index of each entry of `lines`, by its counter's address and its peer.
    places: HashMap<(u64, Endpoint), usize>,
    /// Emptied, and kept for their memory.
    spares: Vec<Waits>,
}

impl Watches {
    fn waits_for(&mut self, view: &CounterView, from: Endpoint) -> &mut CounterWaits {
        let place = *self.places.entry((view.address(), from)).or_insert(self.lines.len());
        if place == self.lines.len() {
            let waits = self.spares.pop().unwrap_or_default();
            self.lines.push(CounterWaits { view: view.clone(), from, waits, live: 0 });
        }
        &mut self.lines[place]
    }

    /// The last entry of `lines` takes its index.
    fn remove(&mut self, place: usize) {
        let CounterWaits { view, from, mut waits, .. } = self.lines.swap_remove(place);
        self.places.remove(&(view.address(), from));
        self.places.extend(self.lines.get(place).map(|line| ((line.view.address(), line.from), place)));
        waits.clear();
        self.spares.push(waits);
    }
}

impl Engine {
    /// Starts an operation that is done when a counter has reached a value, and fails if `from` is lost first.
    pub fn start_watch(
        &mut self,
        view: &CounterView,
        value: u64,
        from: Endpoint,
        timeout: Option<Duration>,
    ) -> OpId {
        if !Arc::ptr_eq(&view.backing.registry, &self.regions) {
            return self.failed_op(Error::invalid("this counter belongs to another context"));
        }
        // The peer is looked at first, as it may have moved the counter and then left.
        let may_continue = self.check_source(from).and_then(|()| may_change(view));
        if view.value() >= value {
            return self.concluded(Ok(Status::of(from, 0)));
        } else if let Err(error) = may_continue {
            return self.failed_op(error);
        }
        let (id, op) = self.ops.open(Phase::Watching, Status::of(from, 0));
        op.transfer = view.address();
        let line = self.tasks.watches.waits_for(view, from);
        line.waits.push(Reverse((value, id.0)));
        line.live += 1;
        self.count_task();
        self.set_timeout(id, timeout);
        id
    }

    pub(super) fn run_watches(&mut self) {
        for place in (0..self.tasks.watches.lines.len()).rev() {
            let is_there = self.check_source(self.tasks.watches.lines[place].from);
            let view = &self.tasks.watches.lines[place].view;
            let may_continue = is_there.and_then(|()| may_change(view));
            self.end_waits(place, view.value(), &may_continue);
        }
    }

    /// Ends the waits up to a value, and fails all others if `may_continue` is an error.
    fn end_waits(&mut self, place: usize, reached: u64, may_continue: &Result<()>) {
        while let line = &mut self.tasks.watches.lines[place]
            && let Some(&Reverse((value, id))) = line.waits.peek()
            && (value <= reached || may_continue.is_err())
        {
            line.waits.pop();
            if self.ops.is_watching(OpId(id)) {
                line.live -= 1;
                self.tasks.len -= 1;
                match may_continue {
                    Err(error) if value > reached => self.fail(OpId(id).index(), error.clone()),
                    _ => self.complete(OpId(id).index()),
                }
            }
        }
        if self.tasks.watches.lines[place].live == 0 {
            self.tasks.watches.remove(place);
        }
    }

    pub(super) fn withdraw_watch(&mut self, index: usize) {
        let (op, watches) = (&self.ops[index], &mut self.tasks.watches);
        let Some(&place) = watches.places.get(&(op.transfer, op.status.source)) else { return };
        let line = &mut watches.lines[place];
        line.live -= 1;
        self.tasks.len -= 1;
        if line.live == 0 {
            watches.remove(place);
        } else if line.waits.len() > 4 * line.live {
            line.waits.retain(|&Reverse((_, id))| self.ops.is_watching(OpId(id)));
        }
    }

    /// Arranges for the worker's descriptor to become readable when an awaited counter moves. The tasks must be run
    /// once more after this.
    pub(super) fn wake_on_counters(&mut self) {
        self.tasks.watches.lines.iter().for_each(|line| line.view.ask_to_wake(self.reactor.wake_fd()));
    }
}

fn may_change(view: &CounterView) -> Result<()> {
    let text = "the counter was dropped before it had reached the awaited value";
    if view.may_change() { Ok(()) } else { Err(Error::new(ErrorKind::Closed, text)) }
}
