//! Finds the status sockets on this host, and asks one for its reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use super::{ASK_JOB, ASK_PROCESS, NAME_PREFIX, Report, relay::LIFETIME};
use crate::{
    os::{
        cross_memory::credentials_behind,
        poller::sleep_on,
        socket::{Socket, would_block},
    },
    wire::{
        decode,
        status::{Piece, StatusMessage, take_message},
    },
};

/// A longer answer is cut off there.
const MAX_ANSWER: usize = 1 << 30;

/// A connection to one context of a process.
pub struct Listener {
    /// As this process's PID namespace has it.
    pub pid: u32,
    /// Whether it is this user's, or this user is root.
    pub is_allowed: bool,
    name: String,
}

/// What a context has said in time.
#[derive(Default)]
pub struct Answer {
    /// Its own workers. `None` if not even its service thread has answered.
    pub workers: Option<Vec<u64>>,
    /// By worker, these and with `job` others.
    pub reports: BTreeMap<u64, Report>,
}

/// The contexts in this network namespace.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let (table, user) = (fs::read("/proc/net/unix")?, rustix::process::geteuid().as_raw());
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let open = |name: &str| {
        let named = name.strip_prefix(NAME_PREFIX)?.split_once('/')?.0.parse().ok()?;
        let (pid, owner) = match Socket::dial_unix(name) {
            Ok(socket) => Some(credentials_behind(&socket)).map(|it| (it.pid as u32, it.uid))?,
            // The backlog of a process that has long been stopped is full.
            Err(error) if would_block(&error) => (named, user),
            Err(_) => return None,
        };
        Some(Listener { pid, is_allowed: user == 0 || user == owner, name: name.into() })
    };
    Ok(names.collect::<BTreeSet<_>>().into_iter().filter_map(open).collect())
}

impl Listener {
    /// Asks for the reports of its workers, and with `job` for those of all that they are connected to. It gives up once nothing
    /// has come for `patience`. `None` if the context has gone.
    pub fn ask(&self, job: bool, patience: Duration) -> Option<Answer> {
        let (mut answer, deadline) = (Answer::default(), Instant::now() + LIFETIME);
        let socket = match Socket::dial_unix(&self.name) {
            Ok(socket) => socket,
            Err(error) => return would_block(&error).then_some(answer),
        };
        socket.write(&[if job { ASK_JOB } else { ASK_PROCESS }]).ok()?;
        let (mut unread, mut block, mut total) = (Vec::new(), vec![0; 64 << 10], 0);
        let (mut parts, mut missing) = (BTreeMap::<u64, Vec<u8>>::new(), BTreeSet::new());
        while (answer.workers.is_none() || !missing.is_empty())
            && Instant::now() < deadline
            && total < MAX_ANSWER
        {
            sleep_on([socket.as_fd()], Some(patience));
            let count = match socket.read(&mut block) {
                Ok(count @ 1..) => count,
                Err(error) if would_block(&error) => break,
                // The workers that have not answered have closed.
                _ => return answer.workers.replace(answer.reports.keys().copied().collect()).map(|_| answer),
            };
            total += count;
            unread.extend(&block[..count]);
            let mut rest = &unread[..];
            while let Some(message) = take_message(&mut rest) {
                match message {
                    Ok(StatusMessage::Workers(workers)) => {
                        missing.extend(&*answer.workers.insert(workers.into()))
                    }
                    Ok(StatusMessage::Piece { piece, .. }) => {
                        let Some(report) = assemble(&mut parts, piece) else { continue };
                        let members =
                            report.peers.iter().filter(|peer| job && peer.is_member).map(|peer| peer.worker);
                        missing.extend(members.filter(|worker| !answer.reports.contains_key(worker)));
                        missing.remove(&report.worker);
                        answer.reports.insert(report.worker, report);
                    }
                    _ => {}
                }
            }
            unread = rest.to_vec();
        }
        Some(answer)
    }
}

/// Gives a report once its last piece has come, unless one was dropped on the way.
fn assemble(
    parts: &mut BTreeMap<u64, Vec<u8>>,
    Piece { worker, offset, total, bytes }: Piece,
) -> Option<Report> {
    let so_far = parts.entry(worker).or_default();
    (so_far.len() == offset as usize).then(|| so_far.extend(bytes.0))?;
    (so_far.len() == total as usize).then(|| decode(&parts.remove(&worker)?).ok())?
}
