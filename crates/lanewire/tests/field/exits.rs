//! Processes that exit while their workers are open.
#![allow(unsafe_code)]

use std::{
    mem, process,
    sync::{Mutex, mpsc::channel},
    thread,
    time::{Duration, Instant},
};

use lanewire::{Address, Endpoint, Envelope, ErrorKind, Filter, Flow, Level, Remote, Rights, Worker};

use crate::{
    server::{echo, serve},
    support::{
        Child, MIB, Parent, Role, STEP_TIMEOUT, Settings, Transport, assert_mentions, assert_pattern,
        eventually, failure, pattern, usage::field_of,
    },
};

between_workers!(
    completed_sends_arrive_and_the_peer_is_then_lost,
    they_arrive_when_another_thread_waits_in_the_worker,
    they_arrive_when_another_thread_keeps_sending,
    they_arrive_from_a_shared_worker_whose_lock_is_held,
    they_arrive_when_a_handler_exits,
    they_arrive_when_a_signal_handler_interrupts_a_sleep,
    they_arrive_from_a_handler_that_uses_another_worker,
    an_exit_handler_may_still_use_and_close_a_worker,
    a_forked_child_does_not_deliver_its_parents_sends,
    all_workers_share_one_deadline_and_print_their_losses,
    a_dropped_worker_prints_its_loss,
    messages_without_a_handler_are_printed_if_no_callback_hears,
    operations_that_never_completed_do_not_delay_it,
    an_idle_peer_that_is_stopped_does_not_delay_it,
    an_unfinished_message_is_delivered_for_a_completed_one_behind_it,
    the_buffers_of_raw_calls_are_not_touched,
    two_processes_that_owe_each_other_both_end,
);

const COUNT: u64 = 2000;
const TAG: u64 = 1;
/// An exit that waits for this fails the test's watchdog.
const NO_DEADLINE: Settings<'_> = &[("close_timeout", "1h")];
const SHORT_DEADLINE: Settings<'_> = &[("close_timeout", "1s")];
/// With this at the receiver, most completed sends wait at their sender until they are received.
const SMALL_BUDGET: Settings<'_> = &[("unmatched_budget", "64K")];

fn connected(parent: &Parent, mut worker: Worker) -> (Worker, Endpoint) {
    let to = worker.connect(&parent.hear::<Address>()).unwrap();
    worker.wait_connected(to).unwrap();
    (worker, to)
}

fn send_all(worker: &mut Worker, to: Endpoint) {
    (0..COUNT).for_each(|number| worker.send(to, TAG, &[number; 16]).unwrap());
}

/// Gives the sender.
fn receive_all(worker: &mut Worker) -> Endpoint {
    let receive = |number| {
        let mut words = [0u64; 16];
        let status = worker.recv(Filter::tag(TAG).timeout(STEP_TIMEOUT), &mut words);
        let source = status.unwrap_or_else(|error| panic!("message {number}: {error}")).source();
        assert_eq!(words, [number; 16]);
        source
    };
    (0..COUNT).map(receive).last().unwrap()
}

fn start(role: &Role, worker: &Worker) -> Child {
    let mut child = role.spawn();
    child.say(worker.address());
    child
}

/// The child says "sent" just before it exits, and only then does anything get received.
fn assert_all_arrive(role: &Role, transport: Transport) {
    let mut worker = transport.worker_with(SMALL_BUDGET);
    let mut child = start(role, &worker);
    assert_eq!(child.hear::<String>(), "sent");
    let from = receive_all(&mut worker);
    assert_eq!(child.finish(), "");
    failure(worker.recv_payload(Filter::tag(99).source(from)), ErrorKind::PeerLost);
    transport.assert_used_by(&mut worker);
}

fn exit_now(parent: &Parent) -> ! {
    parent.say("sent");
    process::exit(0)
}

fn completed_sends_arrive_and_the_peer_is_then_lost(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let (mut worker, to) = connected(&parent, transport.worker_with(NO_DEADLINE));
        send_all(&mut worker, to);
        exit_now(&parent)
    });
    assert_all_arrive(&sender, transport);
}

fn they_arrive_when_another_thread_waits_in_the_worker(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let ((mut worker, to), (tell, sent)) =
            (connected(&parent, transport.worker_with(NO_DEADLINE)), channel());
        thread::spawn(move || {
            send_all(&mut worker, to);
            tell.send(rustix::thread::gettid()).unwrap();
            worker.recv_payload(99)
        });
        await_sleep(sent.recv().unwrap());
        exit_now(&parent)
    });
    assert_all_arrive(&sender, transport);
}

fn await_sleep(thread: rustix::process::Pid) {
    let status = format!("/proc/self/task/{}/status", thread.as_raw_nonzero());
    eventually(|| field_of(&status, "State").starts_with('S'));
}

fn they_arrive_when_another_thread_keeps_sending(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let ((mut worker, to), (tell, sent)) =
            (connected(&parent, transport.worker_with(NO_DEADLINE)), channel());
        thread::spawn(move || {
            for number in 0..100_000u64 {
                worker.send(to, TAG, &[number; 16]).unwrap();
                if number >= COUNT {
                    Parent.say(number);
                    let _ = tell.send(());
                }
            }
            mem::forget(worker);
        });
        sent.recv().unwrap();
    });
    let mut worker = transport.worker_with(SMALL_BUDGET);
    let mut child = start(&sender, &worker);
    assert_eq!(child.hear::<u64>(), COUNT);
    let last_completed = thread::spawn(move || (child.last_words().parse().unwrap_or(COUNT), child.finish()));
    let from = Filter::any().source(receive_all(&mut worker));
    let further = (0..).take_while(|_| worker.recv_payload(from).is_ok()).count() as u64;
    let (last_completed, complaints) = last_completed.join().unwrap();
    assert!(COUNT + further > last_completed, "{further} more came, but send {last_completed} had completed");
    assert_eq!(complaints, "");
}

fn they_arrive_from_a_shared_worker_whose_lock_is_held(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let (worker, to) = connected(&parent, transport.worker_with(NO_DEADLINE));
        let (shared, driver) = worker.share().unwrap();
        driver.spawn_thread().unwrap();
        let _: lanewire::Result<()> = shared.with(|worker| {
            send_all(worker, to);
            exit_now(&parent)
        });
    });
    assert_all_arrive(&sender, transport);
}

/// The messages behind the one that is handled lie unparsed, and the credit comes behind those.
fn they_arrive_when_a_handler_exits(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let (mut worker, _) = connected(&parent, transport.worker_with(NO_DEADLINE));
        worker.on_message(1, |message| {
            if message.payload()[0] == 20 {
                for number in 0..COUNT {
                    assert_eq!(
                        message.try_send(message.source(), TAG, &[number; 16]).unwrap(),
                        Flow::Accepted
                    );
                }
                exit_now(&Parent);
            }
        });
        parent.say(worker.address());
        loop {
            worker.progress().unwrap();
        }
    });
    let mut worker = transport.worker_with(SMALL_BUDGET);
    let mut child = start(&sender, &worker);
    let to = worker.connect(&child.hear()).unwrap();
    (0..100u8).for_each(|number| worker.send_active(to, 1, &[number; 77]).unwrap());
    receive_all(&mut worker);
    assert_eq!(child.finish(), "");
    failure(worker.recv_payload(Filter::any().source(to)), ErrorKind::PeerLost);
}

fn they_arrive_when_a_signal_handler_interrupts_a_sleep(transport: Transport) {
    extern "C" fn leave(_: i32) {
        // SAFETY: this is what many programs in C do.
        unsafe { libc::exit(0) }
    }
    let sender = Role::new("sender", |parent| {
        let (mut worker, to) = connected(&parent, transport.worker_with(NO_DEADLINE));
        send_all(&mut worker, to);
        // SAFETY: the handler is a plain function, and `pthread_self` has no conditions.
        let (this, id) = unsafe {
            libc::signal(libc::SIGUSR1, leave as extern "C" fn(i32) as usize);
            (libc::pthread_self(), rustix::thread::gettid())
        };
        thread::spawn(move || {
            // By then the last timer for what was sent has run.
            thread::sleep(Duration::from_secs(1));
            await_sleep(id);
            // SAFETY: the thread lives, as its receive never ends.
            unsafe { libc::pthread_kill(this, libc::SIGUSR1) };
            thread::sleep(Duration::from_millis(100));
            Parent.say("sent");
        });
        worker.recv_payload(99).unwrap();
    });
    assert_all_arrive(&sender, transport);
}

fn they_arrive_from_a_handler_that_uses_another_worker(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let ((mut worker, to), (tell, entered)) =
            (connected(&parent, transport.worker_with(NO_DEADLINE)), channel());
        let (own, mut inner) =
            (worker.connect(&worker.address()).unwrap(), transport.worker_with(NO_DEADLINE));
        send_all(&mut worker, to);
        worker.on_message(1, move |_| {
            tell.send(()).unwrap();
            failure(inner.probe(Filter::any().timeout(Duration::from_millis(300))), ErrorKind::TimedOut);
        });
        thread::spawn(move || worker.send_active(own, 1, b"").and_then(|()| worker.recv_payload(99)));
        entered.recv().unwrap();
        exit_now(&parent)
    });
    assert_all_arrive(&sender, transport);
}

fn an_exit_handler_may_still_use_and_close_a_worker(transport: Transport) {
    static KEPT: Mutex<Option<(Worker, Endpoint)>> = Mutex::new(None);
    extern "C" fn finalize() {
        let (mut worker, to) = KEPT.lock().unwrap().take().unwrap();
        echo(&mut worker, to, MIB).unwrap();
        worker.close().unwrap();
        Parent.say("closed");
    }
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    let client = Role::new("client", |parent| {
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(finalize) };
        *KEPT.lock().unwrap() = Some(connected(&parent, transport.worker()));
    });
    let (mut server, mut client) = (server.spawn(), client.spawn());
    client.say(server.hear::<Address>());
    assert_eq!((client.hear::<String>(), client.finish()), ("closed".into(), String::new()));
}

fn a_forked_child_does_not_deliver_its_parents_sends(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let (mut worker, to) = connected(&parent, transport.worker_with(NO_DEADLINE));
        send_all(&mut worker, to);
        let mut status = -1;
        // SAFETY: the child only exits, and the parent's other threads hold no lock that this takes.
        unsafe {
            match libc::fork() {
                0 => libc::exit(0),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
        exit_now(&parent)
    });
    assert_all_arrive(&sender, transport);
}

fn all_workers_share_one_deadline_and_print_their_losses(transport: Transport) {
    const WORKERS: usize = 20;
    let sender = Role::new("sender", |parent| {
        let (address, context) = (parent.hear(), transport.context(SHORT_DEADLINE));
        for mut worker in (0..WORKERS).map(|_| context.worker().unwrap()) {
            let to = worker.connect(&address).unwrap();
            worker.wait_connected(to).unwrap();
            (0..10)
                .for_each(|_| assert_eq!(worker.try_send(to, TAG, &[0u8; 30_000]).unwrap(), Flow::Accepted));
            mem::forget(worker);
        }
        parent.say("sent");
    });
    let worker = transport.worker_with(SMALL_BUDGET);
    let mut child = start(&sender, &worker);
    child.hear::<String>();
    let (began, complaints) = (Instant::now(), child.finish());
    assert!(
        began.elapsed() < Duration::from_secs(WORKERS as u64 - 2),
        "each worker had a deadline of its own"
    );
    assert_eq!(complaints.lines().count(), WORKERS, "{complaints}");
    let peer = format!("{:016x}", worker.address().worker_id());
    complaints
        .lines()
        .for_each(|line| assert_mentions(line, &["lost at exit", &peer, "LANEWIRE_CLOSE_TIMEOUT"]));
}

fn messages_without_a_handler_are_printed_if_no_callback_hears(transport: Transport) {
    let role = Role::new("receiver", move |parent| {
        let mut worker = transport.worker();
        parent.say(worker.address());
        worker.recv_payload(TAG).unwrap();
        worker.progress().unwrap();
    });
    let (mut child, mut worker) = (role.spawn(), transport.worker());
    let to = worker.connect(&child.hear()).unwrap();
    (0..100).for_each(|_| worker.send_active(to, 77, b"").unwrap());
    failure(worker.call(to, 77, b""), ErrorKind::Rejected);
    worker.send(to, TAG, b"").unwrap();
    let printed = child.finish();
    assert_eq!(printed.matches("handler 77, which is not set here").count(), 8, "{printed}");
}

fn a_dropped_worker_prints_its_loss(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        for is_shared in [false, true] {
            let (mut worker, to) = connected(&parent, transport.worker_with(SHORT_DEADLINE));
            send_all(&mut worker, to);
            if is_shared { drop(worker.share()) } else { drop(worker) }
        }
    });
    let worker = transport.worker_with(SMALL_BUDGET);
    let mut child = start(&sender, &worker);
    child.say(worker.address());
    let complaints = child.finish();
    assert_eq!(complaints.lines().count(), 2, "{complaints}");
    complaints.lines().for_each(|line| assert_mentions(line, &["may be lost", "LANEWIRE_CLOSE_TIMEOUT"]));
}

fn operations_that_never_completed_do_not_delay_it(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let (mut worker, to) = connected(&parent, transport.worker_with(NO_DEADLINE));
        let _receive = worker.start_recv_payload(99);
        let _sends = [2, 3].map(|tag| worker.start_send(to, tag, vec![0u8; 4 * MIB]));
        send_all(&mut worker, to);
        exit_now(&parent)
    });
    assert_all_arrive(&sender, transport);
}

fn an_idle_peer_that_is_stopped_does_not_delay_it(transport: Transport) {
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    let client = Role::new("client", |parent| {
        let [mut open, mut closed] = [(); 2].map(|()| connected(&parent, transport.worker_with(NO_DEADLINE)));
        for (worker, to) in [&mut open, &mut closed] {
            worker.send(*to, TAG, b"completed").unwrap();
            // A reply may leave before the acknowledgement of its call, but a confirmation does not.
            worker.send(*to, Envelope::tag(TAG).level(Level::Delivered), b"").unwrap();
        }
        parent.say("idle");
        parent.wait();
        let _unfinished = open.0.start_send(open.1, 2, vec![0u8; 4 * MIB]);
        // This fills the lane, behind what has completed.
        let put = open.0.start_put(&Remote::at(open.1, lanewire::Key::from_bits(1), 0), vec![0u8; 32 * MIB]);
        assert_eq!(open.0.wait_any(&[put], Some(Duration::from_millis(100))), None);
        closed.0.expect_exit();
        closed.0.close().unwrap();
        process::exit(0);
    });
    let (mut server, mut client) = (server.spawn(), client.spawn());
    let address: Address = server.hear();
    client.say(format_args!("{address}\n{address}"));
    client.hear::<String>();
    server.stop();
    client.say("go");
    assert_eq!(client.finish(), "");
}

fn an_unfinished_message_is_delivered_for_a_completed_one_behind_it(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let (mut worker, to) = connected(&parent, transport.worker_with(NO_DEADLINE));
        let _unfinished = worker.start_send(to, TAG, pattern(1, 4 * MIB));
        worker.send(to, TAG, &pattern(2, 8)).unwrap();
        exit_now(&parent)
    });
    let mut worker = transport.worker();
    let mut child = start(&sender, &worker);
    child.hear::<String>();
    // The sender asks meanwhile whether it may leave.
    failure(worker.probe(Filter::tag(99).timeout(Duration::from_millis(300))), ErrorKind::TimedOut);
    for (seed, len) in [(1, 4 * MIB), (2, 8)] {
        assert_pattern(&worker.recv_payload(Filter::tag(TAG).timeout(STEP_TIMEOUT)).unwrap().1, seed, len);
    }
    assert_eq!(child.finish(), "");
}

fn the_buffers_of_raw_calls_are_not_touched(transport: Transport) {
    const LEN: usize = 4 * MIB;
    let sender = Role::new("sender", |parent| {
        let (mut worker, to) = connected(&parent, transport.worker_with(NO_DEADLINE));
        // SAFETY: the peer leaves these operations alone until the exit has begun, which is what is tested.
        let region = unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let gone = libc::mmap(std::ptr::null_mut(), LEN, libc::PROT_NONE, flags, -1, 0).cast::<u8>();
            let _ = (
                worker.raw().recv(3, gone, LEN, 1).unwrap(),
                worker.raw().send(to, 2, gone, LEN, 2).unwrap(),
            );
            worker.context().register_raw(gone, LEN).unwrap()
        };
        let mut plan = lanewire::Plan::new();
        plan.queue().recv(6, region.part(..).unwrap());
        plan.queue().send(to, 7, region.part(..).unwrap());
        let _running = worker.start_plan(plan);
        worker.send(to, 4, &[region.key(.., Rights::ALL).unwrap()]).unwrap();
        send_all(&mut worker, to);
        exit_now(&parent)
    });
    let mut worker = transport.worker_with(SMALL_BUDGET);
    let child = start(&sender, &worker);
    let mut key = [0u64];
    let from = worker.recv(4, &mut key).unwrap().source();
    // Only the exit refuses a message that nothing has asked for.
    assert_mentions(failure(worker.send(from, 5, &pattern(1, LEN)), ErrorKind::PeerLost), &["exits"]);
    worker.send(from, 3, b"for the receive").unwrap();
    worker.send(from, 6, b"for the plan").unwrap();
    let _of_the_plan = worker.start_recv_payload(Filter::tag(7).source(from));
    failure(worker.put(&Remote::at(from, lanewire::Key::from_bits(key[0]), 0), b"put"), ErrorKind::Denied);
    let unfinished = worker.start_recv_payload(Filter::tag(2).source(from));
    receive_all(&mut worker);
    assert_eq!(child.finish(), "");
    failure(worker.wait(unfinished), ErrorKind::PeerLost);
}

fn two_processes_that_owe_each_other_both_end(transport: Transport) {
    let either = Role::new("either", |parent| {
        let worker = transport.worker_with(&[NO_DEADLINE[0], SMALL_BUDGET[0]]);
        parent.say(worker.address());
        let (mut worker, to) = connected(&parent, worker);
        send_all(&mut worker, to);
        parent.say("sent");
        parent.wait();
        process::exit(0);
    });
    let mut both = [(); 2].map(|()| either.spawn());
    let addresses = both.each_mut().map(|child| child.hear::<Address>());
    both.iter_mut().zip(addresses.iter().rev()).for_each(|(child, address)| child.say(address));
    both.iter_mut().for_each(|child| drop(child.hear::<String>()));
    both.iter_mut().for_each(|child| child.say("go"));
    both.into_iter().for_each(|child| drop(child.finish()));
}
