//! Messages, calls and one-sided transfers, as futures.

use super::{
    Pending, SharedWorker,
    pending::{Outcome, without_result},
};
use crate::{
    api::{Active, Call, Counter, Memory, Reply, Until, Worker},
    error::Result,
    memory::{Element, Number, Operation, Payload},
    message::{Endpoint, Envelope, Filter, Status},
    region::Remote,
};

/// Messages. Each call starts the same operation as the [`Worker`]'s `start_` call of that name.
impl SharedWorker {
    /// Sends any owner of a slice, such as a `Vec<f64>`, an `Arc<[u8]>` or a `bytes::Bytes`.
    pub fn send<T: Element, B>(&self, to: Endpoint, envelope: impl Into<Envelope>, buffer: B) -> Pending<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let envelope = envelope.into();
        self.start(buffer, move |worker, buffer| worker.start_send(to, envelope, buffer))
    }

    /// Receives into the start of any owner of a mutable slice.
    pub fn recv<T: Element, B>(&self, filter: impl Into<Filter>, buffer: B) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let filter = filter.into();
        self.start(buffer, move |worker, buffer| worker.start_recv(filter, buffer))
    }

    /// Sends from [`Memory`], such as a device buffer.
    pub fn send_from<M: Memory>(&self, to: Endpoint, envelope: impl Into<Envelope>, buffer: M) -> Pending<M> {
        let envelope = envelope.into();
        self.start(buffer, move |worker, buffer| worker.start_send_from(to, envelope, buffer))
    }

    /// Receives into [`Memory`].
    pub fn recv_into<M: Memory>(&self, filter: impl Into<Filter>, buffer: M) -> Pending<M> {
        let filter = filter.into();
        self.start(buffer, move |worker, buffer| worker.start_recv_into(filter, buffer))
    }

    /// Receives a message of any length, into a buffer that the library allocates.
    pub fn recv_payload(&self, filter: impl Into<Filter>) -> Pending<Payload, Result<(Status, Payload)>> {
        let filter = filter.into();
        let start = move |worker: &mut Worker, _| worker.start_recv_payload(filter);
        Pending::start(self, Payload::default(), start, |outcome| Ok(outcome?))
    }

    /// Sends a one-way active message.
    pub fn send_active<'a, T: Element, B>(
        &self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        payload: B,
    ) -> Pending<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        match active.into().detach() {
            Ok((active, args)) => self.start(payload, move |worker, payload| {
                worker.start_send_active(to, active.args(args.as_slice()), payload)
            }),
            Err(error) => Pending::failed(error, payload, |outcome| outcome),
        }
    }

    /// Runs a handler at the peer, and returns its reply. If the future is dropped, the handler still runs.
    /// The payload is not returned, so pass a shared buffer such as an `Arc<[u8]>` if you need it again.
    pub fn call<'a, T: Element, B>(
        &self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        payload: B,
    ) -> Pending<Call<B>, Result<Reply>>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let call = Call { buffer: payload, reply: Reply::default() };
        let into_output = |outcome: Outcome<Call<B>>| Ok(outcome?.1.reply);
        match active.into().detach() {
            Ok((active, args)) => {
                let start = move |worker: &mut Worker, call: Call<B>| {
                    worker.start_call(to, active.args(args.as_slice()), call.buffer)
                };
                Pending::start(self, call, start, into_output)
            }
            Err(error) => Pending::failed(error, call, into_output),
        }
    }
}

/// One-sided transfers. Each call starts the same operation as the [`Worker`]'s `start_` call of that name.
impl SharedWorker {
    /// Writes any owner of a slice into a peer's region.
    pub fn put<T: Element, B>(&self, remote: &Remote, buffer: B) -> Pending<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let remote = remote.clone();
        self.start(buffer, move |worker, buffer| worker.start_put(&remote, buffer))
    }

    /// Fills any owner of a mutable slice from a peer's region.
    pub fn get<T: Element, B>(&self, remote: &Remote, buffer: B) -> Pending<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let remote = remote.clone();
        self.start(buffer, move |worker, buffer| worker.start_get(&remote, buffer))
    }

    /// Puts from [`Memory`].
    pub fn put_from<M: Memory>(&self, remote: &Remote, buffer: M) -> Pending<M> {
        let remote = remote.clone();
        self.start(buffer, move |worker, buffer| worker.start_put_from(&remote, buffer))
    }

    /// Gets into [`Memory`].
    pub fn get_into<M: Memory>(&self, remote: &Remote, buffer: M) -> Pending<M> {
        let remote = remote.clone();
        self.start(buffer, move |worker, buffer| worker.start_get_into(&remote, buffer))
    }

    /// Atomically combines `operand` into a number in a peer's region, and returns the old value.
    pub fn fetch<T: Number>(
        &self,
        remote: &Remote,
        operation: Operation,
        operand: T,
    ) -> Pending<[T; 1], Result<T>> {
        let remote = remote.clone();
        let start = move |worker: &mut Worker, operands| worker.start_fetch(&remote, operation, operands);
        Pending::start(self, [operand], start, |outcome| Ok(outcome?.1[0]))
    }

    /// Atomically stores `new` if the number is bitwise equal to `expected`, and returns the old value.
    pub fn compare_swap<T: Number>(
        &self,
        remote: &Remote,
        expected: T,
        new: T,
    ) -> Pending<[T; 2], Result<T>> {
        let remote = remote.clone();
        let start = move |worker: &mut Worker, _| worker.start_compare_swap(&remote, expected, new);
        Pending::start(self, [expected, new], start, |outcome| Ok(outcome?.1[0]))
    }

    /// Combines each operand atomically into its element of a peer's array, and fetches nothing.
    pub fn accumulate<T: Number, B>(&self, remote: &Remote, operation: Operation, operands: B) -> Pending<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let remote = remote.clone();
        self.start(operands, move |worker, operands| worker.start_accumulate(&remote, operation, operands))
    }

    /// Completes when all puts, gets and atomics started to a peer have taken effect.
    pub fn flush(&self, peer: Endpoint) -> Pending<(), Result<()>> {
        Pending::start(self, (), move |worker, ()| worker.start_flush(peer, None), without_result)
    }

    /// Completes when a counter of this context has reached a value.
    pub fn wait_counter(&self, counter: &Counter, until: impl Into<Until>) -> Pending<(), Result<()>> {
        let (counter, until) = (counter.clone(), until.into());
        Pending::start(self, (), move |worker, ()| worker.start_wait_counter(&counter, until), without_result)
    }
}
