//! `halo`, `allreduce` and `barrier`, in a job of the two sides.

use std::{array, ops::Range};

use anyhow::{Result, ensure};
use lanewire::{Grid, Group, Job, Operation};

use super::Workload;
use crate::{
    arguments::check_total_size,
    bench::{
        Options,
        catalogue::Case,
        pair::{Pair, transport_of},
    },
};

const ADDRESS: u64 = 0;
const NUMBER: usize = size_of::<f64>();

/// Forms a job of the two sides. A job owns its worker, so each side creates a second one.
fn join(pair: &mut Pair) -> Result<(Job, Group)> {
    let worker = pair.worker.context().worker()?;
    pair.worker.send(pair.peer, ADDRESS, worker.address().to_string().as_bytes())?;
    let other = str::from_utf8(&pair.worker.recv_payload(pair.filter(ADDRESS))?.1)?.parse()?;
    let mut addresses = [worker.address(), other];
    addresses.rotate_left(usize::from(!pair.is_leader));
    let mut job = Job::from_addresses(worker, &addresses)?;
    let world = job.world()?;
    world.barrier(&mut job)?;
    Ok((job, world))
}

/// A workload in which both sides run the same step.
struct Collective<F> {
    job: Job,
    step: F,
}

fn collective(
    job: Job,
    step: impl FnMut(&mut Job, u64) -> Result<()> + 'static,
) -> Result<Box<dyn Workload>> {
    Ok(Box::new(Collective { job, step }))
}

impl<F: FnMut(&mut Job, u64) -> Result<()>> Workload for Collective<F> {
    fn lead(&mut self, _: &mut Pair, mut steps: Range<u64>) -> Result<()> {
        steps.try_for_each(|number| (self.step)(&mut self.job, number))
    }

    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        self.lead(pair, steps)
    }

    fn finish(mut self: Box<Self>, pair: &mut Pair) -> Result<()> {
        for lane in self.job.stats()?.lanes {
            let is_meant = ["self", &pair.transport].contains(&transport_of(&lane.name));
            ensure!(is_meant, "the traffic was meant for {}, but the job used {}", pair.transport, lane.name);
        }
        Ok(self.job.close()?)
    }
}

pub fn barrier<const VERIFY: bool>(pair: &mut Pair, _: &Case) -> Result<Box<dyn Workload>> {
    let (mut job, world) = join(pair)?;
    let other = job.peer(1 - job.rank())?;
    collective(job, move |job, number| {
        if VERIFY {
            job.send(other, 0, &[number])?;
        }
        world.barrier(job)?;
        // A message that the other side sent before it entered the barrier must have arrived by now.
        if VERIFY {
            ensure!(job.try_probe(0)?.is_some(), "verification failed: barrier {number} ended too early");
            job.recv(0, &mut [number])?;
        }
        Ok(())
    })
}

pub fn round_to_doubles(case: Case, _: &Options) -> Result<Vec<Case>> {
    Ok(vec![Case { size: case.size.div_ceil(NUMBER).saturating_mul(NUMBER), ..case }])
}

/// A value that depends on the step, the rank and the index, and whose sums are exact.
fn value(step: u64, rank: usize, index: usize) -> f64 {
    (((step % 4096 * 2 + rank as u64) << 36) + index as u64) as f64
}

fn fill<const VERIFY: bool>(values: &mut [f64], step: u64, rank: usize) {
    if VERIFY {
        values.iter_mut().enumerate().for_each(|(index, place)| *place = value(step, rank, index));
    }
}

fn check(values: &[f64], step: u64, expected: impl Fn(usize) -> f64) -> Result<()> {
    values.iter().enumerate().try_for_each(|(index, &found)| {
        let expected = expected(index);
        ensure!(
            found == expected,
            "verification failed: number {index} of step {step} is {found}, not {expected}"
        );
        Ok(())
    })
}

pub fn allreduce<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    check_total_size(case.size.saturating_mul(2))?;
    let ((job, world), mut values) = (join(pair)?, vec![0.0; case.size / NUMBER]);
    collective(job, move |job, step| {
        fill::<VERIFY>(&mut values, step, world.rank());
        world.allreduce(job, &mut values, Operation::Sum)?;
        if VERIFY {
            check(&values, step, |index| value(step, 0, index) + value(step, 1, index))
        } else {
            Ok(())
        }
    })
}

/// The edge of the largest 4-D array whose faces have at most this many bytes.
fn edge_for(size: usize) -> usize {
    (((size / NUMBER) as f64 + 0.5).cbrt() as usize).max(1)
}

pub fn round_to_faces(case: Case, _: &Options) -> Result<Vec<Case>> {
    Ok(vec![Case { size: edge_for(case.size).pow(3) * NUMBER, ..case }])
}

pub fn halo<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let edge = edge_for(case.size);
    check_total_size((edge + 2).saturating_pow(4).saturating_mul(NUMBER))?;
    let (mut job, world) = join(pair)?;
    let torus = world.torus(&mut job, &Grid::new(&[2, 1, 1, 1], &[true; 4])?)?;
    let (mut halo, rank) = (torus.halo(&mut job, &[edge; 4], 1)?, torus.rank());
    let mut field = vec![1.0; halo.array_len()];
    let strides: [usize; 4] = array::from_fn(|dimension| (edge + 2).pow(3 - dimension as u32));
    let expected = move |step, index: usize| {
        let coordinates = strides.map(|stride| index / stride % (edge + 2));
        let mut outside = (0..4).filter(|&dimension| !(1..=edge).contains(&coordinates[dimension]));
        let (Some(dimension), None) = (outside.next(), outside.next()) else {
            return value(step, rank, index);
        };
        let across = edge * strides[dimension];
        let source = if coordinates[dimension] == 0 { index + across } else { index - across };
        value(step, if dimension == 0 { 1 - rank } else { rank }, source)
    };
    collective(job, move |job, step| {
        fill::<VERIFY>(&mut field, step, rank);
        halo.exchange(job, &mut field)?;
        if VERIFY { check(&field, step, |index| expected(step, index)) } else { Ok(()) }
    })
}
