//! A reliable connection's queue pair.
#![allow(unsafe_code)]

use std::{ffi::c_int, io, net::Ipv6Addr, ptr, sync::Arc, time::Duration};

use super::{
    Request,
    abi::*,
    device::{Owned, name_the_limit},
    library::checked,
    queues::{Queues, with_receives},
};

/// Verbs has no query for the inline limit, so these are tried in turn. The first fills four cache lines of a send
/// queue on common adapters.
const INLINE_SIZES: [u32; 4] = [220, 92, 44, 0];
/// mlx5 grants more than it is asked for, but a longer request would not fit its BlueFlame buffer of 256 bytes.
pub const MAX_INLINE: usize = 236;
/// The transport's retry count. It is not the maximum of 7, which Soft-RoCE treats as infinite.
const RETRIES: u8 = 6;
/// The receiver-not-ready (RNR) timer, 0.04 ms. Flow control keeps a buffer for every send, so it should never run.
const RNR_TIMER: u8 = 4;
const RNR_FOR_EVER: u8 = 7;

pub struct QueuePair {
    /// How many work requests may be outstanding.
    pub depth: usize,
    /// The most bytes that one can carry inline.
    pub inline_limit: usize,
    /// Whether inline bytes may come from two runs.
    pub can_gather: bool,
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

impl QueuePair {
    pub fn new(queues: &Arc<Queues>, depth: usize, port: u8, pkey_slot: u16) -> io::Result<Self> {
        let (device, library) = (&queues.device, queues.device.library);
        let depth = depth.min(device.limits.max_qp_wr as usize);
        let can_gather = device.limits.max_sge >= 2;
        let create = |inline| {
            let mut wanted = ibv_qp_init_attr::default();
            (wanted.send_cq, wanted.recv_cq) = (queues.completions.get(), queues.completions.get());
            match &queues.shared {
                Some(shared) => wanted.srq = shared.get(),
                None => (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (queues.own_receives() as u32, 1),
            }
            (wanted.qp_type, wanted.cap.max_send_wr) = (IBV_QPT_RC, depth as u32);
            wanted.cap.max_send_sge = 1 + u32::from(can_gather);
            wanted.cap.max_inline_data = inline;
            // SAFETY: the pair holds the queues, which hold the device.
            let object = unsafe {
                Owned::new((library.ibv_create_qp)(device.domain.get(), &mut wanted), library.ibv_destroy_qp)
            };
            object.map(|object| (object, MAX_INLINE.min(wanted.cap.max_inline_data as usize)))
        };
        let [largest, others @ ..] = INLINE_SIZES;
        let created =
            others.into_iter().fold(create(largest), |made, inline| made.or_else(|_| create(inline)));
        let (object, inline_limit) = created.map_err(name_the_limit)?;
        let pair = Self { depth, inline_limit, can_gather, port, object, queues: queues.clone() };
        pair.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, |wanted| {
            (wanted.pkey_index, wanted.port_num) = (pkey_slot, port);
            wanted.qp_access_flags = IBV_ACCESS_REMOTE_READ
                | IBV_ACCESS_REMOTE_WRITE
                | if device.has_atomics() { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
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
        let post = self.queues.device.operations().post_send;
        // SAFETY: the chain lives through the call, and the caller keeps the requests' memory valid.
        checked(unsafe { post(self.object.get(), Request::link(chain), &mut ptr::null_mut()) })
    }

    /// As [`Queues::receive`], for a pair that has a receive queue of its own.
    ///
    /// # Safety
    /// Nothing else may use a buffer until its completion has been polled, or the pair is gone.
    pub unsafe fn receive(
        &self,
        buffers: impl Iterator<Item = (u64, (u64, u32))>,
        len: u32,
    ) -> io::Result<()> {
        let post = self.queues.device.operations().post_recv;
        // SAFETY: the chain lives through the call, and the caller leaves the buffers to the adapter.
        with_receives(buffers, len, |first| unsafe { post(self.object.get(), first, &mut ptr::null_mut()) })
    }
}
