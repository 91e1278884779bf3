//! Checks that the faces of a halo match those of the neighbours.

use super::{Torus, ledger::mix};
use crate::error::{Error, Result};

/// The shape of a rank's faces, which it sends to the other ranks when a halo is created.
pub struct Outline {
    /// The length in bytes of each dimension's faces.
    pub lens: Vec<usize>,
    /// For faces of an array: the halo's depth, the bytes per site, and the number of sites in each
    /// dimension. For a staged halo these are zeros, as only the program knows the shape.
    array: Vec<usize>,
    /// A digest of the shape of the elements at one site, or 0 if the program gave only their number.
    site_shape: u64,
}

impl Outline {
    pub fn staged(lens: Vec<usize>) -> Self {
        Self { array: vec![0; 2 + lens.len()], lens, site_shape: 0 }
    }

    pub fn of_array(
        lens: Vec<usize>,
        depth: usize,
        site: usize,
        sites: &[usize],
        shape: Option<&[usize]>,
    ) -> Self {
        let digest =
            |shape: &[usize]| shape.iter().fold(1, |digest, &extent| mix(mix(digest, 0), extent as u64));
        let site_shape = shape.map_or(0, |shape| digest(shape).max(1));
        Self { lens, array: [&[depth, site], sites].concat(), site_shape }
    }

    pub fn words(&self) -> impl Iterator<Item = u64> {
        self.lens.iter().chain(&self.array).map(|&number| number as u64).chain([self.site_shape])
    }

    pub fn from_words(words: &[u64], dimensions: usize) -> Self {
        let (&site_shape, words) = words.split_last().expect("every rank gives as many words as this one");
        let mut lens: Vec<_> = words.iter().map(|&word| word as usize).collect();
        Self { array: lens.split_off(dimensions), lens, site_shape }
    }

    /// A face's number of sites in each dimension, and the bytes per site. `None` if its shape is unknown or
    /// it is empty.
    fn face(&self, dimension: usize) -> Option<(Vec<usize>, usize)> {
        let (depth, site, mut sites) = (self.array[0], self.array[1], self.array[2..].to_vec());
        sites[dimension] = depth;
        (site != 0 && self.lens[dimension] != 0).then_some((sites, site))
    }
}

/// Every rank checks every pair of neighbours, so that all ranks fail with the same error.
pub fn check_fit(torus: &Torus, outlines: &[Outline]) -> Result<()> {
    for (rank, dimension, next) in torus.grid().links() {
        let (ours, theirs) = (&outlines[rank], &outlines[next]);
        let sizes = if ours.lens[dimension] != theirs.lens[dimension] {
            format!("{} and {} bytes", ours.lens[dimension], theirs.lens[dimension])
        } else if ours.array != theirs.array
            && let (Some(ours), Some(theirs)) = (ours.face(dimension), theirs.face(dimension))
            && ours != theirs
        {
            format!("{:?} sites of {} bytes and {:?} sites of {} bytes", ours.0, ours.1, theirs.0, theirs.1)
        } else if ours.site_shape != theirs.site_shape && ours.site_shape != 0 && theirs.site_shape != 0 {
            "different shapes in the axes after the grid's".into()
        } else {
            continue;
        };
        let ranks = torus.members.name(&[rank, next]);
        return Err(Error::invalid(format!(
            "{ranks} are neighbours in dimension {dimension}, but their faces have {sizes}"
        )));
    }
    Ok(())
}
