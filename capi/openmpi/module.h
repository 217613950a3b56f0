/* One rcache module is one cache, for one transport. */
#ifndef PINCACHE_OPENMPI_MODULE_H
#define PINCACHE_OPENMPI_MODULE_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "abi.h"
#include "library.h"

struct module {
    struct abi_module base;

    /* NULL once finalized. Open MPI's hook may still arrive then, so a module is never freed. */
    pincache_t *_Atomic cache;
    bool knows_accelerators;
    /* The cache relies on Open MPI's hook, which is off. So no registration may be shared. */
    bool is_blind;

    struct abi_resources transport; /* cache_name is our own copy */

    /* Hooks and misses write the rest, so it is kept off the cache line that hits read. */
    char padding[64];
    atomic_int hooks_inside;

    pthread_mutex_t records_lock; /* guards `records`; never held across a call */
    LIST_HEAD(, record) records;

    SLIST_ENTRY(module) link;
};

static inline struct module *module_of(struct abi_module *base)
{
    return (struct module *) base;
}

/* Returns NULL if it fails, and says why on stderr. */
struct abi_module *module_create(struct abi_component *component,
                                 const struct abi_resources *transport);

#endif
