//! Which descriptors are ready.

use std::os::fd::RawFd;

use super::{Object, World};
use crate::os::poller::Interest;

/// A descriptor in a poller.
#[derive(Clone, Copy)]
pub struct Member {
    pub token: u64,
    /// `None` once a one-shot interest has fired.
    pub interest: Option<Interest>,
}

impl World {
    pub fn is_readable(&self, fd: RawFd) -> bool {
        self.is_ready(fd, Interest::Read)
    }

    fn is_ready(&self, fd: RawFd, interest: Interest) -> bool {
        // A descriptor that was closed by a kill counts as ready, so that the killed program wakes and ends.
        let Some((_, object)) = self.objects.get(&fd) else { return true };
        match object {
            Object::Poller(members) => members.iter().any(|(&fd, member)| self.is_due(fd, member)),
            Object::EventFd { is_set } => *is_set,
            Object::TimerFd(at) => at.is_some_and(|at| at <= self.now),
            Object::Listener { backlog, .. } => !backlog.is_empty(),
            Object::Stream(stream) => {
                stream.is_readable() || (matches!(interest, Interest::ReadWrite) && stream.is_writable())
            }
            Object::Port { queue, .. } => !queue.is_empty(),
            Object::Inert => false,
        }
    }

    fn is_due(&self, fd: RawFd, member: &Member) -> bool {
        member.interest.is_some_and(|interest| self.is_ready(fd, interest))
    }

    /// The tokens of a poller's ready members.
    pub fn take_ready(&mut self, poller: RawFd) -> Vec<u64> {
        let Some((_, Object::Poller(members))) = self.objects.get(&poller) else { return Vec::new() };
        let ready: Vec<_> = members
            .iter()
            .filter(|&(&fd, member)| self.is_due(fd, member))
            .map(|(&fd, &member)| (fd, member))
            .collect();
        for &(fd, member) in &ready {
            let is_spent =
                matches!(member.interest, Some(Interest::ReadOnce)) || !self.objects.contains_key(&fd);
            if is_spent && let Some(Object::Poller(members)) = self.object(poller) {
                members.insert(fd, Member { interest: None, ..member });
            }
        }
        ready.into_iter().map(|(_, member)| member.token).collect()
    }

    /// Takes a descriptor that its owner closes out of the pollers.
    pub fn forget(&mut self, fd: RawFd) {
        for poller in self.watchers.remove(&fd).unwrap_or_default() {
            if let Some(Object::Poller(members)) = self.object(poller) {
                members.remove(&fd);
            }
        }
    }
}
