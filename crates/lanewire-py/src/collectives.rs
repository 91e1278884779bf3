//! Starts collectives.

use lanewire::{ElementType, Group};
use pyo3::prelude::*;

use crate::{
    arguments::{self, with_number},
    buffers::{BufferAccess, HeldBuffer},
    collective_call::CollectiveCall,
    element_types::element_type,
    error::{CallError, Result},
    outcome,
    request::CallResult,
};

/// What the collectives on buffers share: the call, and the group with its timeout.
pub struct Collective<'a, 'py> {
    pub call: &'a CollectiveCall<'a, 'py>,
    pub group: Group,
}

impl Collective<'_, '_> {
    pub fn broadcast(self, values: &Bound<'_, PyAny>, root: usize) -> CallResult {
        let is_root = root == self.group.rank();
        let held =
            HeldBuffer::contiguous(values, if is_root { BufferAccess::Read } else { BufferAccess::Write })?;
        let group = self.group.with_element_type(element_type(values)?);
        self.call.start(outcome::released, |worker| match is_root {
            true => group.start_broadcast_from::<u8, _>(worker, held),
            false => group.start_broadcast::<u8, _>(worker, root, held),
        })
    }

    /// Without a root, it is an allreduce.
    pub fn reduce(self, values: &Bound<'_, PyAny>, operation: &str, root: Option<usize>) -> CallResult {
        let (operation, (held, number)) =
            (arguments::operation(operation)?, HeldBuffer::numbers(values, BufferAccess::Write)?);
        self.call.start(outcome::released, |worker| {
            with_number!(number, T => match root {
                Some(root) => self.group.start_reduce::<T, _>(worker, root, held, operation),
                None => self.group.start_allreduce::<T, _>(worker, held, operation),
            })
        })
    }

    pub fn allgather(
        self,
        own: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        counts: Option<Vec<usize>>,
    ) -> CallResult {
        let (own, output, element) = disjoint_buffers(own, output)?;
        let group = self.group.with_element_type(element);
        let blocks = self.blocks("output", &output, counts)?;
        self.call.start(outcome::gathered, |worker| {
            group.start_allgather_varying::<u8, _, _>(worker, own, output, &blocks)
        })
    }

    pub fn all_to_all(
        self,
        (input, input_counts): (&Bound<'_, PyAny>, Option<Vec<usize>>),
        (output, output_counts): (&Bound<'_, PyAny>, Option<Vec<usize>>),
    ) -> CallResult {
        let (input, output, element) = disjoint_buffers(input, output)?;
        let group = self.group.with_element_type(element);
        let (sent, received) =
            (self.blocks("input", &input, input_counts)?, self.blocks("output", &output, output_counts)?);
        self.call.start(outcome::gathered, |worker| {
            group.start_all_to_all_varying::<u8, _, _>(worker, input, &sent, output, &received)
        })
    }

    /// The bytes of each rank's block. Counts are in elements, and without them the blocks are equal.
    fn blocks(&self, what: &str, buffer: &HeldBuffer, counts: Option<Vec<usize>>) -> Result<Vec<usize>> {
        let (ranks, len) = (self.group.size(), buffer.len() / buffer.item_size());
        let counts = match counts {
            Some(counts) => counts,
            None if len.is_multiple_of(ranks) => vec![len / ranks; ranks],
            None => {
                return Err(CallError::invalid(format!(
                    "the {what} has {len} elements, which is no multiple of {ranks} ranks"
                )));
            }
        };
        let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
        if counts.len() != ranks || total != len {
            let found = format!("{} counts that add up to {total}", counts.len());
            return Err(CallError::invalid(format!(
                "the {what} needs {ranks} counts that add up to {len}, and has {found}"
            )));
        }
        Ok(counts.iter().map(|count| count * buffer.item_size()).collect())
    }
}

/// Returns the input, the output and their common type. The input is copied if it overlaps the output.
fn disjoint_buffers(
    input: &Bound<'_, PyAny>,
    output: &Bound<'_, PyAny>,
) -> Result<(HeldBuffer, HeldBuffer, ElementType)> {
    let (mut source, sink) = (
        HeldBuffer::contiguous(input, BufferAccess::Read)?,
        HeldBuffer::contiguous(output, BufferAccess::Write)?,
    );
    let (sent, received) = (element_type(input)?, element_type(output)?);
    if !sent.agrees_with(&received) {
        return Err(CallError::invalid(format!("the input holds {sent}, but the output holds {received}")));
    }
    if source.overlaps(&sink) {
        source.use_copy()?;
    }
    Ok((source, sink, if sent.is_bytes() { received } else { sent }))
}
