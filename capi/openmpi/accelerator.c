#include "accelerator.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include "abi.h"

/* New in 5.0. */
extern struct abi_accelerator opal_accelerator __attribute__((weak));

/* Of a table of another size, only the first operation is known. */
static bool table_is_known;

/* 4.1's. Two are in a library that Open MPI's own components load, so none can be linked to. */
static struct {
    bool (*is_on_device)(const void *addr, void *convertor);
    int (*get_address_range)(void *base, size_t *size, const void *addr);
    void (*get_buffer_id)(struct abi_registration *reg);
} cuda;

static size_t size_of_symbol(const void *symbol)
{
    Dl_info info;
    const ElfW(Sym) *entry = NULL;
    return dladdr1(symbol, &info, (void **) &entry, RTLD_DL_SYMENT) && entry ? entry->st_size : 0;
}

static void look_up(void)
{
    if (&opal_accelerator) {
        table_is_known = size_of_symbol(&opal_accelerator) == sizeof opal_accelerator;
    } else if (abi_has_buffer_id()) {
        cuda.is_on_device = dlsym(RTLD_DEFAULT, "opal_cuda_check_one_buf");
        cuda.get_address_range = dlsym(RTLD_DEFAULT, "mca_common_cuda_get_address_range");
        cuda.get_buffer_id = dlsym(RTLD_DEFAULT, "mca_common_cuda_get_buffer_id");
        dlerror();
    }
}

bool accelerator_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_up);
    return &opal_accelerator || cuda.is_on_device;
}

/* Both of these return false for host memory. They leave the id 0 if they cannot find it out. */

static bool ask_framework(const void *addr, pincache_allocation_t *found)
{
    int device = ABI_NO_DEVICE;
    uint64_t flags = 0, id = 0;
    int answer = opal_accelerator.check_addr ? opal_accelerator.check_addr(addr, &device, &flags) : 0;
    /* Unified memory keeps its id while its pages migrate. */
    if (answer > 0 && table_is_known && !(flags & ABI_ACCELERATOR_UNIFIED_MEMORY) &&
        opal_accelerator.get_address_range(device, addr, &found->addr, &found->len) == ABI_SUCCESS &&
        opal_accelerator.get_buffer_id(device, found->addr, &id) == ABI_SUCCESS) {
        found->id = id;
        found->device = device < 0 ? 0 : (uint32_t) device;
    }
    return answer != 0;
}

static bool ask_cuda(const void *addr, pincache_allocation_t *found)
{
    if (!cuda.is_on_device || !cuda.is_on_device(addr, NULL))
        return false;
    if (cuda.get_address_range && cuda.get_buffer_id &&
        cuda.get_address_range(&found->addr, &found->len, addr) == ABI_SUCCESS) {
        struct abi_registration reg = {.base = found->addr};
        cuda.get_buffer_id(&reg);
        found->id = reg.tail.gpu.buffer_id;
    }
    return true;
}

enum memory_kind accelerator_classify(const void *addr, pincache_allocation_t *allocation)
{
    pincache_allocation_t found = {0};
    if (!(&opal_accelerator ? ask_framework(addr, &found) : ask_cuda(addr, &found)))
        return MEMORY_HOST;
    /* Some versions of the ROCm component succeed, and give every buffer the id 0. */
    if (found.id == 0 || found.len == 0)
        return MEMORY_UNIDENTIFIED;
    *allocation = found;
    return MEMORY_IDENTIFIED;
}

int accelerator_query(void *unused, const void *addr, pincache_allocation_t *allocation)
{
    (void) unused;
    accelerator_classify(addr, allocation);
    return 0;
}
