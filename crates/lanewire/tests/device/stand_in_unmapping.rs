//! A peer that is slow to unmap, because its driver waits or it is stopped.
#![allow(unsafe_code)]

use std::{
    fs, process, ptr,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use lanewire::{
    DeviceBuffer, Envelope, ErrorKind, Key, Remote, Result, Rights, Status, Worker,
    raw::{Started, Ticket, detect_device_memory},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    assert_filled, driver, filled,
    mappings::{Link, receiver},
    messages::LONG,
    support::{Role, Transport, eventually, failure, isolated, pattern, watched},
    zeroed,
};

/// Longer than a buffer's last handle waits.
const LONG_STOP: Duration = Duration::from_millis(1300);

impl Link {
    /// Sends as a C program does, so that nothing in the library keeps the memory.
    fn start_raw(&mut self, buffer: &DeviceBuffer, envelope: Envelope) -> Ticket {
        assert!(detect_device_memory());
        let piece = (ptr::with_exposed_provenance(buffer.address().unwrap()), buffer.len());
        // SAFETY: each test keeps the buffer until the send has ended.
        let started = unsafe { self.worker.raw().send_pieces(self.peer, envelope, &[piece], 7) };
        let Ok(Started::Pending(ticket)) = started else { panic!("{started:?}") };
        ticket
    }

    /// Returns once the child has mapped the buffer, and has stopped in this call of its driver.
    fn stop_in(&mut self, call: &str, buffer: &DeviceBuffer, envelope: Envelope) -> Ticket {
        self.ask(&format!("stop_at {call}"));
        self.child.say("length");
        let (ticket, stat) = (self.start_raw(buffer, envelope), format!("/proc/{}/stat", self.child.pid()));
        eventually(|| fs::read_to_string(&stat).unwrap().contains(") T "));
        ticket
    }

    /// The send stays pending, and the worker serves others meanwhile.
    fn assert_pending_for(&mut self, time: Duration) {
        let (start, own) = (Instant::now(), self.worker.connect(&self.worker.address()).unwrap());
        while start.elapsed() < time {
            assert!(self.worker.raw().poll().unwrap().is_none());
            self.worker.send(own, 2, &[1u8]).unwrap();
            self.worker.recv(2, &mut [0u8]).unwrap();
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn result(&mut self) -> Result<Status> {
        let mut completion = None;
        eventually(|| {
            completion = self.worker.raw().poll().unwrap();
            completion.is_some()
        });
        completion.unwrap().result
    }
}

#[test]
fn a_receiver_goes_on_while_its_driver_waits_to_unmap() {
    watched(|| {
        let role = receiver();
        for (held, failing) in
            [("cuIpcCloseMemHandle", ""), ("cuMemUnmap", ""), ("cuMemUnmap", "cuMemSetAccess")]
        {
            let mut link = Link::new(&role, &[]);
            let buffer = if held.contains("Ipc") { filled(1, LONG) } else { driver::segments(3) };
            buffer.write(0, &pattern(1, buffer.len())).unwrap();
            link.ask(&format!("hold {held}"));
            if !failing.is_empty() {
                link.ask(&format!("fail {failing}"));
            }
            assert_eq!(link.is_mapped(&buffer, 1, "device"), failing.is_empty());
            eventually(|| link.ask("count calls held") == "1");
            assert!(!link.is_mapped(&filled(2, 64), 2, "device"));
            assert_eq!(link.ask("count mappings"), "1");
            link.ask("hold nothing");
            eventually(|| link.ask("count mappings") == "0");
        }
    });
}

#[test]
fn buffers_that_were_sent_once_keep_no_descriptors() {
    watched(|| {
        let role = receiver();
        isolated(|| {
            let (mut link, whole) = (Link::new(&role, &[]), filled(1, LONG));
            setrlimit(Resource::Nofile, Rlimit { current: Some(48), ..getrlimit(Resource::Nofile) }).unwrap();
            let start = ptr::with_exposed_provenance_mut(whole.address().unwrap());
            // SAFETY: the whole buffer keeps the memory.
            let buffers =
                [(); 14].map(|()| unsafe { DeviceBuffer::from_raw(start, LONG, whole.clone()) }.unwrap());
            for buffer in &buffers {
                link.ask("hold cuIpcCloseMemHandle");
                assert!(link.is_mapped(buffer, 1, "device"), "{}", link.way());
                link.ask("hold nothing");
                eventually(|| link.ask("count mappings") == "0");
            }
        });
    });
}

// In the tests below, the stand-in aborts the process if a buffer is freed while the child has it mapped.

#[test]
fn a_raw_send_ends_only_when_its_peer_has_unmapped_or_died() {
    watched(|| {
        let role = receiver();
        isolated(|| {
            for is_killed in [false, true] {
                let (mut link, buffer) = (Link::new(&role, &[]), filled(1, LONG));
                link.ask("hold cuIpcCloseMemHandle");
                link.child.say("length");
                let ticket = link.start_raw(&buffer, Envelope::tag(1));
                assert_eq!(link.child.hear::<usize>(), LONG);
                eventually(|| {
                    link.assert_pending_for(Duration::from_millis(1));
                    link.way().contains("for one copy")
                });
                link.child.stop();
                link.worker.raw().cancel(ticket);
                link.assert_pending_for(if is_killed { LONG_STOP / 10 } else { LONG_STOP });
                if is_killed {
                    link.child.kill();
                } else {
                    link.child.resume();
                    link.ask("hold nothing");
                }
                assert_eq!(link.result().unwrap().len(), LONG);
                drop(buffer);
            }
        });
    });
}

#[test]
fn a_raw_send_that_is_given_up_waits_too_and_delivers_nothing() {
    watched(|| {
        let role = receiver();
        isolated(|| {
            let (mut link, buffer) = (Link::new(&role, &[]), filled(1, LONG));
            let ticket = link.stop_in("cuMemcpyAsync", &buffer, Envelope::tag(1));
            assert!(!link.worker.raw().abandon(ticket));
            link.assert_pending_for(LONG_STOP);
            link.child.resume();
            failure(link.result(), ErrorKind::Cancelled);
            drop(buffer);
            link.worker.send(link.peer, 1, &[1u8]).unwrap();
            assert_eq!(link.child.hear::<usize>(), 1);
        });
    });
}

#[test]
fn a_flush_ends_after_the_raw_put_whose_source_is_still_mapped() {
    watched(|| {
        let target = Role::new("target", |parent| {
            let (worker, buffer) = (Transport::SHM.worker(), zeroed(LONG));
            let region = worker.context().register_device(buffer.clone()).unwrap();
            driver::control("stand_in_hold", "cuIpcCloseMemHandle");
            parent.say(worker.address());
            parent.say(region.key(.., Rights::ALL).unwrap().to_bits());
            eventually(|| driver::count("calls held") == 1);
            assert_filled(&buffer, 1);
            parent.say("it has landed");
            parent.wait();
            driver::control("stand_in_hold", "nothing");
            parent.wait();
        });
        isolated(|| {
            let (mut link, buffer) = (Link::new(&target, &[]), filled(1, LONG));
            let remote = Remote::at(link.peer, Key::from_bits(link.child.hear()), 0);
            assert!(detect_device_memory());
            let piece = (ptr::with_exposed_provenance(buffer.address().unwrap()), LONG);
            // SAFETY: the buffer outlives the put.
            let put = unsafe { link.worker.raw().put(&remote, &[piece], 1) };
            assert!(matches!(
                (put, link.worker.raw().flush(link.peer, 2)),
                (Ok(Started::Pending(_)), Ok(Started::Pending(_)))
            ));
            link.child.hear::<String>();
            link.assert_pending_for(LONG_STOP / 4);
            assert!(matches!(link.worker.raw().flush(link.peer, 3), Ok(Started::Pending(_))));
            link.child.say("go on");
            assert_eq!([(); 3].map(|()| link.result().unwrap().len()), [LONG, 0, 0]);
        });
    });
}

#[test]
fn closing_a_worker_waits_for_the_mapping_of_a_raw_send() {
    watched(|| {
        let role = receiver();
        isolated(|| {
            let (mut link, buffer) = (Link::new(&role, &[("close_timeout", "50ms")]), filled(1, LONG));
            link.stop_in("cuMemcpyAsync", &buffer, Envelope::tag(1));
            let Link { child, worker, .. } = link;
            let closing = thread::spawn(move || drop((worker.close(), buffer)));
            thread::sleep(LONG_STOP);
            assert!(!closing.is_finished());
            child.resume();
            closing.join().unwrap();
        });
    });
}

#[test]
fn an_exit_does_not_wait_for_a_stopped_peer() {
    static LEFT_OPEN: Mutex<Option<Worker>> = Mutex::new(None);
    extern "C" fn close() {
        drop(LEFT_OPEN.lock().unwrap().take());
    }
    watched(|| {
        let role = receiver();
        let sender = Role::new("sender", |parent| {
            let (mut link, buffer) = (Link::new(&role, &[("close_timeout", "50ms")]), filled(1, LONG));
            link.stop_in("cuMemcpyAsync", &buffer, Envelope::tag(1));
            *LEFT_OPEN.lock().unwrap() = Some(link.worker);
            if parent.hear() {
                // SAFETY: it is a plain function.
                unsafe { libc::atexit(close) };
            }
            process::exit(0);
        });
        for is_closed_by_handler in [false, true] {
            let mut sender = sender.spawn();
            sender.say(is_closed_by_handler);
            sender.finish();
        }
    });
}
