//! A server that child processes run, and how a test talks to it.

use lanewire::{Endpoint, Worker};

use crate::support::{Parent, assert_pattern, pattern, serve_echo};

const ECHO: u16 = 1;

/// Tells the parent the worker's address, and answers calls for ever.
pub fn serve(parent: &Parent, mut worker: Worker) {
    serve_echo(&mut worker, ECHO);
    parent.say(worker.address());
    loop {
        worker.wait_for_activity(None).unwrap();
    }
}

pub fn echo(client: &mut Worker, server: Endpoint, len: usize) -> lanewire::Result<()> {
    client.call(server, ECHO, &pattern(1, len)).map(|reply| assert_pattern(reply.payload(), 1, len))
}
