//! Layouts on either side of accesses and messages, and tables of pages.

use lanewire::{ErrorKind, Layout, Part, Remote};

use super::fixture::{Kind, assert_untouched, contents, with_region};
use crate::support::{
    KIB, MIB, Pair, Random, Side, Transport, assert_mentions, assert_pattern, failure, pattern,
};

on_every_transport!(
    any_two_layouts_meet_in_puts_and_gets,
    any_two_layouts_meet_in_messages,
    a_table_of_pages_spans_regions,
    many_long_tables_can_be_under_way,
    layouts_that_do_not_fit_are_refused,
);

/// A layout, and the position of each of its bytes.
type Shape = (Layout, Vec<usize>);

/// Three shapes of `4 * rows * block` bytes each, which lie within three times as many.
fn shapes(rows: usize, block: usize) -> [Shape; 3] {
    let (len, count) = (4 * rows * block, 4 * rows);
    let places = |starts: &[usize]| starts.iter().flat_map(|&start| start..start + block).collect();
    let transposed: Vec<_> =
        (0..count).map(|at| 1 + at % 4 * 2 * rows * block + at / 4 * (block + 1)).collect();
    let backwards: Vec<_> = (0..count).rev().map(|at| 2 * at * block).collect();
    [
        (Layout::contiguous(5, len), (5..5 + len).collect()),
        (
            Layout::strided(1, block, &[(4, 2 * rows * block), (rows, block + 1)]).unwrap(),
            places(&transposed),
        ),
        (Layout::blocks(backwards.iter().map(|&start| (start, block))).unwrap(), places(&backwards)),
    ]
}

/// Calls `test(from, to, source, expected)` for each pair of shapes, at sizes that travel in different ways.
fn for_each_pair(mut test: impl FnMut(&Layout, &Layout, &[u8], &[u8])) {
    for (rows, block) in [(2, 3), (3000, 7), (25, 3001)] {
        let (shapes, source) = (shapes(rows, block), pattern(block as u64, 12 * rows * block));
        for (from, to) in shapes.iter().flat_map(|from| shapes.iter().map(move |to| (from, to))) {
            let mut expected = vec![0; source.len()];
            from.1.iter().zip(&to.1).for_each(|(&from, &to)| expected[to] = source[from]);
            test(&from.0, &to.0, &source, &expected);
        }
    }
}

fn any_two_layouts_meet_in_puts_and_gets(transport: Transport) {
    with_region(transport, MIB, |target| {
        let (peer, key) = (target.peer, target.key);
        let remote = |far: &Layout, near: &Layout| {
            Remote::laid_out(peer, key, far.clone()).unwrap().local(near.clone())
        };
        for_each_pair(|from, to, source, expected| {
            target.region.write(0, &vec![0u8; source.len()]).unwrap();
            target.put(&remote(to, from), source.to_vec()).unwrap();
            assert!(target.bytes(0, source.len()) == expected);
            target.region.write(0, source).unwrap();
            assert!(target.get(&remote(from, to), source.len()).unwrap() == expected);
        });
    });
}

fn any_two_layouts_meet_in_messages(transport: Transport) {
    let mut pair = Pair::new(transport);
    let peer = pair.to_receiver;
    for_each_pair(|from, to, source, expected| {
        let receive = pair.receiver().start_recv_laid_out(1, vec![0u8; source.len()], to);
        pair.sender().send_laid_out(peer, 1, source, from).unwrap();
        let (status, buffer) = pair.finish(Side::Receiver, receive).unwrap();
        assert!(status.len() == from.len() && buffer == expected);

        let (send, mut buffer) =
            (pair.sender().start_send_laid_out(peer, 2, source.to_vec(), from), vec![0u8; source.len()]);
        pair.settle();
        pair.receiver().recv_laid_out(2, &mut buffer, to).unwrap();
        assert!(buffer == expected);
        pair.expect_sent([send]);
    });
}

fn a_table_of_pages_spans_regions(transport: Transport) {
    const PAGE: usize = 4 * KIB;
    const PAGES: usize = 300;
    with_region(transport, 8, |target| {
        let far =
            [target.kind, Kind::Allocated, target.kind].map(|kind| target.another_region(kind, PAGES * PAGE));
        let near = [(); 2].map(|()| target.local_region(PAGES * PAGE));
        let mut random = Random(1);
        let places: Vec<_> = (0..PAGES).map(|page| (random.below(3), page * 7 % PAGES * PAGE)).collect();
        let remote =
            Remote::pages(target.peer, places.iter().map(|&(at, offset)| (far[at].1, offset, PAGE))).unwrap();
        let bytes = pattern(1, PAGES * PAGE);
        target.put(&remote, bytes.clone()).unwrap();
        let part = Part::pages((0..PAGES).map(|page| (&near[page % 2], page * PAGE, PAGE))).unwrap();
        target.finish(|worker| worker.start_get_into(&remote, part)).unwrap();

        let (far, near) =
            (far.map(|(region, _)| contents::<u8>(&region)), near.map(|region| contents::<u8>(&region)));
        for (page, (&(at, offset), bytes)) in places.iter().zip(bytes.chunks(PAGE)).enumerate() {
            assert!(&far[at][offset..][..PAGE] == bytes && &near[page % 2][page * PAGE..][..PAGE] == bytes);
        }
        target.put(&Remote::pages(target.peer, []).unwrap(), Vec::new()).unwrap();
    });
}

fn many_long_tables_can_be_under_way(transport: Transport) {
    const BLOCKS: usize = 6000;
    with_region(transport, 64 * BLOCKS, |target| {
        let remote =
            Remote::pages(target.peer, (0..BLOCKS).map(|block| (target.key, 64 * block, 32))).unwrap();
        let puts: Vec<_> =
            (0..20).map(|_| target.worker().start_put(&remote, pattern(1, 32 * BLOCKS))).collect();
        target.pair.expect_sent(puts);
        let gets: Vec<_> =
            (0..20).map(|_| target.worker().start_get(&remote, vec![0u8; 32 * BLOCKS])).collect();
        for get in gets {
            assert_pattern(&target.pair.finish(Side::Sender, get).unwrap().1, 1, 32 * BLOCKS);
        }
    });
}

fn layouts_that_do_not_fit_are_refused(transport: Transport) {
    with_region(transport, 64, |target| {
        let (peer, key, column) = (target.peer, target.key, Layout::strided(0, 4, &[(4, 16)]).unwrap());
        let far = Remote::laid_out(peer, key, column.clone()).unwrap();
        assert_mentions(failure(target.put(&far, pattern(1, 17)), ErrorKind::InvalidInput), &["17", "16"]);
        let near = target.at(0).local(column.clone());
        assert_mentions(failure(target.get(&near, 51), ErrorKind::InvalidInput), &["52", "51"]);
        failure(target.worker().send_laid_out(peer, 1, &[0u8; 51], &column), ErrorKind::InvalidInput);
        failure(Remote::pages(peer, std::iter::repeat((key, 0, 1))), ErrorKind::InvalidInput);
        assert_untouched(&target.region);

        let send = target.pair.start_send(1, 1, 17);
        failure(target.pair.receiver().recv_laid_out(1, &mut [0u8; 64], &column), ErrorKind::Truncated);
        target.pair.expect_sent([send]);
    });
}
