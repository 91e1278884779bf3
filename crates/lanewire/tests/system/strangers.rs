//! The bound on unfinished handshakes, which takes more descriptors than a plain user may have.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{defaults, hosts::Host, watched};

const MOST_HANDSHAKES: usize = 2048;

#[test]
fn replayed_requests_do_not_pile_up() {
    watched(|| {
        let most = getrlimit(Resource::Nofile).maximum.max(Some(3 * MOST_HANDSHAKES as u64));
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        let (host, settings) = (Host::new(), || defaults().secret("recorded").set("connect_timeout", "1h"));
        let (mut client, mut server) = (host.node(settings()), host.node(settings()));
        let door = server.worker().listen("127.0.0.1:0").unwrap();

        let (recorder, mut request) = (TcpListener::bind("127.0.0.1:7000").unwrap(), [0; 256]);
        client.worker().dial_lazily("127.0.0.1:7000").unwrap();
        let mut recorded = recorder.accept().unwrap().0;
        let len = recorded.read(&mut request).unwrap();
        let replay = |_| {
            let mut stream = TcpStream::connect(door).unwrap();
            stream.write_all(&request[..len]).unwrap();
            stream.read_exact(&mut [0]).unwrap();
            stream
        };
        let mut replays: Vec<_> = (0..=MOST_HANDSHAKES).map(replay).collect();

        let oldest_reply = replays[0].read_to_end(&mut Vec::new()).unwrap();
        assert!(oldest_reply > 64, "the request was refused, so it was never held");
        assert_eq!(server.worker().stats().unwrap().lanes, []);
        let endpoint = client.worker().dial(&door.to_string()).unwrap();
        client.exchange(endpoint, &mut server);
    });
}
