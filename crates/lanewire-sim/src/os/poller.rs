//! Simulated epoll, eventfd and timerfd.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    time::Duration,
};

use super::descriptor::{Descriptor, as_fd};
pub use super::real::poller::Interest;
use crate::world::{self, Event, Member, Object};

#[derive(Debug)]
pub struct Poller(Descriptor);
#[derive(Debug)]
pub struct EventFd(Descriptor);
#[derive(Debug)]
pub struct TimerFd(Descriptor);
as_fd!(Poller, EventFd, TimerFd);

pub struct Ready(Vec<u64>);

impl Ready {
    pub fn tokens(&self) -> &[u64] {
        &self.0
    }

    pub fn is_full(&self) -> bool {
        false
    }
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Descriptor::open(|| Object::Poller(Default::default()))))
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        self.set(fd, false, Some(Member { token, interest: Some(interest) }))
    }

    pub fn change(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        self.set(fd, true, Some(Member { token, interest: Some(interest) }))
    }

    pub fn remove(&self, fd: impl AsFd) -> io::Result<()> {
        self.set(fd, true, None)
    }

    fn set(&self, fd: impl AsFd, must_be_there: bool, member: Option<Member>) -> io::Result<()> {
        let fd = fd.as_fd().as_raw_fd();
        world::with(|world, _| {
            world.watchers.entry(fd).or_default().insert(self.0.0);
            let Some(Object::Poller(members)) = world.object(self.0.0) else {
                unreachable!("it is a poller")
            };
            if members.contains_key(&fd) != must_be_there {
                return Err(if must_be_there {
                    io::ErrorKind::NotFound
                } else {
                    io::ErrorKind::AlreadyExists
                }
                .into());
            }
            members.remove(&fd);
            members.extend(member.map(|member| (fd, member)));
            Ok(())
        })
    }

    pub fn ready(&self) -> Ready {
        super::now();
        let tokens = world::with(|world, _| world.take_ready(self.0.0));
        let ready = Ready(tokens.clone());
        world::with(|_, _| drop(tokens));
        ready
    }
}

pub fn sleep_on<const N: usize>(fds: [BorrowedFd<'_>; N], timeout: Option<Duration>) -> [bool; N] {
    let fds = fds.map(|fd| fd.as_raw_fd());
    world::sleep(&fds, timeout);
    world::with(|world, _| fds.map(|fd| world.is_readable(fd)))
}

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Descriptor::open(|| Object::EventFd { is_set: false })))
    }

    pub fn notify(&self) {
        world::with(|world, _| {
            world.object(self.0.0).map(|object| *object = Object::EventFd { is_set: true })
        });
    }

    pub fn clear(&self) {
        world::with(|world, _| {
            world.object(self.0.0).map(|object| *object = Object::EventFd { is_set: false })
        });
    }
}

impl TimerFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Descriptor::open(|| Object::TimerFd(None))))
    }

    pub fn set(&self, after: Option<Duration>) {
        world::with(|world, host| {
            after.into_iter().for_each(|after| world.schedule(after, Event::Wake(host)));
            let at = after.map(|after| world.now + after);
            world.object(self.0.0).map(|object| *object = Object::TimerFd(at))
        });
    }
}
