//! Both queues against plain lists that are searched from the front.

use proptest::{collection::vec, prelude::*, sample::Index};

use super::{Arrival, Posted, Unmatched};
use crate::{
    message::{Endpoint, Pattern, Status},
    os::seeded,
    protocol::{
        ops::{OpRef, Ops, Phase},
        receive::Body,
    },
};

/// Few tags and sources, so that many entries match alike; more masks than there are indexes.
fn statuses() -> impl Strategy<Value = Status> {
    (0..32u64, 0..3usize, 0..2u32).prop_map(|(tag, source, channel)| Status {
        tag: tag.rotate_right(2),
        channel,
        ..Status::of(Endpoint::new(source, source as u32), 0)
    })
}

fn patterns() -> impl Strategy<Value = Pattern> {
    let masks =
        prop_oneof![3 => Just(u64::MAX), 1 => Just(0), 3 => (0..32u64).prop_map(|bits| bits.rotate_right(2))];
    (statuses(), masks, any::<bool>()).prop_map(|(status, mask, is_any)| Pattern {
        tag: status.tag,
        mask,
        source: if is_any { Endpoint::ANY } else { status.source },
        channel: status.channel,
    })
}

fn matches(pattern: &Pattern, status: &Status) -> bool {
    pattern.tag & pattern.mask == status.tag & pattern.mask
        && pattern.channel == status.channel
        && [Endpoint::ANY, status.source].contains(&pattern.source)
}

/// Runs of steps. Each run has its own share of pushes, so that the queues grow deep and drain again.
fn scripts() -> impl Strategy<Value = Vec<(Action, Pattern, Status, Index)>> {
    let step = (0..10u8, 0..6u8, patterns(), statuses(), any::<Index>());
    vec((0..=10u8, vec(step, 0..300)), 1..6).prop_map(|runs| {
        let steps = runs.into_iter().flat_map(|(share, run)| run.into_iter().map(move |step| (share, step)));
        let action = |is_push, choice| match choice {
            _ if is_push => Action::Push,
            0 => Action::Restore,
            1 => Action::Remove,
            _ => Action::Match,
        };
        steps
            .map(|(share, (roll, choice, pattern, status, index))| {
                (action(roll < share, choice), pattern, status, index)
            })
            .collect()
    })
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Push,
    Match,
    Remove,
    Restore,
}

fn arrival(order: u64, status: Status) -> Arrival {
    Arrival { order, status, body: Body::Transfer(order), is_charged: false }
}

fn post(posted: &mut Posted, ops: &mut Ops, pattern: Pattern, order: u64) -> OpRef {
    let at = ops.reserve();
    let op = ops.open_at(at, Phase::Posted);
    (op.pattern, op.order) = (pattern, order);
    posted.push(&mut ops.table, at);
    at
}

fn pick<T>(list: &mut Vec<T>, index: Index) -> Option<T> {
    (!list.is_empty()).then(|| list.remove(index.index(list.len())))
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_message_takes_the_oldest_receive_that_it_matches(script in scripts()) {
        let (mut posted, mut ops) = (Posted::default(), Ops::default());
        let (mut list, mut matched) = (Vec::<(u64, Pattern, OpRef)>::new(), Vec::new());
        for (order, (action, pattern, status, index)) in (0u64..).zip(script) {
            match action {
                Action::Push => {
                    let name = post(&mut posted, &mut ops, pattern, order);
                    list.push((order, pattern, name));
                }
                Action::Match => {
                    let oldest = list.iter().position(|(_, pattern, _)| matches(pattern, &status));
                    let oldest = oldest.map(|at| list.remove(at));
                    let (table, first) = (&mut ops.table, (!posted.is_indexed()).then(|| posted.oldest()).flatten());
                    let at_hand = first.filter(|&first| table[first].pattern.matches(&status));
                    at_hand.inspect(|&first| posted.take_oldest(table, first));
                    let at_hand = at_hand.or_else(|| posted.take_indexed_if(table, &status, |op| op.order % 2 == 0));
                    prop_assert_eq!(at_hand.or_else(|| posted.take(table, &status)), oldest.map(|(.., name)| name));
                    matched.extend(oldest);
                }
                Action::Remove => {
                    if let Some((.., name)) = pick(&mut list, index) {
                        posted.remove(&mut ops.table, name);
                        ops[name].phase = Phase::Done;
                        ops.collect(name).unwrap();
                    }
                }
                Action::Restore => {
                    if let Some((order, pattern, name)) = pick(&mut matched, index) {
                        posted.restore(&mut ops.table, name);
                        list.insert(list.partition_point(|entry| entry.0 < order), (order, pattern, name));
                    }
                }
            }
            prop_assert_eq!((posted.len(), posted.is_empty()), (list.len(), list.is_empty()));
        }
    }

    #[test]
    fn a_receive_finds_the_oldest_message_that_it_matches(script in scripts()) {
        let (mut unmatched, mut list, mut taken) = (Unmatched::default(), Vec::<(u64, Status)>::new(), Vec::new());
        for (order, (action, pattern, status, index)) in (0u64..).zip(script) {
            match action {
                Action::Push => {
                    unmatched.push(arrival(order, status));
                    list.push((order, status));
                }
                Action::Match => {
                    let oldest = list.iter().position(|(_, status)| matches(&pattern, status));
                    let oldest = oldest.map(|at| list.remove(at));
                    let found = unmatched.find(&pattern).map(|position| unmatched.take(position));
                    prop_assert_eq!(found.map(|found| (found.order, found.status)), oldest);
                    taken.extend(oldest);
                }
                Action::Remove => {
                    if let Some((order, status)) = pick(&mut list, index) {
                        let position = unmatched.position_of(order).unwrap();
                        prop_assert_eq!(unmatched.take(position).status, status);
                        prop_assert_eq!(unmatched.position_of(order), None);
                    }
                }
                Action::Restore => {
                    if let Some((order, status)) = pick(&mut taken, index) {
                        unmatched.restore(arrival(order, status));
                        list.insert(list.partition_point(|entry| entry.0 < order), (order, status));
                    }
                }
            }
            prop_assert_eq!((unmatched.len(), unmatched.is_empty()), (list.len(), list.is_empty()));
            let has_any = list.iter().any(|(_, other)| other.source == status.source);
            prop_assert_eq!(unmatched.sent_by(status.source).next().is_some(), has_any);
        }
    }
}

#[test]
fn a_deep_queue_keeps_its_order_while_it_is_compacted() {
    const DEPTH: u64 = 200_000;
    const TAGS: u64 = 1000;
    let (mut unmatched, source) = (Unmatched::default(), Endpoint::new(0, 0));
    (0..DEPTH).for_each(|order| {
        unmatched.push(arrival(order, Status { tag: order % TAGS, ..Status::of(source, 0) }))
    });
    for tag in (0..TAGS).rev() {
        let pattern = Pattern { tag, mask: u64::MAX, source, channel: 0 };
        let orders = std::iter::from_fn(|| unmatched.find(&pattern).map(|at| unmatched.take(at).order));
        assert!(orders.eq((tag..DEPTH).step_by(TAGS as usize)), "tag {tag}");
    }
    assert!(unmatched.is_empty());
}

#[test]
fn deep_receives_keep_their_order_while_their_table_grows() {
    const DEPTH: usize = 30_000;
    const TAGS: usize = 10_000;
    let (mut posted, mut ops, source) = (Posted::default(), Ops::default(), Endpoint::new(0, 0));
    for receive in 0..DEPTH {
        let pattern = Pattern { tag: (receive % TAGS) as u64, mask: u64::MAX, source, channel: 0 };
        post(&mut posted, &mut ops, pattern, receive as u64);
    }
    for tag in (0..TAGS).rev() {
        let status = Status { tag: tag as u64, ..Status::of(source, 0) };
        let take = || posted.take(&mut ops.table, &status).map(|at| ops[at].order as usize);
        assert!(std::iter::from_fn(take).eq((tag..DEPTH).step_by(TAGS)), "tag {tag}");
    }
    assert!(posted.is_empty() && !posted.is_indexed());
}
