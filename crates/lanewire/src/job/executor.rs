//! Executes scripts on a collective's buffers.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
    sync::Arc,
};

use super::{
    ElementType,
    combine::{Fold, are_same_results},
    group::Members,
    ledger::CollectiveId,
    script::{Area, Script, ScriptStep, Slice},
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Element, Operands, Source, Span, copy, racy_copy},
    message::{Envelope, Filter, Pattern, Status},
    protocol::{Destination, Engine, OpId},
    region::Directory,
};

/// A script, how far it has come, and the memory that it needs. Consecutive collectives reuse its allocations.
#[derive(Default)]
pub struct Workspace {
    pub script: Script,
    next: usize,
    tag: u64,
    /// Only its capacity is used.
    scratch: Vec<u8>,
    /// The memory of [`Area::Shared`], and the area's offset in it.
    shared: Option<(Arc<Directory>, usize)>,
    /// The pending operations, each with its expected length.
    pending: Vec<(OpId, usize)>,
}

impl Workspace {
    pub fn with_shared(shared: Option<(Arc<Directory>, usize)>) -> Self {
        Self { shared, ..Self::default() }
    }

    /// Whether it is small enough to keep for the next collective.
    #[inline]
    pub fn is_worth_keeping(&self) -> bool {
        self.scratch.capacity() <= 64 << 20
    }

    /// Makes room for what the script needs.
    #[inline]
    pub fn reserve(&mut self) -> Result<()> {
        assert!(self.pending.is_empty(), "an operation may be using the scratch memory");
        let len = self.script.scratch_len;
        let no_memory =
            |_| Error::new(ErrorKind::Limit, format!("cannot allocate {len} bytes for a collective"));
        self.scratch.try_reserve_exact(len).map_err(no_memory)
    }

    /// Goes to the start of the script, whose messages get this tag.
    #[inline(always)]
    pub fn rewind(&mut self, tag: u64) {
        (self.next, self.tag) = (0, tag);
    }

    pub fn step(&self) -> usize {
        self.next
    }

    pub fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.pending.iter().for_each(|&(op, _)| visit(op));
    }

    pub fn abandon(&mut self, engine: &mut Engine) {
        self.pending.drain(..).for_each(|(op, _)| engine.abandon(op));
    }
}

/// The user's input and output.
#[derive(Clone, Copy)]
pub struct Buffers<T> {
    pub input: *const [T],
    pub output: *mut [T],
}

/// The element type of a barrier. As it has no bytes, the compiler leaves out the code that moves payloads.
pub type Empty = [u8; 0];

impl Buffers<Empty> {
    pub const NONE: Self = Self { input: &[], output: ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0) };
}

/// What all scripts of one collective share: its identity, its operator and the user's buffers.
pub struct Executor<C, T> {
    pub id: CollectiveId,
    pub element_type: ElementType,
    combiner: C,
    /// The start and the length of the input and of the output.
    buffers: [(*mut u8, usize); 2],
    element: PhantomData<T>,
}

// SAFETY: the pointers lead to buffers of elements, which any thread may use.
unsafe impl<C: Send, T> Send for Executor<C, T> {}

impl<C: Fold<T>, T: Element> Executor<C, T> {
    /// # Safety
    /// The buffers must stay in place, and otherwise unused, until every script that it runs has ended or been abandoned.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn new(id: CollectiveId, element_type: ElementType, combiner: C, buffers: Buffers<T>) -> Self {
        let buffers = [
            (buffers.input.cast_mut().cast(), buffers.input.len() * size_of::<T>()),
            (buffers.output.cast(), buffers.output.len() * size_of::<T>()),
        ];
        Self { id, element_type, combiner, buffers, element: PhantomData }
    }

    /// For a collective whose scripts have all ended. It gives the length of the output.
    #[inline(always)]
    pub fn finish(&self, members: &Members, engine: &mut Engine) -> usize {
        if self.id.proves_agreement {
            members.ledger.get(engine).agree_up_to(self.id.number);
        }
        self.buffers[Area::Output as usize].1
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn locate(&self, workspace: &mut Workspace, slice: Slice) -> (*mut u8, usize) {
        if size_of::<T>() == 0 || slice.len == 0 {
            return (ptr::dangling_mut(), 0);
        }
        let (base, len) = match slice.area {
            Area::Input | Area::Output => self.buffers[slice.area as usize],
            Area::Scratch => (workspace.scratch.as_mut_ptr(), workspace.scratch.capacity()),
            Area::Shared => {
                let (memory, offset) =
                    workspace.shared.as_ref().expect("members of one host have shared memory");
                (memory.data().wrapping_add(*offset), memory.data_len().saturating_sub(*offset))
            }
        };
        assert!(slice.start <= len && slice.len <= len - slice.start);
        (base.wrapping_add(slice.start), slice.len)
    }

    /// Collects the operations that are done. Returns true once none is pending.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn join(&mut self, workspace: &mut Workspace, members: &Members, engine: &mut Engine) -> Result<bool> {
        let mut at = 0;
        while let Some(&(op, len)) = workspace.pending.get(at) {
            if engine.is_done(op) {
                workspace.pending.swap_remove(at);
                let status = engine.collect(op).or_else(|error| error.status().ok_or(error))?;
                self.check(members, engine, status, len)?;
            } else {
                at += 1;
            }
        }
        Ok(at == 0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check(
        &mut self,
        members: &Members,
        engine: &mut Engine,
        status: Status,
        expected: usize,
    ) -> Result<()> {
        if status.len != expected || status.data != self.id.signature.0 {
            self.id.signature =
                members.check_message(engine, &self.id, &self.element_type, status, expected)?;
        }
        Ok(())
    }

    /// Executes steps until one must wait. Returns true at the end of the script. With `spins`, a receive may poll that many
    /// times before it becomes an operation, which is only for calls outside a turn.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn run(
        &mut self,
        workspace: &mut Workspace,
        members: &Members,
        engine: &mut Engine,
        is_owner: bool,
        spins: Option<u32>,
    ) -> Result<bool> {
        while let Some(&step) = workspace.script.steps.get(workspace.next) {
            match step {
                ScriptStep::Send(rank, slice) => {
                    let ((to, channel), (from, len)) =
                        (members.route(engine, rank)?, self.locate(workspace, slice));
                    let envelope =
                        Envelope { channel, ..Envelope::tag(workspace.tag).data(self.id.signature.0) };
                    // SAFETY: the slice lies in a buffer, and a script sends only private memory that has been written.
                    let source = unsafe { Span::new(from, len) };
                    if !envelope.send_now(engine, to, Source::whole(&source)) {
                        workspace.pending.push((envelope.start_send(engine, to, source), len));
                    }
                }
                ScriptStep::Receive(rank, slice) => {
                    self.receive(workspace, members, engine, (rank, slice), spins)?
                }
                ScriptStep::Join if !self.join(workspace, members, engine)? => return Ok(false),
                ScriptStep::Join => {}
                ScriptStep::Copy { from, into } => {
                    let is_shared = from.area == Area::Shared || into.area == Area::Shared;
                    let ((from, len), (into, room)) =
                        (self.locate(workspace, from), self.locate(workspace, into));
                    // SAFETY: the slices do not overlap.
                    unsafe {
                        if is_shared {
                            racy_copy(from, into, len.min(room))
                        } else {
                            copy(from, into, len.min(room))
                        }
                    }
                }
                ScriptStep::Combine { .. } if C::IS_USER_DEFINED && !is_owner => return Ok(false),
                ScriptStep::Combine { left, right, into, echoes, weights } => {
                    let count =
                        left.len.min(right.len).min(into.len).checked_div(size_of::<T>()).unwrap_or(0);
                    let (left, right, into) = (
                        self.locate(workspace, left).0,
                        self.locate(workspace, right).0,
                        self.locate(workspace, into).0,
                    );
                    let echo = if echoes { left } else { ptr::null_mut() };
                    let operands =
                        Operands { left, right, into, echo, count, weights, members: members.size as u32 };
                    // SAFETY: the slices hold that many elements and are the same or apart, and the operands have been written.
                    // Only a member that breaks the protocol writes a shared one meanwhile. That tears values, of which any is valid.
                    let fold = AssertUnwindSafe(|| unsafe { self.combiner.fold(&operands) });
                    catch_unwind(fold).map_err(|_| Error::invalid("the reduction's function panicked"))?;
                }
                ScriptStep::Compare { peer, left, right } => {
                    // SAFETY: the slices have been written, and no operation is using them.
                    let bytes = |(start, len): (*mut u8, usize)| unsafe { slice::from_raw_parts(start, len) };
                    let (left, right) = (self.locate(workspace, left), self.locate(workspace, right));
                    if C::IS_ANONYMOUS && !are_same_results::<T>(bytes(left), bytes(right)) {
                        return Err(members.functions_differ(engine, self.id.number, peer as usize));
                    }
                }
            }
            workspace.next += 1;
        }
        self.join(workspace, members, engine)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn receive(
        &mut self,
        workspace: &mut Workspace,
        members: &Members,
        engine: &mut Engine,
        (rank, slice): (usize, Slice),
        spins: Option<u32>,
    ) -> Result<()> {
        /// The longest receive on the fast path. That needs a slice, so scratch memory must be zeroed first,
        /// which pays only for short messages.
        const MAX_FAST_RECEIVE: usize = 256;
        let (source, (at, len)) = (members.route(engine, rank)?.0, self.locate(workspace, slice));
        let pattern = Pattern { tag: workspace.tag, mask: u64::MAX, source, channel: members.channel };
        let is_last = matches!(workspace.script.steps.get(workspace.next + 1), Some(ScriptStep::Join) | None);
        if let Some(spins) =
            spins.filter(|_| is_last && workspace.pending.is_empty() && len <= MAX_FAST_RECEIVE)
        {
            // SAFETY: the slice lies in a private buffer, and no operation is using any.
            let buffer = unsafe {
                if slice.area == Area::Scratch {
                    copy([0; MAX_FAST_RECEIVE].as_ptr(), at, len);
                }
                slice::from_raw_parts_mut(at, len)
            };
            if let Some(status) = engine.receive_now::<false>(&pattern, buffer, spins) {
                // Nothing is pending, so the join that follows is skipped.
                workspace.next += 1;
                return self.check(members, engine, status, len);
            }
        }
        // SAFETY: the slice lies in a private buffer, and a script leaves it alone until the next join.
        let sink = Destination::Span(unsafe { Span::new(at, len) });
        workspace.pending.push((engine.start_receive(&Filter { pattern, timeout: None }, sink), len));
        Ok(())
    }
}
