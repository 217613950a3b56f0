#include "real.h"

#include <errno.h>
#include <stdatomic.h>

#include "../loader.h"

static struct verbs_mr *(*_Atomic ibv_reg_mr)(struct verbs_pd *, void *, size_t, int);
static struct verbs_mr *(*_Atomic ibv_reg_mr_iova)(struct verbs_pd *, void *, size_t, uint64_t, int);
static struct verbs_mr *(*_Atomic ibv_reg_mr_iova2)(struct verbs_pd *, void *, size_t, uint64_t, unsigned);
static struct verbs_mr *(*_Atomic ibv_reg_mr_ex)(struct verbs_pd *, struct verbs_mr_init_attr *);
static int (*_Atomic ibv_rereg_mr)(struct verbs_mr *, int, struct verbs_pd *, void *, size_t, int);
static int (*_Atomic ibv_dereg_mr)(struct verbs_mr *);
static void (*_Atomic ibv_unimport_mr)(struct verbs_mr *);
static int (*_Atomic ibv_dealloc_pd)(struct verbs_pd *);
static void (*_Atomic ibv_unimport_pd)(struct verbs_pd *);
static int (*_Atomic ibv_close_device)(struct verbs_context *);

static _Thread_local unsigned depth;

/* No lock: a thread that waited for another here could be holding the loader's. */
void real_load(const void *caller)
{
    if (ibv_dereg_mr)
        return;
    int saved = errno;
#define LOAD(name, version) name = loader_next("libibverbs.so.1", #name, "IBVERBS_" version, caller)
    LOAD(ibv_reg_mr, "1.1");
    LOAD(ibv_reg_mr_iova, "1.7");
    LOAD(ibv_reg_mr_iova2, "1.8");
    LOAD(ibv_reg_mr_ex, "1.15");
    LOAD(ibv_rereg_mr, "1.1");
    LOAD(ibv_unimport_mr, "1.10");
    LOAD(ibv_dealloc_pd, "1.1");
    LOAD(ibv_unimport_pd, "1.10");
    LOAD(ibv_close_device, "1.1");
    LOAD(ibv_dereg_mr, "1.1"); /* Last, since it stands for all. */
    errno = saved;
}

bool real_is_running(void)
{
    return depth > 0;
}

#define CALL(function, failure, ...)                                                               \
    ({                                                                                             \
        depth++;                                                                                   \
        __auto_type result = function ? function(__VA_ARGS__) : (errno = ENOSYS, failure);         \
        depth--;                                                                                   \
        result;                                                                                    \
    })

struct verbs_mr *real_register(const struct request *it)
{
    if (it->attributes)
        return CALL(ibv_reg_mr_ex, NULL, it->pd, it->attributes);
    /* Where this one exists, the next two only call it, and that would lead back to us. */
    if (ibv_reg_mr_iova2)
        return CALL(ibv_reg_mr_iova2, NULL, it->pd, it->addr, it->length, it->iova, it->access);
    if (it->iova != (uintptr_t) it->addr)
        return CALL(ibv_reg_mr_iova, NULL, it->pd, it->addr, it->length, it->iova, (int) it->access);
    return CALL(ibv_reg_mr, NULL, it->pd, it->addr, it->length, (int) it->access);
}

int real_reregister(struct verbs_mr *mr, int flags, struct verbs_pd *pd, void *addr, size_t length, int access)
{
    return CALL(ibv_rereg_mr, VERBS_REREG_ERR_INPUT, mr, flags, pd, addr, length, access);
}

int real_deregister(struct verbs_mr *mr)
{
    return CALL(ibv_dereg_mr, ENOSYS, mr);
}

void real_unimport_mr(struct verbs_mr *mr)
{
    if (ibv_unimport_mr)
        ibv_unimport_mr(mr);
}

int real_dealloc_pd(struct verbs_pd *pd)
{
    return CALL(ibv_dealloc_pd, ENOSYS, pd);
}

void real_unimport_pd(struct verbs_pd *pd)
{
    if (ibv_unimport_pd)
        ibv_unimport_pd(pd);
}

int real_close_device(struct verbs_context *context)
{
    return CALL(ibv_close_device, -1, context);
}
