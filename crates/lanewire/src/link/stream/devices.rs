//! Gives connected peers rails on devices that come up later.
//!
//! A side that gains a device lists all its devices in a note. The dialler then plans its paths anew. It keeps no copy of the
//! peer's list, so the other side answers the dialler's note with its own.

use super::StreamLink;
use crate::{
    link::{Link, Protocol, Reactor, timers::LinkTimer, verbs},
    os,
    wire::{Malformed, handshake::DeviceNote},
};

/// Tells each peer on another host of this worker's devices.
pub fn on_new_devices(protocol: &mut impl Protocol) {
    let (reactor, peers) = protocol.parts();
    reactor.local = reactor.manager.refresh_devices().clone();
    let streams = peers.iter_mut().filter_map(|(_, peer)| peer.as_mut().stream_mut());
    streams
        .filter(|stream| stream.rails.device_watch.is_some())
        .for_each(|stream| stream.send_devices(reactor));
}

/// Takes a note, which is about the peer's devices or about a verbs lane.
#[cold]
pub fn on_note(protocol: &mut impl Protocol, slot: usize, bytes: &[u8]) -> Result<(), Malformed> {
    let Some(note) = DeviceNote::decode(bytes)? else { return verbs::on_note(protocol, slot, bytes) };
    let Some((link, reactor)) = protocol.find(slot) else { return Ok(()) };
    let (is_dialler, Some(stream)) = (link.session.is_dialler, link.stream_mut()) else { return Ok(()) };
    if is_dialler {
        reactor.local = reactor.manager.refresh_devices().clone();
        stream.rails.replan(&note.0, &reactor.local);
        reactor.timers.add(os::now(), LinkTimer::Rails(slot));
    } else {
        stream.send_devices(reactor);
    }
    Ok(())
}

impl StreamLink {
    fn send_devices(&mut self, reactor: &mut Reactor) {
        self.writer.send_note(DeviceNote::LANE, DeviceNote(reactor.manager.info().offers()).encode());
        reactor.schedule_write(self.slot());
    }
}

impl Link {
    /// For a new session with a peer on another host.
    pub(in crate::link) fn watch_devices(&mut self, reactor: &mut Reactor) {
        let Some(stream) = self.stream_mut() else { return };
        stream.rails.device_watch = reactor.manager.watch_devices();
        // The handshake may have told of fewer.
        if reactor.manager.has_gained_devices_lately() {
            stream.send_devices(reactor);
        }
    }
}
