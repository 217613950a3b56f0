/* A stand-in for libcuda that follows the documented behaviour of the few calls that the tests
 * make. Its addresses are only numbers, and the lowest free one is reused at once.
 *
 * -DDRIVER_VERSION=N, -DINIT_STATUS=N and -DNO_POINTER_QUERY make it a driver that cannot be used.
 * -DNO_EXPORT and -DDMA_BUF_SUPPORTED=0 make it one that exports nothing.
 */
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef DRIVER_VERSION
#define DRIVER_VERSION 12040
#endif
#ifndef INIT_STATUS
#define INIT_STATUS 0
#endif
#ifndef DMA_BUF_SUPPORTED
#define DMA_BUF_SUPPORTED 1
#endif

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEINITIALIZED = 4, NO_DEVICE = 100,
       INVALID_DEVICE = 101, INVALID_CONTEXT = 201, OPERATING_SYSTEM = 304, NOT_SUPPORTED = 801 };
enum { CONTEXT = 1, MEMORY_TYPE = 2, SYNC_MEMOPS = 6, BUFFER_ID = 7, IS_MANAGED = 8, DEVICE_ORDINAL = 9,
       RANGE_START_ADDR = 11, RANGE_SIZE = 12, MAPPING_SIZE = 18, MAPPING_BASE_ADDR = 19 };
enum { DEVICE_ATTRIBUTE_DMA_BUF = 124, HANDLE_TYPE_DMA_BUF = 1 };
enum { HOST_MEMORY = 1, DEVICE_MEMORY = 2 };
enum { SLOTS = 16, SLOT_BYTES = 2 << 20, DEVICES = 4, STACK_DEPTH = 8 };

#define FIRST_ADDRESS UINT64_C(0x300000000000)

/* Each device has a primary context, and one that the program made and allocates in. */
static struct context {
    int references;
} primary[DEVICES], created[DEVICES];

static _Thread_local struct context *stack[STACK_DEPTH];
static _Thread_local int depth;

/* One mapping of SLOT_BYTES, with at most one buffer at its start. */
static struct slot {
    uint64_t id, start, range_start;
    size_t size, range_size, mapping_size;
    unsigned type, managed;
    int device;
    struct context *context; /* none within a reserved range */
    unsigned sync_memops;
} slots[SLOTS];

static uint64_t last_id;
static int initialized, current_device, query_status, set_status, export_status, primary_retains;

static int allocate(uint64_t *address, size_t size, unsigned type, unsigned managed)
{
    if (!initialized)
        return NOT_INITIALIZED;
    for (int i = 0; i < SLOTS && size <= SLOT_BYTES; i++) {
        if (slots[i].id == 0) {
            *address = FIRST_ADDRESS + (uint64_t)i * SLOT_BYTES;
            slots[i] = (struct slot){++last_id, *address, *address, size, size, SLOT_BYTES, type, managed,
                                     current_device, &created[current_device], 0};
            return SUCCESS;
        }
    }
    return OUT_OF_MEMORY;
}

static struct slot *slot_at(uint64_t address)
{
    for (int i = 0; i < SLOTS; i++)
        if (slots[i].id != 0 && address - slots[i].start < slots[i].size)
            return &slots[i];
    return NULL;
}

int cuDriverGetVersion(int *version)
{
    *version = DRIVER_VERSION;
    return SUCCESS;
}

int cuInit(unsigned flags)
{
    int status = flags == 0 ? INIT_STATUS : INVALID_VALUE;
    initialized |= status == SUCCESS;
    return status;
}

int cuGetErrorName(int status, const char **name)
{
    *name = status == DEINITIALIZED ? "CUDA_ERROR_DEINITIALIZED" : status == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuMemAlloc_v2(uint64_t *address, size_t size)
{
    return allocate(address, size, DEVICE_MEMORY, 0);
}

int cuMemAllocManaged(uint64_t *address, size_t size, unsigned flags)
{
    return flags ? allocate(address, size, DEVICE_MEMORY, 1) : INVALID_VALUE;
}

int cuMemAllocHost_v2(void **host, size_t size)
{
    uint64_t address = 0;
    int status = allocate(&address, size, HOST_MEMORY, 0);
    *host = (void *)(uintptr_t)address;
    return status;
}

int cuMemFree_v2(uint64_t address)
{
    struct slot *slot = slot_at(address);
    if (!slot || slot->start != address)
        return INVALID_VALUE;
    slot->id = 0;
    return SUCCESS;
}

#ifndef NO_POINTER_QUERY
int cuPointerGetAttributes(unsigned count, const int *attributes, void **answers, uint64_t address)
{
    if (!initialized)
        return NOT_INITIALIZED;
    if (query_status != SUCCESS)
        return query_status;

    /* An unknown pointer is no error: it gets null values. */
    const struct slot *found = slot_at(address);
    const struct slot slot = found ? *found : (struct slot){0};
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
        case CONTEXT: *(struct context **)answers[i] = slot.context; break;
        case MEMORY_TYPE: *(unsigned *)answers[i] = slot.type; break;
        case BUFFER_ID: *(unsigned long long *)answers[i] = slot.id; break;
        case IS_MANAGED: *(unsigned *)answers[i] = slot.managed; break;
        case DEVICE_ORDINAL: *(int *)answers[i] = slot.device; break;
        case RANGE_START_ADDR: *(uint64_t *)answers[i] = slot.range_start; break;
        case RANGE_SIZE: *(size_t *)answers[i] = slot.range_size; break;
        case MAPPING_BASE_ADDR: *(uint64_t *)answers[i] = slot.start; break;
        case MAPPING_SIZE: *(size_t *)answers[i] = slot.mapping_size; break;
        default: return INVALID_VALUE;
        }
    }
    return SUCCESS;
}
#endif

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    *value = DMA_BUF_SUPPORTED;
    return attribute == DEVICE_ATTRIBUTE_DMA_BUF && device < DEVICES ? SUCCESS : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(struct context **context, int device)
{
    *context = &primary[device];
    primary[device].references++;
    primary_retains++;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
    return primary[device].references-- > 0 ? SUCCESS : INVALID_CONTEXT;
}

int cuCtxPushCurrent_v2(struct context *context)
{
    if (!context || depth == STACK_DEPTH)
        return INVALID_VALUE;
    stack[depth++] = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(struct context **context)
{
    if (depth == 0)
        return INVALID_CONTEXT;
    *context = stack[--depth];
    return SUCCESS;
}

int cuCtxGetDevice(int *device)
{
    for (int i = 0; i < DEVICES && depth > 0; i++) {
        if (stack[depth - 1] == &created[i] || (stack[depth - 1] == &primary[i] && primary[i].references > 0)) {
            *device = i;
            return SUCCESS;
        }
    }
    return INVALID_CONTEXT;
}

/* Stricter than the documentation: the buffer's own context, or with none any of its device. */
static int in_context_of(const struct slot *slot)
{
    int device;
    return cuCtxGetDevice(&device) == SUCCESS && device == slot->device &&
           (!slot->context || slot->context == stack[depth - 1]);
}

int cuPointerSetAttribute(const void *value, int attribute, uint64_t address)
{
    struct slot *slot = slot_at(address);
    if (!slot || attribute != SYNC_MEMOPS)
        return INVALID_VALUE;
    if (!in_context_of(slot))
        return INVALID_CONTEXT;
    if (!slot->context)
        return NOT_SUPPORTED;
    if (set_status == SUCCESS)
        slot->sync_memops = *(const unsigned *)value;
    return set_status;
}

#ifndef NO_EXPORT
/* Its dma-buf is a file of the range's size that starts with the range's address. */
int cuMemGetHandleForAddressRange(void *handle, uint64_t address, size_t size, int type, unsigned long long flags)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const struct slot *first = slot_at(address);
    if (!first || size == 0 || address % page || size % page || type != HANDLE_TYPE_DMA_BUF || flags)
        return INVALID_VALUE;
    if (!in_context_of(first))
        return INVALID_CONTEXT;
    for (size_t offset = 0; offset < size; offset += page) {
        const struct slot *slot = slot_at(address + offset);
        if (!slot || (slot != first && (slot->context || first->context)))
            return INVALID_VALUE;
    }
    if (export_status != SUCCESS)
        return export_status;

    int fd = memfd_create("stand-in-dma-buf", MFD_CLOEXEC);
    if (fd < 0 || write(fd, &address, sizeof address) < 0 || ftruncate(fd, (off_t)size) < 0)
        return OPERATING_SYSTEM;
    *(int *)handle = fd;
    return SUCCESS;
}
#endif

/* The rest is not CUDA's: it lets a test set the scene. */

void stand_in_use_device(int device)
{
    current_device = device;
}

void stand_in_fail_queries(int status)
{
    query_status = status;
}

void stand_in_fail_settings(int status)
{
    set_status = status;
}

void stand_in_fail_exports(int status)
{
    export_status = status;
}

/* Makes the program's own context of a device current. */
void stand_in_enter(int device)
{
    cuCtxPushCurrent_v2(&created[device]);
}

/* The depth of this thread's stack, how often a primary context was retained, and how many still are. */
void stand_in_count_contexts(int counts[3])
{
    counts[0] = depth;
    counts[1] = primary_retains;
    counts[2] = 0;
    for (int i = 0; i < DEVICES; i++)
        counts[2] += primary[i].references;
}

unsigned stand_in_syncs_memops(uint64_t address)
{
    return slot_at(address)->sync_memops;
}

/* Makes the buffer at an address one mapping within a larger reserved range, as cuMemMap does. */
void stand_in_reserve_around(uint64_t address)
{
    struct slot *slot = slot_at(address);
    slot->context = NULL;
    slot->mapping_size = slot->size;
    slot->range_start = FIRST_ADDRESS;
    slot->range_size = (size_t)SLOTS * SLOT_BYTES;
}
