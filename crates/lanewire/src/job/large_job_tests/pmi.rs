use std::{
    collections::{BTreeMap, HashMap},
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    sync::{Arc, Mutex, MutexGuard},
};

use super::*;
use crate::{
    job::launcher::pmi::{Client, answers::field},
    os::socket::Socket,
};

#[derive(Default)]
struct State {
    requests: BTreeMap<usize, usize>,
    in_barrier: Vec<UnixStream>,
    names: HashMap<String, String>,
    /// The ranks that the mock does not stand for, and that so have no name until they publish one.
    unnamed: Vec<usize>,
    /// Whether a `publish_name` is answered only before the next request's answer.
    is_slow_to_publish: bool,
}

#[derive(Clone, Default)]
struct Agent(Arc<Mutex<State>>);

impl Agent {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn start(&self, rank: usize, timeout: Duration) -> Receiver<Result<usize>> {
        let ((ours, theirs), agent) = (UnixStream::pair().unwrap(), self.clone());
        thread::spawn(move || agent.serve(rank, &ours));
        let rank_info = RankInfo { rank, size: SIZE };
        start(rank_info, move || Client::over(Socket::adopt(theirs.into()).unwrap(), rank_info, timeout))
    }

    fn serve(&self, rank: usize, mut stream: &UnixStream) {
        let last_number = |text: &str| text.rsplit('-').next().unwrap().parse::<usize>().ok();
        let mut held_back = String::new();
        for line in BufReader::new(stream).lines().map_while(|line| line.ok()) {
            let (mut state, word) = (self.state(), |name| field(&line, name).unwrap());
            *state.requests.entry(rank).or_default() += 1;
            let answer = match word("cmd") {
                "init" => "response_to_init".into(),
                "get_my_kvsname" => "my_kvsname kvsname=job".into(),
                "put" => "put_result".into(),
                "get" => format!("get_result value={}", stand_in(last_number(word("key")).unwrap())),
                "barrier_in" => {
                    state.in_barrier.push(stream.try_clone().unwrap());
                    continue;
                }
                "publish_name" => {
                    state.names.entry(word("service").into()).or_insert(word("port").into());
                    if state.is_slow_to_publish {
                        held_back = "cmd=publish_result\n".into();
                        continue;
                    }
                    "publish_result".into()
                }
                "lookup_name" => match (state.names.get(word("service")), last_number(word("service"))) {
                    (Some(port), _) => format!("lookup_result port={port}"),
                    (None, Some(rank)) if !state.unnamed.contains(&rank) => {
                        "lookup_result port=waiting".into()
                    }
                    _ => "lookup_result rc=1".into(),
                },
                "finalize" => "finalize_ack".into(),
                other => panic!("{other} is no request of a rank"),
            };
            let _ = stream.write_all(format!("{}cmd={answer}\n", std::mem::take(&mut held_back)).as_bytes());
        }
    }

    fn end_barrier(&self, ranks: usize) {
        eventually(|| self.state().in_barrier.len() == ranks);
        self.state().in_barrier.iter().for_each(|mut stream| stream.write_all(b"cmd=barrier_out\n").unwrap());
    }
}

#[test]
fn a_late_rank_costs_the_others_one_request_each() {
    let (agent, timeout) = (Agent::default(), Duration::from_secs(20));
    let ranks = PUNCTUAL.map(|rank| agent.start(rank, timeout));
    eventually(|| agent.state().names.len() == PUNCTUAL.len());
    let before = agent.state().requests.clone();
    thread::sleep(QUIET);
    assert_eq!(agent.state().requests, before, "ranks that wait make no requests");
    let late = agent.start(LATE, timeout);
    agent.end_barrier(PUNCTUAL.len() + 1);
    assert_eq!(ranks.map(|rank| finish(rank).unwrap()), [1, 14, 13]);
    assert_eq!(finish(late).unwrap(), 13);
    let requests = &agent.state().requests;
    println!("requests by rank: {requests:?}");
    assert!(requests.len() == 4 && requests.values().all(|&count| count <= MOST_REQUESTS), "{requests:?}");
}

#[test]
fn a_name_that_is_not_confirmed_does_not_hold_up_the_join() {
    let (agent, timeout) = (Agent::default(), Duration::from_secs(20));
    agent.state().is_slow_to_publish = true;
    let rank = agent.start(1, timeout);
    eventually(|| agent.state().names.len() == 1);
    agent.end_barrier(1);
    // The confirmation follows the next request, so a rank that waits for it waits out its timeout.
    assert_eq!(rank.recv_timeout(timeout / 2).unwrap().unwrap(), 14);
}

#[test]
fn one_rank_calls_the_roll_for_all() {
    let agent = Agent::default();
    agent.state().unnamed = vec![77, 130, 131, 132, 133, 134, 135, 136, 137];
    for rank in PUNCTUAL.map(|rank| agent.start(rank, Duration::from_secs(3))) {
        let error = finish(rank).unwrap_err().to_string();
        assert!(
            error.starts_with("ranks 77, 130, 131, 132, 133, 134, 135, 136 and others did not join"),
            "{error}"
        );
    }
    let requests = &agent.state().requests;
    assert_eq!(requests.values().filter(|&&count| count > MOST_REQUESTS).count(), 1, "{requests:?}");
}
