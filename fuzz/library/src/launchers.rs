//! Both sides of PMI-1 and of torchrun's store. The first byte picks the parser.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    time::Duration,
};

use crate::{
    addresses,
    error::{Error, ErrorKind},
    input::{Input, seed},
    job::launcher::{
        RankInfo,
        pmi::answers::{Lines, MAX_LINE, field, is_success, refusal},
        torch::{
            exchange::PollBackoff,
            outcome,
            requests::{Served, Values, serve},
            seal::{KeyPair, Seal},
            store::{Connection, MAGIC, Master, READY, STOP_WAITING, Store, Stream, VALIDATE, with_length},
        },
    },
    pmi_server::Server,
};

const RANKS: usize = 2;
const MOST_VALUES: usize = 8;
const KEY: &str = "/lanewire/call";
const SECRET: &str = "sesame";

pub fn check(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.u8() % 5 {
        0 => check_pmi_answers(input),
        1 => check_pmi_requests(input.0),
        2 => check_store_answers(input.0),
        3 => check_store_requests(input),
        _ => check_outcome(input),
    }
}

/// The first byte is the length of the reads.
fn check_pmi_answers(mut input: Input<'_>) {
    let (step, mut lines) = (usize::from(input.u8()) + 1, Lines::default());
    let mut expected = input.0.split_inclusive(|&byte| byte == b'\n');
    for read in input.0.chunks(step) {
        lines.add(read);
        while let Some(line) = lines.take().transpose() {
            let expected = expected.next().unwrap();
            let Ok(line) = line else { return assert!(expected.len() > MAX_LINE) };
            assert!(line == String::from_utf8_lossy(expected) && expected.len() <= MAX_LINE + step);
            assert!(is_success(&line) || line.contains("rc="));
            assert!(!refusal("get", &line).to_string().contains(char::is_control));
            addresses::check(field(&line, "value").unwrap_or_default().as_bytes());
        }
    }
    assert!(expected.all(|rest| !rest.ends_with(b"\n") && rest.len() <= MAX_LINE));
}

/// `lanewire run`'s side. Each line starts with its rank, and an empty request is that rank's exit.
fn check_pmi_requests(bytes: &[u8]) {
    let (mut server, mut values, mut is_waiting) = (Server::new(RANKS), HashMap::new(), [false; RANKS]);
    let text = String::from_utf8_lossy(bytes);
    for (rank, line) in text.lines().filter_map(|line| line.split_at_checked(1)) {
        let (rank, command) = (usize::from(rank.as_bytes()[0]) % RANKS, field(line, "cmd"));
        let key = field(line, "kvsname").zip(field(line, "key"));
        is_waiting[rank] |= command == Some("barrier_in");
        if line.is_empty() {
            server.rank_exited(rank)
        } else {
            server.handle(rank, line)
        }
        let answers = std::mem::take(&mut server.answers);
        if line.is_empty() || command == Some("barrier_in") {
            assert!(answers.iter().all(|&(rank, _)| std::mem::take(&mut is_waiting[rank])));
            assert_ne!(is_waiting, [true; RANKS]);
            continue;
        }
        let [(to, answer)] = &answers[..] else { panic!("a request has one answer, not {answers:?}") };
        assert!(*to == rank && answer.starts_with("cmd=") && !answer.contains('\n'));
        match command {
            Some("put") if is_success(answer) => drop(values.insert(key, field(line, "value").unwrap())),
            Some("get") => assert_eq!(field(answer, "value"), values.get(&key).copied()),
            _ => {}
        }
    }
}

/// A fake connection that replays given answers and records the requests.
struct Scripted<'a> {
    answers: &'a [u8],
    requests: Vec<u8>,
}

impl Read for Scripted<'_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.answers.read(to)
    }
}

impl Write for Scripted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.requests.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for &mut Scripted<'_> {
    fn limit_reads(&self, _: Duration) -> io::Result<()> {
        Ok(())
    }
}

fn client(stream: &mut Scripted<'_>) -> impl Store {
    Connection::over(stream, &Master { host: "192.0.2.1".into(), port: 29_500 }, Duration::ZERO)
}

fn check_store_answers(answers: &[u8]) {
    for limit in [Duration::ZERO, Duration::from_secs(60)] {
        let mut stream = Scripted { answers, requests: vec![] };
        match client(&mut stream).wait(&[KEY.into()], &PollBackoff::new(limit)) {
            Ok(is_ready) => assert_eq!(is_ready, answers[0] == STOP_WAITING),
            Err(error) => assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::PeerLost)),
        }
    }
    let mut stream = Scripted { answers, requests: vec![] };
    let value = client(&mut stream).get(KEY);
    match value {
        Ok(Some(value)) => assert_eq!([&[READY], &with_length(&value)[..], stream.answers].concat(), answers),
        Ok(None) => assert_ne!(answers[0], READY),
        Err(error) => assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::PeerLost)),
    }
}

/// The first byte is the length of the reads.
fn check_store_requests(mut input: Input<'_>) {
    let run = |step: usize| {
        let (mut unread, mut values, mut answers) = (vec![], Values::new(), vec![]);
        move |requests: &[u8]| {
            for read in requests.chunks(step) {
                unread.extend(read);
                loop {
                    match serve(&mut unread, &mut values, MOST_VALUES, KEY) {
                        Served::Done(answer) => answers.extend(answer),
                        Served::Incomplete => break,
                        Served::Refused => return (answers, values, true),
                    }
                }
            }
            (answers, values, false)
        }
    };
    let step = usize::from(input.u8()) + 1;
    let whole = run(usize::MAX)(input.0);
    assert_eq!(run(step)(input.0), whole, "the cuts must not matter");
    assert!(
        whole.1.len() <= MOST_VALUES && whole.1.values().all(|value| with_length(&value[8..]) == **value)
    );
}

/// The seal between rank 0 and rank 1.
fn seal(secret: Option<&str>) -> Seal {
    KeyPair::from_private([1; 32]).agree(&KeyPair::from_private([2; 32]).public(), 1, secret).from_rank_0
}

/// The first byte says whether this rank has a secret.
fn check_outcome(mut input: Input<'_>) {
    let seal = seal((input.u8() % 2 == 1).then_some(SECRET));
    match outcome::unpack(input.0.into(), RankInfo { rank: 1, size: RANKS }, &seal) {
        Ok(all) => assert_eq!(all, vec![addresses::example(); RANKS], "only the seed was ever sealed"),
        Err(error) => {
            assert!(error.to_string().len() < 4096 && !error.to_string().contains(char::is_control))
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let address = addresses::example();
    let requests = format!(
        "0cmd=init pmi_version=1 pmi_subversion=1\n0cmd=get_my_kvsname\n0cmd=put kvsname=job key=k value={address}\n\
         0cmd=barrier_in\n0cmd=publish_name service=s port=p\n1cmd=lookup_name service=s\n1cmd=barrier_in\n\
         1cmd=get kvsname=job key=k\n1cmd=get kvsname=job key=l\n1cmd=finalize\n1\n0cmd=barrier_in\n"
    );
    let mut server = Server::new(RANKS);
    requests.lines().for_each(|line| server.handle(usize::from(line.starts_with('1')), &line[1..]));
    let answers: String = server.answers.iter().map(|(_, line)| format!("{line}\n")).collect();

    let stored = [&[READY], &with_length(b"a name")[..]].concat();
    let mut stream = Scripted { answers: &stored, requests: seed(VALIDATE, MAGIC) };
    client(&mut stream).set(KEY, b"a name").unwrap();
    client(&mut stream).get(KEY).unwrap();
    client(&mut stream).append(KEY, b"rank").unwrap();
    stream.answers = &[STOP_WAITING];
    client(&mut stream).wait(&[KEY.into()], &PollBackoff::new(Duration::from_secs(60))).unwrap();

    let packed = |secret| outcome::pack(&vec![address.clone(); RANKS], vec![seal(secret)]).unwrap();
    vec![
        seed(0, seed(30, answers)),
        seed(1, requests),
        seed(2, &stored),
        seed(3, seed(4, stream.requests)),
        seed(4, seed(0, packed(None))),
        seed(4, seed(1, packed(Some(SECRET)))),
        seed(
            4,
            seed(0, outcome::pack_failure(&Error::new(ErrorKind::TimedOut, "rank 1 did not join the job"))),
        ),
    ]
}
