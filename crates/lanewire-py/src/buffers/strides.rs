//! Where the elements of an array lie that is not contiguous.

use lanewire::Layout;

/// Runs of equal length, in C order.
pub struct Strides {
    run: usize,
    /// Each `(count, stride)`, the fastest first. No count is below 2.
    dimensions: Vec<(usize, isize)>,
}

impl Strides {
    /// Takes each `(count, stride)`, the slowest first. `None` if the elements turn out contiguous.
    pub fn new(item_size: usize, all: impl DoubleEndedIterator<Item = (usize, isize)>) -> Option<Self> {
        let (mut run, mut dimensions) = (item_size, Vec::new());
        for (count, stride) in all.rev() {
            match count {
                0 => return None,
                1 => {}
                _ if dimensions.is_empty() && usize::try_from(stride) == Ok(run) => run *= count,
                _ => dimensions.push((count, stride)),
            }
        }
        (!dimensions.is_empty()).then_some(Self { run, dimensions })
    }

    /// Whether the array was broadcast, so that several elements have one address.
    pub fn repeats(&self) -> bool {
        self.dimensions.iter().any(|&(_, stride)| stride == 0)
    }

    /// `None` where a layout cannot say it: for an axis that runs backwards, or very many axes.
    pub fn layout(&self) -> Option<Layout> {
        let forwards = self.dimensions.iter().map(|&(count, stride)| Some((count, stride.try_into().ok()?)));
        Layout::strided(0, self.run, &forwards.collect::<Option<Vec<_>>>()?).ok()
    }

    /// Calls `visit(offset, len)` for each run, in order. Offsets count from the first element.
    pub fn for_each_run(&self, mut visit: impl FnMut(isize, usize)) {
        fn walk(dimensions: &[(usize, isize)], offset: isize, visit: &mut impl FnMut(isize)) {
            match dimensions.split_last() {
                Some((&(count, stride), faster)) => {
                    (0..count as isize).for_each(|index| walk(faster, offset + index * stride, visit));
                }
                None => visit(offset),
            }
        }
        walk(&self.dimensions, 0, &mut |offset| visit(offset, self.run));
    }
}
