/* A stand-in for libcuda that follows the documented behaviour of the few calls that the tests
 * make. Its addresses are only numbers, and the lowest free one is reused at once.
 *
 * -DDRIVER_VERSION=N, -DINIT_STATUS=N and -DNO_POINTER_QUERY make it a driver that cannot be used.
 */
#include <stddef.h>
#include <stdint.h>

#ifndef DRIVER_VERSION
#define DRIVER_VERSION 12040
#endif
#ifndef INIT_STATUS
#define INIT_STATUS 0
#endif

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEINITIALIZED = 4, NO_DEVICE = 100 };
enum { MEMORY_TYPE = 2, BUFFER_ID = 7, IS_MANAGED = 8, DEVICE_ORDINAL = 9, RANGE_START_ADDR = 11, RANGE_SIZE = 12,
       MAPPING_SIZE = 18, MAPPING_BASE_ADDR = 19 };
enum { HOST_MEMORY = 1, DEVICE_MEMORY = 2 };
enum { SLOTS = 16, SLOT_BYTES = 2 << 20 };

#define FIRST_ADDRESS UINT64_C(0x300000000000)

/* One mapping of SLOT_BYTES, with at most one buffer at its start. */
static struct slot {
    uint64_t id, start, range_start;
    size_t size, range_size, mapping_size;
    unsigned type, managed;
    int device;
} slots[SLOTS];

static uint64_t last_id;
static int initialized, current_device, query_status;

static int allocate(uint64_t *address, size_t size, unsigned type, unsigned managed)
{
    if (!initialized)
        return NOT_INITIALIZED;
    for (int i = 0; i < SLOTS && size <= SLOT_BYTES; i++) {
        if (slots[i].id == 0) {
            *address = FIRST_ADDRESS + (uint64_t)i * SLOT_BYTES;
            slots[i] = (struct slot){++last_id, *address, *address, size, size, SLOT_BYTES, type, managed, current_device};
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

/* The rest is not CUDA's: it lets a test set the scene. */

void stand_in_use_device(int device)
{
    current_device = device;
}

void stand_in_fail_queries(int status)
{
    query_status = status;
}

/* Makes the buffer at an address one mapping within a larger reserved range, as cuMemMap does. */
void stand_in_reserve_around(uint64_t address)
{
    struct slot *slot = slot_at(address);
    slot->mapping_size = slot->size;
    slot->range_start = FIRST_ADDRESS;
    slot->range_size = (size_t)SLOTS * SLOT_BYTES;
}
