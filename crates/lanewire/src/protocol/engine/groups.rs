//! A group's control messages go to its listener, also while the program computes.

use std::{mem, os::fd::AsFd, sync::Arc};

use super::Engine;
use crate::{
    error::{Error, ErrorKind, Result},
    link::single_copy::receive_files,
    memory::{Source, Span},
    message::{Endpoint, Envelope, Filter, Level, Pattern, Status},
    protocol::{
        ops::OpId,
        tagged::{Destination, Topic},
    },
    region::{Directory, Key},
    wire::{collective::CONTROL, status},
};

/// A group, as the engine sees it.
pub trait GroupListener: Send + Sync {
    /// Takes a control message. It runs no user's code.
    fn on_control(&self, engine: &mut Engine, status: Status, bytes: &[u8]);

    /// For `lanewire status`.
    fn report(&self, _engine: &mut Engine) -> Option<status::Group> {
        None
    }
}

/// The receives of control messages that are under way. Each counts as a task.
#[derive(Default)]
pub struct ControlReceives(Vec<(OpId, Arc<dyn GroupListener>)>);

impl Engine {
    /// Gives a group the control messages on its channel and its `split_topic`, those that wait included.
    pub fn add_group(&mut self, channel: u32, split_topic: Option<Topic>, listener: Arc<dyn GroupListener>) {
        self.tagged.add_group(&mut self.core, &mut self.inbound, channel, split_topic, listener);
    }

    /// The channel on which this worker is to receive a new group's messages. Each member has its own.
    pub fn new_channel(&mut self) -> Result<u32> {
        let used_up =
            || Error::new(ErrorKind::Limit, "this worker has made two billion groups, and can make no more");
        self.tagged.new_channel().ok_or_else(used_up)
    }

    /// Passes the file of a group's shared memory to a member. Nothing happens unless a ring leads there.
    pub fn offer_memory(&mut self, to: Endpoint, file: impl AsFd) {
        self.core.peer(to).inspect(|peer| _ = peer.link.offer_region(file));
    }

    /// The memory that a member has [offered](Self::offer_memory) under this key, if it could be mapped.
    pub fn take_memory(&mut self, from: Endpoint, key: Key) -> Option<Arc<Directory>> {
        let slot = self.core.slot_of(from).ok()?;
        receive_files(self, slot);
        self.core.peers[slot].accesses.mappings.take(key)
    }

    /// Frees the buffers that traffic with a member has grown.
    pub fn trim_link(&mut self, member: Endpoint) {
        let Ok(slot) = self.core.open_slot(member) else { return };
        self.outbound[slot].trim();
        let (peer, reactor) = (&mut self.core.peers[slot], &mut self.core.reactor);
        if let Some(position) = peer.link.trim(reactor) {
            peer.acknowledge(reactor, position);
        }
    }

    /// Keeps the messages of unknown groups until [`end_split`](Self::end_split).
    pub fn begin_split(&mut self) {
        self.tagged.begin_split();
    }

    pub fn end_split(&mut self) {
        self.tagged.end_split(&mut self.core, &mut self.inbound);
    }

    /// Drops the data of a group's collectives from this number on, now and whenever more comes.
    pub fn discard_collectives(&mut self, channel: u32, from: u64) {
        self.tagged.discard_collectives(&mut self.core, &mut self.inbound, channel, from);
    }

    /// The data that waits on a group's channel.
    pub fn unmatched_data(&self, channel: u32) -> impl Iterator<Item = Status> {
        let all = self.tagged.unmatched().iter().map(|arrival| arrival.status);
        all.filter(move |status| status.channel == channel && status.tag < CONTROL)
    }

    /// Gives the listeners the control messages that have come.
    #[inline]
    pub fn read_group_control(&mut self) {
        if self.tagged.has_control() || !self.control_receives.0.is_empty() {
            read_control(self);
        }
    }

    /// Sends a control message, so that the peer's service thread sees it if its program computes. A peer that has gone
    /// needs none, so errors are ignored.
    #[allow(unsafe_code)]
    pub fn send_group_control(&mut self, to: Endpoint, (channel, tag): Topic, bytes: &Arc<[u8]>) {
        let envelope = Envelope { channel, ..Envelope::tag(tag) };
        if envelope.send_now(self, to, Source::of(bytes)) {
            self.core.peers[to.slot()].link.wake_peer();
        } else if !self.core.is_closing {
            // SAFETY: the operation keeps the bytes until it has ended, and a send only reads them.
            let source = unsafe { Span::new(bytes.as_ptr().cast_mut(), bytes.len()) };
            // A peer whose confirmation is awaited gets woken.
            let op = envelope.level(Level::Delivered).start_send(self, to, source);
            self.detach(op, Some(Box::new(bytes.clone())));
        }
    }
}

#[cold]
fn read_control(engine: &mut Engine) {
    for (Status { tag, source, channel, .. }, listener) in engine.tagged.take_control(&mut engine.core) {
        let pattern = Pattern { tag, mask: u64::MAX, source, channel };
        if engine.tagged.find(&pattern).is_some() {
            let op = engine.start_receive(&Filter { pattern, timeout: None }, Destination::Allocate);
            engine.control_receives.0.push((op, listener));
            engine.core.add_task();
        }
    }
    let done;
    (done, engine.control_receives.0) =
        mem::take(&mut engine.control_receives.0).into_iter().partition(|&(op, _)| engine.is_done(op));
    for (op, listener) in done {
        engine.core.remove_task();
        let (_, bytes) = engine.core.ops.take_output(op);
        if let Ok(status) = engine.collect(op) {
            listener.on_control(engine, status, &bytes);
        }
    }
}
