//! Collectives, as futures.

use super::{Pending, SharedWorker, pending::without_result};
use crate::{
    error::Result,
    job::{Combine, Group},
    memory::Element,
};

/// Collectives. Each call starts the same operation as the [`Group`]'s `start_` call of that name. For the
/// other collectives, use [`start`](Self::start). Every member must make its calls on a group in the same
/// order, so use each group from one task only. A collective continues if its future is dropped.
impl SharedWorker {
    /// Completes once every member has called it.
    pub fn barrier(&self, group: &Group) -> Pending<(), Result<()>> {
        let group = group.clone();
        Pending::start(self, (), move |worker, ()| group.start_barrier(worker), without_result)
    }

    /// Gives every member the values of `root`.
    pub fn broadcast<T: Element, B>(&self, group: &Group, root: usize, values: B) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let group = group.clone();
        self.start(values, move |worker, values| group.start_broadcast(worker, root, values))
    }

    /// Combines all members' values, element by element, into those of `root`.
    pub fn reduce<T: Element, B>(
        &self,
        group: &Group,
        root: usize,
        values: B,
        combine: impl Combine<T> + 'static,
    ) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let group = group.clone();
        self.start(values, move |worker, values| group.start_reduce(worker, root, values, combine))
    }

    /// Combines all members' values, element by element. Every member gets the same bits.
    pub fn allreduce<T: Element, B>(
        &self,
        group: &Group,
        values: B,
        combine: impl Combine<T> + 'static,
    ) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let group = group.clone();
        self.start(values, move |worker, values| group.start_allreduce(worker, values, combine))
    }

    /// Fills `all` with every member's `own`, in the order of their ranks.
    pub fn allgather<T: Element, I, O>(&self, group: &Group, own: I, all: O) -> Pending<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        let group = group.clone();
        self.start((own, all), move |worker, (own, all)| group.start_allgather(worker, own, all))
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    pub fn all_to_all<T: Element, I, O>(&self, group: &Group, input: I, output: O) -> Pending<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        let group = group.clone();
        self.start((input, output), move |worker, (input, output)| {
            group.start_all_to_all(worker, input, output)
        })
    }
}
