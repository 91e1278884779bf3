//! Walks through a collective's script, as a task of the engine.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
    slice,
};

use super::{
    combine::Fold,
    group::Members,
    script::{Area, Script, Slice, Step},
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Source, Span, copy},
    message::{Envelope, Status},
    protocol::{Engine, OpId, Sink, Task},
};

/// What one collective after another can use without allocating.
#[derive(Default)]
pub struct Workspace {
    pub script: Script,
    /// Only its capacity is used.
    scratch: Vec<u8>,
    /// Each with the length that it must have.
    pending: Vec<(OpId, usize)>,
}

impl Workspace {
    /// Whether it is small enough to wait for the next collective.
    #[inline]
    pub fn is_worth_keeping(&self) -> bool {
        self.scratch.capacity() <= 64 << 20
    }
}

/// The user's input and output.
#[derive(Clone, Copy)]
pub struct Buffers<'a, T> {
    pub input: &'a [T],
    pub output: *mut [T],
}

pub struct Runner<M, C, T> {
    members: M,
    combiner: C,
    pub workspace: Box<Workspace>,
    /// By area.
    areas: [(*mut u8, usize); 3],
    tag: u64,
    next: usize,
    /// How long a receive may spin before it becomes an operation. Only the first advance does.
    spins: Option<u32>,
    element: PhantomData<T>,
}

// SAFETY: the pointers lead to buffers of elements, which any thread may use.
unsafe impl<M: Send, C: Send, T> Send for Runner<M, C, T> {}

impl<M: Deref<Target = Members>, C: Fold<T>, T> Runner<M, C, T> {
    /// # Safety
    /// The buffers must stay in place, and otherwise unused, until the runner has ended or been withdrawn.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn new(
        members: M,
        combiner: C,
        mut workspace: Box<Workspace>,
        buffers: Buffers<'_, T>,
        spins: Option<u32>,
    ) -> Result<Self> {
        let len = workspace.script.scratch_len;
        if len > workspace.scratch.capacity() && workspace.scratch.try_reserve_exact(len).is_err() {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("cannot allocate {len} bytes for a collective"),
            ));
        }
        let areas = [
            (buffers.input.as_ptr().cast_mut().cast(), size_of_val(buffers.input)),
            (buffers.output.cast(), buffers.output.len() * size_of::<T>()),
            (workspace.scratch.as_mut_ptr(), len),
        ];
        Ok(Self {
            tag: members.next_tag(),
            members,
            combiner,
            workspace,
            areas,
            next: 0,
            spins,
            element: PhantomData,
        })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn locate(&self, slice: Slice) -> *mut u8 {
        let (base, len) = self.areas[slice.area as usize];
        assert!(slice.start <= len && slice.len <= len - slice.start);
        base.wrapping_add(slice.start)
    }

    /// True once no operation is pending.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn join(&mut self, engine: &mut Engine) -> Result<bool> {
        let mut at = 0;
        while let Some(&(op, len)) = self.workspace.pending.get(at) {
            if engine.is_done(op) {
                self.workspace.pending.swap_remove(at);
                let status = engine.collect(op).or_else(|error| error.status().ok_or(error))?;
                self.check_length(status, len)?;
            } else {
                at += 1;
            }
        }
        Ok(at == 0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check_length(&self, status: Status, expected: usize) -> Result<()> {
        if status.len == expected && status.data() == self.workspace.script.mark {
            Ok(())
        } else {
            Err(self.members.disagreement(status, expected))
        }
    }

    /// True at the script's end.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn walk(&mut self, engine: &mut Engine, is_owner: bool) -> Result<bool> {
        let spins = self.spins.take();
        if self.next == 0 {
            self.members.check(engine)?;
        }
        while let Some(&step) = self.workspace.script.steps.get(self.next) {
            match step {
                Step::Send(rank, slice) => {
                    let to = self.members.endpoints[rank];
                    let (channel, data) = (self.members.channel, self.workspace.script.mark);
                    let envelope = Envelope { channel, data, ..Envelope::tag(self.tag) };
                    // SAFETY: the slice lies in a buffer, and a script sends only what has been written.
                    let source = unsafe { Span::new(self.locate(slice), slice.len) };
                    if !envelope.send_now(engine, to, Source::whole(&source)) {
                        self.workspace.pending.push((envelope.start_send(engine, to, source), slice.len));
                    }
                }
                Step::Receive(rank, slice) => self.receive(engine, rank, slice, spins)?,
                Step::Join if !self.join(engine)? => return Ok(false),
                Step::Join => {}
                // SAFETY: the slices lie apart.
                Step::Copy { from, into } => unsafe {
                    copy(self.locate(from), self.locate(into), from.len.min(into.len))
                },
                Step::Combine { .. } if C::IS_USERS && !is_owner => return Ok(false),
                Step::Combine { left, right } => {
                    let count = left.len.min(right.len).checked_div(size_of::<T>()).unwrap_or(0);
                    let (left, right) = (self.locate(left).cast::<T>(), self.locate(right).cast::<T>());
                    // SAFETY: the slices lie apart, have been written, and hold that many elements.
                    let fold = AssertUnwindSafe(|| unsafe { self.combiner.fold(left, right, count) });
                    catch_unwind(fold).map_err(|_| Error::invalid("the reduction's function panicked"))?;
                }
            }
            self.next += 1;
        }
        self.join(engine)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn receive(&mut self, engine: &mut Engine, rank: usize, slice: Slice, spins: Option<u32>) -> Result<()> {
        /// The scratch must be initialised before it can be lent as a slice, which pays only for this much.
        const AT_ONCE: usize = 256;
        let (pattern, at) = (self.members.pattern(rank, self.tag), self.locate(slice));
        let is_last = matches!(self.workspace.script.steps.get(self.next + 1), Some(Step::Join) | None);
        if let Some(spins) =
            spins.filter(|_| is_last && self.workspace.pending.is_empty() && slice.len <= AT_ONCE)
        {
            // SAFETY: the slice lies in a buffer, and no operation is using any.
            let buffer = unsafe {
                if slice.area == Area::Scratch {
                    copy([0; AT_ONCE].as_ptr(), at, slice.len);
                }
                slice::from_raw_parts_mut(at, slice.len)
            };
            if let Some(status) = engine.receive_now::<false>(&pattern, buffer, spins) {
                return self.check_length(status, slice.len);
            }
        }
        // SAFETY: the slice lies in a buffer, and a script leaves it alone until the next join.
        let sink = Sink::Span(unsafe { Span::new(at, slice.len) });
        self.workspace.pending.push((engine.start_receive(&pattern, sink, None), slice.len));
        Ok(())
    }

    #[cold]
    fn give_up(&mut self, engine: &mut Engine, error: Error) -> Error {
        self.workspace.pending.drain(..).for_each(|(op, _)| engine.abandon(op));
        self.members.fail(engine, error)
    }
}

impl<M: Deref<Target = Members> + Send, C: Fold<T>, T> Task for Runner<M, C, T> {
    #[inline]
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>> {
        // One that has all that it needs ends well, though a quicker rank has failed in the next.
        let walked = self.walk(engine, is_owner);
        match walked.and_then(
            |has_ended| if has_ended { Ok(true) } else { self.members.check(engine).map(|()| false) },
        ) {
            Ok(has_ended) => has_ended.then_some(Ok(self.areas[Area::Output as usize].1)),
            Err(error) => Some(Err(self.give_up(engine, error))),
        }
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.workspace.pending.iter().for_each(|&(op, _)| visit(op));
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.give_up(engine, Members::withdrawn());
    }
}
