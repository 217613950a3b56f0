/*
 * A libibverbs that pins nothing, for what Soft-RoCE cannot show. Like the real one it has versioned symbols
 * and calls them itself. Like mlx5 it keeps a region of its own in each domain.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

#include "stand_in.h"

#undef ibv_reg_mr

struct stand_in stand_in;

struct domain {
    struct ibv_pd pd;
    struct ibv_mr *own;
    int regions;
};

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    (void) iova, (void) access;
    if (stand_in.live == stand_in.capacity) {
        errno = ENOMEM;
        return NULL;
    }
    struct ibv_mr *mr = calloc(1, sizeof *mr);
    *mr = (struct ibv_mr){.pd = pd, .addr = addr, .length = length, .lkey = ++stand_in.registrations};
    ((struct domain *) pd)->regions++;
    stand_in.live++;
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t) addr, access);
}

struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *pd, struct ibv_mr_init_attr *it)
{
    return ibv_reg_mr_iova2(pd, it->addr, it->length, (uintptr_t) it->addr, it->access);
}

int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
    (void) access;
    if (flags & IBV_REREG_MR_CHANGE_PD) {
        ((struct domain *) mr->pd)->regions--;
        ((struct domain *) (mr->pd = pd))->regions++;
    }
    if (flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
        mr->addr = addr;
        mr->length = length;
    }
    stand_in.reregistered_key = mr->lkey;
    return 0;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    if (stand_in.deregistration_error)
        return stand_in.deregistration_error;
    ((struct domain *) mr->pd)->regions--;
    stand_in.live--;
    free(mr);
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    static char opaque[64];
    struct domain *domain = calloc(1, sizeof *domain);
    domain->pd.context = context;
    domain->own = ibv_reg_mr(&domain->pd, opaque, sizeof opaque, IBV_ACCESS_LOCAL_WRITE);
    return &domain->pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    struct domain *domain = (struct domain *) pd;
    if (domain->own)
        ibv_dereg_mr(domain->own);
    domain->own = NULL;
    if (domain->regions > 0)
        return EBUSY;
    free(domain);
    return 0;
}
