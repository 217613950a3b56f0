/*
 * Accelerator memory, with a stand-in for the GPU: a shared file, whose truncation frees and allocates
 * at one address with no monitor seeing it. On 5.0 it fills in the accelerator framework's table. On 4.1
 * it passes for a CUDA build, and exports that build's functions.
 *
 * Usage: accelerator rounds|constant-id|unidentified
 */
#include <mpi.h>

#include "transport.h"

extern struct abi_accelerator opal_accelerator __attribute__((weak));

enum { ROUNDS = 10, PAGES = 8 };

static struct transport transport;
static struct {
    int file;
    char *memory;
    uint64_t id, flags;
    int range_result;
} device = {.id = 1};

static int check_addr(const void *addr, int *ordinal, uint64_t *flags)
{
    *ordinal = 3;
    *flags = device.flags;
    return device.memory && (uintptr_t) addr - (uintptr_t) device.memory < PAGES * PAGE;
}

static int get_address_range(int ordinal, const void *addr, void **base, size_t *size)
{
    CHECK(check_addr(addr, &ordinal, &(uint64_t){0}));
    *base = device.memory;
    *size = PAGES * PAGE;
    return device.range_result;
}

static int get_buffer_id(int ordinal, const void *addr, uint64_t *id)
{
    CHECK(check_addr(addr, &ordinal, &(uint64_t){0}));
    *id = device.id;
    return ABI_SUCCESS;
}

bool opal_cuda_check_one_buf(char *addr, void *convertor)
{
    (void) convertor;
    return check_addr(addr, &(int){0}, &(uint64_t){0});
}

int mca_common_cuda_get_address_range(void *base, size_t *size, void *addr)
{
    return get_address_range(0, addr, base, size);
}

void mca_common_cuda_get_buffer_id(struct abi_registration *reg)
{
    get_buffer_id(0, reg->base, &reg->tail.gpu.buffer_id);
}

/* Each round allocates anew and uses two parts of the allocation. */
static void rounds(const char *name, uint32_t flags, uint64_t id_step)
{
    int stale = 0, pins = transport.ring.pins;
    for (char round = 1; round <= ROUNDS; round++) {
        renew_file(device.file, PAGES * PAGE);
        device.id += id_step;
        memset(device.memory, round, PAGES * PAGE);
        stale += read_through_cache(&transport, device.memory + PAGE, flags) != round ||
                 read_through_cache(&transport, device.memory + 5 * PAGE, flags) != round;
    }
    printf("%s: stale=%d pins=%d\n", name, stale, transport.ring.pins - pins);
}

static void transport_sees_the_allocation(uint32_t flags)
{
    struct pinned *pinned = hold(&transport, device.memory + PAGE, 1, flags, 0);
    CHECK_PTR(pinned->base.base, device.memory);
    CHECK_PTR(pinned->base.bound, device.memory + PAGES * PAGE - 1);
    CHECK_EQ(pinned->flags & ABI_FLAG_ACCELERATOR_MEMORY, ABI_FLAG_ACCELERATOR_MEMORY);
    CHECK_EQ(pinned->base.tail.gpu.buffer_id, device.id);
    release(&transport, pinned);
}

/* Run with cache_shared_mappings, so that the stand-in would be cached if it were taken for host memory. */
static void unidentified(void)
{
    device.id = 0;
    rounds("no id", 0, 0);
    device.id = 1;
    device.range_result = ABI_ERROR;
    rounds("no range", ABI_FLAG_ACCELERATOR_MEMORY, 0);
    device.range_result = ABI_SUCCESS;
    device.flags = ABI_ACCELERATOR_UNIFIED_MEMORY;
    rounds("unified", 0, 0);
}

int main(int argc, char **argv)
{
    CHECK_EQ(argc, 2);
    mca_rcache_base_registration_t_class.instance_size = ABI_GPU_REGISTRATION_SIZE;
    MPI_Init(NULL, NULL);
    if (&opal_accelerator) {
        opal_accelerator.check_addr = check_addr;
        opal_accelerator.get_address_range = get_address_range;
        opal_accelerator.get_buffer_id = get_buffer_id;
    }
    CHECK(transport_open(&transport, "test"));
    device.memory = map_file(&device.file, PAGES * PAGE);

    if (strcmp(argv[1], "unidentified") == 0) {
        unidentified();
    } else {
        uint64_t id_step = strcmp(argv[1], "constant-id") != 0;
        rounds("flagged", ABI_FLAG_ACCELERATOR_MEMORY, id_step);
        transport_sees_the_allocation(ABI_FLAG_ACCELERATOR_MEMORY);
        /* As the uct BTL asks. */
        rounds("unflagged", 0, id_step);
    }
    transport_close(&transport);
    MPI_Finalize();
    return 0;
}
