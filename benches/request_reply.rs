//! Async request and reply between two processes, each with one tokio thread on a core of its own.
//!
//! `request_reply MODE SECONDS` prints `round_trip TIME us`. A request has 8 bytes, the server's task answers
//! with the next number, and the client checks that. `MODE` is one of:
//!
//! - `lanewire`: calls, on the transport that the settings allow, with the driver as a task
//! - `lanewire-thread`: the same with a progress thread
//! - `tcp-stream`: a tokio `TcpStream` with `TCP_NODELAY`

use std::{
    env,
    error::Error,
    io::{BufRead, BufReader, ErrorKind},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use lanewire::{Context, Driver};
use rustix::{
    process::{Signal, set_parent_process_death_signal},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: request_reply lanewire|lanewire-thread|tcp-stream SECONDS";
const NEXT: u16 = 1;
/// The clock is read once per this many round trips.
const BATCH: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Task,
    Thread,
    TcpStream,
}

fn drive(driver: Driver, mode: Mode) -> Result<()> {
    match mode {
        Mode::Thread => driver.spawn_thread()?,
        _ => drop(tokio::spawn(driver.on_tokio())),
    }
    Ok(())
}

/// Prints where it can be reached, and serves until it is killed or its client has gone.
async fn serve(mode: Mode) -> Result<()> {
    if mode == Mode::TcpStream {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        println!("{}", listener.local_addr()?);
        let (mut stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        // With a larger buffer, a short read tells tokio that the socket is empty, which saves a system call.
        let mut stream = tokio::io::BufReader::new(&mut stream);
        loop {
            match stream.read_u64_le().await {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
                number => stream.write_u64_le(number? + 1).await?,
            }
        }
    }
    let (shared, driver) = Context::new()?.worker()?.share()?;
    let inbox = shared.serve(NEXT)?;
    drive(driver, mode)?;
    println!("{}", shared.address());
    loop {
        let call = inbox.recv().await?;
        call.reply(&[], &[u64::from_ne_bytes(call.payload().try_into()?) + 1])?;
    }
}

async fn run_client(mode: Mode, server: &str, time: Duration) -> Result<Duration> {
    if mode == Mode::TcpStream {
        let stream = TcpStream::connect(server).await?;
        stream.set_nodelay(true)?;
        let mut stream = tokio::io::BufReader::new(stream);
        let round_trip = async |number| {
            stream.write_u64_le(number).await?;
            Ok(stream.read_u64_le().await?)
        };
        return measure(time, round_trip).await;
    }
    let (shared, driver) = Context::new()?.worker()?.share()?;
    drive(driver, mode)?;
    let server = shared.connect(&server.parse()?)?;
    let round_trip = async |number| {
        Ok(u64::from_ne_bytes(shared.call(server, NEXT, [number]).await?.payload().try_into()?))
    };
    let mean = measure(time, round_trip).await?;
    shared.close().await?;
    Ok(mean)
}

/// The mean time of a round trip, after a warm-up.
async fn measure(time: Duration, mut round_trip: impl AsyncFnMut(u64) -> Result<u64>) -> Result<Duration> {
    let mut mean = Duration::ZERO;
    for time in [time / 4, time] {
        let (start, mut count) = (Instant::now(), 0);
        while count == 0 || count % BATCH != 0 || start.elapsed() < time {
            if round_trip(count).await? != count + 1 {
                return Err(format!("request {count} got a wrong reply").into());
            }
            count += 1;
        }
        mean = start.elapsed().div_f64(count as f64);
    }
    Ok(mean)
}

/// Runs a future on this thread, which moves to the `nth` of the cores that it may use.
fn run_on_core<T>(nth: usize, future: impl Future<Output = Result<T>>) -> Result<T> {
    let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
    own.set(
        (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(nth).ok_or("this needs two cores")?,
    );
    sched_setaffinity(None, &own)?;
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(future)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [name, seconds] = &arguments[..] else { return Err(USAGE.into()) };
    let mode = match name.as_str() {
        "lanewire" => Mode::Task,
        "lanewire-thread" => Mode::Thread,
        "tcp-stream" => Mode::TcpStream,
        _ => return Err(USAGE.into()),
    };
    if seconds == "--serve" {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        return run_on_core(1, serve(mode));
    }
    let time = Duration::try_from_secs_f64(seconds.parse().map_err(|_| USAGE)?)?;
    let mut server =
        Command::new(env::current_exe()?).args([name, "--serve"]).stdout(Stdio::piped()).spawn()?;
    let address = server.stdout.take().and_then(|output| BufReader::new(output).lines().next()?.ok());
    let mean = address
        .ok_or("the server did not start".into())
        .and_then(|address| run_on_core(0, run_client(mode, &address, time)));
    server.kill()?;
    server.wait()?;
    println!("round_trip {:.3} us", mean?.as_secs_f64() * 1e6);
    Ok(())
}
