// What programs rely on in UCP. It must pass on UCX and on Lanewire alike. Two workers of one process talk to each other.
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>

#include "harness.h"

struct received {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

static void on_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data) {
    struct received *received = user_data;
    *received = (struct received){received->calls + 1, status, *info};
}

static void *receive(size_t room, ucp_tag_t tag, ucp_tag_t mask, struct received *received) {
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv = on_receive,
        .user_data = received};
    *received = (struct received){0};
    memset(to, 0, room);
    return ucp_tag_recv_nbx(receiver, to, room, tag, mask, &param);
}

static void *send_tag(size_t length, ucp_tag_t tag) { return ucp_tag_send_nbx(forth, from, length, tag, &PLAIN); }

static void tags_match_under_a_mask(void) {
    struct received received;
    for (size_t index = 0; index < 2 * sizeof LENGTHS / sizeof *LENGTHS; index++) {
        size_t length = LENGTHS[index / 2];
        void *sent = index % 2 ? send_tag(length, 0xf00000000000ab12) : NULL;
        idle();
        void *request = receive(LONGEST, 0xab00, 0xff00, &received);
        sent = index % 2 ? sent : send_tag(length, 0xf00000000000ab12);
        OK(finish(request));
        OK(finish(sent));
        CHECK(received.calls == 1 && received.info.sender_tag == 0xf00000000000ab12 && received.info.length == length);
        CHECK(!memcmp(from, to, length));
    }
}

// No progress is made before the receives, so the messages are still where they arrived.
static void messages_that_have_just_come_keep_their_order(void) {
    struct received received;
    for (size_t length = 0; length < 60; length++) OK(finish(send_tag(length, 0x100 + length)));
    OK(finish(receive(60, 0x103, ALL, &received)));
    CHECK(received.info.length == 3);
    for (size_t length = 0; length < 60; length += length == 2 ? 2 : 1) {
        OK(finish(receive(60, 0x100, 0x100, &received)));
        CHECK(received.calls == 1 && received.info.sender_tag == 0x100 + length && !memcmp(from, to, length));
    }
    for (size_t length = 0; length < 60; length++) {
        OK(finish(send_tag(length, 1)));
        CHECK(finish(receive(30, 1, ALL, &received)) == (length > 30 ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK));
        CHECK(received.calls == 1 && (length > 30 || (received.info.length == length && !memcmp(from, to, length))));
    }
}

static void a_long_message_is_truncated(void) {
    struct received received;
    void *request = receive(10, 1, ALL, &received);
    to[10] = 0xee;
    OK(finish(send_tag(100, 1)));
    CHECK(finish(request) == UCS_ERR_MESSAGE_TRUNCATED && received.info.sender_tag == 1 && to[10] == 0xee);
}

static void a_cancelled_receive_calls_back_at_once(void) {
    struct received received;
    void *request = receive(8, 2, ALL, &received);
    ucp_request_cancel(receiver, request);
    CHECK(received.calls == 1 && received.status == UCS_ERR_CANCELED && finish(request) == UCS_ERR_CANCELED);
}

static void a_freed_receive_goes_on_without_its_callback(void) {
    struct received received;
    ucp_request_free(receive(8, 3, ALL, &received));
    OK(finish(send_tag(8, 3)));
    UNTIL(!memcmp(from, to, 8));
    CHECK(received.calls == 0);
}

static void initialise_request(void *request) { *(int *)request = 7; }

static void a_request_keeps_the_programs_bytes(void) {
    struct received received;
    for (int use = 0; use < 2; use++) {
        int *request = receive(8, 4, ALL, &received);
        CHECK(*request == 7 + use);
        *request = 8 - use;
        ucp_request_cancel(receiver, request);
        ucp_request_free(request);
    }
}

static void a_request_may_lie_in_the_programs_memory(void) {
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attributes));
    char *memory = memset(malloc(attributes.request_size), 0xff, attributes.request_size);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = memory + attributes.request_size};
    ucp_tag_recv_info_t info;
    OK(finish(send_tag(5, 5)));
    idle();
    CHECK(!UCS_PTR_IS_ERR(ucp_tag_recv_nbx(receiver, to, 8, 5, ALL, &param)));
    UNTIL(ucp_tag_recv_request_test(param.request, &info) != UCS_INPROGRESS);
    CHECK(info.length == 5 && info.sender_tag == 5);
    free(memory);
}

static void a_synchronous_send_waits_for_its_match(void) {
    struct received received;
    void *sent = ucp_tag_send_sync_nbx(forth, from, 8, 6, &PLAIN);
    idle();
    CHECK(ucp_request_check_status(sent) == UCS_INPROGRESS);
    OK(finish(receive(8, 6, ALL, &received)));
    OK(finish(sent));
}

static void a_probe_may_remove_its_message(void) {
    ucp_tag_recv_info_t info;
    void *sent = send_tag(40000, 7);
    UNTIL(ucp_tag_probe_nb(receiver, 7, ALL, 0, &info));
    ucp_tag_message_h message = ucp_tag_probe_nb(receiver, 7, ALL, 1, &info);
    CHECK(message && info.length == 40000 && !ucp_tag_probe_nb(receiver, 7, ALL, 0, &info));
    OK(finish(ucp_tag_msg_recv_nbx(receiver, memset(to, 0, 40000), 40000, message, &PLAIN)));
    OK(finish(sent));
    CHECK(!memcmp(from, to, 40000));
}

// A generic datatype of every second byte.
struct strided {
    unsigned char *start;
    size_t count;
};
static int conversions;

static void *start_unpack(void *unused, void *start, size_t count) {
    struct strided *state = malloc(sizeof *state);
    *state = (struct strided){start, count};
    conversions++;
    return state;
}
static void *start_pack(void *unused, const void *start, size_t count) { return start_unpack(NULL, (void *)start, count); }
static size_t packed_size(void *state) { return ((struct strided *)state)->count; }
static size_t pack(void *opaque, size_t offset, void *out, size_t room) {
    struct strided *state = opaque;
    size_t length = room < state->count - offset ? room : state->count - offset;
    for (size_t at = 0; at < length; at++) ((unsigned char *)out)[at] = state->start[2 * (offset + at)];
    return length;
}
static ucs_status_t unpack(void *state, size_t offset, const void *in, size_t length) {
    for (size_t at = 0; at < length; at++) ((struct strided *)state)->start[2 * (offset + at)] = ((unsigned char *)in)[at];
    return UCS_OK;
}
static void end_conversion(void *state) {
    conversions--;
    free(state);
}

static void datatypes_are_converted(void) {
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end_conversion};
    ucp_request_param_t generic = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE}, listed = generic;
    OK(ucp_dt_create_generic(&ops, NULL, &generic.datatype));
    void *request = ucp_tag_recv_nbx(receiver, memset(to, 0, 200000), 100000, 8, ALL, &generic);
    OK(finish(ucp_tag_send_nbx(forth, from, 100000, 8, &generic)));
    OK(finish(request));
    for (size_t at = 0; at < 200000; at++) CHECK(to[at] == (at % 2 ? 0 : from[at]));
    CHECK(conversions == 0);
    ucp_dt_destroy(generic.datatype);

    listed.datatype = ucp_dt_make_iov();
    ucp_dt_iov_t sources[] = {{from, 3}, {NULL, 0}, {from + 3, 59997}}, targets[] = {{to, 50000}, {to + 50000, 20000}};
    memset(to, 0, 70000);
    request = ucp_tag_recv_nbx(receiver, targets, 2, 8, ALL, &listed);
    OK(finish(ucp_tag_send_nbx(forth, sources, 3, 8, &listed)));
    OK(finish(request));
    CHECK(!memcmp(from, to, 60000) && !to[60000]);
}

static struct {
    size_t count, length;
    void *data;
    uint64_t kind;
    ucp_ep_h reply;
} active;

static ucs_status_t on_active(void *unused, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *param) {
    CHECK(header_length == 100 && !memcmp(header, from + active.count, 100));
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
    active.count++, active.length = length, active.data = data, active.kind = param->recv_attr, active.reply = param->reply_ep;
    return length ? UCS_INPROGRESS : UCS_OK;
}

static void a_handler_may_keep_its_data(void) {
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = 9,
        .flags = UCP_AM_FLAG_PERSISTENT_DATA,
        .cb = on_active};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY};
    OK(ucp_worker_set_am_recv_handler(receiver, &handler));
    for (size_t index = 0; index < sizeof LENGTHS / sizeof *LENGTHS; index++) {
        size_t length = LENGTHS[index];
        void *sent = ucp_am_send_nbx(forth, 9, from + index, 100, from, length, &param);
        UNTIL(active.count > index);
        CHECK(active.length == length && active.reply);
        if (active.kind & UCP_AM_RECV_ATTR_FLAG_RNDV) {
            OK(finish(ucp_am_recv_data_nbx(receiver, active.data, memset(to, 0, length), length, &PLAIN)));
            CHECK(!memcmp(from, to, length));
        } else if (length) {
            idle();
            CHECK(!memcmp(from, active.data, length));
            ucp_am_data_release(receiver, active.data);
        }
        OK(finish(sent));
    }
}

static ucs_status_t refuse(void *unused, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param) {
    return UCS_ERR_NO_MEMORY;
}

static void a_handlers_refusal_reaches_the_sender(void) {
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = 10, .cb = refuse};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV};
    OK(ucp_worker_set_am_recv_handler(receiver, &handler));
    CHECK(finish(ucp_am_send_nbx(forth, 10, NULL, 0, from, 100, &param)) == UCS_ERR_NO_MEMORY);
    CHECK(finish(ucp_am_send_nbx(forth, 10, NULL, 0, from, LONGEST, &param)) == UCS_ERR_NO_MEMORY);
}

static void stream_between(ucp_ep_h source, ucp_ep_h target) {
    ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    size_t length;
    void *first = ucp_stream_send_nbx(source, from, 10, &PLAIN);
    void *second = ucp_stream_send_nbx(source, from + 10, LONGEST - 10, &PLAIN);
    memset(to, 0, LONGEST);
    OK(finish(ucp_stream_recv_nbx(target, to, 1000, &length, &whole)));
    OK(finish(ucp_stream_recv_nbx(target, to + 1000, LONGEST - 1000, &length, &whole)));
    OK(finish(first));
    OK(finish(second));
    CHECK(!memcmp(from, to, LONGEST));
}

static void a_stream_has_no_boundaries(void) {
    stream_between(forth, back);
    stream_between(back, forth);
}

static uint64_t fetch(ucp_atomic_op_t operation, uint64_t operand, uint64_t reply, void *address, ucp_rkey_h key) {
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(8),
                                 .reply_buffer = &reply};
    OK(finish(ucp_atomic_op_nbx(forth, operation, &operand, 1, (uintptr_t)address, key, &param)));
    return reply;
}

static void access_memory(void *own) {
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = own,
        .length = LONGEST,
        .flags = own ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    size_t length;
    OK(ucp_mem_map(context, &params, &memory));
    OK(ucp_mem_query(memory, &attributes));
    OK(ucp_rkey_pack(context, memory, &packed, &length));
    OK(ucp_ep_rkey_unpack(forth, packed, &key));
    ucp_rkey_buffer_release(packed);
    char *start = attributes.address;
    OK(finish(ucp_put_nbx(forth, from, 8, (uintptr_t)start, key, &PLAIN)));
    OK(finish(ucp_put_nbx(forth, from + 8, LONGEST - 8, (uintptr_t)start + 8, key, &PLAIN)));
    OK(finish(ucp_worker_flush_nbx(sender, &PLAIN)));
    CHECK(!memcmp(from, start, LONGEST));
    OK(finish(ucp_get_nbx(forth, memset(to, 0, LONGEST), LONGEST - 3, (uintptr_t)start + 3, key, &PLAIN)));
    CHECK(!memcmp(from + 3, to, LONGEST - 3));

    fetch(UCP_ATOMIC_OP_SWAP, 5, 0, start + 8, key);
    CHECK(fetch(UCP_ATOMIC_OP_ADD, 2, 0, start + 8, key) == 5);
    CHECK(fetch(UCP_ATOMIC_OP_CSWAP, 6, 100, start + 8, key) == 7);
    CHECK(fetch(UCP_ATOMIC_OP_CSWAP, 7, 12, start + 8, key) == 7);
    CHECK(fetch(UCP_ATOMIC_OP_XOR, 5, 0, start + 8, key) == 12);
    uint32_t operand = 3, before = *(uint32_t *)(start + 16);
    ucp_request_param_t narrow = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(4)};
    OK(finish(ucp_atomic_op_nbx(forth, UCP_ATOMIC_OP_ADD, &operand, 1, (uintptr_t)start + 16, key, &narrow)));
    OK(finish(ucp_ep_flush_nbx(forth, &PLAIN)));
    CHECK(*(uint64_t *)(start + 8) == 9 && *(uint32_t *)(start + 16) == before + 3 && !memcmp(start + 20, from + 20, 4));
    ucp_rkey_destroy(key);
    OK(ucp_mem_unmap(context, memory));
}

static void memory_is_accessed_by_its_address(void) {
    void *own = malloc(LONGEST);
    access_memory(own);
    access_memory(NULL);
    free(own);
}

static void a_message_or_a_signal_wakes_an_armed_worker(void) {
    struct pollfd readable = {.events = POLLIN};
    struct received received;
    OK(ucp_worker_get_efd(receiver, &readable.fd));
    void *request = receive(8, 10, ALL, &received);
    for (int signals = 0; signals < 2; signals++) {
        idle();
        UNTIL(ucp_worker_arm(receiver) == UCS_OK);
        if (signals) {
            OK(ucp_worker_signal(receiver));
        } else {
            CHECK(send_tag(8, 10) == NULL);
        }
        while (poll(&readable, 1, 1) == 0) ucp_worker_progress(sender);
    }
    OK(finish(request));
}

static void *exchange(void *tag) {
    for (uint64_t number = 0, got; number < 200; number++) {
        void *request = ucp_tag_recv_nbx(receiver, &got, 8, (uintptr_t)tag, ALL, &PLAIN);
        OK(finish(ucp_tag_send_nbx(forth, &number, 8, (uintptr_t)tag, &PLAIN)));
        OK(finish(request));
        CHECK(got == number);
    }
    return NULL;
}

static void threads_share_a_worker(void) {
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, exchange, (void *)11));
    exchange((void *)12);
    CHECK(!pthread_join(other, NULL));
}

static void on_failure(void *status, ucp_ep_h endpoint, ucs_status_t failure) { *(ucs_status_t *)status = failure; }
static void on_request(ucp_conn_request_h request, void *out) { *(ucp_conn_request_h *)out = request; }

static ucp_ep_h open_endpoint(ucp_worker_h worker, ucp_ep_params_t params, ucs_status_t *failure) {
    ucp_ep_h endpoint;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_failure, failure};
    OK(ucp_ep_create(worker, &params, &endpoint));
    return endpoint;
}

static void a_listener_accepts_or_rejects(void) {
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_conn_request_h request;
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = {(void *)&any, sizeof any},
                                    .conn_handler = {on_request, &request}};
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucp_listener_h listener;
    OK(ucp_listener_create(receiver, &params, &listener));
    OK(ucp_listener_query(listener, &bound));
    ucp_ep_params_t dialling = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                                .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                .sockaddr = {(void *)&bound.sockaddr, sizeof any}};
    for (int accepts = 0; accepts < 2; accepts++) {
        ucs_status_t client_failure = UCS_OK, server_failure = UCS_OK;
        request = NULL;
        ucp_ep_h client = open_endpoint(sender, dialling, &client_failure);
        UNTIL(request);
        if (accepts) {
            void *sent = ucp_tag_send_nbx(client, from, 8, 15, &PLAIN);
            void *flushed = ucp_worker_flush_nbx(sender, &PLAIN);
            idle();
            CHECK(UCS_PTR_IS_PTR(flushed) && ucp_request_check_status(flushed) == UCS_INPROGRESS);
            ucp_ep_params_t accepting = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
            ucp_ep_h server = open_endpoint(receiver, accepting, &server_failure);
            OK(finish(flushed));
            OK(finish(sent));
            OK(finish(ucp_tag_recv_nbx(receiver, to, 8, 15, ALL, &PLAIN)));
            stream_between(client, server);
            stream_between(server, client);
            OK(finish(ucp_ep_close_nbx(server, &PLAIN)));
        } else {
            OK(ucp_listener_reject(listener, request));
        }
        UNTIL(client_failure != UCS_OK);
        CHECK(client_failure == (accepts ? UCS_ERR_CONNECTION_RESET : UCS_ERR_REJECTED) && server_failure == UCS_OK);
        finish(ucp_ep_close_nbx(client, &forced));
    }
    ucp_listener_destroy(listener);
}

static void a_close_delivers_what_was_sent(void) {
    static unsigned char source[LONGEST];
    struct received received;
    ucp_ep_h endpoint = connect_to(sender, receiver);
    void *request = receive(LONGEST, 13, ALL, &received);
    void *sent = ucp_tag_send_nbx(endpoint, memcpy(source, from, LONGEST), LONGEST, 13, &PLAIN);
    OK(finish(ucp_ep_flush_nbx(endpoint, &PLAIN)));
    UNTIL(to[0]);
    OK(finish(ucp_ep_close_nbx(endpoint, &PLAIN)));
    OK(finish(sent));
    OK(finish(request));
    CHECK(!memcmp(from, to, LONGEST));
}

static void a_forced_close_ends_a_send_in_the_programs_memory(void) {
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucs_status_t failure;
    size_t length;
    OK(ucp_context_query(context, &attributes));
    OK(ucp_worker_get_address(receiver, (ucp_address_t **)&params.address, &length));
    char *memory = malloc(attributes.request_size);
    ucp_request_param_t own = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = memory + attributes.request_size};
    ucp_ep_h endpoint = open_endpoint(sender, params, &failure);
    CHECK(ucp_tag_send_sync_nbx(endpoint, from, 8, 14, &own) == own.request);
    idle();
    finish(ucp_ep_close_nbx(endpoint, &forced));
    UNTIL(ucp_request_check_status(own.request) != UCS_INPROGRESS);
    CHECK(ucp_request_check_status(own.request) == UCS_ERR_CANCELED);
    free(memory);
}

// With an argument, the workers are for one thread.
static void a_peer_that_no_transport_reaches_is_refused(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_config_t *config;
    ucp_context_h lonely;
    ucp_worker_h worker;
    ucp_address_t *address;
    ucp_ep_h endpoint;
    size_t length;
    unsetenv("LANEWIRE_TRANSPORTS");
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "TLS", "self"));
    OK(ucp_init(&params, config, &lonely));
    OK(ucp_worker_create(lonely, &(ucp_worker_params_t){0}, &worker));
    OK(ucp_worker_get_address(receiver, &address, &length));
    ucp_ep_params_t to_receiver = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    CHECK(ucp_ep_create(worker, &to_receiver, &endpoint) == UCS_ERR_UNREACHABLE);
    ucp_worker_release_address(receiver, address);
    ucp_worker_destroy(worker);
    ucp_cleanup(lonely);
    ucp_config_release(config);
}

int main(int count, char **arguments) {
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                    UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP,
        .request_size = sizeof(int),
        .request_init = initialise_request};
    ucp_worker_params_t threaded = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_MULTI};
    if (count > 1) threaded.thread_mode = UCS_THREAD_MODE_SINGLE;
    for (size_t at = 0; at < LONGEST; at++) from[at] = 1 + at % 251;
    OK(ucp_init(&params, NULL, &context));
    OK(ucp_worker_create(context, &threaded, &sender));
    OK(ucp_worker_create(context, &threaded, &receiver));
    forth = connect_to(sender, receiver), back = connect_to(receiver, sender);
    RUN(tags_match_under_a_mask);
    RUN(messages_that_have_just_come_keep_their_order);
    RUN(a_long_message_is_truncated);
    RUN(a_cancelled_receive_calls_back_at_once);
    RUN(a_freed_receive_goes_on_without_its_callback);
    RUN(a_request_keeps_the_programs_bytes);
    RUN(a_request_may_lie_in_the_programs_memory);
    RUN(a_synchronous_send_waits_for_its_match);
    RUN(a_probe_may_remove_its_message);
    RUN(datatypes_are_converted);
    RUN(a_handler_may_keep_its_data);
    RUN(a_handlers_refusal_reaches_the_sender);
    RUN(a_stream_has_no_boundaries);
    RUN(memory_is_accessed_by_its_address);
    RUN(a_message_or_a_signal_wakes_an_armed_worker);
    if (count == 1) RUN(threads_share_a_worker);
    RUN(a_listener_accepts_or_rejects);
    RUN(a_peer_that_no_transport_reaches_is_refused);
    RUN(a_close_delivers_what_was_sent);
    RUN(a_forced_close_ends_a_send_in_the_programs_memory);
    OK(finish(ucp_ep_close_nbx(forth, &PLAIN)));
    OK(finish(ucp_ep_close_nbx(back, &PLAIN)));
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
}
