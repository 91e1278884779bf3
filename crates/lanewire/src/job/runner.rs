//! Executes a collective's script.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
};

use super::{
    ElementType,
    combine::{Fold, are_same_results},
    group::Members,
    ledger::CollectiveId,
    script::{Area, Script, ScriptStep, Slice},
    supervised::CollectiveBody,
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Element, Source, Span, copy},
    message::{Envelope, Filter, Status},
    protocol::{Destination, Engine, OpId},
};

/// The allocations that consecutive collectives reuse.
#[derive(Default)]
pub struct Workspace {
    pub script: Script,
    /// Only its capacity is used.
    scratch: Vec<u8>,
    /// The pending operations, each with its expected length.
    pending: Vec<(OpId, usize)>,
}

impl Workspace {
    /// Whether it is small enough to keep for the next collective.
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

/// The element type of a barrier. As it has no bytes, the compiler leaves out the code that moves payloads.
pub type Empty = [u8; 0];

impl Buffers<'_, Empty> {
    pub const NONE: Self = Self { input: &[], output: ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0) };
}

/// Executes one collective's script on the user's buffers.
pub struct Runner<C, T> {
    combiner: C,
    pub workspace: Box<Workspace>,
    /// The start and length of each [`Area`].
    areas: [(*mut u8, usize); 3],
    id: CollectiveId,
    element_type: ElementType,
    next: usize,
    /// How many times a receive may poll before it becomes an operation. Only the first `advance` spins.
    spins: Option<u32>,
    element: PhantomData<T>,
}

// SAFETY: the pointers lead to buffers of elements, which any thread may use.
unsafe impl<C: Send, T> Send for Runner<C, T> {}

impl<C: Fold<T>, T: Element> Runner<C, T> {
    /// # Safety
    /// The buffers must stay in place, and otherwise unused, until the runner has ended or been withdrawn.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn new(
        (id, element_type): (CollectiveId, ElementType),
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
        Self { combiner, workspace, areas, id, element_type, next: 0, spins, element: PhantomData }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn locate(&self, slice: Slice) -> (*mut u8, usize) {
        if size_of::<T>() == 0 {
            return (ptr::dangling_mut(), 0);
        }
        let (base, len) = self.areas[slice.area as usize];
        assert!(slice.start <= len && slice.len <= len - slice.start);
        (base.wrapping_add(slice.start), slice.len)
    }

    /// Collects the operations that are done. Returns true once none is pending.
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
        if status.len != expected || status.data != self.id.signature.0 {
            self.id.signature = members.check_message(&self.id, &self.element_type, status, expected)?;
        }
        Ok(())
    }

    /// Executes steps until one must wait. Returns true at the end of the script.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn run_steps(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<bool> {
        let spins = self.spins.take();
        while let Some(&step) = self.workspace.script.steps.get(self.next) {
            match step {
                ScriptStep::Send(rank, slice) => {
                    let (to, (from, len)) = (members.endpoints[rank], self.locate(slice));
                    let envelope = Envelope::tag(self.id.tag).data(self.id.signature.0);
                    let envelope = Envelope { channel: members.channel, ..envelope };
                    // SAFETY: the slice lies in a buffer, and a script sends only what has been written.
                    let source = unsafe { Span::new(from, len) };
                    if !envelope.send_now(engine, to, Source::whole(&source)) {
                        self.workspace.pending.push((envelope.start_send(engine, to, source), len));
                    }
                }
                ScriptStep::Receive(rank, slice) => self.receive(members, engine, rank, slice, spins)?,
                ScriptStep::Join if !self.join(members, engine)? => return Ok(false),
                ScriptStep::Join => {}
                ScriptStep::Copy { from, into } => {
                    let ((from, len), (into, room)) = (self.locate(from), self.locate(into));
                    // SAFETY: the slices do not overlap.
                    unsafe { copy(from, into, len.min(room)) }
                }
                ScriptStep::Combine { .. } if C::IS_USER_DEFINED && !is_owner => return Ok(false),
                ScriptStep::Combine { left, right } => {
                    let count = left.len.min(right.len).checked_div(size_of::<T>()).unwrap_or(0);
                    let (left, right) = (self.locate(left).0.cast::<T>(), self.locate(right).0.cast::<T>());
                    // SAFETY: the slices do not overlap, have been written, and hold that many elements.
                    let fold = AssertUnwindSafe(|| unsafe { self.combiner.fold(left, right, count) });
                    catch_unwind(fold).map_err(|_| Error::invalid("the reduction's function panicked"))?;
                }
                ScriptStep::Compare { peer, left, right } => {
                    // SAFETY: the slices have been written, and no operation is using them.
                    let bytes = |(start, len): (*mut u8, usize)| unsafe { slice::from_raw_parts(start, len) };
                    if C::IS_ANONYMOUS
                        && !are_same_results::<T>(bytes(self.locate(left)), bytes(self.locate(right)))
                    {
                        return Err(members.functions_differ(self.id.number, peer as usize));
                    }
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
        /// The longest receive on the fast path. That needs a slice, so scratch memory must be zeroed first,
        /// which pays only for short messages.
        const MAX_FAST_RECEIVE: usize = 256;
        let (pattern, (at, len)) = (members.pattern(rank, self.id.tag), self.locate(slice));
        let is_last = matches!(self.workspace.script.steps.get(self.next + 1), Some(ScriptStep::Join) | None);
        if let Some(spins) =
            spins.filter(|_| is_last && self.workspace.pending.is_empty() && len <= MAX_FAST_RECEIVE)
        {
            // SAFETY: the slice lies in a buffer, and no operation is using any.
            let buffer = unsafe {
                if slice.area == Area::Scratch {
                    copy([0; MAX_FAST_RECEIVE].as_ptr(), at, len);
                }
                slice::from_raw_parts_mut(at, len)
            };
            if let Some(status) = engine.receive_now::<false>(&pattern, buffer, spins) {
                // Nothing is pending, so the join that follows is skipped.
                self.next += 1;
                return self.check(members, status, len);
            }
        }
        // SAFETY: the slice lies in a buffer, and a script leaves it alone until the next join.
        let sink = Destination::Span(unsafe { Span::new(at, len) });
        self.workspace.pending.push((engine.start_receive(&Filter { pattern, timeout: None }, sink), len));
        Ok(())
    }
}

impl<C: Fold<T>, T: Element> CollectiveBody for Runner<C, T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>> {
        if !self.run_steps(members, engine, is_owner)? {
            return Ok(None);
        }
        if self.id.proves_agreement {
            members.ledger.get(engine).agree_up_to(self.id.number);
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
