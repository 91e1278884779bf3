//! What a span in a GPU's memory refers to: its device, the work that it must wait for, and its mappings in peers.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Instant,
};

use super::MemoryKind;
use crate::{
    error::{Error, Result},
    os::{
        self,
        cuda::{self, Device, Event, Exports},
    },
};

/// The device of a span, and the number of its [`DeviceRecord`] or 0. It fits the padding of a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))]
pub struct OnDevice {
    record: u32,
    ordinal: u16,
}

impl OnDevice {
    pub fn device(self) -> io::Result<&'static Device> {
        Device::get(self.ordinal.into())
    }

    /// `None` for a raw pointer.
    pub fn record(self) -> Option<Arc<DeviceRecord>> {
        (self.record != 0).then(|| records().1.get(&{ self.record })?.upgrade())?
    }

    /// `None` once the program's earlier work on the memory has ended, and until then the time since when that is awaited.
    pub fn awaited_since(self) -> io::Result<Option<Instant>> {
        let Some(record) = self.record() else { return Ok(None) };
        let Some((event, since)) = &record.earlier_work else { return Ok(None) };
        Ok((!event.is_done()?).then_some(*since))
    }
}

impl MemoryKind {
    #[inline]
    pub fn is_region(self) -> bool {
        matches!(self, Self::Region(_))
    }

    /// The kind of a raw pointer. It does not start CUDA.
    pub fn of_pointer(start: *const u8) -> Self {
        let on_device = |ordinal: usize| Self::Device(OnDevice { record: 0, ordinal: ordinal as u16 });
        cuda::device_of_foreign(start.addr()).map_or(Self::Private, on_device)
    }

    /// The kind of a list, from those of its pieces.
    pub fn of_all(mut kinds: impl Iterator<Item = Self>, if_empty: Self) -> Result<Self> {
        let first = kinds.next().unwrap_or(if_empty);
        let text = "the pieces of one transfer must all lie in host memory, or all on one device";
        kinds.try_fold(first, Self::and).ok_or_else(|| Error::invalid(text))
    }

    /// The kind of a list with pieces of both. `None` unless all lie in host memory, or all on one device.
    pub fn and(self, other: Self) -> Option<Self> {
        match (self, other) {
            _ if self == other => Some(self),
            (Self::Region(_), Self::Region(_)) => Some(Self::Region(0)),
            (Self::Device(one), Self::Device(other)) if one.ordinal == other.ordinal => {
                Some(Self::Device(OnDevice { record: 0, ..one }))
            }
            _ => None,
        }
    }
}

/// The last number that was given out, and the records that live.
type Records = (u32, BTreeMap<u32, Weak<DeviceRecord>>);

fn records() -> MutexGuard<'static, Records> {
    static RECORDS: Mutex<Records> = Mutex::new((0, BTreeMap::new()));
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// All that the engine needs of a device buffer. It does not keep the memory, so the engine never frees that.
pub struct DeviceRecord {
    number: u32,
    pub device: &'static Device,
    /// The addresses of the whole buffer, which is what a peer maps.
    pub bytes: std::ops::Range<usize>,
    pub exports: Arc<Exports>,
    earlier_work: Option<(Event, Instant)>,
}

impl DeviceRecord {
    pub fn new(
        device: &'static Device,
        bytes: std::ops::Range<usize>,
        exports: Arc<Exports>,
        earlier_work: Option<Event>,
    ) -> Arc<Self> {
        let (mut records, earlier_work) = (records(), earlier_work.map(|event| (event, os::now())));
        let (number, all) = &mut *records;
        *number = number.wrapping_add(1);
        while *number == 0 || all.contains_key(number) {
            *number = number.wrapping_add(1);
        }
        let record = Arc::new(Self { number: *number, device, bytes, exports, earlier_work });
        all.insert(*number, Arc::downgrade(&record));
        record
    }

    pub fn kind(&self) -> MemoryKind {
        MemoryKind::Device(OnDevice { record: self.number, ordinal: self.device.ordinal() as u16 })
    }

    pub fn await_earlier_work(&self) -> io::Result<()> {
        self.earlier_work.as_ref().map_or(Ok(()), |(event, _)| event.wait())
    }
}

impl Drop for DeviceRecord {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            records().1.remove(&self.number);
        }
    }
}
