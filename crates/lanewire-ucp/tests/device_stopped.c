// A peer stops while it has this process's device memory mapped. The stand-in aborts if that is freed too early.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "gpu.h"
#include "harness.h"

static int channel;
static pid_t peer;
static atomic_int is_resumed;
static unsigned char *memory;

static void tell(const void *bytes, size_t length) { CHECK(write(channel, bytes, length) == (ssize_t)length); }

static void *hear(void) {
    static char bytes[4096];
    CHECK(read(channel, bytes, sizeof bytes) > 0);
    return bytes;
}

static void start(void) {
    ucp_address_t *address;
    size_t length;
    memory = on_device(LONGEST);
    OK(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA}, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &sender));
    receiver = sender;
    OK(ucp_worker_get_address(sender, &address, &length));
    tell(address, length);
    OK(ucp_ep_create(sender, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = hear()}, &forth));
}

static void be_the_peer(void) {
    void (*stop_at)(const char *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "stand_in_stop_at");
    ucp_rkey_h key;
    uintptr_t address = *(uintptr_t *)hear();
    OK(ucp_ep_rkey_unpack(forth, hear(), &key));
    for (int round = 0; round < 2; round++) OK(finish(ucp_get_nbx(forth, memory, LONGEST, address, key, &PLAIN)));
    stop_at("cuMemcpyAsync");
    CHECK(finish(ucp_get_nbx(forth, memory, LONGEST, address, key, &PLAIN)) != UCS_OK);
    CHECK(finish(ucp_put_nbx(forth, from, 8, address, key, &PLAIN)) != UCS_OK || finish(ucp_ep_flush_nbx(forth, &PLAIN)) != UCS_OK);
    stop_at("cuMemcpyAsync");
    ucp_tag_recv_nbx(receiver, memory, LONGEST, 1, ALL, &PLAIN);
    UNTIL(0);
}

static void *resume_late(void *unused) {
    usleep(1300000);
    is_resumed = 1;
    kill(peer, SIGCONT);
    return NULL;
}

// Returns once the peer has stopped. A thread resumes it after more than a second.
static void await_stop(void) {
    pthread_t thread;
    int status;
    UNTIL(waitpid(peer, &status, WUNTRACED | WNOHANG));
    CHECK(WIFSTOPPED(status));
    is_resumed = 0;
    CHECK(!pthread_create(&thread, NULL, resume_late, NULL));
}

static void unmapping_waits(void) {
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = memory, .length = LONGEST};
    ucp_mem_h region;
    void *packed;
    size_t length;
    OK(ucp_mem_map(context, &params, &region));
    OK(ucp_rkey_pack(context, region, &packed, &length));
    tell(&memory, sizeof memory), tell(packed, length);
    await_stop();
    OK(ucp_mem_unmap(context, region));
    CHECK(is_resumed);
    driver("cuMemFree_v2", memory, 0, 0);
}

static void a_send_outlasts_a_forced_close(void) {
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *sent = ucp_tag_send_nbx(forth, memory = on_device(LONGEST), LONGEST, 1, &PLAIN);
    await_stop();
    OK(finish(ucp_ep_close_nbx(forth, &force)));
    CHECK(finish(sent) == UCS_ERR_CANCELED && is_resumed);
    driver("cuMemFree_v2", memory, 0, 0);
}

int main(void) {
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) && (peer = fork()) >= 0);
    channel = ends[!peer], close(ends[!!peer]);
    if (!peer) prctl(PR_SET_PDEATHSIG, SIGKILL), start(), be_the_peer();
    start();
    RUN(unmapping_waits);
    RUN(a_send_outlasts_a_forced_close);
    kill(peer, SIGKILL);
    ucp_worker_destroy(sender);
}
