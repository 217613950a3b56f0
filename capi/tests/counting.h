/* A backend that counts its calls and injects faults, and short ways to use it. */
#ifndef COUNTING_H
#define COUNTING_H

#include <errno.h>
#include <pincache.h>
#include <stdatomic.h>

#include "check.h"

struct backend {
    pincache_t *cache;
    atomic_int registered, deregistered;
    int keys; /* how many registrations may exist at once; 0 for any number */
    int register_result, deregister_result;
    void (*inside_callback)(struct backend *);
};

static inline int live(struct backend *backend)
{
    return backend->registered - backend->deregistered;
}

/* The handle is a copy of the request. */
static inline int counting_register(void *context, const pincache_request_t *request, void **handle)
{
    struct backend *backend = context;
    if (backend->inside_callback)
        backend->inside_callback(backend);
    if (backend->register_result)
        return backend->register_result;
    if (backend->keys && live(backend) >= backend->keys)
        return -ENOSPC;
    CHECK(*handle = malloc(sizeof *request));
    memcpy(*handle, request, sizeof *request);
    backend->registered++;
    return 0;
}

static inline int counting_deregister(void *context, void *handle)
{
    struct backend *backend = context;
    if (backend->inside_callback)
        backend->inside_callback(backend);
    free(handle);
    backend->deregistered++;
    return backend->deregister_result;
}

/* With no monitor and no reaper, every callback is the direct result of a call in the test. */
static inline pincache_config_t *quiet_config(void)
{
    pincache_config_t *config = pincache_config_new();
    CHECK_OK(pincache_config_set(config, "monitor", "external"));
    CHECK_OK(pincache_config_set(config, "reaper", "off"));
    return config;
}

/* Frees `config`. */
static inline pincache_t *start(struct backend *backend, pincache_config_t *config)
{
    CHECK_OK(
        pincache_create(config, counting_register, counting_deregister, backend, &backend->cache));
    pincache_config_free(config);
    return backend->cache;
}

static inline void finish(struct backend *backend)
{
    CHECK_OK(pincache_destroy(backend->cache));
    CHECK_EQ(live(backend), 0);
}

static inline pincache_reg_t *hold(pincache_t *cache, void *addr, size_t len)
{
    pincache_reg_t *reg;
    CHECK_OK(pincache_register(cache, addr, len, 0, 0, &reg));
    return reg;
}

static inline void use(pincache_t *cache, void *addr, size_t len)
{
    pincache_release(cache, hold(cache, addr, len));
}

static inline int is_cached(pincache_t *cache, void *addr)
{
    pincache_reg_t *reg = NULL;
    int result = pincache_find(cache, addr, 1, 0, &reg);
    CHECK_EQ(result, reg ? 0 : -ENOENT);
    pincache_release(cache, reg);
    return result == 0;
}

static inline pincache_stats_t stats_of(pincache_t *cache)
{
    pincache_stats_t stats;
    CHECK_OK(pincache_get_stats(cache, &stats, sizeof stats));
    return stats;
}

#endif
