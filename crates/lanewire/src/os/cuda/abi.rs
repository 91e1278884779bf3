//! The parts of `<cuda.h>` that are used, under their C names. A test compares them with the header.
#![allow(non_camel_case_types, non_snake_case, unsafe_code)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

use super::{Library, functions};

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = c_ulonglong;
pub type CUcontext = *mut c_void;
pub type CUstream = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUpointer_attribute = c_uint;
pub type CUmemAllocationHandleType = c_uint;
pub type CUmemGenericAllocationHandle = c_ulonglong;

constants! {
    CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NOT_INITIALIZED = 3, CUDA_ERROR_NOT_READY = 600,
    CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2, CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DISABLE_TIMING = 2,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10, CU_MEMHOSTALLOC_PORTABLE = 1,
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
    CU_MEM_LOCATION_TYPE_DEVICE = 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUipcMemHandle {
    pub reserved: [u8; 64],
}

/// `kind` and `id` are those of `location`.
#[repr(C)]
pub struct CUmemAccessDesc {
    pub kind: c_uint,
    pub id: c_int,
    pub flags: c_uint,
}

/// One side of a `CUDA_MEMCPY2D`, whose fields have these names after `src` or `dst`.
#[repr(C)]
#[derive(Default)]
pub struct Side {
    pub XInBytes: usize,
    pub Y: usize,
    pub MemoryType: c_uint,
    pub Host: usize,
    pub Device: CUdeviceptr,
    pub Array: usize,
    pub Pitch: usize,
}

#[repr(C)]
pub struct CUDA_MEMCPY2D {
    pub src: Side,
    pub dst: Side,
    pub WidthInBytes: usize,
    pub Height: usize,
}

functions!(Functions {
    cuInit(c_uint) -> CUresult;
    cuGetErrorString(CUresult, *mut *const c_char) -> CUresult;
    cuDeviceGetCount(*mut c_int) -> CUresult;
    cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
    cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int) -> CUresult;
    cuCtxGetDevice(*mut CUdevice) -> CUresult;
    cuCtxPushCurrent_v2(CUcontext) -> CUresult;
    cuCtxPopCurrent_v2(*mut CUcontext) -> CUresult;
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr) -> CUresult;
    cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr) -> CUresult;
    cuStreamCreate(*mut CUstream, c_uint) -> CUresult;
    cuStreamQuery(CUstream) -> CUresult;
    cuStreamSynchronize(CUstream) -> CUresult;
    cuEventCreate(*mut CUevent, c_uint) -> CUresult;
    cuEventRecord(CUevent, CUstream) -> CUresult;
    cuEventQuery(CUevent) -> CUresult;
    cuEventSynchronize(CUevent) -> CUresult;
    cuEventDestroy_v2(CUevent) -> CUresult;
    cuMemAlloc_v2(*mut CUdeviceptr, usize) -> CUresult;
    cuMemFree_v2(CUdeviceptr) -> CUresult;
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> CUresult;
    cuMemFreeHost(*mut c_void) -> CUresult;
    cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream) -> CUresult;
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream) -> CUresult;
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream) -> CUresult;
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr) -> CUresult;
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr) -> CUresult;
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint) -> CUresult;
    cuIpcCloseMemHandle(CUdeviceptr) -> CUresult;
    cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void) -> CUresult;
    cuMemRelease(CUmemGenericAllocationHandle) -> CUresult;
    cuMemExportToShareableHandle(*mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, c_ulonglong) -> CUresult;
    cuMemImportFromShareableHandle(*mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType) -> CUresult;
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong) -> CUresult;
    cuMemAddressFree(CUdeviceptr, usize) -> CUresult;
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong) -> CUresult;
    cuMemUnmap(CUdeviceptr, usize) -> CUresult;
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize) -> CUresult;
});
