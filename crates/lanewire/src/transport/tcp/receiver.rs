//! The reading half of a TCP connection. Bulk data is read straight into the user's buffer, unless it is
//! encrypted or has arrived out of order.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use crate::{
    memory::ReceiveBuffer,
    os::{
        self,
        socket::{MAX_PIECES, Socket, piece, would_block},
    },
    transport::cipher::{Cipher, TAG_LEN},
    wire::{
        Malformed,
        record::{HEAD_LEN, INLINE, MAX_SEALED, Record},
    },
};

/// Most of a large job's connections bring only short messages. A read that fills the buffer doubles it.
const FIRST_BUFFER: usize = 512;
/// The buffer grows to this size for speed, and past it only for one encrypted record.
const GROWN_BUFFER: usize = 128 << 10;
/// A read goes only this far past the end of a bulk payload, so that little of the next one is buffered and
/// has to be copied again.
const LOOK_AHEAD: usize = 512;
const LONG_RECORD: usize = 16 << 10;

pub struct Receiver {
    socket: Arc<Socket>,
    cipher: Option<Box<Cipher>>,
    /// How many items have been decrypted, which is the nonce of the last.
    opened: u64,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// Whether the last read filled the buffer, which makes it grow.
    was_filled: bool,
    has_stopped_reading: bool,
    body: Body,
    asks: u32,
    /// The value of `asks`, the count of records that requested a report, at the last report.
    answered: u32,
    pieces: Vec<libc::iovec>,
}

/// What is still to come of a record's data, or of an encrypted note.
#[derive(Clone, Copy, Default)]
struct Body {
    position: u64,
    len: usize,
    asks: bool,
    is_note: bool,
}

/// A record, or part of a data record, taken from the connection.
pub enum Item<'a> {
    Data {
        position: u64,
        bytes: &'a [u8],
    },
    Report {
        position: u64,
        asks: u32,
    },
    End,
    Note(&'a [u8]),
    /// A record failed authentication. Nothing more can be read.
    Forgery,
}

impl Receiver {
    pub fn new(socket: Arc<Socket>, cipher: Option<Box<Cipher>>) -> Self {
        Self {
            socket,
            cipher,
            opened: 0,
            buffer: Vec::new(),
            start: 0,
            end: 0,
            was_filled: false,
            has_stopped_reading: false,
            body: Body::default(),
            asks: 0,
            answered: 0,
            pieces: Vec::new(),
        }
    }

    /// Reads nothing from now on.
    pub fn stop_reading(&mut self) {
        (self.has_stopped_reading, self.start) = (true, self.end);
    }

    /// Gives the buffer its first size again, unless it is in use.
    pub fn trim(&mut self) {
        if self.start == self.end {
            (self.start, self.end, self.was_filled) = (0, 0, false);
            self.buffer.truncate(FIRST_BUFFER);
            self.buffer.shrink_to_fit();
        }
    }

    pub fn is_within_record(&self) -> bool {
        self.body.len != 0
    }

    /// How many of the socket's next bytes are plain stream data from `position` on, and so can be read
    /// straight into their destination.
    #[inline]
    pub fn bare_bytes_at(&self, position: u64) -> usize {
        let is_bare = self.body.position == position && self.start == self.end && self.cipher.is_none();
        if is_bare { self.body.len } else { 0 }
    }

    /// Reads once into the buffer, and returns the number of bytes.
    ///
    /// It is inlined because the processor mispredicts each return that follows a system call.
    #[inline(always)]
    pub fn fill(&mut self) -> io::Result<usize> {
        if self.has_stopped_reading {
            return Ok(0);
        }
        self.make_room()?;
        let is_long = self.cipher.is_some() && self.body.len >= LONG_RECORD;
        let limit = if is_long { self.body.len + TAG_LEN + LOOK_AHEAD } else { usize::MAX };
        let limit = limit.min(self.buffer.len());
        let count = counted(self.socket.read(&mut self.buffer[self.end..limit]))?;
        self.end += count;
        self.was_filled = self.end == self.buffer.len();
        Ok(count)
    }

    /// Reads once, with up to `len` bytes of stream data going straight to `target`. Returns the number of
    /// bytes that went there, and the total read.
    pub fn fill_into(&mut self, target: &mut ReceiveBuffer, len: usize) -> io::Result<(usize, usize)> {
        self.make_room()?;
        let mut direct = 0;
        target.span().for_each_run(target.filled(), len, |start, len| {
            if self.pieces.len() < MAX_PIECES - 1 {
                self.pieces.push(piece(start, len));
                direct += len;
            }
        });
        let free = &mut self.buffer[self.end..];
        self.pieces.push(piece(free.as_mut_ptr(), free.len().min(LOOK_AHEAD)));
        // SAFETY: the pieces are runs of a span, and the free end of the buffer.
        let read = unsafe { self.socket.read_pieces(&self.pieces) };
        self.pieces.clear();
        let count = counted(read)?;
        let direct = direct.min(count);
        // SAFETY: the kernel fills the pieces in order, and they start at the first unfilled byte of
        // `target`.
        unsafe { target.advance(direct) };
        self.end += count - direct;
        self.advance_body(direct);
        Ok((direct, count))
    }

    #[inline]
    fn make_room(&mut self) -> io::Result<()> {
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        } else if self.start != 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() || (self.was_filled && self.buffer.len() < GROWN_BUFFER) {
            return self.grow();
        }
        Ok(())
    }

    /// Without memory it fails only if the buffer is full, as growing is otherwise just for speed.
    #[cold]
    fn grow(&mut self) -> io::Result<()> {
        let len = (self.buffer.len() * 2).max(FIRST_BUFFER);
        self.was_filled = false;
        if os::has_memory_for(len) {
            self.buffer.resize(len, 0);
        } else if self.end == self.buffer.len() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(())
    }

    #[inline]
    fn advance_body(&mut self, count: usize) {
        self.body.position += count as u64;
        self.body.len -= count;
        if self.body.len == 0 && std::mem::take(&mut self.body.asks) {
            self.asks = self.asks.wrapping_add(1);
        }
    }

    /// Takes the next record, or part of one, from what has been read.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Item<'_>>, Malformed> {
        while self.body.len == 0 {
            let len = HEAD_LEN + if self.cipher.is_some() { INLINE + TAG_LEN } else { 0 };
            if self.end - self.start < len {
                return Ok(None);
            }
            let Some(&head) = self.take(len).and_then(<[u8]>::first_chunk) else {
                return Ok(Some(Item::Forgery));
            };
            match Record::decode(head)? {
                Record::Data { len, .. } if self.cipher.is_some() && len as usize > MAX_SEALED => {
                    return Err(Malformed("an encrypted record is too long"));
                }
                Record::Data { position, len, asks }
                    if self.cipher.is_some() && (1..=INLINE).contains(&(len as usize)) =>
                {
                    self.asks = self.asks.wrapping_add(asks.into());
                    let bytes = &self.buffer[self.start - TAG_LEN - INLINE..][..len as usize];
                    return Ok(Some(Item::Data { position, bytes }));
                }
                Record::Data { position, len, asks } => {
                    self.body = Body { position, len: len as usize, asks, is_note: false };
                    self.advance_body(0);
                }
                Record::Report { position, asks } => return Ok(Some(Item::Report { position, asks })),
                Record::End => return Ok(Some(Item::End)),
                Record::Note { len: 0 } => return Err(Malformed("its note is empty")),
                // An encrypted head is decrypted in place, so it cannot be parsed again later as a plaintext
                // one is.
                Record::Note { len } if self.cipher.is_some() => {
                    self.body = Body { len: len as usize, is_note: true, ..Body::default() };
                }
                Record::Note { len } if self.end - self.start < len as usize => {
                    self.start -= HEAD_LEN;
                    return Ok(None);
                }
                Record::Note { len } => return Ok(self.take(len as usize).map(Item::Note)),
            }
        }
        let (position, present) = (self.body.position, self.end - self.start);
        let (len, tag) = match self.cipher {
            Some(_) if present < self.body.len + TAG_LEN => return Ok(None),
            Some(_) if self.body.is_note => return Ok(Some(self.take_encrypted_note())),
            Some(_) => (self.body.len, TAG_LEN),
            None if present != 0 => (self.body.len.min(present), 0),
            None => return Ok(None),
        };
        self.advance_body(len);
        Ok(Some(self.take(len + tag).map_or(Item::Forgery, |bytes| Item::Data { position, bytes })))
    }

    #[cold]
    fn take_encrypted_note(&mut self) -> Item<'_> {
        let len = std::mem::take(&mut self.body).len;
        self.take(len + TAG_LEN).map_or(Item::Forgery, Item::Note)
    }

    /// The next `len` bytes, decrypted if the connection is encrypted. `None` if they fail authentication.
    #[inline(always)]
    fn take(&mut self, len: usize) -> Option<&[u8]> {
        let bytes = &mut self.buffer[self.start..][..len];
        self.start += len;
        let Some(cipher) = &mut self.cipher else { return Some(bytes) };
        self.opened += 1;
        cipher.open(self.opened, &[], bytes)
    }

    /// The total number of records that have requested a report, if a report is due for some of them.
    #[inline]
    pub fn take_asks(&mut self) -> Option<u32> {
        (std::mem::replace(&mut self.answered, self.asks) != self.asks).then_some(self.asks)
    }
}

#[inline]
fn counted(read: io::Result<usize>) -> io::Result<usize> {
    match read {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if would_block(&error) => Ok(0),
        other => other,
    }
}

// SAFETY: the only raw pointers are in `pieces`, which is empty between calls.
unsafe impl Send for Receiver {}
