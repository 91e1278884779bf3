//! Regions of both kinds at a target, and accesses that drive both sides until they have ended.
#![allow(unsafe_code, dead_code, reason = "it makes a raw call, and each test binary uses its own part")]

use lanewire::{
    Context, Counter, Element, Endpoint, Key, Region, Remote, Result, Rights, Worker, raw::Started,
};

use crate::support::{Pair, Side, Transport, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allocated,
    Registered,
}

pub const KINDS: [Kind; 2] = [Kind::Allocated, Kind::Registered];

impl Kind {
    /// Zero bytes, aligned for any number. The length is rounded up to a multiple of 8.
    pub fn region(self, context: &Context, len: usize) -> Region {
        match self {
            Self::Allocated => context.allocate(len.next_multiple_of(8)),
            Self::Registered => context.register(vec![0u64; len.div_ceil(8)]),
        }
        .unwrap()
    }

    pub fn is_mapped_on(self, transport: Transport) -> bool {
        self == Self::Allocated && transport == Transport::SHM
    }
}

/// Returns once accesses through the key end within their call, which on `shm` takes a mapping.
pub fn await_mapping(worker: &mut Worker, peer: Endpoint, key: Key) {
    eventually(|| {
        // SAFETY: there are no pieces.
        let started = unsafe { worker.raw().get(&Remote::at(peer, key, 0), &[], 0) }.unwrap();
        let is_done = matches!(started, Started::Done(_));
        if !is_done {
            eventually(|| worker.raw().poll().unwrap().is_some_and(|end| end.result.map(|_| true).unwrap()));
        }
        is_done
    });
}

pub fn contents<T: Element + Default>(region: &Region) -> Vec<T> {
    let mut values = vec![T::default(); region.len() / size_of::<T>()];
    region.read(0, &mut values).unwrap();
    values
}

#[track_caller]
pub fn assert_untouched(region: &Region) {
    assert!(contents::<u64>(region).iter().all(|&word| word == 0), "the region was written");
}

pub struct Fixture {
    pub pair: Pair,
    pub transport: Transport,
    pub kind: Kind,
    pub peer: Endpoint,
    pub region: Region,
    /// For all of the region, with every right. It is mapped where that can be.
    pub key: Key,
}

/// Runs a test once for each kind of region.
pub fn with_region(transport: Transport, len: usize, mut test: impl FnMut(&mut Fixture)) {
    KINDS.into_iter().for_each(|kind| test(&mut Fixture::new(transport, kind, len)));
}

impl Fixture {
    pub fn new(transport: Transport, kind: Kind, len: usize) -> Self {
        let mut pair = Pair::new(transport);
        let (peer, region) = (pair.to_receiver, kind.region(pair.receiver().context(), len));
        let mut fixture = Self { pair, transport, kind, peer, region, key: Key::default() };
        fixture.renew_key();
        fixture
    }

    pub fn renew_key(&mut self) {
        self.key = self.region.key(.., Rights::ALL).unwrap();
        self.map(self.kind, self.key);
    }

    fn map(&mut self, kind: Kind, key: Key) {
        if kind.is_mapped_on(self.transport) {
            await_mapping(self.pair.sender(), self.peer, key);
        }
    }

    pub fn another_region(&mut self, kind: Kind, len: usize) -> (Region, Key) {
        let region = kind.region(self.pair.receiver().context(), len);
        let key = region.key(.., Rights::ALL).unwrap();
        self.map(kind, key);
        (region, key)
    }

    pub fn counter(&mut self) -> Counter {
        let counter = self.pair.receiver().context().counter().unwrap();
        self.map(Kind::Allocated, counter.key());
        counter
    }

    /// A region of the initiator.
    pub fn local_region(&mut self, len: usize) -> Region {
        self.kind.region(self.pair.sender().context(), len)
    }

    pub fn worker(&mut self) -> &mut Worker {
        self.pair.sender()
    }

    pub fn at(&self, offset: usize) -> Remote {
        Remote::at(self.peer, self.key, offset)
    }

    /// The initiator and a remote at once.
    pub fn aim(&mut self, offset: usize) -> (&mut Worker, Remote) {
        let remote = self.at(offset);
        (self.worker(), remote)
    }

    pub fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.read(offset, &mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub fn finish<B: Send + 'static>(
        &mut self,
        start: impl FnOnce(&mut Worker) -> lanewire::Request<B>,
    ) -> Result<B> {
        let request = start(self.worker());
        Ok(self.pair.finish(Side::Sender, request)?.1)
    }

    #[track_caller]
    pub fn put(&mut self, remote: &Remote, bytes: Vec<u8>) -> Result<()> {
        self.finish(|worker| worker.start_put(remote, bytes)).map(drop)
    }

    #[track_caller]
    pub fn get(&mut self, remote: &Remote, len: usize) -> Result<Vec<u8>> {
        self.finish(|worker| worker.start_get(remote, vec![0u8; len]))
    }

    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        let peer = self.peer;
        self.finish(|worker| worker.start_flush(peer, None))
    }
}
