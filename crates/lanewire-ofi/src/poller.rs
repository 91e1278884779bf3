//! What completion queues and counters share: making progress on their endpoints, and sleeping until one has
//! events.

use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use lanewire::{EventFd, WaitStep};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};

use crate::{
    abi::*,
    boundary::{Outcome, require, system_code},
    domain::{Domain, DomainGuard},
    endpoint::Endpoint,
};

/// The endpoints that are bound to a completion queue or a counter, and its wait object.
pub struct Poller {
    pub domain: Arc<Domain>,
    /// An endpoint removes itself from this list before it closes.
    endpoints: RefCell<Vec<*const Endpoint>>,
    wait_object: Option<WaitObject>,
}

/// What a blocking wait sleeps on, and what `FI_GETWAIT` returns.
struct WaitObject {
    wake_fd: Arc<EventFd>,
    /// An epoll descriptor over `wake_fd` and the descriptors of the endpoints' workers.
    descriptor: OwnedFd,
}

impl Poller {
    pub fn new(domain: Arc<Domain>, kind: u32) -> Outcome<Self> {
        let wait_object = can_wait(kind)?.then(WaitObject::new).transpose()?;
        Ok(Self { domain, endpoints: RefCell::default(), wait_object })
    }

    pub fn add(&self, endpoint: &Endpoint, worker: &lanewire::Worker) -> Outcome {
        if self.endpoints.borrow().contains(&ptr::from_ref(endpoint)) {
            return Ok(());
        }
        if let Some(wait_object) = &self.wait_object {
            wait_object.add(worker.descriptor().map_err(crate::boundary::into_code)?)?;
        }
        self.endpoints.borrow_mut().push(endpoint);
        Ok(())
    }

    /// The worker's descriptor leaves the epoll set when it is closed.
    pub fn remove(&self, endpoint: &Endpoint) {
        self.endpoints.borrow_mut().retain(|&other| !ptr::eq(other, endpoint));
    }

    /// Calls `each` for every endpoint. True if any call returned true.
    #[inline(always)]
    fn any_endpoint(&self, each: impl Fn(&Endpoint) -> Outcome<bool>) -> Outcome<bool> {
        let mut is_any = false;
        for &endpoint in self.endpoints.borrow().iter() {
            // SAFETY: an endpoint on the list is open.
            is_any |= each(unsafe { &*endpoint })?;
        }
        Ok(is_any)
    }

    /// True if anything happened.
    #[inline(always)]
    pub fn progress(&self, _: &DomainGuard<'_>) -> Outcome<bool> {
        self.any_endpoint(
            #[inline(always)]
            |endpoint| endpoint.progress(),
        )
    }

    /// Makes progress until `check` returns a value, or returns `None` after `timeout` milliseconds. A
    /// negative timeout never expires.
    pub fn wait<T>(&self, timeout: c_int, mut check: impl FnMut() -> Option<T>) -> Outcome<Option<T>> {
        let wait_object = self.wait_object.as_ref().ok_or(FI_EINVAL)?;
        let (deadline, mut busy_at) = (deadline_after(timeout), Instant::now());
        let (mut policy, mut own_wake_fd) = (self.domain.context.wait_policy(), None);
        loop {
            let mut guard = self.domain.lock_quietly();
            let (mut found, mut has_progressed) = (check(), false);
            if found.is_none() {
                has_progressed = self.progress(&guard)?;
                found = check();
            }
            let now = Instant::now();
            if found.is_some() || deadline.is_some_and(|deadline| now >= deadline) {
                guard.wake_sleepers();
                return Ok(found);
            }
            if has_progressed {
                busy_at = now;
                guard.wake_sleepers();
                continue;
            }
            // Each idle poll of an endpoint has yielded already, if other threads want the core.
            if policy.step(now - busy_at) == WaitStep::Sleep && self.arm(&mut guard)? {
                // Arming cleared `wake_fd`, which may have been set since the last check.
                if let Some(found) = check() {
                    return Ok(Some(found));
                }
                if !guard.is_shared() {
                    sleep_on([wait_object.descriptor.as_fd()], deadline);
                    continue;
                }
                // Another waiter may clear the shared `wake_fd` before this thread has seen it set, so each
                // waiter also sleeps on an eventfd of its own.
                let wake_fd = match &mut own_wake_fd {
                    Some(wake_fd) => wake_fd,
                    none => none.insert(Arc::new(new_event_fd()?)),
                };
                wake_fd.clear();
                guard.add_sleeper(wake_fd);
                drop(guard);
                sleep_on([wait_object.descriptor.as_fd(), wake_fd.as_fd()], deadline);
            }
        }
    }

    /// Arms the wait object to become readable at the next event. False if there were events already.
    pub fn arm(&self, guard: &mut DomainGuard<'_>) -> Outcome<bool> {
        let wake_fd = &self.wait_object.as_ref().ok_or(FI_EINVAL)?.wake_fd;
        let has_events = self.any_endpoint(Endpoint::arm_or_progress)?;
        if has_events {
            guard.wake_sleepers();
        } else {
            wake_fd.clear();
            guard.add_sleeper(wake_fd);
        }
        Ok(!has_events)
    }

    /// Wakes whoever sleeps here. Any thread may call it at any time.
    pub fn wake(&self) -> Outcome {
        self.wait_object.as_ref().map(|wait_object| wait_object.wake_fd.notify()).ok_or(FI_EINVAL)
    }

    /// # Safety
    /// As for [`describe_wait_object`].
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller guarantees that the argument is valid.
        unsafe {
            describe_wait_object(
                self.wait_object.as_ref().map(|wait_object| wait_object.descriptor.as_fd()),
                command,
                argument,
            )
        }
    }
}

impl WaitObject {
    fn new() -> Outcome<Self> {
        let descriptor = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(system_code)?;
        let wait_object = Self { wake_fd: Arc::new(new_event_fd()?), descriptor };
        wait_object.add(wait_object.wake_fd.as_fd())?;
        Ok(wait_object)
    }

    fn add(&self, source: BorrowedFd<'_>) -> Outcome {
        epoll::add(&self.descriptor, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(system_code)
    }
}

pub fn new_event_fd() -> Outcome<EventFd> {
    EventFd::new().map_err(|cause| cause.raw_os_error().unwrap_or(FI_EIO))
}

/// Whether an object with this kind of wait object can be waited on. Every kind is served by a descriptor.
pub fn can_wait(kind: u32) -> Outcome<bool> {
    require(matches!(kind, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD), FI_ENOSYS)?;
    Ok(kind != FI_WAIT_NONE)
}

/// Answers `FI_GETWAIT` and `FI_GETWAITOBJ`.
///
/// # Safety
/// For those commands, the argument must be null or point to an `int`.
pub unsafe fn describe_wait_object(
    descriptor: Option<BorrowedFd<'_>>,
    command: c_int,
    argument: *mut c_void,
) -> Outcome {
    let answer = match command {
        FI_GETWAIT => descriptor.ok_or(FI_ENODATA)?.as_raw_fd(),
        FI_GETWAITOBJ => descriptor.map_or(FI_WAIT_NONE, |_| FI_WAIT_FD) as c_int,
        _ => return Err(FI_ENOSYS),
    };
    require(!argument.is_null(), FI_EINVAL)?;
    // SAFETY: the caller guarantees that the argument is valid.
    unsafe { argument.cast::<c_int>().write(answer) };
    Ok(())
}

pub fn deadline_after(milliseconds: c_int) -> Option<Instant> {
    u64::try_from(milliseconds).ok().map(|milliseconds| Instant::now() + Duration::from_millis(milliseconds))
}

/// Sleeps until a descriptor is readable or the deadline passes. It may return early, so callers check again.
pub fn sleep_on<const N: usize>(descriptors: [BorrowedFd<'_>; N], deadline: Option<Instant>) {
    let left = deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    let _ = poll(&mut descriptors.map(|each| PollFd::from_borrowed_fd(each, PollFlags::IN)), left.as_ref());
}
