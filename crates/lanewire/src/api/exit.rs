//! The exit hook, which delivers the completed sends of all workers that are still open when the process
//! exits.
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

/// The shortest and longest pause after a round without progress. The pause doubles from one to the other.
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
    add_new_workers(&mut known, &mut exiting_workers);
    // The interrupted work may hold a lock that other workers need.
    if exiting_workers.iter().any(|exiting| exiting.is_entered_here) && exit::has_interrupted_work() {
        let why = "a signal handler or a tracing subscriber called exit in the middle of a worker's call";
        return exit::print_loss(WHEN, why);
    }
    if !exiting_workers.is_empty() {
        Activity::Exiting.during(|| deliver(&mut known, &mut exiting_workers));
    }
}

/// Adds the workers that are not in `known`. Other threads may still create workers during the exit.
fn add_new_workers(known: &mut BTreeSet<u64>, exiting_workers: &mut Vec<ExitingWorker>) {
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
        // SAFETY: this thread's call on the worker has called `exit`, and not from the middle of the engine's
        // work.
        unsafe { exiting.shared.gate.take_over(|engine| Exit::take_back_inlets(engine)) };
    }
    loop {
        exit::hold_others(hold);
        add_new_workers(known, exiting_workers);
        let (mut any_has_unsent, mut any_is_busy) = (false, false);
        exiting_workers.retain_mut(|exiting| {
            let has_unsent = exiting.visit(Exit::has_undelivered_sends);
            if has_unsent != Some(false) && os::now() - start >= exiting.shared.close_timeout {
                exiting.print_losses();
                return false;
            }
            (any_has_unsent, any_is_busy) =
                (any_has_unsent || has_unsent == Some(true), any_is_busy || has_unsent.is_none());
            true
        });
        if !any_has_unsent && !any_is_busy && hold == ExitHold::Firm {
            break;
        }
        hold = if any_is_busy { ExitHold::Brief } else { ExitHold::Firm };
        // Progress every worker, as a peer may wait for one of them before it receives from another.
        let turned = exiting_workers
            .iter_mut()
            .filter(|_| any_has_unsent)
            .filter_map(|exiting| exiting.visit(Exit::take_turn));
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

    /// Runs `work` on the engine. Returns `None` if another thread is inside the gate, and signals that
    /// thread to leave.
    fn visit<T>(&mut self, work: impl FnOnce(&mut Exit, &mut Engine) -> T) -> Option<T> {
        let Self { shared, exit, is_entered_here } = self;
        let work = |engine: &mut Engine| {
            shared.deliver_mail(engine);
            work(exit, engine)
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
        match self.visit(Exit::losses) {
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
