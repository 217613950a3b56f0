/* This project's C library. The variant names a monitor; the default is `auto`. */
#include <pincache.h>
#include <stdio.h>
#include <string.h>

static pincache_t *cache;

static int backend_register(void *context, const pincache_request_t *request, void **handle)
{
    (void)context;
    *handle = request->addr;
    count(&registrations);
    return 0;
}

static int backend_deregister(void *context, void *handle)
{
    (void)context, (void)handle;
    count(&deregistrations);
    return 0;
}

static inline void cache_open(const char *variant, size_t max_regions)
{
    char limit[32];
    snprintf(limit, sizeof limit, "%zu", max_regions);
    pincache_config_t *config = pincache_config_new();
    /* Nothing is really pinned, and some workloads register more than the machine's memory. */
    int error = pincache_config_set(config, "max_bytes", "unlimited");
    if (!error)
        error = pincache_config_set(config, "max_regions", limit);
    if (!error)
        error = pincache_config_set(config, "monitor", *variant ? variant : "auto");
    if (!error)
        error = pincache_create(config, backend_register, backend_deregister, NULL, &cache);
    if (error)
        fail("pincache_create: %s", strerror(-error));
    pincache_config_free(config);
    if (!*variant && strcmp(pincache_monitor(cache), "hooks+userfaultfd") != 0)
        fprintf(stderr, "note: the monitor is only %s; `pincache doctor` says why\n", pincache_monitor(cache));
}

static inline void *cache_get(char *addr, size_t len)
{
    pincache_reg_t *registration;
    int error = pincache_register(cache, addr, len, PINCACHE_ACCESS_LOCAL_WRITE, 0, &registration);
    if (error)
        fail("pincache_register: %s", strerror(-error));
    return registration;
}

static inline void cache_release(void *registration)
{
    pincache_release(cache, registration);
}
