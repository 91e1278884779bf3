/* Asynchronous events and completion channels. */
#include "fabric.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <time.h>

static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;

void open_events(struct events *events) { events->fd = eventfd(0, EFD_CLOEXEC); }

void hang_up(struct events *events) {
    events->is_closed = true;
    eventfd_write(events->fd, 1);
}

static void push(struct events *events, struct event event) {
    struct event **last = &events->first;
    while (*last) last = &(*last)->next;
    *last = memcpy(zeroed(sizeof event), &event, sizeof event);
    eventfd_write(events->fd, 1);
}

static struct event take(struct events *events, struct event **at) {
    struct event event = **at;
    eventfd_t unused;
    free(*at);
    *at = event.next;
    if (!events->first && !events->is_closed) eventfd_read(events->fd, &unused);
    return event;
}

void close_events(struct events *events) {
    while (events->first) take(events, &events->first);
    close(events->fd);
}

/* Waits for an event, unless the descriptor is non-blocking. */
static bool await(struct events *events) {
    while (!events->first) {
        if (events->is_closed) return errno = EIO, false;
        if (fcntl(events->fd, F_GETFL) & O_NONBLOCK) return errno = EAGAIN, false;
        pthread_mutex_unlock(&lock);
        poll(&(struct pollfd){.fd = events->fd, .events = POLLIN}, 1, -1);
        pthread_mutex_lock(&lock);
    }
    return true;
}

/* The count that an event of a queue adds to until it is acknowledged. */
static int *unacknowledged_of(struct ibv_async_event *event) {
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR: return &((struct cq *)event->element.cq)->unacknowledged;
    case IBV_EVENT_SRQ_ERR: case IBV_EVENT_SRQ_LIMIT_REACHED: return &((struct srq *)event->element.srq)->unacknowledged;
    case IBV_EVENT_QP_FATAL ... IBV_EVENT_PATH_MIG_ERR: case IBV_EVENT_QP_LAST_WQE_REACHED:
        return &((struct pair *)event->element.qp)->unacknowledged;
    default: return NULL;
    }
}

void raise_event(struct ibv_context *context, enum ibv_event_type type, void *object) {
    struct event event = {.ibv = {.element.qp = object, .event_type = type}, .object = object};
    if (!object && type != IBV_EVENT_DEVICE_FATAL) event.ibv.element.port_num = 1;
    push(&((struct context *)context)->events, event);
}

API int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *into) {
    LOCKED;
    struct events *events = &((struct context *)context)->events;
    if (!await(events)) return -1;
    *into = take(events, &events->first).ibv;
    if (unacknowledged_of(into)) ++*unacknowledged_of(into);
    return 0;
}

API void ibv_ack_async_event(struct ibv_async_event *event) {
    LOCKED;
    if (unacknowledged_of(event)) --*unacknowledged_of(event);
    pthread_cond_broadcast(&acknowledged);
}

long unread_events(struct device *device) {
    long count = 0;
    EACH(struct context, context, device->contexts)
        for (struct event *event = context->events.first; event; event = event->next) count++;
    return count;
}

static void drop_unread(struct events *events, void *object) {
    for (struct event **at = &events->first; *at;)
        if ((*at)->object == object) take(events, at);
        else at = &(*at)->next;
}

/* Destroying a queue drops its unread events, and waits until the others are acknowledged. The real wait has no end. */
void forget_events(struct ibv_context *ibv, void *object, int *unacknowledged) {
    struct context *context = (struct context *)ibv;
    struct timespec deadline = {.tv_sec = time(NULL) + 10};
    while (*unacknowledged && !pthread_cond_timedwait(&acknowledged, &lock, &deadline)) {}
    if (*unacknowledged) misuse(ibv, 0, "a queue is destroyed with unacknowledged events"), abort();
    drop_unread(&context->events, object);
    EACH(struct channel, channel, context->channels) drop_unread(&channel->events, object);
}

API struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *ibv) {
    LOCKED;
    struct context *context = (struct context *)ibv;
    if (context->is_dead) return refuse(EIO);
    struct channel *channel = zeroed(sizeof *channel);
    open_events(&channel->events);
    if (channel->events.fd < 0) return free(channel), refuse(EMFILE);
    channel->ibv = (struct ibv_comp_channel){.context = ibv, .fd = channel->events.fd};
    insert(&context->channels, channel);
    context->users++;
    return &channel->ibv;
}

API int ibv_destroy_comp_channel(struct ibv_comp_channel *ibv) {
    LOCKED;
    struct context *context = (struct context *)ibv->context;
    if (ibv->refcnt) return misuse(ibv->context, EBUSY, "a channel is destroyed before its completion queue");
    EACH(void, channel, context->channels) if (channel == ibv) context->channels.slots[channel_at] = NULL;
    context->users--;
    close_events(&((struct channel *)ibv)->events);
    free(ibv);
    return 0;
}

void notify(struct cq *cq, bool is_solicited) {
    if (!cq->ibv.channel || cq->notify == UNARMED || (cq->notify == ARMED_FOR_SOLICITED && !is_solicited)) return;
    cq->notify = UNARMED;
    push(&((struct channel *)cq->ibv.channel)->events, (struct event){.object = cq});
}

API int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    LOCKED;
    struct events *events = &((struct channel *)channel)->events;
    if (!await(events)) return -1;
    *cq = take(events, &events->first).object;
    *cq_context = (*cq)->cq_context;
    ((struct cq *)*cq)->unacknowledged++;
    return 0;
}

API void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    LOCKED;
    ((struct cq *)cq)->unacknowledged -= count;
    pthread_cond_broadcast(&acknowledged);
}

API const char *ibv_event_type_str(enum ibv_event_type type) {
    static const char *const names[] = {
        "CQ error", "local work queue catastrophic error", "invalid request local work queue error",
        "local access violation work queue error", "communication established", "send queue drained", "path migrated",
        "path migration request error", "local catastrophic error", "port active", "port error", "LID change", "P_Key change",
        "SM change", "SRQ catastrophic error", "SRQ limit reached", "last WQE reached", "client reregistration",
        "GID table change", "WQ fatal",
    };
    return type < sizeof names / sizeof *names ? names[type] : "unknown";
}
