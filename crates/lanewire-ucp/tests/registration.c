// registration.h for UCP, where the handle is `memh`.
#include "registration.h"
#include <ucp/api/ucp.h>

#define OK(call) CHECK((call) == UCS_OK)

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;

static void progress(void) { ucp_worker_progress(worker); }

static void connect_to_partner(void) {
    static char other[1 << 16];
    ucp_address_t *own;
    size_t length;
    uint64_t features = UCP_FEATURE_TAG | UCP_FEATURE_AM;
    OK(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features}, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    OK(ucp_worker_get_address(worker, &own, &length));
    exchange(own, length, other, sizeof other);
    ucp_worker_release_address(worker, own);
    ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)other};
    if (is_sender) OK(ucp_ep_create(worker, &parameters, &endpoint));
}

static void *register_buffer(void *start, size_t length) {
    ucp_mem_h handle;
    ucp_mem_map_params_t parameters = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = start, .length = length};
    OK(ucp_mem_map(context, &parameters, &handle));
    return handle;
}

static void deregister(void *handle) { OK(ucp_mem_unmap(context, handle)); }

static void finish(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) progress();
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void tagged(unsigned char *buffer, struct Part part, void *handle) {
    ucp_request_param_t parameters = {.op_attr_mask = handle ? UCP_OP_ATTR_FIELD_MEMH : 0, .memh = handle};
    finish(is_sender ? ucp_tag_send_nbx(endpoint, buffer + part.offset, part.length, 1, &parameters)
                     : ucp_tag_recv_nbx(worker, buffer + part.offset, part.length, 1, ~0ull, &parameters));
}

static ucs_status_t keep_data(void *kept, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *parameters) {
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

static void active(unsigned char *buffer, struct Part part, void *handle) {
    static void *data;
    ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = handle};
    uint64_t fields = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    data = NULL;
    OK(ucp_worker_set_am_recv_handler(worker, &(ucp_am_handler_param_t){.field_mask = fields, .cb = keep_data, .arg = &data}));
    meet();
    while (!is_sender && !data) progress();
    finish(is_sender ? ucp_am_send_nbx(endpoint, 0, NULL, 0, buffer + part.offset, part.length, &parameters)
                     : ucp_am_recv_data_nbx(worker, data, buffer + part.offset, part.length, &parameters));
}

static void check_other_transfers(unsigned char *buffer, void *handle) { check(active, buffer, INNER, handle); }

static void disconnect(void) {
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}
