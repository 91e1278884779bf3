// Each kind of UCP's calls, from and into a GPU's memory.
#include "gpu.h"
#include "harness.h"

static unsigned char *source, *target;
static size_t length;

static void expect_and_clear(void) {
    copy(to, target, length + 1);
    CHECK(!memcmp(from, to, length) && to[length] == 0);
    copy(target, memset(to, 0, length), length);
}

static void for_each_length(void (*transfer)(void)) {
    for (size_t index = 1; index < sizeof LENGTHS / sizeof *LENGTHS; index++) {
        length = LENGTHS[index] - (LENGTHS[index] == LONGEST);
        transfer();
        expect_and_clear();
    }
}

static void exchange(void *from, void *into, size_t count, const ucp_request_param_t *param) {
    void *sent = ucp_tag_send_nbx(forth, from, count, 1, param);
    OK(finish(ucp_tag_recv_nbx(receiver, into, count, 1, ALL, param)));
    OK(finish(sent));
}

static void tagged(void) { exchange(source, target, length, &PLAIN); }
static void tagged_messages(void) { for_each_length(tagged); }

// The driver's synchronous calls may return before they have ended.
static void sends_after_memset(void) {
    unsigned char *fresh = on_device(64), got[64];
    for (size_t value = 1; value < 3; value++) {
        driver("cuMemsetD8_v2", fresh, (void *)value, 64);
        exchange(fresh, got, 64, &PLAIN);
        CHECK(got[63] == value);
    }
}

static void listed(void) {
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    ucp_dt_iov_t picked[] = {{source, 1}, {source + 1, length - 1}}, placed[] = {{target, length - 1}, {target + length - 1, 1}};
    exchange(picked, placed, 2, &param);
}
static void lists(void) { for_each_length(listed); }

static void streamed(void) {
    ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    void *sent = ucp_stream_send_nbx(forth, source, length, &PLAIN);
    OK(finish(ucp_stream_recv_nbx(back, target, length, &(size_t){0}, &whole)));
    OK(finish(sent));
}
static void streams(void) { for_each_length(streamed); }

static ucs_status_t keep(void *kept, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param) {
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

static void *kept;
static uint32_t flags;

static void active(void) {
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    kept = NULL;
    void *sent = ucp_am_send_nbx(forth, 1, "head", 4, source, length, &param);
    UNTIL(kept);
    OK(finish(ucp_am_recv_data_nbx(receiver, kept, target, length, &PLAIN)));
    OK(finish(sent));
}

static void active_messages(void) {
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG, .id = 1, .cb = keep, .arg = &kept};
    OK(ucp_worker_set_am_recv_handler(receiver, &handler));
    for_each_length(active);
    flags = UCP_AM_SEND_FLAG_EAGER;
    for_each_length(active);
}

static ucp_rkey_h key;
static ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE};

static void accessed(void) {
    OK(finish(ucp_put_nbx(forth, source, length, (uintptr_t)mapped.address, key, &PLAIN)));
    OK(finish(ucp_ep_flush_nbx(forth, &PLAIN)));
    OK(finish(ucp_get_nbx(forth, target, length, (uintptr_t)mapped.address, key, &PLAIN)));
}

static void puts_gets_and_no_atomics(void) {
    for (int allocates = 0; allocates < 2; allocates++) {
        ucp_mem_map_params_t params = {
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                          allocates * (UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE),
            .address = allocates ? NULL : on_device(LONGEST), .length = LONGEST, .flags = UCP_MEM_MAP_ALLOCATE, .memory_type = UCS_MEMORY_TYPE_CUDA};
        ucp_mem_h memory;
        void *packed;
        uint64_t number = 1;
        OK(ucp_mem_map(context, &params, &memory));
        OK(ucp_mem_query(memory, &mapped));
        CHECK(mapped.mem_type == UCS_MEMORY_TYPE_CUDA);
        OK(ucp_rkey_pack(context, memory, &packed, &(size_t){0}));
        OK(ucp_ep_rkey_unpack(forth, packed, &key));
        for_each_length(accessed);
        ucp_request_param_t fetching = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER, .datatype = ucp_dt_make_contig(8), .reply_buffer = &number};
        CHECK(finish(ucp_atomic_op_nbx(forth, UCP_ATOMIC_OP_ADD, &number, 1, (uintptr_t)mapped.address, key, &fetching)) != UCS_OK);
        CHECK(finish(ucp_atomic_op_nbx(forth, UCP_ATOMIC_OP_ADD, source, 1, (uintptr_t)mapped.address, key, &fetching)) == UCS_ERR_UNSUPPORTED);
        OK(ucp_mem_unmap(context, memory));
    }
}

int main(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    for (size_t at = 0; at < LONGEST; at++) from[at] = 1 + at % 251;
    OK(ucp_init(&params, NULL, &context));
    OK(ucp_context_query(context, &attributes));
    CHECK(attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1);
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &sender));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &receiver));
    forth = connect_to(sender, receiver), back = connect_to(receiver, sender);
    copy(source = on_device(LONGEST), from, LONGEST);
    copy(target = on_device(LONGEST), to, LONGEST);
    RUN(tagged_messages);
    RUN(sends_after_memset);
    RUN(lists);
    RUN(streams);
    RUN(active_messages);
    RUN(puts_gets_and_no_atomics);
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
}
