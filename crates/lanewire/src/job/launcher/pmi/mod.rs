//! A client of PMI-1, the line protocol of `lanewire run`, MPICH's `mpiexec` and `srun --mpi=pmi2`.

pub mod answers;

use std::{
    os::fd::AsFd,
    time::{Duration, Instant},
};

use answers::{Lines, field, is_success, refusal};

use super::{Backend, ROLL_CALL, RankInfo, SMALL_JOB, not_joined, number, roll_call, timed_out};
use crate::{
    error::{Error, ErrorKind, Result},
    os::{
        self,
        library::has_started_mpi,
        poller::sleep_on,
        socket::{Socket, would_block},
    },
    wire::address::Address,
};

/// Slurm serves all names from one process, one at a time. So the ranks publish theirs this far apart.
const PUBLISH_SPACING: Duration = Duration::from_millis(1);
/// How long the answer about a name may still take once the barrier has ended. Slurm drops a request that it reads together
/// with another, so the answer may never come, and the next request should not follow at once.
const NAME_GRACE: Duration = Duration::from_secs(1);
/// How often the other ranks ask for its result.
const RESULT_POLLS: u32 = 12;

pub struct Client {
    socket: Socket,
    rank_info: RankInfo,
    timeout: Duration,
    kvs_name: String,
    unread: Lines,
    /// A `barrier_out` line, which may arrive between a later request and its answer.
    barrier_out: Option<String>,
    /// An answer may still be outstanding, so later answers could not be matched to their requests.
    is_broken: bool,
}

impl Client {
    pub fn connect(rank_info: RankInfo, timeout: Duration) -> Result<Self> {
        let fd = number("PMI_FD")?;
        let socket = Socket::inherited(fd as i32)
            .map_err(|cause| Error::system(&format!("use the launcher's PMI_FD={fd}"), &cause))?;
        Self::over(socket, rank_info, timeout)
    }

    pub fn over(socket: Socket, rank_info: RankInfo, timeout: Duration) -> Result<Self> {
        let (kvs_name, unread) = (String::new(), Lines::default());
        let mut client =
            Self { socket, rank_info, timeout, kvs_name, unread, barrier_out: None, is_broken: false };
        // An MPI library in this process uses the same socket, and Slurm answers only the first `init` on it.
        if !has_started_mpi() {
            client.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        }
        client.kvs_name =
            field(&client.ask("get_my_kvsname", "my_kvsname")?, "kvsname").unwrap_or_default().into();
        Ok(client)
    }

    fn key(&self, round: usize, rank: usize) -> String {
        format!("kvsname={} key=lanewire-{round}-{rank}", self.kvs_name)
    }

    /// Waits for the barrier, and on timeout finds the missing ranks. PMI values become visible only after a
    /// barrier, but published names do at once. So each rank that waits long publishes a name, and the ranks
    /// without one are missing. A quick start publishes none, as all names go through one process.
    fn await_barrier(&mut self, round: usize) -> Result<String> {
        let (start, RankInfo { rank, size }) = (os::now(), self.rank_info);
        let service = format!("service=lanewire-{}-{round}", self.kvs_name);
        let delay = self.timeout / 10
            + (PUBLISH_SPACING * size as u32).min(self.timeout / 4).mul_f64(rank as f64 / size as f64);
        if let Some(answer) = self.barrier_end(start + delay)? {
            return Ok(answer);
        }
        let deadline = start + self.timeout;
        let is_named = self.publish_name(&format!("{service}-{rank}"), "waiting", deadline + ROLL_CALL);
        if let Some(answer) = self.barrier_end(deadline)? {
            return Ok(answer);
        }
        let end = os::now() + ROLL_CALL;
        let missing = match is_named {
            false => None,
            true if size <= SMALL_JOB => Some(self.call_roll(&service, end)),
            true => self.share_roll_call(&service, end),
        };
        self.barrier_out.take().ok_or_else(|| not_joined(&missing.unwrap_or_default(), self.timeout))
    }

    fn call_roll(&mut self, service: &str, end: Instant) -> Vec<usize> {
        roll_call(self.rank_info.size, |rank| {
            Some(self.look_up_name(&format!("{service}-{rank}"), end)?.is_some())
        })
    }

    /// The first rank to time out calls the roll and publishes the result, as each rank's own would take a request for each pair of
    /// ranks. If some time out together, a few may call it.
    fn share_roll_call(&mut self, service: &str, end: Instant) -> Option<Vec<usize>> {
        let (caller, result) = (format!("{service}-caller"), format!("{service}-missing"));
        let own = self.rank_info.rank.to_string();
        if self.look_up_name(&caller, end)?.is_none()
            && self.publish_name(&caller, &own, end)
            && self.look_up_name(&caller, end)? == Some(own)
        {
            let missing = self.call_roll(service, end);
            let list: String = missing.iter().map(|rank| format!("-{rank}")).collect();
            self.publish_name(&result, &format!("ranks{list}"), end + NAME_GRACE);
            return Some(missing);
        }
        for _ in 0..RESULT_POLLS {
            if let Some(list) = self.look_up_name(&result, end)? {
                return Some(list.split('-').filter_map(|rank| rank.parse().ok()).collect());
            }
            self.barrier_out = self.barrier_end(end.min(os::now() + ROLL_CALL / RESULT_POLLS)).ok()?;
        }
        None
    }

    fn publish_name(&mut self, service: &str, port: &str, deadline: Instant) -> bool {
        let answer = self.ask_in_barrier(&format!("publish_name {service} port={port}"), deadline);
        answer.is_some_and(|answer| is_success(&answer))
    }

    /// The name's port, if it has one. `None` without an answer.
    fn look_up_name(&mut self, service: &str, deadline: Instant) -> Option<Option<String>> {
        let answer = self.ask_in_barrier(&format!("lookup_name {service}"), deadline)?;
        Some(field(&answer, "port").filter(|_| is_success(&answer)).map(String::from))
    }

    /// Makes a request about a name, unless the barrier has ended. `None` if no answer comes in time.
    fn ask_in_barrier(&mut self, request: &str, mut deadline: Instant) -> Option<String> {
        if self.barrier_out.is_some() || os::now() >= deadline {
            return None;
        }
        self.write(request).ok()?;
        loop {
            let line = self.read_line(deadline).ok()??;
            if field(&line, "cmd") != Some("barrier_out") {
                return Some(line);
            }
            (self.barrier_out, deadline) = (Some(line), deadline.min(os::now() + NAME_GRACE));
        }
    }

    fn barrier_end(&mut self, deadline: Instant) -> Result<Option<String>> {
        self.barrier_out.take().map_or_else(|| self.answer(deadline), |answer| Ok(Some(answer)))
    }

    fn ask(&mut self, request: &str, expected: &str) -> Result<String> {
        self.send(request)?;
        let answer = self.answer(os::now() + self.timeout)?;
        let answer = answer.ok_or_else(|| timed_out("the launcher did not answer", self.timeout))?;
        self.is_broken = false;
        if field(&answer, "cmd") == Some(expected) && is_success(&answer) {
            return Ok(answer);
        }
        Err(refusal(request.split(' ').next().unwrap_or_default(), &answer))
    }

    fn send(&mut self, request: &str) -> Result<()> {
        if std::mem::replace(&mut self.is_broken, true) {
            return Err(Error::new(ErrorKind::PeerLost, "the connection to the launcher has failed"));
        }
        self.write(request)
    }

    fn write(&self, request: &str) -> Result<()> {
        let written = self.socket.write(format!("cmd={request}\n").as_bytes());
        written.map(drop).map_err(|cause| Error::system("write to the launcher", &cause))
    }

    /// The next line, but for late answers about names.
    fn answer(&mut self, deadline: Instant) -> Result<Option<String>> {
        loop {
            match self.read_line(deadline)? {
                Some(line) if matches!(field(&line, "cmd"), Some("publish_result" | "lookup_result")) => {}
                answer => return Ok(answer),
            }
        }
    }

    /// `None` on timeout.
    fn read_line(&mut self, deadline: Instant) -> Result<Option<String>> {
        let mut bytes = [0; 512];
        loop {
            if let Some(line) = self.unread.take()? {
                return Ok(Some(line));
            }
            let Some(left) = deadline.checked_duration_since(os::now()) else { return Ok(None) };
            if sleep_on([self.socket.as_fd()], Some(left))[0] {
                match self.socket.read(&mut bytes) {
                    Ok(0) => return Err(Error::new(ErrorKind::PeerLost, "the launcher has gone")),
                    Ok(count) => self.unread.add(&bytes[..count]),
                    Err(cause) if would_block(&cause) => {}
                    Err(cause) => return Err(Error::system("read from the launcher", &cause)),
                }
            }
        }
    }
}

impl Backend for Client {
    fn publish(&mut self, round: usize, address: &Address) -> Result<()> {
        let key = self.key(round, self.rank_info.rank);
        self.ask(&format!("put {key} value={address}"), "put_result")?;
        self.send("barrier_in")?;
        let answer = self.await_barrier(round)?;
        self.is_broken = false;
        if is_success(&answer) { Ok(()) } else { Err(refusal("barrier_in", &answer)) }
    }

    fn look_up(&mut self, round: usize, rank: usize) -> Result<Address> {
        let answer = self.ask(&format!("get {}", self.key(round, rank)), "get_result")?;
        field(&answer, "value").unwrap_or_default().parse()
    }

    fn leave(&mut self) {
        // After `finalize` the launcher closes the socket, which `MPI_Finalize` still needs for its own
        // `finalize`.
        if !has_started_mpi() {
            let _ = self.ask("finalize", "finalize_ack");
        }
    }
}
