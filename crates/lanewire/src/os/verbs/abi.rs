//! The parts of `<infiniband/verbs.h>` that are used, under their C names. A test compares them with the header.
//!
//! Objects that libibverbs allocates are declared only up to the last field that is read.
#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

constants! {
    IBV_PORT_ACTIVE = 4, IBV_QPF_GRH_REQUIRED = 1, IBV_QPT_RC = 2,
    IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4,
    IBV_ACCESS_REMOTE_ATOMIC = 8, IBV_ACCESS_MW_BIND = 16, IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
    IBV_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23, IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24, IBV_MW_TYPE_2 = 2,
    IBV_ATOMIC_NONE = 0, IBV_EVENT_CQ_ERR = 0, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_SRQ_ERR = 14,
    IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
    IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
    IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9, IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12, IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
    IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16, IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    IBV_QP_DEST_QPN = 1 << 20,
    IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_RDMA_READ = 4, IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6, IBV_WR_LOCAL_INV = 7, IBV_WR_BIND_MW = 8,
    IBV_SEND_FENCE = 1, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8,
    IBV_WC_SUCCESS = 0, IBV_WC_LOC_PROT_ERR = 4, IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_MW_BIND_ERR = 6,
    IBV_WC_REM_INV_REQ_ERR = 9, IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_REM_OP_ERR = 11, IBV_WC_RETRY_EXC_ERR = 12,
}

#[repr(C)]
pub struct ibv_context {
    pub device: *mut c_void,
    pub ops: ibv_context_ops,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
}

/// The header's inline functions call the driver through this table, so the library has no symbols for them.
#[repr(C)]
pub struct ibv_context_ops {
    _first: [usize; 7],
    pub alloc_mw: Option<unsafe extern "C" fn(*mut c_void, u32) -> *mut ibv_mw>,
    _bind_mw: usize,
    pub dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
    _create_cq: usize,
    pub poll_cq: unsafe extern "C" fn(*mut c_void, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut c_void, c_int) -> c_int,
    _second: [usize; 7],
    pub post_srq_recv: unsafe extern "C" fn(*mut c_void, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    _third: [usize; 4],
    pub post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    _last: [usize; 5],
}

#[repr(C)]
pub struct ibv_comp_channel {
    _context: usize,
    pub fd: c_int,
}

#[repr(C)]
pub struct ibv_mr {
    _first: [usize; 4],
    _handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct ibv_mw {
    _first: [usize; 2],
    pub rkey: u32,
}

#[repr(C)]
pub struct ibv_qp {
    _first: [usize; 6],
    _handle: u32,
    pub qp_num: u32,
}

/// Declares C structures that this side allocates. Each starts as zeros, as libibverbs expects.
macro_rules! plain_data {
    ($($structure:item)*) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        $structure
    )*};
}

plain_data! {
    pub struct ibv_device_attr {
        _first: [u64; 13],
        _hw_ver: u32,
        _max_qp: c_int,
        pub max_qp_wr: c_int,
        pub device_cap_flags: u32,
        pub max_sge: c_int,
        _second: [c_int; 2],
        pub max_cqe: c_int,
        _third: [c_int; 2],
        pub max_qp_rd_atom: c_int,
        _fourth: [c_int; 2],
        pub max_qp_init_rd_atom: c_int,
        _max_ee_init_rd_atom: c_int,
        pub atomic_cap: u32,
        _fifth: [c_int; 11],
        pub max_srq: c_int,
        pub max_srq_wr: c_int,
        _last: [c_int; 2],
    }

    pub struct ibv_port_attr {
        pub state: u32,
        _max_mtu: u32,
        pub active_mtu: u32,
        _first: [u32; 2],
        pub max_msg_sz: u32,
        _second: [u32; 2],
        _pkey_tbl_len: u16,
        pub lid: u16,
        _third: [u8; 11],
        pub flags: u8,
        /// Later releases have added fields.
        _room: [u32; 8],
    }

    pub struct ibv_wc {
        pub wr_id: u64,
        pub status: u32,
        _opcode: u32,
        pub vendor_err: u32,
        pub byte_len: u32,
        _imm_data: u32,
        pub qp_num: u32,
        _last: [u32; 4],
    }

    pub struct ibv_srq_init_attr {
        _srq_context: usize,
        pub attr: ibv_srq_attr,
    }

    pub struct ibv_srq_attr {
        pub max_wr: u32,
        pub max_sge: u32,
        _srq_limit: u32,
    }

    pub struct ibv_qp_cap {
        pub max_send_wr: u32,
        pub max_recv_wr: u32,
        pub max_send_sge: u32,
        pub max_recv_sge: u32,
        pub max_inline_data: u32,
    }

    pub struct ibv_qp_init_attr {
        _qp_context: usize,
        pub send_cq: *mut c_void,
        pub recv_cq: *mut c_void,
        pub srq: *mut c_void,
        pub cap: ibv_qp_cap,
        pub qp_type: u32,
        _sq_sig_all: c_int,
    }

    #[repr(align(8))]
    pub struct ibv_global_route {
        pub dgid: [u8; 16],
        _flow_label: u32,
        pub sgid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
    }

    pub struct ibv_ah_attr {
        pub grh: ibv_global_route,
        pub dlid: u16,
        pub sl: u8,
        _first: [u8; 2],
        pub is_global: u8,
        pub port_num: u8,
    }

    pub struct ibv_qp_attr {
        pub qp_state: u32,
        _cur_qp_state: u32,
        pub path_mtu: u32,
        _first: [u32; 2],
        pub rq_psn: u32,
        pub sq_psn: u32,
        pub dest_qp_num: u32,
        pub qp_access_flags: u32,
        _cap: ibv_qp_cap,
        pub ah_attr: ibv_ah_attr,
        _alt_ah_attr: ibv_ah_attr,
        pub pkey_index: u16,
        _second: [u8; 4],
        pub max_rd_atomic: u8,
        pub max_dest_rd_atomic: u8,
        pub min_rnr_timer: u8,
        pub port_num: u8,
        pub timeout: u8,
        pub retry_cnt: u8,
        pub rnr_retry: u8,
        _last: [u8; 7],
    }

    pub struct ibv_sge {
        pub addr: u64,
        pub length: u32,
        pub lkey: u32,
    }

    pub struct ibv_send_wr {
        pub wr_id: u64,
        pub next: *mut ibv_send_wr,
        pub sg_list: *mut ibv_sge,
        pub num_sge: c_int,
        pub opcode: u32,
        pub send_flags: u32,
        pub invalidate_rkey: u32,
        pub wr: remote_side,
        _qp_type: u64,
        pub bind_mw: bind_mw,
    }

    pub struct rdma {
        pub remote_addr: u64,
        pub rkey: u32,
    }

    pub struct atomic {
        pub remote_addr: u64,
        pub compare_add: u64,
        pub swap: u64,
        pub rkey: u32,
    }

    pub struct bind_mw {
        pub mw: *mut ibv_mw,
        pub rkey: u32,
        pub bind_info: ibv_mw_bind_info,
    }

    pub struct ibv_mw_bind_info {
        pub mr: *mut ibv_mr,
        pub addr: u64,
        pub length: u64,
        pub mw_access_flags: u32,
    }

    pub struct ibv_async_event {
        _element: usize,
        pub event_type: u32,
    }

    pub struct ibv_recv_wr {
        pub wr_id: u64,
        pub next: *mut ibv_recv_wr,
        pub sg_list: *mut ibv_sge,
        pub num_sge: c_int,
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union remote_side {
    pub rdma: rdma,
    pub atomic: atomic,
}

impl Default for remote_side {
    fn default() -> Self {
        Self { atomic: atomic::default() }
    }
}
