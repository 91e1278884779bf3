//! What waits to be sent to one peer, and the messages that it has yet to take.
#![allow(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use super::{Engine, announcements::Announcements, backlog::Backlog, one_sided::Lease, rdma::Direct};
use crate::{
    error::{Error, ErrorKind, Result},
    link::rdma::Pin,
    memory::{Payload, Source, Span},
    message::Level,
    wire::{
        access::{SHAPED, TargetLayout},
        frame::{Header, Kind},
    },
};

/// Past this many unfinished messages to one peer, later ones wait in order.
pub const MAX_TRANSFERS: usize = 1 << 20;
/// This many replies may wait for one peer, whatever their length. It is twice the first window of calls.
const UNREAD_REPLIES: usize = 256;
/// Refusing a reply up to this length would save little memory.
const SHORT_REPLY: usize = 1 << 10;

/// The send queues and the unfinished transfers for one peer.
#[derive(Default)]
pub struct Outbound {
    /// Frames that need no credit, and go before everything else.
    pub control: VecDeque<(Kind, [u64; 2])>,
    /// Whether the peer must be woken once those have been written.
    pub must_wake: bool,
    /// The link's positions before and after the last unbroken run of control frames.
    pub control_run: (u64, u64),
    pub queue: Backlog,
    /// Answers to gets. They bypass `queue`, whose head may be a flush that waits for the peer's answers. Otherwise two
    /// peers that flush each other would deadlock.
    pub answers: Backlog,
    /// Gets without their answer, and puts that are under way in chunks or slices.
    pub open: usize,
    /// Messages that have started, by id.
    pub transfers: HashMap<u64, Outgoing>,
    /// The eager message whose chunks must go before the next message starts.
    pub pushing: Option<u64>,
    /// Transfers that take turns to send chunks.
    pub streaming: VecDeque<u64>,
    /// Accesses whose RDMA operation has ended, and that go on as frames at the head of the queue.
    pub returned: Vec<u64>,
    pub last_id: u64,
    pub announced: Announcements,
    /// The id up to which the queue has been searched for replies that may pass it.
    searched_id: u64,
    /// The memory that copies take.
    pub copied: usize,
    /// The replies that have not left, copied or not, and their memory.
    pub replies: usize,
    reply_bytes: usize,
    /// Whether the link was full when it was last tried.
    pub is_blocked: bool,
    /// Whether a send gave up waiting and was copied, and none has started since.
    pub is_stalled: bool,
}

/// One message or access, from when it is queued until its buffer is released.
pub struct Outgoing {
    pub id: u64,
    /// Its sequence number among the messages sent to the peer.
    pub number: u64,
    pub header: Header,
    pub source: Span,
    /// Declared before `copy`, so that it is dropped first: it may have registered the copy for RDMA.
    pub hold: Option<SourceGuard>,
    /// What `source` points into, once the user's buffer has been let go.
    copy: Option<Payload>,
    pub op: Option<usize>,
    pub level: Level,
    pub stage: Stage,
    pub sent: usize,
    /// How much of it the peer wants.
    pub wanted: usize,
    /// The link's position after its last byte, once it waits to be confirmed.
    pub ends_at: u64,
    /// Whether the link may still read `source`.
    pub is_lent: bool,
    /// Whether it counts as an open access.
    pub is_open: bool,
    /// Whether its payload may yet be offered to the peer for an RDMA read.
    pub may_go_directly: bool,
    /// Whether it is on its way by RDMA, and so can no longer be cancelled.
    pub has_begun: bool,
}

/// What a message's source depends on.
pub enum SourceGuard {
    Shape(Arc<TargetLayout>),
    Lease(Lease),
    Direct(Direct),
    Pin(#[expect(dead_code, reason = "it is here to be dropped")] Box<Pin>),
}

/// How far an outgoing message has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Queued,
    Announced,
    Flowing,
    Unconfirmed,
    /// The peer may be reading it by RDMA.
    OfferedForRead,
    /// The access is in progress as an RDMA operation.
    InRdma,
    /// A tombstone for a message that was removed from a backlog.
    Gap,
}

impl Outgoing {
    pub fn new(header: Header, source: Span, level: Level, op: Option<usize>) -> Self {
        let wanted = source.len();
        Self {
            id: 0,
            number: 0,
            header,
            source,
            copy: None,
            op,
            level,
            stage: Stage::Queued,
            sent: 0,
            wanted,
            ends_at: u64::MAX,
            is_lent: false,
            is_open: false,
            may_go_directly: true,
            has_begun: false,
            hold: None,
        }
    }

    pub fn copied(header: Header, payload: Source<'_>) -> Result<Self> {
        let no_memory = || {
            Error::new(ErrorKind::Limit, format!("cannot allocate {} bytes to copy a message", payload.len()))
        };
        let mut message =
            Self { wanted: payload.len(), ..Self::new(header, Span::EMPTY, Level::Local, None) };
        message.keep(Payload::copy_of(payload).ok_or_else(no_memory)?);
        Ok(message)
    }

    /// Goes on from a copy of the payload. False if the memory cannot be had.
    pub fn copy(&mut self) -> bool {
        Payload::copy_of(Source::whole(&self.source)).map(|copy| self.keep(copy)).is_some()
    }

    fn keep(&mut self, copy: Payload) {
        // SAFETY: the copy lives as long as this message, and a link gives the span back before that ends.
        self.source = unsafe { Span::new(copy.as_ptr(), copy.len()) };
        self.copy = Some(copy);
    }

    /// Whether it is an access whose shape went, or goes, just before it.
    pub fn follows_shape(&self) -> bool {
        matches!(self.header.kind, Kind::Put | Kind::Get)
            && self.header.aux & SHAPED != 0
            && self.hold.is_none()
    }

    pub fn is_copied(&self) -> bool {
        self.copy.is_some()
    }
}

fn weight(len: usize) -> usize {
    len + size_of::<Outgoing>()
}

impl Outbound {
    /// Whether a new message would overtake nothing.
    pub fn is_in_step(&self) -> bool {
        self.queue.is_empty() && self.pushing.is_none()
    }

    pub fn has_messages(&self) -> bool {
        !self.queue.is_empty() || !self.transfers.is_empty() || !self.answers.is_empty() || self.open != 0
    }

    /// An empty queue takes a copy of any length.
    pub fn has_room(&self, len: usize, limit: usize) -> bool {
        self.copied == 0 || self.copied + weight(len) <= limit
    }

    /// A single reply may have any length, so that the next can be prepared while it travels.
    #[inline]
    pub fn has_unread_replies(&self, limit: usize) -> bool {
        self.replies > 1 && self.reply_bytes > limit
    }

    /// Whether a further reply of `len` bytes must be refused. Calls that were deferred or handed to tasks can be
    /// answered long after the peer has stopped reading, so pausing its handlers does not bound their replies.
    pub fn refuses_reply(&self, len: usize, budget: usize) -> bool {
        len > SHORT_REPLY && self.replies >= UNREAD_REPLIES && self.reply_bytes > budget
    }

    /// The link's position after the last frame that was no control frame, given its present one.
    pub fn end_of_messages(&self, position: u64) -> u64 {
        if position == self.control_run.1 { self.control_run.0 } else { position }
    }

    pub fn count_copy(&mut self, len: usize) {
        self.copied += weight(len);
    }

    pub fn discount(&mut self, message: &Outgoing) {
        let weight = weight(message.source.len());
        self.copied -= if message.is_copied() { weight } else { 0 };
        if message.header.kind == Kind::Reply {
            (self.replies, self.reply_bytes) = (self.replies - 1, self.reply_bytes - weight);
        }
    }

    /// Lets the replies pass a queue that waits for the peer's receives, which may in turn wait for those replies.
    /// True if there were any.
    pub fn let_replies_pass(&mut self) -> bool {
        let newer = self.queue.newer_than(std::mem::replace(&mut self.searched_id, self.last_id));
        let ids: Vec<_> = newer.filter(|it| it.header.kind == Kind::Reply).map(|reply| reply.id).collect();
        for reply in ids.iter().rev().filter_map(|&id| self.queue.remove(id)) {
            self.answers.insert(reply);
        }
        !ids.is_empty()
    }

    pub fn enqueue(&mut self, mut message: Outgoing) -> u64 {
        if message.header.kind == Kind::Reply {
            self.replies += 1;
            self.reply_bytes += weight(message.source.len());
        }
        // An access that may use RDMA reserves an id for its shape, in case it falls back to frames.
        self.last_id += 1 + u64::from(matches!(message.hold, Some(SourceGuard::Direct(_))));
        message.id = self.last_id;
        self.queue.push_back(message);
        self.last_id
    }

    pub fn enqueue_answer(&mut self, mut answer: Outgoing) {
        self.last_id += 1;
        answer.id = self.last_id;
        self.answers.push_back(answer);
    }

    pub fn find(&mut self, id: u64) -> Option<&mut Outgoing> {
        self.queue.find(id).or_else(|| self.transfers.get_mut(&id)).or_else(|| self.answers.find_reply(id))
    }

    /// Its id may stay in `streaming`, where it is skipped.
    pub fn remove(&mut self, id: u64) -> Option<Outgoing> {
        self.pushing.take_if(|pushing| *pushing == id);
        let started_or_queued = self.transfers.remove(&id).or_else(|| self.queue.remove(id));
        started_or_queued
            .or_else(|| self.answers.find_reply(id).is_some().then(|| self.answers.remove(id))?)
    }
}

impl Engine {
    /// For a send or a put that never waits, and so may have to be copied whole.
    pub(super) fn check_copy(&self, len: usize) -> Result<()> {
        let (limit, queue) = (self.local.config.max_allocation.0, self.local.config.send_queue.0);
        let text = || {
            format!(
                "cannot copy {len} bytes (LANEWIRE_MAX_ALLOCATION is {limit}); use a call that waits, or a request"
            )
        };
        if len <= limit.max(queue) { Ok(()) } else { Err(Error::new(ErrorKind::Limit, text())) }
    }
}
