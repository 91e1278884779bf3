//! What is offered, what is refused, and the lives of objects.

use std::ptr;

use super::harness::*;
use crate::{abi::*, boundary};

#[test]
fn the_answer_has_what_was_asked_for_and_no_other_primary_capability() {
    let mut hints = Hints { caps: FI_TAGGED | FI_SEND, ..Hints::default() };
    (hints.domain.threading, hints.domain.av_type, hints.transmit.op_flags) =
        (FI_THREAD_DOMAIN, FI_AV_MAP, FI_COMPLETION);
    let info = hints.ask(0).unwrap();
    let (domain, transmit, fabric) = unsafe { (*info.domain_attr, *info.tx_attr, *info.fabric_attr) };
    assert_eq!(info.caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
    assert_eq!((domain.threading, domain.av_type, domain.mr_mode), (FI_THREAD_DOMAIN, FI_AV_MAP, 0));
    assert!(transmit.op_flags == FI_COMPLETION && fabric.prov_name.is_null() && info.next.is_null());
}

#[test]
fn hints_that_cannot_be_met_find_nothing() {
    let changes: [fn(&mut Hints); 8] = [
        |hints| hints.caps = FI_MSG | FI_MULTICAST,
        |hints| hints.caps = FI_RMA | FI_FENCE,
        |hints| (hints.caps, hints.domain.mr_mode) = (FI_RMA, 0),
        |hints| hints.endpoint.r#type = 1,
        |hints| hints.domain.data_progress = FI_PROGRESS_AUTO,
        |hints| hints.domain.cq_data_size = 9,
        |hints| hints.transmit.msg_order = 1,
        |hints| hints.transmit.op_flags = FI_COMMIT_COMPLETE,
    ];
    for (at, change) in changes.iter().enumerate() {
        let mut hints = Hints::everything();
        change(&mut hints);
        assert_eq!(hints.ask(0).err(), Some(error(FI_ENODATA)), "change {at}");
    }
    assert_eq!(
        Hints::everything().ask(1 << 59).err(),
        Some(error(FI_ENODATA)),
        "a layering provider's question"
    );
}

#[test]
fn what_is_not_offered_gets_its_error() {
    let ((node, _peer), mut out) = (Setup::default().pair(), NULL);
    let mut in_a_wait_set = fi_cq_attr { wait_obj: 2, ..Default::default() };
    let mut shared = fi_av_attr { name: c"shared".as_ptr().cast_mut(), ..Default::default() };
    let codes = [
        invoke!(node.fabric, ops => passive_ep(NULL, &raw mut out, NULL) as i32),
        invoke!(node.domain, ops => scalable_ep(NULL, &raw mut out, NULL) as i32),
        invoke!(node.domain, ops => cq_open(&raw mut in_a_wait_set, &raw mut out, NULL) as i32),
        invoke!(node.domain, ops => av_open(&raw mut shared, &raw mut out, NULL) as i32),
        invoke!(node.endpoint, cm => connect(NULL, NULL, 0usize) as i32),
        invoke!(node.endpoint, collective => barrier(0u64, NULL)),
    ];
    assert_eq!((codes, out), ([error(FI_ENOSYS); 6], NULL));
    assert_eq!(node.send_with(&[], 1, FI_FENCE, 1), error(FI_EBADFLAGS));
    assert_eq!(node.receive_with(&[], 1, FI_MULTI_RECV, 1), error(FI_EBADFLAGS));
    assert_eq!(invoke!(node.endpoint, ops => setopt(0, 4, &1usize, 8usize) as i32), error(FI_ENOPROTOOPT));
    node.assert_quiet();
}

#[test]
fn an_endpoint_works_only_once_it_is_bound_and_enabled() {
    let (node, other) = (Setup::default().unbound_node(), Setup::default().node());
    assert_eq!(node.inject(b"x", 1), error(FI_EOPBADSTATE));
    assert_eq!(control(node.endpoint, FI_ENABLE, NULL), error(FI_ENOAV));
    assert_eq!(bind(node.endpoint, other.vector, 0), error(FI_EDOMAIN));
    assert_eq!((bind(node.endpoint, node.vector, 0), bind(node.endpoint, node.queue, FI_SEND)), (0, 0));
    assert_eq!(bind(node.endpoint, node.queue, FI_SEND | FI_RECV), error(FI_EINVAL));
    assert_eq!(control(node.endpoint, FI_ENABLE, NULL), error(FI_ENOCQ));
    assert_eq!((bind(node.endpoint, node.queue, FI_RECV), control(node.endpoint, FI_ENABLE, NULL)), (0, 0));
    assert_eq!(bind(node.endpoint, node.counter, FI_SEND), error(FI_EOPBADSTATE));
    assert_eq!(
        [close(node.queue), close(node.vector), close(node.domain), close(node.fabric)],
        [error(FI_EBUSY); 4]
    );
}

#[test]
fn a_removed_address_is_used_again_for_another_peer() {
    let ((sender, old), new) = (Setup::default().pair(), Setup::default().node());
    assert_eq!(sender.inject(b"o", 1), 0);
    assert_eq!(invoke!(sender.vector, ops => remove(&0u64, 1usize, 0u64) as i32), 0);
    assert_eq!(sender.inject(b"-", 1), error(FI_EINVAL));
    assert_eq!((sender.insert(&new.name()), sender.inject(b"n", 1)), (0, 0));
    for (receiver, expected) in [(&old, b"o"), (&new, b"n")] {
        let mut buffer = [0];
        receiver.receive(&mut buffer, FI_ADDR_UNSPEC, 1, 1);
        receiver.success(&sender);
        assert_eq!(&buffer, expected);
    }
}

#[test]
fn names_survive_look_up_and_text_and_damaged_ones_are_refused() {
    let node = Setup::default().node();
    let (names, mut addresses, mut errors) = ([[0xff; 64], node.name()], [7u64; 2], [7i32; 2]);
    let inserted = invoke!(node.vector, ops => insert(&names, 2usize, &raw mut addresses, FI_SYNC_ERR, &raw mut errors) as i32);
    assert_eq!((inserted, addresses, errors), (1, [FI_ADDR_NOTAVAIL, 0], [FI_EINVAL, 0]));

    let (mut text, mut len, mut address) = ([0u8; 200], 200usize, 0u64);
    invoke!(node.vector, ops => straddr(&names[1], &raw mut text, &raw mut len) as usize);
    assert_eq!(invoke!(node.vector, ops => insertsvc(&text, NULL, &raw mut address, 0u64, NULL) as i32), 1);
    let mut name = [0u8; 64];
    assert_eq!(invoke!(node.vector, ops => lookup(address, &raw mut name, &raw mut len) as i32), 0);
    assert_eq!((address, name, len), (1, names[1], 64));

    len = 0;
    let code = invoke!(node.endpoint, cm => getname(ptr::null_mut::<u8>(), &raw mut len) as i32);
    assert_eq!((code, len), (error(FI_ETOOSMALL), 64));
}

#[test]
fn a_panic_becomes_an_error() {
    assert_eq!(boundary::status(|| panic!("as this test intends")), -FI_EOTHER);
}
