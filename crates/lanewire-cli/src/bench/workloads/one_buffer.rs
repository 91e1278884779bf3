//! A window of tagged messages that all leave from one buffer and land in one, as in `ucx_perftest`.
//!
//! Each side starts operations until the window is full, and then polls for completions. A request owns its
//! heap buffer, so only the raw calls can post several receives into one.
#![allow(unsafe_code)]

use std::{mem, ops::Range};

use anyhow::Result;
use lanewire::{
    MessageBuffer,
    raw::{Raw, Started},
};

use super::{
    Workload,
    bandwidth::{Windowed, Windows},
    tagged_buffer::{DATA, TaggedBuffer},
};
use crate::{
    arguments::buffer,
    bench::{catalogue::Case, pair::Pair},
};

pub fn prepare(pair: &Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let (window, size) = (case.window()?, case.size);
    let (start, owner): (_, Box<dyn Send>) = if case.allocated {
        let buffers = MessageBuffer::several(pair, size, 1)?;
        (buffers[0].as_ptr(), Box::new(buffers))
    } else {
        // The buffers of `ucx_perftest` start at a page boundary.
        let page = rustix::param::page_size();
        let mut bytes = buffer(size.saturating_add(page), size)?;
        let offset = bytes.as_ptr().align_offset(page);
        (bytes.as_mut_ptr().wrapping_add(offset), Box::new(bytes))
    };
    Ok(Box::new(Windowed(window, OneBuffer { owner, start, size, slots: window.slots, in_flight: 0 })))
}

struct OneBuffer {
    /// Keeps `size` bytes at `start` alive. Only the library touches them.
    owner: Box<dyn Send>,
    start: *mut u8,
    size: usize,
    slots: usize,
    in_flight: usize,
}

impl OneBuffer {
    /// Keeps the window full until `count` operations have ended.
    #[inline(always)]
    fn run(
        &mut self,
        raw: &mut Raw<'_>,
        mut count: u64,
        start: impl Fn(&mut Raw<'_>) -> lanewire::Result<Started>,
    ) -> Result<()> {
        let (mut idle_polls, mut failure) = (0u32, None);
        loop {
            while count > 0 && self.in_flight < self.slots {
                self.in_flight += usize::from(matches!(start(raw)?, Started::Pending(_)));
                count -= 1;
            }
            if self.in_flight == 0 {
                return Ok(());
            }
            let was_active = raw.drain(|completion| {
                self.in_flight -= 1;
                if let Err(error) = completion.result {
                    failure.get_or_insert(error);
                }
            })?;
            if let Some(error) = failure {
                return Err(error.into());
            }
            if was_active {
                idle_polls = 0;
            } else {
                idle_polls = idle_polls.wrapping_add(1);
                raw.relax(idle_polls);
            }
        }
    }
}

impl Windows for OneBuffer {
    fn send(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let (peer, start, size) = (pair.peer, self.start, self.size);
        // SAFETY: the bytes are freed only when no operation is in flight, and this side never writes them.
        let send = |raw: &mut Raw<'_>| unsafe { raw.send(peer, DATA, start, size, 0) };
        self.run(&mut pair.worker.raw(), steps.end - steps.start, send)
    }

    fn receive(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let (filter, start, size) = (pair.filter(DATA), self.start, self.size);
        // SAFETY: the bytes are freed only when no operation is in flight, and only other receives use them.
        let receive = |raw: &mut Raw<'_>| unsafe { raw.recv(filter, start, size, 0) };
        self.run(&mut pair.worker.raw(), steps.end - steps.start, receive)
    }
}

impl Drop for OneBuffer {
    fn drop(&mut self) {
        // After a failure the worker may still use the buffer. The process is about to end, so leak it.
        if self.in_flight > 0 {
            mem::forget(mem::replace(&mut self.owner, Box::new(())));
        }
    }
}
