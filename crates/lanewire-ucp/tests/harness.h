// What the test programs share: two workers of one process, and checks that end it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))
#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(condition) while (!(condition)) progress()
#define LONGEST (4 << 20)
#define ALL (~0ull)

static const size_t LENGTHS[] = {0, 1, 8, 49, 4096, 40000, LONGEST};
static const ucp_request_param_t PLAIN;
static ucp_context_h context;
static ucp_worker_h sender, receiver;
static ucp_ep_h forth, back;
static unsigned char from[LONGEST], to[LONGEST];

static unsigned progress(void) { return ucp_worker_progress(sender) + ucp_worker_progress(receiver); }

static void idle(void) {
    for (int turn = 0; turn < 20; turn++, usleep(1000))
        while (progress()) {}
}

static ucs_status_t finish(void *request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static ucp_ep_h connect_to(ucp_worker_h worker, ucp_worker_h peer) {
    ucp_address_t *address;
    size_t length;
    ucp_ep_h endpoint;
    OK(ucp_worker_get_address(peer, &address, &length));
    OK(ucp_ep_create(worker, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, &endpoint));
    ucp_worker_release_address(peer, address);
    return endpoint;
}

#define RUN(test) (test(), puts("passed: " #test), fflush(stdout))
