//! Frames: an 8-byte head, up to 15 words and a payload. They are the same on every transport.

use std::time::Duration;

use super::{
    Malformed,
    access::Access,
    codec::codes,
    device::{DeviceOffer, MapAnswer},
};
use crate::{
    memory::View,
    message::{Endpoint, Status},
};

pub const HEAD_LEN: usize = 8;
pub const MAX_PAYLOAD: usize = 256 << 10;
/// The most arguments that an active message or its reply can have.
pub const MAX_ARGS: usize = 8;
/// This bit of a call's `aux` says that its last word is the time left until its deadline.
pub const HAS_DEADLINE: u32 = 1 << 31;
/// The `aux` of a goodbye that gives up all that is unfinished.
pub const ABORTS: u32 = 2;

codes! {
    /// A frame's type. The kinds up to `Shape` are messages, which have a [`Mode`]. `docs/wire-format.md` lists
    /// the fields of each.
    pub enum Kind {
        Tagged = 1,
        Active = 2,
        Call = 3,
        Reply = 4,
        Put = 5,
        Get = 6,
        Answer = 7,
        Shape = 8,
        DeviceOffer = 12,
        Map = 13,
        Chunk = 14,
        Share = 15,
        Recall = 16,
        Accept = 17,
        Decline = 18,
        Cancel = 19,
        Abort = 20,
        Confirm = 21,
        Done = 22,
        Credit = 23,
        Ack = 24,
        Goodbye = 25,
        CreditRequest = 26,
        Open = 27,
        Window = 28,
        ReadOffer = 29,
        Resend = 30,
        Quota = 31,
    }
}

impl Kind {
    /// Whether the receiver may have to buffer the message, so that it needs credit. The other kinds were
    /// requested, or are consumed on arrival.
    #[inline(always)]
    pub fn needs_credit(self) -> bool {
        matches!(self, Self::Tagged | Self::Active | Self::Call)
    }

    /// Whether the send may complete before the peer has received the message.
    #[inline(always)]
    pub fn completes_locally(self) -> bool {
        matches!(self, Self::Tagged | Self::Active | Self::Reply | Self::Put)
    }
}

/// How a message's payload travels. In all but `Whole`, two words come first: the transfer's id and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// In this frame.
    Whole = 0,
    /// Eagerly, in chunks that follow at once.
    Pushed = 1,
    /// By rendezvous: in chunks once the receiver has a buffer for them and accepts the transfer.
    Announced = 2,
}

codes! {
    /// Why a transfer was declined, or a call was not answered.
    pub enum Reason {
        Cancelled = 1,
        Refused = 2,
        NoHandler = 3,
        TooLong = 4,
        Closing = 5,
        Unanswered = 6,
        StaleKey = 7,
        NoRight = 8,
        OutOfRange = 9,
        Misaligned = 10,
        Exiting = 11,
        UnreadReplies = 12,
        Disconnecting = 13,
        DeviceFailed = 14,
        AtomicOnDevice = 15,
        MixedMemory = 16,
        AdapterFailed = 24,
    }
}

impl Reason {
    fn decode(code: u64) -> Self {
        Self::from_code(code).unwrap_or(Self::Refused)
    }
}

codes! {
    /// The second word of a `Cancel` frame that names a call, and not a transfer.
    pub enum CallNotice {
        Cancelled = 1,
        /// The caller has had the reply, or has never sent the call. The receiver may forget that it was cancelled.
        Ended = 2,
    }
}

codes! {
    /// How a `Quota` frame changes a sender's credit, or the number of announcements that it may have open.
    pub enum Quota {
        /// Asks the sender to give back all its credit above the amount.
        RecallCredit = 1,
        ReturnCredit = 2,
        RequestAnnouncements = 3,
        /// An amount of 0 refuses the request for now. A grant follows when there is room.
        GrantAnnouncements = 4,
        ReturnAnnouncements = 5,
    }
}

/// A frame's first word. Bits 0–19: payload length. 20–23: number of words. 24–28: kind. 29–30: mode. 31:
/// reserved for the lane. 32–63: `aux`, whose meaning depends on the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head(pub u64);

impl Head {
    /// The bit that a lane may use for itself.
    pub const LANE_BIT: u64 = 1 << 31;

    #[inline(always)]
    pub fn new(kind: Kind, mode: Mode, aux: u32) -> Self {
        Self((kind as u64) << 24 | (mode as u64) << 29 | u64::from(aux) << 32)
    }

    /// The head with its lengths, which the lane fills in from what it writes.
    #[inline(always)]
    pub fn sized(self, words: usize, payload: usize) -> Self {
        debug_assert!(words < 16 && payload <= MAX_PAYLOAD);
        Self(self.0 & !0xff_ffff | (words as u64) << 20 | payload as u64)
    }

    #[inline(always)]
    pub fn payload_len(self) -> usize {
        self.0 as usize & 0xf_ffff
    }

    #[inline(always)]
    pub fn words_len(self) -> usize {
        (self.0 as usize >> 20 & 15) * 8
    }

    #[inline(always)]
    pub fn aux(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn is_whole(self, kind: Kind) -> bool {
        self.0 >> 24 & 0x7f == kind as u64
    }

    #[inline(always)]
    fn is_whole_without_words(self, kind: Kind) -> bool {
        self.0 >> 20 & 0x7ff == (kind as u64) << 4
    }

    #[inline(always)]
    fn is_whole_call_without_deadline(self) -> bool {
        self.0 & (u64::from(HAS_DEADLINE) << 32 | 0x7f << 24) == (Kind::Call as u64) << 24
    }

    /// Whether the frame is neither a message nor a chunk. Such frames need no credit.
    #[inline(always)]
    pub fn is_control(self) -> bool {
        self.0 >> 24 & 31 > Kind::Chunk as u64
    }

    pub fn mode(self) -> Mode {
        [Mode::Whole, Mode::Pushed, Mode::Announced, Mode::Announced][self.0 as usize >> 29 & 3]
    }

    pub fn kind(self) -> Option<Kind> {
        const KINDS: [Option<Kind>; 32] = {
            let (mut table, mut code) = ([None; 32], 0);
            while code < table.len() {
                (table[code], code) = (Kind::from_code(code as u64), code + 1);
            }
            table
        };
        KINDS[self.0 as usize >> 24 & 31]
    }
}

/// A frame in place, in a ring or a read buffer.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub head: Head,
    pub words: View<'a>,
    pub payload: View<'a>,
}

/// What [`cut`] found at the start of a byte stream.
pub enum Cut<'a> {
    /// A whole frame, and the bytes after it.
    Frame(Frame<'a>, &'a [u8]),
    /// A chunk whose payload has not all arrived. The frame holds the part that has.
    PartOfChunk(Frame<'a>),
    Incomplete,
}

/// Parses the first frame of a byte stream.
#[inline(always)]
pub fn cut(bytes: &[u8]) -> Result<Cut<'_>, Malformed> {
    let Some((head, rest)) = bytes.split_first_chunk() else { return Ok(Cut::Incomplete) };
    let head = Head(u64::from_le_bytes(*head));
    if head.payload_len() > MAX_PAYLOAD {
        return Err(Malformed("a frame is too long"));
    }
    let Some((words, rest)) = rest.split_at_checked(head.words_len()) else { return Ok(Cut::Incomplete) };
    Ok(match rest.split_at_checked(head.payload_len()) {
        Some((payload, rest)) => {
            Cut::Frame(Frame { head, words: words.into(), payload: payload.into() }, rest)
        }
        None if head.is_whole(Kind::Chunk) => {
            Cut::PartOfChunk(Frame { head, words: words.into(), payload: rest.into() })
        }
        None => Cut::Incomplete,
    })
}

/// How many more bytes a partial frame needs before [`cut`] can parse it. While the head is incomplete, only
/// the head's bytes are counted.
pub fn missing(start: &[u8]) -> Result<usize, Malformed> {
    let Some(head) = start.first_chunk() else { return Ok(HEAD_LEN - start.len()) };
    let head = Head(u64::from_le_bytes(*head));
    let payload = if head.is_whole(Kind::Chunk) { 0 } else { head.payload_len() };
    cut(start).map(|_| (HEAD_LEN + head.words_len() + payload).saturating_sub(start.len()))
}

/// A validated frame. Its fields are copies, so a peer that shares the memory cannot change them after the
/// check.
pub enum DecodedFrame<'a> {
    Tagged(Status, FramePayload<'a>),
    Active(Invocation, FramePayload<'a>),
    TimedCall(Invocation, Duration, FramePayload<'a>),
    Reply { call: u64, outcome: Result<Args, Reason>, frame_payload: FramePayload<'a> },
    Put(Access, FramePayload<'a>),
    Get(Access, View<'a>),
    Answer { get: u64, refusal: Option<Reason>, frame_payload: FramePayload<'a> },
    Shape(FramePayload<'a>),
    Chunk { id: u64, offset: u64, bytes: View<'a> },
    Accept { id: u64, len: u64 },
    Decline { id: u64, reason: Reason },
    Cancel { id: u64 },
    CallNotice { call: u64, notice: CallNotice },
    Abort { id: u64, reason: Option<Reason> },
    DeviceOffer(DeviceOffer),
    Map { id: u64, answer: MapAnswer },
    Confirm { id: u64 },
    Done { id: u64 },
    Credit { bytes: u64 },
    CreditRequest { bytes: u64 },
    Ack { position: u64 },
    Goodbye { taken: u64, messages: u64, lives_on: bool },
    Aborted,
    Open { key: u64 },
    Window { key: u64, window: View<'a> },
    ReadOffer { id: u64, window: View<'a>, is_early: bool },
    Resend { id: u64 },
    Share { id: u64, ticket: u64 },
    Recall { id: u64, pushed: u64 },
    Quota { change: Quota, amount: u64 },
}

/// A message's payload, or the id and length of the transfer that will carry it.
#[derive(Clone, Copy)]
pub enum FramePayload<'a> {
    Whole(View<'a>),
    Transfer { mode: Mode, id: u64, len: usize },
}

impl FramePayload<'_> {
    pub fn len(&self) -> usize {
        match *self {
            Self::Whole(bytes) => bytes.len(),
            Self::Transfer { len, .. } => len,
        }
    }
}

/// Where the payload of a transfer lies in its sender, which offers it for a single copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// 0 if the receiver is not to read the sender's memory by system calls.
    pub address: u64,
    /// The message buffer that it lies in, or 0, and its offset there.
    pub key: u64,
    pub offset: u64,
}

impl Location {
    const LEN: usize = 24;

    pub fn encode(self) -> [[u8; 8]; 3] {
        [self.address, self.key, self.offset].map(u64::to_le_bytes)
    }
}

/// An active message's handler and arguments, and the id to reply to if it is a call.
#[derive(Clone, Copy)]
pub struct Invocation {
    pub handler: u32,
    pub call: Option<u64>,
    pub args: Args,
}

impl Invocation {
    pub const EMPTY: Self = Self { handler: 0, call: None, args: Args { values: [0; MAX_ARGS], count: 0 } };
}

/// The word arguments of an active message or a reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Args {
    values: [u64; MAX_ARGS],
    count: usize,
}

impl Args {
    /// The caller must have checked the number of arguments.
    #[inline]
    pub fn copy_of(args: &[u64]) -> Self {
        let mut values = [0; MAX_ARGS];
        values[..args.len()].copy_from_slice(args);
        Self { values, count: args.len() }
    }

    #[inline(always)]
    fn fill(&mut self, words: View<'_>) -> Result<(), Malformed> {
        let values =
            self.values.get_mut(..words.len() / 8).ok_or(Malformed("a message has too many arguments"))?;
        values.iter_mut().enumerate().for_each(|(index, value)| *value = words.word(index));
        self.count = values.len();
        Ok(())
    }

    #[inline(always)]
    pub fn as_slice(&self) -> &[u64] {
        &self.values[..self.count]
    }
}

impl<'a> Frame<'a> {
    /// The transfer and the offset of a chunk.
    pub fn chunk_place(&self) -> (u64, u64) {
        (self.words.word(0), self.words.word(1))
    }

    /// The offer, if this frame begins a message that has one.
    #[inline]
    pub fn offer(&self) -> Option<Location> {
        let has_offer = self.head.mode() != Mode::Whole && self.payload.len() == Location::LEN;
        let word = |index| self.payload.word(index);
        (has_offer && self.head.kind()?.needs_credit()).then(|| Location {
            address: word(0),
            key: word(1),
            offset: word(2),
        })
    }

    /// The envelope of a whole tagged message. Any other frame gives `None`.
    #[inline(always)]
    pub fn whole_tagged(&self, source: Endpoint) -> Option<Status> {
        let is_tagged = self.head.is_whole(Kind::Tagged) && self.words.len() != 0;
        is_tagged.then(|| self.status(source, self.words, self.payload.len()))
    }

    /// Reads the invocation of a whole, well-formed active message without a deadline. False for any other frame.
    /// It fills the caller's value, as copying a new one would stall on the stores that had just written it.
    #[inline(always)]
    pub fn whole_active(&self, invocation: &mut Invocation) -> bool {
        if self.head.is_whole_without_words(Kind::Active) {
            (invocation.handler, invocation.call, invocation.args.count) = (self.head.aux(), None, 0);
            return true;
        }
        let is_call = self.head.is_whole_call_without_deadline() && self.words.len() != 0;
        (is_call || self.head.is_whole(Kind::Active))
            && self.read_invocation(is_call, self.words, invocation).is_ok()
    }

    #[inline(always)]
    fn status(&self, source: Endpoint, words: View<'_>, len: usize) -> Status {
        let has_data = (words.len() > 8).into();
        Status { source, tag: words.word(0), len, data: words.word(1), channel: self.head.aux(), has_data }
    }

    #[inline(always)]
    fn read_invocation(
        &self,
        is_call: bool,
        words: View<'_>,
        into: &mut Invocation,
    ) -> Result<(), Malformed> {
        let (call, args) = words.split(if is_call { 8 } else { 0 });
        (into.handler, into.call) = (self.head.aux(), is_call.then(|| call.word(0)));
        into.args.fill(args)
    }

    pub fn decode(&self, source: Endpoint) -> Result<DecodedFrame<'a>, Malformed> {
        let kind = self.head.kind().ok_or(Malformed("a frame's kind is unknown"))?;
        let (first, second, mode) = (self.words.word(0), self.words.word(1), self.head.mode());
        let required_words = match kind {
            Kind::Active | Kind::Shape | Kind::Goodbye => 0,
            Kind::Put => 3,
            Kind::Get | Kind::DeviceOffer => 4,
            Kind::Chunk
            | Kind::Accept
            | Kind::Decline
            | Kind::Quota
            | Kind::Share
            | Kind::Recall
            | Kind::Map => 2,
            _ => 1,
        };
        let (frame_payload, words) = match mode {
            Mode::Whole => (FramePayload::Whole(self.payload), self.words),
            _ if kind as u8 > Kind::Shape as u8
                || self.words.len() < 16
                || ![0, Location::LEN].contains(&self.payload.len()) =>
            {
                return Err(Malformed("an announcement is malformed"));
            }
            _ if kind == Kind::Get || (mode == Mode::Announced && !kind.needs_credit()) => {
                return Err(Malformed("a frame has a mode that its kind lacks"));
            }
            _ if second > isize::MAX as u64 => return Err(Malformed("a message's length is impossible")),
            _ => (FramePayload::Transfer { mode, id: first, len: second as usize }, self.words.split(16).1),
        };
        if words.len() < required_words * 8 {
            return Err(Malformed("a frame lacks a field"));
        }
        Ok(match kind {
            Kind::Tagged => {
                DecodedFrame::Tagged(self.status(source, words, frame_payload.len()), frame_payload)
            }
            Kind::Call if self.head.aux() & HAS_DEADLINE != 0 => {
                if words.len() < 16 {
                    return Err(Malformed("a call lacks its deadline"));
                }
                let ((words, time_left), mut invocation) = (words.split(words.len() - 8), Invocation::EMPTY);
                self.read_invocation(true, words, &mut invocation)?;
                invocation.handler &= !HAS_DEADLINE;
                DecodedFrame::TimedCall(invocation, Duration::from_nanos(time_left.word(0)), frame_payload)
            }
            Kind::Active | Kind::Call => {
                let mut invocation = Invocation::EMPTY;
                self.read_invocation(kind == Kind::Call, words, &mut invocation)?;
                DecodedFrame::Active(invocation, frame_payload)
            }
            Kind::Reply => {
                let mut args = Args::default();
                let outcome = match self.head.aux() {
                    0 => Ok(args.fill(words.split(8).1).map(|()| args)?),
                    code => Err(Reason::decode(code.into())),
                };
                DecodedFrame::Reply { call: words.word(0), outcome, frame_payload }
            }
            Kind::Put => {
                DecodedFrame::Put(Access::of_put(self.head.aux(), words, frame_payload.len())?, frame_payload)
            }
            Kind::Get => {
                DecodedFrame::Get(Access::of_get(self.head.aux(), words, self.payload.len())?, self.payload)
            }
            Kind::Answer => {
                let refusal = (self.head.aux() != 0).then(|| Reason::decode(self.head.aux().into()));
                DecodedFrame::Answer { get: words.word(0), refusal, frame_payload }
            }
            Kind::Shape => DecodedFrame::Shape(frame_payload),
            Kind::Chunk => DecodedFrame::Chunk { id: first, offset: second, bytes: self.payload },
            Kind::Accept => DecodedFrame::Accept { id: first, len: second },
            Kind::Decline => DecodedFrame::Decline { id: first, reason: Reason::decode(second) },
            Kind::Cancel => match CallNotice::from_code(second) {
                Some(notice) => DecodedFrame::CallNotice { call: first, notice },
                None => DecodedFrame::Cancel { id: first },
            },
            Kind::Abort => DecodedFrame::Abort { id: first, reason: Reason::from_code(second) },
            Kind::DeviceOffer => DecodedFrame::DeviceOffer(DeviceOffer::decode(words)),
            Kind::Map => DecodedFrame::Map { id: first, answer: MapAnswer::decode(second) },
            Kind::Confirm => DecodedFrame::Confirm { id: first },
            Kind::Done => DecodedFrame::Done { id: first },
            Kind::Credit => DecodedFrame::Credit { bytes: first },
            Kind::CreditRequest => DecodedFrame::CreditRequest { bytes: first },
            Kind::Ack => DecodedFrame::Ack { position: first },
            Kind::Goodbye if self.head.aux() == ABORTS => DecodedFrame::Aborted,
            Kind::Goodbye => {
                DecodedFrame::Goodbye { taken: first, messages: second, lives_on: self.head.aux() != 0 }
            }
            Kind::Open => DecodedFrame::Open { key: first },
            Kind::Window => DecodedFrame::Window { key: first, window: self.payload },
            Kind::ReadOffer => {
                DecodedFrame::ReadOffer { id: first, window: self.payload, is_early: self.head.aux() != 0 }
            }
            Kind::Resend => DecodedFrame::Resend { id: first },
            Kind::Share => DecodedFrame::Share { id: first, ticket: second },
            Kind::Recall => DecodedFrame::Recall { id: first, pushed: second },
            Kind::Quota => DecodedFrame::Quota {
                change: Quota::from_code(first).ok_or(Malformed("a change of quota is unknown"))?,
                amount: second,
            },
        })
    }
}

/// A message without its payload, ready to be written in any mode.
#[derive(Clone, Copy)]
pub struct Header {
    pub kind: Kind,
    pub aux: u32,
    count: u8,
    /// The first two are kept free for a transfer's id and length.
    words: [u64; 3 + MAX_ARGS],
}

impl Header {
    /// `first` is a tag or a call's id. `rest` may hold up to [`MAX_ARGS`] words.
    #[inline(always)]
    pub fn new(kind: Kind, aux: u32, first: Option<u64>, rest: &[u64]) -> Self {
        let mut words = [0; 3 + MAX_ARGS];
        words[2] = first.unwrap_or(0);
        let start = 2 + usize::from(first.is_some());
        words[start..].iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
        Self { kind, aux, count: (start + rest.len().min(MAX_ARGS)) as u8, words }
    }

    #[inline(always)]
    pub fn words(&self) -> &[u64] {
        &self.words[2..self.count.into()]
    }

    pub fn set_first(&mut self, word: u64) {
        self.words[2] = word;
    }

    pub fn words_of_transfer(&mut self, id: u64, len: usize) -> &[u64] {
        self.words[..2].copy_from_slice(&[id, len as u64]);
        &self.words[..self.count.into()]
    }
}

/// The words of a call that [has a deadline](HAS_DEADLINE). Hosts' clocks differ, so they give the time that is left.
pub struct TimedWords {
    words: [u64; 4 + MAX_ARGS],
    count: usize,
}

impl TimedWords {
    /// `None` if the deadline is centuries away.
    pub fn new(plain: &[u64], time_left: Duration) -> Option<Self> {
        let mut words = [time_left.as_nanos().try_into().ok()?; 4 + MAX_ARGS];
        words[..plain.len()].copy_from_slice(plain);
        Some(Self { words, count: plain.len() + 1 })
    }

    pub fn as_slice(&self) -> &[u64] {
        &self.words[..self.count]
    }
}
