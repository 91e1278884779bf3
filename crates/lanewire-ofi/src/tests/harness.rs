//! A libfabric program's set-up, and its calls.

use std::{
    cell::Cell,
    ffi::c_void,
    ptr,
    time::{Duration, Instant},
};

use crate::abi::*;

/// Far longer than any one step takes on a loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(30);
pub const NULL: *mut c_void = ptr::null_mut();

/// Calls a function of a table. `int` results are sign-extended.
macro_rules! call {
    ($function:expr, $($argument:expr),* => $result:ty) => {{
        let function = $function;
        let function: unsafe extern "C" fn($(call!(@any $argument)),*) -> $result =
            unsafe { std::mem::transmute::<Function, _>(function) };
        unsafe { function($($argument),*) as isize }
    }};
    (@any $argument:expr) => { _ };
}

/// Calls `object->table->place(object, arguments...)`, which gives a `ssize_t` unless another type is named.
macro_rules! invoke {
    ($object:expr, $($table:ident).+ => $place:ident($($argument:expr),*)) => {
        invoke!($object, $($table).+ => $place($($argument),*) as isize)
    };
    ($object:expr, $($table:ident).+ => $place:ident($($argument:expr),*) as $result:ty) => {{
        let object = $object;
        call!(unsafe { (*(*object).$($table).+).$place }, object $(, $argument)* => $result)
    }};
}
pub(super) use {call, invoke};

thread_local!(static TRANSPORTS: Cell<&'static str> = const { Cell::new("shm") });

pub fn new_context() -> lanewire::Result<lanewire::Context> {
    lanewire::Context::builder().transports(TRANSPORTS.get()).devices("lo").build()
}

pub fn use_transports(transports: &'static str) {
    TRANSPORTS.set(transports);
}

pub fn on_each_transport(test: impl Fn()) {
    for transports in ["shm", "tcp"] {
        TRANSPORTS.set(transports);
        test();
    }
}

pub fn context(number: usize) -> *mut c_void {
    ptr::without_provenance_mut(number)
}

pub fn error(code: i32) -> isize {
    -code as isize
}

pub fn close<T>(object: *mut T) -> isize {
    invoke!(object.cast::<fid>(), ops => close() as i32)
}

pub fn control<T, A>(object: *mut T, command: i32, argument: *mut A) -> isize {
    invoke!(object.cast::<fid>(), ops => control(command, argument) as i32)
}

pub fn bind<T>(endpoint: *mut fid_ep, other: *mut T, flags: u64) -> isize {
    invoke!(endpoint, fid.ops => bind(other, flags) as i32)
}

#[derive(Clone, Copy, Default)]
pub struct Hints {
    pub caps: u64,
    pub transmit: fi_tx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
}

impl Hints {
    pub fn everything() -> Self {
        Self { domain: fi_domain_attr { mr_mode: FI_MR_PROV_KEY, ..Default::default() }, ..Self::default() }
    }

    /// The answer is never freed.
    pub fn ask(mut self, flags: u64) -> Result<&'static fi_info, isize> {
        let (tx_attr, ep_attr, domain_attr) =
            (&raw mut self.transmit, &raw mut self.endpoint, &raw mut self.domain);
        let hints = fi_info { caps: self.caps, tx_attr, ep_attr, domain_attr, ..Default::default() };
        let (mut info, getinfo) = (ptr::null::<fi_info>(), unsafe { (*crate::fi_prov_ini()).getinfo });
        match call!(getinfo, crate::version(1, 18), NULL, NULL, flags, &raw const hints, &raw mut info => i32)
        {
            0 => Ok(unsafe { &*info }),
            code => Err(code),
        }
    }
}

/// An endpoint with its own fabric, domain, address vector, completion queue and counter.
pub struct Node {
    pub fabric: *mut fid_fabric,
    pub domain: *mut fid_domain,
    pub vector: *mut fid_av,
    pub queue: *mut fid_cq,
    pub counter: *mut fid_cntr,
    pub endpoint: *mut fid_ep,
}

// Tests share a node only if its domain is thread-safe.
unsafe impl Sync for Node {}

#[derive(Clone, Copy)]
pub struct Setup {
    pub hints: Hints,
    pub format: u32,
    pub queue_flags: u64,
    pub counted: u64,
}

impl Default for Setup {
    fn default() -> Self {
        Self { hints: Hints::everything(), format: FI_CQ_FORMAT_TAGGED, queue_flags: 0, counted: 0 }
    }
}

impl Setup {
    /// Two nodes, each of which has the other at address 0.
    pub fn pair(self) -> (Node, Node) {
        let (first, second) = (self.node(), self.node());
        assert_eq!((first.insert(&second.name()), second.insert(&first.name())), (0, 0));
        (first, second)
    }

    pub fn node(self) -> Node {
        let node = self.unbound_node();
        assert_eq!(bind(node.endpoint, node.vector, 0), 0);
        assert_eq!(bind(node.endpoint, node.queue, FI_SEND | FI_RECV | self.queue_flags), 0);
        assert_eq!(bind(node.endpoint, node.counter, self.counted), 0);
        assert_eq!(control(node.endpoint, FI_ENABLE, NULL), 0);
        node
    }

    pub fn unbound_node(self) -> Node {
        let info = self.hints.ask(0).unwrap();
        let mut node: Node = unsafe { std::mem::zeroed() };
        let mut vector = fi_av_attr::default();
        let mut queue =
            fi_cq_attr { format: self.format, wait_obj: FI_WAIT_FD, size: 4, ..Default::default() };
        let mut counter = fi_cntr_attr { wait_obj: FI_WAIT_UNSPEC, ..Default::default() };
        let opened = [
            call!(unsafe { (*crate::fi_prov_ini()).fabric }, info.fabric_attr, &raw mut node.fabric, NULL => i32),
            invoke!(node.fabric, ops => domain(info, &raw mut node.domain, NULL) as i32),
            invoke!(node.domain, ops => av_open(&raw mut vector, &raw mut node.vector, NULL) as i32),
            invoke!(node.domain, ops => cq_open(&raw mut queue, &raw mut node.queue, NULL) as i32),
            invoke!(node.domain, ops => cntr_open(&raw mut counter, &raw mut node.counter, NULL) as i32),
            invoke!(node.domain, ops => endpoint(info, &raw mut node.endpoint, NULL) as i32),
        ];
        assert_eq!(opened, [0; 6]);
        node
    }
}

pub type Name = [u8; 64];

impl Node {
    pub fn name(&self) -> Name {
        let (mut name, mut len) = ([0; 64], 64usize);
        assert_eq!((invoke!(self.endpoint, cm => getname(&raw mut name, &raw mut len) as i32), len), (0, 64));
        name
    }

    pub fn insert(&self, name: &Name) -> u64 {
        let mut address = FI_ADDR_NOTAVAIL;
        assert_eq!(invoke!(self.vector, ops => insert(name, 1usize, &raw mut address, 0u64, NULL) as i32), 1);
        address
    }

    pub fn send(&self, bytes: &[u8], tag: u64, number: usize) {
        let (start, len) = (bytes.as_ptr(), bytes.len());
        assert_eq!(invoke!(self.endpoint, tagged => send(start, len, NULL, 0u64, tag, context(number))), 0);
    }

    /// Tries again until the peer has been reached, or found unreachable.
    pub fn inject(&self, bytes: &[u8], tag: u64) -> isize {
        let start = Instant::now();
        loop {
            match self.try_inject(bytes, tag) {
                code if code == error(FI_EAGAIN) && start.elapsed() < TIMEOUT => {}
                code => return code,
            }
        }
    }

    pub fn try_inject(&self, bytes: &[u8], tag: u64) -> isize {
        invoke!(self.endpoint, tagged => inject(bytes.as_ptr(), bytes.len(), 0u64, tag))
    }

    pub fn receive(&self, buffer: &mut [u8], from: u64, tag: u64, number: usize) {
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        assert_eq!(
            invoke!(self.endpoint, tagged => recv(start, len, NULL, from, tag, 0u64, context(number))),
            0
        );
    }

    pub fn send_with(&self, iovs: &[iovec], tag: u64, flags: u64, number: usize) -> isize {
        invoke!(self.endpoint, tagged => sendmsg(&describe(iovs, tag, number), flags))
    }

    pub fn receive_with(&self, iovs: &[iovec], tag: u64, flags: u64, number: usize) -> isize {
        invoke!(self.endpoint, tagged => recvmsg(&describe(iovs, tag, number), flags))
    }

    pub fn poll(&self) -> Result<(fi_cq_tagged_entry, u64), isize> {
        let (mut entry, mut source) = (fi_cq_tagged_entry::default(), 0u64);
        match invoke!(self.queue, ops => readfrom(&raw mut entry, 1usize, &raw mut source)) {
            1 => Ok((entry, source)),
            code => Err(code),
        }
    }

    /// Polls, and drives the other node without taking anything from its queue.
    #[track_caller]
    pub fn next(&self, other: &Self) -> Result<(fi_cq_tagged_entry, u64), isize> {
        let start = Instant::now();
        loop {
            invoke!(other.queue, ops => read(NULL, 0usize));
            match self.poll() {
                Err(code) if code == error(FI_EAGAIN) => {
                    assert!(start.elapsed() < TIMEOUT, "no completion came")
                }
                outcome => return outcome,
            }
        }
    }

    #[track_caller]
    pub fn success(&self, other: &Self) -> fi_cq_tagged_entry {
        self.next(other).expect("the operation failed").0
    }

    #[track_caller]
    pub fn failure(&self, other: &Self) -> fi_cq_err_entry {
        assert_eq!(self.next(other).err(), Some(error(FI_EAVAIL)));
        let mut entry = fi_cq_err_entry::default();
        assert_eq!(invoke!(self.queue, ops => readerr(&raw mut entry, 0u64)), 1);
        entry
    }

    #[track_caller]
    pub fn assert_quiet(&self) {
        assert_eq!(self.poll().err(), Some(error(FI_EAGAIN)));
    }

    /// Successes and errors.
    pub fn counts(&self) -> (isize, isize) {
        (invoke!(self.counter, ops => read() as u64), invoke!(self.counter, ops => readerr() as u64))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let closed = [
            close(self.endpoint),
            close(self.counter),
            close(self.queue),
            close(self.vector),
            close(self.domain),
            close(self.fabric),
        ];
        assert!(closed == [0; 6] || std::thread::panicking(), "closing gave {closed:?}");
    }
}

fn describe(iovs: &[iovec], tag: u64, number: usize) -> fi_msg_tagged {
    let (msg_iov, iov_count) = (iovs.as_ptr(), iovs.len());
    fi_msg_tagged { msg_iov, iov_count, tag, context: context(number), data: 77, ..Default::default() }
}

pub fn iov_of(bytes: &[u8]) -> iovec {
    iovec::new(bytes.as_ptr(), bytes.len())
}

pub fn iov_of_mut(bytes: &mut [u8]) -> iovec {
    iovec::new(bytes.as_mut_ptr(), bytes.len())
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}
