/* Checks the stand-in's own strictness, as a program that links with it. The devices are `a` and `b`. */
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <string.h>

void stand_in_set(const char *device, const char *name, long value);
long stand_in_count(const char *device, const char *name);
void stand_in_reset(const char *device, _Bool is_removed);

enum { DEPTH = 4, REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

static struct side {
    uint64_t words[1024];
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct ibv_qp *qp;
    uint16_t lid;
} a = {.lid = 1}, b = {.lid = 2};

static void open_side(struct side *side, const char *name) {
    struct ibv_device **list = ibv_get_device_list(NULL), **device = list;
    while (strcmp(ibv_get_device_name(*device), name)) device++;
    side->context = ibv_open_device(*device);
    ibv_free_device_list(list);
    fcntl(side->context->async_fd, F_SETFL, O_NONBLOCK);
    side->pd = ibv_alloc_pd(side->context);
    side->channel = ibv_create_comp_channel(side->context);
    side->cq = ibv_create_cq(side->context, 64, NULL, side->channel, 0);
    side->mr = ibv_reg_mr(side->pd, side->words, sizeof side->words, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE);
    side->qp = NULL;
}

/* Gives both sides a new queue pair, and leaves the old ones as they are. */
static void connect_sides(enum ibv_mtu mtu) {
    struct side *sides[] = {&a, &b};
    for (int at = 0; at < 2; at++) {
        struct side *side = sides[at];
        side->qp = ibv_create_qp(side->pd, &(struct ibv_qp_init_attr){NULL, side->cq, side->cq, NULL, {DEPTH, DEPTH, 1, 1, 16}, IBV_QPT_RC});
    }
    for (int at = 0; at < 2; at++) {
        struct ibv_qp *qp = sides[at]->qp;
        struct side *peer = sides[!at];
        struct ibv_qp_attr attr = {
            .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = REMOTE, .path_mtu = mtu, .dest_qp_num = peer->qp->qp_num,
            .ah_attr = {.dlid = peer->lid, .port_num = 1}, .max_rd_atomic = 4, .max_dest_rd_atomic = 4, .timeout = 14, .rnr_retry = 7,
        };
        assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
        attr.qp_state = IBV_QPS_RTR;
        assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
        attr.qp_state = IBV_QPS_RTS;
        assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                                             IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT));
    }
}

#define ENTRY(side, len) (&(struct ibv_sge){(uintptr_t)(side).words, len, (side).mr->lkey})
#define REQUEST(side, len, code, ...) (&(struct ibv_send_wr){.sg_list = ENTRY(side, len), .num_sge = 1, .opcode = IBV_WR_##code, __VA_ARGS__})
#define POST(side, ...) ibv_post_send((side).qp, REQUEST(side, __VA_ARGS__), &(struct ibv_send_wr *){0})
#define DO(side, ...) (assert(!POST(side, __VA_ARGS__, .send_flags = IBV_SEND_SIGNALED)), next(&(side)).status)
#define RECEIVE(side) assert(!ibv_post_recv((side).qp, &(struct ibv_recv_wr){.sg_list = ENTRY(side, 8), .num_sge = 1}, &(struct ibv_recv_wr *){0}))
#define AT_B .wr.rdma = {(uintptr_t)b.words, b.mr->rkey}

static struct ibv_wc next(struct side *side) {
    struct ibv_wc wc;
    while (!ibv_poll_cq(side->cq, 1, &wc)) {}
    return wc;
}

static int is_idle(struct side *side) { return !ibv_poll_cq(side->cq, 1, &(struct ibv_wc){0}); }
static int is_readable(int fd) { return poll(&(struct pollfd){fd, POLLIN}, 1, 0); }

static int next_event(struct side *side) {
    struct ibv_async_event event;
    if (ibv_get_async_event(side->context, &event)) return -errno;
    ibv_ack_async_event(&event);
    return event.event_type;
}

static void a_send_without_a_receive_blocks_its_queue(void) {
    connect_sides(IBV_MTU_4096);
    assert(!POST(a, 8, SEND_WITH_IMM, .imm_data = 7) && !POST(a, 8, RDMA_WRITE, AT_B, .send_flags = IBV_SEND_SIGNALED));
    assert(is_idle(&a) && stand_in_count("a", "rnr_stalls") == 1);
    RECEIVE(b);
    assert(next(&b).imm_data == 7 && next(&a).opcode == IBV_WC_RDMA_WRITE && is_idle(&a));
    assert(POST(a, 17, SEND, .send_flags = IBV_SEND_INLINE) == EINVAL);
    for (int count = 0; count < DEPTH; count++) assert(!POST(a, 8, RDMA_WRITE, AT_B));
    assert(POST(a, 8, RDMA_WRITE, AT_B) == ENOMEM);
}

static void only_a_fence_orders_a_write_behind_a_read(void) {
    for (int fence = 0; fence < 2; fence++) {
        connect_sides(IBV_MTU_4096);
        a.words[0] = 1, b.words[0] = 2;
        struct ibv_send_wr *write = REQUEST(a, 8, RDMA_WRITE, AT_B, .send_flags = fence * IBV_SEND_FENCE);
        assert(!DO(a, 8, RDMA_READ, AT_B, .next = write) && b.words[0] == 1u + fence);
    }
}

static void atomics_return_the_old_value(void) {
    uintptr_t word = (uintptr_t)b.words;
    b.words[0] = 5;
    assert(!DO(a, 8, ATOMIC_FETCH_AND_ADD, .wr.atomic = {word, 3, 0, b.mr->rkey}) && a.words[0] == 5);
    assert(!DO(a, 8, ATOMIC_CMP_AND_SWP, .wr.atomic = {word, 5, 1, b.mr->rkey}) && a.words[0] == 8 && b.words[0] == 8);
    assert(!DO(a, 8, ATOMIC_CMP_AND_SWP, .wr.atomic = {word, 8, 1, b.mr->rkey}) && a.words[0] == 8 && b.words[0] == 1);
    assert(DO(a, 8, ATOMIC_FETCH_AND_ADD, .wr.atomic = {word + 4, 3, 0, b.mr->rkey}) == IBV_WC_REM_INV_REQ_ERR);
    assert(next_event(&b) == IBV_EVENT_QP_REQ_ERR);
}

static void a_window_gives_only_its_bytes_and_only_while_it_is_bound(void) {
    enum { BEYOND, WRITTEN, INVALIDATED, INVALIDATED_BY_PEER, OTHER_PAIR, OLD_KEY, WAYS };
    for (int way = 0; way < WAYS; way++) {
        connect_sides(IBV_MTU_4096);
        struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
        uint32_t key = ibv_inc_rkey(mw->rkey);
        b.words[3] = 40 + way;
        assert(!DO(b, 0, BIND_MW, .bind_mw = {mw, key, {b.mr, (uintptr_t)&b.words[3], 8, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED}}));
        assert(!DO(a, 8, RDMA_READ, .wr.rdma = {0, key}) && a.words[0] == 40u + way);
        if (way == BEYOND) assert(ibv_dereg_mr(b.mr) == EBUSY);
        if (way == INVALIDATED) assert(!DO(b, 0, LOCAL_INV, .invalidate_rkey = key));
        if (way == INVALIDATED_BY_PEER) {
            RECEIVE(b);
            assert(!DO(a, 8, SEND_WITH_INV, .invalidate_rkey = key) && next(&b).invalidated_rkey == key);
        }
        if (way == OTHER_PAIR) connect_sides(IBV_MTU_4096);
        if (way == WRITTEN) assert(DO(a, 8, RDMA_WRITE, .wr.rdma = {0, key}) == IBV_WC_REM_ACCESS_ERR);
        else assert(DO(a, 8, RDMA_READ, .wr.rdma = {way == BEYOND, way == OLD_KEY ? mw->rkey : key}) == IBV_WC_REM_ACCESS_ERR);
        assert(DO(a, 8, RDMA_WRITE, AT_B) == IBV_WC_WR_FLUSH_ERR && next_event(&b) == IBV_EVENT_QP_ACCESS_ERR);
        assert(!ibv_dealloc_mw(mw) && !stand_in_count("b", "bound_windows"));
    }
}

static void a_narrow_path_drops_only_long_packets(void) {
    stand_in_set("b", "largest_packet", 1024);
    connect_sides(IBV_MTU_4096);
    assert(!DO(a, 1024, RDMA_WRITE, AT_B) && DO(a, 1025, RDMA_WRITE, AT_B) == IBV_WC_RETRY_EXC_ERR);
    connect_sides(IBV_MTU_1024);
    assert(!DO(a, 8192, RDMA_WRITE, AT_B));
}

static void a_reset_context_stays_dead(void) {
    assert(!is_readable(b.context->async_fd) && next_event(&b) == -EAGAIN);
    stand_in_reset("b", 0);
    assert(is_readable(b.context->async_fd) && next_event(&b) == IBV_EVENT_DEVICE_FATAL && !is_readable(b.context->async_fd));
    assert(!POST(b, 8, SEND, .send_flags = IBV_SEND_SIGNALED) && DO(a, 8, RDMA_WRITE, AT_B) == IBV_WC_RETRY_EXC_ERR);
    assert(is_idle(&b) && !ibv_alloc_pd(b.context));
    open_side(&b, "b");
    connect_sides(IBV_MTU_1024);
    assert(!DO(a, 8, RDMA_WRITE, AT_B));
    stand_in_reset("b", 1);
    assert(next_event(&b) == IBV_EVENT_DEVICE_FATAL && next_event(&b) == -EIO && is_readable(b.channel->fd));
}

int main(void) {
    assert(!ibv_fork_init());
    open_side(&a, "a"), open_side(&b, "b");
    a_send_without_a_receive_blocks_its_queue();
    only_a_fence_orders_a_write_behind_a_read();
    atomics_return_the_old_value();
    a_window_gives_only_its_bytes_and_only_while_it_is_bound();
    a_narrow_path_drops_only_long_packets();
    a_reset_context_stays_dead();
    assert(stand_in_count("a", "misuses") == 2 && stand_in_count("b", "misuses") == 1);
    assert(!stand_in_count("a", "opens_before_fork_init"));
}
