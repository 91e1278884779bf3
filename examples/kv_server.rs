//! A key-value server on tokio, and clients to load it with. Kill some of those: the others are served as
//! before.
//!
//! ```sh
//! export LANEWIRE_SECRET=sesame; ulimit -n 4096    # a descriptor for each client
//! target/release/examples/kv_server serve 127.0.0.1:7000 &
//! for n in $(seq 20); do target/release/examples/kv_server clients 127.0.0.1:7000 50 10000 & done
//! sleep 1; kill -9 $!
//! ```

use std::{
    collections::HashMap,
    env,
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use lanewire::{Active, Context, Endpoint, Incoming, Payload, SharedWorker, Worker};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The one handler. The first argument says what is asked, and the second is the key.
const STORE: u16 = 1;
const PUT: u64 = 0;
const GET: u64 = 1;
const CENSUS: u64 = 2;

/// Serves the clients of a worker that listens, until that closes.
pub async fn serve(mut worker: Worker) -> Result<()> {
    let lost = Arc::new(AtomicU64::new(0));
    let counted = lost.clone();
    worker.on_error(move |error| {
        counted.fetch_add(1, Relaxed);
        eprintln!("{error}");
    });
    let (shared, driver) = worker.share()?;
    let calls = shared.serve(STORE)?;
    tokio::spawn(driver.on_tokio());

    let (mut values, mut accepted) = (HashMap::new(), 0);
    loop {
        // Both futures are cancel safe, so nothing is lost when `select!` drops one.
        tokio::select! {
            client = shared.accept() => accepted += client.map(|_| 1)?,
            call = calls.recv() => {
                // The reply fails if the caller has gone, which `on_error` reports.
                let _ = answer(call?, &mut values, [accepted, lost.load(Relaxed)]);
            }
        }
    }
}

fn answer(mut call: Incoming, values: &mut HashMap<u64, Payload>, census: [u64; 2]) -> lanewire::Result<()> {
    match *call.args() {
        [PUT, key] => {
            values.insert(key, call.take_payload());
            call.reply(&[], b"")
        }
        [GET, key] => match values.get(&key) {
            Some(value) => call.reply(&[1], value),
            None => call.reply(&[0], b""),
        },
        [CENSUS] => call.reply(&census, b""),
        // A call that is dropped is rejected.
        _ => Ok(()),
    }
}

/// One connection to the server.
#[derive(Clone)]
pub struct Client {
    shared: SharedWorker,
    server: Endpoint,
}

impl Client {
    /// Makes `count` clients.
    pub async fn dial(shared: &SharedWorker, address: &str, count: usize) -> Result<Vec<Self>> {
        let mut clients = Vec::new();
        for _ in 0..count {
            clients.push(Self { shared: shared.clone(), server: shared.dial(address).await? });
        }
        Ok(clients)
    }

    async fn put(&self, key: u64, value: Vec<u8>) -> Result<()> {
        self.shared.call(self.server, Active::handler(STORE).args(&[PUT, key]), value).await?;
        Ok(())
    }

    async fn get(&self, key: u64) -> Result<Option<Payload>> {
        let reply = self.shared.call(self.server, Active::handler(STORE).args(&[GET, key]), b"").await?;
        Ok((reply.args() == [1]).then(|| reply.into_payload()))
    }

    /// How many clients the server has accepted, and how many of them it has lost.
    pub async fn census(&self) -> Result<[u64; 2]> {
        let reply = self.shared.call(self.server, Active::handler(STORE).args(&[CENSUS]), b"").await?;
        Ok(reply.args().try_into()?)
    }
}

/// Runs all clients concurrently. Each stores values and reads them back.
pub async fn exercise(clients: &[Client], rounds: u64) -> Result<()> {
    let mut tasks = JoinSet::<Result<()>>::new();
    for (key, client) in (u64::from(std::process::id()) << 32..).zip(clients.iter().cloned()) {
        tasks.spawn(async move {
            for round in 0..rounds {
                let value = format!("value {round} of key {key}").into_bytes();
                client.put(key, value.clone()).await?;
                if client.get(key).await?.as_deref() != Some(&value) {
                    return Err(format!("key {key} lost its value").into());
                }
            }
            Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (mut worker, arguments) = (Context::new()?.worker()?, env::args().skip(1).collect::<Vec<_>>());
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => {
            println!("listening on {}", worker.listen(address)?);
            serve(worker).await
        }
        ["clients", address, count, rounds] => {
            let (shared, driver) = worker.share()?;
            tokio::spawn(driver.on_tokio());
            let clients = Client::dial(&shared, address, count.parse()?).await?;
            exercise(&clients, rounds.parse()?).await?;
            let [accepted, lost] = clients.first().ok_or("COUNT must be at least 1")?.census().await?;
            println!("{count} clients are done; the server has accepted {accepted} and lost {lost}");
            Ok(shared.close().await?)
        }
        _ => Err("usage: kv_server serve ADDR:PORT | kv_server clients HOST:PORT COUNT ROUNDS".into()),
    }
}
