//! Reads the payloads that a sender offers by RDMA. Where that fails, it asks for chunks.
#![allow(unsafe_code)]

use super::{Ended, Inbound, Owner, Transfer};
use crate::{
    link::rdma::{Ending, Purpose, Window},
    memory::{Source, View},
    protocol::core::Core,
    wire::{Malformed, frame::Kind},
};

impl Inbound {
    /// An offer that `is_early` comes before the first frame of its message.
    pub fn on_read_offer(
        &mut self,
        core: &mut Core,
        id: u64,
        window: View<'_>,
        is_early: bool,
    ) -> Result<(), Malformed> {
        const MISPLACED: Malformed = Malformed("an offer to read is out of place");
        let window = Window::decode(&Source::View(window).to_vec())?;
        core.peers[self.slot].link.has_rdma().then_some(()).ok_or(MISPLACED)?;
        if is_early {
            self.early_offer = Some((id, Box::new(window)));
            return Ok(());
        }
        let is_private =
            |it: &&mut Transfer| !matches!(it.owner, Owner::Put | Owner::Shape | Owner::Fetch(_));
        let transfer = self.transfers.get_mut(&id).filter(is_private).ok_or(MISPLACED)?;
        transfer.prepare(0, transfer.wanted)?;
        if !self.start_read(core, id, window) {
            self.ask_for_chunks(core, id);
        }
        Ok(())
    }

    /// For an eager message that no receive has taken. Its send must not wait for one.
    #[inline]
    pub fn refuse_read(&mut self, core: &mut Core, id: u64) {
        if self.transfers.get_mut(&id).is_some_and(|transfer| transfer.window.take().is_some()) {
            self.ask_for_chunks(core, id);
        }
    }

    /// False if the payload cannot be read into its buffer.
    pub(super) fn start_read(&mut self, core: &mut Core, id: u64, window: Window) -> bool {
        let rdma = core.peers[self.slot].link.rdma(&mut core.reactor);
        let rdma = rdma.filter(|rdma| rdma.is_up() && !rdma.is_running(Purpose::ReadOffer(id)));
        let Some((mut rdma, transfer)) = rdma.zip(self.transfers.get_mut(&id)) else { return false };
        let (span, len) = (transfer.buffer.span(), transfer.wanted);
        if span.is_on_device() || span.len() < len || window.len < len as u64 || transfer.buffer.filled() != 0
        {
            return false;
        }
        transfer.is_read_by_rdma = true;
        rdma.start_read(Purpose::ReadOffer(id), span.clone().prefix(len), window, &core.regions);
        core.reactor.schedule_write(self.slot);
        true
    }

    pub fn on_rdma_read_end(&mut self, core: &mut Core, id: u64, ending: Ending) -> Option<Ended> {
        let transfer = self.transfers.get_mut(&id).filter(|transfer| transfer.is_read_by_rdma)?;
        transfer.is_read_by_rdma = false;
        if ending != Ending::Succeeded {
            self.ask_for_chunks(core, id);
            return None;
        }
        core.send_control(self.slot, Kind::Done, [id, 0]);
        // SAFETY: the local RDMA completion has reported every byte as written.
        unsafe { transfer.buffer.advance(transfer.wanted) };
        self.finish(core, id)
    }
}
