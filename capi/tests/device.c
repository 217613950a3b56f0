/* A simulated device with one allocation, whose address is reused. */
#include "counting.h"

struct device {
    pincache_allocation_t allocation;
    int queries, result;
};

static int allocation_at(void *context, const void *addr, pincache_allocation_t *allocation)
{
    struct device *device = context;
    device->queries++;
    if ((uintptr_t) addr - (uintptr_t) device->allocation.addr < device->allocation.len)
        *allocation = device->allocation;
    return device->result;
}

int main(void)
{
    char *host = map_pages(1), *on_device = map_pages(4);
    CHECK_OK(mprotect(on_device, 4 * PAGE, PROT_NONE));
    struct device device = {.allocation = {on_device, 4 * PAGE, .id = 1, .device = 3}};
    struct backend backend = {0};
    pincache_config_t *config = quiet_config();
    CHECK_OK(pincache_config_set_device_memory(config, allocation_at, &device));
    pincache_t *cache = start(&backend, config);

    /* The whole allocation is registered, once. */
    pincache_reg_t *old = hold(cache, on_device + PAGE, 1), *reg;
    const pincache_request_t *request = pincache_handle(old);
    CHECK(request->addr == on_device && request->len == 4 * PAGE);
    CHECK(request->memory == PINCACHE_MEMORY_DEVICE && request->device == 3);
    use(cache, on_device + 3 * PAGE, 1);
    CHECK_EQ(backend.registered, 1);

    /* Host hits ask nothing. */
    use(cache, host, 1);
    device.queries = 0;
    use(cache, host, 1);
    CHECK_EQ(device.queries, 0);

    /* A new allocation at the address retires the old entry, though it is held. */
    device.allocation.id++;
    CHECK(!is_cached(cache, on_device));
    reg = hold(cache, on_device, 1);
    CHECK(pincache_handle(reg) != pincache_handle(old));
    pincache_release(cache, old);
    pincache_release(cache, reg);

    device.result = -ENODEV;
    CHECK(!is_cached(cache, on_device));
    CHECK_EQ(pincache_register(cache, on_device, 1, 0, 0, &reg), -ENODEV);
    finish(&backend);
    return 0;
}
