/* What the driver, the workloads and the contenders share.
 *
 * The driver is compiled once for each file in contenders/, named by -DCONTENDER. That file defines
 * the three functions below inline, so that a timed loop calls the cache's own entry points directly.
 */
#ifndef BENCH_H
#define BENCH_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "measure.h"

#define PAGE ((size_t)4096)
#define MIB ((size_t)1 << 20)
#define LIST_LEN 16

/* The backend does nothing but count, so that a workload can check that its hits were hits. */
extern atomic_long registrations, deregistrations;

static inline void count(atomic_long *counter)
{
    atomic_fetch_add_explicit(counter, 1, memory_order_relaxed);
}

/* `variant` is what follows the dash in a contender's name, or "". A contender that keeps an LRU
 * is limited to `max_regions`. */
static inline void cache_open(const char *variant, size_t max_regions);
static inline void *cache_get(char *addr, size_t len);
static inline void cache_release(void *registration);

#include CONTENDER

/* Only the contender that is no cache defines this. */
#ifndef CACHES
#define CACHES true
#endif

/* And only the floor this. */
#ifndef REGISTERS
#define REGISTERS true
#endif

/* For a contender whose key is at the start of the registration, as in a transport's own structure. */
#ifndef HAS_KEY
static inline uintptr_t cache_key(void *registration)
{
    return *(uintptr_t *)registration;
}
#endif

/* For a contender with no call for lists: holds LIST_LEN ranges at once, and releases them. */
#ifndef HAS_LISTS
static inline void cache_use_list(char *const *addrs, const size_t *lens)
{
    void *held[LIST_LEN];
    for (size_t i = 0; i < LIST_LEN; i++)
        held[i] = cache_get(addrs[i], lens[i]);
    for (size_t i = 0; i < LIST_LEN; i++)
        cache_release(held[i]);
}
#endif

#endif
