// Long transfers from and into a buffer that the program has registered, between two processes on the devices rxe0 and rxe1.
// New pages then replace the registered ones, while their handle stays open. This file checks the bytes, and scripts/rdma-tests
// counts the registrations and copies. A program for one interface defines the functions that are declared here.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))

enum { LENGTH = 256 << 10, WATCHDOG_SECONDS = 120 };
// Without a handle, the first would be registered for its transfer, and the second would be copied.
static const struct Part { size_t offset, length; } WHOLE = {0, LENGTH}, INNER = {4099, 100000};
static int is_sender, partner;

static void connect_to_partner(void);
static void *register_buffer(void *start, size_t length);
static void deregister(void *handle);
// Each moves a part of the sender's buffer into the receiver's, and waits for the end. Only `tagged` takes a null handle.
typedef void Transfer(unsigned char *buffer, struct Part part, void *handle);
static Transfer tagged;
static void check_other_transfers(unsigned char *buffer, void *handle);
static void progress(void);
static void disconnect(void);

static void exchange(const void *own, size_t length, void *other, size_t room) {
    CHECK(send(partner, own, length, 0) == (ssize_t)length);
    ssize_t received;
    while ((received = recv(partner, other, room, MSG_DONTWAIT)) < 0) progress();
    CHECK(received > 0);
}

static void meet(void) { exchange("", 1, &(char){0}, 1); }

static unsigned char *map_pages(void *at) {
    void *start = mmap(at, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

// Each transfer has its own bytes, so those of old pages cannot pass for it.
static void check(Transfer *transfer, unsigned char *buffer, struct Part part, void *handle) {
    static unsigned char pattern[LENGTH + 256];
    static int number;
    for (size_t i = 0; !number && i < sizeof pattern; i++) pattern[i] = i % 251;
    unsigned char *bytes = pattern + ++number;
    if (is_sender) memcpy(buffer + part.offset, bytes, part.length);
    transfer(buffer, part, handle);
    CHECK(!memcmp(buffer + part.offset, bytes, part.length));
}

int main(void) {
    int sockets[2], status;
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t child = fork();
    CHECK(child >= 0);
    alarm(WATCHDOG_SECONDS);
    is_sender = child > 0;
    partner = sockets[is_sender];
    close(sockets[!is_sender]);
    setenv("LANEWIRE_DEVICES", is_sender ? "lo,rxe0" : "lo,rxe1", 1);
    connect_to_partner();

    unsigned char *buffer = map_pages(NULL);
    void *handle = register_buffer(buffer, LENGTH);
    check(tagged, buffer, WHOLE, handle);
    check(tagged, buffer, INNER, handle);
    check_other_transfers(buffer, handle);

    map_pages(buffer);
    check(tagged, buffer, WHOLE, NULL);
    void *newer = register_buffer(buffer, LENGTH);
    check(tagged, buffer, INNER, newer);

    meet();
    deregister(newer);
    deregister(handle);
    disconnect();
    if (is_sender) CHECK(waitpid(child, &status, 0) == child && status == 0);
}
