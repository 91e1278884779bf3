// Device memory for the test programs, from whichever driver the loader finds.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void driver(const char *name, void *first, void *second, size_t third) {
    int (*function)(void *, void *, size_t, void *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (!function || function(first, second, third, NULL)) fprintf(stderr, "%s failed\n", name), exit(1);
}

static unsigned char *on_device(size_t length) {
    void *context, *memory;
    driver("cuInit", 0, 0, 0);
    driver("cuDevicePrimaryCtxRetain", &context, 0, 0);
    driver("cuCtxPushCurrent_v2", context, 0, 0);
    driver("cuMemAlloc_v2", &memory, (void *)length, 0);
    return memory;
}

static void copy(void *to, const void *from, size_t length) {
    driver("cuMemcpyAsync", to, (void *)from, length);
    driver("cuStreamSynchronize", 0, 0, 0);
}
