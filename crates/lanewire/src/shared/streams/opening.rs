//! Opening streams: listening on a port, and connecting to one.

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use super::{ByteStream, Waiter, sending::arguments};
use crate::{
    api::Active,
    error::{ErrorKind, Result},
    message::Endpoint,
    redaction::impl_debug,
    shared::{SharedWorker, state::LockedState, waiting::WaitKey},
    wire::byte_stream::{OpenReply, StreamKind},
};

/// Byte streams. These calls require the `tokio` feature.
impl SharedWorker {
    /// Listens for streams from any peer. A stream port is a number of this worker's own, and has nothing to do with TCP's
    /// ports or with handlers' ids.
    ///
    /// # Errors
    /// `InvalidInput` if the port has a listener.
    pub fn listen_for_streams(&self, port: u16) -> Result<StreamListener> {
        let mut state = self.core().lock()?;
        state.enable_streams()?;
        state.with_streams(|table, _| table.listen(port))?;
        Ok(StreamListener { shared: self.clone(), port, waiter: Waiter::new(WaitKey::Port(port)) })
    }

    /// Opens a stream to a peer's listener. It completes once the stream is in that listener's backlog.
    ///
    /// # Errors
    /// `Rejected` if nothing listens on the port, and `Limit` if 1,024 streams wait to be accepted there.
    pub async fn connect_stream(&self, peer: Endpoint, port: u16) -> Result<ByteStream> {
        self.open_stream(peer, port, false).await
    }

    /// [Dials](Self::dial) a worker, and [opens a stream](Self::connect_stream) to it. Dropping the stream disconnects that
    /// endpoint.
    pub async fn dial_stream(&self, host_and_port: &str, port: u16) -> Result<ByteStream> {
        self.open_stream(self.dial(host_and_port).await?, port, true).await
    }

    async fn open_stream(&self, peer: Endpoint, port: u16, owns_endpoint: bool) -> Result<ByteStream> {
        let (id, serial) = {
            let mut state = self.core().lock()?;
            state.enable_streams()?;
            state.with_streams(|table, engine| engine.map(|engine| table.open(engine, peer)))?
        };
        // From here on, an error or a dropped future closes the stream.
        let stream = ByteStream::new(self, (id, serial), owns_endpoint);
        let args = arguments(id, StreamKind::Open, port.into());
        let reply = match self.call(peer, Active::STREAMS.args(&args), b"").await {
            // That worker has never had a stream.
            Err(error) if error.kind() == ErrorKind::Rejected => OpenReply::NoListener,
            reply => OpenReply::decode(reply?.args()),
        };
        let (kind, what) = match reply {
            OpenReply::Opened => return Ok(stream),
            OpenReply::NoListener => (ErrorKind::Rejected, "has no listener"),
            OpenReply::BacklogFull => (ErrorKind::Limit, "has too many streams waiting to be accepted"),
        };
        self.with(|worker| {
            Err(worker.enter()?.engine.error_about(peer, kind, &format!("{what} on stream port {port}")))
        })
    }
}

/// The streams that peers open on one port. Dropping it resets those that it has not accepted.
///
/// With the feature `tonic` it is a `Stream`, for `serve_with_incoming`, which ends when the worker closes.
#[must_use = "dropping the listener refuses its streams"]
pub struct StreamListener {
    shared: SharedWorker,
    port: u16,
    waiter: Waiter,
}

impl StreamListener {
    /// Waits for the next stream. It fails only if the worker closes. If the future is dropped, the stream stays queued.
    pub async fn accept(&mut self) -> Result<ByteStream> {
        poll_fn(|task| self.poll_accept(task)).await
    }

    /// As [`accept`](Self::accept), for a caller's own future.
    pub fn poll_accept(&mut self, task: &mut Context<'_>) -> Poll<Result<ByteStream>> {
        let find = |state: &mut LockedState, _| {
            state.with_streams(|table, engine| engine.map(|_| table.accept(self.port)).transpose())
        };
        self.waiter
            .poll(&self.shared, task, |_| false, find)
            .map_ok(|it| ByteStream::new(&self.shared, it, false))
    }
}

impl Drop for StreamListener {
    fn drop(&mut self) {
        let (port, mut waiter) = (self.port, self.waiter.take());
        self.shared.core().run_or_defer(move |state| {
            waiter.leave(state);
            state.with_streams(|table, engine| table.stop_listening(engine.ok(), port));
        });
    }
}

impl_debug!(StreamListener, |self| { port, .. });

/// It gives no error, because tonic would poll again at once, for ever.
#[cfg(feature = "tonic")]
impl futures_core::Stream for StreamListener {
    type Item = Result<ByteStream>;

    fn poll_next(self: std::pin::Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_accept(task).map(|accepted| accepted.ok().map(Ok))
    }
}
