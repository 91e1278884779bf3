//! loom models of the gate. loom fails a model if two threads reach the cell without an order between them.
#![allow(unsafe_code)]

use loom::{cell::UnsafeCell, sync::Arc, thread};

use super::{DUE, Key, MAIL};
use crate::os::{
    barrier::MODEL_HAS_HEAVY,
    sync::{AtomicU32, Ordering},
};

fn count(cell: &mut UnsafeCell<u32>) -> u32 {
    // SAFETY: loom checks that nothing else has the cell.
    cell.with_mut(|value| unsafe {
        *value += 1;
        *value
    })
}

fn owner_and_visitor(has_heavy_barrier: bool, entries: u32, visits: u32) {
    loom::model(move || {
        MODEL_HAS_HEAVY.set(has_heavy_barrier);
        let mut key = Key::new(UnsafeCell::new(0), has_heavy_barrier);
        let gate = key.gate().clone();
        let visitor = thread::spawn(move || (0..visits).filter_map(|_| gate.visit(count)).count() as u32);
        for _ in 0..entries {
            count(&mut key.enter().unwrap().0);
        }
        let admitted = visitor.join().unwrap();
        assert_eq!(key.gate().visit(count), Some(entries + admitted + 1));
    });
}

#[test]
fn owner_and_visitor_take_turns() {
    owner_and_visitor(true, 2, 1);
    owner_and_visitor(true, 1, 2);
}

#[test]
fn owner_and_visitor_take_turns_without_a_heavy_barrier() {
    owner_and_visitor(false, 2, 1);
    owner_and_visitor(false, 1, 2);
}

#[test]
fn a_warning_is_taken_once_whatever_the_visitor_does() {
    loom::model(|| {
        let mut key = Key::new(UnsafeCell::new(0), true);
        let gate = key.gate().clone();
        let service = thread::spawn(move || {
            gate.signal(DUE);
            gate.is_signalled(DUE).then(|| gate.visit(count));
        });
        let (mut inside, early) = key.enter().unwrap();
        count(&mut inside);
        drop(inside);
        service.join().unwrap();
        assert_eq!(early + key.enter().unwrap().1, DUE);
    });
}

#[test]
fn a_signal_brings_what_was_written_before_it() {
    loom::model(|| {
        let mut key = Key::new((), true);
        let (gate, message) = (key.gate().clone(), Arc::new(AtomicU32::new(0)));
        let written = message.clone();
        let sender = thread::spawn(move || {
            written.store(7, Ordering::Relaxed);
            gate.signal(MAIL);
        });
        let (mut inside, signals) = key.enter().unwrap();
        if (signals | inside.take_signals()) & MAIL != 0 {
            assert_eq!(message.load(Ordering::Relaxed), 7);
        }
        sender.join().unwrap();
    });
}
