/* One rcache module is one cache, for one transport. */
#ifndef PINCACHE_OPENMPI_MODULE_H
#define PINCACHE_OPENMPI_MODULE_H

#include <pincache.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "abi.h"

struct module {
    struct abi_module base;
    struct abi_resources transport; /* cache_name is our own copy */

    /* NULL once finalized. Open MPI's hook may still arrive then, so a module is never freed. */
    pincache_t *_Atomic cache;
    atomic_int hooks_inside;

    pthread_mutex_t records_lock; /* guards `records`; never held across a call */
    LIST_HEAD(, record) records;

    SLIST_ENTRY(module) link;
};

/* Returns NULL if it fails, and says why on stderr. */
struct abi_module *module_create(struct abi_component *component,
                                 const struct abi_resources *transport);

#endif
