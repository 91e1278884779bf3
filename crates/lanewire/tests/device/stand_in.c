/* A stand-in for NVIDIA's driver, with two devices, written from the driver's manual.
 *
 * - Device addresses are pages without access, so the processor faults on them. The bytes lie elsewhere, in memfds.
 * - A stream does its work only when it is waited for, or at the third query.
 * - The allocator gives out the lowest free address, and new memory is not zeroed.
 * - What the manual calls undefined aborts the process: a copy outside an allocation, or freeing what a peer has mapped.
 * - stand_in_fail makes any call fail, stand_in_hold makes it wait, and stand_in_stop_at stops the process there.
 * - stand_in_count tells what is held.
 *
 * With -DWITH_HEADER it is compiled against <cuda.h>, which checks its declarations.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef WITH_HEADER
#include <cuda.h>
#else
typedef unsigned CUresult, CUpointer_attribute, CUmemAllocationHandleType, cuuint32_t;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct { char reserved[64]; } CUipcMemHandle;
typedef struct { int type, id; } CUmemLocation;
typedef struct { CUmemLocation location; int flags; } CUmemAccessDesc;
typedef struct { int type, requestedHandleTypes; CUmemLocation location; } CUmemAllocationProp;
typedef struct {
    size_t srcXInBytes, srcY; int srcMemoryType; const void *srcHost; CUdeviceptr srcDevice; void *srcArray; size_t srcPitch;
    size_t dstXInBytes, dstY; int dstMemoryType; void *dstHost; CUdeviceptr dstDevice; void *dstArray; size_t dstPitch;
    size_t WidthInBytes, Height;
} CUDA_MEMCPY2D;
#endif

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_READY = 600, UNKNOWN = 999 };
enum { DEVICES = 2, MAX_RANGES = 4096, PAGE = 4096 };
#define ARENA (1UL << 30)

enum Kind { FREE, OWN, OPENED, RESERVED, SEGMENT, PINNED };
static struct Range { enum Kind kind; CUdeviceptr start; size_t len; char *bytes; int fd, device, opens, has_access; ino_t inode; int is_synchronous; } ranges[MAX_RANGES];
static int range_count;

struct Work { struct Work *next; enum { COPY, SET, AWAIT_VALUE, AWAIT_EVENT } kind; CUdeviceptr to, from; size_t len, lines, to_pitch, from_pitch; CUstream other; };
struct CUstream_st { struct Work *first, *last; size_t queued, done; int queries; };
struct CUevent_st { CUstream stream; size_t position; int queries; };
struct CUctx_st { int is_active; struct CUstream_st default_stream; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[DEVICES];
static __thread CUcontext stack[8];
static __thread int depth;
static char *arena, failing[64], holding[64], stopping[64];
static long calls_to_spare, calls_to_fail, events, mappings_made, copies, calls_held;
static pid_t started_in;

static void undefined(const char *what) { fprintf(stderr, "the stand-in driver: %s\n", what); abort(); }
static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

/* `needs` is 1 for cuInit, and 2 for a current context too. */
static CUresult enter(const char *name, int needs) {
    if (needs && started_in != getpid()) return NOT_INITIALIZED;
    if (needs == 2 && !depth) return INVALID_CONTEXT;
    if (!strcmp(name, stopping)) *stopping = 0, raise(SIGSTOP);
    for (; !strcmp(name, holding); calls_held--) calls_held++, pthread_mutex_unlock(&lock), usleep(100), pthread_mutex_lock(&lock);
    if (calls_to_fail && !strncmp(name, failing, strlen(failing)) && calls_to_spare-- <= 0) {
        calls_to_fail--;
        return strstr(name, "Alloc") ? OUT_OF_MEMORY : UNKNOWN;
    }
    return 0;
}
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define ENTER(needs) LOCKED; CUresult refusal = enter(__func__, needs); if (refusal) return refusal

/* After `spared` more calls whose names start so, `count` of them fail. */
void stand_in_fail(const char *name, long spared, long count) {
    LOCKED;
    snprintf(failing, sizeof failing, "%s", name);
    calls_to_spare = spared, calls_to_fail = count;
}

/* Calls of this name wait, as behind a long kernel, until another name is given. */
void stand_in_hold(const char *name) { LOCKED; snprintf(holding, sizeof holding, "%s", name); }

/* The next call of this name stops the process, as a breakpoint would. */
void stand_in_stop_at(const char *name) { LOCKED; snprintf(stopping, sizeof stopping, "%s", name); }

long stand_in_count(const char *what) {
    LOCKED;
    long count = 0;
    for (struct Range *it = ranges; it < ranges + range_count; it++)
        count += !strcmp(what, "allocations") ? it->kind == OWN
               : !strcmp(what, "mappings") ? it->kind == OPENED || it->kind == RESERVED
               : !strcmp(what, "pinned blocks") ? it->kind == PINNED
               : !strcmp(what, "pinned bytes") && it->kind == PINNED ? it->len : 0;
    return !strcmp(what, "starts") ? started_in != 0 : !strcmp(what, "events") ? events : !strcmp(what, "calls held") ? calls_held
         : !strcmp(what, "mappings made") ? mappings_made : !strcmp(what, "copies") ? copies : count;
}

static struct Range *find(CUdeviceptr address, int kinds) {
    for (struct Range *it = ranges; it < ranges + range_count; it++)
        if (kinds >> it->kind & 1 && address - it->start < it->len) return it;
    return NULL;
}
#define MAPPED (1 << OWN | 1 << OPENED | 1 << SEGMENT)

static CUdeviceptr lowest_free(size_t len) {
    CUdeviceptr start = (CUdeviceptr)arena;
    for (struct Range *it = ranges; it < ranges + range_count; it++)
        if (it->kind != FREE && it->start < start + len && start < it->start + it->len)
            start = (it->start + it->len + PAGE - 1) / PAGE * PAGE, it = ranges - 1;
    return start + len <= (CUdeviceptr)arena + ARENA ? start : 0;
}

static struct Range *add(enum Kind kind, CUdeviceptr start, size_t len, int fd) {
    struct Range *it = ranges;
    struct stat status = {0};
    while (it < ranges + range_count && it->kind != FREE) it++;
    if (it == ranges + MAX_RANGES) undefined("too many ranges");
    range_count += it == ranges + range_count;
    char *bytes = fd < 0 || fstat(fd, &status) ? NULL : mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED) undefined("mmap failed");
    *it = (struct Range){ kind, start, len, bytes, fd, depth ? stack[depth - 1] - contexts : 0, 1, kind != SEGMENT, status.st_ino };
    return it;
}

static CUresult drop(struct Range *it) {
    if (it->bytes) munmap(it->bytes, it->len), close(it->fd);
    it->kind = FREE;
    return 0;
}

static int new_file(size_t len) {
    int fd = memfd_create("stand-in", MFD_CLOEXEC);
    return fd < 0 || ftruncate(fd, len) ? -1 : fd;
}

static int is_on_device(CUdeviceptr address) { return address - (CUdeviceptr)arena < ARENA; }

/* Where an address's bytes really are. It cuts `len` to what is contiguous there. */
static char *locate(CUdeviceptr address, size_t *len) {
    if (!is_on_device(address)) return (char *)address;
    struct Range *it = find(address, MAPPED);
    if (!it || !it->has_access) undefined("a copy reaches device memory that is not mapped");
    if (*len > it->start + it->len - address) *len = it->start + it->len - address;
    return it->bytes + (address - it->start);
}

static int run(CUstream stream, size_t position) {
    for (struct Work *work; stream->done < position; stream->done++, stream->first = work->next, free(work)) {
        work = stream->first;
        if (work->kind == AWAIT_VALUE && *(volatile uint32_t *)work->to < work->from) return 0;
        if (work->kind == AWAIT_EVENT && !run(work->other, work->from)) return 0;
        for (size_t line = 0; line < work->lines; line++)
            for (size_t done = 0, len; done < work->len; done += len) {
                len = work->len - done;
                char *to = locate(work->to + line * work->to_pitch + done, &len);
                char *from = work->kind == COPY ? locate(work->from + line * work->from_pitch + done, &len) : NULL;
                from ? memmove(to, from, len) : memset(to, work->from, len);
            }
    }
    return 1;
}

static CUresult await(CUstream stream, size_t position) {
    while (!run(stream, position)) pthread_mutex_unlock(&lock), usleep(100), pthread_mutex_lock(&lock);
    return 0;
}

static CUresult query(CUstream stream, size_t position, int *queries) {
    return stream->done >= position || (++*queries % 3 == 0 && run(stream, position)) ? 0 : NOT_READY;
}

static CUstream named(CUstream stream) { return (uintptr_t)stream <= 2 ? &stack[depth - 1]->default_stream : stream; }

static CUresult queue(CUstream stream, struct Work work) {
    struct Work *new = malloc(sizeof work);
    *new = work, stream = named(stream);
    *(stream->first ? &stream->last->next : &stream->first) = new;
    stream->last = new, stream->queued++, copies += work.kind == COPY;
    return 0;
}

CUresult cuInit(unsigned flags) {
    ENTER(0);
    if (started_in) return started_in == getpid() ? 0 : NOT_INITIALIZED;
    arena = mmap(NULL, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED) return OUT_OF_MEMORY;
    started_in = getpid();
    return 0;
}

CUresult cuGetErrorString(CUresult code, const char **text) { *text = code == (CUresult)OUT_OF_MEMORY ? "out of memory" : "the stand-in refuses"; return 0; }
CUresult cuDeviceGetCount(int *count) { ENTER(1); *count = DEVICES; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { ENTER(1); *device = ordinal; return ordinal < DEVICES ? 0 : INVALID_DEVICE; }
CUresult cuDeviceGetName(char *name, int len, CUdevice device) { ENTER(1); snprintf(name, len, "stand-in %d", device); return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { ENTER(1); (*context = contexts + device)->is_active = 1; return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) { ENTER(1); *is_active = contexts[device].is_active; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { ENTER(2); *device = stack[depth - 1] - contexts; return 0; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { ENTER(1); if (depth == 8) undefined("contexts pile up"); stack[depth++] = context; return 0; }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { ENTER(2); *context = stack[--depth]; return 0; }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr address) {
    ENTER(1);
    struct Range *it = find(address, MAPPED | 1 << PINNED);
    for (unsigned at = 0; at < count; at++) {
        if (names[at] == 2) *(unsigned *)values[at] = !it ? 0 : it->kind == PINNED ? 1 : 2;
        else if (names[at] == 6) *(unsigned *)values[at] = it && it->is_synchronous;
        else if (names[at] == 9) *(int *)values[at] = it ? it->device : -2;
        else if (names[at] == 10) *(char *)values[at] = it && it->kind == OWN;
        else return INVALID_VALUE;
    }
    return 0;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address) {
    ENTER(2);
    struct Range *it = find(address, 1 << OWN);
    if (!it || name != 6) return INVALID_VALUE;
    it->is_synchronous = *(const unsigned *)value;
    await(named(0), named(0)->queued);
    return 0;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { ENTER(2); *stream = calloc(1, sizeof **stream); return 0; }
CUresult cuStreamQuery(CUstream stream) { ENTER(2); stream = named(stream); return query(stream, stream->queued, &stream->queries); }
CUresult cuStreamSynchronize(CUstream stream) { LOCKED; if (depth) await(named(stream), named(stream)->queued); return enter(__func__, 2); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { ENTER(2); return queue(stream, (struct Work){ .kind = AWAIT_EVENT, .other = event->stream, .from = event->position }); }
CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr at, cuuint32_t value, unsigned flags) { ENTER(2); return queue(stream, (struct Work){ .kind = AWAIT_VALUE, .to = at, .from = value }); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { ENTER(2); *event = calloc(1, sizeof **event); events++; return 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) { ENTER(2); *event = (struct CUevent_st){ named(stream), named(stream)->queued }; return 0; }
CUresult cuEventQuery(CUevent event) { ENTER(1); return query(event->stream, event->position, &event->queries); }
/* A wait that fails has ended all the same, as a real one does. */
CUresult cuEventSynchronize(CUevent event) { LOCKED; await(event->stream, event->position); return enter(__func__, 1); }
CUresult cuEventDestroy_v2(CUevent event) { LOCKED; free(event); events--; return 0; }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t len) {
    ENTER(2);
    int fd = len && len <= ARENA && (*address = lowest_free(len)) ? new_file(len) : -1;
    if (fd < 0) return len ? OUT_OF_MEMORY : INVALID_VALUE;
    memset(add(OWN, *address, len, fd)->bytes, 0xa5, len);
    return 0;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER(2);
    struct Range *it = find(address, 1 << OWN);
    struct flock other = { .l_type = F_WRLCK };
    if (!it || it->start != address) undefined("it frees what was not allocated");
    if (fcntl(it->fd, F_OFD_GETLK, &other) || other.l_type != F_UNLCK) undefined("it frees what a peer has mapped");
    return drop(it);
}

CUresult cuMemHostAlloc(void **start, size_t len, unsigned flags) {
    ENTER(2);
    if (posix_memalign(start, PAGE, len)) return OUT_OF_MEMORY;
    add(PINNED, (CUdeviceptr)memset(*start, 0x5a, len), len, -1);
    return 0;
}

CUresult cuMemFreeHost(void *start) { ENTER(2); drop(find((CUdeviceptr)start, 1 << PINNED)); free(start); return 0; }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t len, CUstream stream) {
    ENTER(2);
    return queue(stream, (struct Work){ .kind = SET, .to = to, .from = value, .len = len, .lines = 1 });
}

/* It returns before it has ended, unless the memory is marked. */
CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t len) {
    CUresult result = cuMemsetD8Async(to, value, len, 0);
    return result || !find(to, MAPPED)->is_synchronous ? result : cuStreamSynchronize(0);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) {
    ENTER(2);
    return queue(stream, (struct Work){ .kind = COPY, .to = to, .from = from, .len = len, .lines = 1 });
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *copy, CUstream stream) {
    ENTER(2);
    CUdeviceptr to = copy->dstMemoryType == 1 ? (CUdeviceptr)copy->dstHost : copy->dstDevice;
    CUdeviceptr from = copy->srcMemoryType == 1 ? (CUdeviceptr)copy->srcHost : copy->srcDevice;
    if (copy->WidthInBytes > copy->srcPitch || copy->WidthInBytes > copy->dstPitch) return INVALID_VALUE;
    return queue(stream, (struct Work){ NULL, COPY, to, from, copy->WidthInBytes, copy->Height, copy->dstPitch, copy->srcPitch });
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *len, CUdeviceptr address) {
    ENTER(2);
    struct Range *it = find(address, MAPPED);
    if (it) *start = it->start, *len = it->len;
    return it ? 0 : INVALID_VALUE;
}

struct Handle { pid_t process; int fd; ino_t inode; size_t len; };

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER(2);
    struct Range *it = find(address, 1 << OWN);
    if (it) memcpy(handle, &(struct Handle){ getpid(), it->fd, it->inode, it->len }, sizeof(struct Handle));
    return it ? 0 : INVALID_VALUE;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle bytes, unsigned flags) {
    ENTER(2);
    struct Handle handle;
    char path[64];
    memcpy(&handle, &bytes, sizeof handle);
    if (handle.process == getpid()) return INVALID_CONTEXT;
    for (struct Range *it = ranges; it < ranges + range_count; it++)
        if (it->kind == OPENED && it->inode == handle.inode) return it->opens++, *address = it->start, 0;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.fd);
    int fd = (*address = lowest_free(handle.len)) ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0) return INVALID_VALUE;
    fcntl(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK });
    if (add(OPENED, *address, handle.len, fd)->inode != handle.inode) undefined("it opens the handle of freed memory");
    mappings_made++;
    return 0;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(2);
    struct Range *it = find(address, 1 << OPENED);
    if (!it || it->start != address) undefined("it closes what was not opened");
    return --it->opens ? 0 : drop(it);
}

/* A handle of virtual memory is a descriptor. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t len, const CUmemAllocationProp *kind, unsigned long long flags) { ENTER(1); *handle = new_file(len); return 0; }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { LOCKED; if (close(handle)) undefined("it releases no handle"); return 0; }

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER(1);
    struct Range *it = find((CUdeviceptr)address, 1 << SEGMENT);
    if (it) *handle = dup(it->fd);
    return it ? 0 : INVALID_VALUE;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType kind, unsigned long long flags) { ENTER(1); *(int *)fd = dup(handle); return 0; }

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType kind) {
    ENTER(1);
    int copy = dup((intptr_t)fd);
    *handle = copy;
    return copy < 0 ? INVALID_VALUE : 0;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t len, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    ENTER(1);
    if (!(*address = lowest_free(len))) return OUT_OF_MEMORY;
    add(RESERVED, *address, len, -1);
    mappings_made++;
    return 0;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t len) {
    ENTER(1);
    if (find(address, 1 << SEGMENT) || !find(address, 1 << RESERVED)) undefined("it frees addresses that are mapped, or not reserved");
    return drop(find(address, 1 << RESERVED));
}

CUresult cuMemMap(CUdeviceptr address, size_t len, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER(1);
    if (offset || !find(address, 1 << RESERVED) || !find(address + len - 1, 1 << RESERVED) || lseek(handle, 0, SEEK_END) != (off_t)len) return INVALID_VALUE;
    add(SEGMENT, address, len, dup(handle));
    return 0;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t len) {
    ENTER(1);
    struct Range *it = find(address, 1 << SEGMENT);
    return it && it->start == address && it->len == len ? drop(it) : INVALID_VALUE;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t len, const CUmemAccessDesc *access, size_t count) {
    ENTER(1);
    for (struct Range *it; len; address += it->len, len -= it->len) {
        if (!(it = find(address, 1 << SEGMENT)) || it->len > len) return INVALID_VALUE;
        it->has_access = 1;
    }
    return 0;
}
