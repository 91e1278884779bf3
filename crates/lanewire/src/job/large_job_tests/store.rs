use std::{
    collections::HashMap,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
};

use super::*;
use crate::{
    config::Secret,
    job::launcher::torch::{
        Client,
        exchange::{Exchange, name_of, read_outcome, write_outcome},
        seal::KeyPair,
        store::*,
    },
};

const CALL: &str = "/lanewire/call";

#[derive(Default)]
struct State {
    values: HashMap<String, Vec<u8>>,
    /// By connection, in the order in which they were made.
    requests: Vec<usize>,
    /// By connection, the bytes of the values that it has fetched.
    fetched: HashMap<usize, usize>,
    /// The connections whose `WAIT` has no answer yet, each with the key that it lacks.
    waiting: HashMap<usize, String>,
}

/// Behaves as PyTorch's `TCPStore`, with the stricter of its two implementations' rules.
#[derive(Clone, Default)]
struct MockStore(Arc<Mutex<State>>);

fn read_number(mut stream: &TcpStream) -> io::Result<usize> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes).map(|()| u64::from_ne_bytes(bytes) as usize)
}

fn read_bytes(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; read_number(stream)?];
    assert!(bytes.len() <= 8 << 20, "PyTorch's store refuses this length");
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn read_key(stream: &TcpStream) -> io::Result<String> {
    Ok(String::from_utf8(read_bytes(stream)?).unwrap())
}

fn read_keys(stream: &TcpStream) -> io::Result<Vec<String>> {
    (0..read_number(stream)?).map(|_| read_key(stream)).collect()
}

impl MockStore {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// An address at which the store takes one connection.
    fn listen(&self) -> Master {
        let (listener, store) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let (port, index) = (listener.local_addr().unwrap().port(), self.state().requests.len());
        self.state().requests.push(0);
        thread::spawn(move || store.serve(index, &listener.accept()?.0));
        Master { host: "127.0.0.1".into(), port }
    }

    fn start(&self, rank: usize, size: usize, timeout: Duration) -> Receiver<Result<usize>> {
        let (rank_info, master) = (RankInfo { rank, size }, self.listen());
        start(rank_info, move || {
            Ok(Client::new(Exchange { rank_info, secret: Secret(None), timeout }, master, true))
        })
    }

    fn serve(&self, index: usize, mut stream: &TcpStream) -> io::Result<()> {
        let value_of = |key: &String| {
            let value = with_length(&self.state().values[key]);
            *self.state().fetched.entry(index).or_default() += value.len();
            value
        };
        let has = |key: &String| self.state().values.contains_key(key);
        loop {
            let mut command = [0];
            stream.read_exact(&mut command)?;
            self.state().requests[index] += 1;
            match command[0] {
                VALIDATE => stream.read_exact(&mut [0; MAGIC.len()])?,
                SET | APPEND => {
                    let (key, bytes, mut state) = (read_key(stream)?, read_bytes(stream)?, self.state());
                    let value = state.values.entry(key).or_default();
                    value.truncate(if command == [SET] { 0 } else { usize::MAX });
                    value.extend(bytes);
                }
                MULTI_SET => {
                    for _ in 0..read_number(stream)? {
                        let (key, value) = (read_key(stream)?, read_bytes(stream)?);
                        self.state().values.insert(key, value);
                    }
                }
                GET => stream.write_all(&value_of(&read_key(stream)?))?,
                MULTI_GET => {
                    stream.write_all(&read_keys(stream)?.iter().flat_map(value_of).collect::<Vec<_>>())?
                }
                CHECK => {
                    stream.write_all(&[if read_keys(stream)?.iter().all(has) { READY } else { NOT_READY }])?
                }
                WAIT => self.wait(index, stream, read_keys(stream)?)?,
                CANCEL_WAIT => stream.write_all(&[WAIT_CANCELED])?,
                other => panic!("{other} is no request of a rank"),
            }
        }
    }

    /// Returns when the keys have values, or when the client's next request comes.
    fn wait(&self, index: usize, mut stream: &TcpStream, mut keys: Vec<String>) -> io::Result<()> {
        stream.set_read_timeout(Some(Duration::from_millis(5)))?;
        while let Some(key) = keys.last() {
            if self.state().values.contains_key(key) {
                keys.pop();
            } else if stream.peek(&mut [0]).is_ok() {
                break;
            } else {
                self.state().waiting.insert(index, key.clone());
            }
        }
        self.state().waiting.remove(&index);
        stream.set_read_timeout(None)?;
        stream.write_all(if keys.is_empty() { &[STOP_WAITING] } else { &[] })
    }

    fn count_waiting_for(&self, ending: &str) -> usize {
        self.state().waiting.values().filter(|key| key.ends_with(ending)).count()
    }

    /// Answers rank 0's call for all ranks but these. With `is_readable`, rank 0 can open the answers, which takes seconds.
    fn stand_for_all_but(&self, others: &[usize], is_readable: bool) {
        eventually(|| self.state().values.contains_key(CALL));
        let (theirs, keys) = (self.state().values[CALL].clone(), KeyPair::fresh().unwrap());
        let (call, theirs) = (name_of(&theirs), theirs.try_into().unwrap());
        for rank in (1..SIZE).filter(|rank| !others.contains(rank)) {
            let mut answer = keys.public().to_vec();
            if is_readable {
                answer.extend(keys.agree(&theirs, rank, None).to_rank_0.close(stand_in(rank).to_bytes()));
            }
            let values = &mut self.state().values;
            values.extend([(format!("{call}/{rank}"), answer), (format!("{call}/{rank}/left"), Vec::new())]);
            values.get_mut(&format!("{call}/roll")).unwrap().extend((rank as u32).to_le_bytes());
        }
    }

    fn assert_few_requests(&self) {
        let requests = &self.state().requests;
        println!("requests by connection: {requests:?}");
        assert!(requests.iter().all(|count| (1..=MOST_REQUESTS).contains(count)), "{requests:?}");
    }
}

#[test]
fn a_late_rank_costs_the_others_no_request() {
    let store = MockStore::default();
    let ranks = PUNCTUAL.map(|rank| store.start(rank, SIZE, WATCHDOG));
    store.stand_for_all_but(&[&PUNCTUAL[..], &[LATE]].concat(), true);
    eventually(|| {
        store.count_waiting_for("/outcome") == 2 && store.count_waiting_for(&format!("/{LATE}")) == 1
    });
    let before = store.state().requests.clone();
    thread::sleep(QUIET);
    assert_eq!(store.state().requests, before, "ranks that wait make no requests");
    assert_eq!(finish(store.start(LATE, SIZE, WATCHDOG)).unwrap(), 13);
    assert_eq!(ranks.map(|rank| finish(rank).unwrap()), [1, 14, 13]);
    store.assert_few_requests();
    let fetched = &store.state().fetched;
    println!("bytes by connection: {fetched:?}");
    assert!(
        (1..4).all(|follower| fetched[&follower] < 5 * SIZE),
        "the whole list has 70 bytes for each rank"
    );
}

#[test]
fn a_timeout_names_the_missing_ranks_in_few_requests_whoever_times_out_first() {
    let (store, timeout) = (MockStore::default(), Duration::from_secs(8));
    let (first, patient) = (store.start(0, SIZE, timeout), store.start(5000, SIZE, WATCHDOG));
    store.stand_for_all_but(&[1, 77, 5000, LATE], false);
    eventually(|| store.count_waiting_for("/outcome") == 1);
    for rank in [store.start(1, SIZE, timeout / 4), first, patient] {
        let error = finish(rank).unwrap_err().to_string();
        assert!(error.starts_with("ranks 77 and 9999 did not join the job within"), "{error}");
    }
    store.assert_few_requests();
}

#[test]
fn ranks_that_wait_in_an_earlier_exchange_move_to_the_next() {
    let call = name_of(&[9; 32]);
    // An exchange whose rank 0 has died, one that has ended, and a damaged one.
    for (value, earlier, awaited) in
        [(&[9; 32][..], "roll", "/outcome"), (&[9; 32], "outcome", "/next"), (&[9; 20], "roll", "/next")]
    {
        let store = MockStore::default();
        store.state().values.extend([(CALL.into(), value.into()), (format!("{call}/{earlier}"), vec![0; 4])]);
        let second = store.start(1, 2, WATCHDOG);
        eventually(|| store.count_waiting_for(awaited) == 1);
        assert_eq!([store.start(0, 2, WATCHDOG), second].map(|rank| finish(rank).unwrap()), [1, 1]);
        store.assert_few_requests();
    }
}

#[test]
fn an_outcome_may_be_longer_than_a_value() {
    let store = &mut Connection::open(&MockStore::default().listen(), WATCHDOG).unwrap();
    for len in [MAX_VALUE - 1, MAX_VALUE, 2 * MAX_VALUE + 5] {
        let packed = &b"seventeen letters".repeat(len / 17 + 1)[..len];
        write_outcome(store, "call", packed).unwrap();
        assert!(read_outcome(store, "call", 30_000).unwrap() == packed);
    }
    let error = read_outcome(store, "call", 2).unwrap_err();
    assert_eq!(error.to_string(), "the outcome in the job's store is damaged");
}
