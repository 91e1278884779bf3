/* Completion queues, receive queues, and the life of a queue pair. */
#include "fabric.h"

API struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context, struct ibv_comp_channel *channel, int vector) {
    LOCKED;
    if (is_dead(context)) return refuse(EIO);
    if (size < 1 || size > device_of(context)->is.max_cqe || vector || (channel && channel->context != context))
        return refuse(misuse(context, EINVAL, "a completion queue has a bad size, vector or channel"));
    struct cq *cq = zeroed(sizeof *cq);
    cq->ibv = (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context, .cqe = size};
    cq->ring = zeroed(size * sizeof *cq->ring);
    if (channel) channel->refcnt++;
    ((struct context *)context)->users++, device_of(context)->count.live_cqs++;
    return &cq->ibv;
}

API int ibv_destroy_cq(struct ibv_cq *ibv) {
    LOCKED;
    struct cq *cq = (struct cq *)ibv;
    if (cq->users) return misuse(ibv->context, EBUSY, "a completion queue is destroyed before its queue pairs");
    forget_events(ibv->context, cq, &cq->unacknowledged);
    if (ibv->channel) ibv->channel->refcnt--;
    ((struct context *)ibv->context)->users--, device_of(ibv->context)->count.live_cqs--;
    free(cq->ring);
    free(cq);
    return 0;
}

void complete(struct ibv_cq *ibv, struct completion completion, bool is_solicited) {
    struct cq *cq = (struct cq *)ibv;
    if (cq->is_overrun || is_dead(ibv->context)) return;
    if (cq->tail - cq->head == (uint64_t)ibv->cqe) {
        cq->is_overrun = misuse(ibv->context, EOVERFLOW, "a completion queue is overrun");
        raise_event(ibv->context, IBV_EVENT_CQ_ERR, cq);
        return;
    }
    completion.wc.qp_num = completion.pair->ibv.qp_num;
    /* Of a failed request's completion, only the id, the status and the queue pair are valid. */
    if (completion.wc.status) completion.wc.opcode = 0x5a, completion.wc.byte_len = completion.wc.wc_flags = 0x5a5a5a5a;
    cq->ring[cq->tail++ % ibv->cqe] = completion;
    notify(cq, is_solicited || completion.wc.status);
}

int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *into) {
    struct cq *cq = (struct cq *)ibv;
    if (__atomic_load_n(&device_of(ibv->context)->is.failing_polls, __ATOMIC_RELAXED)) return -EIO;
    if (cq->head == cq->tail) return 0;
    LOCKED;
    int count = 0;
    while (count < room && cq->head != cq->tail) {
        struct completion *next = &cq->ring[cq->head++ % ibv->cqe];
        if (next->frees) next->pair->freed = next->frees;
        into[count++] = next->wc;
    }
    return count;
}

int req_notify_cq(struct ibv_cq *ibv, int only_solicited) {
    LOCKED;
    struct cq *cq = (struct cq *)ibv;
    cq->notify = only_solicited && cq->notify != ARMED ? ARMED_FOR_SOLICITED : ARMED;
    return 0;
}

/* A destroyed queue pair's completions are never polled, as on mlx5, even those that used a shared receive. */
static void drop_completions(struct ibv_cq *ibv, struct pair *pair) {
    struct cq *cq = (struct cq *)ibv;
    uint64_t kept = cq->head;
    for (uint64_t at = cq->head; at != cq->tail; at++)
        if (cq->ring[at % ibv->cqe].pair != pair) cq->ring[kept++ % ibv->cqe] = cq->ring[at % ibv->cqe];
    cq->tail = kept;
    cq->users--;
}

static struct receives new_receives(uint32_t depth, uint32_t max_sge) {
    return (struct receives){.ring = zeroed(depth * sizeof(struct receive)), .depth = depth, .max_sge = max_sge};
}

static int add_receives(struct ibv_context *context, struct receives *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    for (; wr; wr = wr->next) {
        if ((uint32_t)wr->num_sge > queue->max_sge) return *bad = wr, misuse(context, EINVAL, "a receive has too many entries");
        if (queue->tail - queue->head == queue->depth) return *bad = wr, misuse(context, ENOMEM, "a receive queue is full");
        struct receive *receive = &queue->ring[queue->tail++ % queue->depth];
        receive->id = wr->wr_id, receive->count = wr->num_sge;
        memcpy(receive->list, wr->sg_list, wr->num_sge * sizeof *wr->sg_list);
        device_of(context)->count.receives_posted++;
    }
    return 0;
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    int error = add_receives(srq->context, &((struct srq *)srq)->receives, wr, bad);
    resume_all();
    return error;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    if (qp->srq || qp->state == IBV_QPS_RESET)
        return *bad = wr, misuse(qp->context, EINVAL, "a receive is posted to a queue pair that is reset or has a shared queue");
    int error = add_receives(qp->context, &pair->receives, wr, bad);
    if (qp->state == IBV_QPS_ERR) enter_error(pair);
    resume_all();
    return error;
}

API struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    LOCKED;
    struct device *device = device_of(pd->context);
    if (is_dead(pd->context) || !device->is.srq) return refuse(device->is.srq ? EIO : EOPNOTSUPP);
    if (!wanted->attr.max_wr || wanted->attr.max_wr > device->is.max_srq_wr || wanted->attr.max_sge > MAX_SGE)
        return refuse(misuse(pd->context, EINVAL, "a shared receive queue has a bad size"));
    struct srq *srq = zeroed(sizeof *srq);
    srq->ibv = (struct ibv_srq){.context = pd->context, .srq_context = wanted->srq_context, .pd = pd};
    srq->receives = new_receives(wanted->attr.max_wr, wanted->attr.max_sge);
    ((struct domain *)pd)->users++, device->count.live_srqs++;
    return &srq->ibv;
}

API int ibv_destroy_srq(struct ibv_srq *ibv) {
    LOCKED;
    struct srq *srq = (struct srq *)ibv;
    if (srq->users) return misuse(ibv->context, EBUSY, "a shared receive queue is destroyed before its queue pairs");
    forget_events(ibv->context, srq, &srq->unacknowledged);
    ((struct domain *)ibv->pd)->users--, device_of(ibv->context)->count.live_srqs--;
    free(srq->receives.ring);
    free(srq);
    return 0;
}

API struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    LOCKED;
    struct ibv_context *context = pd->context;
    struct device *device = device_of(context);
    struct ibv_qp_cap *cap = &wanted->cap;
    if (is_dead(context)) return refuse(EIO);
    if (wanted->qp_type != IBV_QPT_RC || !device->is.rc) return refuse(EOPNOTSUPP);
    if (device->count.live_pairs >= device->is.max_qp) return refuse(ENOMEM);
    /* Trying is the only way to learn this limit, so passing it is no misuse. */
    if (cap->max_inline_data > device->is.max_inline) return refuse(EINVAL);
    if (wanted->srq) cap->max_recv_wr = cap->max_recv_sge = 0;
    if (!wanted->send_cq || wanted->send_cq->context != context || !wanted->recv_cq || wanted->recv_cq->context != context ||
        (wanted->srq && wanted->srq->context != context) || cap->max_send_wr > device->is.max_qp_wr ||
        cap->max_recv_wr > device->is.max_qp_wr || cap->max_send_sge > MAX_SGE || cap->max_recv_sge > MAX_SGE)
        return refuse(misuse(context, EINVAL, "a queue pair has a bad size, or another context's queue"));
    struct pair *pair = zeroed(sizeof *pair);
    pair->ibv = (struct ibv_qp){
        .context = context, .qp_context = wanted->qp_context, .pd = pd, .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq,
        .srq = wanted->srq, .qp_num = FIRST_PAIR + append(&device->pairs, pair), .qp_type = IBV_QPT_RC,
    };
    pair->cap = *cap, pair->signals_all = wanted->sq_sig_all;
    pair->ring = zeroed(cap->max_send_wr * sizeof *pair->ring);
    pair->receives = new_receives(cap->max_recv_wr, cap->max_recv_sge);
    append(&pair_records, pair->record = zeroed(sizeof *pair->record));
    *pair->record = (struct pair_record){.device = device->ibv.name, .target = "", .is_live = true, .has_srq = wanted->srq != NULL};
    ((struct domain *)pd)->users++, ((struct cq *)wanted->send_cq)->users++, ((struct cq *)wanted->recv_cq)->users++;
    if (wanted->srq) ((struct srq *)wanted->srq)->users++;
    device->count.pairs_made++, device->count.live_pairs++;
    return &pair->ibv;
}

API int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    struct device *device = device_of(qp->context);
    device->pairs.slots[qp->qp_num - FIRST_PAIR] = NULL;
    set_wait(pair, RUNNING);
    forget_events(qp->context, pair, &pair->unacknowledged);
    drop_completions(qp->send_cq, pair);
    drop_completions(qp->recv_cq, pair);
    if (qp->srq) ((struct srq *)qp->srq)->users--;
    ((struct domain *)qp->pd)->users--, device->count.live_pairs--;
    pair->record->is_live = false;
    for (; pair->completed != pair->posted; pair->completed++) free(pair->ring[pair->completed % pair->cap.max_send_wr].copy);
    free(pair->ring);
    free(pair->receives.ring);
    free(pair);
    resume_all();
    return 0;
}

/* The attributes that a transition needs, and those that it also allows. */
static const struct { enum ibv_qp_state from, to; int needs, allows; } TRANSITIONS[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
     IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
};

static bool is_transition(enum ibv_qp_state from, enum ibv_qp_state to, int mask) {
    for (size_t at = 0; at < sizeof TRANSITIONS / sizeof *TRANSITIONS; at++)
        if (TRANSITIONS[at].from == from && TRANSITIONS[at].to == to) return (mask & ~TRANSITIONS[at].allows) == TRANSITIONS[at].needs;
    return to == IBV_QPS_ERR && !mask;
}

API int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    struct device *device = device_of(qp->context);
    struct ibv_qp_attr attr = pair->attr;
    enum ibv_qp_state state = mask & IBV_QP_STATE ? wanted->qp_state : qp->state;
    if (is_dead(qp->context)) return errno = EIO;
    if (!is_transition(qp->state, state, mask & ~IBV_QP_STATE))
        return qp->state == IBV_QPS_ERR ? (errno = EINVAL) : misuse(qp->context, EINVAL, "a transition has the wrong states or attributes");
#define TAKE(flag, field, least, most) \
    if (mask & IBV_QP_##flag && ((long)(attr.field = wanted->field) < (least) || (long)attr.field > (most))) \
        return misuse(qp->context, EINVAL, #field " is out of range");
    TAKE(PORT, port_num, 1, 1) TAKE(PKEY_INDEX, pkey_index, 0, PKEY_SLOTS - 1) TAKE(ACCESS_FLAGS, qp_access_flags, 0, 31)
    TAKE(PATH_MTU, path_mtu, IBV_MTU_256, __builtin_ctzl(device->is.mtu) - 7) TAKE(DEST_QPN, dest_qp_num, 0, 0xffffff)
    TAKE(RQ_PSN, rq_psn, 0, 0xffffff) TAKE(SQ_PSN, sq_psn, 0, 0xffffff) TAKE(MIN_RNR_TIMER, min_rnr_timer, 0, 31)
    TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, device->is.max_rd_atom)
    TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic, 0, device->is.max_rd_atom)
    TAKE(RETRY_CNT, retry_cnt, 0, 7) TAKE(RNR_RETRY, rnr_retry, 0, 7) TAKE(TIMEOUT, timeout, 0, 31)
    if (mask & IBV_QP_AV) {
        struct ibv_ah_attr *path = (attr.ah_attr = wanted->ah_attr, &attr.ah_attr);
        if (path->port_num != 1 || path->sl > 15 || (!path->is_global && (device->is_ethernet || device->is.requires_grh)))
            return misuse(qp->context, EINVAL, "an address has a bad port or service level, or lacks its global route");
        if (path->is_global && !device->gids[path->grh.sgid_index].global.interface_id) return errno = ENODATA;
        pair->target = device_at(device, path);
        /* On RoCE, the kernel resolves the neighbour now. */
        if (!pair->target && device->is_ethernet) return errno = ETIMEDOUT;
        struct pair_record *record = pair->record;
        record->target = pair->target ? pair->target->ibv.name : "";
        record->path_mtu = 128 << attr.path_mtu, record->service_level = path->sl, record->pkey_index = attr.pkey_index;
        if (path->is_global) record->traffic_class = path->grh.traffic_class, record->gid_index = path->grh.sgid_index;
    }
    pair->attr = attr;
    if (state == IBV_QPS_ERR) enter_error(pair);
    qp->state = state;
    resume_all();
    return 0;
}

API int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    if (is_dead(qp->context)) return errno = EIO;
    *attr = pair->attr;
    attr->qp_state = attr->cur_qp_state = qp->state, attr->cap = pair->cap;
    *init = (struct ibv_qp_init_attr){qp->qp_context, qp->send_cq, qp->recv_cq, qp->srq, pair->cap, qp->qp_type, pair->signals_all};
    return 0;
}
