//! The server and the client of `docs/async.md`. Their copies differ only in the port, which is a free one.

use std::process::Command;

use crate::support::{Parent, Role, SECRET, watched};

/// Sends a program's output to the test.
macro_rules! println {
    ($($text:tt)*) => { crate::support::Parent.say(format!($($text)*)) };
}

macro_rules! program {
    ($name:ident, $file:literal) => {
        mod $name {
            use super::place;
            include!($file);
            pub const TEXT: &str = include_str!($file);
            pub const MAIN: fn() -> lanewire::Result<()> = main;
        }
    };
}

program!(server, "documented/server.rs");
program!(client, "documented/client.rs");

fn place() -> String {
    Parent.hear()
}

#[test]
fn the_page_shows_these_programs() {
    let page = include_str!("../../../../docs/async.md");
    for text in [server::TEXT, client::TEXT] {
        let block = format!("```rust\n{}```", text.replace("&place()", "\"127.0.0.1:7000\""));
        assert!(page.contains(&block), "docs/async.md does not show this program:\n{block}");
    }
}

#[test]
fn the_client_gets_its_sum_from_the_server() {
    watched(|| {
        let server = Role::new("server", |_| server::MAIN().unwrap());
        let client = Role::new("client", |_| client::MAIN().unwrap());
        let set_environment = |command: &mut Command| {
            command.env("LANEWIRE_SECRET", SECRET).env("LANEWIRE_DEVICES", "127.0.0.1");
            // A thread for each core of a large host would exceed a child's limit on memory.
            command.env("TOKIO_WORKER_THREADS", "2");
        };
        let mut server = server.spawn_with(set_environment);
        server.say("127.0.0.1:0");
        let greeting: String = server.hear();
        let mut client = client.spawn_with(set_environment);
        client.say(greeting.strip_prefix("listening on ").unwrap());
        assert_eq!(client.hear::<String>(), "2 + 3 = 5");
        assert_eq!(client.finish(), "");
    });
}
