//! Serves and calls a gRPC method with tonic, on Lanewire's byte streams.
//!
//! ```sh
//! export LANEWIRE_SECRET=sesame
//! target/release/examples/grpc serve 127.0.0.1:7000 &
//! target/release/examples/grpc call 127.0.0.1:7000 hello
//! ```
//!
//! Only `serve` and `connect` know of Lanewire. The rest stands for the code that tonic generates from a `.proto` file.

use std::{convert::Infallible, env, error::Error};

use bytes::{Buf, BufMut, Bytes};
use http::uri::PathAndQuery;
use lanewire::{Context, SharedWorker};
use tonic::{
    Request, Response, Status,
    body::Body,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::{Channel, Endpoint, Server},
};
use tower::service_fn;

/// With any error.
pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const STREAM_PORT: u16 = 1;
const SHOUT: &str = "/example.Text/Shout";

/// Listens at once, and returns a future that serves until the worker closes.
pub fn serve(shared: &SharedWorker) -> Result<impl Future<Output = Result<()>> + use<>> {
    let listener = shared.listen_for_streams(STREAM_PORT)?;
    Ok(async { Ok(Server::builder().serve_with_incoming(service_fn(route), listener).await?) })
}

/// The channel dials again if it loses its server.
pub async fn connect(shared: &SharedWorker, host_and_port: &str) -> Result<Channel> {
    let server = Endpoint::from_shared(format!("http://{host_and_port}"))?;
    Ok(server.connect_with_connector(shared.stream_connector(STREAM_PORT)).await?)
}

/// The service. Its one method returns its text in capitals.
pub async fn route(request: http::Request<Body>) -> std::result::Result<http::Response<Body>, Infallible> {
    let shout = service_fn(|request: Request<Bytes>| async move {
        Ok(Response::new(request.get_ref().to_ascii_uppercase().into()))
    });
    Ok(match request.uri().path() {
        SHOUT => tonic::server::Grpc::new(PlainBytes).unary(shout, request).await,
        _ => Status::unimplemented("there is no such method").into_http(),
    })
}

/// The client's side of that method.
pub async fn shout(client: &mut tonic::client::Grpc<Channel>, text: Bytes) -> Result<Bytes> {
    client.ready().await?;
    Ok(client.unary(Request::new(text), PathAndQuery::from_static(SHOUT), PlainBytes).await?.into_inner())
}

/// A message is its bytes, so that the example needs no `protoc`.
struct PlainBytes;

impl Codec for PlainBytes {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for PlainBytes {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> std::result::Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for PlainBytes {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> std::result::Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let (shared, driver) = Context::new()?.worker()?.share()?;
    tokio::spawn(driver.on_tokio());
    match &arguments[..] {
        [side, place] if side == "serve" => {
            let server = serve(&shared)?;
            println!("listening on {}", shared.listen(place)?);
            server.await
        }
        [side, place, text] if side == "call" => {
            let mut client = tonic::client::Grpc::new(connect(&shared, place).await?);
            println!("{}", String::from_utf8_lossy(&shout(&mut client, text.clone().into()).await?));
            Ok(shared.close().await?)
        }
        _ => Err("usage: grpc serve HOST:PORT, or grpc call HOST:PORT TEXT".into()),
    }
}
