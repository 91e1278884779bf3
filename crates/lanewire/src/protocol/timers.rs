//! Deadlines, behind one alarm in the worker's poller.

use std::{collections::BTreeSet, io, sync::Arc, time::Instant};

use super::Engine;
use crate::{
    os::{
        self,
        poller::{EventFd, Interest, Poller, TimerFd},
    },
    wireup::Token,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Op(usize),
    /// A peer that has no connection.
    Outage(usize),
    Flows(usize),
    Rails(usize),
    Health,
    /// Tasks look whether they have waited long.
    Review,
    Verbs(usize),
    /// Stopped verbs connections may be due to be destroyed.
    Adapters,
    Credit,
    CallWindows,
    /// Receives from any source may have matched a sender that has stalled.
    StalledTransfers,
    Slice,
}

pub struct Timers {
    pending: BTreeSet<(Instant, Timer)>,
    timer_fd: TimerFd,
    /// Rung when a counter moves on which the worker sleeps, and while a socket is out of the poller.
    wake_fd: Arc<EventFd>,
    set_for: Option<Instant>,
}

impl Timers {
    pub fn new(poller: &Poller) -> io::Result<Self> {
        let timer_fd = TimerFd::new()?;
        poller.add(&timer_fd, Token::Timer.bits(), Interest::Read)?;
        let wake_fd = Arc::new(EventFd::new()?);
        poller.add(&*wake_fd, Token::Wake.bits(), Interest::Read)?;
        Ok(Self { pending: BTreeSet::new(), timer_fd, wake_fd, set_for: None })
    }

    pub fn wake_fd(&self) -> &Arc<EventFd> {
        &self.wake_fd
    }

    pub fn add(&mut self, at: Instant, timer: Timer) {
        self.pending.insert((at, timer));
        self.fire_by(at);
    }

    /// For an engine that looks at the clock itself for now. [`rearm`](Self::resume_ringing) ends that.
    pub fn add_unarmed(&mut self, at: Instant, timer: Timer) {
        self.pending.insert((at, timer));
    }

    pub fn rearm(&mut self) {
        self.pending.first().copied().into_iter().for_each(|(at, _)| self.fire_by(at));
    }

    /// The alarm is left as it is: ringing once in vain costs less than a system call for each operation.
    pub fn remove(&mut self, at: Instant, timer: Timer) {
        self.pending.remove(&(at, timer));
    }

    pub fn clear(&mut self) {
        self.pending.clear();
        self.timer_fd.set(None);
        self.wake_fd.clear();
    }

    pub fn fire_by(&mut self, at: Instant) {
        if self.set_for.is_none_or(|set_for| at < set_for) {
            self.set_for = Some(at);
            self.timer_fd.set(Some(at.saturating_duration_since(os::now())));
        }
    }
}

impl Engine {
    pub(super) fn on_timer_fd(&mut self) {
        self.timers.timer_fd.set(None);
        self.timers.set_for = None;
        self.run_timers();
        self.manager.on_time(os::now());
        let is_silent = |timer: Timer| self.schedule.is_unwatched && matches!(timer, Timer::Flows(_));
        if let Some(&(at, _)) = self.timers.pending.iter().find(|(_, timer)| !is_silent(*timer)) {
            self.timers.fire_by(at);
        }
    }

    pub(super) fn run_timers(&mut self) {
        let now = os::now();
        if self.timers.pending.first().is_none_or(|&(at, _)| at > now) {
            return;
        }
        // A deadline must not fail an operation whose message lies ready.
        let mut due = self.timers.pending.iter().take_while(|&&(at, _)| at <= now);
        let judges_peers =
            due.any(|(_, timer)| matches!(timer, Timer::Op(_) | Timer::StalledTransfers | Timer::Credit));
        for slot in if judges_peers { self.schedule.hot.clone() } else { Vec::new() } {
            self.drain_ring(slot, &mut super::Absent, None);
        }
        self.drain_adapters_whole(&mut super::Absent);
        self.run_tasks(false);
        while let Some(&(_, timer)) = self.timers.pending.first().filter(|&&(at, _)| at <= now) {
            self.timers.pending.pop_first();
            match timer {
                Timer::Op(index) => self.expire(index),
                Timer::Outage(slot) => self.review_outage(slot, now),
                Timer::Flows(slot) => self.on_flow_timer(slot),
                Timer::Rails(slot) => self.maintain_rails(slot),
                Timer::Review => self.review_tasks(),
                Timer::Health => self.check_health(now),
                Timer::Verbs(slot) => self.maintain_verbs(slot, now),
                Timer::Credit => self.sweep_credit(),
                Timer::CallWindows => self.review_call_windows(),
                Timer::StalledTransfers => self.check_stalled_transfers(),
                Timer::Slice => self.end_slice(),
                Timer::Adapters => {
                    self.adapters.destroy_stopped(now).into_iter().for_each(|at| self.timers.add(at, timer))
                }
            }
        }
    }
}
