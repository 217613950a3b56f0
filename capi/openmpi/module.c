/* The six operations of an rcache module, and the module's life. */
#include "module.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "record.h"
#include "settings.h"

/* Guards `modules`, and keeps a module from being finalized while another joins its budget. */
static pthread_mutex_t modules_lock = PTHREAD_MUTEX_INITIALIZER;
static SLIST_HEAD(, module) modules;

static struct module *module_of(struct abi_module *base)
{
    return (struct module *) base;
}

static int module_register(struct abi_module *base, void *addr, size_t size, uint32_t flags,
                           int32_t access_flags, struct abi_registration **reg)
{
    return record_acquire(module_of(base), addr, size, flags, access_flags, reg);
}

static int module_deregister(struct abi_module *base, struct abi_registration *reg)
{
    return reg && record_remove_user(module_of(base)->cache, reg) ? ABI_SUCCESS : ABI_ERR_BAD_PARAM;
}

/* Finding nothing is a success with a null registration. */
static int module_find(struct abi_module *base, void *addr, size_t size,
                       struct abi_registration **reg)
{
    pincache_t *cache = module_of(base)->cache;
    pincache_reg_t *hold;
    *reg = pincache_find(cache, addr, size, 0, &hold) == 0 ? record_add_user(cache, hold) : NULL;
    return ABI_SUCCESS;
}

/*
 * Runs inside free(), on any thread, even while the module is being finalized. Open MPI ends the
 * process on any result but success.
 */
static int module_invalidate_range(struct abi_module *base, void *addr, size_t size)
{
    struct module *module = module_of(base);
    /* All sequentially consistent: finalize sees this count, or this load sees its NULL. */
    module->hooks_inside++;
    pincache_t *cache = module->cache;
#ifdef PINCACHE_TEST_IGNORE_INVALIDATION
    /* The control of the staleness tests: a build that must move wrong bytes. */
    cache = NULL;
#endif
    pincache_invalidate(cache, addr, size);
    module->hooks_inside--;
    return ABI_SUCCESS;
}

static bool module_evict(struct abi_module *base)
{
    pincache_t *cache = module_of(base)->cache;
    return pincache_collect(cache) > 0 || pincache_evict_one(cache) == 0;
}

static void module_finalize(struct abi_module *base)
{
    struct module *module = module_of(base);
    pthread_mutex_lock(&modules_lock);
    pincache_t *cache = atomic_exchange(&module->cache, NULL);
    pthread_mutex_unlock(&modules_lock);
    if (!cache)
        return;
    /* Open MPI has taken the module off the hook's list, so only stragglers are left. */
    while (module->hooks_inside > 0)
        sched_yield();

    /* The transport closes its device next, which fails while anything is registered. */
    record_abandon_all(module, cache);
    if (pincache_destroy(cache) != 0)
        fprintf(stderr, "rcache pincache: %s: %s\n", module->transport.cache_name,
                pincache_last_error());
}

static pincache_t *cache_named(const char *name)
{
    struct module *module;
    SLIST_FOREACH(module, &modules, link)
        if (module->cache && strcmp(module->transport.cache_name, name) == 0)
            return module->cache;
    return NULL;
}

/* The first module of a name sets the limits, and later ones join its budget. */
static bool start_cache(struct module *module)
{
    pincache_t *cache;
    pthread_mutex_lock(&modules_lock);
    pincache_config_t *config = settings_config(cache_named(module->transport.cache_name));
    bool started =
        config && pincache_create(config, record_register, record_deregister, module, &cache) == 0;
    if (started) {
        module->cache = cache;
        SLIST_INSERT_HEAD(&modules, module, link);
    }
    pthread_mutex_unlock(&modules_lock);
    pincache_config_free(config);
    return started;
}

struct abi_module *module_create(struct abi_component *component,
                                 const struct abi_resources *transport)
{
    struct module *module = malloc(sizeof *module);
    /* The transport frees its copy of the name as soon as we return. */
    char *name = strdup(transport->cache_name ? transport->cache_name : "");
    if (module && name) {
        *module = (struct module){
            .base = {.component = component,
                     .register_range = module_register,
                     .deregister = module_deregister,
                     .find = module_find,
                     .invalidate_range = module_invalidate_range,
                     .finalize = module_finalize,
                     .evict = module_evict},
            .transport = *transport,
            .records_lock = PTHREAD_MUTEX_INITIALIZER,
        };
        module->transport.cache_name = name;
        if (start_cache(module))
            return &module->base;
    }
    fprintf(stderr, "rcache pincache: cannot create a cache: %s\n",
            module && name ? pincache_last_error() : "out of memory");
    free(name);
    free(module);
    return NULL;
}
