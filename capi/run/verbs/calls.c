/* The functions of libibverbs that we stand in for, and which registrations they cache. */
#include <errno.h>

#include "../options.h"
#include "proxy.h"
#include "room.h"

enum {
    REMOTE_CHANGES = PINCACHE_ACCESS_REMOTE_WRITE | PINCACHE_ACCESS_REMOTE_ATOMIC,
    REMOTE = REMOTE_CHANGES | PINCACHE_ACCESS_REMOTE_READ,
    KNOWN = REMOTE | PINCACHE_ACCESS_LOCAL_WRITE | PINCACHE_ACCESS_RELAXED_ORDERING,
};

/* Whether an address, a length and rights say all about the request, and verbs allows those rights. */
static bool is_ordinary(const struct request *it)
{
    if (it->attributes && (it->attributes->comp_mask & ~VERBS_MASK_IOVA) != VERBS_MASK_ADDR)
        return false;
    return it->length > 0 && it->iova == (uintptr_t) it->addr && !(it->access & ~KNOWN) &&
           (!(it->access & REMOTE_CHANGES) || it->access & PINCACHE_ACCESS_LOCAL_WRITE);
}

static uint32_t flags_for(const struct request *request, struct extent ucx, uintptr_t caller)
{
    /* UCX's own cache kept whole pages with all their rights, so it relies on no refusal. */
    if (ucx.start <= caller && caller < ucx.end)
        return options()->without_ucx ? PINCACHE_FLAG_EXACT | PINCACHE_FLAG_BYPASS : 0;
    /* A peer's key must die with the region. It still counts against the budget. */
    if (request->access & REMOTE && !options()->cache_remote)
        return PINCACHE_FLAG_EXACT | PINCACHE_FLAG_BYPASS;
    return PINCACHE_FLAG_EXACT;
}

static struct verbs_mr *serve(struct request request, const void *caller)
{
    int saved = errno;
    struct lease lease;
    real_load(caller);
    if (real_is_running() || !request.pd || options()->without_verbs || !domain_lease(request.pd, &lease)) {
        errno = saved;
        return real_register(&request);
    }

    struct verbs_mr *mr = NULL;
    int error = EINVAL;
    if (is_ordinary(&request))
        error = -proxy_create(&lease, &request, flags_for(&request, lease.ucx, (uintptr_t) caller), &mr);
    if (error != 0) {
        /* Any other refusal is for verbs to give. That includes a call from another cache's callback. */
        if (!is_exhaustion(error) && !(mr = register_making_room(&request, lease.cache)))
            error = errno;
        lease_end(&lease);
    }
    errno = mr ? saved : error;
    return mr;
}

EXPORTED struct verbs_mr *ibv_reg_mr(struct verbs_pd *pd, void *addr, size_t length, int access)
{
    return serve(plain_request(pd, addr, length, (unsigned) access), CALLER);
}

EXPORTED struct verbs_mr *ibv_reg_mr_iova(struct verbs_pd *pd, void *addr, size_t length, uint64_t iova, int access)
{
    return serve((struct request){pd, addr, length, iova, (unsigned) access, NULL}, CALLER);
}

EXPORTED struct verbs_mr *ibv_reg_mr_iova2(struct verbs_pd *pd, void *addr, size_t length, uint64_t iova,
                                           unsigned access)
{
    return serve((struct request){pd, addr, length, iova, access, NULL}, CALLER);
}

EXPORTED struct verbs_mr *ibv_reg_mr_ex(struct verbs_pd *pd, struct verbs_mr_init_attr *it)
{
    void *addr = it->comp_mask & VERBS_MASK_ADDR ? it->addr : NULL;
    uint64_t iova = it->comp_mask & VERBS_MASK_IOVA ? it->iova : (uintptr_t) addr;
    return serve((struct request){pd, addr, it->length, iova, (unsigned) it->access, it}, CALLER);
}

EXPORTED int ibv_dereg_mr(struct verbs_mr *mr)
{
    real_load(CALLER);
    struct proxy *proxy = proxy_of(mr);
    return proxy ? proxy_deregister(proxy) : real_deregister(mr);
}

EXPORTED int ibv_rereg_mr(struct verbs_mr *mr, int flags, struct verbs_pd *pd, void *addr, size_t length, int access)
{
    real_load(CALLER);
    struct proxy *proxy = proxy_of(mr);
    return proxy ? proxy_reregister(proxy, flags, pd, addr, length, access)
                 : real_reregister(mr, flags, pd, addr, length, access);
}

EXPORTED void ibv_unimport_mr(struct verbs_mr *mr)
{
    real_load(CALLER);
    struct proxy *proxy = proxy_of(mr);
    proxy ? proxy_unimport(proxy) : real_unimport_mr(mr);
}

EXPORTED int ibv_dealloc_pd(struct verbs_pd *pd)
{
    real_load(CALLER);
    return domain_deallocate(pd);
}

EXPORTED void ibv_unimport_pd(struct verbs_pd *pd)
{
    real_load(CALLER);
    domain_abandon(pd);
    real_unimport_pd(pd);
}

EXPORTED int ibv_close_device(struct verbs_context *context)
{
    real_load(CALLER);
    domains_abandon(context);
    return real_close_device(context);
}
