//! Byte streams and gRPC between two processes with one tokio thread each. Every carrier runs the same code.
//!
//! `streams serve|run TEST CARRIER PLACE SIZE SECONDS [BUFFER]`. The server prints a line once it listens.
//!
//! - `TEST` is `grpc`, which prints `grpc TIME us` for a unary call with `SIZE` bytes each way, or `bytes`, which prints
//!   `bytes RATE MiB/s` for writes and reads of `SIZE` bytes.
//! - `CARRIER` is `lanewire` or `tls` with a `host:port`, or `unix` with a path. `tls` is rustls over TCP, only for
//!   `bytes`. It takes a key and a certificate for the name `bench` from the PEM file in `STREAMS_IDENTITY`.
//! - `BUFFER` tunes the sockets: their buffers get that size unless it is 0, TCP has no delay, and TLS uses AES-128.

use std::{
    env,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use grpc::Result;
use hyper_util::rt::TokioIo;
use lanewire::{Context, SharedWorker};
use rustix::net::sockopt;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::transport::{Channel, Endpoint, Server};
use tower::service_fn;

#[allow(dead_code, reason = "its `main` only reads the arguments")]
#[path = "../crates/lanewire-http/examples/grpc.rs"]
mod grpc;

const USAGE: &str = "usage: streams serve|run grpc|bytes lanewire|unix|tls PLACE SIZE SECONDS [BUFFER]";
const STREAM_PORT: u16 = 2;
/// The clock is read once per this many calls or writes.
const BATCH: u32 = 16;

#[derive(Clone)]
struct Settings {
    place: String,
    size: usize,
    time: Duration,
    buffer: Option<usize>,
}

impl Settings {
    fn tuned<S: AsFd>(&self, socket: S) -> std::io::Result<S> {
        if let Some(size @ 1..) = self.buffer {
            // Only root may pass the system's limit.
            sockopt::set_socket_send_buffer_size_force(&socket, size)
                .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, size))?;
            sockopt::set_socket_recv_buffer_size_force(&socket, size)
                .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, size))?;
        }
        Ok(socket)
    }

    fn tuned_tcp(&self, socket: TcpStream) -> std::io::Result<TcpStream> {
        socket.set_nodelay(self.buffer.is_some())?;
        self.tuned(socket)
    }

    fn tls(&self) -> Result<(TlsAcceptor, TlsConnector)> {
        #[allow(deprecated, reason = "it lacks only post-quantum handshakes, which are not timed")]
        let (mut provider, file) = (ring::default_provider(), env::var("STREAMS_IDENTITY")?);
        if self.buffer.is_some() {
            provider.cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
        }
        let provider = Arc::new(provider);
        let (certificate, mut roots) = (CertificateDer::from_pem_file(&file)?, RootCertStore::empty());
        roots.add(certificate.clone())?;
        let key = PrivateKeyDer::from_pem_file(&file)?;
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok((Arc::new(server).into(), Arc::new(client).into()))
    }
}

fn shared_worker() -> Result<SharedWorker> {
    let (shared, driver) = Context::new()?.worker()?.share()?;
    tokio::spawn(driver.on_tokio());
    Ok(shared)
}

/// Counts the steps of a measurement.
struct Stopwatch {
    start: Instant,
    time: Duration,
    steps: u32,
}

impl Stopwatch {
    /// One for the warm-up, and then the one that counts. Each starts when it is taken.
    fn rounds(time: Duration) -> impl Iterator<Item = Self> {
        [time / 3, time].into_iter().map(|time| Self { start: Instant::now(), time, steps: 0 })
    }

    /// Counts a step that is about to begin, and says whether it is the last.
    fn is_last_step(&mut self) -> bool {
        self.steps += 1;
        self.steps.is_multiple_of(BATCH) && self.start.elapsed() >= self.time
    }

    fn mean_seconds(&self) -> f64 {
        self.start.elapsed().as_secs_f64() / f64::from(self.steps)
    }
}

async fn call(channel: Channel, settings: &Settings) -> Result<()> {
    let (mut client, text) = (tonic::client::Grpc::new(channel), Bytes::from(vec![b'a'; settings.size]));
    let (expected, mut mean) = (text.to_ascii_uppercase(), 0.0);
    for mut stopwatch in Stopwatch::rounds(settings.time) {
        let mut is_last = false;
        while !is_last {
            is_last = stopwatch.is_last_step();
            if grpc::shout(&mut client, text.clone()).await? != expected {
                return Err("a call got a wrong reply".into());
            }
        }
        mean = stopwatch.mean_seconds();
    }
    println!("grpc {:.3} us", mean * 1e6);
    Ok(())
}

/// A block's first byte says whether to confirm it, and its last one counts the blocks.
async fn write_blocks(mut stream: impl AsyncRead + AsyncWrite + Unpin, settings: &Settings) -> Result<()> {
    let (mut block, last, mut mean) = (vec![7u8; settings.size], settings.size - 1, 0.0);
    block[last] = 0;
    for mut stopwatch in Stopwatch::rounds(settings.time) {
        block[0] = 0;
        while block[0] == 0 {
            (block[0], block[last]) = (stopwatch.is_last_step().into(), block[last].wrapping_add(1));
            stream.write_all(&block).await?;
        }
        stream.flush().await?;
        stream.read_u8().await?;
        mean = stopwatch.mean_seconds();
    }
    println!("bytes {:.1} MiB/s", settings.size as f64 / mean / f64::from(1 << 20));
    Ok(())
}

/// It ends with an error when the client has gone.
async fn read_blocks(mut stream: impl AsyncRead + AsyncWrite + Unpin, size: usize) -> Result<()> {
    let (mut block, mut count) = (vec![0; size], 0u8);
    loop {
        stream.read_exact(&mut block).await?;
        count = count.wrapping_add(1);
        if block[size - 1] != count {
            return Err("a block is out of place".into());
        } else if block[0] == 1 {
            stream.write_u8(1).await?;
            stream.flush().await?;
        }
    }
}

async fn serve(test: &str, carrier: &str, settings: Settings) -> Result<()> {
    let (place, size) = (settings.place.as_str(), settings.size);
    match (test, carrier) {
        ("grpc" | "bytes", "lanewire") => {
            let shared = shared_worker()?;
            let (calls, mut listener) = (grpc::serve(&shared)?, shared.listen_for_streams(STREAM_PORT)?);
            println!("listening on {}", shared.listen(place)?);
            if test == "grpc" { calls.await } else { read_blocks(listener.accept().await?, size).await }
        }
        ("grpc" | "bytes", "unix") => {
            let listener = UnixListenerStream::new(UnixListener::bind(place)?);
            println!("listening on {place}");
            let mut incoming = listener.map(|socket| settings.tuned(socket?));
            match test {
                "grpc" => {
                    Ok(Server::builder().serve_with_incoming(service_fn(grpc::route), incoming).await?)
                }
                _ => read_blocks(incoming.next().await.ok_or("the listener has ended")??, size).await,
            }
        }
        ("bytes", "tls") => {
            let (listener, (acceptor, _)) = (TcpListener::bind(place).await?, settings.tls()?);
            println!("listening on {place}");
            read_blocks(acceptor.accept(settings.tuned_tcp(listener.accept().await?.0)?).await?, size).await
        }
        _ => Err(USAGE.into()),
    }
}

async fn run(test: &str, carrier: &str, settings: Settings) -> Result<()> {
    let place = settings.place.as_str();
    match (test, carrier) {
        ("grpc" | "bytes", "lanewire") => {
            let shared = shared_worker()?;
            // The stream's own connection is chosen in the same way.
            let peer = shared.dial(place).await?;
            for lane in shared.with(|worker| worker.explain(peer))?.lanes {
                println!("lane {} {}", lane.local, if lane.is_encrypted { "encrypted" } else { "clear" });
            }
            shared.disconnect(peer).await?;
            match test {
                "grpc" => call(grpc::connect(&shared, place).await?, &settings).await?,
                _ => write_blocks(shared.dial_stream(place, STREAM_PORT).await?, &settings).await?,
            }
            Ok(())
        }
        ("grpc", "unix") => {
            let own = settings.clone();
            let connector = service_fn(move |_| {
                let own = own.clone();
                async move { own.tuned(UnixStream::connect(&own.place).await?).map(TokioIo::new) }
            });
            call(
                Endpoint::from_static("http://127.0.0.1:7000").connect_with_connector(connector).await?,
                &settings,
            )
            .await
        }
        ("bytes", "unix") => {
            write_blocks(settings.tuned(UnixStream::connect(place).await?)?, &settings).await
        }
        ("bytes", "tls") => {
            let socket = settings.tuned_tcp(TcpStream::connect(place).await?)?;
            let mut stream = settings.tls()?.1.connect("bench".try_into()?, socket).await?;
            if settings.buffer.is_some() {
                stream.get_mut().1.set_buffer_limit(Some(settings.size.max(64 << 10)));
            }
            write_blocks(stream, &settings).await
        }
        _ => Err(USAGE.into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [side, test, carrier, place, size, seconds, buffer @ ..] = &arguments[..] else {
        return Err(USAGE.into());
    };
    let settings = Settings {
        place: place.clone(),
        size: size
            .parse()
            .ok()
            .filter(|&size| size >= 2)
            .ok_or("SIZE must be a number of bytes, at least 2")?,
        time: Duration::try_from_secs_f64(seconds.parse().map_err(|_| USAGE)?)?,
        buffer: buffer.first().map(|size| size.parse().map_err(|_| USAGE)).transpose()?,
    };
    let (side, test, carrier) = (side.clone(), test.clone(), carrier.clone());
    // To wake the main future would cost every carrier a system call.
    tokio::spawn(async move {
        match side.as_str() {
            "serve" => serve(&test, &carrier, settings).await,
            "run" => run(&test, &carrier, settings).await,
            _ => Err(USAGE.into()),
        }
    })
    .await?
}
