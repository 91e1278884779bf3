//! tonic and hyper on byte streams. They are tested here, so that the library's own tests need not compile them.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use lanewire::{Context, SharedWorker};
use tonic::{
    body::Body,
    client::Grpc,
    transport::{Endpoint, Server},
};

#[allow(dead_code, reason = "its `main` only reads the arguments")]
#[path = "../examples/grpc.rs"]
mod grpc;

/// Runs a test on shm and on tcp, with one thread and with several, under a watchdog.
fn on_every_rig(test: impl AsyncFn(&'static str)) {
    use tokio::runtime::Builder;
    for transport in ["shm,tcp", "tcp"] {
        for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            let watched = async { tokio::time::timeout(Duration::from_secs(120), test(transport)).await };
            builder.worker_threads(2).enable_all().build().unwrap().block_on(watched).unwrap();
        }
    }
}

fn worker(transports: &str) -> SharedWorker {
    let context =
        Context::builder().transports(transports).devices("127.0.0.1").secret("the secret of the tests");
    let (shared, driver) = context.build().unwrap().worker().unwrap().share().unwrap();
    tokio::spawn(driver.on_tokio());
    shared
}

fn text(len: usize) -> Bytes {
    (0..len).map(|at| b'a' + (at % 23) as u8).collect()
}

#[test]
fn the_grpc_example_answers_concurrent_calls_and_its_client_finds_a_restarted_server() {
    on_every_rig(async |transports| {
        let (server, own) = (worker(transports), worker(transports));
        let serving = tokio::spawn(grpc::serve(&server).unwrap());
        let place = server.listen("127.0.0.1:0").unwrap().to_string();
        let mut client = Grpc::new(grpc::connect(&own, &place).await.unwrap());
        let calls = [0, 5, 20_000, 1 << 20].map(|len| {
            let mut client = client.clone();
            tokio::spawn(async move {
                assert!(grpc::shout(&mut client, text(len)).await.unwrap() == text(len).to_ascii_uppercase());
            })
        });
        for call in calls {
            call.await.unwrap();
        }
        let lanes = own.with(|worker| Ok(worker.stats()?.lanes)).unwrap();
        assert!(
            lanes.iter().any(|lane| lane.name.starts_with(&transports[..3]) && lane.bytes_sent > 1 << 20)
        );

        server.close().await.unwrap();
        serving.await.unwrap().unwrap();
        // The first call may still meet the old connection. The second dials, and is refused.
        for _ in 0..2 {
            grpc::shout(&mut client, text(3)).await.unwrap_err();
        }

        let server = worker(transports);
        tokio::spawn(grpc::serve(&server).unwrap());
        server.listen(&place).unwrap();
        assert_eq!(grpc::shout(&mut client, text(3)).await.unwrap(), "ABC");
    });
}

#[test]
fn a_grpc_service_knows_the_endpoint_of_its_client() {
    on_every_rig(async |transports| {
        let (server, own) = (worker(transports), worker(transports));
        let [to_server, to_client] =
            [(&own, &server), (&server, &own)].map(|(from, to)| from.connect(&to.address()).unwrap());
        let service = tower::service_fn(move |request: Request<Body>| {
            assert_eq!(request.extensions().get(), Some(&to_client));
            grpc::route(request)
        });
        tokio::spawn(Server::builder().serve_with_incoming(service, server.listen_for_streams(1).unwrap()));
        let connector = own.stream_connector(1).to(to_server);
        let channel = Endpoint::from_static("http://any").connect_with_connector(connector).await.unwrap();
        assert_eq!(grpc::shout(&mut Grpc::new(channel), text(3)).await.unwrap(), "ABC");
    });
}

#[test]
fn a_call_fails_when_its_connection_is_aborted_and_the_next_one_dials_again() {
    on_every_rig(async |transports| {
        let (server, own) = (worker(transports), worker(transports));
        let (shared, is_first) = (server.clone(), Arc::new(AtomicBool::new(true)));
        let service = tower::service_fn(move |request: Request<Body>| {
            let client = *request.extensions().get().unwrap();
            assert!(shared.peer_addr(client).unwrap().unwrap().ip().is_loopback());
            if is_first.swap(false, Relaxed) {
                shared.abort(client).unwrap();
            }
            grpc::route(request)
        });
        tokio::spawn(Server::builder().serve_with_incoming(service, server.listen_for_streams(1).unwrap()));
        let place = server.listen("127.0.0.1:0").unwrap().to_string();
        let mut client = Grpc::new(grpc::connect(&own, &place).await.unwrap());
        let error = grpc::shout(&mut client, text(3)).await.unwrap_err();
        assert!(format!("{error:?}").contains("abort"), "{error:?}");
        // The next call may still meet the old connection.
        let _ = grpc::shout(&mut client, text(3)).await;
        assert_eq!(grpc::shout(&mut client, text(3)).await.unwrap(), "ABC");
    });
}

#[test]
fn hyper_echoes_bodies_on_kept_and_on_closed_connections() {
    on_every_rig(async |transports| {
        let (server, own) = (worker(transports), worker(transports));
        let mut listener = server.listen_for_streams(80).unwrap();
        let peer = own.connect(&server.address()).unwrap();
        let client = Client::builder(TokioExecutor::new()).build(own.stream_connector(80).to(peer));
        let serving = async {
            let echo = service_fn(async |request: Request<Incoming>| {
                Ok::<_, Infallible>(Response::new(request.into_body()))
            });
            loop {
                let stream = TokioIo::new(listener.accept().await.unwrap());
                tokio::spawn(http1::Builder::new().serve_connection(stream, echo));
            }
        };
        let asking = async {
            for (len, connection) in
                [(0, "keep-alive"), (3 << 20, "keep-alive"), (300_000, "close"), (7, "close")]
            {
                let request = Request::post("http://any/").header("connection", connection);
                let response = client.request(request.body(Full::new(text(len))).unwrap()).await.unwrap();
                assert_eq!(response.extensions().get(), Some(&peer));
                assert!(response.into_body().collect().await.unwrap().to_bytes() == text(len));
            }
        };
        tokio::select! { () = serving => {}, () = asking => {} }

        let dialling =
            Client::builder(TokioExecutor::new()).build::<_, Full<Bytes>>(own.stream_connector(80));
        let error = dialling.get("http://127.0.0.1/".parse().unwrap()).await.unwrap_err();
        assert!(format!("{error:?}").contains("needs the host and the port"), "{error:?}");
    });
}
