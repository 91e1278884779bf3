//! A relay on loopback, which stands for a middlebox that forgets its connections.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use crate::support::Random;

/// More than a handshake takes.
const HANDSHAKE: usize = 2000;

pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    target: Mutex<String>,
    /// The bytes that the present connection may still carry.
    allowance: AtomicIsize,
    is_dismissed: AtomicBool,
}

impl Relay {
    /// It cuts a connection only when told to.
    pub fn calm(target: &str) -> Self {
        Self::start(target, |_| isize::MAX as usize)
    }

    /// It cuts each connection after at most `2^bits` bytes of messages, and some in their handshake.
    pub fn cutting(target: &str, bits: usize) -> Self {
        let mut random = Random(bits as u64);
        Self::start(target, move |number| match number % 8 {
            7 => random.below(HANDSHAKE / 3),
            _ => HANDSHAKE + random.below(1 << bits),
        })
    }

    fn start(target: &str, mut allowance: impl FnMut(usize) -> usize + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (target, is_dismissed) = (Mutex::new(target.into()), AtomicBool::new(false));
        let shared = Arc::new(Shared { target, allowance: AtomicIsize::new(0), is_dismissed });
        let relay = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            let mut forgotten = None;
            let clients = listener.incoming().take_while(|_| !shared.is_dismissed.load(SeqCst));
            for (number, client) in clients.flatten().enumerate() {
                shared.allowance.store(allowance(number) as isize, SeqCst);
                let Ok(server) = TcpStream::connect(&*shared.target.lock().unwrap()) else { return };
                thread::scope(|scope| {
                    scope.spawn(|| shared.carry(&client, &server));
                    shared.carry(&server, &client);
                });
                // By turns: both ends are reset, both are closed, or the server is told nothing.
                for end in [&client, &server].into_iter().filter(|_| number % 3 != 1) {
                    rustix::net::sockopt::set_socket_linger(end, Some(Duration::ZERO)).unwrap();
                }
                if number % 3 == 2 {
                    forgotten.replace(server);
                }
            }
        });
        relay
    }

    pub fn address(&self) -> String {
        self.address.to_string()
    }

    /// Cuts the present connection at its next byte, and leads later ones elsewhere.
    pub fn redirect(&self, target: &str) {
        *self.shared.target.lock().unwrap() = target.into();
        self.shared.allowance.store(0, SeqCst);
    }
}

impl Shared {
    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let (mut buffer, _) = (vec![0; 64 << 10], to.set_nodelay(true));
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let allowed = self.allowance.fetch_sub(count as isize, SeqCst).clamp(0, count as isize) as usize;
            if to.write_all(&buffer[..allowed]).is_err() || allowed < count {
                break;
            }
        }
        // This ends the other direction's read.
        self.allowance.store(0, SeqCst);
        let _ = to.shutdown(Shutdown::Read);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_dismissed.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}
