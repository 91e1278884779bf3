/* What this machine can do between two pinned processes with no library in the way.
 *
 *   cc -O2 -o floors floors.c && ./floors [NAME...]
 *
 * Prints "name value unit" a line. Latencies are half a round trip; MB is 2^20 bytes, as in
 * ucx_perftest. Sockets use 127.0.0.1 only.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 1024, CHUNK = 32 << 10, CHUNKS = 16, MB = 1 << 20, LARGEST = 64 * MB, DATAGRAM = 1472, SEGMENTS = 44 };

typedef struct { _Alignas(64) atomic_long seq; long payload; } Slot;
typedef struct { _Alignas(128) atomic_long n; } Count;
static struct { Slot ring[2][SLOTS]; Count sent, taken, ready, steps[2]; _Alignas(4096) char chunk[CHUNKS][CHUNK]; } *shm;
static int sock[2], cores[2];
static char *buffer, *mapped;
static pid_t child;
static double start;

#define LOAD(x) atomic_load_explicit(&(x), memory_order_acquire)
#define STORE(x, v) atomic_store_explicit(&(x), (v), memory_order_release)

static void must(int ok, const char *what) { if (!ok) { perror(what); exit(1); } }
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec * 1e-9; }

static void shm_lat(int me, long n, long size) {
    for (long i = 1; i <= n; i++) {
        Slot *out = &shm->ring[me][i % SLOTS], *in = &shm->ring[!me][i % SLOTS];
        if (me) while (LOAD(in->seq) != i) {}
        out->payload = i;
        STORE(out->seq, i);
        if (!me) while (LOAD(in->seq) != i) {}
    }
}

static void shm_rate(int me, long n, long size) {
    for (long i = 1, taken = 0; i <= n; i++) {
        Slot *slot = &shm->ring[0][i % SLOTS];
        if (me) {
            while (LOAD(slot->seq) != i) {}
            must(slot->payload == i, "payload");
            if (i % (SLOTS / 4) == 0 || i == n) STORE(shm->taken.n, i);
        } else {
            while (i - taken >= SLOTS) taken = LOAD(shm->taken.n);
            slot->payload = i;
            STORE(slot->seq, i);
        }
    }
    while (LOAD(shm->taken.n) != n) {}
}

/* Private buffer to private buffer: one core copies in while the other copies out. */
static void shm_pipeline(int me, long n, long size) {
    long total = n * size / CHUNK;
    for (long i = 0; i < total; i++) {
        char *mine = buffer + i * CHUNK % size;
        if (me) {
            while (LOAD(shm->sent.n) <= i) {}
            memcpy(mine, shm->chunk[i % CHUNKS], CHUNK);
            STORE(shm->taken.n, i + 1);
        } else {
            while (i - LOAD(shm->taken.n) >= CHUNKS) {}
            memcpy(shm->chunk[i % CHUNKS], mine, CHUNK);
            STORE(shm->sent.n, i + 1);
        }
    }
    while (LOAD(shm->taken.n) != total) {}
}

static void meet(int me, long step) {
    STORE(shm->steps[me].n, step);
    while (LOAD(shm->steps[!me].n) < step) {}
}

/* One copy of each message. As in ucx_perftest, the source is not rewritten. A quarter as many come first, untimed. */
static void single_copy(int me, long n, long size, void (*copy)(int, long)) {
    long warm_up = n / 4 + 1;
    for (long step = 1; step <= warm_up + n; step++) {
        meet(me, step);
        if (step == warm_up + 1) start = now();
        copy(me, size);
    }
    meet(me, warm_up + n + 1);
}

/* The parent receives, as Yama lets a process read its child and not the reverse. */
static void copy_by_kernel(int me, long size) {
    struct iovec io = { buffer, size };
    if (!me) must(process_vm_readv(child, &io, 1, &io, 1, 0) == size, "process_vm_readv");
}

static void copy_mapped_half(int me, long size) {
    char *source = mapped + me * size / 2;
    memcpy(source + size, source, size / 2);
}

static void kernel_one_core(int me, long n, long size) { single_copy(me, n, size, copy_by_kernel); }

static void mapped_both_cores(int me, long n, long size) {
    memset(mapped + me * size, 1 + me, size);
    single_copy(me, n, size, copy_mapped_half);
}

static void one_copy(int me, long n, long size) {
    for (long i = 0; !me && i < n; i++) { memcpy(buffer + size, buffer, size); __asm__ volatile("" ::: "memory"); }
}

static void put_all(int fd, long size) { for (long at = 0, k; at < size;) if ((k = send(fd, buffer + at, size - at, MSG_DONTWAIT)) > 0) at += k; }
static void get_all(int fd, long size) { for (long at = 0, k; at < size;) if ((k = recv(fd, buffer + at, size - at, MSG_DONTWAIT)) > 0) at += k; }

static void socket_lat(int me, long n, long size) {
    for (long i = 0; i < n; i++) {
        if (me) get_all(sock[me], size);
        put_all(sock[me], size);
        if (!me) get_all(sock[me], size);
    }
}

static void tcp_stream(int me, long n, long size) {
    for (long i = 0; i < n; i++) (me ? get_all : put_all)(sock[me], size);
    (me ? put_all : get_all)(sock[me], 1);
}

/* 1500-byte packets in offload batches, which loopback passes whole. The window is in shared memory: no acks are paid for. */
static void udp_stream(int me, long n, long size) {
    int on = 1, segment = DATAGRAM;
    setsockopt(sock[me], SOL_UDP, me ? UDP_GRO : UDP_SEGMENT, me ? &on : &segment, sizeof on);
    for (long i = 0; i < n; i++) {
        if (me) { get_all(sock[me], size); STORE(shm->taken.n, i + 1); }
        else { while (i - LOAD(shm->taken.n) >= 2) {} put_all(sock[me], size); }
    }
    while (LOAD(shm->taken.n) != n) {}
}

static void connect_pair(int type) {
    struct sockaddr_in at[2];
    for (int i = 0; i < 2; i++) {
        socklen_t len = sizeof at[i];
        at[i] = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
        sock[i] = socket(AF_INET, type, 0);
        must(!bind(sock[i], (void *)&at[i], len) && !getsockname(sock[i], (void *)&at[i], &len), "bind");
    }
    if (type == SOCK_STREAM) must(!listen(sock[1], 1), "listen");
    must(!connect(sock[0], (void *)&at[1], sizeof at[1]), "connect");
    if (type == SOCK_DGRAM) { must(!connect(sock[1], (void *)&at[0], sizeof at[0]), "connect"); return; }
    int listener = sock[1], on = 1;
    sock[1] = accept(listener, 0, 0);
    close(listener);
    for (int i = 0; i < 2; i++) setsockopt(sock[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

static const struct Floor { const char *name; void (*run)(int, long, long); long n, size; int socket; const char *unit; } floors[] = {
    { "shm_lat_8", shm_lat, 1000000, 8, 0, "us" },
    { "shm_rate_8", shm_rate, 30000000, 8, 0, "Mmsg/s" },
    { "shm_pipeline_64k", shm_pipeline, 60000, 64 << 10, 0, "MB/s" },
    { "shm_pipeline_1m", shm_pipeline, 4000, MB, 0, "MB/s" },
    { "shm_pipeline_64m", shm_pipeline, 40, 64 * MB, 0, "MB/s" },
    { "memcpy_1m", one_copy, 10000, MB, 0, "MB/s" },
    { "memcpy_64m", one_copy, 60, 64 * MB, 0, "MB/s" },
    { "tcp_lat_8", socket_lat, 30000, 8, SOCK_STREAM, "us" },
    { "tcp_bw_1m", tcp_stream, 2000, MB, SOCK_STREAM, "MB/s" },
    { "udp_lat_8", socket_lat, 50000, 8, SOCK_DGRAM, "us" },
    { "udp_bw_mtu1500", udp_stream, 40000, DATAGRAM * SEGMENTS, SOCK_DGRAM, "MB/s" },
    { "mapped_both_cores_64k", mapped_both_cores, 80000, 64 << 10, 0, "MB/s" },
    { "mapped_both_cores_1m", mapped_both_cores, 6000, MB, 0, "MB/s" },
    { "mapped_both_cores_64m", mapped_both_cores, 32, 64 * MB, 0, "MB/s" },
    { "kernel_one_core_64k", kernel_one_core, 20000, 64 << 10, 0, "MB/s" },
    { "kernel_one_core_1m", kernel_one_core, 1200, MB, 0, "MB/s" },
    { "kernel_one_core_64m", kernel_one_core, 12, 64 * MB, 0, "MB/s" },
};

static void measure(const struct Floor *f) {
    memset(shm, 0, sizeof *shm);
    if (f->socket) connect_pair(f->socket);
    must(!posix_memalign((void **)&buffer, 4096, 2 * f->size), "allocate");
    fflush(stdout);
    int me = !(child = fork());
    alarm(30);
    cpu_set_t cpu;
    CPU_ZERO(&cpu);
    CPU_SET(cores[me], &cpu);
    must(!sched_setaffinity(0, sizeof cpu, &cpu), "pin");
    memset(buffer, 1 + me, 2 * f->size);
    atomic_fetch_add(&shm->ready.n, 1);
    while (LOAD(shm->ready.n) < 2) {}
    start = now();
    f->run(me, f->n, f->size);
    double each = (now() - start) / f->n;
    if (me) _exit(0);
    waitpid(child, 0, 0);
    free(buffer);
    if (f->socket) { close(sock[0]); close(sock[1]); }
    double value = !strcmp(f->unit, "us") ? each / 2 * 1e6 : !strcmp(f->unit, "MB/s") ? f->size / each / MB : 1e-6 / each;
    printf("%s %.5g %s\n", f->name, value, f->unit);
}

int main(int argc, char **argv) {
    shm = mmap(0, sizeof *shm, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    mapped = mmap(0, 2 * LARGEST, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    must(shm != MAP_FAILED && mapped != MAP_FAILED, "mmap");
    cpu_set_t allowed;
    must(!sched_getaffinity(0, sizeof allowed, &allowed), "read the allowed cores");
    if (CPU_COUNT(&allowed) < 2) { fprintf(stderr, "needs two cores\n"); return 1; }
    for (int core = 0, found = 0; found < 2; core++) if (CPU_ISSET(core, &allowed)) cores[found++] = core;
    for (size_t i = 0; i < sizeof floors / sizeof *floors; i++) {
        int wanted = argc == 1;
        for (int a = 1; a < argc; a++) wanted |= !strcmp(argv[a], floors[i].name);
        if (wanted) measure(&floors[i]);
    }
}
