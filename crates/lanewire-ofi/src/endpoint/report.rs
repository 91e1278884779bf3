//! Reporting completions: which queue and which counter get one, and what its entry says.

use std::{
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
    sync::Arc,
};

use lanewire::{Error, ErrorKind, Status, Worker, raw::Started};
use lanewire_ffi::LossPrinter;

use super::{Endpoint, State};
use crate::{
    abi::*,
    boundary::{Outcome, code_of, require},
    completion_queue::{CompletionQueue, Entry, Failure},
    counter::Counter,
};

/// What a counter can be bound for.
const COUNTED: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];
/// Operations with one of these flags complete to the receive queue.
const INBOUND: u64 = FI_RECV | FI_REMOTE_WRITE;
/// Flags that control how an operation is reported, and do not appear in its entry.
const REPORT_FLAGS: u64 = FI_COMPLETION | FI_PEEK | FI_DISCARD;

/// What is needed to report an operation's completion.
#[derive(Clone, Copy)]
pub struct Operation {
    pub context: *mut c_void,
    /// The entry's flags. With `FI_COMPLETION`, success gets an entry too.
    pub flags: u64,
    /// Where a receive puts its message, and how much fits there.
    pub buffer: *mut u8,
    pub room: usize,
}

/// The completion queues and counters that are bound to an endpoint.
#[derive(Default)]
pub struct Bindings {
    transmit: QueueBinding,
    receive: QueueBinding,
    counters: [Option<Arc<Counter>>; COUNTED.len()],
    /// The flags for which there is a counter.
    counted: u64,
    endpoint: Option<NonNull<Endpoint>>,
    losses: LossPrinter,
}

/// The completion queue of one direction.
#[derive(Default)]
struct QueueBinding {
    queue: Option<Arc<CompletionQueue>>,
    /// `FI_COMPLETION`, unless the queue was bound for selective completion.
    implied: u64,
}

impl Operation {
    /// An injected operation, which has no context and gets an entry only if it fails.
    #[inline(always)]
    pub fn unreported(kind: u64) -> Self {
        Self { context: ptr::null_mut(), flags: kind, buffer: ptr::null_mut(), room: 0 }
    }

    fn fields(&self) -> fi_cq_tagged_entry {
        fi_cq_tagged_entry {
            op_context: self.context,
            flags: self.flags & !REPORT_FLAGS,
            ..Default::default()
        }
    }

    #[inline(always)]
    fn fields_of_message(&self, status: &Status) -> fi_cq_tagged_entry {
        fi_cq_tagged_entry {
            op_context: self.context,
            flags: self.flags & !REPORT_FLAGS | if status.data().is_some() { FI_REMOTE_CQ_DATA } else { 0 },
            len: status.len(),
            buf: self.buffer,
            data: status.data().unwrap_or(0),
            tag: status.tag(),
        }
    }
}

impl Bindings {
    pub fn bind_queue(
        &mut self,
        queue: &Arc<CompletionQueue>,
        flags: u64,
        endpoint: &Endpoint,
        worker: &Worker,
    ) -> Outcome {
        require(
            flags & (FI_SEND | FI_RECV) != 0 && flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) == 0,
            FI_EBADFLAGS,
        )?;
        let bindings = [(FI_SEND, &mut self.transmit), (FI_RECV, &mut self.receive)];
        let chosen: Vec<_> = bindings.into_iter().filter(|(direction, _)| flags & direction != 0).collect();
        require(chosen.iter().all(|(_, binding)| binding.queue.is_none()), FI_EINVAL)?;
        queue.poller.add(endpoint, worker)?;
        let implied = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        chosen
            .into_iter()
            .for_each(|(_, binding)| *binding = QueueBinding { queue: Some(queue.clone()), implied });
        self.endpoint = Some(endpoint.into());
        Ok(())
    }

    pub fn bind_counter(
        &mut self,
        counter: &Arc<Counter>,
        flags: u64,
        endpoint: &Endpoint,
        worker: &Worker,
    ) -> Outcome {
        require(flags & !COUNTED.iter().sum::<u64>() == 0, FI_EBADFLAGS)?;
        require(flags & self.counted == 0, FI_EINVAL)?;
        if flags != 0 {
            counter.poller.add(endpoint, worker)?;
        }
        for (_, place) in COUNTED.iter().zip(&mut self.counters).filter(|(kind, _)| flags & **kind != 0) {
            *place = Some(counter.clone());
        }
        self.counted |= flags;
        Ok(())
    }

    pub fn unbind(&mut self, endpoint: &Endpoint) {
        [&self.transmit.queue, &self.receive.queue]
            .into_iter()
            .flatten()
            .for_each(|queue| queue.forget(endpoint));
        self.counters.iter().flatten().for_each(|counter| counter.poller.remove(endpoint));
    }

    /// Even an endpoint that wants no completions needs queues for its errors.
    pub fn check(&self, capabilities: u64) -> Outcome {
        require(
            self.transmit.queue.is_some() || capabilities & (FI_SEND | FI_READ | FI_WRITE) == 0,
            FI_ENOCQ,
        )?;
        require(self.receive.queue.is_some() || capabilities & FI_RECV == 0, FI_ENOCQ)
    }

    /// An outbound operation of this kind, for a call with these flags.
    #[inline(always)]
    pub fn outbound(&self, kind: u64, flags: u64, context: *mut c_void) -> Operation {
        Operation { context, ..Operation::unreported(kind | flags & FI_COMPLETION | self.transmit.implied) }
    }

    #[inline(always)]
    pub fn inbound(
        &self,
        kind: u64,
        flags: u64,
        context: *mut c_void,
        buffer: *mut u8,
        room: usize,
    ) -> Operation {
        Operation { context, flags: kind | flags & FI_COMPLETION | self.receive.implied, buffer, room }
    }

    #[inline(always)]
    pub fn finish(&self, operation: &Operation, result: lanewire::Result<Status>) {
        match result {
            Ok(status) if operation.flags & INBOUND != 0 => self.received(operation, &status),
            Ok(_) => self.sent(operation),
            Err(error) => self.fail(*operation, error),
        }
    }

    #[inline(always)]
    pub fn sent(&self, operation: &Operation) {
        if operation.flags & FI_COMPLETION != 0
            && let Some(queue) = &self.transmit.queue
        {
            queue.push(Entry { fields: operation.fields(), source: None });
        }
        self.count(operation.flags, false);
    }

    #[inline(always)]
    pub fn received(&self, operation: &Operation, status: &Status) {
        if operation.flags & FI_COMPLETION != 0 {
            self.push_inbound(operation.fields_of_message(status), Some(status.source()));
        }
        self.count(operation.flags, false);
    }

    #[inline(always)]
    pub fn push_inbound(&self, fields: fi_cq_tagged_entry, source: Option<lanewire::Endpoint>) {
        if let Some(queue) = &self.receive.queue {
            queue.push(Entry { fields, source: self.endpoint.zip(source) });
        }
    }

    #[inline(always)]
    fn count(&self, flags: u64, has_failed: bool) {
        if flags & self.counted != 0 && flags & FI_PEEK == 0 {
            let bound =
                COUNTED.iter().position(|kind| flags & kind != 0).and_then(|at| self.counters[at].as_ref());
            bound.inspect(|counter| counter.count(has_failed));
        }
    }

    #[cold]
    #[inline(never)]
    pub fn fail(&self, operation: Operation, error: Error) {
        self.losses.print(&error);
        let (mut fields, mut overflow) = (operation.fields(), 0);
        if let Some(status) = error.status().filter(|_| error.kind() == ErrorKind::Truncated) {
            if operation.flags & FI_DISCARD != 0 {
                return self.received(&operation, &status);
            }
            fields = fi_cq_tagged_entry { len: operation.room, ..operation.fields_of_message(&status) };
            overflow = status.len() - operation.room;
        }
        self.push_failure(
            &operation,
            fields,
            Failure { code: code_of(&error), overflow, cause: Some(error) },
        );
    }

    /// Reports a failure that has only a code, and no error text.
    pub fn fail_with_code(&self, operation: &Operation, code: c_int) {
        self.push_failure(operation, operation.fields(), Failure { code, overflow: 0, cause: None });
    }

    fn push_failure(&self, operation: &Operation, fields: fi_cq_tagged_entry, failure: Failure) {
        let binding = if operation.flags & INBOUND != 0 { &self.receive } else { &self.transmit };
        if let Some(queue) = &binding.queue {
            queue.push_failure(fields, failure);
        }
        self.count(operation.flags, true);
    }
}

impl State {
    /// Reports an operation that completed at once, or keeps it under its token until it does.
    #[inline(always)]
    pub(super) fn track(
        &mut self,
        operation: Operation,
        started: lanewire::Result<Started>,
        copy: Option<Vec<u8>>,
    ) -> Outcome {
        match started {
            Ok(Started::Done(status)) => self.bindings.finish(&operation, Ok(status)),
            Ok(Started::Pending(ticket)) => {
                if let Some(copy) = copy {
                    self.pending.keep_copy(copy);
                }
                self.pending.insert(operation, Some(ticket));
            }
            Err(error) => return self.report_failure(operation, error),
        }
        Ok(())
    }

    /// Returns an error if the call itself was invalid. A failure that a peer or a message causes becomes an
    /// error entry, even if it is found during the call.
    #[cold]
    pub(super) fn report_failure(&self, operation: Operation, error: Error) -> Outcome {
        require(!matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Forked), code_of(&error))?;
        self.bindings.fail(operation, error);
        Ok(())
    }
}
