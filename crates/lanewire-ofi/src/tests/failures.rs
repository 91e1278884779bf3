//! Peers that die, close or never were.

use std::{
    env,
    ffi::CStr,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use lanewire::Address;

use super::harness::*;
use crate::abi::*;

/// With this set, the test below is its own peer in another process.
const PEER_OF: &str = "LANEWIRE_TEST_PEER_OF";

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn a_killed_peer_gives_error_completions() {
    if let Ok(address) = env::var(PEER_OF) {
        let mut worker = lanewire::Context::builder().devices("lo").build().unwrap().worker().unwrap();
        let parent = worker.connect(&address.parse().unwrap()).unwrap();
        println!("\n{}", worker.address());
        worker.send(parent, 1, b"x").unwrap();
        return std::thread::sleep(TIMEOUT);
    }
    on_each_transport(|| {
        let node = Setup { counted: FI_SEND | FI_RECV, ..Setup::default() }.node();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--nocapture", "a_killed_peer_gives_error_completions"]).stdout(Stdio::piped());
        let address = Address::from_bytes(&node.name()).unwrap().to_string();
        let mut victim = KillOnDrop(command.env(PEER_OF, address).spawn().unwrap());
        let mut lines = BufReader::new(victim.0.stdout.take().unwrap()).lines();
        node.insert(&lines.find_map(|line| line.unwrap().parse::<Address>().ok()).unwrap().to_short());
        let (mut buffer, long) = ([0], pattern(8 << 20));
        node.receive(&mut buffer, 0, 1, 1);
        node.success(&node);

        node.receive(&mut buffer, 0, 1, 2);
        node.send(&long, 1, 3);
        drop(victim);
        let mut failed = [(); 2].map(|()| node.failure(&node)).map(|entry| (entry.op_context, entry.err));
        failed.sort_unstable();
        assert_eq!(failed, [(context(2), FI_ECONNRESET), (context(3), FI_ECONNRESET)]);

        assert_eq!(node.inject(b"x", 1), 0);
        let (entry, mut text) = (node.failure(&node), [0u8; 500]);
        assert_eq!((entry.op_context, entry.err, entry.flags), (NULL, FI_ECONNRESET, FI_TAGGED | FI_SEND));
        invoke!(node.queue, ops => strerror(entry.prov_errno, entry.err_data, &raw mut text, 500usize) as usize);
        let text = CStr::from_bytes_until_nul(&text).unwrap().to_str().unwrap();
        assert!(text.starts_with("worker ") && text.contains("lost"), "{text}");
        assert_eq!(node.counts(), (1, 3));
    });
}

#[test]
fn a_peer_that_is_gone_before_the_first_message_is_unreachable() {
    on_each_transport(|| {
        let (node, peer) = Setup::default().pair();
        drop(peer);
        assert_eq!(node.send_with(&[iov_of(b"x")], 1, FI_DELIVERY_COMPLETE, 1), 0);
        let entry = node.failure(&node);
        assert_eq!((entry.op_context, entry.err), (context(1), FI_EHOSTUNREACH));
    });
}

#[test]
fn an_inject_to_a_peer_that_is_gone_fails_and_the_peer_stays_failed() {
    on_each_transport(|| {
        let ((node, peer), other) = (Setup::default().pair(), Setup::default().node());
        let mut index = node.insert(&other.name());
        drop(peer);
        assert_eq!(node.inject(b"x", 1), 0);
        assert_eq!(node.failure(&node).err, FI_EHOSTUNREACH);

        // A new endpoint would dial again, and so not fail within the call.
        assert_eq!(invoke!(node.vector, ops => remove(&raw mut index, 1usize, 0u64) as i32), 0);
        assert_eq!(node.try_inject(b"x", 1), 0);
        assert_eq!(node.failure(&node).err, FI_EHOSTUNREACH);
    });
}

#[test]
fn closing_delivers_what_was_injected_and_ends_what_waits_for_it() {
    on_each_transport(|| {
        let ((sender, receiver), mut buffers, long) = (Setup::default().pair(), [[0]; 2], pattern(8 << 20));
        receiver.receive(&mut buffers[0], 0, 1, 1);
        receiver.receive(&mut buffers[1], 0, 1, 2);
        assert_eq!(sender.inject(b"x", 1), 0);
        sender.send(&long, 2, 1);
        drop(sender);
        assert_eq!((receiver.success(&receiver).op_context, buffers[0]), (context(1), *b"x"));
        assert_eq!(receiver.failure(&receiver).err, FI_ESHUTDOWN);
    });
}
