//! A process that echoes messages: this executable, started again on one test that then plays the peer.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use lanewire::{Address, Endpoint, Filter, Worker};
use rustix::process::{Pid, Signal, kill_process};

use crate::{SIZES, defaults, hosts::Host, pattern, seccomp::deny, watched};

/// Set for a peer, to the numbers of the system calls that it is denied.
const DENIED_CALLS: &str = "SYSTEM_TEST_PEER_DENIED_CALLS";

/// This executable on one test, with its memory capped and its output piped. It dies with the calling thread.
pub fn run_again(test: &str, sandbox: &[&str]) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "prlimit", "--as=4000000000"]).args(sandbox);
    command.arg(env::current_exe().unwrap()).args(["--exact", test, "--nocapture"]).stdout(Stdio::piped());
    command
}

pub struct Peer {
    process: Child,
    address: Address,
}

impl Peer {
    /// `sandbox` is a command that runs the rest of its arguments.
    pub fn start(host: &Host, sandbox: &[&str], denied_calls: &[libc::c_long]) -> Self {
        host.enter();
        let mut process = run_again("peer::a_plain_process_is_reached_by_shm", sandbox)
            .env(DENIED_CALLS, denied_calls.iter().map(|call| format!("{call} ")).collect::<String>())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| line[line.find("lw:")?..].parse().ok());
        Self { process, address: address.expect("the peer did not start") }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn connect(&self, worker: &mut Worker) -> Endpoint {
        worker.connect(&self.address).unwrap()
    }

    /// Has messages of each size echoed.
    pub fn exchange(&self, worker: &mut Worker) -> Endpoint {
        let endpoint = self.connect(worker);
        for len in SIZES {
            worker.send(endpoint, 1, &pattern(len, len)).unwrap();
            assert!(*worker.recv_payload(Filter::any().source(endpoint)).unwrap().1 == pattern(len, len));
        }
        endpoint
    }

    /// The lane that a new worker on `host` gets, once messages have passed over it.
    pub fn lane_from(&self, host: &Host) -> String {
        let mut node = host.node(defaults());
        self.exchange(node.worker());
        node.worker().stats().unwrap().lanes.remove(0).name
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn echo(denied_calls: &str) -> lanewire::Result<()> {
    denied_calls.split_whitespace().for_each(|call| deny(call.parse().unwrap()));
    let mut worker = defaults().build()?.worker()?;
    println!("{}", worker.address());
    loop {
        let (status, payload) = worker.recv_payload(Filter::any())?;
        worker.send(status.source(), status.tag(), &payload[..])?;
    }
}

#[test]
fn a_plain_process_is_reached_by_shm() {
    watched(|| {
        if let Ok(denied_calls) = env::var(DENIED_CALLS) {
            return echo(&denied_calls).unwrap();
        }
        let host = Host::new();
        assert_eq!(Peer::start(&host, &[], &[]).lane_from(&host), "shm/memory");
    });
}
