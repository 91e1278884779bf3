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

use crate::{
    os::{
        self,
        socket::{MAX_PIECES, Socket, piece, would_block},
    },
    transport::{cipher::Cipher, stream::Outbox},
    wire::record::{MAX_SEALED, Record},
};

/// Up to so many bytes are copied behind their head, as a plain write costs less than a vectored one.
const WORTH_COPYING: usize = 2048;
/// Stands in for bytes that the peer has had from another lane, and will skip.
static FILLER: [u8; 4096] = [0; 4096];

pub struct Sender {
    pub socket: Arc<Socket>,
    /// Whether the poller also reports room to write.
    pub awaits_room: bool,
    cipher: Option<Box<Cipher>>,
    sealed: u64,
    /// What goes next: the end of `prefix`, and then this part of the stream.
    prefix: Vec<u8>,
    written: usize,
    body: Range<u64>,
    pieces: Vec<libc::iovec>,
    owed_report: Option<Record>,
    owes_ping: bool,
    /// At most one for each verbs lane.
    owed_notes: Vec<(u8, Vec<u8>)>,
    /// When each record that still awaits its report was started, and its length.
    asks: VecDeque<(Instant, usize)>,
    answered: u32,
    busy_since: Option<Instant>,
}

/// How a connection is doing, by the kernel's account.
#[derive(Default)]
pub struct ConnectionHealth {
    pub is_busy: bool,
    /// How long it has been busy without a word from the peer's kernel.
    pub quiet_for: Duration,
    /// How long retransmissions or probes have gone unanswered. A closed window does not count.
    pub silent_for: Duration,
}

impl Sender {
    pub fn new(socket: Arc<Socket>, cipher: Option<Box<Cipher>>) -> Self {
        Self {
            socket,
            awaits_room: false,
            cipher,
            sealed: 0,
            prefix: Vec::new(),
            written: 0,
            body: 0..0,
            pieces: Vec::new(),
            owed_report: None,
            owes_ping: false,
            owed_notes: Vec::new(),
            asks: VecDeque::new(),
            answered: 0,
            busy_since: None,
        }
    }

    /// Whether the kernel has not taken all that was started.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.prefix.is_empty() || !self.body.is_empty()
    }

    /// No more than so many of the bytes that were started have yet to reach the peer's kernel.
    pub fn undelivered(&self) -> Option<usize> {
        let backlog = self.prefix.len() - self.written + (self.body.end - self.body.start) as usize;
        os::exit::unacknowledged_bytes(self.socket.as_fd()).map(|count| count + backlog)
    }

    #[inline]
    pub fn has_control_to_send(&self) -> bool {
        self.has_backlog() || self.owed_report.is_some() || self.owes_ping || !self.owed_notes.is_empty()
    }

    #[inline]
    fn put(&mut self, record: Record) {
        let from = self.prefix.len();
        self.prefix.extend_from_slice(&record.encode());
        // The head has its own tag, so that an altered length is found at once and not waited for.
        self.seal(from);
    }

    #[inline]
    fn seal(&mut self, from: usize) {
        if let Some(cipher) = &mut self.cipher {
            self.sealed += 1;
            cipher.seal(self.sealed, &mut self.prefix, from, 0);
        }
    }

    /// Starts a record with up to `len` bytes from `position` on, and gives their number. There must be no
    /// backlog.
    #[inline]
    pub fn start(&mut self, outbox: &Outbox, position: u64, len: usize, asks: bool) -> usize {
        let len = len.min(if self.cipher.is_some() { MAX_SEALED } else { 1 << 30 });
        if asks {
            self.asks.push_back((os::now(), len));
        }
        self.put(Record::Data { position, len: len as u32, asks });
        let range = position..position + len as u64;
        if len <= WORTH_COPYING || self.cipher.is_some() {
            let from = self.prefix.len();
            outbox.copy(range, &mut self.prefix);
            self.seal(from);
        } else {
            self.body = range;
        }
        len
    }

    pub fn owe_report(&mut self, position: u64, asks: u32) {
        self.owed_report = Some(Record::Report { position, asks });
    }

    pub fn owe_note(&mut self, lane: u8, note: &[u8]) {
        self.owed_notes.retain(|&(of, _)| of != lane);
        self.owed_notes.push((lane, note.into()));
    }

    /// Asks for a report, unless one that was asked for at `since` or later is still to come.
    pub fn probe(&mut self, since: Instant, now: Instant) {
        self.owes_ping |= self.asks.back().is_none_or(|&(at, _)| at < since);
        self.busy_since.get_or_insert(now);
    }

    /// Writes what is owed and what was started, and says whether the kernel took any.
    pub fn catch_up(&mut self, outbox: &Outbox) -> io::Result<bool> {
        let has_written = self.has_backlog() && self.push(outbox)?;
        if self.has_backlog() || !self.has_control_to_send() {
            return Ok(has_written);
        }
        if let Some(report) = self.owed_report.take() {
            self.put(report);
        }
        for (_, note) in mem::take(&mut self.owed_notes) {
            self.put(Record::Note { len: note.len() as u32 });
            let from = self.prefix.len();
            self.prefix.extend(note);
            self.seal(from);
        }
        if mem::take(&mut self.owes_ping) {
            self.asks.push_back((os::now(), 0));
            self.put(Record::Data { position: 0, len: 0, asks: true });
        }
        Ok(self.push(outbox)? || has_written)
    }

    /// Tells the peer, if that can be done at once, that its goodbye was taken.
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
            self.socket.write(&self.prefix[self.written..])
        } else {
            self.write_pieces(outbox)
        };
        let count = match written {
            Ok(count) => count,
            Err(error) if would_block(&error) => return Ok(false),
            Err(error) => return Err(error),
        };
        let of_prefix = count.min(self.prefix.len() - self.written);
        self.written += of_prefix;
        self.body.start += (count - of_prefix) as u64;
        if self.written == self.prefix.len() {
            self.prefix.clear();
            self.written = 0;
        }
        Ok(true)
    }

    fn write_pieces(&mut self, outbox: &Outbox) -> io::Result<usize> {
        let mut add = |start: *const u8, len| {
            if self.pieces.len() < MAX_PIECES && len != 0 {
                self.pieces.push(piece(start, len));
            }
        };
        add(self.prefix[self.written..].as_ptr(), self.prefix.len() - self.written);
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

    /// Gives the start of the newest record that a report answers, and the length of all that it does.
    pub fn on_report(&mut self, asks: u32) -> Option<(Instant, usize)> {
        let count = (asks.wrapping_sub(mem::replace(&mut self.answered, asks)) as usize).min(self.asks.len());
        self.asks.drain(..count).reduce(|(_, sum), (at, len)| (at, sum + len))
    }

    pub fn health(&mut self, now: Instant) -> ConnectionHealth {
        let Some(health) = self.socket.health().ok().filter(|health| health.outstanding) else {
            self.busy_since = None;
            return ConnectionHealth::default();
        };
        let quiet_for = health.unheard_for.min(now - *self.busy_since.get_or_insert(now));
        let silent_for = if health.is_unanswered { health.unheard_for } else { Duration::ZERO };
        ConnectionHealth { is_busy: true, quiet_for, silent_for }
    }
}

// SAFETY: the only raw pointers are in `pieces`, which is empty between calls.
unsafe impl Send for Sender {}
