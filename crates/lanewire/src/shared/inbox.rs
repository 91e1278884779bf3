//! Serving active messages from async code.

use std::{
    mem,
    sync::{Arc, Mutex},
    time::Instant,
};

use foldhash::HashMap;

use super::{Pending, SharedWorker, lock::lock, state::LockedState, waiting::WaitKey};
use crate::{
    api::{CallId, MessageQueue, ReplyToken},
    error::{Error, ErrorKind, Result, ensure},
    memory::{Element, Held, Payload, Source, bytes_of},
    message::Endpoint,
    protocol::{BufferOwner, Permit},
    redaction::{Redacted, impl_debug},
    wire::frame::Args,
};

/// An active message that is queued for a task.
struct InboxMessage {
    source: Endpoint,
    args: Args,
    payload: Held,
    token: Option<ReplyToken>,
}

/// The queues behind all of a worker's [`Inbox`]es.
#[derive(Default)]
pub struct Inboxes {
    /// The messages that handlers queued during a turn. Handlers cannot reach the worker's state, so this has
    /// its own lock.
    arrivals: Arc<Mutex<Vec<(u16, Permit, InboxMessage)>>>,
    queues: HashMap<u16, MessageQueue<InboxMessage>>,
    /// The inboxes in which a task found only calls that are held back by back-pressure.
    blocked: Vec<u16>,
}

impl Inboxes {
    /// Moves new messages into their queues, and calls `notify` with the inbox id for each message that a
    /// task may now take.
    #[inline]
    pub fn enqueue_arrivals(&mut self, mut notify: impl FnMut(u16)) {
        if self.queues.is_empty() {
            return;
        }
        for (id, permit, queued) in lock(&self.arrivals).drain(..) {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.push(permit, queued);
                notify(id);
            }
        }
        self.blocked.retain(|id| match self.queues.get(id) {
            Some(queue) if !queue.is_ready() => !queue.is_empty(),
            queue => {
                (0..queue.map_or(0, MessageQueue::len)).for_each(|_| notify(*id));
                false
            }
        });
    }

    /// The inboxes from which a task could take a message.
    pub fn ready(&self) -> impl Iterator<Item = u16> {
        self.queues.iter().filter(|(_, queue)| queue.is_ready()).map(|(&id, _)| id)
    }

    fn take(&mut self, id: u16) -> Option<(Option<Permit>, InboxMessage)> {
        let queue = self.queues.get_mut(&id)?;
        let queued = queue.pop();
        if queued.is_none() && !queue.is_empty() && !self.blocked.contains(&id) {
            self.blocked.push(id);
        }
        queued
    }

    /// Removes all messages, and returns them for the caller to drop.
    pub fn clear(&mut self) -> BufferOwner {
        Box::new((mem::take(&mut self.queues), mem::take(&mut *lock(&self.arrivals))))
    }
}

impl LockedState {
    fn open_inbox(&mut self, id: u16) -> Result<()> {
        let (worker, arrivals) = (self.lifecycle.open_worker()?, self.inboxes.arrivals.clone());
        ensure!(
            !self.inboxes.queues.contains_key(&id),
            "handler {id} has an inbox already; tasks can share that one"
        );
        self.inboxes.queues.insert(id, MessageQueue::new());
        worker.on_message(id, move |message| {
            let permit = message.permit(2 * size_of::<InboxMessage>());
            let token = message.expects_reply().then(|| message.defer().ok()).flatten();
            let (source, args) = (message.source(), Args::copy_of(message.args()));
            lock(&arrivals).push((
                id,
                permit,
                InboxMessage { source, args, token, payload: message.into_held() },
            ));
        });
        Ok(())
    }

    fn close_inbox(&mut self, id: u16) {
        self.lifecycle.enter().into_iter().for_each(|guard| guard.owner_state.handlers.remove(id));
        let queued_messages = self.inboxes.queues.remove(&id).unwrap_or_default();
        self.to_drop.push(Box::new(queued_messages));
    }
}

impl SharedWorker {
    /// Returns an inbox for the active messages with this handler id, replacing any handler for it. Call it
    /// before the driver runs, as a message without a handler is refused.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> lanewire::Result<()> {
    /// # use lanewire::Active;
    /// # let (shared, driver) = lanewire::Context::builder().transports("shm").build()?.worker()?.share()?;
    /// # let peer = shared.connect(&shared.address())?;
    /// const ADD: u16 = 1;
    /// let inbox = shared.serve(ADD)?;
    /// driver.spawn_thread()?;
    /// tokio::spawn(async move {
    ///     while let Ok(call) = inbox.recv().await {
    ///         let _ = call.reply(&[call.args().iter().sum()], b"");
    ///     }
    /// });
    ///
    /// let reply = shared.call(peer, Active::handler(ADD).args(&[2, 3]), b"").await?;
    /// assert_eq!(reply.args(), [5]);
    /// # shared.close().await
    /// # }
    /// ```
    pub fn serve(&self, id: u16) -> Result<Inbox> {
        self.core().lock()?.open_inbox(id)?;
        Ok(Inbox { shared: self.clone(), id })
    }
}

/// The active messages for one handler id. Each sender's messages come in order, and senders are served
/// round-robin. Several tasks may wait on one inbox.
///
/// While a worker's inboxes hold more than `LANEWIRE_UNMATCHED_BUDGET`, the senders that filled them are held
/// back, and other senders continue. A caller that does not read its replies is held back too. Dropping an
/// inbox drops its messages: those calls, and later ones, fail with `Rejected`.
#[derive(Debug)]
#[must_use = "dropping the inbox rejects its messages"]
pub struct Inbox {
    shared: SharedWorker,
    id: u16,
}

impl Inbox {
    /// Waits for the next message. It fails only if the worker closes. If the future is dropped, the message
    /// stays queued.
    pub async fn recv(&self) -> Result<Incoming> {
        let find = |state: &mut LockedState| match state.inboxes.take(self.id) {
            Some(queued) => {
                state.note_result_taken();
                Some(Ok(queued))
            }
            None => state.lifecycle.open_worker().err().map(Err),
        };
        let (mut permit, InboxMessage { source, args, payload, token }) =
            self.shared.wait_on_key(WaitKey::Inbox(self.id), find).await?;
        // The payload stops counting against the budget. A call keeps its permit until it is answered.
        permit.iter_mut().for_each(Permit::release_bytes);
        let call = Mutex::new(token.zip(permit));
        Ok(Incoming { source, args, payload, call, shared: self.shared.clone() })
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let id = self.id;
        self.shared.core().run_or_defer(move |state| state.close_inbox(id));
    }
}

/// An active message from an [`Inbox`]. If a call is dropped without a reply, it fails with `Rejected`.
pub struct Incoming {
    source: Endpoint,
    args: Args,
    payload: Held,
    /// Behind a lock, so that a reply can borrow from the message.
    call: Mutex<Option<(ReplyToken, Permit)>>,
    shared: SharedWorker,
}

impl Incoming {
    /// The sender.
    #[inline]
    pub fn source(&self) -> Endpoint {
        self.source
    }

    /// The arguments.
    #[inline]
    pub fn args(&self) -> &[u64] {
        self.args.as_slice()
    }

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// Takes the payload out, as an owned, aligned buffer. A large payload is moved, not copied.
    pub fn take_payload(&mut self) -> Payload {
        mem::take(&mut self.payload).into_payload()
    }

    /// Whether this is a call that has not been answered yet.
    pub fn expects_reply(&self) -> bool {
        lock(&self.call).is_some()
    }

    /// When the caller stops waiting, if this is an unanswered call with a timeout. It is on this host's clock, as
    /// [`ActiveMessage::deadline`](crate::ActiveMessage::deadline) describes.
    pub fn deadline(&self) -> Option<Instant> {
        lock(&self.call).as_ref()?.0.deadline()
    }

    fn call_id(&self) -> Option<CallId> {
        lock(&self.call).as_ref().map(|(token, _)| token.id())
    }

    /// Whether this is an unanswered call that nobody waits for any more: its deadline has passed, its caller has
    /// cancelled or dropped it or has gone, or this worker has closed.
    pub fn is_cancelled(&self) -> bool {
        let ask = |call| self.shared.with(|worker| worker.is_cancelled(call));
        self.call_id().is_some_and(|call| ask(call).unwrap_or_else(|error| error.kind() == ErrorKind::Closed))
    }

    /// Completes once the call is [cancelled](Self::is_cancelled). It is meant for a `select!` beside the call's work, and
    /// never completes for a message that is one-way or has been answered.
    pub async fn cancelled(&self) {
        let Some(call) = self.call_id() else { return std::future::pending().await };
        // It fails only if the worker has closed.
        let _ = self.shared.start((), move |worker, ()| worker.start_wait_cancelled(call)).await;
    }

    fn take_token(&self, args: &[u64]) -> Result<ReplyToken> {
        crate::api::check_args(args)?;
        lock(&self.call)
            .take()
            .map(|(token, _permit)| token)
            .ok_or_else(|| Error::invalid("this message is one-way, or has been answered already"))
    }

    /// Answers the call without blocking. A reply that cannot be sent at once is copied and queued.
    pub fn reply<T: Element>(&self, args: &[u64], payload: &[T]) -> Result<()> {
        let mut state = self.shared.core().lock()?;
        let mut guard = state.lifecycle.open_worker()?.enter()?;
        let (caller, header) = self.take_token(args)?.into_header(&mut guard, args, size_of_val(payload))?;
        guard.engine.send_or_copy(caller, header, Source::of(bytes_of(payload))).map(drop)
    }

    /// Answers the call from a buffer that the future owns, so that a large payload is not copied.
    pub fn reply_from<T: Element, B>(&self, args: &[u64], payload: B) -> Pending<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        match self.take_token(args) {
            Ok(token) => {
                let args = Args::copy_of(args);
                self.shared.start(payload, move |worker, payload| {
                    worker.start_reply(token, args.as_slice(), payload)
                })
            }
            Err(error) => Pending::failed(error, payload, |outcome| outcome),
        }
    }
}

impl_debug!(Incoming, |self| { source, args: Redacted(self.args()), len: self.payload.len() });
