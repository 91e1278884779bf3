//! Loads libibverbs, once.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io,
    ptr::NonNull,
    slice,
    sync::OnceLock,
};

use super::abi::*;
use crate::os::library::{Library, functions};

const FILE: &str = "libibverbs.so.1";

functions!(Verbs {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut c_void;
    ibv_free_device_list(*mut *mut c_void);
    ibv_get_device_name(*mut c_void) -> *const c_char;
    ibv_open_device(*mut c_void) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut [u64; 2]) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_event_type_str(u32) -> *const c_char;
    ibv_alloc_pd(*mut ibv_context) -> *mut c_void;
    ibv_dealloc_pd(*mut c_void) -> c_int;
    ibv_reg_mr_iova(*mut c_void, *mut u8, usize, u64, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut c_void;
    ibv_destroy_cq(*mut c_void) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut c_void, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut c_void, c_uint);
    ibv_create_srq(*mut c_void, *mut ibv_srq_init_attr) -> *mut c_void;
    ibv_destroy_srq(*mut c_void) -> c_int;
    ibv_create_qp(*mut c_void, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
});

// It came with rdma-core 28, and takes the optional access flags.
functions!(OptionalAccess {
    ibv_reg_mr_iova2(*mut c_void, *mut u8, usize, u64, c_uint) -> *mut ibv_mr;
});

pub fn optional_access() -> Option<&'static OptionalAccess> {
    static LOADED: OnceLock<Option<OptionalAccess>> = OnceLock::new();
    LOADED.get_or_init(|| OptionalAccess::of(&Library::if_loaded(FILE)?).ok()).as_ref()
}

pub fn library() -> io::Result<&'static Verbs> {
    static LOADED: OnceLock<Result<Verbs, String>> = OnceLock::new();
    let explain = |cause| {
        format!("libibverbs cannot be loaded ({cause}); install rdma-core 25 or later, with its providers")
    };
    let load = || {
        // SAFETY: it is the system's libibverbs.
        let verbs = Verbs::of(&unsafe { Library::load(FILE) }?)?;
        // Before Linux 5.12, a fork would otherwise take the queues' pages away from the adapter. It fails if another
        // library has registered memory already, and then that library's choice stands.
        // SAFETY: it has no preconditions.
        unsafe { (verbs.ibv_fork_init)() };
        Ok::<_, libloading::Error>(verbs)
    };
    LOADED.get_or_init(|| load().map_err(explain)).as_ref().map_err(|text| io::Error::other(text.clone()))
}

impl Verbs {
    /// Calls `visit` with each device that has a driver, and its name.
    pub fn for_each_device(&self, mut visit: impl FnMut(*mut c_void, &str)) -> io::Result<()> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, whose names are C strings until it is freed.
        unsafe {
            let list = made((self.ibv_get_device_list)(&mut count))?.as_ptr();
            for &device in slice::from_raw_parts(list, count as usize) {
                visit(device, &CStr::from_ptr((self.ibv_get_device_name)(device)).to_string_lossy());
            }
            (self.ibv_free_device_list)(list);
        }
        Ok(())
    }
}

/// The devices that libibverbs can drive.
pub fn device_names() -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    library()?.for_each_device(|_, name| names.push(name.into())).map(|()| names)
}

/// Turns the null pointer of a failed call into the error in `errno`.
pub fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Converts a return code. Most calls return an error number, but some drivers return its negative, or -1
/// with `errno`.
#[inline]
pub fn checked(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
