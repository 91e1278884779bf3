//! Workers: their state, and the lock around it.

use std::{
    cell::{RefCell, RefMut},
    collections::VecDeque,
    ffi::c_void,
    sync::Arc,
    thread::ThreadId,
};

use lanewire::{ByteStreams, Waker};
use lanewire_ffi::{IdlePolls, LossPrinter};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::{
    abi::*,
    active::{Handlers, MAX_HEADER},
    address,
    boundary::{answer, given, name_field, printed, quietly, require, status, text_at, write_to},
    context::Context,
    endpoint::{Closing, Endpoints, PairId},
    inbox::Inbox,
    listener::Connections,
    request::{Pool, Request},
    waking,
};

pub struct Worker {
    /// Only in `UCS_THREAD_MODE_MULTI`. It is held during callbacks, which may call the worker again.
    lock: Option<ReentrantMutex<()>>,
    /// It is never borrowed during a request's or a handler's callback.
    state: RefCell<State>,
    pub inbox: Arc<Inbox>,
    pub waker: Waker,
    pub client_id: u64,
    thread_mode: u32,
    name: String,
}

pub struct State {
    /// Declared first, so that it closes before the requests' buffers are freed.
    pub inner: lanewire::Worker,
    pub requests: Pool,
    /// The requests that have ended, and whose callbacks are yet to run.
    pub ended: VecDeque<Request>,
    /// How many of the library's operations are pending.
    pub pending: usize,
    pub idle_polls: IdlePolls,
    /// The thread that has armed the worker, and may now sleep.
    pub armed_by: Option<ThreadId>,
    pub endpoints: Endpoints,
    pub closing: Vec<Closing>,
    /// The open endpoints whose peer is lost, and for which the program handles no errors, as MPI does not. UCP's receives
    /// name no peer, so any may wait for one of these. While there is one, a receive fails instead of waiting.
    pub unhandled_losses: Vec<PairId>,
    pub handlers: Handlers,
    pub streams: ByteStreams,
    pub connections: Connections,
    pub losses: LossPrinter,
    /// Whether messages can arrive that no request waits for.
    pub is_served: bool,
}

impl Worker {
    #[inline(always)]
    pub fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        self.lock.as_ref().map(lock)
    }

    /// The caller must hold the lock.
    #[inline(always)]
    pub fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    /// As [`state`](Self::state), for a call that uses the library's worker. That disarms it, so a sleeper must arm it again.
    #[inline(always)]
    pub fn enter(&self) -> RefMut<'_, State> {
        let mut state = self.state();
        if state.armed_by.is_some() {
            state.armed_by = None;
            self.waker.wake();
        }
        state
    }

    /// The state, if a call needs neither the lock nor to wake a sleeper. The borrow is not recorded, as the fast paths are
    /// limited by their stores.
    ///
    /// # Safety
    /// No code of the program may run while the result is in use.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "it is a cell")]
    pub unsafe fn uncontended(&self) -> Option<&mut State> {
        // SAFETY: without a lock, one thread at a time calls the worker. It has no borrow, as all borrows are mutable.
        unsafe {
            (self.lock.is_none() && self.state.try_borrow_unguarded().is_ok())
                .then(|| &mut *self.state.as_ptr())
        }
        .filter(|state| state.armed_by.is_none())
    }

    /// Locks the worker for a call that runs no callback.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let _lock = self.lock();
        work(&mut self.enter())
    }
}

#[inline(never)]
fn lock(mutex: &ReentrantMutex<()>) -> ReentrantMutexGuard<'_, ()> {
    mutex.lock()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: &Context,
    params: *const ucp_worker_params_t,
    out: *mut *mut Worker,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        let thread_mode = given!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE)
            .unwrap_or(UCS_THREAD_MODE_SINGLE);
        let alignment = given!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1);
        require(thread_mode <= UCS_THREAD_MODE_MULTI && alignment.is_power_of_two(), UCS_ERR_INVALID_PARAM)?;
        let mut inner = context.inner.worker().map_err(printed)?;
        if let Some(epoll) = given!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD) {
            let events = given!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let user_data: Option<*mut c_void> = given!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA);
            waking::add_to_epoll(&inner, epoll, events, user_data.unwrap_or_default())?;
        }
        let ((inbox, streams), waker, id) =
            (Inbox::attach(&mut inner, alignment), inner.waker(), inner.address().worker_id());
        let state = State {
            inner,
            requests: Pool::new(context.user_area)?,
            ended: VecDeque::new(),
            pending: 0,
            idle_polls: IdlePolls::default(),
            armed_by: None,
            endpoints: Endpoints::default(),
            closing: Vec::new(),
            unhandled_losses: Vec::new(),
            handlers: Handlers::default(),
            streams,
            connections: Connections::default(),
            losses: LossPrinter::default(),
            is_served: context.has_streams,
        };
        out.write(Box::into_raw(Box::new(Worker {
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            state: RefCell::new(state),
            inbox,
            waker,
            client_id: given!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            thread_mode,
            name: given!(params.name if UCP_WORKER_PARAM_FIELD_NAME)
                .and_then(|name| text_at(name))
                .unwrap_or(format!("{id:016x}")),
        })));
        Ok(())
    })
}

/// Delivers what was sent, within `LANEWIRE_CLOSE_TIMEOUT`, and prints a loss.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Box<Worker>) {
    quietly(|| drop(worker));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_query(worker: &Worker, attributes: *mut ucp_worker_attr_t) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        answer!(attributes {
            thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE: worker.thread_mode,
            max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER: MAX_HEADER,
            name if UCP_WORKER_ATTR_FIELD_NAME: name_field(&worker.name),
            max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING: 1,
        });
        if (*attributes).field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS != 0 {
            let status = ucp_worker_get_address(
                worker,
                &raw mut (*attributes).address,
                &raw mut (*attributes).address_length,
            );
            require(status == UCS_OK, status)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_get_address(worker: &Worker, out: *mut *mut u8, length: *mut usize) -> i8 {
    status(|| {
        let _lock = worker.lock();
        let (start, len) = address::pack(&worker.state().inner.address())?;
        // SAFETY: the crate's contract.
        unsafe {
            out.write(start);
            length.write(len);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_print_info(worker: &Worker, stream: *mut libc::FILE) {
    quietly(|| {
        let lanes = worker.with(|state| state.inner.stats()).map(|stats| stats.lanes).unwrap_or_default();
        let lanes: String = lanes.iter().map(|lane| format!("#   {lane}\n")).collect();
        // SAFETY: the crate's contract.
        unsafe { write_to(stream, &format!("#\n# UCP worker '{}' on Lanewire\n#\n{lanes}", worker.name)) }
    });
}
