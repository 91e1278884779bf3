//! Tagged and untagged messages.

use super::harness::*;
use crate::{abi::*, info::INJECT_SIZE};

#[test]
fn every_size_arrives_with_its_tag_data_and_source() {
    on_each_transport(|| {
        let (sender, receiver) = Setup::default().pair();
        for len in [0, 1, 4097, 70_000, 3 << 20] {
            let (bytes, mut buffer) = (pattern(len), vec![0; len + 1]);
            let (start, tag) = (buffer.as_mut_ptr(), 0xabcd_0000_0000_0012u64);
            let posted = invoke!(receiver.endpoint, tagged => recv(start, len + 1, NULL, FI_ADDR_UNSPEC, tag & !0xff, 0xffu64, context(1)));
            let sent = invoke!(sender.endpoint, tagged => senddata(bytes.as_ptr(), len, NULL, u64::MAX, 0u64, tag, context(2)));
            assert_eq!((posted, sent), (0, 0));
            let (entry, source) = receiver.next(&sender).unwrap();
            assert_eq!(
                (entry.op_context, entry.len, entry.tag, entry.data, source),
                (context(1), len, tag, u64::MAX, 0)
            );
            assert_eq!(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
            assert_eq!(buffer[..len], bytes);
            let entry = sender.success(&receiver);
            assert_eq!((entry.op_context, entry.flags), (context(2), FI_TAGGED | FI_SEND));
        }
    });
}

#[test]
fn lists_are_gathered_and_scattered() {
    let ((sender, receiver), bytes) = (Setup::default().pair(), pattern(100_000));
    let (mut head, mut tail) = ([0; 7], vec![0; 100_000]);
    assert_eq!(receiver.receive_with(&[iov_of_mut(&mut head), iov_of_mut(&mut tail)], 1, 0, 1), 0);
    assert_eq!(sender.send_with(&[iov_of(&bytes[..50]), iov_of(&[]), iov_of(&bytes[50..])], 1, 0, 2), 0);
    assert_eq!(receiver.success(&sender).len, bytes.len());
    assert_eq!([&head, &tail[..bytes.len() - 7]].concat(), bytes);
    assert_eq!(sender.send_with(&[iov_of(&bytes); 9], 1, 0, 2), error(FI_EINVAL));
}

#[test]
fn a_directed_receive_takes_only_its_source() {
    let ((first, receiver), second) = (Setup::default().pair(), Setup::default().node());
    second.insert(&receiver.name());
    let (mut directed, mut open) = ([0], [0]);
    assert_eq!(second.inject(&[2], 5), 0);
    receiver.receive(&mut directed, 0, 5, 1);
    receiver.receive(&mut open, FI_ADDR_UNSPEC, 5, 2);
    let (entry, source) = receiver.next(&second).unwrap();
    assert_eq!((entry.op_context, source), (context(2), FI_ADDR_NOTAVAIL));
    assert_eq!(first.inject(&[1], 5), 0);
    assert_eq!(receiver.success(&first).op_context, context(1));
    assert_eq!((directed, open), ([1], [2]));

    // A sender is known by its address even if this side has never used that.
    let address = receiver.insert(&second.name());
    assert_eq!(second.inject(&[3], 5), 0);
    receiver.receive(&mut open, FI_ADDR_UNSPEC, 5, 3);
    assert_eq!(receiver.next(&second).unwrap().1, address);
}

#[test]
fn injected_bytes_are_free_at_once_and_get_no_entry() {
    on_each_transport(|| {
        let (sender, receiver) = Setup { counted: FI_SEND, ..Setup::default() }.pair();
        let mut bytes = vec![1; INJECT_SIZE];
        assert_eq!(sender.inject(&bytes, 1), 0);
        bytes.fill(2);
        assert_eq!(sender.send_with(&[iov_of(&bytes)], 1, FI_INJECT | FI_MATCH_COMPLETE, 9), 0);
        bytes.fill(3);
        for expected in [1, 2] {
            receiver.receive(&mut bytes, 0, 1, 1);
            receiver.success(&sender);
            assert_eq!(bytes, [expected; INJECT_SIZE]);
        }
        assert_eq!(sender.success(&receiver).op_context, context(9));
        assert_eq!(sender.counts(), (2, 0));
        assert_eq!(sender.inject(&[0; INJECT_SIZE + 1], 1), error(FI_EMSGSIZE));
    });
}

#[test]
fn only_a_matched_level_waits_for_the_receive() {
    on_each_transport(|| {
        let (sender, receiver) = Setup::default().pair();
        assert_eq!(sender.send_with(&[iov_of(b"m")], 1, FI_MATCH_COMPLETE, 1), 0);
        for (number, level) in [(2, FI_INJECT_COMPLETE), (3, FI_TRANSMIT_COMPLETE), (4, FI_DELIVERY_COMPLETE)]
        {
            assert_eq!(sender.send_with(&[iov_of(b"x")], 2, level, number), 0);
            assert_eq!(sender.success(&receiver).op_context, context(number));
        }
        sender.assert_quiet();
        let mut buffer = [0];
        receiver.receive(&mut buffer, 0, 1, 5);
        assert_eq!(sender.success(&receiver).op_context, context(1));
        assert_eq!((receiver.success(&sender).op_context, &buffer), (context(5), b"m"));
    });
}

#[test]
fn selective_completion_reports_only_what_asks_or_fails() {
    let setup = Setup { queue_flags: FI_SELECTIVE_COMPLETION, counted: FI_RECV, ..Setup::default() };
    let ((sender, receiver), mut buffers) = (setup.pair(), [[0; 2]; 2]);
    buffers.iter_mut().for_each(|buffer| receiver.receive(buffer, 0, 1, 7));
    sender.send(b"ab", 1, 1);
    assert_eq!(sender.send_with(&[iov_of(b"cde")], 1, FI_COMPLETION | FI_REMOTE_CQ_DATA, 2), 0);
    assert_eq!(sender.success(&receiver).op_context, context(2));
    let entry = receiver.failure(&sender);
    assert_eq!((entry.err, entry.len, entry.olen, entry.tag, entry.data), (FI_ETRUNC, 2, 1, 1, 77));
    assert_eq!((buffers, receiver.counts()), ([*b"ab", *b"cd"], (1, 1)));
    sender.assert_quiet();
    receiver.assert_quiet();
}

/// Peeks until the message is there.
fn peek(receiver: &Node, sender: &Node, tag: u64, flags: u64, number: usize) -> fi_cq_tagged_entry {
    let start = std::time::Instant::now();
    loop {
        assert!(start.elapsed() < TIMEOUT && receiver.receive_with(&[], tag, FI_PEEK | flags, number) == 0);
        match receiver.next(sender) {
            Ok((entry, _)) => return entry,
            Err(_) => assert_eq!(receiver.failure(sender).err, FI_ENOMSG),
        }
    }
}

#[test]
fn messages_can_be_peeked_claimed_and_discarded() {
    on_each_transport(|| {
        let ((sender, receiver), long) = (Setup::default().pair(), pattern(1 << 20));
        for bytes in [&long[..], &long[..2], &long[..3], &long[..4]] {
            assert_eq!(sender.send_with(&[iov_of(bytes)], 1, FI_REMOTE_CQ_DATA, 1), 0);
        }
        let seen = peek(&receiver, &sender, 1, 0, 2);
        assert_eq!((seen.op_context, seen.len, seen.data), (context(2), long.len(), 77));
        assert_eq!(peek(&receiver, &sender, 1, FI_CLAIM, 3).len, long.len());
        assert_eq!(peek(&receiver, &sender, 1, FI_DISCARD, 4).len, 2);
        assert_eq!(peek(&receiver, &sender, 1, FI_CLAIM, 5).len, 3);
        assert_eq!(receiver.receive_with(&[], 1, FI_CLAIM | FI_DISCARD, 5), 0);
        assert_eq!(receiver.success(&sender).op_context, context(5));
        assert_eq!(receiver.receive_with(&[], 1, FI_CLAIM, 5), error(FI_EINVAL));
        let mut buffer = vec![0; long.len()];
        receiver.receive(&mut buffer, 0, 1, 6);
        assert_eq!(receiver.success(&sender).len, 4);
        assert_eq!(receiver.receive_with(&[iov_of_mut(&mut buffer)], 1, FI_CLAIM, 3), 0);
        assert_eq!((receiver.success(&sender).op_context, &buffer), (context(3), &long));
    });
}

fn post_untagged(node: &Node, buffer: &mut [u8], flags: u64, number: usize) {
    let iovs = [iov_of_mut(buffer)];
    let call = fi_msg {
        msg_iov: iovs.as_ptr(),
        iov_count: 1,
        addr: FI_ADDR_UNSPEC,
        context: context(number),
        ..Default::default()
    };
    assert_eq!(invoke!(node.endpoint, msg => recvmsg(&call, flags)), 0);
}

#[test]
fn a_multi_receive_packs_messages_and_keeps_its_turn() {
    on_each_transport(|| {
        let (sender, receiver) = Setup::default().pair();
        let set = invoke!(receiver.endpoint, ops => setopt(FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &3usize, 8usize) as i32);
        let (mut first, mut second, mut single) = ([0; 8], [0; 8], [0; 8]);
        post_untagged(&receiver, &mut first, FI_MULTI_RECV, 1);
        post_untagged(&receiver, &mut second, FI_MULTI_RECV, 2);
        post_untagged(&receiver, &mut single, 0, 3);
        assert_eq!((set, sender.inject(b"tagged", 0)), (0, 0));
        for text in ["abc", "def", "gh", "ijklmno"] {
            assert_eq!(invoke!(sender.endpoint, msg => inject(text.as_ptr(), text.len(), 0u64)), 0);
        }
        let message = FI_MSG | FI_RECV;
        for (number, flags, start, len) in [
            (1, message, first.as_ptr(), 3),
            (1, message | FI_MULTI_RECV, first[3..].as_ptr(), 3),
            (2, message, second.as_ptr(), 2),
            (2, FI_MULTI_RECV, std::ptr::null(), 0),
            (3, message, single.as_ptr(), 7),
        ] {
            let entry = receiver.success(&sender);
            assert_eq!(
                (entry.op_context, entry.flags, entry.buf.cast_const(), entry.len),
                (context(number), flags, start, len)
            );
        }
        assert_eq!([first, second, single], [*b"abcdef\0\0", *b"gh\0\0\0\0\0\0", *b"ijklmno\0"]);
    });
}

#[test]
fn a_multi_receive_is_released_only_after_its_long_messages() {
    on_each_transport(|| {
        let ((sender, receiver), long) = (Setup::default().pair(), pattern(2 << 20));
        let mut buffer = vec![0; long.len() + 1];
        post_untagged(&receiver, &mut buffer, FI_MULTI_RECV, 1);
        // The first message leaves too little room for a second.
        assert_eq!(invoke!(sender.endpoint, msg => send(long.as_ptr(), long.len(), NULL, 0u64, NULL)), 0);
        assert_eq!(receiver.success(&sender).flags, FI_MSG | FI_RECV | FI_MULTI_RECV);
        assert_eq!(buffer[..long.len()], long);

        buffer = vec![0; long.len() + 100];
        post_untagged(&receiver, &mut buffer, FI_MULTI_RECV, 2);
        for len in [long.len(), 100] {
            assert_eq!(invoke!(sender.endpoint, msg => send(long.as_ptr(), len, NULL, 0u64, NULL)), 0);
        }
        assert_eq!([(); 2].map(|()| receiver.success(&sender).flags & FI_MULTI_RECV), [0, FI_MULTI_RECV]);
        assert_eq!(buffer, [&long[..], &long[..100]].concat());
    });
}

#[test]
fn cancelled_receives_say_so_and_lose_no_message() {
    let ((sender, receiver), mut buffer, mut shared) = (Setup::default().pair(), [0], [0; 99]);
    receiver.receive(&mut buffer, 0, 1, 1);
    post_untagged(&receiver, &mut shared, FI_MULTI_RECV, 2);
    for (number, flags) in [(1, FI_TAGGED | FI_RECV), (2, FI_MSG | FI_RECV | FI_MULTI_RECV)] {
        assert_eq!(invoke!(receiver.endpoint, ops => cancel(context(number))), 0);
        let entry = receiver.failure(&sender);
        assert_eq!((entry.op_context, entry.err, entry.flags), (context(number), FI_ECANCELED, flags));
    }
    assert_eq!((invoke!(receiver.endpoint, ops => cancel(context(1))), sender.inject(&[9], 1)), (0, 0));
    receiver.receive(&mut buffer, 0, 1, 3);
    assert_eq!((receiver.success(&sender).op_context, buffer), (context(3), [9]));
}

#[test]
fn each_format_writes_entries_of_its_own_size() {
    for (format, words) in
        [(FI_CQ_FORMAT_CONTEXT, 1), (FI_CQ_FORMAT_MSG, 3), (FI_CQ_FORMAT_DATA, 5), (FI_CQ_FORMAT_TAGGED, 6)]
    {
        let (sender, _receiver) = Setup { format, ..Setup::default() }.pair();
        assert_eq!(sender.inject(b"it connects", 1), 0);
        // Far more than the queue was opened for.
        (1..=100).for_each(|number| assert_eq!(sender.send_with(&[iov_of(b"x")], 1, FI_INJECT, number), 0));
        let mut buffer = vec![u64::MAX; 100 * words + 1];
        assert_eq!(invoke!(sender.queue, ops => read(buffer.as_mut_ptr(), 100usize)), 100);
        assert!(buffer.iter().step_by(words).copied().eq((1..=100).chain([u64::MAX])));
    }
}
