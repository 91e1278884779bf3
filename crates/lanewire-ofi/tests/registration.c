// registration.h for libfabric, where the handle is the region's descriptor.
#include "../../lanewire-ucp/tests/registration.h"
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#define COMPLETE(call) \
    do { \
        ssize_t status; \
        completions = 0; \
        while ((status = (call)) == -FI_EAGAIN) progress(); \
        CHECK(!status); \
        while (!completions) progress(); \
    } while (0)

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *addresses;
static struct fid_cq *queue;
static struct fid_ep *endpoint;
static fi_addr_t peer;
static int completions;

static void progress(void) {
    ssize_t read = fi_cq_read(queue, &(struct fi_cq_entry){0}, 1);
    CHECK(read == 1 || read == -FI_EAGAIN);
    completions += read == 1;
}

static void connect_to_partner(void) {
    struct fi_info *hints = fi_allocinfo(), *info;
    char own[256], other[256];
    size_t length = sizeof own;
    hints->caps = FI_TAGGED | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_ALLOCATED;
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(!fi_domain(fabric, info, &domain, NULL));
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL));
    CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &queue, NULL));
    CHECK(!fi_endpoint(domain, info, &endpoint, NULL));
    CHECK(!fi_ep_bind(endpoint, &addresses->fid, 0));
    CHECK(!fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV));
    CHECK(!fi_enable(endpoint));
    CHECK(!fi_getname(&endpoint->fid, own, &length));
    exchange(own, length, other, sizeof other);
    CHECK(fi_av_insert(addresses, other, 1, &peer, 0, NULL) == 1);
    fi_freeinfo(hints);
    fi_freeinfo(info);
}

static void *register_buffer(void *start, size_t length) {
    struct fid_mr *region;
    uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    CHECK(!fi_mr_reg(domain, start, length, access, 0, 0, 0, &region, NULL));
    return region;
}

static void deregister(void *handle) { CHECK(!fi_close(handle)); }

static void tagged(unsigned char *buffer, struct Part part, void *handle) {
    void *start = buffer + part.offset, *descriptor = handle ? fi_mr_desc(handle) : NULL;
    COMPLETE(is_sender ? fi_tsend(endpoint, start, part.length, descriptor, peer, 1, NULL)
                       : fi_trecv(endpoint, start, part.length, descriptor, FI_ADDR_UNSPEC, 1, 0, NULL));
}

static uint64_t key_of_partner(void *handle) {
    uint64_t own = fi_mr_key(handle), other;
    exchange(&own, sizeof own, &other, sizeof other);
    return other;
}

static void put(unsigned char *buffer, struct Part part, void *handle) {
    uint64_t key = key_of_partner(handle);
    if (is_sender) COMPLETE(fi_write(endpoint, buffer + part.offset, part.length, fi_mr_desc(handle), peer, part.offset, key, NULL));
    meet();
}

static void get(unsigned char *buffer, struct Part part, void *handle) {
    uint64_t key = key_of_partner(handle);
    if (!is_sender) COMPLETE(fi_read(endpoint, buffer + part.offset, part.length, fi_mr_desc(handle), peer, part.offset, key, NULL));
    meet();
}

static void check_other_transfers(unsigned char *buffer, void *handle) {
    check(put, buffer, WHOLE, handle);
    check(get, buffer, WHOLE, handle);
}

static void disconnect(void) {
    struct fid *objects[] = {&endpoint->fid, &queue->fid, &addresses->fid, &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof objects / sizeof *objects; i++) CHECK(!fi_close(objects[i]));
}
