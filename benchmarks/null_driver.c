/* A stand-in for libcuda.so.1: an H100 that does nothing, at once. With it, only the host's time is left to measure. */

#include <stdint.h>
#include <string.h>

static uint64_t next_address = 1ull << 40;

static int succeed(void) { return 0; }
static int one(int *count) { return *count = 1, 0; }
static int zero(int *device) { return *device = 0, 0; }
static int version(int *number) { return *number = 13000, 0; }
static int not_capturing(void *stream, int *status) { return *status = 0, 0; }
static int handle(uint64_t *made) { return *made = next_address += 256, 0; }
static int allocate(uint64_t *address, uint64_t nbytes) { return *address = next_address += 1ull << 36, 0; }
static int memory(uint64_t *free, uint64_t *total) { return *free = *total = 80ull << 30, 0; }
static int download(void *destination, uint64_t source, size_t nbytes) { return memset(destination, 0, nbytes), 0; }

static int attribute(int *value, int which) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, SHARED_BYTES = 81 };
    return *value = which == MULTIPROCESSORS ? 132 : which == MAJOR ? 9 : which == SHARED_BYTES ? 228 << 10 : 0, 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int cuda_version, uint64_t flags, int *status) {
    static const struct { const char *name; void *function; } known[] = {
        {"cuDeviceGet", zero},           {"cuDeviceGetAttribute", attribute},  {"cuDeviceGetCount", one},
        {"cuDriverGetVersion", version}, {"cuDevicePrimaryCtxRetain", handle}, {"cuEventCreate", handle},
        {"cuGraphAddKernelNode", handle}, {"cuGraphCreate", handle},           {"cuGraphInstantiateWithFlags", handle},
        {"cuMemAlloc", allocate},        {"cuMemGetInfo", memory},             {"cuModuleGetFunction", handle},
        {"cuModuleLoadDataEx", handle},  {"cuStreamIsCapturing", not_capturing},
        {"cuMemcpyDtoHAsync", download}, {"cuGetProcAddress", cuGetProcAddress_v2},
    };
    *function = succeed;
    for (size_t at = 0; at < sizeof known / sizeof *known; at++)
        if (!strcmp(name, known[at].name)) *function = known[at].function;
    if (status) *status = 0;
    return 0;
}
