//! The device memory of peers that this process has mapped, by the protocol in [`export`](super::export).
//!
//! One thread, which the first import starts, ends each mapping when its exporter asks for that or dies, or when it is released here.
//! Nothing else unmaps, as the driver may wait there for the program's kernels.

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use rustix::net::{Shutdown, shutdown};

use super::{
    super::{
        fork::{self, ForkAware},
        poller::{Interest, Poller, sleep_on},
        socket::Socket,
        thread::spawn_quiet,
    },
    Device, Stream,
    export::Allowance,
    ipc::{self, Mapping},
};

/// The id of the [`Table`] among the objects that a forked child forgets. No worker has it.
const TABLE: u64 = 0;

struct Table {
    imports: Mutex<BTreeMap<u64, Arc<Import>>>,
    poller: Poller,
}

impl ForkAware for Table {
    fn forked(&self) {}
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Table {
    fn get() -> io::Result<Arc<Self>> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _only_one = lock(&STARTING);
        if let Some(table) = fork::find(TABLE) {
            return Ok(table);
        }
        let table = Arc::new(Self { imports: Mutex::default(), poller: Poller::new()? });
        let watched = table.clone();
        spawn_quiet("lanewire-unmap", move || {
            loop {
                sleep_on([watched.poller.as_fd()], None);
                watched
                    .poller
                    .ready()
                    .tokens()
                    .iter()
                    .filter_map(|&id| Import::find(id))
                    .for_each(|it| it.end(&watched));
            }
        })?;
        fork::register_object(TABLE, table.clone());
        Ok(table)
    }
}

pub struct Import {
    id: u64,
    /// `None` once it has ended.
    open: Mutex<Option<Open>>,
}

/// The mapping is declared first, so that it has ended when the exporter sees the socket close.
struct Open {
    mapping: Option<Mapping>,
    /// Whether mapping it has failed, perhaps halfway.
    has_failed: bool,
    socket: Socket,
    _allowance: Allowance,
}

impl Import {
    /// Takes an export's socket. It maps nothing yet.
    pub fn add(socket: OwnedFd) -> io::Result<()> {
        let (_allowance, socket, table) = (Allowance::take()?, Socket::adopt(socket)?, Table::get()?);
        let (id, mut imports) = (u64::from_le_bytes(ipc::read_array(&socket)?.0), lock(&table.imports));
        if imports.contains_key(&id) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        table.poller.add(&socket, id, Interest::HangUp)?;
        imports.insert(
            id,
            Arc::new(Self {
                id,
                open: Mutex::new(Some(Open { mapping: None, has_failed: false, socket, _allowance })),
            }),
        );
        Ok(())
    }

    pub fn find(id: u64) -> Option<Arc<Self>> {
        lock(&fork::find::<Table>(TABLE)?.imports).get(&id).cloned()
    }

    /// Lets `queue` put copies from some of the exported bytes on the [`FromPeer`](Stream::FromPeer) stream of the mapping's device.
    /// It gets that device and the bytes' address. The first call maps them, for `device`.
    pub fn copy<R>(
        &self,
        device: &'static Device,
        bytes: Range<usize>,
        queue: impl FnOnce(&'static Device, usize) -> io::Result<R>,
    ) -> io::Result<R> {
        let (mut open, ended) = (lock(&self.open), || io::Error::other("the peer has ended the mapping"));
        let Open { mapping, has_failed, socket, .. } = open.as_mut().ok_or_else(ended)?;
        if mapping.is_none() && !*has_failed {
            ipc::write_all(socket, &[1])?;
            if socket.is_shut_down() {
                return Err(ended());
            }
            Mapping::open(device, socket, mapping).inspect_err(|_| *has_failed = true)?;
        }
        let mapping = mapping.as_ref().filter(|_| !*has_failed);
        let mapping = mapping.ok_or_else(|| io::Error::other("an earlier attempt to map it has failed"))?;
        if bytes.end > mapping.bytes.len() {
            return Err(io::Error::other("the payload does not lie in the mapping"));
        }
        queue(mapping.device, mapping.bytes.start + bytes.start)
    }

    /// Whether the exporter still vouches for all that has been copied.
    pub fn is_current(&self) -> bool {
        lock(&self.open).as_ref().is_some_and(|open| !open.socket.is_shut_down())
    }

    /// Has the thread end it, as if the exporter had asked for that.
    pub fn release(&self) {
        let _ = lock(&self.open).as_ref().map(|open| shutdown(&open.socket, Shutdown::Read));
    }

    /// Waits for the copies, and unmaps. It holds no lock meanwhile, as a worker would wait for that.
    fn end(&self, table: &Table) {
        let Some(open) = lock(&self.open).take() else { return };
        let _ = table.poller.remove(&open.socket);
        lock(&table.imports).remove(&self.id);
        let _ = open.mapping.as_ref().map(|mapping| mapping.device.synchronize(Stream::FromPeer));
    }
}
