//! Starts collectives.

use lanewire::{Grid, Group};
use pyo3::prelude::*;

use crate::{
    arguments::{self, with_number},
    buffers::{Access, Lease},
    fault::{Fault, Result},
    request::{Answer, Kind, Way, run},
    worker::Worker,
};

/// One call of a collective, but for its own arguments.
pub struct Collective<'a, 'py> {
    pub worker: &'a Bound<'py, Worker>,
    pub group: Group,
    pub way: Way,
}

impl Collective<'_, '_> {
    pub fn split(self, colour: u64, order: u64) -> Answer {
        run(self.worker, self.way, Kind::Plain, |worker| self.group.start_split(worker, colour, order))
    }

    pub fn torus(self, grid: &Grid) -> Answer {
        run(self.worker, self.way, Kind::Plain, |worker| self.group.start_torus(worker, grid))
    }

    pub fn barrier(self) -> Answer {
        run(self.worker, self.way, Kind::Plain, |worker| self.group.start_barrier(worker))
    }

    pub fn broadcast(self, values: &Bound<'_, PyAny>, root: usize) -> Answer {
        let lease = Lease::contiguous(
            values,
            if root == self.group.rank() { Access::ReadAsMutable } else { Access::Write },
        )?;
        run(self.worker, self.way, Kind::Plain, |worker| {
            self.group.start_broadcast::<u8, _>(worker, root, lease)
        })
    }

    /// Without a root, it is an allreduce.
    pub fn reduce(self, values: &Bound<'_, PyAny>, operation: &str, root: Option<usize>) -> Answer {
        let (operation, (lease, number)) =
            (arguments::operation(operation)?, Lease::numbers(values, Access::Write)?);
        run(self.worker, self.way, Kind::Plain, |worker| {
            with_number!(number, T => match root {
                Some(root) => self.group.start_reduce::<T, _>(worker, root, lease, operation),
                None => self.group.start_allreduce::<T, _>(worker, lease, operation),
            })
        })
    }

    pub fn allgather(
        self,
        own: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        counts: Option<Vec<usize>>,
    ) -> Answer {
        let (own, output) = apart(own, output)?;
        let blocks = self.blocks("output", &output, counts)?;
        run(self.worker, self.way, Kind::Plain, |worker| {
            self.group.start_allgather_varying::<u8, _, _>(worker, own, output, &blocks)
        })
    }

    pub fn all_to_all(
        self,
        (input, input_counts): (&Bound<'_, PyAny>, Option<Vec<usize>>),
        (output, output_counts): (&Bound<'_, PyAny>, Option<Vec<usize>>),
    ) -> Answer {
        let (input, output) = apart(input, output)?;
        let (sent, received) =
            (self.blocks("input", &input, input_counts)?, self.blocks("output", &output, output_counts)?);
        run(self.worker, self.way, Kind::Plain, |worker| {
            self.group.start_all_to_all_varying::<u8, _, _>(worker, input, &sent, output, &received)
        })
    }

    /// The bytes of each rank's block. Counts are in elements, and without them the blocks are equal.
    fn blocks(&self, what: &str, buffer: &Lease, counts: Option<Vec<usize>>) -> Result<Vec<usize>> {
        let (ranks, len) = (self.group.size(), buffer.len() / buffer.item_size());
        let counts = match counts {
            Some(counts) => counts,
            None if len.is_multiple_of(ranks) => vec![len / ranks; ranks],
            None => {
                return Err(Fault::invalid(format!(
                    "the {what} has {len} elements, which is no multiple of {ranks} ranks"
                )));
            }
        };
        let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
        if counts.len() != ranks || total != len {
            let found = format!("{} counts that add up to {total}", counts.len());
            return Err(Fault::invalid(format!(
                "the {what} needs {ranks} counts that add up to {len}, and has {found}"
            )));
        }
        Ok(counts.iter().map(|count| count * buffer.item_size()).collect())
    }
}

/// An input and an output that share no memory, also if the input is a slice of the output.
fn apart(input: &Bound<'_, PyAny>, output: &Bound<'_, PyAny>) -> Result<(Lease, Lease)> {
    let (mut input, output) =
        (Lease::contiguous(input, Access::Read)?, Lease::contiguous(output, Access::Write)?);
    if input.overlaps(&output) {
        input.use_copy()?;
    }
    Ok((input, output))
}
