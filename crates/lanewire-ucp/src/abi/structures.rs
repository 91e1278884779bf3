//! An older caller's structures are shorter, and a field without its bit in the mask may be uninitialised. So they are
//! reached only field by field, and each is declared only up to the last field that is used.

use std::ffi::{c_char, c_int, c_void};

/// A callback of any type.
pub type Function = Option<unsafe extern "C" fn()>;

#[repr(C)]
pub struct ucp_params_t {
    pub field_mask: u64,
    pub features: u64,
    pub request_size: usize,
    pub request_init: Option<unsafe extern "C" fn(*mut c_void)>,
    pub request_cleanup: Option<unsafe extern "C" fn(*mut c_void)>,
    pub tag_sender_mask: u64,
    pub mt_workers_shared: c_int,
    pub estimated_num_eps: usize,
    pub estimated_num_ppn: usize,
    pub name: *const c_char,
}

#[repr(C)]
pub struct ucp_lib_attr_t {
    pub field_mask: u64,
    pub max_thread_level: u32,
}

#[repr(C)]
pub struct ucp_context_attr_t {
    pub field_mask: u64,
    pub request_size: usize,
    pub thread_mode: u32,
    pub memory_types: u64,
    pub name: [u8; 32],
    pub device_counter_size: usize,
}

#[repr(C)]
pub struct ucp_worker_params_t {
    pub field_mask: u64,
    pub thread_mode: u32,
    pub cpu_mask: [u64; 16],
    pub events: u32,
    pub user_data: *mut c_void,
    pub event_fd: c_int,
    pub flags: u64,
    pub name: *const c_char,
    pub am_alignment: usize,
    pub client_id: u64,
}

#[repr(C)]
pub struct ucp_worker_attr_t {
    pub field_mask: u64,
    pub thread_mode: u32,
    pub address_flags: u32,
    pub address: *mut u8,
    pub address_length: usize,
    pub max_am_header: usize,
    pub name: [u8; 32],
    pub max_debug_string: usize,
}

#[repr(C)]
pub struct ucp_worker_address_attr_t {
    pub field_mask: u64,
    pub worker_uid: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_sock_addr_t {
    pub addr: *const u8,
    pub addrlen: u32,
}

/// A storage for any socket address.
pub type SocketStorage = [u64; 16];

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_err_handler_t {
    pub cb: Option<unsafe extern "C" fn(*mut c_void, *const c_void, i8)>,
    pub arg: *mut c_void,
}

#[repr(C)]
pub struct ucp_ep_params_t {
    pub field_mask: u64,
    pub address: *const u8,
    pub err_mode: u32,
    pub err_handler: ucp_err_handler_t,
    pub user_data: *mut c_void,
    pub flags: u32,
    pub sockaddr: ucs_sock_addr_t,
    pub conn_request: *mut c_void,
    pub name: *const c_char,
}

#[repr(C)]
pub struct ucp_transport_entry_t {
    pub transport_name: *const c_char,
    pub device_name: *const c_char,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_transports_t {
    pub entries: *mut ucp_transport_entry_t,
    pub num_entries: u32,
    pub entry_size: usize,
}

#[repr(C)]
pub struct ucp_ep_attr_t {
    pub field_mask: u64,
    pub name: [u8; 32],
    pub local_sockaddr: SocketStorage,
    pub remote_sockaddr: SocketStorage,
    pub transports: ucp_transports_t,
    pub user_data: *mut c_void,
}

#[repr(C)]
pub struct ucp_ep_evaluate_perf_param_t {
    pub field_mask: u64,
    pub message_size: usize,
}

#[repr(C)]
pub struct ucp_ep_evaluate_perf_attr_t {
    pub field_mask: u64,
    pub estimated_time: f64,
}

/// The handler that gets endpoints has the same layout.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_conn_handler_t {
    pub cb: Option<unsafe extern "C" fn(*const c_void, *mut c_void)>,
    pub arg: *mut c_void,
}

#[repr(C)]
pub struct ucp_listener_params_t {
    pub field_mask: u64,
    pub sockaddr: ucs_sock_addr_t,
    pub accept_handler: ucp_listener_conn_handler_t,
    pub conn_handler: ucp_listener_conn_handler_t,
}

#[repr(C)]
pub struct ucp_listener_attr_t {
    pub field_mask: u64,
    pub sockaddr: SocketStorage,
}

#[repr(C)]
pub struct ucp_conn_request_attr_t {
    pub field_mask: u64,
    pub client_address: SocketStorage,
    pub client_id: u64,
}

#[repr(C)]
pub struct ucp_mem_map_params_t {
    pub field_mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub flags: u32,
    pub prot: u32,
    pub memory_type: u32,
    pub exported_memh_buffer: *const c_void,
}

#[repr(C)]
pub struct ucp_mem_attr_t {
    pub field_mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub mem_type: u32,
}

#[repr(C)]
pub struct ucp_memh_pack_params_t {
    pub field_mask: u64,
    pub flags: u64,
}

#[repr(C)]
pub struct ucp_dt_iov_t {
    pub buffer: *mut u8,
    pub length: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_generic_dt_ops_t {
    pub start_pack: unsafe extern "C" fn(*mut c_void, *const u8, usize) -> *mut c_void,
    pub start_unpack: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut c_void,
    pub packed_size: unsafe extern "C" fn(*mut c_void) -> usize,
    pub pack: unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize) -> usize,
    pub unpack: unsafe extern "C" fn(*mut c_void, usize, *const u8, usize) -> i8,
    pub finish: unsafe extern "C" fn(*mut c_void),
}

#[repr(C)]
pub struct ucp_datatype_attr_t {
    pub field_mask: u64,
    pub packed_size: usize,
    pub buffer: *const u8,
    pub count: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_tag_recv_info_t {
    pub sender_tag: u64,
    pub length: usize,
}

#[repr(C)]
pub struct ucp_request_param_t {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub request: *mut c_void,
    pub cb: Function,
    pub datatype: u64,
    pub user_data: *mut c_void,
    pub reply_buffer: *mut u8,
    pub memory_type: u32,
    pub recv_info: *mut c_void,
    pub memh: *const c_void,
}

#[repr(C)]
pub struct ucp_request_attr_t {
    pub field_mask: u64,
    pub debug_string: *mut u8,
    pub debug_string_size: usize,
    pub status: i8,
    pub mem_type: u32,
}

#[repr(C)]
pub struct ucp_am_recv_param_t {
    pub recv_attr: u64,
    pub reply_ep: *const c_void,
}

pub type ucp_am_recv_callback_t =
    unsafe extern "C" fn(*mut c_void, *const u8, usize, *mut u8, usize, *const ucp_am_recv_param_t) -> i8;
pub type ucp_am_callback_t = unsafe extern "C" fn(*mut c_void, *mut u8, usize, *const c_void, u32) -> i8;

#[repr(C)]
pub struct ucp_am_handler_param_t {
    pub field_mask: u64,
    pub id: u32,
    pub flags: u32,
    pub cb: Option<ucp_am_recv_callback_t>,
    pub arg: *mut c_void,
}

#[repr(C)]
pub struct ucp_stream_poll_ep_t {
    pub ep: *const c_void,
    pub user_data: *mut c_void,
    pub flags: u32,
    pub reserved: [u8; 16],
}
