/* UCX's rcache. With no limit it keeps no LRU, which is its fastest form; the variant "limit" sets one. */
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp_version.h>
#include <ucs/memory/rcache.h>

/* Written for 1.22 and for Debian 12's 1.13. The releases in between have neither interface exactly. */
#define RECENT_UCX (UCP_API_MINOR >= 22)

static ucs_rcache_t *cache;

struct keyed_region {
    ucs_rcache_region_t region;
    uintptr_t key;
};

static ucs_status_t backend_register(void *context, ucs_rcache_t *rcache, void *arg,
                                     ucs_rcache_region_t *region, uint16_t flags)
{
    (void)context, (void)rcache, (void)arg, (void)flags;
    ((struct keyed_region *)region)->key = region->super.start;
    count(&registrations);
    return UCS_OK;
}

static void backend_deregister(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *region)
{
    (void)context, (void)rcache, (void)region;
    count(&deregistrations);
}

static void backend_describe(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *region,
                             char *text, size_t size)
{
    (void)context, (void)rcache, (void)region;
    memset(text, 0, size);
}

#if RECENT_UCX
static void backend_merge(void *context, ucs_rcache_t *rcache, void *arg, ucs_rcache_region_t *region)
{
    (void)context, (void)rcache, (void)arg, (void)region;
}
#endif

static inline void cache_open(const char *variant, size_t max_regions)
{
    static ucs_rcache_ops_t backend = {
        .mem_reg = backend_register,
        .mem_dereg = backend_deregister,
        .dump_region = backend_describe,
    };
    bool limited = strcmp(variant, "limit") == 0;
    ucs_rcache_params_t params = {
        .region_struct_size = sizeof(struct keyed_region),
        .ucm_events = UCM_EVENT_VM_UNMAPPED,
        .ucm_event_priority = 1000,
        .ops = &backend,
        .max_regions = limited ? max_regions : ULONG_MAX,
        .max_size = SIZE_MAX,
        .max_unreleased = SIZE_MAX,
    };
#if RECENT_UCX
    backend.merge = backend_merge;
    params.flags = limited ? UCS_RCACHE_FLAG_NEED_LRU_LOCK : 0;
#else
    params.alignment = params.max_alignment = PAGE;
#endif
    ucs_status_t status = ucs_rcache_create(&params, "bench", NULL, &cache);
    if (status != UCS_OK)
        fail("ucs_rcache_create: %s", ucs_status_string(status));
}

static inline void *cache_get(char *addr, size_t len)
{
    ucs_rcache_region_t *region;
#if RECENT_UCX
    ucs_status_t status = ucs_rcache_get(cache, addr, len, PAGE, PROT_READ | PROT_WRITE, NULL, &region);
#else
    ucs_status_t status = ucs_rcache_get(cache, addr, len, PROT_READ | PROT_WRITE, NULL, &region);
#endif
    if (status != UCS_OK)
        fail("ucs_rcache_get: %s", ucs_status_string(status));
    return region;
}

static inline void cache_release(void *registration)
{
    ucs_rcache_region_put(cache, registration);
}

#define HAS_KEY
static inline uintptr_t cache_key(void *registration)
{
    return ((struct keyed_region *)registration)->key;
}
