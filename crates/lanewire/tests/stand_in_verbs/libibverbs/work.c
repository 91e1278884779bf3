/* Executes send work requests, in order.
 *
 * A read takes its bytes as late as it may: at the next fence, or when its queue has nothing more to execute. A request
 * that gets no answer, or finds no receive, blocks its queue and is tried again whenever the fabric changes. */
#include "fabric.h"

#include <time.h>

#define NEVER INT64_MAX
enum { MILLISECOND = 1000000, FOR_EVER = 7 };

/* Either a status, or a reason to wait. */
struct outcome { enum ibv_wc_status status; enum wait wait; };
#define ENDS(code) ((struct outcome){.status = IBV_WC_##code})
#define WAITS(reason) ((struct outcome){.wait = reason})

static struct table waiting;
static size_t waiting_count;
static bool has_timer;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000L * MILLISECOND + time.tv_nsec;
}

static struct request *request_at(struct pair *pair, uint64_t at) { return &pair->ring[at % pair->cap.max_send_wr]; }

static enum ibv_wc_opcode kind_of(const struct request *request) {
    switch (request->wr.opcode) {
    case IBV_WR_SEND: case IBV_WR_SEND_WITH_IMM: case IBV_WR_SEND_WITH_INV: return IBV_WC_SEND;
    case IBV_WR_RDMA_WRITE: case IBV_WR_RDMA_WRITE_WITH_IMM: return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP: return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return IBV_WC_FETCH_ADD;
    case IBV_WR_BIND_MW: return IBV_WC_BIND_MW;
    case IBV_WR_LOCAL_INV: return IBV_WC_LOCAL_INV;
    default: return IBV_WC_DRIVER1;
    }
}

static void complete_next(struct pair *pair, enum ibv_wc_status status) {
    struct request *request = request_at(pair, pair->completed++);
    struct ibv_wc wc = {.wr_id = request->wr.wr_id, .status = status, .opcode = kind_of(request), .byte_len = request->len};
    free(request->copy);
    if (status || pair->signals_all || request->wr.send_flags & IBV_SEND_SIGNALED)
        complete(pair->ibv.send_cq, (struct completion){wc, pair, pair->completed}, false);
}

void set_wait(struct pair *pair, enum wait wait) {
    if (wait && !pair->wait) insert(&waiting, pair), waiting_count++;
    if (!wait && pair->wait) EACH(struct pair, other, waiting) if (other == pair) waiting.slots[other_at] = NULL, waiting_count--;
    pair->wait = wait;
}

void enter_error(struct pair *pair) {
    bool is_new = pair->ibv.state != IBV_QPS_ERR;
    struct receives *own = &pair->receives;
    pair->ibv.state = IBV_QPS_ERR;
    set_wait(pair, RUNNING);
    for (pair->executed = pair->posted; pair->completed != pair->posted;) complete_next(pair, IBV_WC_WR_FLUSH_ERR);
    while (own->head != own->tail) {
        struct ibv_wc wc = {.wr_id = own->ring[own->head++ % own->depth].id, .status = IBV_WC_WR_FLUSH_ERR};
        complete(pair->ibv.recv_cq, (struct completion){wc, pair}, false);
    }
    if (is_new && pair->ibv.srq && !is_dead(pair->ibv.context)) raise_event(pair->ibv.context, IBV_EVENT_QP_LAST_WQE_REACHED, pair);
}

/* The queue pair that has the destination's number, in whatever state. */
static struct pair *destination(struct pair *pair) {
    size_t at = pair->attr.dest_qp_num - FIRST_PAIR;
    return pair->target && at < pair->target->pairs.len ? pair->target->pairs.slots[at] : NULL;
}

/* The queue pair that answers a request of this length, if one does. */
static struct pair *responder(struct pair *pair, uint64_t len) {
    struct device *from = device_of(pair->ibv.context), *to = pair->target;
    struct pair *peer = destination(pair);
    if (!peer || is_dead(peer->ibv.context) || (peer->ibv.state != IBV_QPS_RTR && peer->ibv.state != IBV_QPS_RTS)) return NULL;
    if (peer->target != from || destination(peer) != pair || peer->attr.rq_psn != pair->attr.sq_psn) return NULL;
    uint16_t own_key = from->pkeys[pair->attr.pkey_index], their_key = to->pkeys[peer->attr.pkey_index];
    if (!(own_key & 0x7fff) || (own_key ^ their_key) & 0x7fff || !((own_key | their_key) & 0x8000)) return NULL;
    long mtu = 128 << pair->attr.path_mtu, packet = (long)len < mtu ? (long)len : mtu;
    bool passes = from->is.rail == to->is.rail && packet <= from->is.largest_packet && packet <= to->is.largest_packet;
    return passes && from->is_active && to->is_active ? peer : NULL;
}

static bool is_accessible(struct ibv_pd *pd, const struct ibv_sge *list, int count, unsigned access) {
    for (int at = 0; at < count; at++)
        if (list[at].length && !local_bytes(pd, &list[at], access)) return false;
    return true;
}

static void scatter(struct ibv_pd *pd, const struct ibv_sge *list, uint64_t skip, const char *bytes, uint64_t len) {
    for (; len; list++) {
        if (skip >= list->length) { skip -= list->length; continue; }
        uint64_t part = list->length - skip < len ? list->length - skip : len;
        memmove(local_bytes(pd, list, 0) + skip, bytes, part);
        bytes += part, len -= part, skip = 0;
    }
}

/* Copies a request's payload to `target`, or else into a receive. */
static void deliver(struct pair *pair, struct request *request, char *target, struct ibv_pd *pd, struct receive *receive) {
    uint64_t done = 0;
    for (int at = 0; at < request->wr.num_sge; done += request->list[at++].length) {
        uint32_t len = request->list[at].length;
        if (!len) continue;
        char *bytes = request->copy ? request->copy + done : local_bytes(pair->ibv.pd, &request->list[at], 0);
        if (target) memmove(target + done, bytes, len);
        else scatter(pd, receive->list, done, bytes, len);
    }
}

/* A responder that refuses a request enters the error state too. */
static struct outcome refused(struct pair *peer, enum ibv_wc_status status) {
    bool is_access = status == IBV_WC_REM_ACCESS_ERR;
    device_of(peer->ibv.context)->count.access_errors += is_access;
    raise_event(peer->ibv.context, is_access ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR, peer);
    enter_error(peer);
    return (struct outcome){.status = status};
}

static struct outcome fill_receive(struct pair *pair, struct request *request, struct pair *peer, char *target) {
    struct receives *queue = peer->ibv.srq ? &((struct srq *)peer->ibv.srq)->receives : &peer->receives;
    struct ibv_pd *pd = peer->ibv.srq ? peer->ibv.srq->pd : peer->ibv.pd;
    if (queue->head == queue->tail || pair->target->is.paused) return WAITS(NO_RECEIVE);
    struct receive *receive = &queue->ring[queue->head++ % queue->depth];
    enum ibv_wr_opcode opcode = request->wr.opcode;
    bool is_send = kind_of(request) == IBV_WC_SEND;
    struct ibv_wc wc = {
        .wr_id = receive->id, .opcode = is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM, .byte_len = request->len,
        .wc_flags = opcode == IBV_WR_SEND ? 0 : opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM,
        .imm_data = opcode == IBV_WR_SEND ? 0x5a5a5a5a : request->wr.imm_data,
    };
    uint64_t room = 0;
    for (int at = 0; at < receive->count; at++) room += receive->list[at].length;
    if (is_send && request->len > room) wc.status = IBV_WC_LOC_LEN_ERR;
    else if (is_send && !is_accessible(pd, receive->list, receive->count, IBV_ACCESS_LOCAL_WRITE)) wc.status = IBV_WC_LOC_PROT_ERR;
    else if (opcode == IBV_WR_SEND_WITH_INV && !invalidate_window(peer, request->wr.invalidate_rkey)) wc.status = IBV_WC_LOC_ACCESS_ERR;
    else deliver(pair, request, target, pd, receive);
    pair->target->count.receives_used++;
    complete(peer->ibv.recv_cq, (struct completion){wc, peer}, request->wr.send_flags & IBV_SEND_SOLICITED);
    if (!wc.status) return ENDS(SUCCESS);
    enter_error(peer);
    return wc.status == IBV_WC_LOC_LEN_ERR ? ENDS(REM_INV_REQ_ERR) : ENDS(REM_OP_ERR);
}

static struct outcome apply_atomic(struct pair *pair, struct request *request, struct pair *peer) {
    const struct ibv_send_wr *wr = &request->wr;
    if (wr->wr.atomic.remote_addr % 8 || !pair->target->is.atomic_cap) return refused(peer, IBV_WC_REM_INV_REQ_ERR);
    uint64_t *word = (uint64_t *)remote_bytes(peer, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC);
    if (!word) return refused(peer, IBV_WC_REM_ACCESS_ERR);
    uint64_t old = wr->wr.atomic.compare_add;
    if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) old = __atomic_fetch_add(word, old, __ATOMIC_SEQ_CST);
    else __atomic_compare_exchange_n(word, &old, wr->wr.atomic.swap, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    scatter(pair->ibv.pd, request->list, 0, (char *)&old, 8);
    return ENDS(SUCCESS);
}

/* Does all of a request, except that a read is only checked. */
static struct outcome execute(struct pair *pair, struct request *request) {
    struct device *device = device_of(pair->ibv.context);
    const struct ibv_send_wr *wr = &request->wr;
    enum ibv_wc_opcode kind = kind_of(request);
    if (device->is.held) return WAITS(HELD);
    if (kind == IBV_WC_BIND_MW && device->is.failing_binds) return (struct outcome){.status = device->is.failing_binds};
    if (kind == IBV_WC_BIND_MW) return bind_window(pair, request) ? ENDS(SUCCESS) : ENDS(MW_BIND_ERR);
    if (kind == IBV_WC_LOCAL_INV) return invalidate_window(pair, wr->invalidate_rkey) ? ENDS(SUCCESS) : ENDS(MW_BIND_ERR);
    bool fetches = kind != IBV_WC_SEND && kind != IBV_WC_RDMA_WRITE, is_atomic = fetches && kind != IBV_WC_RDMA_READ;
    if (request->len > (uint64_t)device->is.max_msg_sz || (is_atomic && request->len != 8)) return ENDS(LOC_LEN_ERR);
    if (fetches && !pair->attr.max_rd_atomic) return ENDS(LOC_QP_OP_ERR);
    if (!request->copy && !is_accessible(pair->ibv.pd, request->list, wr->num_sge, fetches ? IBV_ACCESS_LOCAL_WRITE : 0))
        return ENDS(LOC_PROT_ERR);
    struct pair *peer = responder(pair, request->len);
    if (!peer) return WAITS(NO_ANSWER);
    enum ibv_mtu own_mtu = pair->attr.path_mtu, their_mtu = peer->attr.path_mtu;
    if (own_mtu != their_mtu && request->len > 128u << (own_mtu < their_mtu ? own_mtu : their_mtu)) return refused(peer, IBV_WC_REM_INV_REQ_ERR);
    if (fetches && pair->attr.max_rd_atomic > peer->attr.max_dest_rd_atomic) return refused(peer, IBV_WC_REM_INV_REQ_ERR);
    if (kind == IBV_WC_SEND) return fill_receive(pair, request, peer, NULL);
    unsigned access = is_atomic ? IBV_ACCESS_REMOTE_ATOMIC : fetches ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (!(peer->attr.qp_access_flags & access)) return refused(peer, IBV_WC_REM_ACCESS_ERR);
    if (is_atomic) return apply_atomic(pair, request, peer);
    /* The key of an empty read or write is not checked. */
    char *bytes = remote_bytes(peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, request->len, access);
    if (!bytes && request->len) return refused(peer, IBV_WC_REM_ACCESS_ERR);
    if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) return fill_receive(pair, request, peer, bytes);
    if (!fetches) deliver(pair, request, bytes, NULL, NULL);
    return ENDS(SUCCESS);
}

static void fail_next(struct pair *pair, enum ibv_wc_status status) {
    if (pair->ibv.state == IBV_QPS_ERR) return;
    complete_next(pair, status);
    enter_error(pair);
}

/* Completes what has been executed, and gives the reads their bytes. */
static void settle(struct pair *pair) {
    while (pair->completed != pair->executed) {
        struct request *request = request_at(pair, pair->completed);
        if (request->wr.opcode == IBV_WR_RDMA_READ && request->len) {
            struct pair *peer = destination(pair);
            char *bytes = remote_bytes(peer, request->wr.wr.rdma.rkey, request->wr.wr.rdma.remote_addr, request->len, 0);
            if (!bytes) return fail_next(pair, refused(peer, IBV_WC_REM_ACCESS_ERR).status);
            scatter(pair->ibv.pd, request->list, 0, bytes, request->len);
        }
        complete_next(pair, IBV_WC_SUCCESS);
    }
}

/* How long a request waits. A peer that is still connecting gets the real time, so that a busy machine fails no test. */
static int64_t patience(struct pair *pair, enum wait wait) {
    long retry_ms = device_of(pair->ibv.context)->is.retry_ms;
    struct pair *peer = destination(pair);
    if (wait == HELD || (wait == NO_RECEIVE ? pair->attr.rnr_retry == FOR_EVER : !pair->attr.timeout)) return NEVER;
    if (retry_ms >= 0 && !(peer && peer->ibv.state < IBV_QPS_RTR)) return retry_ms * MILLISECOND;
    return (4096L << pair->attr.timeout) * (pair->attr.retry_cnt + 1);
}

/* Runs while any request has a deadline. */
static void *timer(void *unused) {
    for (bool is_needed = true; is_needed;) {
        usleep(2000);
        LOCKED;
        resume_all();
        is_needed = false;
        EACH(struct pair, pair, waiting) is_needed |= pair->deadline != NEVER;
        has_timer = is_needed;
    }
    return NULL;
}

/* Returns an error once the wait has lasted too long. */
static enum ibv_wc_status keep_waiting(struct pair *pair, enum wait wait) {
    struct device *device = device_of(pair->ibv.context);
    if (pair->wait != wait) {
        int64_t limit = patience(pair, wait);
        pthread_t thread;
        set_wait(pair, wait);
        pair->deadline = limit == NEVER ? NEVER : now() + limit;
        device->count.rnr_stalls += wait == NO_RECEIVE;
        if (limit != NEVER && !has_timer && (has_timer = !pthread_create(&thread, NULL, timer, NULL))) pthread_detach(thread);
    }
    if (pair->deadline == NEVER || now() < pair->deadline) return IBV_WC_SUCCESS;
    device->count.retries_exceeded++;
    return wait == NO_RECEIVE ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_RETRY_EXC_ERR;
}

static void run(struct pair *pair) {
    if (is_dead(pair->ibv.context)) return set_wait(pair, RUNNING);
    if (pair->ibv.state == IBV_QPS_ERR) return enter_error(pair);
    while (pair->executed != pair->posted) {
        struct request *request = request_at(pair, pair->executed);
        if (request->wr.send_flags & IBV_SEND_FENCE) settle(pair);
        if (pair->ibv.state == IBV_QPS_ERR) return;
        struct outcome outcome = execute(pair, request);
        if (outcome.wait || outcome.status) {
            settle(pair);
            if (outcome.wait && pair->ibv.state != IBV_QPS_ERR) outcome.status = keep_waiting(pair, outcome.wait);
            if (outcome.status) fail_next(pair, outcome.status);
            return;
        }
        set_wait(pair, RUNNING);
        pair->executed++;
        pair->record->bytes += request->len, device_of(pair->ibv.context)->count.bytes += request->len;
    }
    settle(pair);
}

void resume_all(void) {
    if (waiting_count) EACH(struct pair, pair, waiting) run(pair);
}

static int enqueue(struct pair *pair, const struct ibv_send_wr *wr) {
    struct ibv_context *context = pair->ibv.context;
    struct device *device = device_of(context);
    struct request request = {.wr = *wr};
    enum ibv_wc_opcode kind = kind_of(&request);
    bool is_inline = wr->send_flags & IBV_SEND_INLINE, is_atomic = kind == IBV_WC_COMP_SWAP || kind == IBV_WC_FETCH_ADD;
    bool is_local = kind == IBV_WC_BIND_MW || kind == IBV_WC_LOCAL_INV;
    if (pair->ibv.state < IBV_QPS_RTS) return misuse(context, EINVAL, "a request is posted before its queue pair is ready");
    if (pair->posted - pair->freed == pair->cap.max_send_wr) return misuse(context, ENOMEM, "a send queue is full");
    if (kind == IBV_WC_DRIVER1 || (is_atomic && !device->is.atomic_cap) ||
        ((is_local || wr->opcode == IBV_WR_SEND_WITH_INV) && !device->is.windows))
        return misuse(context, EINVAL, "the device lacks a request's opcode");
    if ((uint32_t)wr->num_sge > pair->cap.max_send_sge) return misuse(context, EINVAL, "a request has too many entries");
    if (is_local) request.wr.num_sge = 0;
    for (int at = 0; at < request.wr.num_sge; at++) request.len += (request.list[at] = wr->sg_list[at]).length;
    if (is_inline && (request.len > pair->cap.max_inline_data || (kind != IBV_WC_SEND && kind != IBV_WC_RDMA_WRITE)))
        return misuse(context, EINVAL, "a request cannot be inline");
    if (is_inline) {
        char *end = request.copy = zeroed(request.len);
        for (int at = 0; at < wr->num_sge; at++) end = mempcpy(end, (void *)wr->sg_list[at].addr, wr->sg_list[at].length);
    }
    if (kind == IBV_WC_BIND_MW) request.window = wr->bind_mw.mw->rkey, request.region = wr->bind_mw.bind_info.mr->lkey;
    *request_at(pair, pair->posted++) = request;
    pair->record->posts++, device->count.posts++, device->count.inline_posts += is_inline, device->count.atomics += is_atomic;
    device->count.sends += kind == IBV_WC_SEND, device->count.writes += kind == IBV_WC_RDMA_WRITE;
    device->count.reads += kind == IBV_WC_RDMA_READ, device->count.binds += kind == IBV_WC_BIND_MW;
    device->count.invalidations += kind == IBV_WC_LOCAL_INV || wr->opcode == IBV_WR_SEND_WITH_INV;
    device->count.signalled_posts += !!(wr->send_flags & IBV_SEND_SIGNALED);
    device->count.fenced_posts += !!(wr->send_flags & IBV_SEND_FENCE);
    return 0;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    LOCKED;
    int error = 0;
    while (wr && !(error = enqueue((struct pair *)qp, wr))) wr = wr->next;
    if (error) *bad = wr;
    device_of(qp->context)->count.doorbells++;
    run((struct pair *)qp);
    return error;
}

API const char *ibv_wc_status_str(enum ibv_wc_status status) {
    static const char *const names[] = {
        "success", "local length error", "local QP operation error", "local EE context operation error", "local protection error",
        "Work Request Flushed Error", "memory management operation error", "bad response error", "local access error",
        "remote invalid request error", "remote access error", "remote operation error", "transport retry counter exceeded",
        "RNR retry counter exceeded",
    };
    return status < sizeof names / sizeof *names ? names[status] : "unknown";
}
