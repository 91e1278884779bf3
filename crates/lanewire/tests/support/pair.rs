//! A sender and a receiver that one thread drives. On the `self` transport they are the same worker.

use std::{sync::mpsc::Receiver, thread};

use lanewire::{Endpoint, Envelope, Failed, Filter, Request, Status, Worker};

use super::{Settings, Transport, assert_pattern, eventually, pattern};

#[derive(Clone, Copy)]
pub enum Side {
    Sender,
    Receiver,
}

/// A connected sender and receiver. When dropped, it asserts that they used the intended lane.
pub struct Pair {
    transport: Transport,
    /// The receiver is first, so it closes first. The sender's close then does not wait for receives to be
    /// posted.
    workers: Vec<Worker>,
    pub to_receiver: Endpoint,
    pub to_sender: Endpoint,
}

impl Pair {
    pub fn new(transport: Transport) -> Self {
        Self::with(transport, &[])
    }

    pub fn with(transport: Transport, settings: Settings<'_>) -> Self {
        let count = if transport == Transport::OWN { 1 } else { 2 };
        let mut workers: Vec<_> = (0..count).map(|_| transport.worker_with(settings)).collect();
        let (receiver, sender) = (workers[0].address(), workers[count - 1].address());
        let to_receiver = workers[count - 1].connect(&receiver).unwrap();
        workers[count - 1].wait_connected(to_receiver).unwrap();
        let to_sender = workers[0].connect(&sender).unwrap();
        Self { transport, workers, to_receiver, to_sender }
    }

    pub fn side(&mut self, side: Side) -> &mut Worker {
        let at = match side {
            Side::Receiver => 0,
            Side::Sender => self.workers.len() - 1,
        };
        &mut self.workers[at]
    }

    pub fn sender(&mut self) -> &mut Worker {
        self.side(Side::Sender)
    }

    pub fn receiver(&mut self) -> &mut Worker {
        self.side(Side::Receiver)
    }

    /// The longest message that is sent before its receive is posted.
    pub fn eager_limit(&mut self) -> usize {
        let to = self.to_receiver;
        self.sender().explain(to).unwrap().eager_limit
    }

    pub fn progress(&mut self) {
        for worker in &mut self.workers {
            worker.progress().unwrap();
        }
    }

    /// Drives both sides until the condition holds.
    #[track_caller]
    pub fn until(&mut self, mut condition: impl FnMut(&mut Self) -> bool) {
        eventually(|| {
            (0..16).any(|_| {
                let holds = condition(self);
                if !holds {
                    self.progress();
                }
                holds
            })
        });
    }

    /// Drives both sides until a handler or a callback has recorded something.
    #[track_caller]
    pub fn next_of<T>(&mut self, records: &Receiver<T>) -> T {
        let mut record = None;
        self.until(|_| {
            record = records.try_recv().ok();
            record.is_some()
        });
        record.unwrap()
    }

    /// Drives both sides until the receiver has seen all that was sent, and the sender has the
    /// acknowledgements.
    #[track_caller]
    pub fn settle(&mut self) {
        const OWN_CHANNEL: u16 = u16::MAX;
        let receive = self.receiver().start_recv(Filter::any().channel(OWN_CHANNEL), [0u8; 0]);
        let send = self.start_send(Envelope::tag(0).channel(OWN_CHANNEL).synchronous(), 0, 0);
        self.finish(Side::Sender, send).unwrap();
        self.finish(Side::Receiver, receive).unwrap();
    }

    /// Drives both sides until a request of `side` has completed.
    #[track_caller]
    pub fn finish<B: Send>(&mut self, side: Side, request: Request<B>) -> Result<(Status, B), Failed<B>> {
        self.until(|pair| pair.side(side).test(&request));
        self.side(side).wait(request)
    }

    /// Starts to send a [`pattern`].
    pub fn start_send(&mut self, envelope: impl Into<Envelope>, seed: u64, len: usize) -> Request<Vec<u8>> {
        let to = self.to_receiver;
        self.sender().start_send(to, envelope, pattern(seed, len))
    }

    pub fn start_recv(&mut self, filter: impl Into<Filter>, room: usize) -> Request<Vec<u8>> {
        self.receiver().start_recv(filter, vec![0u8; room])
    }

    #[track_caller]
    pub fn expect_sent(&mut self, sends: impl IntoIterator<Item = Request<Vec<u8>>>) {
        for send in sends {
            self.finish(Side::Sender, send).unwrap();
        }
    }

    /// Waits for a receive, and asserts that it got this [`pattern`] from the sender.
    #[track_caller]
    pub fn expect(&mut self, receive: Request<Vec<u8>>, seed: u64, len: usize) -> Status {
        let (status, buffer) = self.finish(Side::Receiver, receive).unwrap();
        assert_eq!(status.source(), self.to_sender);
        assert_pattern(&buffer[..status.len()], seed, len);
        status
    }

    /// Asserts that the next message which matches the filter is this [`pattern`].
    #[track_caller]
    pub fn expect_next(&mut self, filter: impl Into<Filter>, seed: u64, len: usize) -> Status {
        let receive = self.start_recv(filter, len);
        self.expect(receive, seed, len)
    }

    /// Asserts that the receiver has no posted receives and no unmatched messages or bytes left.
    #[track_caller]
    pub fn expect_nothing_left(&mut self) {
        self.settle();
        let stats = self.receiver().stats().unwrap();
        assert_eq!((stats.posted_receives, stats.unmatched_messages, stats.unmatched_bytes), (0, 0, 0));
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.workers.iter_mut().for_each(|worker| self.transport.assert_used_by(worker));
        }
    }
}
