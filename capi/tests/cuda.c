/* The built-in CUDA query, linked against a stand-in driver that reuses addresses. */
#include "counting.h"

int cuMemAlloc_v2(uint64_t *address, size_t size);
int cuMemAllocManaged(uint64_t *address, size_t size, unsigned flags);
int cuMemFree_v2(uint64_t address);

int main(void)
{
    pincache_config_t *config = quiet_config();
    CHECK_EQ(pincache_config_use_cuda(config), DRIVER_WORKS ? 0 : -ENODEV);
    struct backend backend = {0};
    pincache_t *cache = start(&backend, config);
    use(cache, map_pages(1), 1);

    if (DRIVER_WORKS) {
        uint64_t first, second, managed;
        CHECK_OK(cuMemAlloc_v2(&first, 65536));
        use(cache, (void *) (uintptr_t) (first + 60000), 1);
        CHECK(is_cached(cache, (void *) (uintptr_t) first));
        CHECK(cuMemFree_v2(first) == 0 && cuMemAlloc_v2(&second, 65536) == 0 && second == first);
        CHECK(!is_cached(cache, (void *) (uintptr_t) second));

        pincache_reg_t *reg;
        CHECK_OK(cuMemAllocManaged(&managed, 65536, 1));
        CHECK_EQ(pincache_register(cache, (void *) (uintptr_t) managed, 1, 0, 0, &reg), -EIO);
    }
    CHECK(strstr(pincache_last_error(), DRIVER_WORKS ? "managed" : "CUDA_ERROR_NO_DEVICE"));
    finish(&backend);
    return 0;
}
