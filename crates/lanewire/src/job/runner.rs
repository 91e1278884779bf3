//! Walks through a collective's script.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    slice,
};

use super::{
    ElementType,
    combine::Fold,
    group::Members,
    ledger::Ticket,
    script::{Area, Script, ScriptStep, Slice},
    supervised::Part,
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Source, Span, copy},
    message::{Envelope, Status},
    protocol::{Engine, OpId, Sink},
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

    /// Makes room for what the script needs.
    #[inline]
    pub fn reserve(&mut self) -> Result<()> {
        let len = self.script.scratch_len;
        let no_memory =
            |_| Error::new(ErrorKind::Limit, format!("cannot allocate {len} bytes for a collective"));
        self.scratch.try_reserve_exact(len).map_err(no_memory)
    }
}

/// The user's input and output.
#[derive(Clone, Copy)]
pub struct Buffers<'a, T> {
    pub input: &'a [T],
    pub output: *mut [T],
}

pub struct Runner<C, T> {
    combiner: C,
    pub workspace: Box<Workspace>,
    /// By area.
    areas: [(*mut u8, usize); 3],
    ticket: Ticket,
    element_type: ElementType,
    next: usize,
    /// How long a receive may spin before it becomes an operation. Only the first advance does.
    spins: Option<u32>,
    element: PhantomData<T>,
}

// SAFETY: the pointers lead to buffers of elements, which any thread may use.
unsafe impl<C: Send, T> Send for Runner<C, T> {}

impl<C: Fold<T>, T> Runner<C, T> {
    /// # Safety
    /// The buffers must stay in place, and otherwise unused, until the runner has ended or been withdrawn.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn new(
        (ticket, element_type): (Ticket, ElementType),
        combiner: C,
        mut workspace: Box<Workspace>,
        buffers: Buffers<'_, T>,
        spins: Option<u32>,
    ) -> Self {
        let areas = [
            (buffers.input.as_ptr().cast_mut().cast(), size_of_val(buffers.input)),
            (buffers.output.cast(), buffers.output.len() * size_of::<T>()),
            (workspace.scratch.as_mut_ptr(), workspace.scratch.capacity()),
        ];
        Self { combiner, workspace, areas, ticket, element_type, next: 0, spins, element: PhantomData }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn locate(&self, slice: Slice) -> *mut u8 {
        let (base, len) = self.areas[slice.area as usize];
        assert!(slice.start <= len && slice.len <= len - slice.start);
        base.wrapping_add(slice.start)
    }

    /// True once no operation is pending.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn join(&mut self, members: &Members, engine: &mut Engine) -> Result<bool> {
        let mut at = 0;
        while let Some(&(op, len)) = self.workspace.pending.get(at) {
            if engine.is_done(op) {
                self.workspace.pending.swap_remove(at);
                let status = engine.collect(op).or_else(|error| error.status().ok_or(error))?;
                self.check(members, status, len)?;
            } else {
                at += 1;
            }
        }
        Ok(at == 0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check(&mut self, members: &Members, status: Status, expected: usize) -> Result<()> {
        if status.len != expected || status.data != self.ticket.signature.0 {
            self.ticket.signature =
                members.check_message(&self.ticket, &self.element_type, status, expected)?;
        }
        Ok(())
    }

    /// True at the script's end.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn walk(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<bool> {
        let spins = self.spins.take();
        while let Some(&step) = self.workspace.script.steps.get(self.next) {
            match step {
                ScriptStep::Send(rank, slice) => {
                    let to = members.endpoints[rank];
                    let envelope = Envelope::tag(self.ticket.tag).data(self.ticket.signature.0);
                    let envelope = Envelope { channel: members.channel, ..envelope };
                    // SAFETY: the slice lies in a buffer, and a script sends only what has been written.
                    let source = unsafe { Span::new(self.locate(slice), slice.len) };
                    if !envelope.send_now(engine, to, Source::whole(&source)) {
                        self.workspace.pending.push((envelope.start_send(engine, to, source), slice.len));
                    }
                }
                ScriptStep::Receive(rank, slice) => self.receive(members, engine, rank, slice, spins)?,
                ScriptStep::Join if !self.join(members, engine)? => return Ok(false),
                ScriptStep::Join => {}
                // SAFETY: the slices lie apart.
                ScriptStep::Copy { from, into } => unsafe {
                    copy(self.locate(from), self.locate(into), from.len.min(into.len))
                },
                ScriptStep::Combine { .. } if C::IS_USERS && !is_owner => return Ok(false),
                ScriptStep::Combine { left, right } => {
                    let count = left.len.min(right.len).checked_div(size_of::<T>()).unwrap_or(0);
                    let (left, right) = (self.locate(left).cast::<T>(), self.locate(right).cast::<T>());
                    // SAFETY: the slices lie apart, have been written, and hold that many elements.
                    let fold = AssertUnwindSafe(|| unsafe { self.combiner.fold(left, right, count) });
                    catch_unwind(fold).map_err(|_| Error::invalid("the reduction's function panicked"))?;
                }
            }
            self.next += 1;
        }
        self.join(members, engine)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn receive(
        &mut self,
        members: &Members,
        engine: &mut Engine,
        rank: usize,
        slice: Slice,
        spins: Option<u32>,
    ) -> Result<()> {
        /// The scratch must be initialised before it can be lent as a slice, which pays only for this much.
        const AT_ONCE: usize = 256;
        let (pattern, at) = (members.pattern(rank, self.ticket.tag), self.locate(slice));
        let is_last = matches!(self.workspace.script.steps.get(self.next + 1), Some(ScriptStep::Join) | None);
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
                return self.check(members, status, slice.len);
            }
        }
        // SAFETY: the slice lies in a buffer, and a script leaves it alone until the next join.
        let sink = Sink::Span(unsafe { Span::new(at, slice.len) });
        self.workspace.pending.push((engine.start_receive(&pattern, sink, None), slice.len));
        Ok(())
    }
}

impl<C: Fold<T>, T> Part for Runner<C, T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>> {
        if !self.walk(members, engine, is_owner)? {
            return Ok(None);
        }
        if self.ticket.proves_agreement {
            members.ledger.get(engine).agree_up_to(self.ticket.number);
        }
        Ok(Some(self.areas[Area::Output as usize].1))
    }

    fn step(&self) -> usize {
        self.next
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.workspace.pending.iter().for_each(|&(op, _)| visit(op));
    }

    fn abandon(&mut self, engine: &mut Engine) {
        self.workspace.pending.drain(..).for_each(|(op, _)| engine.abandon(op));
    }
}
