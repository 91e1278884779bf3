//! Answers the clients of a context's status socket.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        mpsc::{RecvTimeoutError, sync_channel},
    },
    time::{Duration, Instant},
};

use super::{
    ASK_JOB, NAME_PREFIX,
    relay::{Asker, LIFETIME},
};
use crate::{
    api::{Worker, shared::Shared},
    handover::Acceptor,
    os::{
        self,
        cross_memory::credentials_behind,
        fork,
        poller::sleep_on,
        socket::{Socket, would_block},
    },
    wire::{
        encode,
        status::{Bytes, StatusMessage},
    },
};

const MAX_CLIENTS: usize = 8;
/// The pieces that may wait for a client, of up to 4 KB each.
const MAX_PIECES: usize = 4096;
/// How often a thread looks whether its client has gone, or has room again.
const TICK: Duration = Duration::from_millis(10);

struct Server {
    socket: Socket,
    /// Each client's thread holds a clone.
    clients: Arc<()>,
}

/// `None` where a sandbox has no abstract sockets. The process then works, but cannot be looked at.
pub fn listen() -> Option<Box<dyn Acceptor>> {
    let name = format!("{NAME_PREFIX}{}/{:016x}", std::process::id(), os::random_id().ok()?);
    Some(Box::new(Server { socket: Socket::listen_unix(&name).ok()?, clients: Arc::default() }))
}

impl Acceptor for Server {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn accept(&self, workers: Vec<u64>) {
        // Other users' connections are dropped in batches, so that they cannot keep the owner's waiting for long.
        let is_allowed = |client: &Socket| {
            [0, rustix::process::geteuid().as_raw()].contains(&credentials_behind(client).uid)
        };
        let client =
            (0..64).map_while(|_| self.socket.accept().ok()).find(|it| is_allowed(it) && !it.has_hung_up());
        if let Some(client) = client.filter(|_| Arc::strong_count(&self.clients) <= MAX_CLIENTS) {
            let place = self.clients.clone();
            let _ =
                os::thread::spawn_quiet("lanewire-status", move || drop((serve(&client, workers), place)));
        }
    }
}

/// Passes on the pieces of reports until the client has had enough.
fn serve(client: &Socket, workers: Vec<u64>) -> io::Result<()> {
    let (deadline, mut request) = (Instant::now() + LIFETIME, [0]);
    sleep_on([client.as_fd()], Some(LIFETIME));
    client.read(&mut request)?;
    let ((sender, pieces), query) = (sync_channel(MAX_PIECES), os::random_id()?);
    write(client, &StatusMessage::Workers(workers.clone().into()), deadline)?;
    for shared in workers.into_iter().filter_map(fork::find::<Shared>) {
        let (asker, relay) = (Asker::Local(sender.clone()), shared.relay.clone());
        // A worker that is busy in a handler gets no pile of these.
        if shared.mail.lock().is_ok_and(|mail| mail.len() < 1024) {
            Worker::post_call(
                shared.id,
                Box::new(move |engine| {
                    match request {
                        _ if engine.poison_error().is_some() => {}
                        [ASK_JOB] => relay.spread(engine, query, asker),
                        _ => relay.answer(engine, query, &asker),
                    }
                    engine.pump_all();
                }),
            );
        }
    }
    drop(sender);
    while Instant::now() < deadline {
        match pieces.recv_timeout(TICK) {
            Ok(piece) => write(client, &StatusMessage::Piece { query, piece }, deadline)?,
            Err(RecvTimeoutError::Timeout) if !client.has_hung_up() => {}
            Err(_) => break,
        }
    }
    Ok(())
}

fn write(client: &Socket, message: &StatusMessage, deadline: Instant) -> io::Result<()> {
    let mut rest = &encode(&Bytes(encode(message)))[..];
    while !rest.is_empty() {
        match client.write(rest) {
            Err(error) if would_block(&error) && Instant::now() < deadline => std::thread::sleep(TICK),
            written => rest = &rest[written?..],
        }
    }
    Ok(())
}
