/* A stand-in for libibverbs: a fabric inside one process, which behaves as the manual pages say.
 *
 * Each device has one port. It reads its state, LID, GIDs and keys from sysfs, and its settings from the file
 * `stand_in` in its sysfs folder. A device without that file is not listed, as one that a container was not given.
 * One lock guards everything, and the thread that posts a work request executes it if it can. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define API __attribute__((visibility("default")))

/* What a test can set, with the defaults. */
#define SETTINGS(X) \
    X(rail, 0)                /* Only devices on the same rail reach each other. */ \
    X(mtu, 4096)              /* The port's active MTU, in bytes. */ \
    X(largest_packet, 4096)   /* Packets to or from this device with a longer payload are dropped. */ \
    X(retry_ms, 50)           /* When an unanswered request fails. With -1, the queue pair's timeout says. */ \
    X(paused, 0)              /* Sends to this device find no receive. */ \
    X(held, 0)                /* This device's work requests wait in their queues. */ \
    X(failing_polls, 0)       /* ibv_poll_cq returns a negative number. */ \
    X(failing_opens, 0)       /* ibv_open_device fails. */ \
    X(failing_binds, 0)       /* Binding a window ends with this status. */ \
    X(rc, 1)                  /* It has reliable connections. */ \
    X(srq, 1)                 /* It has shared receive queues. */ \
    X(windows, 1)             /* It has memory windows of type 2B. */ \
    X(more_cap_flags, 0)      /* Added to device_cap_flags. */ \
    X(atomic_cap, IBV_ATOMIC_HCA) \
    X(only_relaxed, 0)        /* A registration without IBV_ACCESS_RELAXED_ORDERING fails. */ \
    X(ignores_iova, 0)        /* Memory is registered under its virtual address, whatever was asked. */ \
    X(ignores_zero_based, 0)  /* A window keeps its region's addresses, whatever was asked. */ \
    X(requires_grh, 0) \
    X(max_registered_bytes, 1L << 46) \
    X(max_inline, 828) \
    X(max_qp, 1 << 17) \
    X(max_qp_wr, 1 << 15) \
    X(max_srq_wr, 32767) \
    X(max_cqe, (1 << 22) - 1) \
    X(max_mw, 1 << 20) \
    X(max_rd_atom, 16) \
    X(max_msg_sz, 1 << 30) \
    X(vendor_id, 0x2c9) \
    X(vendor_part_id, 4129)

/* What a test can read. The names from `posts` to `fenced_posts` count send work requests as they are posted. */
#define COUNTERS(X) \
    X(opens) X(live_contexts) X(opens_before_fork_init) \
    X(registrations) X(relaxed_registrations) X(live_registrations) X(registered_bytes) \
    X(windows_made) X(live_windows) X(bound_windows) \
    X(pairs_made) X(live_pairs) X(live_cqs) X(live_srqs) \
    X(posts) X(sends) X(writes) X(reads) X(atomics) X(binds) X(invalidations) \
    X(inline_posts) X(signalled_posts) X(fenced_posts) \
    X(doorbells) X(receives_posted) X(receives_used) X(bytes) \
    X(rnr_stalls) X(retries_exceeded) X(access_errors) X(unread_events) \
    X(misuses) /* Calls that a correct program never makes. Each is also printed. */

enum { MAX_SGE = 4, GID_SLOTS = 256, PKEY_SLOTS = 128, FIRST_PAIR = 0x100 };

/* A growing array of pointers, in which NULL is a free slot. */
struct table { void **slots; size_t len; };

struct device {
    struct ibv_device ibv;
#define FIELD(name, ...) long name;
    struct { SETTINGS(FIELD) } is;
    struct { COUNTERS(FIELD) } count;
    bool is_listed, is_active, is_ethernet;
    uint16_t lid, pkeys[PKEY_SLOTS];
    union ibv_gid gids[GID_SLOTS];
    /* Queue pair numbers and keys start alike on every device, and the keys' slots are reused at once. */
    struct table contexts, pairs, keys;
    uint8_t next_tag;
};

/* Events, and a descriptor that is readable while there are any, or once the device has been removed. */
struct event { struct event *next; struct ibv_async_event ibv; void *object; };
struct events { struct event *first; int fd; bool is_closed; };

struct context { struct ibv_context ibv; struct events events; struct table channels; int users; bool is_dead; };
struct domain { struct ibv_pd ibv; int users; };
struct channel { struct ibv_comp_channel ibv; struct events events; };

/* A memory region, or a window. */
struct key {
    union { struct ibv_mr mr; struct ibv_mw mw; };
    struct ibv_pd *pd;
    uint32_t value;
    unsigned access;
    char *start;
    uint64_t iova, len;
    bool is_window;
    /* A bound window's region and queue pair. */
    struct key *region;
    uint32_t pair;
    int windows;
    struct registration_record *record;
};

/* Polling a completion frees its queue pair's send slots up to `frees`. */
struct completion { struct ibv_wc wc; struct pair *pair; uint64_t frees; };
struct cq {
    struct ibv_cq ibv;
    struct completion *ring;
    _Atomic uint64_t head, tail;
    int users, unacknowledged;
    enum { UNARMED, ARMED, ARMED_FOR_SOLICITED } notify;
    bool is_overrun;
};

struct receive { uint64_t id; int count; struct ibv_sge list[MAX_SGE]; };
struct receives { struct receive *ring; uint64_t head, tail; uint32_t depth, max_sge; };
struct srq { struct ibv_srq ibv; struct receives receives; int users, unacknowledged; };

/* A posted request. It names a window and its region by their keys, as they may be gone when it executes. */
struct request { struct ibv_send_wr wr; struct ibv_sge list[MAX_SGE]; uint64_t len; char *copy; uint32_t window, region; };
struct pair {
    struct ibv_qp ibv;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attr;
    struct device *target;
    struct receives receives;
    /* freed <= completed <= executed <= posted */
    struct request *ring;
    uint64_t freed, completed, executed, posted;
    enum wait { RUNNING, HELD, NO_RECEIVE, NO_ANSWER } wait;
    int64_t deadline;
    int unacknowledged;
    bool signals_all;
    struct pair_record *record;
};

/* These outlive what they describe. The harness declares them too. */
struct registration_record { const char *device; long len, access, is_live; };
struct pair_record {
    const char *device, *target;
    long is_live, has_srq, path_mtu, traffic_class, service_level, pkey_index, gid_index, posts, bytes;
};

extern struct table devices, registration_records, pair_records;

static inline struct device *device_of(struct ibv_context *context) { return (struct device *)context->device; }
static inline bool is_dead(struct ibv_context *context) { return ((struct context *)context)->is_dead; }
static inline void *refuse(int error) { errno = error; return NULL; }
#define EACH(type, name, table) \
    for (size_t name##_at = 0; name##_at < (table).len; name##_at++) \
        for (type *name = (table).slots[name##_at]; name; name = NULL)

/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(unlock_at_end))) int locked = (pthread_mutex_lock(&lock), 0)
extern pthread_mutex_t lock;
static inline void unlock_at_end(int *unused) { pthread_mutex_unlock(&lock); }

/* devices.c */
void *zeroed(size_t len);
size_t append(struct table *table, void *item);
size_t insert(struct table *table, void *item);
int misuse(struct ibv_context *context, int error, const char *what);
struct device *device_at(struct device *from, const struct ibv_ah_attr *address);

/* events.c */
void open_events(struct events *events);
void close_events(struct events *events);
void hang_up(struct events *events);
void raise_event(struct ibv_context *context, enum ibv_event_type type, void *object);
void notify(struct cq *cq, bool is_solicited);
long unread_events(struct device *device);
void forget_events(struct ibv_context *context, void *object, int *unacknowledged);

/* memory.c */
struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_mw(struct ibv_mw *mw);
char *local_bytes(struct ibv_pd *pd, const struct ibv_sge *entry, unsigned access);
char *remote_bytes(struct pair *pair, uint32_t rkey, uint64_t address, uint64_t len, unsigned access);
bool bind_window(struct pair *pair, const struct request *request);
bool invalidate_window(struct pair *pair, uint32_t rkey);

/* queues.c */
void complete(struct ibv_cq *cq, struct completion completion, bool is_solicited);
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *into);
int req_notify_cq(struct ibv_cq *cq, int only_solicited);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* work.c */
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
void set_wait(struct pair *pair, enum wait wait);
void enter_error(struct pair *pair);
void resume_all(void);
