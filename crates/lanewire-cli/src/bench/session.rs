//! Connecting and disconnecting the two sides: as parent and child, or as client and listener.

use std::{
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use lanewire::{Active, Context, ContextBuilder, ErrorKind};

use super::{
    follower::follow,
    pair::{LeaderCommand, Pair},
    placement::{Cores, pin},
};
use crate::{arguments, output::print, process};

/// The devices of a run on one host.
pub const LOOPBACK: &str = "127.0.0.0/8,::1";

/// The devices for a run on one host. Verbs loops back inside the adapter, so it uses the ports that the user
/// allows.
pub fn devices_for(transport: &str) -> String {
    if transport == "verbs" { std::env::var("LANEWIRE_DEVICES").unwrap_or_default() } else { LOOPBACK.into() }
}

/// The handler that a client calls to reserve a listener. `ping` uses another id, so a client of the wrong
/// command is rejected.
const CLAIM: u16 = 2;
const CLAIM_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    Follower,
    IdlePeers,
}

/// Another process of this program. It is killed when this is dropped.
pub struct ChildProcess {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl ChildProcess {
    /// Starts `lanewire bench ARGUMENTS` on the follower's core, allowed only one transport, within this host.
    pub fn start(
        arguments: &[&str],
        transport: &str,
        cores: Cores,
        spawn: impl FnOnce(Command) -> io::Result<Child>,
    ) -> Result<Self> {
        let mut command = process::own_command()?;
        command.arg("bench").args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.env("LANEWIRE_TRANSPORTS", transport).env("LANEWIRE_DEVICES", devices_for(transport));
        pin(cores.follower)?;
        let spawned = spawn(command);
        pin(cores.leader)?;
        let mut child = spawned.context("cannot start another process")?;
        let output = BufReader::new(child.stdout.take().context("the child has no pipe")?);
        Ok(Self { child, output })
    }

    /// The next address that the process prints.
    pub fn read_address(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.output.read_line(&mut line)? == 0 {
            return Err(anyhow!(
                "a child process {} as it started",
                process::describe_end(self.child.wait()?)
            ));
        }
        Ok(line.trim().into())
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // Both calls fail only for a child that is gone already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The leader's connection to a follower, and the follower's process if it is a child.
pub struct Session {
    // Dropped first, so that after a failure the child is killed before it can report the closed connection.
    child: Option<ChildProcess>,
    pair: Pair,
}

impl Session {
    /// Starts a follower on this host. Addresses are credentials, so they travel through pipes.
    pub fn start(transport: &str, cores: Cores) -> Result<Self> {
        let mut child =
            ChildProcess::start(&["--role=follower"], transport, cores, |mut command| command.spawn())?;
        let mut worker =
            Context::builder().transports(transport).devices(&devices_for(transport)).build()?.worker()?;
        let peer = worker.connect(&child.read_address()?.parse()?)?;
        let mut input = child.child.stdin.take().context("the child has no pipe")?;
        writeln!(input, "{}", worker.address()).context("the second process has gone")?;
        let pair = Pair::new(worker, peer, true).context("cannot reach the second process")?;
        ensure!(pair.transport == transport, "wireup chose {}, not {transport}", pair.transport);
        Ok(Self { child: Some(child), pair })
    }

    pub fn dial(settings: &ContextBuilder, server: &str) -> Result<Self> {
        let mut worker = settings.build()?.worker()?;
        let peer = worker.dial(server)?;
        match worker.call::<u8>(peer, Active::handler(CLAIM).timeout(CLAIM_TIMEOUT), &[]) {
            Err(error) if error.kind() == ErrorKind::Rejected => {
                Err(anyhow!("{server} is no `lanewire bench --listen`, or has a client already"))
            }
            Err(error) => Err(error.into()),
            Ok(_) => Ok(Self { child: None, pair: Pair::new(worker, peer, true)? }),
        }
    }

    /// Runs `work`, and then tells the follower to quit.
    pub fn run(mut self, work: impl FnOnce(&mut Pair) -> Result<()>) -> Result<()> {
        if let Err(error) =
            work(&mut self.pair).and_then(|()| self.pair.command(&LeaderCommand::Quit, |_| Ok(())))
        {
            let is_lost = error.downcast_ref().map(lanewire::Error::kind) == Some(ErrorKind::PeerLost);
            let is_child_lost = self.child.take().is_some() && is_lost;
            let error = self.pair.share_failure(error);
            return Err(if is_child_lost { error.context("the second process has died") } else { error });
        }
        self.pair.worker.close()?;
        if let Some(follower) = &mut self.child {
            let status = follower.child.wait()?;
            ensure!(status.success(), "the second process {}", process::describe_end(status));
        }
        Ok(())
    }
}

/// The child's side of [`Session::start`].
pub fn follow_parent() -> Result<()> {
    let mut worker = Context::new()?.worker()?;
    print(worker.address())?;
    let address = io::stdin().lines().next().context("the first process has gone")??;
    let peer = worker.connect(&address.parse()?)?;
    follow(Pair::new(worker, peer, false)?)
}

/// The listener's side of [`Session::dial`].
pub fn follow_client(settings: &ContextBuilder, host_port: &str) -> Result<()> {
    let mut worker = settings.build()?.worker()?;
    let client = Arc::new(OnceLock::new());
    let first = client.clone();
    worker.on_message(CLAIM, move |message| {
        // A call that gets no reply is rejected, and a reply that fails shows as a lost client.
        if first.set(message.source()).is_ok() {
            let _ = message.reply::<u8>(&[], &[]);
        }
    });
    arguments::listen(&mut worker, host_port)?;
    loop {
        if let Some(&peer) = client.get() {
            return follow(Pair::new(worker, peer, false)?);
        }
        worker.wait_for_activity(None)?;
    }
}
