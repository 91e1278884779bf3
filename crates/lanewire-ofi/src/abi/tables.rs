//! Tables of functions. Each begins with its size, which tells a newer libfabric where it ends.

/// The address of an `extern "C"` function with the signature that the manual gives for its place.
pub type Function = *const ();

#[repr(C)]
pub struct fi_ops {
    pub size: usize,
    pub close: Function,
    pub bind: Function,
    pub control: Function,
    pub ops_open: Function,
}

#[repr(C)]
pub struct fi_ops_fabric {
    pub size: usize,
    pub domain: Function,
    pub passive_ep: Function,
    pub eq_open: Function,
    pub wait_open: Function,
    pub trywait: Function,
}

#[repr(C)]
pub struct fi_ops_domain {
    pub size: usize,
    pub av_open: Function,
    pub cq_open: Function,
    pub endpoint: Function,
    pub scalable_ep: Function,
    pub cntr_open: Function,
    pub poll_open: Function,
    pub stx_ctx: Function,
    pub srx_ctx: Function,
    pub query_atomic: Function,
    pub query_collective: Function,
}

#[repr(C)]
pub struct fi_ops_mr {
    pub size: usize,
    pub reg: Function,
    pub regv: Function,
    pub regattr: Function,
}

#[repr(C)]
pub struct fi_ops_av {
    pub size: usize,
    pub insert: Function,
    pub insertsvc: Function,
    pub insertsym: Function,
    pub remove: Function,
    pub lookup: Function,
    pub straddr: Function,
}

#[repr(C)]
pub struct fi_ops_eq {
    pub size: usize,
    pub read: Function,
    pub readerr: Function,
    pub write: Function,
    pub sread: Function,
    pub strerror: Function,
}

#[repr(C)]
pub struct fi_ops_cq {
    pub size: usize,
    pub read: Function,
    pub readfrom: Function,
    pub readerr: Function,
    pub sread: Function,
    pub sreadfrom: Function,
    pub signal: Function,
    pub strerror: Function,
}

#[repr(C)]
pub struct fi_ops_cntr {
    pub size: usize,
    pub read: Function,
    pub readerr: Function,
    pub add: Function,
    pub set: Function,
    pub wait: Function,
    pub adderr: Function,
    pub seterr: Function,
}

#[repr(C)]
pub struct fi_ops_ep {
    pub size: usize,
    pub cancel: Function,
    pub getopt: Function,
    pub setopt: Function,
    pub tx_ctx: Function,
    pub rx_ctx: Function,
    pub rx_size_left: Function,
    pub tx_size_left: Function,
}

#[repr(C)]
pub struct fi_ops_cm {
    pub size: usize,
    pub setname: Function,
    pub getname: Function,
    pub getpeer: Function,
    pub connect: Function,
    pub listen: Function,
    pub accept: Function,
    pub reject: Function,
    pub shutdown: Function,
    pub join: Function,
}

#[repr(C)]
pub struct fi_ops_msg {
    pub size: usize,
    pub recv: Function,
    pub recvv: Function,
    pub recvmsg: Function,
    pub send: Function,
    pub sendv: Function,
    pub sendmsg: Function,
    pub inject: Function,
    pub senddata: Function,
    pub injectdata: Function,
}

#[repr(C)]
pub struct fi_ops_tagged {
    pub size: usize,
    pub recv: Function,
    pub recvv: Function,
    pub recvmsg: Function,
    pub send: Function,
    pub sendv: Function,
    pub sendmsg: Function,
    pub inject: Function,
    pub senddata: Function,
    pub injectdata: Function,
}

#[repr(C)]
pub struct fi_ops_rma {
    pub size: usize,
    pub read: Function,
    pub readv: Function,
    pub readmsg: Function,
    pub write: Function,
    pub writev: Function,
    pub writemsg: Function,
    pub inject: Function,
    pub writedata: Function,
    pub injectdata: Function,
}

#[repr(C)]
pub struct fi_ops_atomic {
    pub size: usize,
    pub write: Function,
    pub writev: Function,
    pub writemsg: Function,
    pub inject: Function,
    pub readwrite: Function,
    pub readwritev: Function,
    pub readwritemsg: Function,
    pub compwrite: Function,
    pub compwritev: Function,
    pub compwritemsg: Function,
    pub writevalid: Function,
    pub readwritevalid: Function,
    pub compwritevalid: Function,
}

#[repr(C)]
pub struct fi_ops_collective {
    pub size: usize,
    pub barrier: Function,
    pub broadcast: Function,
    pub alltoall: Function,
    pub allreduce: Function,
    pub allgather: Function,
    pub reduce_scatter: Function,
    pub reduce: Function,
    pub scatter: Function,
    pub gather: Function,
    pub msg: Function,
    pub barrier2: Function,
}
