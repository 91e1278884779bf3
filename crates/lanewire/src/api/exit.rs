//! Delivers the completed sends of all workers that are still open as the process exits.
#![allow(unsafe_code)]

use std::{collections::BTreeSet, sync::Arc, thread, time::Duration};

use super::shared::Shared;
use crate::{
    handover::{DUE, HALT},
    os::{
        self,
        exit::{self, Activity, ExitHold},
        fork,
    },
    protocol::{Engine, Exit},
};

/// The pause after a round in which nothing has moved doubles from the first to the second.
const PAUSES: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(1));
const WHEN: &str = "at exit";

struct ExitingWorker {
    shared: Arc<Shared>,
    exit: Exit,
    /// Whether `exit` was called from inside a call of this worker.
    is_entered_here: bool,
}

pub fn deliver_completed_sends() {
    let (mut known, mut exiting_workers) = (BTreeSet::new(), Vec::new());
    gather(&mut known, &mut exiting_workers);
    // The interrupted work may hold a lock that other workers need.
    if exiting_workers.iter().any(|exiting| exiting.is_entered_here) && exit::has_interrupted_work() {
        let why = "a signal handler or a tracing subscriber called exit in the middle of a worker's call";
        return exit::print_loss(WHEN, why);
    }
    if !exiting_workers.is_empty() {
        Activity::Exiting.during(|| deliver(&mut known, &mut exiting_workers));
    }
}

/// Adds the workers that are not known yet. Other threads may still make some.
fn gather(known: &mut BTreeSet<u64>, exiting_workers: &mut Vec<ExitingWorker>) {
    let Some(mut workers) = fork::registered::<Shared>() else {
        return exit::print_loss(WHEN, "the exit has interrupted a call of the library");
    };
    // A child of `vfork` or `clone` sees its parent's workers, as no fork handler has run.
    let process = std::process::id();
    workers.retain(|shared| shared.process == process && known.insert(shared.id));
    let local = Arc::new(known.clone());
    exiting_workers.extend(workers.into_iter().map(|shared| ExitingWorker::new(shared, &local)));
}

fn deliver(known: &mut BTreeSet<u64>, exiting_workers: &mut Vec<ExitingWorker>) {
    let (start, mut hold, mut pause) = (os::now(), ExitHold::Firm, PAUSES.0);
    for exiting in exiting_workers.iter().filter(|exiting| exiting.is_entered_here) {
        // SAFETY: the call that is under way has called `exit`, and not from the middle of the engine's work.
        unsafe { exiting.shared.gate.take_over(|engine| engine.take_back_inlets()) };
    }
    loop {
        exit::hold_others(hold);
        gather(known, exiting_workers);
        let (mut owes, mut is_any_busy) = (false, false);
        exiting_workers.retain_mut(|exiting| {
            let debt = exiting.visit(Engine::owes_sends);
            if debt != Some(false) && os::now() - start >= exiting.shared.close_timeout {
                exiting.print_losses();
                return false;
            }
            (owes, is_any_busy) = (owes || debt == Some(true), is_any_busy || debt.is_none());
            true
        });
        if !owes && !is_any_busy && hold == ExitHold::Firm {
            break;
        }
        hold = if is_any_busy { ExitHold::Brief } else { ExitHold::Firm };
        // All are turned, as a peer may wait for one of them before it receives from another.
        let turned = exiting_workers
            .iter_mut()
            .filter(|_| owes)
            .filter_map(|exiting| exiting.visit(Engine::turn_at_exit));
        if turned.fold(false, |any, has_moved| any | has_moved) {
            pause = PAUSES.0;
        } else {
            thread::sleep(pause);
            pause = PAUSES.1.min(2 * pause);
        }
    }
    exiting_workers.iter_mut().for_each(ExitingWorker::print_losses);
    exit::hold_others(ExitHold::Over);
}

impl ExitingWorker {
    fn new(shared: Arc<Shared>, local: &Arc<BTreeSet<u64>>) -> Self {
        Self {
            is_entered_here: shared.gate.is_entered_by_this_thread(),
            shared,
            exit: Exit::new(local.clone()),
        }
    }

    /// `None` if another thread is inside. It is told to step out.
    fn visit<T>(&mut self, work: impl FnOnce(&mut Engine, &mut Exit) -> T) -> Option<T> {
        let Self { shared, exit, is_entered_here } = self;
        let work = |engine: &mut Engine| {
            shared.deliver_mail(engine);
            work(engine, exit)
        };
        shared.gate.signal(HALT | DUE);
        if *is_entered_here {
            // SAFETY: as in `deliver`.
            return Some(unsafe { shared.gate.take_over(work) });
        }
        let result = shared.gate.try_visit(work);
        if result.is_none() {
            shared.wake_fd.notify();
        }
        result
    }

    fn print_losses(&mut self) {
        let timeout = self.shared.close_timeout;
        match self.visit(Engine::losses) {
            Some(losses) => losses.iter().for_each(|loss| exit::print_loss(WHEN, loss)),
            None => exit::print_loss(
                WHEN,
                format!(
                    "another thread stayed in a handler or callback for {timeout:?} (LANEWIRE_CLOSE_TIMEOUT)"
                ),
            ),
        }
    }
}
