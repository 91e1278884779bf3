/* Protection domains, memory regions and memory windows. A key is a slot in its upper 24 bits, and a tag. */
#include "fabric.h"

#include <sys/mman.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum {
    REMOTE_CHANGES = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
    WINDOW_FLAGS = REMOTE_CHANGES | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED,
    REGION_FLAGS = WINDOW_FLAGS | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | IBV_ACCESS_OPTIONAL_RANGE,
};

API struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    LOCKED;
    if (is_dead(context)) return refuse(EIO);
    struct domain *domain = zeroed(sizeof *domain);
    domain->ibv.context = context;
    ((struct context *)context)->users++;
    return &domain->ibv;
}

API int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED;
    if (((struct domain *)pd)->users) return misuse(pd->context, EBUSY, "a protection domain is freed while in use");
    ((struct context *)pd->context)->users--;
    free(pd);
    return 0;
}

static struct key *new_key(struct ibv_pd *pd) {
    struct device *device = device_of(pd->context);
    struct key *key = zeroed(sizeof *key);
    key->pd = pd;
    key->value = (insert(&device->keys, key) + 1) << 8 | device->next_tag++;
    ((struct domain *)pd)->users++;
    return key;
}

static void free_key(struct key *key) {
    device_of(key->pd->context)->keys.slots[(key->value >> 8) - 1] = NULL;
    ((struct domain *)key->pd)->users--;
    free(key);
}

static struct key *in_slot(struct ibv_pd *pd, uint32_t value) {
    struct table *keys = &device_of(pd->context)->keys;
    struct key *key = (value >> 8) - 1 < keys->len ? keys->slots[(value >> 8) - 1] : NULL;
    return key && key->pd == pd ? key : NULL;
}

static struct key *find(struct ibv_pd *pd, uint32_t value) {
    struct key *key = in_slot(pd, value);
    return key && key->value == value ? key : NULL;
}

API struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access) {
    /* Pinning faults the pages in, and fails where they cannot be accessed. */
    uintptr_t page = getpagesize(), offset = (uintptr_t)start % page;
    bool writes = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    if (madvise((char *)start - offset, len + offset, writes ? MADV_POPULATE_WRITE : MADV_POPULATE_READ)) return refuse(EFAULT);
    LOCKED;
    struct device *device = device_of(pd->context);
    bool is_relaxed = access & IBV_ACCESS_RELAXED_ORDERING;
    if (is_dead(pd->context)) return refuse(EIO);
    if (!len || iova % page != offset || iova + len < iova || access & ~REGION_FLAGS ||
        (access & REMOTE_CHANGES && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return refuse(misuse(pd->context, EINVAL, "a registration has a bad length, address or access"));
    if (device->is.only_relaxed && !is_relaxed) return refuse(EREMOTEIO);
    if (device->count.registered_bytes + (long)len > device->is.max_registered_bytes) return refuse(ENOMEM);
    struct key *key = new_key(pd);
    key->mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = start, .length = len, .lkey = key->value, .rkey = key->value};
    key->start = start, key->len = len, key->access = access;
    key->iova = device->is.ignores_iova ? (uintptr_t)start : access & IBV_ACCESS_ZERO_BASED ? 0 : iova;
    append(&registration_records, key->record = zeroed(sizeof *key->record));
    *key->record = (struct registration_record){device->ibv.name, len, access, true};
    device->count.registrations++, device->count.live_registrations++;
    device->count.relaxed_registrations += is_relaxed, device->count.registered_bytes += len;
    return &key->mr;
}

/* The older calls do not know the optional flags. */
API struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, int access) {
    return access & IBV_ACCESS_OPTIONAL_RANGE ? refuse(EINVAL) : ibv_reg_mr_iova2(pd, start, len, iova, access);
}

API struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    return ibv_reg_mr_iova(pd, start, len, (uintptr_t)start, access);
}

API int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    struct key *key = (struct key *)mr;
    struct device *device = device_of(mr->context);
    if (key->windows) return misuse(mr->context, EBUSY, "a region is deregistered while a window is bound to it");
    device->count.live_registrations--, device->count.registered_bytes -= key->len;
    key->record->is_live = false;
    free_key(key);
    return 0;
}

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
    LOCKED;
    struct device *device = device_of(pd->context);
    if (is_dead(pd->context)) return refuse(EIO);
    if (type != IBV_MW_TYPE_2) return refuse(EOPNOTSUPP);
    if (device->count.live_windows >= device->is.max_mw) return refuse(ENOMEM);
    struct key *key = new_key(pd);
    key->mw = (struct ibv_mw){.context = pd->context, .pd = pd, .rkey = key->value, .type = type};
    key->is_window = true;
    device->count.windows_made++, device->count.live_windows++;
    return &key->mw;
}

static void unbind(struct key *window) {
    if (!window->region) return;
    window->region->windows--;
    window->region = NULL;
    device_of(window->pd->context)->count.bound_windows--;
}

int dealloc_mw(struct ibv_mw *mw) {
    LOCKED;
    unbind((struct key *)mw);
    device_of(mw->context)->count.live_windows--;
    free_key((struct key *)mw);
    return 0;
}

static char *bytes_of(struct key *key, uint64_t address, uint64_t len, unsigned access) {
    uint64_t offset = address - key->iova;
    bool is_inside = address >= key->iova && offset <= key->len && len <= key->len - offset;
    return is_inside && (key->access & access) == access ? key->start + offset : NULL;
}

char *local_bytes(struct ibv_pd *pd, const struct ibv_sge *entry, unsigned access) {
    struct key *key = find(pd, entry->lkey);
    return key && !key->is_window ? bytes_of(key, entry->addr, entry->length, access) : NULL;
}

char *remote_bytes(struct pair *pair, uint32_t rkey, uint64_t address, uint64_t len, unsigned access) {
    struct key *key = find(pair->ibv.pd, rkey);
    if (!key || (key->is_window && (!key->region || key->pair != pair->ibv.qp_num))) return NULL;
    return bytes_of(key, address, len, access);
}

/* As on an adapter, `ibv_mw.rkey` is left for the caller to update. */
bool bind_window(struct pair *pair, const struct request *request) {
    struct device *device = device_of(pair->ibv.context);
    const struct ibv_mw_bind_info *wanted = &request->wr.bind_mw.bind_info;
    struct key *window = in_slot(pair->ibv.pd, request->window), *region = find(pair->ibv.pd, request->region);
    unsigned access = wanted->mw_access_flags, needs = IBV_ACCESS_MW_BIND | (access & REMOTE_CHANGES ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!window || !window->is_window || window->region || (request->wr.bind_mw.rkey ^ window->value) >> 8) return false;
    if (!region || region->is_window || region->access & IBV_ACCESS_ZERO_BASED || access & ~WINDOW_FLAGS) return false;
    if (!wanted->length || !(window->start = bytes_of(region, wanted->addr, wanted->length, needs))) return false;
    window->iova = access & IBV_ACCESS_ZERO_BASED && !device->is.ignores_zero_based ? 0 : wanted->addr;
    window->value = request->wr.bind_mw.rkey, window->len = wanted->length, window->access = access;
    window->region = region, window->pair = pair->ibv.qp_num;
    region->windows++, device->count.bound_windows++;
    return true;
}

bool invalidate_window(struct pair *pair, uint32_t rkey) {
    struct key *window = find(pair->ibv.pd, rkey);
    if (!window || !window->is_window || (window->region && window->pair != pair->ibv.qp_num)) return false;
    unbind(window);
    return true;
}
