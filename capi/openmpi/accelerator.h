/* What Open MPI knows about accelerator memory: 5.0 from its framework, and 4.1 if built for CUDA. */
#ifndef PINCACHE_OPENMPI_ACCELERATOR_H
#define PINCACHE_OPENMPI_ACCELERATOR_H

#include <pincache.h>
#include <stdbool.h>

enum memory_kind {
    MEMORY_HOST,
    /* An allocation with a buffer id. */
    MEMORY_IDENTIFIED,
    /* It may be on a device, and nothing would tell when it is freed or its pages move. */
    MEMORY_UNIDENTIFIED,
};

/* Whether this Open MPI can be asked at all. Call it after abi_check(), and before the others. */
bool accelerator_init(void);

/* Fills in `allocation` only for MEMORY_IDENTIFIED. */
enum memory_kind accelerator_classify(const void *addr, pincache_allocation_t *allocation);

/*
 * The cache's pincache_allocation_fn. It calls unidentified memory host memory, since an error would
 * fail the request. record_register() keeps that out of the cache.
 */
int accelerator_query(void *unused, const void *addr, pincache_allocation_t *allocation);

#endif
