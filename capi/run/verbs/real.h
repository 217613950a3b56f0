/* libibverbs' own functions. One that it lacks fails with ENOSYS. */
#ifndef RUN_VERBS_REAL_H
#define RUN_VERBS_REAL_H

#include <stdbool.h>

#include "abi.h"

/* The arguments of any of the calls that register. */
struct request {
    struct verbs_pd *pd;
    void *addr;
    size_t length;
    uint64_t iova;
    unsigned access;
    /* If the call was ibv_reg_mr_ex(). */
    struct verbs_mr_init_attr *attributes;
};

static inline struct request plain_request(struct verbs_pd *pd, void *addr, size_t length, unsigned access)
{
    return (struct request){.pd = pd, .addr = addr, .length = length, .iova = (uintptr_t) addr, .access = access};
}

/* Must come before the others. */
void real_load(const void *caller);

/* Whether this thread is inside one of these. libibverbs and its providers call our exports too. */
bool real_is_running(void);

struct verbs_mr *real_register(const struct request *request);
int real_reregister(struct verbs_mr *mr, int flags, struct verbs_pd *pd, void *addr, size_t length, int access);
int real_deregister(struct verbs_mr *mr);
void real_unimport_mr(struct verbs_mr *mr);
int real_dealloc_pd(struct verbs_pd *pd);
void real_unimport_pd(struct verbs_pd *pd);
int real_close_device(struct verbs_context *context);

#endif
