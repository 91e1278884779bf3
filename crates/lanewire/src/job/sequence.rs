//! A list of numbers in little memory. A group's ranks and channels are mostly a few arithmetic progressions.

/// Up to this many runs, searching them all costs less than an index would.
const FEW_RUNS: usize = 64;

pub enum Sequence {
    Runs(Box<[Run]>),
    Plain(Box<[u32]>),
}

/// The numbers from the index `start` up to the next run's.
pub struct Run {
    start: u32,
    first: u32,
    /// It wraps, so that a run can descend.
    step: u32,
}

impl Run {
    fn get(&self, index: usize) -> u32 {
        self.first.wrapping_add(self.step.wrapping_mul(index as u32 - self.start))
    }
}

impl Sequence {
    /// Takes the form that needs less memory.
    pub fn new(numbers: Vec<u32>) -> Self {
        let mut runs = Vec::<Run>::new();
        for (index, &first) in numbers.iter().enumerate() {
            if runs.last().is_none_or(|run| run.get(index) != first) {
                let step = numbers.get(index + 1).map_or(0, |next| next.wrapping_sub(first));
                runs.push(Run { start: index as u32, first, step });
            }
        }
        if size_of_val(&*runs) < size_of_val(&*numbers) {
            Self::Runs(runs.into())
        } else {
            Self::Plain(numbers.into())
        }
    }

    pub fn get(&self, index: usize) -> u32 {
        match self {
            Self::Runs(runs) => runs[runs.partition_point(|run| run.start as usize <= index) - 1].get(index),
            Self::Plain(numbers) => numbers[index],
        }
    }

    /// Where a number is among the `len` distinct ones. The outer `None` says that the search would be long.
    pub fn quick_position(&self, number: u32, len: usize) -> Option<Option<usize>> {
        let Self::Runs(runs) = self else { return None };
        let within = |run: &Run| {
            let distance = i64::from(number) - i64::from(run.first);
            let steps = distance.checked_div(i64::from(run.step as i32)).unwrap_or(0);
            let index = run.start as usize + usize::try_from(steps).ok()?;
            (index < len && self.get(index) == number).then_some(index)
        };
        (runs.len() <= FEW_RUNS).then(|| runs.iter().find_map(within))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_progression_takes_one_run() {
        for numbers in [vec![7; 4096], (0..4096).collect(), (0..4096).rev().step_by(3).collect()] {
            assert!(matches!(Sequence::new(numbers), Sequence::Runs(runs) if runs.len() == 1));
        }
    }

    proptest! {
        #![proptest_config(crate::os::seeded(256))]

        #[test]
        fn each_number_is_kept_and_found(runs in prop::collection::vec((0..300i32, -4..5i32, 1..20i32), 1..12)) {
            let all = runs.iter().flat_map(|&(first, step, len)| (0..len).map(move |at| (100 + first + step * at) as u32));
            let mut seen = std::collections::HashSet::new();
            let numbers: Vec<_> = all.filter(|&number| seen.insert(number)).collect();
            let sequence = Sequence::new(numbers.clone());
            prop_assert!((0..numbers.len()).map(|index| sequence.get(index)).eq(numbers.iter().copied()));
            for number in 0..500 {
                let expected = numbers.iter().position(|&other| other == number);
                let is_plain = matches!(sequence, Sequence::Plain(_));
                prop_assert_eq!(sequence.quick_position(number, numbers.len()), (!is_plain).then_some(expected));
            }
        }
    }
}
