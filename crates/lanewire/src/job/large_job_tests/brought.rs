use std::{
    collections::HashMap,
    error,
    sync::{Arc, Condvar, Mutex},
};

use super::*;
use crate::job::KeyValueStore;

type Cause = Box<dyn error::Error + Send + Sync>;
type Values = Arc<(Mutex<HashMap<String, Vec<u8>>>, Condvar)>;

/// One rank's client of a store.
struct Client {
    values: Values,
    can_wait: bool,
    requests: usize,
}

impl KeyValueStore for Client {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<(), Cause> {
        self.requests += 1;
        self.values.0.lock().unwrap().insert(key.into(), value.into());
        self.values.1.notify_all();
        Ok(())
    }

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>, Cause> {
        self.requests += 1;
        Ok(self.values.0.lock().unwrap().get(key).cloned())
    }

    fn wait(&mut self, keys: &[String], timeout: Duration) -> Option<Result<bool, Cause>> {
        self.can_wait.then(|| {
            self.requests += 1;
            let (values, changed) = &*self.values;
            let lacks = |values: &mut HashMap<_, _>| !keys.iter().all(|key| values.contains_key(key));
            Ok(!changed.wait_timeout_while(values.lock().unwrap(), timeout, lacks).unwrap().1.timed_out())
        })
    }
}

/// Gives the rank's outcome, and the number of its requests.
fn join(
    values: &Values,
    can_wait: bool,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> Receiver<(Result<()>, usize)> {
    let (mut client, (sender, result)) =
        (Client { values: values.clone(), can_wait, requests: 0 }, channel());
    thread::spawn(move || {
        let context = Context::builder().ignore_environment().transports("shm").build().unwrap();
        sender.send((Job::from_store(&context, &mut client, rank, size, timeout).map(drop), client.requests))
    });
    result
}

#[test]
fn a_store_that_can_wait_is_not_polled() {
    let values = Values::default();
    let first = join(&values, true, 1, 2, WATCHDOG);
    thread::sleep(QUIET);
    for rank in [join(&values, true, 0, 2, WATCHDOG), first] {
        let (outcome, requests) = rank.recv_timeout(WATCHDOG).unwrap();
        assert!(outcome.is_ok() && requests <= 10, "{outcome:?} after {requests} requests");
    }
}

#[test]
fn after_a_timeout_only_rank_0_calls_the_roll() {
    let values = Values::default();
    let first = join(&values, false, 0, SIZE, Duration::from_secs(3));
    eventually(|| values.0.lock().unwrap().contains_key("/lanewire/call"));
    let (outcome, requests) =
        join(&values, false, 1, SIZE, Duration::from_secs(2)).recv_timeout(WATCHDOG).unwrap();
    for error in [outcome, first.recv_timeout(WATCHDOG).unwrap().0].map(|it| it.unwrap_err().to_string()) {
        assert!(error.starts_with("ranks 2, 3, 4, 5, 6, 7, 8, 9 and others did not join"), "{error}");
    }
    assert!(requests <= MOST_REQUESTS, "{requests}");
}
