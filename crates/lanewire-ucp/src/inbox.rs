//! What the library's handlers and callbacks leave for the next progress. They run while the worker is borrowed, so they
//! cannot call the program.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use lanewire::{ActiveMessage, ByteStreams, Error};
use parking_lot::Mutex;

use crate::{active, bytes::Bytes, endpoint::PairId, listener::ConnectionMessage};

/// The library's handlers. The first argument of each message is the number of its endpoint.
pub const ACTIVE: u16 = 0;
const STREAM: u16 = 1;
pub const CONNECTION: u16 = 2;

/// Past this many events, active messages count against their sender until they are handled.
const UNCOUNTED: usize = 64;

pub enum Event {
    Active(Bytes<active::Message>),
    Stream { from: PairId },
    Connection { from: PairId, message: ConnectionMessage },
    Failed(Error),
    Closed(lanewire::Endpoint),
}

#[derive(Default)]
pub struct Inbox {
    events: Mutex<VecDeque<Event>>,
    /// Their number, which an idle poll reads without the lock.
    len: AtomicUsize,
}

impl Inbox {
    /// Sets the worker's handlers and callbacks. The data of active messages gets this alignment.
    pub fn attach(worker: &mut lanewire::Worker, alignment: usize) -> (Arc<Self>, ByteStreams) {
        let inbox = Arc::<Self>::default();
        let [for_active, for_streams, for_connections, for_errors, for_closes] =
            [(); 5].map(|()| inbox.clone());
        let sender = |message: &ActiveMessage<'_>| PairId {
            peer: message.source(),
            number: message.args().first().copied().unwrap_or(0),
        };
        worker.on_message(ACTIVE, move |message| {
            let permit =
                (for_active.len() >= UNCOUNTED).then(|| message.permit(size_of::<active::Message>()));
            let parsed =
                active::Message::parse(sender(&message), message.args(), message.payload().len(), permit);
            parsed.into_iter().for_each(|parsed| {
                for_active.push(Event::Active(Bytes::new(parsed, message.payload(), alignment)))
            });
        });
        let streams = ByteStreams::new(worker, STREAM, move |from| for_streams.push(Event::Stream { from }));
        worker.on_message(CONNECTION, move |message| {
            let (from, parsed) =
                (sender(&message), ConnectionMessage::parse(message.args(), message.payload()));
            parsed.into_iter().for_each(|message| for_connections.push(Event::Connection { from, message }));
        });
        worker.on_error(move |error| for_errors.push(Event::Failed(error.clone())));
        worker.on_close(move |peer| for_closes.push(Event::Closed(peer)));
        (inbox, streams)
    }

    pub fn push(&self, event: Event) {
        let mut events = self.events.lock();
        events.push_back(event);
        self.len.store(events.len(), Ordering::Relaxed);
    }

    pub fn has_message_from(&self, peer: lanewire::Endpoint) -> bool {
        self.events.lock().iter().any(|event| match event {
            Event::Active(message) => message.value().from.peer == peer,
            Event::Stream { from } | Event::Connection { from, .. } => from.peer == peer,
            Event::Failed(_) | Event::Closed(_) => false,
        })
    }

    pub fn pop(&self) -> Option<Event> {
        let mut events = self.events.lock();
        self.len.store(events.len().saturating_sub(1), Ordering::Relaxed);
        events.pop_front()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.len() != 0
    }
}
