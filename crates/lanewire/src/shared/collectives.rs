//! Collectives and halo exchanges, as futures.

use super::{Pending, SharedWorker, pending::without_result};
use crate::{
    error::Result,
    job::{Combine, Grid, Group, Halo, Made, StagedHalo, Torus, made},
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

/// The collectives that create groups, tori and halos, and the halo exchanges. As with other collectives, use
/// each group from one task only.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> lanewire::Result<()> {
/// # let mut job = lanewire::Job::from_env()?;
/// # let world = job.world()?;
/// # let (shared, driver) = job.share()?;
/// # driver.spawn_thread()?;
/// let torus = shared.torus(&world, &lanewire::Grid::balanced(world.size(), &[true])?).await?;
/// let mut halo = shared.halo::<f64>(&torus, &[3], 1).await?;
///
/// let (_, field) = shared.exchange(&mut halo, [0.0, 1.0, 2.0, 3.0, 0.0]).await?;
/// assert_eq!(field, [3.0, 1.0, 2.0, 3.0, 1.0]);
/// # shared.close().await
/// # }
/// ```
impl SharedWorker {
    /// Gives the group of the members with the same `colour`.
    pub fn split(&self, group: &Group, colour: u64, order: u64) -> Pending<Made<Group>, Result<Group>> {
        let group = group.clone();
        Pending::start(self, Made::empty(), move |worker, _| group.start_split(worker, colour, order), made)
    }

    /// Arranges the members on a grid, whose size must equal their number.
    pub fn torus(&self, group: &Group, grid: &Grid) -> Pending<Made<Torus>, Result<Torus>> {
        let (group, grid) = (group.clone(), grid.clone());
        Pending::start(self, Made::empty(), move |worker, _| group.start_torus(worker, &grid), made)
    }

    /// Prepares a halo exchange for an array of these `sites`, with `depth` ghost layers around them.
    pub fn halo<T: Element>(
        &self,
        torus: &Torus,
        sites: &[usize],
        depth: usize,
    ) -> Pending<Made<Halo<T>>, Result<Halo<T>>> {
        let (torus, sites) = (torus.clone(), sites.to_vec());
        Pending::start(self, Made::empty(), move |worker, _| torus.start_halo(worker, &sites, depth), made)
    }

    /// Prepares a halo exchange in which both faces of dimension `d` have `counts[d]` elements.
    pub fn staged_halo<T: Element + Default>(
        &self,
        torus: &Torus,
        counts: &[usize],
    ) -> Pending<Made<StagedHalo<T>>, Result<StagedHalo<T>>> {
        let (torus, counts) = (torus.clone(), counts.to_vec());
        Pending::start(self, Made::empty(), move |worker, _| torus.start_staged_halo(worker, &counts), made)
    }

    /// Fills the array's ghost layers from the neighbours' faces. A halo can have only one exchange in
    /// progress.
    pub fn exchange<T: Element, B>(&self, halo: &mut Halo<T>, mut array: B) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        match halo.next_exchange(self.core().address.worker, &mut array) {
            Ok(start) => self.start(array, start),
            Err(error) => {
                halo.group().refuse(&error);
                Pending::failed(error, array, |outcome| outcome)
            }
        }
    }

    /// Sends the halo's outgoing slices, and returns the halo with the neighbours' faces in its incoming
    /// slices.
    pub fn exchange_staged<T: Element>(&self, halo: StagedHalo<T>) -> Pending<StagedHalo<T>> {
        self.start(halo, |worker, halo| halo.start_exchange(worker))
    }
}
