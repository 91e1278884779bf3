//! Waiting on descriptors: epoll, eventfd and timerfd.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::{
        EventfdFlags, PollFd, PollFlags, Timespec,
        epoll::{self, EventData, EventFlags},
        eventfd, poll,
    },
    time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime},
};

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(i32::MAX as u64) as _, tv_nsec: duration.subsec_nanos().into() }
}

#[derive(Clone, Copy)]
pub enum Interest {
    Read,
    ReadWrite,
    /// Reports once, and then stays quiet until the interest is set again.
    ReadOnce,
    /// Reports only that the other end of a socket will write no more.
    HangUp,
}

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            Self::Read => EventFlags::IN,
            Self::ReadWrite => EventFlags::IN | EventFlags::OUT,
            Self::ReadOnce => EventFlags::IN | EventFlags::ONESHOT,
            Self::HangUp => EventFlags::RDHUP,
        }
    }
}

/// A set of descriptors, each with a token. It is readable itself while any of them is ready.
#[derive(Debug)]
pub struct Poller(OwnedFd);

/// The tokens of some ready descriptors.
pub struct Ready {
    tokens: [u64; Self::MOST],
    count: usize,
}

impl Ready {
    const MOST: usize = 32;

    pub fn tokens(&self) -> &[u64] {
        &self.tokens[..self.count]
    }

    /// Whether more may be ready than were taken.
    pub fn is_full(&self) -> bool {
        self.count == Self::MOST
    }
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, EventData::new_u64(token), interest.flags())?)
    }

    pub fn change(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::modify(&self.0, fd, EventData::new_u64(token), interest.flags())?)
    }

    pub fn remove(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.0, fd)?)
    }

    /// What is ready now. It never waits.
    pub fn ready(&self) -> Ready {
        let mut ready = Ready { tokens: [0; Ready::MOST], count: 0 };
        let mut events = [MaybeUninit::uninit(); Ready::MOST];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&ZERO)) {
            ready.count = events.len();
            ready.tokens.iter_mut().zip(events).for_each(|(token, event)| *token = event.data.u64());
        }
        ready
    }
}

super::as_fd!(Poller: 0, EventFd: 0, TimerFd: 0);

/// Sleeps until one of `fds` is readable, the time is up or a signal arrives, and says which are readable.
pub fn sleep_on<const N: usize>(fds: [BorrowedFd<'_>; N], timeout: Option<Duration>) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = super::exit::Activity::Sleeping.during(|| poll(&mut fds, timeout.map(timespec).as_ref()));
    fds.map(|fd| !fd.revents().is_empty())
}

/// A descriptor that wakes a sleeping thread. It is readable from [`notify`](Self::notify), which any thread
/// may call, until [`clear`](Self::clear).
#[derive(Debug)]
pub struct EventFd(OwnedFd);

impl EventFd {
    /// A descriptor that is not readable yet.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Makes the descriptor readable.
    pub fn notify(&self) {
        // The write fails only if the counter is full, and then the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes the descriptor unreadable.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// Readable from its expiry until it is set again.
#[derive(Debug)]
pub struct TimerFd(OwnedFd);

impl TimerFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?))
    }

    pub fn set(&self, after: Option<Duration>) {
        // A zero time would switch the timer off.
        let it_value = after.map_or(ZERO, |after| timespec(after.max(Duration::from_nanos(1))));
        let _ =
            timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &Itimerspec { it_interval: ZERO, it_value });
    }
}
