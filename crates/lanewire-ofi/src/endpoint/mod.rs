//! An endpoint: one worker, what it is bound to, and how it is opened, set up and closed.

mod atomic;
mod calls;
mod peers;
mod pending;
mod progress;
mod receive;
mod report;
mod rma;
mod send;

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::{c_int, c_void},
    sync::Arc,
};

pub use atomic::query as query_atomic;
use lanewire::{Address, Claim, Worker, raw::MultiReceive};
use lanewire_ffi::IdlePolls;
use peers::Peers;
use pending::Pending;
use report::Bindings;

use crate::{
    abi::*,
    address_vector::AddressVector,
    boundary::{Out, Outcome, copy_out, post, print_error, require, status, table},
    completion_queue::CompletionQueue,
    counter::Counter,
    domain::Domain,
    event_queue::EventQueue,
    info::{Description, RECEIVE_FLAGS, TRANSMIT_FLAGS},
    object::{Handle, Object, parent},
};

/// The worker's channels.
const TAGGED: u16 = 0;
const UNTAGGED: u16 = 1;
/// The channel for remote CQ data. A write that has such data is followed by an empty message, a notice,
/// whose tag is the write's length.
const NOTICES: u16 = 2;
/// Set in a notice's tag if the write was an atomic.
const NOTICE_OF_ATOMIC: u64 = 1 << 63;

#[repr(C)]
pub struct Endpoint {
    handle: Handle<fid_ep>,
    state: RefCell<State>,
    domain: Arc<Domain>,
}

// SAFETY: the cell is reached only with the domain's `DomainGuard`.
unsafe impl Sync for Endpoint {}
// SAFETY: nothing in it belongs to one thread.
unsafe impl Send for Endpoint {}

/// The mutable part of an endpoint.
struct State {
    /// Declared first so that it is dropped first: until then it may read the copies in `pending`.
    worker: Worker,
    is_enabled: bool,
    capabilities: u64,
    /// The default flags, for the calls that take none.
    transmit_flags: u64,
    receive_flags: u64,
    peers: Peers,
    bindings: Bindings,
    pending: Pending,
    /// The `FI_MULTI_RECV` buffers, the plain receives queued behind them, and the receive for notices.
    multi_receive: MultiReceive,
    /// How many of the pending operations are in `multi_receive`.
    multi_receive_count: usize,
    min_multi_receive: usize,
    /// Messages claimed with `FI_PEEK | FI_CLAIM`, by the address of the program's context.
    claims: HashMap<usize, Claim>,
    idle_polls: IdlePolls,
}

const TABLE: &fi_ops_ep = table!(fi_ops_ep {
    cancel: cancel, getopt: get_option, setopt: set_option; tx_ctx, rx_ctx, rx_size_left, tx_size_left
});
const NAMING: &fi_ops_cm = table!(fi_ops_cm { getname: get_name; setname, getpeer, connect, listen, accept, reject, shutdown, join });
const COLLECTIVES: &fi_ops_collective = table!(fi_ops_collective {
    ; barrier, broadcast, alltoall, allreduce, allgather, reduce_scatter, reduce, scatter, gather, msg, barrier2
});

pub unsafe extern "C" fn open(
    domain: *const fid,
    info: Option<&fi_info>,
    out: Out<'_, *const Endpoint>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the crate's contract.
        let (domain, wanted) =
            unsafe { (parent::<Domain>(domain)?, Description::read(info.ok_or(FI_EINVAL)?)) };
        let granted = wanted.answer().map_err(|_| FI_EINVAL)?;
        let state = State {
            worker: domain.context.worker().map_err(print_error)?,
            is_enabled: false,
            capabilities: granted.info.caps,
            transmit_flags: granted.transmit.op_flags,
            receive_flags: granted.receive.op_flags,
            peers: Peers::default(),
            bindings: Bindings::default(),
            pending: Pending::default(),
            multi_receive: MultiReceive::default(),
            multi_receive_count: 0,
            min_multi_receive: 64,
            claims: HashMap::new(),
            idle_polls: IdlePolls::default(),
        };
        let handle = Handle::new(fid_ep {
            fid: Endpoint::fid(context),
            ops: TABLE,
            cm: NAMING,
            msg: calls::UNTAGGED_TABLE,
            rma: rma::TABLE,
            tagged: calls::TAGGED_TABLE,
            atomic: atomic::TABLE,
            collective: COLLECTIVES,
        });
        Endpoint { handle, state: RefCell::new(state), domain }.publish(out)
    })
}

// SAFETY: it begins with its handle.
unsafe impl Object for Endpoint {
    const CLASS: usize = FI_CLASS_EP;

    fn on_close(&self) {
        self.with(|state| {
            // Without this, closing the worker would wait for sends that the peer may never receive.
            for ticket in state.pending.iter().filter_map(|(_, _, ticket)| ticket) {
                state.worker.raw().cancel(ticket);
            }
            state.bindings.unbind(self);
        });
    }

    unsafe fn bind(&self, other: *const fid, flags: u64) -> Outcome {
        // SAFETY: the caller guarantees that the handle is valid.
        let (vector, queue, counter, events) = unsafe {
            (
                AddressVector::share(other),
                CompletionQueue::share(other),
                Counter::share(other),
                EventQueue::share(other),
            )
        };
        let check_domain = |domain| require(Arc::ptr_eq(domain, &self.domain), FI_EDOMAIN);
        self.with(|state| {
            require(!state.is_enabled, FI_EOPBADSTATE)?;
            if let Some(vector) = &vector {
                check_domain(&vector.domain)?;
                state.peers.bind(vector)
            } else if let Some(queue) = &queue {
                check_domain(&queue.poller.domain)?;
                state.bindings.bind_queue(queue, flags, self, &state.worker)
            } else if let Some(counter) = &counter {
                check_domain(&counter.poller.domain)?;
                state.bindings.bind_counter(counter, flags, self, &state.worker)
            } else {
                require(events.is_some(), FI_EINVAL)
            }
        })
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        match command {
            FI_ENABLE => self.with(State::enable),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                // SAFETY: the caller guarantees that the argument is valid.
                let flags = unsafe { argument.cast::<u64>().as_mut() }.ok_or(FI_EINVAL)?;
                self.with(|state| state.exchange_flags(command == FI_SETOPSFLAG, flags))
            }
            _ => Err(FI_ENOSYS),
        }
    }
}

impl Endpoint {
    #[inline(always)]
    fn with<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let _guard = self.domain.guard();
        call(&mut self.state.borrow_mut())
    }

    /// Runs a call that starts an operation.
    #[inline(always)]
    fn start(&self, call: impl FnOnce(&mut State) -> Outcome) -> isize {
        post(
            #[inline(always)]
            || {
                let _guard = self.domain.guard();
                let mut state = self.state.borrow_mut();
                require(state.is_enabled, FI_EOPBADSTATE)?;
                call(&mut state)
            },
        )
    }

    /// The peer's index in the address vector. The caller holds the `DomainGuard`.
    pub fn address_of(&self, peer: lanewire::Endpoint) -> Option<u64> {
        let state = &mut *self.state.borrow_mut();
        (state.capabilities & FI_SOURCE != 0).then(|| state.peers.address_of(peer, &mut state.worker))?
    }
}

impl State {
    fn enable(&mut self) -> Outcome {
        require(self.peers.is_bound(), FI_ENOAV)?;
        self.bindings.check(self.capabilities)?;
        if !std::mem::replace(&mut self.is_enabled, true) && self.capabilities & FI_REMOTE_WRITE != 0 {
            self.await_notices();
        }
        Ok(())
    }

    fn exchange_flags(&mut self, is_setting: bool, flags: &mut u64) -> Outcome {
        let direction = *flags & (FI_SEND | FI_RECV);
        let (defaults, allowed) = match direction {
            FI_SEND => (&mut self.transmit_flags, TRANSMIT_FLAGS),
            FI_RECV => (&mut self.receive_flags, RECEIVE_FLAGS),
            _ => return Err(FI_EINVAL),
        };
        if is_setting {
            require(*flags & !(allowed | direction) == 0, FI_EBADFLAGS)?;
            *defaults = *flags & allowed;
        } else {
            *flags = *defaults;
        }
        Ok(())
    }
}

extern "C" fn cancel(endpoint: &Endpoint, context: *mut c_void) -> isize {
    endpoint.start(|state| {
        // An operation that is not found has completed, which is no error.
        let found = state.pending.iter().find(|(_, operation, _)| operation.context == context);
        match found.filter(|_| !context.is_null()) {
            Some((_, _, Some(ticket))) => state.worker.raw().cancel(ticket),
            Some((token, _, None)) => state.multi_receive.cancel(token),
            None => {}
        }
        state.idle_polls.reset();
        Ok(())
    })
}

unsafe extern "C" fn get_name(endpoint: &Endpoint, name: *mut u8, len: Option<&mut usize>) -> c_int {
    status(|| {
        let room = std::mem::replace(len.ok_or(FI_EINVAL)?, Address::SHORT_LEN);
        let address = endpoint.with(|state| state.worker.address());
        // SAFETY: the crate's contract.
        require(unsafe { copy_out(&address.to_short(), name, room) } == Address::SHORT_LEN, FI_ETOOSMALL)
    })
}

fn check_option(level: c_int, name: c_int) -> Outcome {
    require((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), FI_ENOPROTOOPT)
}

unsafe extern "C" fn get_option(
    endpoint: &Endpoint,
    level: c_int,
    name: c_int,
    value: *mut usize,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        check_option(level, name)?;
        let room = std::mem::replace(len.ok_or(FI_EINVAL)?, size_of::<usize>());
        let bytes = endpoint.with(|state| state.min_multi_receive).to_ne_bytes();
        // SAFETY: the crate's contract.
        require(unsafe { copy_out(&bytes, value.cast(), room) } == bytes.len(), FI_ETOOSMALL)
    })
}

unsafe extern "C" fn set_option(
    endpoint: &Endpoint,
    level: c_int,
    name: c_int,
    value: *const usize,
    len: usize,
) -> c_int {
    status(|| {
        check_option(level, name)?;
        require(len == size_of::<usize>() && !value.is_null(), FI_EINVAL)?;
        // SAFETY: the crate's contract.
        endpoint.with(|state| state.min_multi_receive = unsafe { value.read_unaligned() });
        Ok(())
    })
}
