//! What completion queues and counters share: driving their endpoints, and sleeping until those have news.

use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

use crate::{
    abi::*,
    boundary::{Outcome, require, system_code},
    domain::{Access, Domain},
    endpoint::Endpoint,
};

/// A wait polls for this long before it sleeps.
const SPIN: Duration = Duration::from_micros(100);

pub struct Watch {
    pub domain: Arc<Domain>,
    /// Each one leaves the list before it closes.
    endpoints: RefCell<Vec<*const Endpoint>>,
    alarm: Option<Alarm>,
}

struct Alarm {
    bell: Arc<Bell>,
    /// Readable when the bell or the worker of an endpoint is.
    descriptor: OwnedFd,
}

/// A descriptor that any thread can make readable.
pub struct Bell(OwnedFd);

impl Watch {
    pub fn new(domain: Arc<Domain>, wait_object: u32) -> Outcome<Self> {
        let alarm = can_wait(wait_object)?.then(Alarm::new).transpose()?;
        Ok(Self { domain, endpoints: RefCell::default(), alarm })
    }

    pub fn add(&self, endpoint: &Endpoint, worker: &lanewire::Worker) -> Outcome {
        if self.endpoints.borrow().contains(&ptr::from_ref(endpoint)) {
            return Ok(());
        }
        if let Some(alarm) = &self.alarm {
            alarm.add(worker.descriptor().map_err(crate::boundary::into_code)?)?;
        }
        self.endpoints.borrow_mut().push(endpoint);
        Ok(())
    }

    /// Its descriptor leaves the alarm by being closed.
    pub fn remove(&self, endpoint: &Endpoint) {
        self.endpoints.borrow_mut().retain(|&other| !ptr::eq(other, endpoint));
    }

    /// Calls `each` for every endpoint. True if any call was.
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
    pub fn progress(&self, _: &Access<'_>) -> Outcome<bool> {
        self.any_endpoint(
            #[inline(always)]
            |endpoint| endpoint.progress(),
        )
    }

    /// Makes progress until `check` gives a value. `None` if the milliseconds, unless negative, run out first.
    pub fn wait<T>(&self, timeout: c_int, mut check: impl FnMut() -> Option<T>) -> Outcome<Option<T>> {
        let alarm = self.alarm.as_ref().ok_or(FI_EINVAL)?;
        let (deadline, mut busy_at) = (deadline_after(timeout), Instant::now());
        let mut own_bell = None;
        loop {
            let mut access = self.domain.access_quietly();
            let (mut found, mut has_moved) = (check(), false);
            if found.is_none() {
                has_moved = self.progress(&access)?;
                found = check();
            }
            let now = Instant::now();
            if found.is_some() || deadline.is_some_and(|deadline| now >= deadline) {
                access.wake_sleepers();
                return Ok(found);
            }
            if has_moved {
                busy_at = now;
                access.wake_sleepers();
            } else if now - busy_at >= SPIN && self.arm(&mut access)? {
                // Arming silenced the bell, and what rang it may have come after the last check.
                if let Some(found) = check() {
                    return Ok(Some(found));
                }
                if !access.is_shared() {
                    sleep_on([alarm.descriptor.as_fd()], deadline);
                    continue;
                }
                // Another thread that waits here may silence the alarm's bell before this one has heard it.
                let bell = match &mut own_bell {
                    Some(bell) => bell,
                    none => none.insert(Arc::new(Bell::new()?)),
                };
                bell.silence();
                access.add_sleeper(bell);
                drop(access);
                sleep_on([alarm.descriptor.as_fd(), bell.as_fd()], deadline);
            }
        }
    }

    /// Makes the descriptor readable at the next news. False if there is some already.
    pub fn arm(&self, access: &mut Access<'_>) -> Outcome<bool> {
        let bell = &self.alarm.as_ref().ok_or(FI_EINVAL)?.bell;
        let has_news = self.any_endpoint(Endpoint::arm_or_progress)?;
        if has_news {
            access.wake_sleepers();
        } else {
            bell.silence();
            access.add_sleeper(bell);
        }
        Ok(!has_news)
    }

    /// Wakes whoever sleeps here. Any thread may call it at any time.
    pub fn ring(&self) -> Outcome {
        self.alarm.as_ref().map(|alarm| alarm.bell.ring()).ok_or(FI_EINVAL)
    }

    /// # Safety
    /// As for [`describe_wait_object`].
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller vouches for the argument.
        unsafe {
            describe_wait_object(self.alarm.as_ref().map(|alarm| alarm.descriptor.as_fd()), command, argument)
        }
    }
}

impl Alarm {
    fn new() -> Outcome<Self> {
        let descriptor = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(system_code)?;
        let alarm = Self { bell: Arc::new(Bell::new()?), descriptor };
        alarm.add(alarm.bell.as_fd())?;
        Ok(alarm)
    }

    fn add(&self, source: BorrowedFd<'_>) -> Outcome {
        epoll::add(&self.descriptor, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(system_code)
    }
}

impl Bell {
    pub fn new() -> Outcome<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self).map_err(system_code)
    }

    pub fn ring(&self) {
        // It fails only when it is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0u8; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether an object with this kind of wait object can be waited on. Every kind is served by a descriptor.
pub fn can_wait(wait_object: u32) -> Outcome<bool> {
    require(matches!(wait_object, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD), FI_ENOSYS)?;
    Ok(wait_object != FI_WAIT_NONE)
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
    // SAFETY: the caller vouches for the argument.
    unsafe { argument.cast::<c_int>().write(answer) };
    Ok(())
}

pub fn deadline_after(milliseconds: c_int) -> Option<Instant> {
    u64::try_from(milliseconds).ok().map(|milliseconds| Instant::now() + Duration::from_millis(milliseconds))
}

/// May return early: the caller looks again anyway.
pub fn sleep_on<const N: usize>(descriptors: [BorrowedFd<'_>; N], deadline: Option<Instant>) {
    let left = deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    let _ = poll(&mut descriptors.map(|each| PollFd::from_borrowed_fd(each, PollFlags::IN)), left.as_ref());
}
