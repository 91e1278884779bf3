//! Opens streams for the clients of hyper and tonic.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::Uri;
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};

use super::ByteStream;
use crate::{
    error::{Error, Result},
    message::Endpoint,
    shared::SharedWorker,
};

/// A connector for tonic's `connect_with_connector` and for hyper-util's `Client`. It requires the `hyper` feature.
///
/// For each connection it [dials](SharedWorker::dial_stream) the URI's `host:port`, so a client finds a server again that
/// was restarted.
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamConnector {
    shared: SharedWorker,
    port: u16,
    peer: Option<Endpoint>,
}

impl SharedWorker {
    /// A connector to the listeners on this stream port.
    pub fn stream_connector(&self, port: u16) -> StreamConnector {
        StreamConnector { shared: self.clone(), port, peer: None }
    }
}

impl StreamConnector {
    /// Opens every stream to this peer, whatever the URI says.
    pub fn to(self, peer: Endpoint) -> Self {
        Self { peer: Some(peer), ..self }
    }

    async fn connect(self, uri: Uri) -> Result<TokioIo<ByteStream>> {
        let stream = match (self.peer, uri.host().zip(uri.port_u16())) {
            (Some(peer), _) => self.shared.connect_stream(peer, self.port).await,
            (None, Some((host, port))) => self.shared.dial_stream(&format!("{host}:{port}"), self.port).await,
            (None, None) => Err(Error::invalid(
                "the URI needs the host and the port on which the worker listens, as in http://node1:7000",
            )),
        };
        stream.map(TokioIo::new)
    }
}

impl tower_service::Service<Uri> for StreamConnector {
    type Response = TokioIo<ByteStream>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}

impl Connection for ByteStream {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.peer())
    }
}
