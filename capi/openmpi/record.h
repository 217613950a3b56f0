/* A record is the handle that the cache keeps for one of the transport's registrations. */
#ifndef PINCACHE_OPENMPI_RECORD_H
#define PINCACHE_OPENMPI_RECORD_H

#include "module.h"
#include "users.h"

struct record {
    bool listed; /* with `link`, guarded by the module's records_lock */
    LIST_ENTRY(record) link;
    struct tally users;
    struct abi_registration reg; /* really the transport's sizeof_reg bytes */
};

/* One call of Open MPI's, which is also the argument of the cache's request. */
struct request {
    void *addr;
    size_t size;
    uint32_t rights;      /* the cache's */
    uint32_t flags;       /* Open MPI's, for the transport */
    int transport_result; /* its latest failure, or ABI_SUCCESS */
};

/* The cache's callbacks. Their context is the module. */
int record_register(void *module, const pincache_request_t *range, void **handle);
int record_deregister(void *module, void *handle);

/* Lets go of everything that the transport still holds. */
void record_abandon_all(struct module *module, pincache_t *cache);

static inline struct record *record_of(struct abi_registration *reg)
{
    return (struct record *) ((char *) reg - offsetof(struct record, reg));
}

/* From Open MPI's numbering to the cache's, or back: remote read and remote write trade places. */
static inline uint32_t renumber_rights(uint32_t rights)
{
    static const uint8_t renumbered[16] = {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
    return renumbered[rights % 16];
}

#endif
