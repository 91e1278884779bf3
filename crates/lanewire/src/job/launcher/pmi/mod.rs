//! A client of PMI-1, the line protocol of `lanewire run`, MPICH's `mpiexec` and `srun --mpi=pmi2`.

pub mod answers;

use std::{
    os::fd::AsFd,
    time::{Duration, Instant},
};

use answers::{Lines, field, is_success, refusal};

use super::{Backend, ROLL_CALL, RankInfo, not_joined, number, roll_call, timed_out};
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
        if let Some(answer) = self.barrier_end(start + self.timeout / 10)? {
            return Ok(answer);
        }
        let deadline = start + self.timeout;
        self.write(&format!("publish_name {service}-{rank} port=waiting"))?;
        let is_named = self.answer(deadline + ROLL_CALL)?.is_some_and(|answer| is_success(&answer));
        if let Some(answer) = self.barrier_end(deadline)? {
            return Ok(answer);
        }
        let (end, mut is_in_step) = (os::now() + ROLL_CALL, true);
        let missing = roll_call(if is_named { size } else { 0 }, |rank| {
            let asked = self.write(&format!("lookup_name {service}-{rank}"));
            let answer = asked.and_then(|()| self.answer(end)).ok().flatten();
            is_in_step = answer.is_some();
            answer.map(|answer| is_success(&answer) && field(&answer, "port").is_some())
        });
        self.barrier_out.take().filter(|_| is_in_step).ok_or_else(|| not_joined(&missing, self.timeout))
    }

    fn barrier_end(&mut self, deadline: Instant) -> Result<Option<String>> {
        self.barrier_out.take().map_or_else(|| self.read_line(deadline), |answer| Ok(Some(answer)))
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

    fn answer(&mut self, deadline: Instant) -> Result<Option<String>> {
        loop {
            match self.read_line(deadline)? {
                Some(line) if field(&line, "cmd") == Some("barrier_out") => self.barrier_out = Some(line),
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
