#include "proxy.h"

#include <errno.h>
#include <stdlib.h>

#include "room.h"

enum { MARK = 0x70696e63 };

struct proxy {
    struct verbs_mr mr;
    /* Providers keep their own fields after an `ibv_mr`, and read some. Zeroes mean an ordinary region. */
    char provider_fields[64];
    struct proxy *self;
    unsigned access;
    /* With `lease`. NULL once the proxy has left the cache. */
    pincache_reg_t *hold;
    struct lease lease;
    /* Set if nobody else can have the real region. Once the proxy has left the cache, it points to `own`. */
    struct region *unshared;
    struct region own;
};

static void mirror(struct proxy *proxy, const struct verbs_mr *real, void *addr, size_t length)
{
    proxy->mr = (struct verbs_mr){real->context, real->pd, addr, length, real->handle, real->lkey, real->rkey, MARK};
}

int proxy_create(const struct lease *lease, const struct request *request, uint32_t flags, struct verbs_mr **mr)
{
    /* Not calloc(), which takes the allocator's lock in glibc. */
    struct proxy *proxy = malloc(sizeof *proxy);
    if (!proxy)
        return -ENOMEM;
    pincache_reg_t *hold;
    int result = pincache_register(lease->cache, request->addr, request->length, request->access, flags, &hold);
    if (result != 0) {
        free(proxy);
        return result;
    }
    struct region *region = pincache_handle(hold);
    *proxy = (struct proxy){.self = proxy, .access = request->access, .hold = hold, .lease = *lease};
    proxy->unshared = flags & PINCACHE_FLAG_BYPASS ? region : NULL;
    mirror(proxy, region->mr, request->addr, request->length);
    *mr = &proxy->mr;
    return 0;
}

/* A real region may have anything in its padding, so the mark only makes it worth reading further. */
struct proxy *proxy_of(struct verbs_mr *mr)
{
    struct proxy *proxy = (struct proxy *) mr;
    return mr && mr->mark == MARK && proxy->self == proxy ? proxy : NULL;
}

static void leave_cache(struct proxy *proxy)
{
    if (!proxy->hold)
        return;
    int saved = errno;
    if (proxy->unshared)
        proxy->unshared->mr = NULL;
    pincache_release(proxy->lease.cache, proxy->hold);
    /* A provider gives up a region of its own inside ibv_dealloc_pd(), and needs it gone. */
    if (real_is_running())
        pincache_flush(proxy->lease.cache);
    lease_end(&proxy->lease);
    proxy->hold = NULL;
    errno = saved;
}

static void destroy(struct proxy *proxy)
{
    int saved = errno;
    leave_cache(proxy);
    /* Volatile, or free() would make them dead stores. A real region may get this memory next. */
    *(volatile uint32_t *) &proxy->mr.mark = 0;
    *(struct proxy *volatile *) &proxy->self = NULL;
    free(proxy);
    errno = saved;
}

int proxy_deregister(struct proxy *proxy)
{
    /* Not left to the cache, so that the program learns whether the key is dead. */
    int result = proxy->unshared ? real_deregister(proxy->unshared->mr) : 0;
    if (result == 0)
        destroy(proxy);
    return result;
}

void proxy_unimport(struct proxy *proxy)
{
    if (proxy->unshared)
        real_unimport_mr(proxy->unshared->mr);
    destroy(proxy);
}

/* A region like the proxy's, that can be changed without harm to others. */
static struct verbs_mr *duplicate(const struct proxy *proxy, int flags)
{
    static char anywhere;
    struct request request = plain_request(proxy->mr.pd, proxy->mr.addr, proxy->mr.length, proxy->access);
    /* The old memory may be gone by now, and does not matter. */
    if (flags & VERBS_REREG_TRANSLATION)
        request = plain_request(proxy->mr.pd, &anywhere, sizeof anywhere, proxy->access);
    return register_making_room(&request, proxy->lease.cache);
}

/* libibverbs makes the change itself, so whatever it or the device refuses is still refused. */
int proxy_reregister(struct proxy *proxy, int flags, struct verbs_pd *pd, void *addr, size_t length, int access)
{
    struct verbs_mr *real = proxy->unshared ? proxy->unshared->mr : duplicate(proxy, flags);
    if (!real)
        return VERBS_REREG_ERR_INPUT;
    int result = real_reregister(real, flags, pd, addr, length, access);
    if (result == 0 || result == VERBS_REREG_ERR_DO_FORK_OLD) {
        leave_cache(proxy);
        proxy->own.mr = real;
        proxy->unshared = &proxy->own;
        mirror(proxy, real, real->addr, real->length);
    } else if (!proxy->unshared) {
        int saved = errno;
        real_deregister(real);
        errno = saved;
    }
    return result;
}
