//! A reliable connection's queue pair.
#![allow(unsafe_code)]

use std::{ffi::c_int, io, net::Ipv6Addr, ptr, sync::Arc, time::Duration};

use super::{
    abi::*,
    device::{Owned, name_the_limit},
    library::checked,
    queues::Queues,
};

/// Verbs has no query for the inline limit, so these are tried in turn. The first fills four cache lines of a send
/// queue on common adapters.
const INLINE_SIZES: [u32; 4] = [220, 92, 44, 0];
/// The transport's retry count. It is not the maximum of 7, which Soft-RoCE treats as infinite.
const RETRIES: u8 = 6;
/// The receiver-not-ready (RNR) timer, 0.64 ms. A peer without receive buffers is busy or stopped, so the
/// adapter retries without limit.
const RNR_TIMER: u8 = 12;
const RNR_FOR_EVER: u8 = 7;

pub struct QueuePair {
    /// How many work requests may be outstanding.
    pub depth: usize,
    /// The most bytes that one can carry inline.
    pub inline_limit: usize,
    port: u8,
    object: Owned<ibv_qp>,
    queues: Arc<Queues>,
}

/// The address of the peer's queue pair, and the parameters that both ends have agreed on.
pub struct Route {
    pub pair: u32,
    pub lid: u16,
    /// The index of this end's GID, and the other end's GID, if packets need a global route header.
    pub gids: Option<(u8, Ipv6Addr)>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub mtu: u8,
    /// The first packet sequence number (PSN) of each direction.
    pub first_sent: u32,
    pub first_received: u32,
    pub reads_issued: u8,
    pub reads_answered: u8,
    /// About how long the adapter keeps trying without an answer.
    pub silence_limit: Duration,
}

/// The opcode of a work request.
#[derive(Clone, Copy)]
pub enum Verb {
    /// The bytes are copied into the queue as it is posted, so they need no key.
    SendInline,
    Send,
    /// With the remote address and key.
    Write(u64, u32),
    Read(u64, u32),
}

/// A send work request with its one scatter/gather entry.
pub struct Request(ibv_send_wr, ibv_sge);

// SAFETY: its pointers are set and used within `post`.
unsafe impl Send for Request {}

impl Request {
    #[inline]
    pub fn new(id: u64, verb: Verb, (addr, lkey): (u64, u32), len: usize, is_signalled: bool) -> Self {
        let mut request = ibv_send_wr::default();
        (request.opcode, request.send_flags, request.remote_addr, request.rkey) = match verb {
            Verb::SendInline => (IBV_WR_SEND, IBV_SEND_INLINE, 0, 0),
            Verb::Send => (IBV_WR_SEND, 0, 0, 0),
            Verb::Write(address, key) => (IBV_WR_RDMA_WRITE, 0, address, key),
            Verb::Read(address, key) => (IBV_WR_RDMA_READ, 0, address, key),
        };
        (request.wr_id, request.num_sge) = (id, 1);
        request.send_flags |= if is_signalled { IBV_SEND_SIGNALED } else { 0 };
        Self(request, ibv_sge { addr, length: len as u32, lkey })
    }

    pub fn signal(&mut self) {
        self.0.send_flags |= IBV_SEND_SIGNALED;
    }
}

impl QueuePair {
    pub fn new(queues: &Arc<Queues>, depth: usize, port: u8, pkey_slot: u16) -> io::Result<Self> {
        let (device, library) = (&queues.device, queues.device.library);
        let depth = depth.min(device.limits.max_qp_wr as usize);
        let create = |inline| {
            let mut wanted = ibv_qp_init_attr::default();
            (wanted.send_cq, wanted.recv_cq) = (queues.completions.get(), queues.completions.get());
            (wanted.srq, wanted.qp_type) = (queues.shared.get(), IBV_QPT_RC);
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (depth as u32, 1);
            wanted.cap.max_inline_data = inline;
            // SAFETY: the pair holds the queues, which hold the device.
            let object = unsafe {
                Owned::new((library.ibv_create_qp)(device.domain.get(), &mut wanted), library.ibv_destroy_qp)
            };
            object.map(|object| (object, wanted.cap.max_inline_data as usize))
        };
        let [largest, others @ ..] = INLINE_SIZES;
        let created =
            others.into_iter().fold(create(largest), |made, inline| made.or_else(|_| create(inline)));
        let (object, inline_limit) = created.map_err(name_the_limit)?;
        let pair = Self { depth, inline_limit, port, object, queues: queues.clone() };
        pair.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, |wanted| {
            (wanted.pkey_index, wanted.port_num) = (pkey_slot, port);
            wanted.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        })?;
        Ok(pair)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair exists, and its number never changes.
        unsafe { (*self.object.get()).qp_num }
    }

    /// Moves the queue pair to RTR and then RTS. On RoCE this blocks while the kernel resolves the peer's MAC
    /// address, for up to a second.
    pub fn connect(&self, route: &Route) -> io::Result<()> {
        let to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.enter(IBV_QPS_RTR, to_receive | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, |wanted| {
            (wanted.path_mtu, wanted.dest_qp_num) = (route.mtu.into(), route.pair);
            (wanted.rq_psn, wanted.min_rnr_timer) = (route.first_received, RNR_TIMER);
            wanted.max_dest_rd_atomic = route.reads_answered;
            let path = &mut wanted.ah_attr;
            (path.dlid, path.sl, path.port_num) = (route.lid, route.service_level, self.port);
            if let Some((own, theirs)) = route.gids {
                (path.is_global, path.grh.sgid_index, path.grh.dgid) = (1, own, theirs.octets());
                (path.grh.hop_limit, path.grh.traffic_class) = (64, route.traffic_class);
            }
        })?;
        let to_send = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT;
        self.enter(IBV_QPS_RTS, to_send | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY, |wanted| {
            // Each try waits 4.096 µs times 2 to this power.
            let ticks = route.silence_limit.as_nanos() / 4096 / u128::from(RETRIES + 1);
            wanted.timeout = ticks.clamp(1 << 12, 1 << 20).ilog2() as u8;
            (wanted.sq_psn, wanted.max_rd_atomic) = (route.first_sent, route.reads_issued);
            (wanted.retry_cnt, wanted.rnr_retry) = (RETRIES, RNR_FOR_EVER);
        })
    }

    /// Moves the queue pair to the error state, which flushes its outstanding work requests.
    pub fn stop(&self) -> io::Result<()> {
        self.enter(IBV_QPS_ERR, 0, |_| {})
    }

    fn enter(&self, state: u32, mask: u32, fill: impl FnOnce(&mut ibv_qp_attr)) -> io::Result<()> {
        let (mut wanted, modify) = (ibv_qp_attr::default(), self.queues.device.library.ibv_modify_qp);
        wanted.qp_state = state;
        fill(&mut wanted);
        // SAFETY: the pair exists.
        checked(unsafe { modify(self.object.get(), &mut wanted, (IBV_QP_STATE | mask) as c_int) })
    }

    /// Posts a chain of requests with one doorbell.
    ///
    /// # Safety
    /// Inline bytes must be readable now. The adapter uses all others until it completes the request, the pair is
    /// stopped or their registration is dropped.
    #[inline]
    pub unsafe fn post(&self, chain: &mut [Request]) -> io::Result<()> {
        let mut first = ptr::null_mut();
        for Request(request, entry) in chain.iter_mut().rev() {
            (request.next, request.sg_list) = (first, entry);
            first = request;
        }
        let post = self.queues.device.operations().post_send;
        // SAFETY: the chain lives through the call, and the caller keeps the requests' memory valid.
        checked(unsafe { post(self.object.get(), first, &mut ptr::null_mut()) })
    }
}
