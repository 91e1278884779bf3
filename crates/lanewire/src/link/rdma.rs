//! The capability to read and write a peer's memory without its processor.
//!
//! An RDMA operation is only ever a shortcut. If it fails, its transfer goes on as frames, so errors and failover need
//! no second mechanism.
#![allow(unsafe_code)]

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{
    Link, Reactor,
    verbs::{Context, Verbs},
};
use crate::{
    memory::{Layout, Span},
    os::verbs::Access,
    region::{Key, Registry, Rights},
    transport::verbs::{RdmaOp, Regions},
};
pub use crate::{
    transport::verbs::{LONG_RUN, MAX_RUNS, Pin, Purpose, RdmaDirection, WHOLE_LIMIT},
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
        self.verbs(reactor).map(|(verbs, context)| Rdma { verbs, context })
    }
}

/// A link's RDMA operations.
pub struct Rdma<'a> {
    verbs: &'a mut Verbs,
    context: Context<'a>,
}

impl Rdma<'_> {
    /// Whether operations can be started now.
    pub fn is_up(&self) -> bool {
        self.verbs.is_up()
    }

    /// Whether the first attempt to connect is still under way.
    pub fn is_connecting(&self) -> bool {
        self.verbs.is_awaited()
    }

    pub fn windows(&mut self) -> &mut Windows {
        &mut self.verbs.windows
    }

    /// Starts a write from `local`, or a read into it. The far side is each layout in the window of its key, in order,
    /// and all those windows must be known.
    ///
    /// The span must stay valid until the operation has [ended](Self::take_ended) or been [abandoned](Self::abandon).
    pub fn start_access(
        &mut self,
        purpose: Purpose,
        (direction, local): (RdmaDirection, Span),
        parts: &[(u64, Layout)],
        regions: &Registry,
    ) {
        let pin_at = |address| regions.pin_at(address);
        let mut op = self.new_op(direction, local, &pin_at);
        for (key, layout) in parts {
            let window = self.verbs.windows.known(*key).expect("the caller has checked the windows");
            layout.for_each_run(|offset, len| op.place(window, offset, len, &pin_at));
        }
        self.verbs.ops.start(purpose, op);
    }

    /// Starts to read the start of a window into `local`, which must stay valid as for an access.
    pub fn start_read(&mut self, purpose: Purpose, local: Span, window: Window, regions: &Registry) {
        let (pin_at, len) = (|address| regions.pin_at(address), local.len());
        let mut op = self.new_op(RdmaDirection::Read, local, &pin_at);
        op.place(&Arc::new(window), 0, len, &pin_at);
        self.verbs.ops.start(purpose, op);
    }

    fn new_op(&mut self, direction: RdmaDirection, local: Span, pin_at: &impl Regions) -> RdmaOp {
        let register_from = self.context.reactor.local.config.register_from.0;
        RdmaOp::new(direction, local, register_from, pin_at, self.verbs.ops.take_spare())
    }

    pub fn is_running(&self, purpose: Purpose) -> bool {
        self.verbs.ops.contains(purpose)
    }

    /// Takes an operation that has ended, with whether it has succeeded.
    pub fn take_ended(&mut self) -> Option<(Purpose, bool)> {
        self.verbs.ops.take_ended()
    }

    /// Makes an operation let go of its buffer at once. It ends later, as a failure.
    pub fn abandon(&mut self, purpose: Purpose) {
        self.verbs.abandon(purpose, &mut self.context);
    }

    /// Opens pinned memory to the peer. A window without `is_reachable` only tells the length and the rights.
    pub fn open_window(&mut self, pin: &Pin, rights: u8, is_reachable: bool) -> Window {
        let mut window = Window {
            len: pin.len as u64,
            rights,
            address_low_byte: pin.start as u8,
            remote_keys: Vec::new(),
        };
        if is_reachable {
            self.verbs.open_window(&mut window, pin, &self.context.reactor.local.ports.usable);
        }
        window
    }
}

/// Pins a message's payload, so that a window lets the peer read it.
///
/// # Safety
/// The bytes must stay allocated until the pin is dropped.
pub unsafe fn pin_for_reading(start: *mut u8, len: usize) -> Pin {
    // SAFETY: the caller keeps the bytes allocated.
    unsafe { Pin::new(start, len, Access::SOURCE.read_by_peers(true)) }
}

/// What is known of the windows of a peer's keys.
#[derive(Default)]
pub struct Windows {
    by_key: HashMap<Key, WindowState>,
    /// How many the peer has been asked for, and has yet to tell.
    unanswered: usize,
}

enum WindowState {
    /// One short get has used the key, which is not yet worth a registration.
    Seen,
    Asked,
    Known(Arc<Window>),
}

impl Windows {
    fn known(&self, key: u64) -> Option<&Arc<Window>> {
        if let WindowState::Known(window) = self.by_key.get(&Key::from_bits(key))? {
            Some(window)
        } else {
            None
        }
    }

    /// A key's window, if it gives a right for all bytes up to `extent`.
    pub fn get(&self, key: u64, right: Rights, extent: usize) -> Option<&Arc<Window>> {
        let window = self.known(key)?;
        (Rights::from_bits(window.rights).contains(right) && extent as u64 <= window.len).then_some(window)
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
