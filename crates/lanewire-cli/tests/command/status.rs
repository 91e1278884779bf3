//! Real jobs that hang, and what `status` and `metrics` say of them.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Running, SECRET, example, finish, lanewire, program, start};

struct Job {
    /// By rank.
    pids: Vec<i32>,
    _launcher: Running,
}

impl Job {
    fn new(size: usize, way: &str, transports: &str) -> Self {
        let mut command = lanewire(&format!("run -n {size}"));
        let launcher = start(command.arg(example("stuck")).arg(way).env("LANEWIRE_TRANSPORTS", transports));
        let mut lines: Vec<_> = (0..size).map(|_| launcher.line()).collect();
        lines.sort();
        Self {
            pids: lines.iter().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect(),
            _launcher: launcher,
        }
    }

    fn signal(&self, rank: usize, signal: Signal) {
        let _ = kill_process(Pid::from_raw(self.pids[rank]).unwrap(), signal);
    }

    fn status(&self, flags: &str) -> String {
        finish(&mut lanewire(&format!("status --job {flags} {}", self.pids[0]))).success()
    }

    /// The workers by rank, once they are as expected.
    fn until(&self, is_expected: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let workers: Vec<Value> = serde_json::from_str(&self.status("--json")).unwrap();
            if is_expected(&workers) {
                return workers;
            }
            assert!(Instant::now() < deadline, "{workers:#?}");
            thread::sleep(Duration::from_millis(200));
        }
    }

    /// The workers, and the text of rank 0's finding.
    fn finding(&self, kind: &str) -> (Vec<Value>, String) {
        let text = |workers: &[Value]| {
            Some(
                workers[0]["findings"].as_array()?.iter().find(|it| it["kind"] == kind)?["text"]
                    .as_str()?
                    .to_owned(),
            )
        };
        let workers = self.until(|workers| text(workers).is_some());
        let text = text(&workers).unwrap();
        (workers, text)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        (0..self.pids.len()).for_each(|rank| self.signal(rank, Signal::KILL));
    }
}

#[test]
fn a_cycle_of_receives_or_sends_is_named() {
    for (way, operation, transports) in
        [("cycle", "receive", "shm"), ("sends", "send", "shm"), ("cycle", "receive", "udp")]
    {
        let job = Job::new(3, way, transports);
        let (workers, text) = job.finding("cycle");
        for (rank, worker) in workers.iter().enumerate() {
            let wait = &worker["waits"][0];
            assert_eq!(
                json!([worker["rank"], worker["pid"], worker["state"]]),
                json!([rank, job.pids[rank], "waiting"])
            );
            assert_eq!(
                json!([wait["operation"], wait["ranks"], wait["tag"]]),
                json!([operation, [(rank + 1) % 3], 7])
            );
            assert!(
                wait["seconds"].as_f64().unwrap() >= 1.0 && text.contains(&format!("rank {rank} (")),
                "{worker:#}"
            );
        }
        assert_eq!(workers.len(), 3);
        assert!(text.contains("unless another thread or task"), "{text}");
    }
}

#[test]
fn a_rank_that_has_not_joined_is_named() {
    // The same rank of another job is no sign of it.
    let (job, other) = (Job::new(3, "join", "shm"), Job::new(2, "cycle", "shm"));
    other.signal(1, Signal::STOP);
    let is_joining = |it: &Value| it["state"] == "joining" && it["waits"][0]["ranks"] == json!([1]);
    let workers = job.until(|workers| workers.len() == 2 && workers.iter().all(is_joining));
    assert_eq!(workers[0]["waits"][0]["operation"], "join");
    assert!(job.finding("not_joined").1.starts_with("rank 1 has not joined"));
}

#[test]
fn a_join_that_waits_for_another_host_is_a_finding() {
    let silent_store = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent_store.local_addr().unwrap().port().to_string();
    let mut command = program(example("stuck"), &["join"]);
    command.envs([("RANK", "2"), ("WORLD_SIZE", "3"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)]);
    let rank = start(command.env("LANEWIRE_TRANSPORTS", "shm"));
    let job = Job { pids: vec![rank.line().rsplit(' ').next().unwrap().parse().unwrap()], _launcher: rank };
    job.until(|workers| !workers.is_empty());
    assert!(job.finding("not_joined").1.starts_with("not every rank has joined"));
}

#[test]
fn a_rank_that_has_not_entered_a_collective_is_named() {
    let job = Job::new(4, "absent", "shm");
    let (workers, text) = job.finding("not_entered");
    assert!(
        text.starts_with("rank 1 (") && text.contains("has not entered barrier (collective 2)"),
        "{text}"
    );
    assert_eq!(workers[1]["state"], "computing");
    assert_eq!(
        workers[0]["groups"][0]["last_collectives"],
        json!(["allreduce(sum, float32, 4 bytes)", "barrier"])
    );
    let all = job.status("");
    assert!(all.contains("What looks wrong") && !all.contains("cycle"), "{all}");
}

#[test]
fn another_tag_is_named_and_no_payload_is_shown() {
    for way in ["tag", "probe"] {
        let job = Job::new(2, way, "shm");
        let (workers, text) = job.finding("tag_mismatch");
        assert!(text.contains("(tag 7) for rank 1") && text.contains("has tag 8 from rank 1"), "{text}");
        assert_eq!(workers[0]["unmatched"][0]["bytes"], 9);
        let all = job.status("") + &job.status("--json");
        assert!(!all.contains("a payload") && !all.contains(SECRET) && all.contains("is connected"), "{all}");
    }
}

#[test]
fn a_stopped_process_and_a_busy_handler_are_named() {
    let job = Job::new(2, "cycle", "shm");
    job.signal(1, Signal::STOP);
    let (workers, text) = job.finding("stopped");
    assert!(text.starts_with("rank 1 (") && workers[1]["state"] == "stopped", "{text}");
    job.signal(1, Signal::CONT);
    job.finding("cycle");
    assert!(Job::new(2, "handler", "shm").finding("unresponsive").1.contains("inside a handler"));
}

#[test]
fn a_slower_lane_is_named() {
    let text = Job::new(2, "cycle", "tcp").finding("fallback").1;
    assert!(text.contains("tcp/lo in place of shm") && text.contains("LANEWIRE_TRANSPORTS"), "{text}");
}

#[test]
fn a_working_job_has_no_fault_and_its_counters_are_served() {
    let job = Job::new(2, "work", "shm");
    let is_old = |worker: &Value| worker["waits"][0]["seconds"].as_f64() > Some(1.5);
    // On an overloaded host, a worker may well go a second without progress.
    job.until(|workers| workers.iter().all(|it| is_old(it) && it["findings"] == json!([])));

    let server = start(&mut lanewire("metrics --listen 127.0.0.1:0"));
    let address = server.address();
    let get = |path| {
        let (mut stream, mut page) = (TcpStream::connect(&address).unwrap(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut page))
            .unwrap();
        page
    };
    let series =
        format!("lanewire_sent_messages_total{{pid=\"{}\",program=\"stuck\",rank=\"0\"", job.pids[0]);
    let sent = || {
        get("/metrics")
            .lines()
            .find(|line| line.starts_with(&series))?
            .rsplit(' ')
            .next()?
            .parse::<u64>()
            .ok()
    };
    let first = (0..100).find_map(|_| sent()).unwrap();
    assert!((0..1000).any(|_| sent() > Some(first)));
    assert!(get("/").contains(" 404 "));
    finish(&mut lanewire(&format!("metrics --listen {address}"))).fails_with("cannot listen");
}

#[test]
fn mistakes_are_explained() {
    finish(&mut lanewire("status 1")).fails_with("no process 1 has a worker");
    finish(&mut lanewire("top")).fails_with("needs a terminal");
    finish(&mut lanewire("top --interval nan")).fails_with("--interval");
}
