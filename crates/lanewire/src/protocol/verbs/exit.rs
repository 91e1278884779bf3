//! Verbs lanes after a handler has called `exit`.

use crate::protocol::Engine;

impl Engine {
    /// A handler that runs from a completion leaves its adapter's queue half read for good. The sessions then go on
    /// over their other lanes.
    pub(in crate::protocol) fn leave_unreadable_adapters(&mut self) {
        let count = self.adapters.len();
        let is_readable = |adapter| {
            self.adapters
                .take_inbox(adapter)
                .map(|inbox| self.adapters.return_inbox(adapter, inbox))
                .is_some()
        };
        if (0..count).all(is_readable) {
            return;
        }
        let mut connected = Vec::new();
        for (slot, peer) in &self.peers {
            let lanes = peer.session.verbs.iter().flat_map(|verbs| &verbs.lanes);
            connected
                .extend(lanes.filter(|lane| lane.connection().is_some()).map(|lane| (slot, lane.number)));
        }
        for (slot, number) in connected {
            self.lose_lane(slot, number, Some("the process exits".into()), None);
        }
    }
}
