//! The Python methods of `Worker`.

use lanewire::Level;
use pyo3::{
    PyTraverseError, PyVisit,
    prelude::*,
    types::{PyDict, PyTuple},
};

use super::Worker;
use crate::{
    arguments::{self, active, envelope, filter, with_number},
    buffers::{BufferAccess, Export, HeldBuffer, Transferred},
    calls::call_package,
    claim::Claim,
    context::Context,
    endpoint::{Endpoint, Peer, source_at},
    error::{Result, ensure},
    events::Event,
    handlers::{ON_CLOSE, ON_ERROR, ON_LANE_CHANGE, queue_message, run_handlers},
    lock,
    methods::methods,
    outcome,
    peer_events::PeerEvents,
    plan::Plan,
    region::{Counter, Remote},
    request::{self, CallMode, CallResult, Request, run},
    stats,
    values::{Address, Status},
};

methods! {
    impl Worker {
        /// The endpoint for the worker at an address. It connects on first use, and no send completes before that.
        ///
        /// An endpoint that has failed stays failed. This then gives a new one.
        fn connect(&self, address: &Bound<'_, PyAny>) -> Result<Endpoint> {
            let read = Address::read(address)?;
            self.with(address.py(), |worker| worker.connect(&read)).map(Endpoint::of)
        }

        /// Opens a port for clients at "host:port", and gives the port. Port 0 takes any free one. It needs a secret.
        fn listen(&self, py: Python<'_>, host_and_port: &str) -> Result<u16> {
            // Resolving the name may block, so the GIL is released.
            let bound = py.detach(|| {
                self.shared.with_state_detached(|state| Ok(state.worker()?.listen(host_and_port)?))
            })?;
            lock(&self.ports).push(bound);
            Ok(bound.port())
        }

        /// Closes a port that `listen` gave. Its clients stay, but cannot dial again after a reset.
        fn stop_listening(&self, py: Python<'_>, port: u16) -> Result<()> {
            let bound: Vec<_> = lock(&self.ports).iter().copied().filter(|bound| bound.port() == port).collect();
            ensure!(!bound.is_empty(), "this worker does not listen on port {port}");
            self.with(py, |worker| bound.iter().try_for_each(|&bound| worker.stop_listening(bound)))?;
            lock(&self.ports).retain(|open| !bound.contains(open));
            Ok(())
        }

        /// Ends the connection to a peer at once, drops what has not been delivered, and releases the endpoint.
        ///
        /// What waits for the peer raises `ClosedError` here, and the peer gets `PeerLostError`.
        fn abort(slf: &Bound<'_, Self>, peer: Peer) -> Result<()> {
            let peer = peer.at(slf)?;
            slf.get().with(slf.py(), |worker| worker.abort(peer))
        }

        /// The host and the port at the other end of a peer's connection.
        ///
        /// On shared memory, it is what was dialled, or else the port of the peer's worker. It is None if that has no
        /// port, or has not been reached.
        fn peer_addr(slf: &Bound<'_, Self>, peer: Peer) -> Result<Option<(String, u16)>> {
            let peer = peer.at(slf)?;
            let address = slf.get().with(slf.py(), |worker| worker.peer_addr(peer))?;
            Ok(address.map(|address| (address.ip().to_string(), address.port())))
        }

        /// Subscribes to connections, losses and lane changes from now on. Iterate the result, with `for` or `async for`.
        fn peer_events(slf: &Bound<'_, Self>) -> Result<PeerEvents> {
            Ok(PeerEvents::new(slf, slf.get().with(slf.py(), lanewire::Worker::peer_events)?))
        }

        /// As `probe`, but gives None instead of waiting.
        #[pyo3(signature = (tag, *, source=None, mask=None, channel=0))]
        fn try_probe(
            slf: &Bound<'_, Self>, tag: Option<u64>, source: Option<Peer>, mask: Option<u64>,
            channel: u16,
        ) -> Result<Option<Status>> {
            let filter = filter(tag, source_at(source, slf)?, mask, channel, None)?;
            let status = slf.get().with(slf.py(), |worker| worker.try_probe(filter))?;
            run_handlers(slf).map(|()| status.map(Status))
        }

        /// As `claim`, but gives None instead of waiting.
        #[pyo3(signature = (tag, *, source=None, mask=None, channel=0))]
        fn try_claim(
            slf: &Bound<'_, Self>, tag: Option<u64>, source: Option<Peer>, mask: Option<u64>,
            channel: u16,
        ) -> Result<Option<Claim>> {
            let filter = filter(tag, source_at(source, slf)?, mask, channel, None)?;
            let claim = slf.get().with(slf.py(), |worker| worker.try_claim(filter))?;
            run_handlers(slf).map(|()| claim.map(|claim| Claim::new(slf, claim)))
        }

        /// Makes whatever is started to a peer from now on take effect after the puts, gets and atomics so far.
        fn fence(slf: &Bound<'_, Self>, peer: Peer) -> Result<()> {
            let peer = peer.at(slf)?;
            slf.get().with(slf.py(), |worker| worker.fence(peer))
        }

        /// A new `Plan`, without steps.
        fn plan(slf: Py<Self>) -> Plan {
            Plan::new(slf)
        }

        /// Waits until one of this worker's requests has ended, and gives the first such index.
        ///
        /// It gives None if the time runs out, which ends no request, or if there are none.
        #[pyo3(signature = (requests, timeout=None))]
        fn wait_any(
            slf: &Bound<'_, Self>,
            requests: Vec<Bound<'_, Request>>,
            timeout: Option<f64>,
        ) -> Result<Option<usize>> {
            ensure!(
                requests.iter().all(|request| request.get().worker.is(slf)),
                "one of these requests was started on another worker"
            );
            let (ids, timeout): (Vec<_>, _) =
                (requests.iter().map(|request| request.get().id).collect(), arguments::timeout(timeout)?);
            let found = if ids.is_empty() { None } else { request::wait_any(slf, &ids, timeout)? };
            found.map(|index| requests[index].get().resolve(slf.py()).map(|_| index)).transpose()
        }

        /// Sets the function that gets each `Message` for this handler, from 0 to 65535.
        ///
        /// Handlers run one at a time, each sender's in order, inside calls that wait or in the event loop. One that
        /// raises fails its own call, and the exception is logged. An `async def` becomes a task for each message.
        fn on_message(&self, handler: u16, function: &Bound<'_, PyAny>) -> Result<()> {
            self.set_callback(handler.into(), function, |worker, events| {
                worker.on_message(handler, move |message| queue_message(&events, handler, message));
            })
        }

        /// Sets the function that chooses where each payload of more than 64 KiB for this handler goes.
        ///
        /// It gets a `LargeMessage`, and returns a writable, contiguous buffer, or None for the library to allocate.
        /// It may run before the handlers of earlier messages, so each message needs a buffer of its own. It must
        /// be quick, and cannot use a worker. If it raises, the message is refused and the exception is logged.
        fn on_large_message(&self, handler: u16, function: &Bound<'_, PyAny>) -> Result<()> {
            self.set_placement_callback(handler, function)
        }

        /// Sets the function that gets an `Error` for each peer that is lost or cannot be reached.
        fn on_error(&self, function: &Bound<'_, PyAny>) -> Result<()> {
            self.set_callback(ON_ERROR, function, |worker, events| {
                worker.on_error(move |error| events.push(Event::Failed(error.clone())));
            })
        }

        /// Sets the function that gets the endpoint of each peer that closes gracefully.
        fn on_close(&self, function: &Bound<'_, PyAny>) -> Result<()> {
            self.set_callback(ON_CLOSE, function, |worker, events| {
                worker.on_close(move |peer| events.push(Event::Closed(peer)));
            })
        }

        /// Sets the function that gets a `LaneChange` for each network lane that goes down or comes back.
        fn on_lane_change(&self, function: &Bound<'_, PyAny>) -> Result<()> {
            self.set_callback(ON_LANE_CHANGE, function, |worker, events| {
                worker.on_lane_change(move |change| events.push(Event::Lane(change.clone())));
            })
        }

        /// Does what can be done without waiting: sends what is batched, moves data and runs handlers.
        fn progress(slf: &Bound<'_, Self>) -> Result<()> {
            slf.get().with(slf.py(), lanewire::Worker::progress)?;
            run_handlers(slf)
        }

        /// Runs handlers until the worker is closed, or for `timeout` seconds.
        #[pyo3(signature = (timeout=None))]
        fn serve(slf: &Bound<'_, Self>, timeout: Option<f64>) -> Result<()> {
            Request::serving(slf)?.block(slf.py(), arguments::timeout(timeout)?).map(drop)
        }

        /// Gives a request that ends when the worker is closed. Await it, so that the event loop runs the handlers.
        fn start_serve(slf: &Bound<'_, Self>) -> Result<Request> {
            Request::serving(slf)
        }

        /// The lanes to a peer, the paths that were refused, and the reasons for both, as text.
        fn explain(slf: &Bound<'_, Self>, peer: Peer) -> Result<String> {
            let peer = peer.at(slf)?;
            Ok(slf.get().with(slf.py(), |worker| worker.explain(peer))?.to_string())
        }

        /// The depths of the queues, and under "lanes" the counters of each lane.
        fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
            Ok(stats::describe(py, &self.with(py, lanewire::Worker::stats)?)?)
        }

        /// Delivers what was sent, closes every connection and releases all resources.
        ///
        /// It waits for at most `LANEWIRE_CLOSE_TIMEOUT`, and raises if a completed send could not be handed over.
        /// What has not ended raises `ClosedError`. Closing again, or in a forked child, does nothing.
        fn close(&self, py: Python<'_>) -> Result<()> {
            if self.shared.generation.is_inherited() { Ok(()) } else { self.shared.close(py) }
        }

        fn __enter__(slf: Py<Self>) -> Py<Self> {
            slf
        }

        #[pyo3(signature = (*_exception))]
        fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
            self.close(_exception.py())
        }

        fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
            visit.call(&self.callbacks)
        }
    }

    getters {
        /// What a peer needs to connect to this worker. It is a credential.
        fn address(&self) -> Address = Address(self.address.clone());
        /// The context that made this worker.
        fn context(&self) -> &Py<Context> = &self.context;
    }

    /// Connects an endpoint now, and waits until wireup has ended.
    #[pyo3(signature = (peer, *, timeout=None))]
    fn wait_connected, start_wait_connected(slf: &Bound<'_, Self>, peer: Peer, timeout: Option<f64>) = |mode| {
        let timeout = arguments::timeout(timeout)?;
        let peer = peer.at(slf)?;
        run(slf, mode, outcome::nothing, |worker| worker.start_wait_connected(peer, timeout))
    }

    /// Delivers what was sent to a peer, closes the connection and releases the endpoint.
    #[pyo3(signature = (peer))]
    fn disconnect, start_disconnect(slf: &Bound<'_, Self>, peer: Peer) = |mode| {
        let peer = peer.at(slf)?;
        run(slf, mode, outcome::nothing, |worker| worker.start_disconnect(peer))
    }

    /// Connects to a listener at "host:port", and gives its endpoint. Both sides need the same secret.
    #[pyo3(signature = (host_and_port, *, timeout=None))]
    fn dial, start_dial(slf: &Bound<'_, Self>, host_and_port: &str, timeout: Option<f64>) = |mode| {
        request::dial(slf, mode, host_and_port, arguments::timeout(timeout)?)
    }

    /// Waits for the next client, and gives its endpoint. Clients' messages also arrive without this.
    #[pyo3(signature = (*, timeout=None))]
    fn accept, start_accept(slf: &Bound<'_, Self>, timeout: Option<f64>) = |mode| {
        let timeout = arguments::timeout(timeout)?;
        run(slf, mode, outcome::endpoint, |worker| worker.start_accept(timeout))
    }

    /// Waits until a matching message has come, and gives its status without receiving it.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0, timeout=None))]
    fn probe, start_probe(
        slf: &Bound<'_, Self>, tag: Option<u64>, source: Option<Peer>, mask: Option<u64>, channel: u16,
        timeout: Option<f64>,
    ) = |mode| {
        let filter = filter(tag, source_at(source, slf)?, mask, channel, timeout)?;
        run(slf, mode, outcome::status, |worker| worker.start_probe(filter))
    }

    /// As `probe`, but sets the message aside and gives its `Claim`, so that no other thread or task receives it.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0, timeout=None))]
    fn claim, start_claim(
        slf: &Bound<'_, Self>, tag: Option<u64>, source: Option<Peer>, mask: Option<u64>, channel: u16,
        timeout: Option<f64>,
    ) = |mode| {
        let filter = filter(tag, source_at(source, slf)?, mask, channel, timeout)?;
        run(slf, mode, outcome::claim, |worker| worker.start_claim(filter))
    }

    /// Sends a tagged message, and returns when `buffer` may be changed again. A list of buffers is one message.
    ///
    /// `data` is 64 more bits for the receiver's status. At the level "delivered" it returns once the peer's
    /// worker has every byte, and at "matched" once a receive has. A message of more than 16 KiB may wait
    /// for its receive at any level.
    #[pyo3(signature = (peer, tag, buffer, *, channel=0, data=None, level="local", timeout=None))]
    fn send, start_send(
        slf: &Bound<'_, Self>, peer: Peer, tag: u64, buffer: &Bound<'_, PyAny>, channel: u16,
        data: Option<u64>, level: &str, timeout: Option<f64>,
    ) = |mode| {
        let level = arguments::level(level)?;
        let (peer, envelope) = (peer.at(slf)?, envelope(tag, channel, data, level, timeout)?);
        send(slf, mode, (peer, envelope), level, buffer)
    }

    /// Pickles an object and sends it as one message, in which long arrays and tensors travel without a copy.
    ///
    /// Leave those alone until the send has ended.
    #[pyo3(signature = (peer, tag, value, *, channel=0, level="local", timeout=None))]
    fn send_object, start_send_object(
        slf: &Bound<'_, Self>, peer: Peer, tag: u64, value: &Bound<'_, PyAny>, channel: u16, level: &str,
        timeout: Option<f64>,
    ) = |mode| {
        let level = arguments::level(level)?;
        let target = (peer.at(slf)?, envelope(tag, channel, None, level, timeout)?);
        send(slf, mode, target, level, &call_package!(slf.py(), _objects.pack(value))?)
    }

    /// Receives a message of `send_object`, and gives its object. With `with_status` it gives the status and the object.
    ///
    /// Unpickling can run any code, so it trusts the sender as it does this program.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0, with_status=false, timeout=None))]
    fn recv_object, start_recv_object(
        slf: &Bound<'_, Self>, tag: Option<u64>, source: Option<Peer>, mask: Option<u64>, channel: u16,
        with_status: bool, timeout: Option<f64>,
    ) = |mode| {
        let filter = filter(tag, source_at(source, slf)?, mask, channel, timeout)?;
        let finish = if with_status { outcome::object::<true> } else { outcome::object::<false> };
        run(slf, mode, finish, |worker| worker.start_recv_payload(filter))
    }

    /// Waits until a group admits this worker's address, and gives the new group.
    #[pyo3(signature = (*, timeout=None))]
    fn join_group, start_join_group(slf: &Bound<'_, Self>, timeout: Option<f64>) = |mode| {
        let timeout = arguments::timeout(timeout)?;
        run(slf, mode, outcome::group, |worker| lanewire::Group::start_join(worker, timeout))
    }

    /// Waits for a message, puts it at the start of `buffer`, and gives its status.
    ///
    /// A `tag` of None matches any, and a `mask` picks the bits to compare. With a `source`, it fails if that
    /// peer does. A longer message fills the buffer, is used up, and raises `TruncatedError`.
    #[pyo3(signature = (tag, buffer, *, source=None, mask=None, channel=0, timeout=None))]
    fn recv, start_recv(
        slf: &Bound<'_, Self>, tag: Option<u64>, buffer: &Bound<'_, PyAny>, source: Option<Peer>,
        mask: Option<u64>, channel: u16, timeout: Option<f64>,
    ) = |mode| {
        let filter = filter(tag, source_at(source, slf)?, mask, channel, timeout)?;
        match HeldBuffer::to_transfer(buffer, BufferAccess::Write)? {
            Transferred::Host(target) => run(slf, mode, outcome::received, |worker| target.start_recv(worker, filter)),
            Transferred::Device(target) => run(slf, mode, outcome::status, |worker| worker.start_recv_into(filter, target)),
        }
    }

    /// As `recv`, for a message of any length. It gives the status, and the bytes as a memoryview.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0, timeout=None))]
    fn recv_payload, start_recv_payload(
        slf: &Bound<'_, Self>, tag: Option<u64>, source: Option<Peer>, mask: Option<u64>, channel: u16,
        timeout: Option<f64>,
    ) = |mode| {
        let filter = filter(tag, source_at(source, slf)?, mask, channel, timeout)?;
        run(slf, mode, outcome::payload, |worker| worker.start_recv_payload(filter))
    }

    /// Receives a message that was claimed, and gives its status. `claim.status.nbytes` is the room that it needs.
    #[pyo3(signature = (claim, buffer))]
    fn recv_claimed, start_recv_claimed(slf: &Bound<'_, Self>, claim: &Claim, buffer: &Bound<'_, PyAny>) = |mode| {
        let (held, claim) = (HeldBuffer::contiguous_or_on_device(buffer, BufferAccess::Write)?, claim.take()?);
        if let Some(target) = held.device().cloned() {
            return run(slf, mode, outcome::status, |worker| worker.start_recv_claimed_into(claim, target));
        }
        run(slf, mode, outcome::received, |worker| worker.start_recv_claimed::<u8, _>(claim, held))
    }

    /// Sends a one-way active message, with up to eight arguments of 64 bits, and returns when `payload` may be
    /// changed again.
    #[pyo3(signature = (peer, handler, payload=None, *, args=Vec::new(), level="local", timeout=None))]
    #[pyo3(text_signature = "($self, peer, handler, payload=None, *, args=(), level='local', timeout=None)")]
    fn send_active, start_send_active(
        slf: &Bound<'_, Self>, peer: Peer, handler: u16, payload: Option<&Bound<'_, PyAny>>,
        args: Vec<u64>, level: &str, timeout: Option<f64>,
    ) = |mode| {
        let (active, held) = (active(handler, &args, level, timeout)?, HeldBuffer::payload_or_on_device(payload)?);
        let peer = peer.at(slf)?;
        if let Some(source) = held.device().cloned() {
            return run(slf, mode, outcome::nothing, |worker| worker.start_send_active_from(peer, active, source));
        }
        run(slf, mode, outcome::released, |worker| worker.start_send_active::<u8, _>(peer, active, held))
    }

    /// Runs a handler at the peer, and gives its reply. It raises `RejectedError` if there is none.
    #[pyo3(signature = (peer, handler, payload=None, *, args=Vec::new(), timeout=None))]
    #[pyo3(text_signature = "($self, peer, handler, payload=None, *, args=(), timeout=None)")]
    fn call, start_call(
        slf: &Bound<'_, Self>, peer: Peer, handler: u16, payload: Option<&Bound<'_, PyAny>>,
        args: Vec<u64>, timeout: Option<f64>,
    ) = |mode| {
        let (active, held) = (active(handler, &args, "local", timeout)?, HeldBuffer::payload(payload)?);
        let peer = peer.at(slf)?;
        run(slf, mode, outcome::reply, |worker| worker.start_call::<u8, _>(peer, active, held))
    }

    /// Writes `buffer` into a peer's region. The peer's program takes no part.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn put, start_put(
        slf: &Bound<'_, Self>, remote: &Remote, buffer: &Bound<'_, PyAny>, timeout: Option<f64>,
    ) = |mode| {
        let remote = remote.at(slf, timeout)?;
        match HeldBuffer::to_transfer(buffer, BufferAccess::Read)? {
            Transferred::Host(source) => run(slf, mode, outcome::released, |worker| source.start_put(worker, &remote)),
            Transferred::Device(source) => run(slf, mode, outcome::nothing, |worker| worker.start_put_from(&remote, source)),
        }
    }

    /// Fills `buffer` from a peer's region.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn get, start_get(
        slf: &Bound<'_, Self>, remote: &Remote, buffer: &Bound<'_, PyAny>, timeout: Option<f64>,
    ) = |mode| {
        let remote = remote.at(slf, timeout)?;
        match HeldBuffer::to_transfer(buffer, BufferAccess::Write)? {
            Transferred::Host(target) => run(slf, mode, outcome::released, |worker| target.start_get(worker, &remote)),
            Transferred::Device(target) => run(slf, mode, outcome::nothing, |worker| worker.start_get_into(&remote, target)),
        }
    }

    /// Atomically combines `operand` into a number of a peer's region, and gives the number that was there.
    ///
    /// `dtype` is an integer type, float32 or float64, and int64 if it is left out.
    #[pyo3(signature = (remote, operation, operand, *, dtype=None, timeout=None))]
    fn fetch, start_fetch(
        slf: &Bound<'_, Self>, remote: &Remote, operation: &str, operand: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>, timeout: Option<f64>,
    ) = |mode| {
        let remote = remote.at(slf, timeout)?;
        let (operation, number) = (arguments::operation(operation)?, arguments::number_type(dtype)?);
        with_number!(number, T => {
            let operand = operand.extract::<T>()?;
            run(slf, mode, outcome::fetched, |worker| worker.start_fetch(&remote, operation, [operand]))
        })
    }

    /// Atomically stores `new` if the number has the bits of `expected`, and gives the number that was there.
    #[pyo3(signature = (remote, expected, new, *, dtype=None, timeout=None))]
    fn compare_swap, start_compare_swap(
        slf: &Bound<'_, Self>, remote: &Remote, expected: &Bound<'_, PyAny>, new: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>, timeout: Option<f64>,
    ) = |mode| {
        let (remote, number) = (remote.at(slf, timeout)?, arguments::number_type(dtype)?);
        with_number!(number, T => {
            let (expected, new) = (expected.extract::<T>()?, new.extract::<T>()?);
            run(slf, mode, outcome::fetched, |worker| worker.start_compare_swap(&remote, expected, new))
        })
    }

    /// Combines an array into a peer's array of the same dtype, each element atomically.
    #[pyo3(signature = (remote, operation, operands, *, timeout=None))]
    fn accumulate, start_accumulate(
        slf: &Bound<'_, Self>, remote: &Remote, operation: &str, operands: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) = |mode| {
        let (remote, operation) = (remote.at(slf, timeout)?, arguments::operation(operation)?);
        let (held, number) = HeldBuffer::numbers(operands, BufferAccess::Read)?;
        run(slf, mode, outcome::released, |worker| {
            with_number!(number, T => worker.start_accumulate::<T, _>(&remote, operation, held))
        })
    }

    /// Waits until the puts, gets and atomics that were started to a peer have taken effect.
    #[pyo3(signature = (peer, *, timeout=None))]
    fn flush, start_flush(slf: &Bound<'_, Self>, peer: Peer, timeout: Option<f64>) = |mode| {
        let timeout = arguments::timeout(timeout)?;
        let peer = peer.at(slf)?;
        run(slf, mode, outcome::nothing, |worker| worker.start_flush(peer, timeout))
    }

    /// Waits until a counter is at least `value`. With a `source`, it fails if that peer does.
    #[pyo3(signature = (counter, value, *, source=None, timeout=None))]
    fn wait_counter, start_wait_counter(
        slf: &Bound<'_, Self>, counter: &Counter, value: u64, source: Option<Peer>,
        timeout: Option<f64>,
    ) = |mode| {
        let until = arguments::until(value, source_at(source, slf)?, timeout)?;
        run(slf, mode, outcome::nothing, |worker| worker.start_wait_counter(&counter.0, until))
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn send(
    slf: &Bound<'_, Worker>,
    mode: CallMode,
    (peer, envelope): (lanewire::Endpoint, lanewire::Envelope),
    level: Level,
    buffer: &Bound<'_, PyAny>,
) -> CallResult {
    if arguments::is_list(buffer) {
        let hold = |part| HeldBuffer::contiguous(part, BufferAccess::Read);
        let parts = arguments::parts_of(buffer)?.iter().map(hold).collect::<PyResult<Vec<_>>>()?;
        return run(slf, mode, outcome::nothing, |worker| {
            worker.start_send_list::<u8, _>(peer, envelope, parts)
        });
    }
    let export = Export::of(buffer)?;
    if mode == CallMode::Block
        && level == Level::Local
        && let Some(bytes) = export.contiguous_bytes()
        && slf.get().send_or_copy(slf.py(), peer, envelope, bytes)?
    {
        return Ok(slf.py().None());
    }
    match HeldBuffer::of_source(buffer, export)? {
        Transferred::Host(source) => {
            run(slf, mode, outcome::released, |worker| source.start_send(worker, peer, envelope))
        }
        Transferred::Device(source) => {
            run(slf, mode, outcome::nothing, |worker| worker.start_send_from(peer, envelope, source))
        }
    }
}
