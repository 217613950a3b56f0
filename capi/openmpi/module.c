/* A module's life, and the operations that take registrations out of its cache. */
#include "module.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "accelerator.h"
#include "record.h"
#include "request.h"
#include "settings.h"

/* Guards `modules`, and keeps a module from being finalized while another joins its budget. */
static pthread_mutex_t modules_lock = PTHREAD_MUTEX_INITIALIZER;
static SLIST_HEAD(, module) modules;

/*
 * Open MPI's hook, a second source beside the cache's own monitors. It runs inside free(), on any
 * thread, even while the module is being finalized. Any result but success ends the process.
 */
static int module_invalidate_range(struct abi_module *base, void *addr, size_t size)
{
    struct module *module = module_of(base);
    /* All sequentially consistent: finalize sees this count, or this load sees its NULL. */
    module->hooks_inside++;
    library.invalidate(module->cache, addr, size);
    module->hooks_inside--;
    return ABI_SUCCESS;
}

static bool module_evict(struct abi_module *base)
{
    pincache_t *cache = module_of(base)->cache;
    return library.collect(cache) > 0 || library.evict_one(cache) == 0;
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
    if (library.run_report)
        library.run_report("openmpi", cache);
    if (library.destroy(cache) != 0)
        fprintf(stderr, "rcache pincache: %s: %s\n", module->transport.cache_name,
                library.last_error());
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
    bool started = config &&
                   (!module->knows_accelerators ||
                    library.config_set_device_memory(config, accelerator_query, NULL) == 0) &&
                   library.create(config, record_register, record_deregister, module, &cache) == 0;
    if (started) {
        module->is_blind = strcmp(library.monitor(cache), "external") == 0 && !abi_reports_unmaps();
        module->cache = cache;
        SLIST_INSERT_HEAD(&modules, module, link);
    }
    pthread_mutex_unlock(&modules_lock);
    library.config_free(config);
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
                     .register_range = request_register,
                     .deregister = request_deregister,
                     .find = request_find,
                     .invalidate_range = module_invalidate_range,
                     .finalize = module_finalize,
                     .evict = module_evict},
            .knows_accelerators = accelerator_init(),
            .transport = *transport,
            .records_lock = PTHREAD_MUTEX_INITIALIZER,
        };
        module->transport.cache_name = name;
        if (start_cache(module))
            return &module->base;
    }
    fprintf(stderr, "rcache pincache: cannot create a cache: %s\n",
            module && name ? library.last_error() : "out of memory");
    free(name);
    free(module);
    return NULL;
}
