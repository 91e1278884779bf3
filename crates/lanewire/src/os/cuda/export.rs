//! Lets a peer on this host map device memory, and ends that mapping before the memory is freed.
//!
//! Each export has a pair of sockets, so that either side sees the other's death, and neither needs its worker:
//!
//! 1. The exporter writes the export's id and the memory's description, and passes the other end to the peer.
//! 2. The importer writes one byte, and maps the memory unless the exporter has shut its end down.
//! 3. The exporter shuts its end down. If the byte has not come, nothing is mapped and nothing will be.
//! 4. Otherwise the importer waits for its copies, unmaps, and closes its end.

use std::{
    io,
    ops::Range,
    os::fd::AsFd,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use rustix::process::{Resource, getrlimit};

use super::{
    super::{exit, log, poller::sleep_on, random_id, socket::Socket, thread::spawn_quiet},
    Device, ipc,
};

/// How long a caller waits for its peers to unmap before a thread takes over, or before the log tells of the wait.
const PATIENCE: Duration = Duration::from_secs(1);
/// How often a thread looks again after that.
const OVERDUE_INTERVAL: Duration = Duration::from_millis(50);

/// One of the descriptors that exports and imports may take, which are a quarter of the process's.
pub(super) struct Allowance(());

static ALLOWANCES: AtomicUsize = AtomicUsize::new(0);

impl Allowance {
    pub fn take() -> io::Result<Self> {
        Exports::forget_ended();
        let (count, allowance) = (ALLOWANCES.fetch_add(1, Ordering::Relaxed), Self(()));
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let text = || format!("{limit} mappings are open, which is a quarter of `ulimit -n`");
        if (count as u64) < limit { Ok(allowance) } else { Err(io::Error::other(text())) }
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        ALLOWANCES.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct Export {
    pub id: u64,
    pub bytes: Range<usize>,
    socket: Socket,
    has_ended: AtomicBool,
    /// Whether the importer's byte has been read.
    is_mapped: Mutex<bool>,
    _allowance: Allowance,
}

impl Export {
    /// Also gives the socket to pass to the peer.
    pub fn new(device: &Device, bytes: Range<usize>) -> io::Result<(Arc<Self>, impl AsFd + use<>)> {
        let (_allowance, id, (socket, other)) = (Allowance::take()?, random_id()?, Socket::pair()?);
        ipc::write_all(&socket, &id.to_le_bytes())?;
        ipc::describe(device, bytes.clone(), &socket)?;
        let (has_ended, is_mapped) = Default::default();
        Ok((Arc::new(Self { id, bytes, socket, has_ended, is_mapped, _allowance }), other))
    }

    /// From now on, no copy of the peer's succeeds.
    pub fn end(&self) {
        self.socket.shut_down_writing();
        self.has_ended.store(true, Ordering::Release);
    }

    /// Whether the peer has no mapping, and can make none.
    fn is_unmapped(&self) -> bool {
        let has_ended = self.has_ended.load(Ordering::Acquire);
        let mut is_mapped = self.is_mapped.lock().unwrap_or_else(PoisonError::into_inner);
        *is_mapped |= self.socket.read(&mut [0; 8]).is_ok_and(|count| count != 0);
        self.socket.has_hung_up() || (has_ended && !*is_mapped)
    }

    fn await_unmapping(&self, deadline: Instant) -> bool {
        while !self.is_unmapped() {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return false;
            }
            sleep_on([self.socket.as_fd()], Some(left));
        }
        true
    }

    /// Waits for as long as the peer lives and has the memory mapped. An exit waits only once, and briefly: to the peer, memory that
    /// is freed then is that of a process that has died.
    fn end_and_await(&self) {
        static EXIT_DEADLINE: OnceLock<Instant> = OnceLock::new();
        self.end();
        if self.is_unmapped() {
            return;
        }
        let deadline = Instant::now() + PATIENCE;
        if exit::is_in_exit() {
            self.await_unmapping(*EXIT_DEADLINE.get_or_init(|| deadline));
        } else if !self.await_unmapping(deadline) {
            log!(warn, "waiting for a peer on this host, which may be stopped, to unmap device memory");
            while !self.await_unmapping(Instant::now() + PATIENCE) {}
        }
    }
}

/// An export of memory that nothing here keeps allocated. Dropping it waits until the peer has unmapped it or died.
pub struct RawExport(pub Arc<Export>);

impl RawExport {
    /// Ends it, and says whether the peer has yet to unmap. It does not wait.
    pub fn end(&self) -> bool {
        self.0.end();
        !self.0.is_unmapped()
    }
}

impl Drop for RawExport {
    fn drop(&mut self) {
        self.0.end_and_await();
    }
}

/// The exports of one piece of memory.
#[derive(Default)]
pub struct Exports(Mutex<List>);

#[derive(Default)]
struct List {
    /// Each with its peer's worker id, or 0 if it is for one payload.
    all: Vec<(u64, Arc<Export>)>,
    has_been_sent: bool,
}

impl Exports {
    fn lock(&self) -> MutexGuard<'_, List> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes a long payload from this memory, and says whether there has been one before.
    pub fn note_payload(&self) -> bool {
        std::mem::replace(&mut self.lock().has_been_sent, true)
    }

    pub fn find(&self, peer: u64) -> Option<Arc<Export>> {
        let is_open = |export: &Export| !export.has_ended.load(Ordering::Relaxed);
        self.lock()
            .all
            .iter()
            .find(|(other, export)| *other == peer && is_open(export))
            .map(|it| it.1.clone())
    }

    pub fn add(&self, peer: u64, export: Arc<Export>) {
        self.forget_unmapped();
        self.lock().all.push((peer, export));
    }

    /// True if one that has ended is still mapped.
    fn forget_unmapped(&self) -> bool {
        let mut list = self.lock();
        list.all.retain(|(_, export)| !export.is_unmapped());
        list.all.iter().any(|(_, export)| export.has_ended.load(Ordering::Relaxed))
    }

    /// Ends one of them without waiting. If it is still mapped, its descriptor is closed when another is needed.
    pub fn end(self: &Arc<Self>, export: &Export) {
        export.end();
        if self.forget_unmapped() {
            ending().push(Arc::downgrade(self));
        }
    }

    fn forget_ended() {
        ending().retain(|exports| exports.upgrade().is_some_and(|exports| exports.forget_unmapped()));
    }

    /// Ends all exports, and waits until no living peer has the memory mapped.
    pub fn end_and_await(&self) {
        self.end_all();
        let all = self.lock().all.clone();
        all.iter().for_each(|(_, export)| export.end_and_await());
    }

    pub fn end_all(&self) {
        self.lock().all.iter().for_each(|(_, export)| export.end());
    }

    /// Ends all exports, and drops `owner` once no peer has the memory mapped. If that takes more than a second, as when a peer is
    /// stopped, a thread goes on waiting. Nobody waits again for a peer that is late already.
    pub fn close(&self, owner: impl Send + 'static) {
        self.end_all();
        let (mut left, now) = (std::mem::take(&mut self.lock().all), Instant::now());
        left.retain(|(peer, export)| {
            let is_late = *peer != 0 && overdue().iter().flat_map(|it| &it.0).any(|it| it.0 == *peer);
            !export.await_unmapping(if is_late { now } else { now + PATIENCE })
        });
        if !left.is_empty() {
            log!(info, "device memory is held until a peer, which may be stopped, has unmapped it");
            let mut overdue = overdue();
            overdue.push((left, Box::new(owner)));
            if overdue.len() == 1 {
                // Without a thread, the owner is leaked.
                let _ = spawn_quiet("lanewire-free", free_overdue);
            }
        }
    }
}

/// The lists that have an export which has ended, and was still mapped then.
fn ending() -> MutexGuard<'static, Vec<Weak<Exports>>> {
    static ENDING: Mutex<Vec<Weak<Exports>>> = Mutex::new(Vec::new());
    ENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The owner of some memory, after the exports that have yet to be unmapped.
type Overdue = (Vec<(u64, Arc<Export>)>, Box<dyn Send>);

fn overdue() -> MutexGuard<'static, Vec<Overdue>> {
    static OVERDUE: Mutex<Vec<Overdue>> = Mutex::new(Vec::new());
    OVERDUE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn free_overdue() {
    loop {
        std::thread::sleep(OVERDUE_INTERVAL);
        let mut all = overdue();
        let freed: Vec<_> = all.extract_if(.., |it| it.0.iter().all(|it| it.1.is_unmapped())).collect();
        let is_done = all.is_empty();
        // The lock goes first, as an owner may close other exports.
        drop((all, freed));
        if is_done {
            return;
        }
    }
}
