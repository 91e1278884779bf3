//! Two ranks on one GPU move 64 MiB, beside the floor of each way. Rank 1 prints a Markdown table.
//!
//! `lanewire run -n 2 gpu`. Each ratio is the median of pairs that are measured back to back, and every transfer is checked.
#![allow(unsafe_code)]

use std::{error::Error, ptr, time::Instant};

use lanewire::{Address, Context, DeviceBuffer, Endpoint, Group, Job, PinnedBuffer, Request, Worker};
use libloading::Library;

const LEN: usize = 64 << 20;
const PAIRS: usize = 9;
const WINDOW: usize = 8;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// The driver's own copies, on a stream of their own.
struct Floor {
    driver: Library,
    stream: usize,
}

impl Floor {
    fn new() -> Result<Self> {
        // SAFETY: it is NVIDIA's driver.
        let mut floor = Self { driver: unsafe { Library::new("libcuda.so.1") }?, stream: 0 };
        let (mut context, mut stream) = (0usize, 0usize);
        floor.call("cuDevicePrimaryCtxRetain", [(&raw mut context).expose_provenance(), 0, 0, 0])?;
        floor.call("cuCtxPushCurrent_v2", [context, 0, 0, 0])?;
        floor.call("cuStreamCreate", [(&raw mut stream).expose_provenance(), 1, 0, 0])?;
        floor.stream = stream;
        Ok(floor)
    }

    fn call(&self, name: &str, [a, b, c, d]: [usize; 4]) -> Result {
        // SAFETY: the callers follow the header, whose arguments are all integers or pointers.
        let code = unsafe {
            self.driver.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(name.as_bytes())?(
                a, b, c, d,
            )
        };
        if code == 0 { Ok(()) } else { Err(format!("{name} gave {code}").into()) }
    }

    fn copy(&self, from: usize, to: usize, count: usize) -> Result {
        (0..count).try_for_each(|_| self.call("cuMemcpyAsync", [to, from, LEN, self.stream]))?;
        self.call("cuStreamSynchronize", [self.stream, 0, 0, 0])
    }
}

struct Rank {
    job: Job,
    world: Group,
    shm: Endpoint,
    tcp: (Worker, Endpoint),
    floor: Floor,
    /// Rank 0 sends from the first, and rank 1 receives into it.
    device: [DeviceBuffer; 2],
    pinned: PinnedBuffer,
    host: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    DeviceFloor(usize),
    PinnedFloor,
    /// With so many messages in flight.
    Device(usize),
    /// The sender makes a new handle for each message, as for a tensor that is not registered.
    DeviceOnce,
    ToPinned,
    ToPageable,
    TcpDevice,
    TcpHost,
}

impl Rank {
    /// Moves the bytes, and says how many times.
    fn transfer(&mut self, way: Way) -> Result<usize> {
        let ([device, other], is_sender, peer) = (&self.device, self.world.rank() == 0, self.shm);
        let (address, (tcp, tcp_peer)) = (device.address().ok_or("no address")?, &mut self.tcp);
        match (way, is_sender) {
            (Way::DeviceFloor(_) | Way::PinnedFloor, true) => {}
            (Way::DeviceFloor(count), false) => {
                self.floor.copy(other.address().ok_or("no address")?, address, count)?
            }
            (Way::PinnedFloor, false) => self.floor.copy(
                other.address().ok_or("no address")?,
                self.pinned.as_mut_ptr().expose_provenance(),
                1,
            )?,
            (Way::Device(count @ 2..), _) => {
                let mut start = |_| match is_sender {
                    true => self.job.start_send_from(peer, 1, device.clone()),
                    false => self.job.start_recv_into(1, device.clone()),
                };
                let requests: Vec<Request<_>> = (0..count).map(&mut start).collect();
                requests.into_iter().try_for_each(|request| self.job.wait(request).map(drop))?;
            }
            (Way::DeviceOnce, true) => {
                // SAFETY: the clone keeps the memory.
                let handle = unsafe {
                    DeviceBuffer::from_raw(ptr::with_exposed_provenance_mut(address), LEN, device.clone())
                }?;
                self.job.send_from(peer, 1, &handle)?;
            }
            (Way::Device(_) | Way::ToPinned | Way::ToPageable, true) => {
                self.job.send_from(peer, 1, device)?
            }
            (Way::Device(_) | Way::DeviceOnce, false) => drop(self.job.recv_into(1, device)?),
            (Way::ToPinned, false) => drop(self.job.recv(1, &mut self.pinned)?),
            (Way::ToPageable, false) => drop(self.job.recv(1, &mut self.host)?),
            (Way::TcpDevice, true) => tcp.send_from(*tcp_peer, 1, device)?,
            (Way::TcpDevice, false) => drop(tcp.recv_into(1, device)?),
            (Way::TcpHost, true) => tcp.send(*tcp_peer, 1, &self.host)?,
            (Way::TcpHost, false) => drop(tcp.recv(1, &mut self.host)?),
        }
        Ok(if let Way::Device(count) | Way::DeviceFloor(count) = way { count } else { 1 })
    }

    /// GB/s, as the receiver sees it.
    fn measure(&mut self, way: Way, rounds: usize, expected: &[u8]) -> Result<f64> {
        if self.world.rank() == 1 {
            self.host.fill(0);
            self.pinned.fill(0);
            self.device[0].write(0, &self.host)?;
        }
        self.world.barrier(&mut self.job)?;
        self.transfer(way)?;
        let (start, mut count) = (Instant::now(), 0);
        for _ in 0..rounds {
            count += self.transfer(way)?;
        }
        let rate = (count * LEN) as f64 / start.elapsed().as_secs_f64() / 1e9;
        match way {
            _ if self.world.rank() == 0 => {}
            Way::PinnedFloor | Way::ToPinned => self.host.copy_from_slice(&self.pinned),
            Way::ToPageable | Way::TcpHost => {}
            _ => self.device[0].read(0, &mut self.host)?,
        }
        assert!(self.host == expected, "the bytes are wrong");
        Ok(rate)
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result {
    let mut job = Job::from_env()?;
    let (world, expected) = (job.world()?, (0..LEN).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    let (shm, mut tcp) = (
        world.peer(&mut job, 1 - world.rank())?,
        Context::builder().transports("tcp").devices("lo").build()?.worker()?,
    );
    job.send(shm, 0, tcp.address().to_string().as_bytes())?;
    let tcp_peer = tcp.connect(&str::from_utf8(&job.recv_payload(0)?.1)?.parse::<Address>()?)?;
    let device = [DeviceBuffer::allocate(0, LEN)?, DeviceBuffer::allocate(0, LEN)?];
    device.iter().try_for_each(|buffer| buffer.write(0, &expected))?;
    let (floor, pinned, host) = (Floor::new()?, PinnedBuffer::allocate(0, LEN)?, expected.clone());
    let mut rank = Rank { job, world, shm, tcp: (tcp, tcp_peer), floor, device, pinned, host };
    let mut table = String::from(
        "| 64 MiB | against | Lanewire | the other | median ratio (range) |\n|---|---|---:|---:|---:|\n",
    );
    for (name, ours, against, theirs, rounds) in [
        (
            "device to device, one at a time",
            Way::Device(1),
            "a copy within the device",
            Way::DeviceFloor(1),
            400,
        ),
        (
            "device to device, 8 in flight",
            Way::Device(WINDOW),
            "8 queued copies",
            Way::DeviceFloor(WINDOW),
            50,
        ),
        (
            "device to device, mapped for each message",
            Way::DeviceOnce,
            "a copy within the device",
            Way::DeviceFloor(1),
            20,
        ),
        ("device to pinned host memory", Way::ToPinned, "a pinned copy", Way::PinnedFloor, 20),
        ("device to ordinary host memory", Way::ToPageable, "a pinned copy", Way::PinnedFloor, 10),
        ("device to device over tcp", Way::TcpDevice, "the same from host to host memory", Way::TcpHost, 6),
    ] {
        let mut pairs = Vec::new();
        for _ in 0..=PAIRS {
            pairs.push((rank.measure(ours, rounds, &expected)?, rank.measure(theirs, rounds, &expected)?));
        }
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs[1..].iter().copied().unzip();
        let ratios: Vec<_> = ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        let (low, high) =
            ratios.iter().fold((f64::MAX, 0.0f64), |(low, high), &it| (low.min(it), high.max(it)));
        let [ours, theirs, ratio] = [ours, theirs, ratios].map(median);
        table += &format!(
            "| {name} | {against} | {ours:.1} GB/s | {theirs:.1} GB/s | {ratio:.2} ({low:.2} to {high:.2}) |\n"
        );
    }
    if rank.world.rank() == 1 {
        print!("{table}");
    }
    Ok(rank.job.close()?)
}
