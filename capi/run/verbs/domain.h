/* One cache for each protection domain, from its first registration until it is deallocated. */
#ifndef RUN_VERBS_DOMAIN_H
#define RUN_VERBS_DOMAIN_H

#include <pincache.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "../loader.h"
#include "abi.h"

/* The handle of a registration. The only holder of one may take `mr` out, and leave NULL. */
struct region {
    struct verbs_mr *mr;
};

/* Keeps a domain's cache from being destroyed. */
struct lease {
    pincache_t *cache;
    /* The code of UCX's verbs transport, if that was loaded when the cache was made. */
    struct extent ucx;
    atomic_long *count;
};

/*
 * Finds or makes the cache of `pd`. Fails if there can be none, or another thread is making or destroying it.
 * Takes no lock once the cache is there.
 */
bool domain_lease(struct verbs_pd *pd, struct lease *lease);

static inline void lease_end(const struct lease *lease)
{
    atomic_fetch_sub(lease->count, 1);
}

/* ibv_dealloc_pd(), with only the regions in its way that the program still has. */
int domain_deallocate(struct verbs_pd *pd);

/* For a domain that goes away with whatever regions it has: libibverbs is not called for them again. */
void domain_abandon(struct verbs_pd *pd);
void domains_abandon(struct verbs_context *context);

/* Async-signal-safe. */
void domains_invalidate(void *addr, size_t length);

void domains_report(void);
void domains_forget_in_child(void);

#endif
