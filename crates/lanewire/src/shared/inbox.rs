//! Serving active messages from async code.

use std::{
    fmt, mem,
    sync::{Arc, Mutex},
};

use foldhash::HashMap;

use super::{Pending, SharedWorker, lock::lock, state::State, transfers::Words, waiting::WaitKey};
use crate::{
    api::{ActiveMessage, MessageQueue, ReplyToken},
    error::{Error, Result},
    memory::{Element, Held, Payload, bytes_of},
    message::Endpoint,
    protocol::{BufferOwner, Permit},
};

/// An active message that waits for its task.
struct InboxMessage {
    source: Endpoint,
    args: Words,
    payload: Held,
    token: Option<ReplyToken>,
}

impl InboxMessage {
    fn new(message: ActiveMessage<'_>) -> Self {
        let token = message.expects_reply().then(|| message.defer().ok()).flatten();
        Self {
            source: message.source(),
            args: Words::new(message.args()),
            token,
            payload: message.into_held(),
        }
    }
}

pub struct Inboxes {
    /// What the handlers have left during a turn, when the state is out of their reach.
    arrivals: Arc<Mutex<Vec<(u16, Permit, InboxMessage)>>>,
    queues: HashMap<u16, MessageQueue<InboxMessage>>,
    /// The inboxes in which a task found only calls that must wait.
    blocked: Vec<u16>,
}

impl Inboxes {
    pub fn new() -> Self {
        Self { arrivals: Arc::default(), queues: HashMap::default(), blocked: Vec::new() }
    }

    /// Puts the new letters in their queues, and tells of each that a task may take now.
    #[inline]
    pub fn sort(&mut self, mut tell: impl FnMut(u16)) {
        if self.queues.is_empty() {
            return;
        }
        for (id, permit, queued) in lock(&self.arrivals).drain(..) {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.push(permit, queued);
                tell(id);
            }
        }
        self.blocked.retain(|id| match self.queues.get(id) {
            Some(queue) if !queue.is_ready() => !queue.is_empty(),
            queue => {
                (0..queue.map_or(0, MessageQueue::len)).for_each(|_| tell(*id));
                false
            }
        });
    }

    fn take(&mut self, id: u16) -> Option<(Option<Permit>, InboxMessage)> {
        let queue = self.queues.get_mut(&id)?;
        let queued = queue.pop();
        if queued.is_none() && !queue.is_empty() && !self.blocked.contains(&id) {
            self.blocked.push(id);
        }
        queued
    }

    /// Gives all letters, to be dropped.
    pub fn clear(&mut self) -> BufferOwner {
        Box::new((mem::take(&mut self.queues), mem::take(&mut *lock(&self.arrivals))))
    }
}

impl State {
    fn open_inbox(&mut self, id: u16) -> Result<()> {
        let (worker, arrivals) = (self.lifecycle.open_worker()?, self.inboxes.arrivals.clone());
        if self.inboxes.queues.contains_key(&id) {
            return Err(Error::invalid(format!(
                "handler {id} has an inbox already; tasks can share that one"
            )));
        }
        self.inboxes.queues.insert(id, MessageQueue::new());
        worker.on_message(id, move |message| {
            let permit = message.permit(2 * size_of::<InboxMessage>());
            lock(&arrivals).push((id, permit, InboxMessage::new(message)));
        });
        Ok(())
    }

    fn close_inbox(&mut self, id: u16) {
        self.lifecycle.enter().into_iter().for_each(|turn| turn.owner_state.handlers.remove(id));
        let queued_messages = self.inboxes.queues.remove(&id).unwrap_or_default();
        self.to_drop.push(Box::new(queued_messages));
    }
}

impl SharedWorker {
    /// Collects the active messages for this handler id, in place of any handler that it had. Call it before the
    /// driver runs: a message without a handler is refused.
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

/// The active messages for one handler id. Each sender's come in order, and senders take turns. Several tasks may wait on
/// it at once.
///
/// While a worker's inboxes hold more than `LANEWIRE_UNMATCHED_BUDGET`, the senders that filled them wait, and the others
/// go on. So does a caller that does not read its replies. Dropping an inbox drops what it holds: those calls, and later
/// ones, fail with `Rejected`.
#[must_use = "dropping the inbox rejects its messages"]
pub struct Inbox {
    shared: SharedWorker,
    id: u16,
}

impl Inbox {
    /// Waits for the next message. It fails only if the worker closes. If the future is dropped, the message stays.
    pub async fn recv(&self) -> Result<Incoming> {
        let find = |state: &mut State| match state.inboxes.take(self.id) {
            Some(queued) => {
                state.tick_off();
                Some(Ok(queued))
            }
            None => state.lifecycle.open_worker().err().map(Err),
        };
        let (mut permit, InboxMessage { source, args, payload, token }) =
            self.shared.wait_in_line(WaitKey::Inbox(self.id), find).await?;
        // The payload is the program's from here on, but a call may still add a reply.
        permit.iter_mut().for_each(Permit::release_bytes);
        let call = Mutex::new(token.zip(permit));
        Ok(Incoming { source, args, payload, call, shared: self.shared.clone() })
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let id = self.id;
        self.shared.core().see_to(move |state| state.close_inbox(id));
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Inbox").field("id", &self.id).finish_non_exhaustive()
    }
}

/// An active message from an [`Inbox`]. If it is a call and is dropped without a reply, that fails with `Rejected`.
pub struct Incoming {
    source: Endpoint,
    args: Words,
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
        &self.args
    }

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// Takes the payload out, as an owned, aligned buffer. A large one is not copied for this.
    pub fn take_payload(&mut self) -> Payload {
        mem::take(&mut self.payload).into_payload()
    }

    /// Whether the sender waits for a reply that has not been given.
    pub fn expects_reply(&self) -> bool {
        lock(&self.call).is_some()
    }

    fn take_token(&self, args: &[u64]) -> Result<ReplyToken> {
        crate::api::check_args(args)?;
        lock(&self.call)
            .take()
            .map(|(token, _permit)| token)
            .ok_or_else(|| Error::invalid("this message is one-way, or has been answered already"))
    }

    /// Answers the call, and never waits. What cannot leave at once is copied.
    pub fn reply<T: Element>(&self, args: &[u64], payload: &[T]) -> Result<()> {
        let mut state = self.shared.core().lock()?;
        let mut turn = state.lifecycle.open_worker()?.enter()?;
        self.take_token(args)?.answer(&mut turn, args, bytes_of(payload))
    }

    /// Answers the call from a buffer that the future owns, so that a large one is not copied.
    pub fn reply_from<T: Element, B>(&self, args: &[u64], payload: B) -> Pending<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        match self.take_token(args) {
            Ok(token) => {
                let args = Words::new(args);
                self.shared.start(payload, move |worker, payload| worker.start_reply(token, &args, payload))
            }
            Err(error) => Pending::failed(error, payload, |outcome| outcome),
        }
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = out.debug_struct("Incoming");
        fields
            .field("source", &self.source)
            .field("args", &crate::redaction::Redacted(self.args()))
            .field("len", &self.payload.len())
            .finish()
    }
}
