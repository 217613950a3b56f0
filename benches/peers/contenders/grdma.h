/* Open MPI's grdma, set up as in an MPI_THREAD_MULTIPLE program with leave-pinned on. It has no limit. */
#include <opal_config.h>

#include <opal/mca/rcache/base/base.h>
#include <opal/runtime/opal.h>
#include <opal/runtime/opal_params.h>

static mca_rcache_base_module_t *cache;

static int backend_register(void *context, void *addr, size_t len, mca_rcache_base_registration_t *reg)
{
    (void)context, (void)addr, (void)len, (void)reg;
    count(&registrations);
    return OPAL_SUCCESS;
}

static int backend_deregister(void *context, mca_rcache_base_registration_t *reg)
{
    (void)context, (void)reg;
    count(&deregistrations);
    return OPAL_SUCCESS;
}

static inline void cache_open(const char *variant, size_t max_regions)
{
    (void)variant, (void)max_regions;
    static mca_rcache_base_resources_t backend = {
        .cache_name = "bench",
        .sizeof_reg = sizeof(mca_rcache_base_registration_t),
        .register_mem = backend_register,
        .deregister_mem = backend_deregister,
    };
    opal_uses_threads = true;
    if (opal_init(NULL, NULL) != OPAL_SUCCESS)
        fail("opal_init failed");
    opal_leave_pinned = 1;
    if (mca_base_framework_open(&opal_rcache_base_framework, 0) != OPAL_SUCCESS)
        fail("Open MPI's rcache framework did not open");
    cache = mca_rcache_base_module_create("grdma", NULL, &backend);
    if (!cache)
        fail("Open MPI has no grdma component");
}

static inline void *cache_get(char *addr, size_t len)
{
    mca_rcache_base_registration_t *registration;
    int status = cache->rcache_register(cache, addr, len, 0, MCA_RCACHE_ACCESS_LOCAL_WRITE, &registration);
    if (status != OPAL_SUCCESS)
        fail("grdma's register gave %d", status);
    return registration;
}

static inline void cache_release(void *registration)
{
    cache->rcache_deregister(cache, registration);
}
