//! Solves a free scalar field on a periodic 4-D lattice by conjugate gradients, and checks the propagator
//! against the exact Fourier sum.
//!
//!     lanewire run -n 6 target/release/examples/lattice

use std::{array, error::Error, f64::consts::TAU};

use lanewire::{Grid, Halo, Job, Operation, Torus};

const LATTICE: Point = [16, 7, 6, 5];
const MASS_SQUARED: f64 = 0.25;
const RESIDUAL: f64 = 1e-13;
const MAX_ITERATIONS: usize = 1000;
const TOLERANCE: f64 = 1e-11;

type Point = [usize; 4];

fn points(extents: Point) -> impl Iterator<Item = Point> {
    let strides = strides(extents);
    (0..strides[0] * extents[0]).map(move |index| array::from_fn(|mu| index / strides[mu] % extents[mu]))
}

fn strides(extents: Point) -> Point {
    array::from_fn(|mu| extents[mu + 1..].iter().product())
}

struct Site {
    /// The site's index in a field, which has a layer of ghost cells around the sites.
    index: usize,
    global: Point,
    touches_ghosts: bool,
}

/// This rank's part of the lattice.
struct Block {
    torus: Torus,
    halo: Halo<f64>,
    sites: Vec<Site>,
    strides: Point,
}

impl Block {
    fn new(job: &mut Job) -> Result<Self, Box<dyn Error>> {
        let grid = Grid::balanced(job.size(), &[true; 4])?;
        if grid.extents().iter().zip(LATTICE).any(|(&ranks, sites)| ranks > sites) {
            return Err(format!("{LATTICE:?} sites are too few for {:?} ranks", grid.extents()).into());
        }
        let torus = job.world()?.torus(job, &grid)?;
        let edge = |mu: usize, step| LATTICE[mu] * (torus.coordinates()[mu] + step) / grid.extents()[mu];
        let extents: Point = array::from_fn(|mu| edge(mu, 1) - edge(mu, 0));
        let strides = strides(extents.map(|extent| extent + 2));
        let site = |local: Point| Site {
            index: (0..4).map(|mu| (local[mu] + 1) * strides[mu]).sum(),
            global: array::from_fn(|mu| edge(mu, 0) + local[mu]),
            touches_ghosts: (0..4).any(|mu| local[mu] == 0 || local[mu] + 1 == extents[mu]),
        };
        let sites = points(extents).map(site).collect();
        Ok(Self { halo: torus.halo(job, &extents, 1)?, torus, sites, strides })
    }

    /// Applies m² − Δ. The interior is computed while the faces travel.
    fn apply(&mut self, job: &mut Job, field: &mut [f64], result: &mut [f64]) -> lanewire::Result<()> {
        let mut sweep = |field: &[f64], touches_ghosts: bool| {
            for &Site { index, .. } in self.sites.iter().filter(|site| site.touches_ghosts == touches_ghosts)
            {
                let around: f64 =
                    self.strides.iter().map(|step| field[index - step] + field[index + step]).sum();
                result[index] = (8.0 + MASS_SQUARED) * field[index] - around;
            }
        };
        self.halo.start(job, field)?;
        sweep(field, false);
        self.halo.wait(job, field)?;
        sweep(field, true);
        Ok(())
    }

    fn sum(&self, job: &mut Job, term: impl Fn(&Site) -> f64) -> lanewire::Result<f64> {
        let mut sum = [self.sites.iter().map(term).sum()];
        self.torus.allreduce(job, &mut sum, Operation::Sum)?;
        Ok(sum[0])
    }

    /// The field of a point source at the origin, and the iterations that it took.
    fn solve(&mut self, job: &mut Job) -> Result<(Vec<f64>, usize), Box<dyn Error>> {
        let [mut solution, mut residual, mut applied] = array::from_fn(|_| vec![0.0; self.halo.array_len()]);
        self.sites.iter().filter(|site| site.global == [0; 4]).for_each(|site| residual[site.index] = 1.0);
        let (mut direction, mut norm) = (residual.clone(), 1.0);
        for iteration in 1..=MAX_ITERATIONS {
            self.apply(job, &mut direction, &mut applied)?;
            let step = norm / self.sum(job, |site| direction[site.index] * applied[site.index])?;
            for &Site { index, .. } in &self.sites {
                solution[index] += step * direction[index];
                residual[index] -= step * applied[index];
            }
            // Every rank gets the same bits, so all stop together.
            let next_norm = self.sum(job, |site| residual[site.index].powi(2))?;
            if next_norm.sqrt() < RESIDUAL {
                return Ok((solution, iteration));
            }
            for &Site { index, .. } in &self.sites {
                direction[index] = residual[index] + next_norm / norm * direction[index];
            }
            norm = next_norm;
        }
        Err(format!("there is no convergence after {MAX_ITERATIONS} iterations").into())
    }
}

/// G(x) = 1/V Σₖ cos(k·x) / (m² + Σ_μ (2 − 2 cos k_μ))
fn exact_propagator() -> impl Fn(Point) -> f64 {
    let mode = |numbers: Point| {
        let k: [f64; 4] = array::from_fn(|mu| TAU * numbers[mu] as f64 / LATTICE[mu] as f64);
        (k, MASS_SQUARED + k.iter().map(|k| 2.0 - 2.0 * k.cos()).sum::<f64>())
    };
    let modes: Vec<_> = points(LATTICE).map(mode).collect();
    move |x| {
        let phase = |k: &[f64; 4]| (0..4).map(|mu| k[mu] * x[mu] as f64).sum::<f64>();
        modes.iter().map(|(k, eigenvalue)| phase(k).cos() / eigenvalue).sum::<f64>() / modes.len() as f64
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut job = Job::from_env()?;
    let mut block = Block::new(&mut job)?;
    let (propagator, iterations) = block.solve(&mut job)?;

    let exact = exact_propagator();
    let error = block.sum(&mut job, |site| (propagator[site.index] - exact(site.global)).powi(2))?.sqrt();
    if error.is_nan() || error > TOLERANCE {
        return Err(format!("the propagator is {error:.1e} away from the Fourier sum").into());
    }
    if block.torus.rank() == 0 {
        let (ranks, origin) = (block.torus.grid().extents(), propagator[block.sites[0].index]);
        println!("{LATTICE:?} sites on {ranks:?} ranks, {iterations} iterations");
        println!("G(0) = {origin:.10}; the propagator is {error:.1e} away from the Fourier sum");
    }
    Ok(job.close()?)
}
