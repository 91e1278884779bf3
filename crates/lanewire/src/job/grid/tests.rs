use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

/// Every way to write a number as so many factors, in falling order.
fn factorings(number: usize, count: usize) -> Vec<Vec<usize>> {
    if count == 1 {
        return vec![vec![number]];
    }
    let with_first = |first: usize| {
        let rests = factorings(number / first, count - 1).into_iter().filter(move |rest| rest[0] <= first);
        rests.map(move |rest| [vec![first], rest].concat())
    };
    (1..=number).filter(|&first| number.is_multiple_of(first)).flat_map(with_first).collect()
}

#[test]
fn a_packed_grid_keeps_its_shape_in_79_bits() {
    let largest =
        [&[i32::MAX as usize][..], &[16, 16, 16, 16, 16, 16, 16, 7], &[1, 1, 1 << 30, 1, 1, 1, 1, 1]];
    for extents in factorings(360, 3).iter().map(Vec::as_slice).chain(largest).chain([&[1][..]]) {
        for flags in [0, 0b0110_1001, 0xff] {
            let periodic: Vec<_> = (0..extents.len()).map(|at| flags >> at & 1 == 1).collect();
            let packed = Grid::new(extents, &periodic).unwrap().pack();
            assert_eq!((packed >> 79, Grid::unpack(packed)), (0, (extents.to_vec(), periodic)));
        }
    }
}

#[test]
fn a_balanced_split_is_the_most_even_of_all() {
    for (size, count) in (1..=300).flat_map(|size| (1..=5).map(move |count| (size, count))) {
        let grid = Grid::balanced(size, &vec![true; count]).unwrap();
        assert_eq!(grid.extents(), factorings(size, count).into_iter().min().unwrap());
    }
}

#[test]
fn the_largest_counts_are_split_too() {
    // A prime, a power of two, and the count with the most divisors.
    for size in [i32::MAX as usize, 1 << 30, 2_095_133_040] {
        for count in 1..=Grid::MAX_DIMENSIONS {
            assert_eq!(Grid::balanced(size, &vec![false; count]).unwrap().size(), size);
        }
    }
}

#[test]
fn impossible_grids_are_refused_with_their_cause() {
    for (grid, cause) in [
        (Grid::new(&[], &[]), "1 to 8 dimensions"),
        (Grid::balanced(4, &[true; 9]), "1 to 8 dimensions"),
        (Grid::new(&[2, 2], &[true]), "as many periodic flags"),
        (Grid::new(&[2, 0], &[true; 2]), "ranks, not 0"),
        (Grid::balanced(0, &[true]), "ranks, not 0"),
        (Grid::new(&[usize::MAX; 2], &[true; 2]), "ranks, not"),
    ] {
        assert!(grid.unwrap_err().to_string().contains(cause), "{cause}");
    }
    assert!(Grid::new(&[3], &[true]).unwrap().place(&[1, 2]).unwrap_err().to_string().contains("needs 3"));
}

#[test]
fn hosts_get_compact_blocks_however_their_ranks_were_dealt() {
    // Blocks of 2 x 2, of 2 x 2 x 2, of whole rings, and of halves of a chain.
    for (extents, wraps, host_count, links) in
        [(&[4, 4][..], false, 4, 8), (&[4, 4, 4], false, 8, 48), (&[16, 4], true, 4, 16), (&[8], false, 2, 1)]
    {
        let grid = Grid::new(extents, &vec![wraps; extents.len()]).unwrap();
        let size = grid.size() as u64;
        for share in [1, size / host_count] {
            let hosts: Vec<_> = (0..size).map(|process| process / share % host_count).collect();
            assert_eq!(grid.links_between_hosts(&grid.place(&hosts).unwrap(), &hosts), links, "{extents:?}");
        }
    }
}

fn grids() -> impl Strategy<Value = Grid> {
    vec((1..5usize, any::<bool>()), 1..=5).prop_map(|dimensions| {
        let (extents, periodic): (Vec<_>, Vec<_>) = dimensions.into_iter().unzip();
        Grid::new(&extents, &periodic).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn neighbours_are_one_step_apart(grid in grids()) {
        let (size, count) = (grid.size(), grid.extents().len());
        prop_assert!((0..size).map(|rank| grid.coordinates(rank).unwrap()).is_sorted());
        for rank in 0..size {
            let at = grid.coordinates(rank).unwrap();
            prop_assert_eq!(grid.rank_at(&at), Some(rank));
            for (dimension, &extent) in grid.extents().iter().enumerate() {
                for (side, step) in [(Side::Low, -1), (Side::High, 1)] {
                    let (mut next, moved) = (at.clone(), at[dimension] as isize + step);
                    let wrapped = if grid.periodic()[dimension] { moved.rem_euclid(extent as isize) } else { moved };
                    next[dimension] = wrapped as usize;
                    prop_assert_eq!(grid.neighbour(rank, dimension, side), grid.rank_at(&next));
                }
            }
        }
        prop_assert_eq!(grid.coordinates(size), None);
        let outside = [grid.rank_at(&vec![0; count - 1]), grid.rank_at(&vec![0; count + 1]), grid.rank_at(grid.extents())];
        prop_assert_eq!(outside, [None; 3]);
        prop_assert_eq!([grid.neighbour(size, 0, Side::Low), grid.neighbour(0, count, Side::Low)], [None; 2]);
    }

    #[test]
    fn a_placement_is_a_permutation_and_no_worse_than_filling_rows(grid in grids(), deal in vec(0..5u64, 1..40)) {
        let hosts: Vec<_> = deal.iter().copied().cycle().take(grid.size()).collect();
        let (mut ranks, in_order) = (grid.place(&hosts).unwrap(), Vec::from_iter(0..grid.size()));
        let mut rows = hosts.clone();
        rows.sort_by_key(|host| deal.iter().position(|other| other == host));
        prop_assert!(grid.links_between_hosts(&ranks, &hosts) <= grid.links_between_hosts(&in_order, &rows));
        ranks.sort_unstable();
        prop_assert_eq!(ranks, in_order);
    }
}
