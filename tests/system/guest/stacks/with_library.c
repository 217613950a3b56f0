/* The one program here that links the C library. It caches verbs regions itself, and also calls verbs directly. */
#include <errno.h>
#include <inttypes.h>
#include <pincache.h>

#include "link.h"

enum { BUFFERS = 8 };

static int register_region(void *pd, const pincache_request_t *request, void **handle)
{
    *handle = ibv_reg_mr(pd, request->addr, request->len, request->access);
    return *handle ? 0 : -errno;
}

static int deregister_region(void *pd, void *handle)
{
    (void) pd;
    return -ibv_dereg_mr(handle);
}

int main(void)
{
    struct ibv_pd *pd = open_domain();
    pincache_t *cache;
    pincache_reg_t *hold;
    REQUIRE(pincache_create(NULL, register_region, deregister_region, pd, &cache) == 0);
    REQUIRE(pincache_register(cache, map(BYTES), BYTES, 0, 0, &hold) == 0);
    pincache_release(cache, hold);

    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        struct ibv_mr *mr = ibv_reg_mr(pd, map(BYTES), BYTES, 0);
        REQUIRE(mr && ibv_dereg_mr(mr) == 0);
    }

    pincache_stats_t stats;
    REQUIRE(pincache_get_stats(cache, &stats, sizeof stats) == 0);
    printf("own_rung=%s own_evictions=%" PRIu64 "\n", pincache_monitor(cache), stats.evictions);
    REQUIRE(pincache_destroy(cache) == 0 && ibv_dealloc_pd(pd) == 0);
    return 0;
}
