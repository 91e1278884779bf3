/* Devices, their contexts and their ports, and the controls that tests call. */
#include "fabric.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>

#undef ibv_query_port
#define CLASS "/sys/class/infiniband"

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct table devices, registration_records, pair_records;
static bool is_fork_safe, has_registered;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(take_lock, release_lock, release_lock); }

static _Noreturn void give_up(const char *what, const char *name) {
    fprintf(stderr, "stand-in for libibverbs: %s %s\n", what, name);
    abort();
}

void *zeroed(size_t len) {
    void *bytes = calloc(1, len + 1);
    if (!bytes) give_up("out of", "memory");
    return bytes;
}

size_t append(struct table *table, void *item) {
    if (!(table->len & (table->len - 1))) table->slots = realloc(table->slots, (2 * table->len + 1) * sizeof item);
    if (!table->slots) give_up("out of", "memory");
    table->slots[table->len] = item;
    return table->len++;
}

size_t insert(struct table *table, void *item) {
    for (size_t at = 0; at < table->len; at++)
        if (!table->slots[at]) return table->slots[at] = item, at;
    return append(table, item);
}

int misuse(struct ibv_context *context, int error, const char *what) {
    fprintf(stderr, "misuse of %s: %s\n", context->device->name, what);
    device_of(context)->count.misuses++;
    return errno = error;
}

static FILE *open_file(struct device *device, const char *file) {
    char path[256];
    snprintf(path, sizeof path, CLASS "/%s/%s", device->ibv.name, file);
    return fopen(path, "re");
}

/* The first word of one of the port's files, or an empty string. */
static const char *port_word(struct device *device, const char *format, int slot) {
    static char word[64];
    char name[64] = "ports/1/";
    snprintf(name + 8, sizeof name - 8, format, slot);
    FILE *file = open_file(device, name);
    if (!file || fscanf(file, "%63s", word) != 1) word[0] = 0;
    if (file) fclose(file);
    return word;
}

static void read_port(struct device *device) {
    device->is_active = atoi(port_word(device, "state", 0)) == IBV_PORT_ACTIVE;
    device->is_ethernet = !strcmp(port_word(device, "link_layer", 0), "Ethernet");
    device->lid = strtol(port_word(device, "lid", 0), NULL, 0);
    memset(device->gids, 0, sizeof device->gids);
    for (int slot = 0; slot < GID_SLOTS; slot++) inet_pton(AF_INET6, port_word(device, "gids/%d", slot), &device->gids[slot]);
    for (int slot = 0; slot < PKEY_SLOTS; slot++) device->pkeys[slot] = strtol(port_word(device, "pkeys/%d", slot), NULL, 0);
}

static long *setting(struct device *device, const char *name) {
#define MATCH_SETTING(field, value) if (!strcmp(name, #field)) return &device->is.field;
    SETTINGS(MATCH_SETTING)
    give_up("there is no setting", name);
}

static struct device *named(const char *name) {
    EACH(struct device, device, devices) if (!strcmp(device->ibv.name, name)) return device;
    struct device *device = zeroed(sizeof *device);
    snprintf(device->ibv.name, sizeof device->ibv.name, "%s", name);
    device->ibv.node_type = IBV_NODE_CA;
#define DEFAULT(field, value) device->is.field = value;
    SETTINGS(DEFAULT)
    FILE *file = open_file(device, "stand_in");
    char word[64];
    for (long value; file && fscanf(file, "%63s %ld", word, &value) == 2;) *setting(device, word) = value;
    if (file) fclose(file);
    device->is_listed = file;
    read_port(device);
    append(&devices, device);
    return device;
}

struct device *device_at(struct device *from, const struct ibv_ah_attr *address) {
    EACH(struct device, device, devices) {
        if (device->is.rail != from->is.rail || device->is_ethernet != from->is_ethernet) continue;
        if (!from->is_ethernet && device->lid != address->dlid) continue;
        if (!address->is_global) return device;
        for (int slot = 0; slot < GID_SLOTS; slot++)
            if (!memcmp(&device->gids[slot], &address->grh.dgid, sizeof(union ibv_gid))) return device;
    }
    return NULL;
}

API int ibv_fork_init(void) {
    LOCKED;
    EACH(struct device, device, devices) has_registered |= device->count.registrations > 0;
    is_fork_safe |= !has_registered;
    return is_fork_safe ? 0 : EINVAL;
}

API enum ibv_fork_status ibv_is_fork_initialized(void) {
    LOCKED;
    return is_fork_safe ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

API struct ibv_device **ibv_get_device_list(int *count) {
    LOCKED;
    struct table list = {0};
    DIR *folder = opendir(CLASS);
    if (!folder) return refuse(ENOSYS);
    for (struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.' && named(entry->d_name)->is_listed) append(&list, named(entry->d_name));
    closedir(folder);
    if (count) *count = list.len;
    append(&list, NULL);
    return (struct ibv_device **)list.slots;
}

API void ibv_free_device_list(struct ibv_device **list) { free(list); }
API const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

API struct ibv_context *ibv_open_device(struct ibv_device *ibv) {
    LOCKED;
    struct device *device = (struct device *)ibv;
    if (!device->is_listed || device->is.failing_opens) return refuse(device->is_listed ? EIO : ENODEV);
    struct context *context = zeroed(sizeof *context);
    open_events(&context->events);
    context->ibv = (struct ibv_context){
        .device = ibv, .cmd_fd = open("/dev/null", O_RDWR | O_CLOEXEC), .async_fd = context->events.fd, .num_comp_vectors = 1,
        .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_recv = post_recv},
    };
    if (device->is.srq) context->ibv.ops.post_srq_recv = post_srq_recv;
    if (device->is.windows) context->ibv.ops.alloc_mw = alloc_mw, context->ibv.ops.dealloc_mw = dealloc_mw;
    insert(&device->contexts, context);
    device->count.opens++, device->count.live_contexts++;
    device->count.opens_before_fork_init += !is_fork_safe;
    return &context->ibv;
}

API int ibv_close_device(struct ibv_context *ibv) {
    LOCKED;
    struct context *context = (struct context *)ibv;
    struct device *device = device_of(ibv);
    if (context->users) return misuse(ibv, EBUSY, "a context is closed before what was made from it"), -1;
    EACH(struct context, other, device->contexts) if (other == context) device->contexts.slots[other_at] = NULL;
    device->count.live_contexts--;
    close_events(&context->events);
    close(ibv->cmd_fd);
    free(context->channels.slots);
    free(context);
    return 0;
}

API int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    LOCKED;
    struct device *device = device_of(context);
    if (is_dead(context)) return EIO;
    bool srq = device->is.srq, windows = device->is.windows;
    *attr = (struct ibv_device_attr){
        .fw_ver = "stand-in", .max_mr_size = UINT64_MAX, .page_size_cap = ~0xfffULL, .phys_port_cnt = 1,
        .vendor_id = device->is.vendor_id, .vendor_part_id = device->is.vendor_part_id,
        .device_cap_flags = device->is.more_cap_flags | (device->is.rc ? IBV_DEVICE_RC_RNR_NAK_GEN : 0) |
                            (windows ? IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS : 0),
        .max_qp = device->is.max_qp, .max_qp_wr = device->is.max_qp_wr, .max_sge = MAX_SGE, .max_sge_rd = MAX_SGE,
        .max_cq = 1 << 24, .max_cqe = device->is.max_cqe, .max_mr = 1 << 24, .max_pd = 1 << 23, .max_pkeys = PKEY_SLOTS,
        .max_qp_rd_atom = device->is.max_rd_atom, .max_qp_init_rd_atom = device->is.max_rd_atom,
        .atomic_cap = device->is.atomic_cap, .max_mw = windows ? device->is.max_mw : 0,
        .max_srq = srq ? 1 << 23 : 0, .max_srq_wr = srq ? device->is.max_srq_wr : 0, .max_srq_sge = srq ? MAX_SGE : 0,
    };
    return 0;
}

/* The exported function fills the structure only as far as `flags`. */
API int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *into) {
    LOCKED;
    struct device *device = device_of(context);
    if (is_dead(context) || port != 1) return port == 1 ? EIO : EINVAL;
    struct ibv_port_attr attr = {
        .state = device->is_active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN, .phys_state = device->is_active ? 5 : 2,
        .max_mtu = IBV_MTU_4096, .active_mtu = __builtin_ctzl(device->is.mtu) - 7, .max_msg_sz = device->is.max_msg_sz,
        .gid_tbl_len = GID_SLOTS, .pkey_tbl_len = PKEY_SLOTS, .lid = device->lid,
        .link_layer = device->is_ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = device->is_ethernet || device->is.requires_grh ? IBV_QPF_GRH_REQUIRED : 0,
    };
    memcpy(into, &attr, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

API int ibv_query_gid(struct ibv_context *context, uint8_t port, int slot, union ibv_gid *gid) {
    LOCKED;
    if (is_dead(context) || port != 1 || slot < 0 || slot >= GID_SLOTS) return errno = is_dead(context) ? EIO : EINVAL, -1;
    *gid = device_of(context)->gids[slot];
    return 0;
}

API int ibv_query_pkey(struct ibv_context *context, uint8_t port, int slot, __be16 *key) {
    LOCKED;
    if (is_dead(context) || port != 1 || slot < 0 || slot >= PKEY_SLOTS) return errno = is_dead(context) ? EIO : EINVAL, -1;
    *key = htons(device_of(context)->pkeys[slot]);
    return 0;
}

/* The controls. */

API void stand_in_set(const char *device, const char *name, long value) {
    LOCKED;
    *setting(named(device), name) = value;
    resume_all();
}

API long stand_in_count(const char *device, const char *name) {
    LOCKED;
    named(device)->count.unread_events = unread_events(named(device));
#define MATCH_COUNTER(field) if (!strcmp(name, #field)) return named(device)->count.field;
    COUNTERS(MATCH_COUNTER)
    give_up("there is no counter", name);
}

API void stand_in_read_port(const char *device) {
    LOCKED;
    read_port(named(device));
    resume_all();
}

/* Raises an event in every live context. An event of a queue is raised for each that a queue pair uses, and a fatal one
 * also puts that queue pair in the error state. */
API void stand_in_raise(const char *name, enum ibv_event_type type) {
    LOCKED;
    struct device *device = named(name);
    bool of_cq = type == IBV_EVENT_CQ_ERR, of_srq = type == IBV_EVENT_SRQ_ERR || type == IBV_EVENT_SRQ_LIMIT_REACHED;
    if (!of_cq && !of_srq && type > IBV_EVENT_PATH_MIG_ERR && type != IBV_EVENT_QP_LAST_WQE_REACHED) {
        EACH(struct context, context, device->contexts) if (!context->is_dead) raise_event(&context->ibv, type, NULL);
        return;
    }
    struct table raised = {0};
    EACH(struct pair, pair, device->pairs) {
        void *object = of_cq ? (void *)pair->ibv.send_cq : of_srq ? (void *)pair->ibv.srq : pair;
        if (!object || is_dead(pair->ibv.context)) continue;
        bool is_new = true;
        EACH(void, other, raised) is_new &= other != object;
        if (is_new) append(&raised, object), raise_event(pair->ibv.context, type, object);
        if (of_cq) ((struct cq *)object)->is_overrun = true;
        if (type <= IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_SRQ_ERR) enter_error(pair);
    }
    free(raised.slots);
}

/* Open contexts never work again. Those of a removed device also have their descriptors hung up, as Linux does. */
API void stand_in_reset(const char *name, bool is_removed) {
    LOCKED;
    struct device *device = named(name);
    device->is_listed = !is_removed;
    EACH(struct context, context, device->contexts) {
        if (!context->is_dead) raise_event(&context->ibv, IBV_EVENT_DEVICE_FATAL, NULL);
        context->is_dead = true;
        if (!is_removed) continue;
        hang_up(&context->events);
        EACH(struct channel, channel, context->channels) hang_up(&channel->events);
    }
    resume_all();
}

API bool stand_in_registration(size_t at, struct registration_record *into) {
    LOCKED;
    return at < registration_records.len && memcpy(into, registration_records.slots[at], sizeof *into);
}

API bool stand_in_pair(size_t at, struct pair_record *into) {
    LOCKED;
    return at < pair_records.len && memcpy(into, pair_records.slots[at], sizeof *into);
}
