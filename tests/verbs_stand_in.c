/* A libibverbs.so.1 for tests/verbs.rs that pins nothing. It is compiled against the real header, so
 * its structures, flags and signatures are the real ones. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

/* What a test passes as its protection domain. */
struct domain {
    _Atomic int capacity, live, register_errno, deregister_errno;
};

struct region {
    struct ibv_mr mr;
    unsigned access;
};

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    static _Atomic uint32_t serial;
    struct domain *domain = (struct domain *)pd;
    int remote_write = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if (domain->register_errno)
        errno = domain->register_errno;
    else if (iova != (uintptr_t)addr || (remote_write && !(access & IBV_ACCESS_LOCAL_WRITE)))
        errno = EINVAL;
    else if (domain->live == domain->capacity)
        errno = ENOMEM;
    else {
        struct region *region = malloc(sizeof *region);
        uint32_t key = ++serial;
        region->mr = (struct ibv_mr){.pd = pd, .addr = addr, .length = length, .lkey = key, .rkey = ~key};
        region->access = access;
        domain->live++;
        return &region->mr;
    }
    return NULL;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct domain *domain = (struct domain *)mr->pd;
    domain->live--;
    free(mr);
    return domain->deregister_errno;
}

/* The region as C sees it, with its flags by name. Valid until the thread's next call. */
const char *stand_in_describe(const struct ibv_mr *mr)
{
    static _Thread_local char text[256];
    unsigned access = ((const struct region *)mr)->access;
#define FLAG(name) access & IBV_ACCESS_##name ? " " #name : ""
    snprintf(text, sizeof text, "lkey=%u rkey=%u %p+%zu%s%s%s%s%s%s%s", mr->lkey, mr->rkey, mr->addr, mr->length,
             FLAG(LOCAL_WRITE), FLAG(REMOTE_WRITE), FLAG(REMOTE_READ), FLAG(REMOTE_ATOMIC), FLAG(RELAXED_ORDERING),
             FLAG(MW_BIND), FLAG(ON_DEMAND));
    return text;
}
