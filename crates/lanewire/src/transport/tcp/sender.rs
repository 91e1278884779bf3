//! The writing half of a TCP connection.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io, mem,
    ops::Range,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    sealer::{Sealer, equal_part},
    staged::Staged,
};
use crate::{
    os::{
        self,
        socket::{MAX_PIECES, Socket, piece, would_block},
    },
    transport::{cipher::Cipher, stream::Outbox},
    wire::record::{HEAD_LEN, Record},
};

/// Data up to this length is copied after its record's head, as a plain write costs less than a vectored one.
const WORTH_COPYING: usize = 2048;
/// The longest write where the kernel paces. Of a longer one it holds back packets, and sets a timer for each, which halves
/// the bandwidth of a fast link. Elsewhere this limit would cost a tenth.
const PACED_WRITE: usize = (128 << 10) + 4096;
/// Pads a started record whose bytes were acknowledged through another lane and have left the outbox. The
/// peer skips them as duplicates.
static FILLER: [u8; 4096] = [0; 4096];

pub struct Sender {
    pub socket: Arc<Socket>,
    /// Whether the poller also reports room to write.
    pub awaits_room: bool,
    sealer: Option<Sealer>,
    longest_write: usize,
    /// What is written next: `staged`, and then the stream's range `body`.
    staged: Staged,
    body: Range<u64>,
    pieces: Vec<libc::iovec>,
    pending_report: Option<Record>,
    has_pending_ping: bool,
    /// At most one for each verbs lane.
    pending_notes: Vec<(u8, Vec<u8>)>,
    /// When each record that still awaits its report was started, and its length.
    asks: VecDeque<(Instant, usize)>,
    answered: u32,
    busy_since: Option<Instant>,
}

/// A connection's state, according to the kernel's `TCP_INFO`.
#[derive(Default)]
pub struct ConnectionHealth {
    pub is_busy: bool,
    /// How long it has had data outstanding without an acknowledgement from the peer's kernel.
    pub quiet_for: Duration,
    /// How long retransmissions or probes have gone unanswered. A closed window does not count.
    pub silent_for: Duration,
}

impl Sender {
    pub fn new(socket: Arc<Socket>, cipher: Option<Box<Cipher>>) -> Self {
        Self {
            longest_write: if socket.is_paced() { PACED_WRITE } else { 1 << 30 },
            socket,
            awaits_room: false,
            sealer: cipher.map(Sealer::new),
            staged: Staged::default(),
            body: 0..0,
            pieces: Vec::new(),
            pending_report: None,
            has_pending_ping: false,
            pending_notes: Vec::new(),
            asks: VecDeque::new(),
            answered: 0,
            busy_since: None,
        }
    }

    /// Frees the memory that long writes took, unless it is in use.
    pub fn trim(&mut self) {
        self.staged.free_above(WORTH_COPYING);
    }

    /// Whether part of a started record has yet to be written to the socket.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.staged.is_empty() || !self.body.is_empty()
    }

    /// An upper bound on the started bytes that have not reached the peer's kernel.
    pub fn undelivered(&self) -> Option<usize> {
        let backlog = self.staged.len() + (self.body.end - self.body.start) as usize;
        os::exit::unacknowledged_bytes(self.socket.as_fd()).map(|count| count + backlog)
    }

    #[inline]
    pub fn has_control_to_send(&self) -> bool {
        self.has_backlog()
            || self.pending_report.is_some()
            || self.has_pending_ping
            || !self.pending_notes.is_empty()
    }

    fn put(&mut self, record: Record) {
        match &mut self.sealer {
            Some(sealer) => sealer.head(record, &mut self.staged, |_| ()),
            None => self.staged.append(HEAD_LEN).copy_from_slice(&record.encode()),
        }
    }

    fn put_note(&mut self, note: &[u8]) {
        self.put(Record::Note { len: note.len() as u32 });
        match &mut self.sealer {
            Some(sealer) => sealer.message(note.len(), &mut self.staged, |body| body.copy_from_slice(note)),
            None => self.staged.append(note.len()).copy_from_slice(note),
        }
    }

    /// Starts to send up to `len` bytes from `position` on, and returns their number. With `asks`, they request a
    /// report. There must be no backlog. `None` if there is no memory to stage them.
    #[inline]
    pub fn start(&mut self, outbox: &Outbox, position: u64, len: usize, asks: bool) -> Option<usize> {
        let len = equal_part(len, self.longest_write);
        let len = match &mut self.sealer {
            Some(sealer) => sealer.data(outbox, position, len, asks, &mut self.staged),
            None => self.start_in_clear(outbox, position, len, asks),
        }?;
        if asks {
            self.asks.push_back((os::now(), len));
        }
        Some(len)
    }

    #[inline]
    fn start_in_clear(&mut self, outbox: &Outbox, position: u64, len: usize, asks: bool) -> Option<usize> {
        let copied = if len <= WORTH_COPYING { len } else { 0 };
        self.staged.make_room(HEAD_LEN + copied).then_some(())?;
        let (head, body) = self.staged.append(HEAD_LEN + copied).split_at_mut(HEAD_LEN);
        head.copy_from_slice(&Record::Data { position, len: len as u32, asks }.encode());
        outbox.copy_into(position, body);
        self.body = position + copied as u64..position + len as u64;
        Some(len)
    }

    pub fn queue_report(&mut self, position: u64, asks: u32) {
        self.pending_report = Some(Record::Report { position, asks });
    }

    pub fn queue_note(&mut self, lane: u8, note: &[u8]) {
        self.pending_notes.retain(|&(of, _)| of != lane);
        self.pending_notes.push((lane, note.into()));
    }

    /// Requests a report, unless a request made at `since` or later is still unanswered.
    pub fn probe(&mut self, since: Instant, now: Instant) {
        self.has_pending_ping |= self.asks.back().is_none_or(|&(at, _)| at < since);
        self.busy_since.get_or_insert(now);
    }

    /// Writes the backlog, and then any pending report, notes and ping. Returns whether the kernel took any
    /// bytes.
    pub fn flush_pending(&mut self, outbox: &Outbox) -> io::Result<bool> {
        let has_written = self.has_backlog() && self.push(outbox)?;
        if self.has_backlog() || !self.has_control_to_send() {
            return Ok(has_written);
        }
        if let Some(report) = self.pending_report.take() {
            self.put(report);
        }
        for (_, note) in mem::take(&mut self.pending_notes) {
            self.put_note(&note);
        }
        if mem::take(&mut self.has_pending_ping) {
            self.asks.push_back((os::now(), 0));
            self.put(Record::Data { position: 0, len: 0, asks: true });
        }
        Ok(self.push(outbox)? || has_written)
    }

    /// Acknowledges the peer's goodbye, if that can be done without waiting.
    pub fn end(&mut self, outbox: &Outbox) {
        if !self.has_backlog() {
            self.put(Record::End);
            let _ = self.push(outbox);
        }
    }

    /// Writes once, and says whether the kernel took anything.
    #[inline]
    pub fn push(&mut self, outbox: &Outbox) -> io::Result<bool> {
        let written = if self.body.is_empty() {
            self.socket.write(self.staged.bytes())
        } else {
            self.write_pieces(outbox)
        };
        let count = match written {
            Ok(count) => count,
            Err(error) if would_block(&error) => return Ok(false),
            Err(error) => return Err(error),
        };
        self.body.start += (count - self.staged.consume(count)) as u64;
        Ok(true)
    }

    fn write_pieces(&mut self, outbox: &Outbox) -> io::Result<usize> {
        let mut add = |start: *const u8, len| {
            if self.pieces.len() < MAX_PIECES && len != 0 {
                self.pieces.push(piece(start, len));
            }
        };
        add(self.staged.bytes().as_ptr(), self.staged.len());
        let held = outbox.acknowledged().clamp(self.body.start, self.body.end);
        for at in (self.body.start..held).step_by(FILLER.len()) {
            add(FILLER.as_ptr(), FILLER.len().min((held - at) as usize));
        }
        outbox.for_each_run(held..self.body.end, add);
        // SAFETY: the pieces are this sender's bytes, the outbox's own, and spans that are lent to it.
        let written = unsafe { self.socket.write_pieces(&self.pieces) };
        self.pieces.clear();
        written
    }

    /// Handles a report. Returns when the newest record that it covers was started, and the total length of
    /// the records that it newly covers.
    pub fn on_report(&mut self, asks: u32) -> Option<(Instant, usize)> {
        let count = (asks.wrapping_sub(mem::replace(&mut self.answered, asks)) as usize).min(self.asks.len());
        self.asks.drain(..count).reduce(|(_, sum), (at, len)| (at, sum + len))
    }

    pub fn health(&mut self, now: Instant) -> ConnectionHealth {
        let health = self.socket.health();
        if !health.outstanding {
            self.busy_since = None;
            self.staged.shed();
            return ConnectionHealth::default();
        }
        let quiet_for = health.unheard_for.min(now - *self.busy_since.get_or_insert(now));
        let silent_for = if health.is_unanswered { health.unheard_for } else { Duration::ZERO };
        ConnectionHealth { is_busy: true, quiet_for, silent_for }
    }
}

// SAFETY: the only raw pointers are in `pieces`, which is empty between calls.
unsafe impl Send for Sender {}
