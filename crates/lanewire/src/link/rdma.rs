//! The capability to read and write a peer's memory without its processor.
//!
//! An RDMA operation is only ever a shortcut. If it fails, its transfer goes on as frames, so errors and failover need
//! no second mechanism.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

pub use super::verbs::{Flush, OfferTiming, Rdma};
use super::{Link, Reactor};
use crate::region::{Key, Rights};
pub use crate::{
    os::verbs::Atomic,
    transport::verbs::{Ending, LONG_RUN, MAX_RUNS, Purpose, RdmaDirection, WHOLE_LIMIT},
    wire::verbs::Window,
};

/// Each key costs its target a registration.
const MAX_KEYS: usize = 64;
const MAX_WINDOWS: usize = 4096;

impl Link {
    #[inline]
    pub fn has_rdma(&self) -> bool {
        self.stream().is_some_and(|stream| stream.verbs.is_some())
    }

    /// Whether it has RDMA, or may get it once it is connected.
    #[inline]
    pub fn may_get_rdma(&self, reactor: &Reactor) -> bool {
        self.has_rdma() || (!self.is_open() && !reactor.local.ports.usable.is_empty())
    }

    #[inline]
    pub fn rdma<'a>(&'a mut self, reactor: &'a mut Reactor) -> Option<Rdma<'a>> {
        self.stream_mut()?.rdma(reactor)
    }
}

/// What is known of the windows of a peer's keys.
#[derive(Default)]
pub struct Windows {
    by_key: HashMap<Key, WindowState>,
    /// How many the peer has been asked for, and has yet to tell.
    unanswered: usize,
}

enum WindowState {
    /// One short access has used the key, which is not yet worth a registration.
    Seen,
    Asked,
    Known(Arc<Window>),
}

impl Windows {
    pub(super) fn known(&self, key: u64) -> Option<&Arc<Window>> {
        let WindowState::Known(window) = self.by_key.get(&Key::from_bits(key))? else { return None };
        Some(window)
    }

    /// A key's window, if it gives a right for all bytes up to `extent`.
    pub fn get(&self, key: u64, right: Rights, extent: usize) -> Option<&Arc<Window>> {
        let window = self.known(key)?;
        (Rights::from_bits(window.rights).contains(right) && extent as u64 <= window.len).then_some(window)
    }

    /// Whether the peer has answered that its adapter cannot reach a key's memory.
    pub fn is_closed(&self, key: Key) -> bool {
        self.known(key.to_bits()).is_some_and(|window| window.remote_keys.is_empty())
    }

    pub fn awaits_answers(&self) -> bool {
        self.unanswered != 0
    }

    /// Calls `ask` for each key whose window the peer should be asked for: at once if that is urgent, and otherwise at
    /// the key's second use. True if an answer is to come.
    pub fn request(&mut self, keys: HashSet<Key>, is_urgent: bool, mut ask: impl FnMut(Key)) -> bool {
        if keys.len() > MAX_KEYS {
            return false;
        }
        if self.by_key.len() >= MAX_WINDOWS {
            self.forget();
        }
        for key in keys {
            match self.by_key.get(&key) {
                None if !is_urgent => drop(self.by_key.insert(key, WindowState::Seen)),
                None | Some(WindowState::Seen) => {
                    self.by_key.insert(key, WindowState::Asked);
                    self.unanswered += 1;
                    ask(key);
                }
                Some(WindowState::Asked | WindowState::Known(_)) => {}
            }
        }
        self.awaits_answers()
    }

    /// False if the window was not asked for.
    pub fn on_answer(&mut self, key: Key, window: Window) -> bool {
        let Some(known @ WindowState::Asked) = self.by_key.get_mut(&key) else { return false };
        (*known, self.unanswered) = (WindowState::Known(Arc::new(window)), self.unanswered - 1);
        true
    }

    /// Requests that are on their way stay.
    pub(super) fn forget(&mut self) {
        self.by_key.retain(|_, known| matches!(known, WindowState::Asked));
    }
}
