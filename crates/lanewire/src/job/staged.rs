//! Runs a collective on copies of its device buffers in host memory.
#![allow(unsafe_code)]

use std::{io, ptr, time::Instant};

use super::{
    Elements,
    arguments::Collective,
    executor::Buffers,
    group::Members,
    supervised::{CollectiveBody, DeviceWait},
};
use crate::{
    api::DeviceBuffer,
    error::{Error, Result, ensure},
    memory::{OnDevice, Span, queue_copies},
    os::{
        self,
        cuda::{Block, Stream},
    },
    protocol::{Engine, OpId},
    wire::collective::CollectiveKind,
};

/// A collective's input and output, as the user gave them.
pub type Operands<'a, T> = (Elements<'a, &'a [T]>, Elements<'a, *mut [T]>);

struct HostCopy {
    span: Span,
    block: Block,
    is_read: bool,
    is_written: bool,
}

impl HostCopy {
    fn queue(&mut self, stream: Stream) -> io::Result<()> {
        // SAFETY: the collective waits for the copy before it uses the block, and before it ends.
        self.block.copy(stream, |host| unsafe { queue_copies(&self.span, 0..self.span.len(), stream, host) })
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// The program's earlier work on the buffers has yet to end.
    #[default]
    Waiting,
    Loading(Instant),
    Running,
    /// With the collective's result.
    Storing(Instant, usize),
}

/// The copies of one collective. It has none if all its buffers lie in host memory.
#[derive(Default)]
pub struct HostCopies {
    copies: Vec<HostCopy>,
    phase: Phase,
}

impl HostCopies {
    /// Also gives the buffers for the collective, of which a copy is valid until this is dropped, and is filled only later.
    ///
    /// # Safety
    /// The device buffers must stay alive until the collective has ended.
    pub unsafe fn of<T>(
        (input, output): Operands<'_, T>,
        Collective { kind, root, is_in_place, .. }: Collective<'_>,
        rank: usize,
    ) -> Result<(Self, Buffers<T>)> {
        let is_written = match kind {
            CollectiveKind::Broadcast => rank != root,
            CollectiveKind::Reduce | CollectiveKind::Gather => rank == root,
            CollectiveKind::ExclusiveScan => rank != 0,
            _ => true,
        };
        let is_output_read = is_in_place && (kind != CollectiveKind::Broadcast || rank == root);
        let mut copies = Vec::new();
        let mut copy = |buffer: &DeviceBuffer, is_read, is_written| {
            // SAFETY: the caller keeps the buffer.
            let (span, len, size) = (unsafe { buffer.span() }?, buffer.len(), size_of::<T>());
            ensure!(
                len.is_multiple_of(size),
                "a device buffer of {len} bytes holds no whole number of elements of {size}"
            );
            if len == 0 {
                return Ok(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0));
            }
            let block = span.device().and_then(|device| Block::new(device, len));
            let mut block = block
                .map_err(|cause| Error::system(&format!("copy {len} bytes for a collective"), &cause))?;
            let elements = ptr::slice_from_raw_parts_mut(block.start().cast::<T>(), len / size);
            copies.push(HostCopy { span, block, is_read, is_written });
            Ok(elements)
        };
        let input = match input {
            Elements::Host(values) => ptr::from_ref(values),
            Elements::Device(buffer) => copy(buffer, kind != CollectiveKind::Scatter || rank == root, false)?,
        };
        let output = match output {
            Elements::Host(values) => values,
            Elements::Device(buffer) => copy(buffer, is_output_read, is_written)?,
        };
        Ok((Self { copies, phase: Phase::Waiting }, Buffers { input, output }))
    }

    /// Whether the device has done all that the phase needs. If not, a turn soon follows.
    fn has_settled(&mut self, engine: &mut Engine) -> io::Result<bool> {
        for HostCopy { span, block, .. } in &mut self.copies {
            let since = match self.phase {
                Phase::Waiting => span.on_device().map(OnDevice::awaited_since).transpose()?.flatten(),
                Phase::Loading(since) | Phase::Storing(since, _) => (!block.is_idle()?).then_some(since),
                Phase::Running => None,
            };
            if let Some(since) = since {
                engine.core.reactor.poll_device_again(since);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn queue(&mut self, stream: Stream, is_due: fn(&HostCopy) -> bool) -> io::Result<()> {
        self.copies.iter_mut().filter(|copy| is_due(copy)).try_for_each(|copy| copy.queue(stream))
    }
}

impl Drop for HostCopies {
    fn drop(&mut self) {
        self.copies.iter_mut().for_each(|copy| _ = copy.block.wait());
    }
}

pub struct Staged<P> {
    pub body: P,
    pub copies: HostCopies,
}

impl<P: CollectiveBody> CollectiveBody for Staged<P> {
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>> {
        let (copies, failed) = (&mut self.copies, |cause| Error::device(&cause));
        if copies.copies.is_empty() {
            return self.body.advance(members, engine, is_owner);
        }
        while copies.has_settled(engine).map_err(failed)? {
            copies.phase = match copies.phase {
                Phase::Waiting => {
                    copies.queue(Stream::ToHost, |copy| copy.is_read).map_err(failed)?;
                    Phase::Loading(os::now())
                }
                Phase::Loading(_) => Phase::Running,
                Phase::Running => {
                    let Some(len) = self.body.advance(members, engine, is_owner)? else { break };
                    copies.queue(Stream::ToDevice, |copy| copy.is_written).map_err(failed)?;
                    Phase::Storing(os::now(), len)
                }
                Phase::Storing(_, len) => {
                    // The task is dropped only at the owner's next call, and its blocks can serve others before that.
                    *copies = HostCopies::default();
                    return Ok(Some(len));
                }
            };
        }
        Ok(None)
    }

    fn step(&self) -> usize {
        self.body.step()
    }

    fn device_wait(&self) -> Option<DeviceWait> {
        match self.copies.phase {
            Phase::Waiting if !self.copies.copies.is_empty() => Some(DeviceWait::EarlierWork),
            Phase::Storing(..) => Some(DeviceWait::Storing),
            _ => None,
        }
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.body.awaited(visit);
    }

    fn abandon(&mut self, engine: &mut Engine) {
        self.body.abandon(engine);
        self.copies = HostCopies::default();
    }
}
