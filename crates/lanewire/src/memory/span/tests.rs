//! Layouts and spans against a copy that goes byte by byte.

use proptest::{collection::vec, prelude::*, sample::Index};

use super::{BEYOND_CACHES, Span};
use crate::{memory::Layout, os::seeded};

/// A layout, and the position of each of its bytes.
type Shape = (Layout, Vec<usize>);

/// Short ones, and some that count as long runs.
fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![6 => 0..9usize, 2 => 9..140usize, 2 => (3..8u32).prop_map(|power| 1 << power), 1 => 2040..2060usize]
}

/// Blocks may be empty, touch, overlap and go backwards.
fn shapes() -> impl Strategy<Value = Shape> {
    let contiguous = (0..9usize, 0..6000usize)
        .prop_map(|(offset, len)| (Layout::contiguous(offset, len), (offset..offset + len).collect()));
    let blocks = vec((proptest::option::of(0..3000usize), lengths()), 0..20).prop_map(|list| {
        let place = |end: &mut usize, &(offset, len): &(Option<usize>, usize)| {
            *end = offset.unwrap_or(*end) + len;
            Some((*end - len, len))
        };
        let list: Vec<_> = list.iter().scan(0, place).collect();
        let places = list.iter().flat_map(|&(offset, len)| offset..offset + len).collect();
        (Layout::blocks(list).unwrap(), places)
    });
    let dimensions =
        vec((prop_oneof![1 => Just(0), 20 => 1..5usize], proptest::option::of(0..70usize)), 0..5);
    let strided = (0..9usize, lengths(), dimensions).prop_map(|(offset, block, dimensions)| {
        let (mut places, mut dense, mut list): (Vec<_>, _, _) =
            ((offset..offset + block).collect(), block, Vec::new());
        for (count, stride) in dimensions {
            let stride = stride.unwrap_or(dense);
            places = (0..count).flat_map(|step| places.iter().map(move |at| at + step * stride)).collect();
            dense = count * stride;
            list.push((count, stride));
        }
        (Layout::strided(offset, block, &list).unwrap(), places)
    });
    prop_oneof![1 => contiguous, 2 => blocks, 3 => strided]
}

fn span_in(buffer: &mut [u8], layout: &Layout) -> Span {
    // SAFETY: each test leaves the buffer alone until it has finished with the span.
    unsafe { Span::new(buffer.as_mut_ptr(), buffer.len()) }.select(layout).unwrap()
}

fn huge() -> impl Strategy<Value = usize> {
    (0..64u32, 0..3usize).prop_map(|(shift, less)| (usize::MAX >> shift).saturating_sub(less))
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_layout_knows_its_length_extent_and_alignment((layout, places) in shapes()) {
        prop_assert_eq!(layout.len(), places.len());
        let Some(last) = places.iter().max() else { return Ok(()) };
        prop_assert_eq!(layout.extent(), last + 1);
        // SAFETY: nothing is read or written.
        if unsafe { Span::laid_out(std::ptr::null(), &layout) }.is_aligned(4) {
            prop_assert!(places.chunks(4).all(|word| word[0] % 4 == 0 && word.iter().copied().eq(word[0]..word[0] + 4)));
        }
    }

    #[test]
    fn any_two_shapes_copy_alike_at_any_cut(from in shapes(), to in shapes(), cuts in vec(any::<Index>(), 0..4)) {
        let len = from.1.len().min(to.1.len());
        let mut source: Vec<_> = (0..from.0.extent()).map(|at| (at % 251) as u8 + 1).collect();
        let mut expected = vec![0; to.0.extent()];
        from.1.iter().zip(&to.1).for_each(|(&from, &to)| expected[to] = source[from]);
        let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(len + 1)).chain([0, len]).collect();
        cuts.sort_unstable();

        let (mut copied, mut framed) = (vec![0; expected.len()], vec![0; expected.len()]);
        let source = span_in(&mut source, &from.0);
        let (directly, by_frames) = (span_in(&mut copied, &to.0), span_in(&mut framed, &to.0));
        for cut in cuts.windows(2) {
            let (at, mut frame) = (cut[0], vec![0; cut[1] - cut[0]]);
            source.copy_into(at, frame.len(), &directly, at);
            // SAFETY: the frame has that length.
            unsafe { source.read(at, frame.len(), frame.as_mut_ptr()) };
            by_frames.write(at, frame[..].into());
        }
        prop_assert!(copied == expected && framed == expected);
    }

    #[test]
    fn a_shape_copies_onto_itself_in_another_buffer((layout, places) in shapes(), cut in any::<Index>()) {
        let mut source: Vec<_> = (0..layout.extent()).map(|at| (at % 251) as u8 + 1).collect();
        let (mut expected, mut copied) = (vec![0; source.len()], vec![0; source.len()]);
        places.iter().for_each(|&at| expected[at] = source[at]);
        let (from, to, cut) = (span_in(&mut source, &layout), span_in(&mut copied, &layout), cut.index(places.len() + 1));
        from.copy_into(0, cut, &to, 0);
        from.copy_into(cut, places.len() - cut, &to, cut);
        prop_assert!(copied == expected);
    }

    #[test]
    fn a_layout_is_refused_exactly_when_it_overflows(
        offset in huge(), block in huge(), dimensions in vec((huge(), huge()), 0..3),
    ) {
        let (mut len, mut extent) = (block as u128, offset as u128 + block as u128);
        for &(count, stride) in &dimensions {
            len = len.saturating_mul(count as u128);
            extent = extent.saturating_add(count.saturating_sub(1) as u128 * stride as u128);
        }
        let expected = usize::try_from(len).ok().zip(usize::try_from(if len == 0 { 0 } else { extent }).ok());
        let layout = Layout::strided(offset, block, &dimensions).ok();
        let expected = expected.filter(|&(len, _)| len <= Layout::MAX_LEN);
        prop_assert_eq!(layout.map(|layout| (layout.len(), layout.extent())), expected);
    }
}

#[test]
fn runs_that_bypass_the_caches_land_at_any_alignment() {
    const RUN: usize = 4096;
    let count = BEYOND_CACHES / RUN;
    let mut source: Vec<_> = (0..BEYOND_CACHES).map(|at| (at % 251) as u8 + 1).collect();
    // The gaps between the runs lead them through every fourth place in a line.
    let layout = Layout::strided(0, RUN, &[(count, RUN + 4)]).unwrap();
    let mut target = vec![0; layout.extent()];
    let from = span_in(&mut source, &Layout::contiguous(0, BEYOND_CACHES));
    from.copy_into(0, BEYOND_CACHES, &span_in(&mut target, &layout), 0);
    for (run, landed) in source.chunks(RUN).zip(target.chunks(RUN + 4)) {
        assert!(landed[..RUN] == *run && landed[RUN..].iter().all(|&byte| byte == 0));
    }
}
