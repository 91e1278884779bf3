//! The operations of a conversation, and what each side checks.

use std::sync::atomic::Ordering::SeqCst;

use lanewire::{
    Active, Envelope, ErrorKind, Filter, Key, Level, Operation, Payload, Remote, Result, Rights, Status,
    Until,
};

use super::{
    conversation::{CHANNELS, Conversation},
    data::{assert_pattern, pattern},
    handle::{Handle, Started},
    member::NUMBERED,
};

const LEVELS: [Level; 3] = [Level::Local, Level::Delivered, Level::Matched];
/// The bytes of the number that atomics work on, at the start of a region.
const WORD: usize = 8;

/// `None` for an operation that failed in the one way that it may.
fn unless<T>(kind: ErrorKind, outcome: Result<T>) -> Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == kind { Ok(None) } else { Err(error) })
}

/// What the accesses of one round do to a region.
struct Accesses {
    len: usize,
    /// The seeds of its bytes before and after the puts.
    old: u64,
    new: u64,
    additions: u64,
}

impl Conversation {
    pub async fn round(&mut self) -> Result<()> {
        match self.script.below(8) {
            0..3 => self.exchange_messages().await,
            3 => self.race_a_cancellation().await,
            4 | 5 => self.run_handlers().await,
            _ => {
                let (len, additions) = (self.length() + 1, 1 + self.script.below(8) as u64);
                let plan = Accesses { len, old: self.script.next(), new: self.script.next(), additions };
                if self.is_initiator { self.access(&plan).await } else { self.be_accessed(&plan).await }
            }
        }
    }

    fn level(&mut self) -> Level {
        LEVELS[self.whim.below(LEVELS.len())]
    }

    /// Keeps most operations to wait for. The others are dropped, and must take effect all the same.
    fn keep_or_drop<T>(&mut self, kept: &mut Vec<T>, operation: T) {
        kept.extend((self.whim.below(5) != 0).then_some(operation));
    }

    /// A burst each way.
    async fn exchange_messages(&mut self) -> Result<()> {
        let mut bursts: [Vec<_>; 2] = [(); 2]
            .map(|()| (0..1 + self.script.length(5)).map(|_| (self.script.next(), self.length())).collect());
        bursts.rotate_left(usize::from(self.is_initiator));
        let [outgoing, incoming] = bursts;
        let (mut sends, expected) = (Vec::new(), self.whim.below(incoming.len() + 1));
        let posted: Vec<_> =
            incoming[..expected].iter().map(|&(_, len)| self.start_recv(self.filter(), len + 3)).collect();
        self.dawdle().await?;
        for (seed, len) in outgoing {
            let envelope = self.envelope().level(self.level());
            let send = self.start_send(envelope, pattern(seed, len));
            self.keep_or_drop(&mut sends, send);
        }
        let mut posted = posted.into_iter();
        for (seed, len) in incoming {
            let (status, bytes) = match posted.next() {
                Some(receive) => self.end("a receive", receive).await?,
                None => self.receive_somehow(len).await?,
            };
            self.take_turn(status);
            assert_pattern(&bytes[..status.len()], seed, len);
        }
        for send in sends {
            self.end("a send", send).await?;
        }
        Ok(())
    }

    /// The next message, perhaps after a first receive for it was dropped or cancelled.
    async fn receive_somehow(&mut self, len: usize) -> Result<(Status, Vec<u8>)> {
        let filter = self.filter();
        match self.whim.below(8) {
            0 => {
                let _dropped = self.start_recv(filter, len);
                self.dawdle().await?;
            }
            1 => {
                let receive = self.start_recv(filter, len);
                self.dawdle().await?;
                receive.cancel();
                if let Some(message) =
                    unless(ErrorKind::Cancelled, self.end("a cancelled receive", receive).await)?
                {
                    return Ok(message);
                }
            }
            2 => drop(self.handle.with(|worker| worker.try_claim(filter))?),
            _ => {}
        }
        if self.whim.below(2) == 0 {
            return self.end("a receive", self.start_recv(filter, len)).await;
        }
        let receive =
            self.handle.start(Payload::default(), move |worker, _| worker.start_recv_payload(filter));
        self.end("the receive of a payload", receive)
            .await
            .map(|(status, payload)| (status, payload.to_vec()))
    }

    /// A send is cancelled while a receive may be matching it. Both sides must see the same outcome.
    async fn race_a_cancellation(&mut self) -> Result<()> {
        let (seed, len, peer) = (self.script.next(), self.length(), self.peer);
        if self.is_initiator {
            let envelope = Envelope::tag(self.seed).channel(CHANNELS[2]).level(self.level());
            let send = self
                .handle
                .start(pattern(seed, len), move |worker, bytes| worker.start_send(peer, envelope, bytes));
            self.count(len);
            self.dawdle().await?;
            send.cancel();
            let outcome = unless(ErrorKind::Cancelled, self.end("a cancelled send", send).await)?;
            self.tell([outcome.is_some().into(), 0]).await?;
            return self.hear().await.map(drop);
        }
        let filter = Filter::tag(self.seed).channel(CHANNELS[2]).source(peer);
        self.dawdle().await?;
        let early = (self.whim.below(2) == 0).then(|| self.start_recv(filter, len));
        let was_sent = self.hear().await?[0] != 0;
        let receive = early.unwrap_or_else(|| self.start_recv(filter, len));
        if !was_sent {
            receive.cancel();
        }
        let outcome =
            unless(ErrorKind::Cancelled, self.end("the receive of a cancelled send", receive).await)?;
        assert_eq!(outcome.is_some(), was_sent, "the two sides disagree about a cancelled send");
        outcome.inspect(|(status, bytes)| assert_pattern(&bytes[..status.len()], seed, len));
        self.tell([0, 0]).await
    }

    /// Active messages and calls, which the peer's handler checks. The last call shows that none was lost.
    async fn run_handlers(&mut self) -> Result<()> {
        let lengths: Vec<_> =
            (0..1 + self.script.length(4)).map(|_| [self.length(), self.length()]).collect();
        if !self.is_initiator {
            return Ok(());
        }
        let (mut sends, mut calls, peer) = (Vec::new(), Vec::new(), self.peer);
        for (index, &[len, reply_len]) in lengths.iter().enumerate() {
            let (number, is_last) = (self.actives, index + 1 == lengths.len());
            let payload = pattern(self.seed ^ number, len);
            self.actives += 1;
            if !is_last && self.whim.below(2) == 0 {
                let (args, level) = ([self.seed, number, len as u64, 0], self.level());
                let send = self.handle.start(payload, move |worker, payload| {
                    worker.start_send_active(
                        peer,
                        Active::handler(NUMBERED).args(&args).level(level),
                        payload,
                    )
                });
                self.count(len);
                self.keep_or_drop(&mut sends, send);
                continue;
            }
            let args = [self.seed, number, len as u64, reply_len as u64];
            let call = (args, self.handle.call(peer, Active::handler(NUMBERED).args(&args), payload));
            self.count(len + reply_len);
            if is_last { calls.push(call) } else { self.keep_or_drop(&mut calls, call) }
        }
        for send in sends {
            self.end("an active message", send).await?;
        }
        for (args @ [seed, number, _, reply_len], call) in calls {
            let reply = self.end("a call", call).await?;
            assert_eq!(reply.args(), args, "a call got another's reply");
            assert_pattern(reply.payload(), !seed ^ number, reply_len as usize);
        }
        Ok(())
    }

    /// Opens a region and a counter, checks what the peer does to them, and takes the region back.
    async fn be_accessed(&mut self, plan: &Accesses) -> Result<()> {
        let (context, words) = (&self.member.context, (WORD + plan.len).div_ceil(WORD));
        let region = match self.whim.below(2) {
            0 => context.allocate(words * WORD)?,
            _ => context.register(vec![0u64; words])?,
        };
        region.write(WORD, &pattern(plan.old, plan.len))?;
        let (key, landed) = (region.key(.., Rights::ALL)?, context.counter()?);
        self.tell([key.to_bits(), landed.key().to_bits()]).await?;

        let (counter, until) = (landed.clone(), Until::value(plan.len as u64).source(self.peer));
        let wait = self.handle.start((), move |worker, ()| worker.start_wait_counter(&counter, until));
        self.end("the wait for a counter", wait).await?;
        let mut bytes = vec![0u8; plan.len];
        region.read(WORD, &mut bytes)?;
        assert_pattern(&bytes, plan.new, plan.len);

        self.hear().await?;
        assert_eq!(landed.value()?, plan.len as u64, "a put was counted twice");
        assert_eq!(region.words()?[0].load(SeqCst), !plan.additions, "an atomic was lost or repeated");
        self.dawdle().await?;
        let _kept = if self.whim.below(2) == 0 {
            Some(region.revoke(key).map(|()| region)?)
        } else {
            drop(region);
            None
        };
        self.tell([0, 0]).await?;
        self.hear().await.map(drop)
    }

    async fn access(&mut self, plan: &Accesses) -> Result<()> {
        let ([key, counter], peer) = (self.hear().await?.map(Key::from_bits), self.peer);
        let (word, data) = (Remote::at(peer, key, 0), Remote::at(peer, key, WORD));
        assert_pattern(&self.get(&data, plan.len).await?, plan.old, plan.len);

        let (bytes, mut puts, mut at) = (pattern(plan.new, plan.len), Vec::new(), 0);
        while at < plan.len {
            let end = plan.len.min(at + 1 + self.whim.below(plan.len));
            let remote = Remote::at(peer, key, WORD + at).counter(counter).level(LEVELS[self.whim.below(2)]);
            let put = self
                .handle
                .start(bytes[at..end].to_vec(), move |worker, bytes| worker.start_put(&remote, bytes));
            self.count(end - at);
            self.keep_or_drop(&mut puts, put);
            at = end;
        }
        self.count_up(&word, plan.additions).await?;
        for put in puts {
            self.end("a put", put).await?;
        }
        self.end("a flush", self.handle.start((), move |worker, ()| worker.start_flush(peer, None))).await?;
        assert_pattern(&self.get(&data, plan.len).await?, plan.new, plan.len);

        // The peer now revokes the key, before this get, after it, or in its middle.
        self.tell([0, 0]).await?;
        let raced = unless(ErrorKind::Denied, self.get(&data, plan.len).await)?;
        raced.inspect(|bytes| assert_pattern(bytes, plan.new, plan.len));
        self.hear().await?;
        assert!(unless(ErrorKind::Denied, self.get(&data, plan.len).await)?.is_none(), "a revoked key works");
        self.tell([0, 0]).await
    }

    async fn get(&mut self, remote: &Remote, len: usize) -> Result<Vec<u8>> {
        let (remote, mut bytes) = (remote.clone(), vec![0; len]);
        // A blocking call holds the whole member up, should the peer be stopped.
        if matches!(self.handle, Handle::Plain(_)) && self.whim.below(20) == 0 {
            self.handle.with(|worker| worker.get(&remote, &mut bytes))?;
        } else {
            let get = self.handle.start(bytes, move |worker, bytes| worker.start_get(&remote, bytes));
            bytes = self.end("a get", get).await?.1;
        }
        self.count(len);
        Ok(bytes)
    }

    /// Adds 1 several times at once, and then inverts the sum.
    async fn count_up(&mut self, word: &Remote, additions: u64) -> Result<()> {
        let add = |_| -> Started<[u64; 1]> {
            let word = word.clone();
            self.handle.start([1], move |worker, one| worker.start_fetch(&word, Operation::Sum, one))
        };
        let mut tickets = Vec::new();
        for addition in (0..additions).map(add).collect::<Vec<_>>() {
            tickets.push(self.end("an atomic", addition).await?.1[0]);
            self.count(WORD);
        }
        let word = word.clone();
        let swap = self
            .handle
            .start([0; 2], move |worker, _| worker.start_compare_swap(&word, additions, !additions));
        tickets.sort_unstable();
        tickets.push(self.end("a compare-and-swap", swap).await?.1[0]);
        self.count(WORD);
        assert!(tickets.iter().copied().eq(0..=additions), "an atomic was lost or repeated: {tickets:?}");
        Ok(())
    }
}
