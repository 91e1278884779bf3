//! A program that calls `exit` with its endpoint open.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use lanewire::{Address, Filter};

use super::harness::*;

/// With this set, the test below is its own peer in another process.
const SENDS_TO: &str = "LANEWIRE_TEST_SENDS_TO";
const COUNT: u64 = 2000;

#[test]
fn injected_messages_arrive() {
    if let Ok(address) = env::var(SENDS_TO) {
        use_transports("shm,tcp");
        let (node, mut buffer, long) = (Setup::default().node(), [0], pattern(8 << 20));
        node.insert(&address.parse::<Address>().unwrap().to_short());
        node.send_with(&[iov_of(b"")], 3, crate::abi::FI_DELIVERY_COMPLETE, 1);
        node.success(&node);
        // Neither ever completes.
        node.receive(&mut buffer, 0, 9, 2);
        node.send(&long, 2, 3);
        (0..COUNT).for_each(|number| assert_eq!(node.inject(&number.to_ne_bytes().repeat(16), 1), 0));
        println!("\nsent");
        unsafe { libc::exit(0) };
    }
    for transports in ["shm", "tcp"] {
        let builder = lanewire::Context::builder().transports(transports).devices("lo");
        let mut worker = builder.set("unmatched_budget", "64K").build().unwrap().worker().unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--nocapture", "injected_messages_arrive"])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut sender = command.env(SENDS_TO, worker.address().to_string()).spawn().unwrap();
        worker.recv_payload(Filter::tag(3).timeout(TIMEOUT)).unwrap();
        assert!(BufReader::new(sender.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "sent"));
        for number in 0..COUNT {
            let mut words = [0u64; 16];
            worker.recv(Filter::tag(1).timeout(TIMEOUT), &mut words).unwrap();
            assert_eq!(words, [number; 16]);
        }
        let ended = sender.wait_with_output().unwrap();
        assert_eq!((ended.status.code(), String::from_utf8_lossy(&ended.stderr)), (Some(0), "".into()));
    }
}
