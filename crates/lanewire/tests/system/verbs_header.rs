//! Has the C compiler compare the declarations of libibverbs with its header.

#[path = "../../src/os/verbs/abi.rs"]
#[allow(dead_code, reason = "only the layouts matter here")]
mod abi;

use std::mem::offset_of;

use abi::*;

#[test]
fn the_declarations_agree_with_the_header() {
    let (exact, start, roomy) = ("==", ">=", "<=");
    let layouts = facts! { "struct";
        start ibv_context { device, ops, cmd_fd, async_fd }
        exact ibv_context_ops { alloc_mw, dealloc_mw, poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv }
        start ibv_comp_channel { fd }
        start ibv_mr { lkey, rkey }
        start ibv_mw { rkey }
        exact ibv_mw_bind_info { mr, addr, length, mw_access_flags }
        exact ibv_async_event { event_type }
        start ibv_qp { qp_num }
        exact ibv_device_attr {
            max_qp_wr, device_cap_flags, max_sge, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap, max_srq, max_srq_wr
        }
        roomy ibv_port_attr { state, active_mtu, max_msg_sz, lid, flags }
        exact ibv_wc { wr_id, status, vendor_err, byte_len, qp_num }
        exact ibv_srq_init_attr { attr }
        exact ibv_srq_attr { max_wr, max_sge }
        exact ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        exact ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type }
        exact ibv_global_route { dgid, sgid_index, hop_limit, traffic_class }
        exact ibv_ah_attr { grh, dlid, sl, is_global, port_num }
        exact ibv_qp_attr {
            qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index, max_rd_atomic,
            max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry
        }
        exact ibv_sge { addr, length, lkey }
        exact ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, invalidate_rkey }
        exact ibv_recv_wr { wr_id, next, sg_list, num_sge }
    };
    macro_rules! nested {
        ($($($field:ident).+),*) => {
            [$(format!("offsetof(struct ibv_send_wr, {}) == {}", stringify!($($field).+), offset_of!(ibv_send_wr, $($field).+))),*]
        };
    }
    let in_union = nested! {
        wr.rdma.remote_addr, wr.rdma.rkey, wr.atomic.remote_addr, wr.atomic.compare_add, wr.atomic.swap, wr.atomic.rkey,
        bind_mw.mw, bind_mw.rkey, bind_mw.bind_info
    };
    crate::header::check(
        &[],
        "#include <infiniband/verbs.h>",
        layouts.into_iter().chain(in_union),
        CONSTANTS,
    );
}
