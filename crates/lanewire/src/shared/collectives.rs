//! Collectives and halo exchanges, as futures.

use std::time::Duration;

use super::{Pending, SharedWorker, pending::without_result};
use crate::{
    error::Result,
    job::{Combine, Grid, Group, Halo, Input, Made, Output, StagedHalo, Torus, made},
    memory::Element,
    wire::address::Address,
};

/// Declares the future of each collective, from the name and the parameters of the group's `start_` call.
macro_rules! collectives {
    (
        in place {$(fn $name:ident = $start:ident(values $(at $root:ident)? $(with $combine:ident)?);)*}
        apart {$(
            fn $name_2:ident = $start_2:ident(
                $input:ident $(by $input_counts:ident)?, $output:ident $(by $output_counts:ident)?
                $(at $root_2:ident)? $(with $combine_2:ident)?
            );
        )*}
    ) => {$(
        #[doc = concat!("As [`Group::", stringify!($name), "`].")]
        pub fn $name<T: Element, B>(
            &self,
            group: &Group,
            $($root: usize,)?
            values: B,
            $($combine: impl Combine<T> + 'static,)?
        ) -> Pending<B>
        where
            B: Output<T>,
        {
            let group = group.clone();
            self.start(values, move |worker, values| group.$start(worker, $($root,)? values, $($combine)?))
        }
    )* $(
        #[doc = concat!("As [`Group::", stringify!($name_2), "`].")]
        pub fn $name_2<T: Element, I, O>(
            &self,
            group: &Group,
            $($root_2: usize,)?
            $input: I,
            $($input_counts: &[usize],)?
            $output: O,
            $($output_counts: &[usize],)?
            $($combine_2: impl Combine<T> + 'static,)?
        ) -> Pending<(I, O)>
        where
            I: Input<T>,
            O: Output<T>,
        {
            let group = group.clone();
            $(let $input_counts = $input_counts.to_vec();)?
            $(let $output_counts = $output_counts.to_vec();)?
            self.start(($input, $output), move |worker, ($input, $output)| {
                group.$start_2(worker, $($root_2,)? $input, $(&$input_counts,)? $output, $(&$output_counts,)? $($combine_2)?)
            })
        }
    )*};
}

/// Collectives. Each call starts the same operation as the [`Group`]'s `start_` call of that name. Every member must make its
/// calls on a group in the same order, so use each group from one task only. A collective continues if its future is dropped.
impl SharedWorker {
    /// Completes once every member has called it.
    pub fn barrier(&self, group: &Group) -> Pending<(), Result<()>> {
        let group = group.clone();
        Pending::start(self, (), move |worker, ()| group.start_barrier(worker), without_result)
    }

    collectives! {
        in place {
            fn broadcast = start_broadcast(values at root);
            fn reduce = start_reduce(values at root with combine);
            fn allreduce = start_allreduce(values with combine);
            fn scan = start_scan(values with combine);
            fn exclusive_scan = start_exclusive_scan(values with combine);
        }
        apart {
            fn reduce_into = start_reduce_into(input, output at root with combine);
            fn allreduce_into = start_allreduce_into(input, output with combine);
            fn scan_into = start_scan_into(input, output with combine);
            fn exclusive_scan_into = start_exclusive_scan_into(input, output with combine);
            fn reduce_scatter = start_reduce_scatter(all, own with combine);
            fn reduce_scatter_varying = start_reduce_scatter_varying(all by counts, own with combine);
            fn allgather = start_allgather(own, all);
            fn allgather_varying = start_allgather_varying(own, all by counts);
            fn gather = start_gather(own, all at root);
            fn gather_varying = start_gather_varying(own, all by counts at root);
            fn scatter = start_scatter(all, own at root);
            fn scatter_varying = start_scatter_varying(all by counts, own at root);
            fn all_to_all = start_all_to_all(input, output);
            fn all_to_all_varying = start_all_to_all_varying(input by input_counts, output by output_counts);
        }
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

    /// As [`Group::subgroup`].
    pub fn subgroup(&self, group: &Group, ranks: &[usize]) -> Pending<Made<Group>, Result<Group>> {
        let (group, ranks) = (group.clone(), ranks.to_vec());
        Pending::start(self, Made::empty(), move |worker, _| group.start_subgroup(worker, &ranks), made)
    }

    /// As [`Group::shrink`].
    pub fn shrink(&self, group: &Group) -> Pending<Made<Group>, Result<Group>> {
        let group = group.clone();
        Pending::start(self, Made::empty(), move |worker, _| group.start_shrink(worker), made)
    }

    /// As [`Group::admit`].
    pub fn admit(&self, group: &Group, newcomers: &[Address]) -> Pending<Made<Group>, Result<Group>> {
        let (group, newcomers) = (group.clone(), newcomers.to_vec());
        Pending::start(self, Made::empty(), move |worker, _| group.start_admit(worker, &newcomers), made)
    }

    /// As [`Group::join`].
    pub fn join(&self, timeout: Option<Duration>) -> Pending<Made<Group>, Result<Group>> {
        Pending::start(self, Made::empty(), move |worker, _| Group::start_join(worker, timeout), made)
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
