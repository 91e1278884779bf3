//! Keeps a forked child from using, or keeping alive, what belongs to its parent.
//!
//! A child's copy of a socket would hide the parent's death from its peers, so the child closes all of them
//! as it starts. The handler is installed when the first context is made.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    io,
    mem::{self, ManuallyDrop},
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::{
        Arc, Mutex, MutexGuard, Once, PoisonError, TryLockError,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

/// An object that any thread can look up by its id, and that is notified in a forked child.
pub trait ForkAware: Any + Send + Sync {
    /// Runs in the child, inside `fork`: it must take no lock.
    fn forked(&self);
}

struct Registry {
    sockets: BTreeSet<RawFd>,
    registered: BTreeMap<u64, Arc<dyn ForkAware>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { sockets: BTreeSet::new(), registered: BTreeMap::new() });
static FORKS: AtomicU64 = AtomicU64::new(0);
static CHILDREN: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<ManuallyDrop<MutexGuard<'static, Registry>>>> = const { Cell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers are plain functions that do not unwind.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    CHILDREN.fetch_add(1, Ordering::Relaxed);
    HELD_ACROSS_FORK.set(Some(ManuallyDrop::new(REGISTRY.lock().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn in_parent() {
    drop(HELD_ACROSS_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut registry) = HELD_ACROSS_FORK.take().map(ManuallyDrop::into_inner) else { return };
    FORKS.fetch_add(1, Ordering::Relaxed);
    for &socket in &registry.sockets {
        // SAFETY: its `Descriptor` is now of an older generation, and will not close it again.
        unsafe { libc::close(socket) };
    }
    registry.registered.values().for_each(|member| member.forked());
    mem::forget(mem::take(&mut registry.sockets));
    mem::forget(mem::take(&mut registry.registered));
}

/// Distinguishes the process that made a value from its forked children. In a child, the value's locks may
/// stay locked for ever, and its threads are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u64);

impl Generation {
    /// The generation of this process.
    pub fn current() -> Self {
        drop(registry());
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this was made before a fork, and is now used in the child. It takes no lock.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// How often this process has forked.
pub fn children() -> u64 {
    CHILDREN.load(Ordering::Relaxed)
}

pub fn register_object(id: u64, member: Arc<dyn ForkAware>) {
    registry().registered.insert(id, member);
}

pub fn unregister_object(id: u64) {
    let member = registry().registered.remove(&id);
    drop(member);
}

pub fn find<T: ForkAware>(id: u64) -> Option<Arc<T>> {
    let member: Arc<dyn Any + Send + Sync> = registry().registered.get(&id)?.clone();
    member.downcast().ok()
}

/// All registered objects of a type, for the exit hook. `None` if the lock stays taken for a second, as
/// `exit` may have interrupted its holder.
pub fn registered<T: ForkAware>() -> Option<Vec<Arc<T>>> {
    let registry = (0..5000).find_map(|_| match REGISTRY.try_lock() {
        Ok(registry) => Some(registry),
        Err(TryLockError::Poisoned(registry)) => Some(registry.into_inner()),
        Err(TryLockError::WouldBlock) => {
            thread::sleep(Duration::from_micros(200));
            None
        }
    })?;
    let all = registry.registered.values().map(|member| member.clone() as Arc<dyn Any + Send + Sync>);
    Some(all.filter_map(|member| member.downcast().ok()).collect())
}

/// A descriptor that a forked child does not keep. Its users must not touch it in a child.
#[derive(Debug)]
pub struct Descriptor {
    fd: ManuallyDrop<OwnedFd>,
    generation: Generation,
}

impl Descriptor {
    /// Runs `open` while forks are blocked, so that no child inherits the descriptor before it is registered.
    pub fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let mut registry = registry();
        let fd = open()?;
        registry.sockets.insert(fd.as_raw_fd());
        Ok(Self { fd: ManuallyDrop::new(fd), generation: Generation(FORKS.load(Ordering::Relaxed)) })
    }
}

super::as_fd!(Descriptor: fd);

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            let mut registry = registry();
            registry.sockets.remove(&self.fd.as_raw_fd());
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

/// Another library's descriptor, which a forked child does not keep either.
pub struct Foreign(RawFd, Generation);

impl Foreign {
    /// # Safety
    /// The descriptor must stay open until this is dropped, and its owner must not use it in a child.
    pub unsafe fn new(fd: RawFd) -> Self {
        registry().sockets.insert(fd);
        Self(fd, Generation::current())
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            registry().sockets.remove(&self.0);
        }
    }
}
