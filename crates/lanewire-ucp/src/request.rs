//! Requests. A handle points just past a [`Header`], at bytes that belong to the program.

use std::{
    alloc::{self, Layout},
    ffi::c_void,
    mem,
    ptr::{self, NonNull},
    sync::atomic::{AtomicI8, Ordering},
};

use lanewire::raw::Ticket;

use crate::{
    abi::*,
    boundary::{Outcome, answer, given, quietly},
    datatype::Staging,
    endpoint::Endpoint,
    worker::Worker,
};

const ALIGNMENT: usize = 16;
pub const HEADER_LEN: usize = size_of::<Header>().next_multiple_of(ALIGNMENT);

/// What a request's callback gets between its status and its user data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Nothing: a send, an access or a flush.
    Send,
    /// The message's tag and length.
    TagReceive,
    /// The length: a receive from a stream, or of an active message's payload.
    Receive,
    /// Nothing: the receive of a handler's verdict on a long active message.
    Verdict,
}

/// Only the holder of the worker's lock touches it, except for `status`. The fields that start as zero lie together, so
/// that opening it takes few stores.
#[repr(C)]
pub struct Header {
    /// `UCS_INPROGRESS` until the program may see the result.
    status: AtomicI8,
    /// The result so far.
    pub outcome: i8,
    pub kind: Kind,
    /// Whether the program has given it up, or never got it.
    pub is_released: bool,
    /// How many of the library's operations it waits for besides one.
    pub further_parts: u32,
    pub staging: Option<Box<Staging>>,
    /// The endpoint that lists it as pending, or null, and its place in that list.
    pub endpoint: *const Endpoint,
    pub place: u32,
    /// Whether it lies in the program's memory, and not in the pool.
    is_external: bool,
    pub info: ucp_tag_recv_info_t,
    /// That of its latest operation, which may have ended.
    pub ticket: Option<Ticket>,
    callback: Function,
    user_data: *mut c_void,
    worker: *const Worker,
    /// An atomic's operands.
    pub operands: mem::MaybeUninit<[u64; 2]>,
    /// Set while it is in the pool's list.
    next_free: mem::MaybeUninit<Option<Request>>,
}

/// Points to a header that is open, or lies in a pool.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Request(NonNull<Header>);

impl Request {
    /// # Safety
    /// The handle must be one that a call has returned or was given, and not have been freed.
    #[inline(always)]
    pub unsafe fn of_handle(handle: *mut c_void) -> Self {
        // SAFETY: its header lies just before it.
        Self(unsafe { NonNull::new_unchecked(handle.byte_sub(HEADER_LEN).cast()) })
    }

    /// # Safety
    /// The token must be that of an open request.
    #[inline(always)]
    pub unsafe fn of_token(token: u64) -> Self {
        // SAFETY: the caller vouches for it.
        Self(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(token as usize)) })
    }

    #[inline(always)]
    pub fn handle(self) -> *mut c_void {
        self.0.as_ptr().wrapping_byte_add(HEADER_LEN).cast()
    }

    #[inline(always)]
    pub fn token(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    /// Only the holder of the worker's lock may use it, and never across a callback.
    #[inline(always)]
    pub fn header(self) -> *mut Header {
        self.0.as_ptr()
    }

    /// Any thread may call this.
    #[inline(always)]
    pub fn status(self) -> i8 {
        // SAFETY: the header is open, and this field is atomic.
        unsafe { (*self.header()).status.load(Ordering::Acquire) }
    }

    /// Whether the program would notice nothing of its end but the status.
    #[inline(always)]
    pub fn is_plain(self) -> bool {
        // SAFETY: the header is open.
        unsafe { (*self.header()).callback.is_none() && !(*self.header()).is_released }
    }

    /// Gives the program what was staged for it.
    #[inline(always)]
    pub fn unpack(self) {
        let header = self.header();
        // SAFETY: the header is open, and the library has let go of its buffers.
        unsafe {
            if (*header).staging.is_some() {
                self.finish_staging();
            }
        }
    }

    #[inline(never)]
    fn finish_staging(self) {
        let header = self.header();
        // SAFETY: as in `unpack`.
        unsafe {
            if let Some(staging) = (*header).staging.take() {
                (*header).outcome = staging.finish((*header).outcome, (*header).info.length);
            }
        }
    }

    /// Lets the program see the result. It may free the request from then on.
    #[inline(always)]
    pub fn publish(self) -> i8 {
        self.unpack();
        // SAFETY: the header is open.
        unsafe {
            let outcome = (*self.header()).outcome;
            (*self.header()).status.store(outcome, Ordering::Release);
            outcome
        }
    }

    /// Publishes the result and runs the callback. The worker's state must not be borrowed.
    #[inline(always)]
    pub fn complete(self, worker: &Worker) {
        type Callback<T> = unsafe extern "C" fn(*mut c_void, i8, T, *mut c_void);
        // SAFETY: the header is open until its result is published. The program has given a callback of the kind's type.
        // That of an older call lacks the last argument, which the C calling convention lets it ignore.
        unsafe {
            let Header { kind, is_released, callback, user_data, info, .. } = *self.header();
            let (outcome, handle) = (self.publish(), self.handle());
            match (callback, kind) {
                (None, _) => {}
                (Some(callback), Kind::Send | Kind::Verdict) => {
                    mem::transmute::<unsafe extern "C" fn(), unsafe extern "C" fn(*mut c_void, i8, *mut c_void)>(
                        callback,
                    )(handle, outcome, user_data)
                }
                (Some(callback), Kind::TagReceive) => {
                    mem::transmute::<unsafe extern "C" fn(), Callback<&ucp_tag_recv_info_t>>(callback)(
                        handle, outcome, &info, user_data,
                    )
                }
                (Some(callback), Kind::Receive) => mem::transmute::<unsafe extern "C" fn(), Callback<usize>>(
                    callback,
                )(handle, outcome, info.length, user_data),
            }
            if is_released {
                worker.state().requests.free(self);
            }
        }
    }
}

/// The parameters of a call that starts an operation.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Param(*const ucp_request_param_t);

macro_rules! optional_fields {
    ($($field:ident: $type:ty = $default:expr, if $bit:ident;)*) => {$(
        #[inline(always)]
        pub fn $field(self) -> $type {
            // SAFETY: the parameters outlive the call, and the mask says that this field is valid.
            if self.has($bit) { unsafe { (*self.0).$field } } else { $default }
        }
    )*};
}

impl ucp_request_param_t {
    pub const NONE: Self = Self {
        op_attr_mask: 0,
        flags: 0,
        request: ptr::null_mut(),
        cb: None,
        datatype: 0,
        user_data: ptr::null_mut(),
        reply_buffer: ptr::null_mut(),
        memory_type: 0,
        recv_info: ptr::null_mut(),
        memh: ptr::null(),
    };

    /// The result must not outlive `self`.
    #[inline(always)]
    pub fn as_param(&self) -> Param {
        Param(self)
    }
}

impl Param {
    /// Whether any of these bits is in the mask.
    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        // SAFETY: the parameters outlive the call.
        unsafe { (*self.0).op_attr_mask & bits != 0 }
    }

    optional_fields! {
        flags: u32 = 0, if UCP_OP_ATTR_FIELD_FLAGS;
        request: *mut c_void = ptr::null_mut(), if UCP_OP_ATTR_FIELD_REQUEST;
        cb: Function = None, if UCP_OP_ATTR_FIELD_CALLBACK;
        datatype: u64 = 1 << UCP_DATATYPE_SHIFT, if UCP_OP_ATTR_FIELD_DATATYPE;
        user_data: *mut c_void = ptr::null_mut(), if UCP_OP_ATTR_FIELD_USER_DATA;
        reply_buffer: *mut u8 = ptr::null_mut(), if UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        recv_info: *mut c_void = ptr::null_mut(), if UCP_OP_ATTR_FIELD_RECV_INFO;
        memh: *const c_void = ptr::null(), if UCP_OP_ATTR_FIELD_MEMH;
    }

    /// The id of the region that the program has named for its buffer, or 0.
    #[inline(always)]
    pub fn region(self) -> u32 {
        // SAFETY: a handle is one that `ucp_mem_map` gave, and that has not been unmapped.
        unsafe { self.memh().cast::<crate::memory::Memory>().as_ref() }.map_or(0, |memory| memory.id())
    }
}

/// The program's part of each pooled request. It is set up once, and keeps its bytes from one use to the next.
#[derive(Clone, Copy)]
pub struct UserArea {
    pub len: usize,
    pub init: Option<unsafe extern "C" fn(*mut c_void)>,
    pub cleanup: Option<unsafe extern "C" fn(*mut c_void)>,
}

/// A worker's requests.
pub struct Pool {
    free: Option<Request>,
    all: Vec<Request>,
    user_area: UserArea,
    layout: Layout,
}

impl Pool {
    pub fn new(user_area: UserArea) -> Outcome<Self> {
        let layout = Layout::from_size_align(HEADER_LEN.saturating_add(user_area.len), ALIGNMENT)
            .map_err(|_| UCS_ERR_INVALID_PARAM)?;
        Ok(Self { free: None, all: Vec::new(), user_area, layout })
    }

    /// The request that the parameters give, or else the pool's next, if it has one. It is not open yet.
    #[inline(always)]
    pub fn next(&self, param: Param) -> Option<Request> {
        match param.request() {
            external if external.is_null() => self.free,
            // SAFETY: the program leaves room for a header before its own request.
            external => Some(unsafe { Request::of_handle(external) }),
        }
    }

    /// Opens the request that the parameters give, or else one of the pool's.
    #[inline(always)]
    pub fn open(&mut self, worker: &Worker, param: Param, kind: Kind) -> Request {
        let request = self.next(param).unwrap_or_else(|| self.grow());
        // SAFETY: it is the next.
        unsafe { self.open_next(request, worker, param, kind, None) };
        request
    }

    /// # Safety
    /// The request must be the [next](Self::next) for these parameters.
    #[inline(always)]
    pub unsafe fn open_next(
        &mut self,
        request: Request,
        worker: &Worker,
        param: Param,
        kind: Kind,
        ticket: Option<Ticket>,
    ) {
        let is_external = self.free != Some(request);
        // SAFETY: the header is unused, and one in the pool's list has its link.
        unsafe {
            if !is_external {
                self.free = (*request.header()).next_free.assume_init();
            }
            request.header().write(Header {
                status: AtomicI8::new(UCS_INPROGRESS),
                outcome: UCS_OK,
                kind,
                is_released: false,
                further_parts: 0,
                staging: None,
                endpoint: ptr::null(),
                place: 0,
                is_external,
                info: ucp_tag_recv_info_t { sender_tag: 0, length: 0 },
                ticket,
                callback: param.cb(),
                user_data: param.user_data(),
                worker,
                operands: mem::MaybeUninit::uninit(),
                next_free: mem::MaybeUninit::uninit(),
            });
        }
    }

    /// Opens a request that the program never sees. If there is a `parent`, that waits for it and shares its failure.
    pub fn open_hidden(&mut self, worker: &Worker, parent: Option<Request>) -> Request {
        unsafe extern "C" fn end_part(_handle: *mut c_void, outcome: i8, parent: Request) {
            // SAFETY: the parent is open until its last part has ended, and callbacks run under its worker's lock.
            unsafe { &*(*parent.header()).worker }.state().end_part(parent, outcome);
        }
        let request = self.open(worker, ucp_request_param_t::NONE.as_param(), Kind::Send);
        let header = request.header();
        // SAFETY: both requests are open, and the callback has a send's type, as a `Request` is a pointer.
        unsafe {
            (*header).is_released = true;
            if let Some(parent) = parent {
                (*parent.header()).further_parts += 1;
                (*header).user_data = parent.header().cast();
                (*header).callback =
                    mem::transmute::<unsafe extern "C" fn(*mut c_void, i8, Request), Function>(end_part);
            }
        }
        request
    }

    /// Adds a request to the empty list. Its header is all zeros.
    #[cold]
    fn grow(&mut self) -> Request {
        // SAFETY: the layout has a header's size at least, and `init` is for an area of this length.
        unsafe {
            let request = Request(
                NonNull::new(alloc::alloc_zeroed(self.layout).cast())
                    .unwrap_or_else(|| alloc::handle_alloc_error(self.layout)),
            );
            self.user_area.init.inspect(|init| init(request.handle()));
            self.all.push(request);
            *self.free.insert(request)
        }
    }

    /// For a request whose result has been published.
    #[inline(always)]
    pub fn free(&mut self, request: Request) {
        // SAFETY: the header is open.
        unsafe {
            if !(*request.header()).is_external {
                (*request.header()).next_free.write(self.free.replace(request));
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in &self.all {
            // SAFETY: the worker has closed, so nothing refers to the request, which has this layout.
            unsafe {
                (*request.header()).staging = None;
                self.user_area.cleanup.inspect(|cleanup| cleanup(request.handle()));
                alloc::dealloc(request.header().cast(), self.layout);
            }
        }
    }
}

/// # Safety
/// As for [`Request::of_handle`].
#[inline(always)]
unsafe fn release<const KEEPS_CALLBACK: bool>(handle: *mut c_void) {
    // SAFETY: the request is open, and its worker outlives it.
    unsafe {
        let request = Request::of_handle(handle);
        match (*(*request.header()).worker).uncontended() {
            Some(state) if request.status() != UCS_INPROGRESS => state.requests.free(request),
            _ => release_slowly::<KEEPS_CALLBACK>(handle),
        }
    }
}

/// # Safety
/// As for [`Request::of_handle`].
#[inline(never)]
unsafe extern "C" fn release_slowly<const KEEPS_CALLBACK: bool>(handle: *mut c_void) {
    // SAFETY: the request is open, and its worker outlives it.
    quietly(|| unsafe {
        let request = Request::of_handle(handle);
        let (worker, header) = (&*(*request.header()).worker, request.header());
        let _lock = worker.lock();
        if request.status() != UCS_INPROGRESS {
            return worker.state().requests.free(request);
        }
        (*header).is_released = true;
        (*header).callback = (*header).callback.filter(|_| KEEPS_CALLBACK);
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(handle: *mut c_void) {
    // SAFETY: the crate's contract.
    unsafe { release::<false>(handle) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(handle: *mut c_void) {
    // SAFETY: the crate's contract.
    unsafe { release::<true>(handle) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_check_status(handle: *mut c_void) -> i8 {
    // SAFETY: the crate's contract.
    unsafe { Request::of_handle(handle) }.status()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    handle: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> i8 {
    // SAFETY: the crate's contract. The header no longer changes once it has a result.
    unsafe {
        let request = Request::of_handle(handle);
        let status = request.status();
        if status != UCS_INPROGRESS && (*request.header()).kind == Kind::TagReceive && !info.is_null() {
            info.write((*request.header()).info);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_request_test(handle: *mut c_void, length: *mut usize) -> i8 {
    // SAFETY: as above.
    unsafe {
        let request = Request::of_handle(handle);
        let status = request.status();
        if status != UCS_INPROGRESS {
            length.write((*request.header()).info.length);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(handle: *mut c_void, attributes: *mut ucp_request_attr_t) -> i8 {
    // SAFETY: the crate's contract.
    unsafe {
        answer!(attributes {
            status if UCP_REQUEST_ATTR_FIELD_STATUS: Request::of_handle(handle).status(),
            mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE: UCS_MEMORY_TYPE_HOST,
        });
        match (
            given!(attributes.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING),
            given!(attributes.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE),
        ) {
            (Some(_), None) => return UCS_ERR_INVALID_PARAM,
            (Some(text), Some(1..)) => text.write(0),
            _ => {}
        }
    }
    UCS_OK
}
