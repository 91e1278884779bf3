//! The few types, constants and functions of `libpmix.so.2` that the client needs.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::os::library::{Library, functions};

pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const TIMEOUT: Status = -24;
/// The operation has ended already, and its callback will not run.
pub const OPERATION_SUCCEEDED: Status = -157;

pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const SCOPE_GLOBAL: u8 = 3;

pub const BOOL: u16 = 1;
pub const STRING: u16 = 3;
pub const UINT32: u16 = 14;

pub const JOB_SIZE: &CStr = c"pmix.job.size";
pub const COLLECT_DATA: &CStr = c"pmix.collect";

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process {
    pub namespace: [u8; 256],
    pub rank: u32,
}

#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub string: *const c_char,
    pub uint32: u32,
    /// As large as the largest member.
    pub words: [usize; 3],
}

#[repr(C)]
pub struct Info {
    pub key: [u8; 512],
    pub flags: u32,
    pub value: Value,
}

pub type OnEnd = unsafe extern "C" fn(Status, *mut c_void);
pub type OnValue = unsafe extern "C" fn(Status, *const Value, *mut c_void);

functions!(Functions {
    PMIx_Init(*mut Process, *const Info, usize) -> Status;
    PMIx_Finalize(*const Info, usize) -> Status;
    PMIx_Put(u8, *const c_char, *mut Value) -> Status;
    PMIx_Commit() -> Status;
    PMIx_Fence_nb(*const Process, usize, *const Info, usize, OnEnd, *mut c_void) -> Status;
    PMIx_Get_nb(*const Process, *const c_char, *const Info, usize, OnValue, *mut c_void) -> Status;
    PMIx_Error_string(Status) -> *const c_char;
});

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Process>() == 260 && size_of::<Value>() == 32 && size_of::<Info>() == 552);
