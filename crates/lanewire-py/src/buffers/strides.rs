//! The layout of an array that is not contiguous, or is a view of some fields of its records.

use lanewire::Layout;

/// Runs of equal length, in C order.
pub struct Strides {
    run: usize,
    /// Each `(count, stride)`, the fastest first. No count is below 2.
    dimensions: Vec<(usize, isize)>,
    fields: Option<Box<Fields>>,
}

/// The only bytes of each record that may be touched.
struct Fields {
    record: usize,
    /// Each `(offset, length)`.
    runs: Vec<(usize, usize)>,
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
        (!dimensions.is_empty()).then_some(Self { run, dimensions, fields: None })
    }

    /// Narrows records of `len` bytes in all to some runs of each. `None` if a run lies outside the record.
    pub fn of_fields(
        whole: Option<Self>,
        len: usize,
        record: usize,
        runs: Vec<(usize, usize)>,
    ) -> Option<Self> {
        let is_within = runs.iter().all(|&(offset, len)| offset <= record && len <= record - offset);
        let whole = whole.unwrap_or(Self { run: len, dimensions: Vec::new(), fields: None });
        (is_within && record != 0).then(|| Self { fields: Some(Box::new(Fields { record, runs })), ..whole })
    }

    pub fn has_fields(&self) -> bool {
        self.fields.is_some()
    }

    /// Whether the array was broadcast, so that several elements have one address.
    pub fn repeats(&self) -> bool {
        self.dimensions.iter().any(|&(_, stride)| stride == 0)
    }

    /// `None` if a `Layout` cannot describe the array: an axis runs backwards, there are very many axes, or it is a
    /// view of some fields, which are sent at their offsets in whole records.
    pub fn layout(&self) -> Option<Layout> {
        if self.has_fields() {
            return None;
        }
        let forwards = self.dimensions.iter().map(|&(count, stride)| Some((count, stride.try_into().ok()?)));
        Layout::strided(0, self.run, &forwards.collect::<Option<Vec<_>>>()?).ok()
    }

    /// Calls `visit(offset, position, len)` for each run, in order. Offsets count from the first element, and positions
    /// from the start of a contiguous copy.
    pub fn for_each_run(&self, mut visit: impl FnMut(isize, usize, usize)) {
        fn walk(dimensions: &[(usize, isize)], offset: isize, visit: &mut impl FnMut(isize)) {
            match dimensions.split_last() {
                Some((&(count, stride), faster)) => {
                    (0..count as isize).for_each(|index| walk(faster, offset + index * stride, visit));
                }
                None => visit(offset),
            }
        }
        let mut position = 0;
        walk(&self.dimensions, 0, &mut |offset| {
            match &self.fields {
                None => visit(offset, position, self.run),
                Some(fields) => {
                    for record in (0..self.run).step_by(fields.record) {
                        for &(start, len) in &fields.runs {
                            visit(offset + (record + start) as isize, position + record + start, len);
                        }
                    }
                }
            }
            position += self.run;
        });
    }
}
