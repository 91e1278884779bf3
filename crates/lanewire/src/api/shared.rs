//! The part of a worker that other threads use: the service thread, the exiting thread, and any thread that
//! drops one of the worker's handles.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use super::{Worker, status::Relay};
use crate::{
    handover::{DUE, FORKED, Gate, HALT, MAIL, ProgressTarget, ServiceRequest},
    os::{
        fork::{self, ForkAware},
        poller::{EventFd, Poller},
    },
    protocol::{BufferOwner, Engine, OpId},
};

/// A message to the engine from any thread: a request was dropped, or a closure is to run on the engine.
pub enum Mail {
    Request(OpId, BufferOwner),
    DeferredCall(DeferredCall),
}

/// A closure to run on the engine. It must not run user code.
type DeferredCall = Box<dyn FnOnce(&mut Engine) + Send>;

/// The thread-safe part of a worker, which other threads look up by the worker's id.
pub struct Shared {
    pub id: u64,
    pub process: u32,
    pub close_timeout: Duration,
    pub gate: Arc<Gate<Engine>>,
    pub poller: Arc<Poller>,
    pub service_request: Arc<ServiceRequest>,
    /// Wakes an owner that sleeps.
    pub wake_fd: Arc<EventFd>,
    pub mail: Mutex<Vec<Mail>>,
    pub relay: Arc<Relay>,
}

impl Shared {
    /// Applies all mail to the engine. It runs no user code: the buffers of ended requests are queued as
    /// deferred drops.
    pub fn deliver_mail(&self, engine: &mut Engine) {
        let mut all = std::mem::take(&mut *self.mail.lock().unwrap_or_else(PoisonError::into_inner));
        // Withdraw the unmatched receives first. Otherwise one of them could match, and truncate, a message
        // that another dropped receive gives back.
        all.sort_by_key(|mail| !matches!(mail, Mail::Request(op, _) if engine.core.ops.is_posted(*op)));
        for mail in all {
            match mail {
                Mail::Request(op, buffer_owner) => engine.detach(op, Some(buffer_owner)),
                Mail::DeferredCall(deferred_call) => deferred_call(engine),
            }
        }
    }
}

/// Sends mail to a worker. If the worker is not found, it has closed or belongs to the parent process. It
/// then touches no buffer any more, so the mail can be dropped.
#[cold]
pub fn post(worker: u64, mail: Mail) {
    if let Some(shared) = fork::find::<Shared>(worker) {
        shared.mail.lock().unwrap_or_else(PoisonError::into_inner).push(mail);
        if !shared.gate.signal(MAIL) {
            shared.wake_fd.notify();
        }
    }
}

impl Worker {
    /// Runs a closure on the engine of the worker with this id: at the start of the worker's next call, or on
    /// the service thread if that comes first.
    pub(crate) fn post_call(worker: u64, deferred_call: DeferredCall) {
        post(worker, Mail::DeferredCall(deferred_call));
        fork::find::<Shared>(worker).inspect(|shared| shared.service_request.raise());
    }
}

impl ForkAware for Shared {
    fn forked(&self) {
        self.gate.signal(FORKED);
    }
}

impl ProgressTarget for Shared {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn requests_service(&self) -> bool {
        self.service_request.is_raised()
    }

    fn warn(&self) {
        self.gate.signal(DUE);
    }

    fn is_warned(&self) -> bool {
        self.gate.is_signalled(DUE)
    }

    fn visit(&self) -> bool {
        if self.gate.is_signalled(HALT) {
            return false;
        }
        let wakes_owner = self.gate.visit(|engine| {
            // Only the exiting thread knows which buffers may still be touched.
            if self.gate.is_signalled(HALT) {
                return false;
            }
            // Mail comes first, so that a receive that was dropped matches no message.
            engine.core.history.is_visited = true;
            self.deliver_mail(engine);
            let wakes_owner = engine.visit(|| self.gate.is_wanted());
            engine.core.history.is_visited = false;
            // The next call checks for a poisoned engine only if it finds a signal.
            if engine.poison_error().is_some() {
                self.gate.signal(DUE);
            }
            wakes_owner
        });
        if wakes_owner == Some(true) {
            self.wake_fd.notify();
        }
        wakes_owner.is_some()
    }
}
