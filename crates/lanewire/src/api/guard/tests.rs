//! A panic inside the engine, which only a fault in the library can cause.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc::{Sender, channel},
    time::Duration,
};

use crate::{
    api::{Context, Worker},
    error::{ErrorKind, Result},
    message::Filter,
    protocol::{Engine, Task},
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Panics in the turn of the owner, or in that of the service thread.
struct Fault {
    in_owner: bool,
    told: Sender<()>,
}

impl Task for Fault {
    fn advance(&mut self, _: &mut Engine, is_owner: bool) -> Option<Result<usize>> {
        if is_owner == self.in_owner {
            let _ = self.told.send(());
            resume_unwind(Box::new("a fault"));
        }
        None
    }

    fn withdraw(&mut self, _: &mut Engine) {}
}

fn workers() -> [Worker; 2] {
    let context = Context::builder().ignore_environment().transports("shm").build().unwrap();
    [(); 2].map(|()| context.worker().unwrap())
}

#[test]
fn a_panic_stops_the_worker_and_frees_its_buffers() {
    for in_owner in [true, false] {
        let ([mut victim, mut peer], (told, has_panicked)) = (workers(), channel());
        let to_victim = peer.connect(&victim.address()).unwrap();
        peer.wait_connected(to_victim).unwrap();
        let request = victim.start_recv(1, vec![0u8; 4]);
        victim.enter().unwrap().start_owned(Box::new(Fault { in_owner, told }), None);
        if in_owner {
            let wait = AssertUnwindSafe(|| victim.recv(Filter::tag(2).timeout(TIMEOUT), &mut [0u8; 4]));
            catch_unwind(wait).unwrap_err();
        }
        has_panicked.recv_timeout(TIMEOUT).unwrap();

        let _ = peer.send(to_victim, 1, b"late");
        let lost = peer.recv_payload(Filter::any().source(to_victim).timeout(TIMEOUT)).unwrap_err();
        assert_eq!(lost.kind(), ErrorKind::PeerLost, "{lost}");
        let failed = victim.wait(request).unwrap_err();
        assert_eq!(failed.buffer, [0; 4]);
        for error in [failed.error, victim.recv_payload(1).unwrap_err(), victim.close().unwrap_err()] {
            assert!(error.to_string().contains("panic inside Lanewire"), "{error}");
        }

        // The service thread, which the two share, still serves the other.
        let mut late = peer.context().worker().unwrap();
        let to_peer = late.connect(&peer.address()).unwrap();
        late.send(to_peer, crate::message::Envelope::tag(1).timeout(TIMEOUT), b"").unwrap();
    }
}
