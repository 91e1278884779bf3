//! Atomics that an adapter executes.
//!
//! Most adapters make them atomic only among themselves, and not with the processor's or another adapter's. So all atomics
//! on a key that asks for the adapter's go through one port of the target, also those that reach it as frames.

use super::{Rdma, connect::route};
use crate::{
    link::Reactor,
    os::verbs::Atomic,
    transport::verbs::{Loopback, Pin, RdmaWork},
    wire::verbs::Window,
};

/// The index of that port among the context's.
pub const ATOMIC_PORT: u8 = 0;

impl Rdma<'_> {
    /// Whether a lane that is up leads to the port that executes a window's atomics.
    pub fn reaches_atomics(&self, window: &Window) -> bool {
        let mut lanes = self.verbs.lanes.iter().filter(|lane| lane.if_up().is_some() && lane.has_atomics);
        lanes.any(|lane| Some(lane.path.theirs.port) == window.atomic_port)
    }
}

impl Reactor {
    /// Has this host's adapter execute an atomic at an offset of a pin, and returns the old value. `None` if no adapter
    /// executes any there, so that the processor may.
    pub fn execute_atomic(
        &mut self,
        pin: &Pin,
        offset: usize,
        atomic: Atomic,
    ) -> Result<Option<u64>, String> {
        let Some(port) = self.local.ports.usable.get(usize::from(ATOMIC_PORT)) else { return Ok(None) };
        let failed = |cause| format!("{} cannot execute an atomic: {cause}", port.offer.name);
        // If no lane uses the device, nothing else finds out that it has been reset.
        port.hardware.device().map_err(failed)?.read_events();
        let device = port.hardware.device().map_err(failed)?;
        let keys = device.has_atomics().then(|| pin.keys(&device, &mut RdmaWork::default())).flatten();
        let Some(keys) = keys else { return Ok(None) };
        let (config, adapters) = (&self.local.config, &mut self.network.adapters);
        let loopback = match adapters.loopback.take().filter(|it| it.queues.device.failure().is_none()) {
            Some(loopback) => loopback,
            None => {
                let (state, slots) = port.query(config, 0)?;
                let local = (config, &*device, port.traffic_class(config, 0));
                let to_itself = |own: &_| route(local, (own, slots.gid), (own, port.offer.gids[0]));
                Loopback::new(&device, (&state, slots), to_itself).map_err(failed)?
            }
        };
        let (loopback, old) =
            loopback.execute((keys.address + offset as u64, keys.remote), atomic).map_err(failed)?;
        adapters.loopback = Some(loopback);
        Ok(Some(old))
    }
}
