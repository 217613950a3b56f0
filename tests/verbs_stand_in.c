/* A libibverbs.so.1 for tests that pins nothing. It is compiled against the real header, so its
 * structures, flags and signatures are the real ones. -DNO_DMA_BUF makes it one from before rdma-core 34. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* What a test passes as its protection domain. */
struct domain {
    _Atomic int capacity, live, register_errno, deregister_errno, dma_buf_errno;
};

struct region {
    struct ibv_mr mr;
    uint64_t iova;
    unsigned access;
    int is_dma_buf;
};

static struct ibv_mr *refuse(int error)
{
    errno = error;
    return NULL;
}

/* `target` is the address of the memory that the keys reach at `iova`. */
static struct ibv_mr *create(struct ibv_pd *pd, uint64_t target, size_t length, uint64_t iova, unsigned access,
                             int is_dma_buf)
{
    static _Atomic uint32_t serial;
    struct domain *domain = (struct domain *)pd;
    int remote_write = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if (iova != target || (remote_write && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return refuse(EINVAL);
    if (domain->live == domain->capacity)
        return refuse(ENOMEM);
    struct region *region = malloc(sizeof *region);
    uint32_t key = ++serial;
    *region = (struct region){{.pd = pd, .length = length, .lkey = key, .rkey = ~key}, iova, access, is_dma_buf};
    domain->live++;
    return &region->mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    int error = ((struct domain *)pd)->register_errno;
    return error ? refuse(error) : create(pd, (uintptr_t)addr, length, iova, access, 0);
}

#ifndef NO_DMA_BUF
/* Takes the dma-bufs of cuda/stand_in.c: files that start with the address of their first byte. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
    const int allowed = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                        IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_RELAXED_ORDERING;
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    struct stat file;
    uint64_t start;
    int error = ((struct domain *)pd)->dma_buf_errno;
    if (error)
        return refuse(error);
    if (fstat(fd, &file) < 0 || pread(fd, &start, sizeof start, 0) != sizeof start)
        return refuse(EBADF);
    if ((access & ~allowed) || offset % page != iova % page || offset + length > (uint64_t)file.st_size)
        return refuse(EINVAL);
    return create(pd, start + offset, length, iova, (unsigned)access, 1);
}
#endif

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
    const struct region *region = (const struct region *)mr;
#define FLAG(name) region->access & IBV_ACCESS_##name ? " " #name : ""
    snprintf(text, sizeof text, "lkey=%u rkey=%u %s%#" PRIx64 "+%zu%s%s%s%s%s%s%s", mr->lkey, mr->rkey,
             region->is_dma_buf ? "dma-buf " : "", region->iova, mr->length, FLAG(LOCAL_WRITE), FLAG(REMOTE_WRITE),
             FLAG(REMOTE_READ), FLAG(REMOTE_ATOMIC), FLAG(RELAXED_ORDERING), FLAG(MW_BIND), FLAG(ON_DEMAND));
    return text;
}
