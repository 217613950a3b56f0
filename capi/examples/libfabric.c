/*
 * Caching fi_mr_reg: an endpoint writes to itself over loopback, from buffers that are reused for a
 * while and then unmapped.
 *
 *     cc libfabric.c $(pkg-config --cflags --libs pincache libfabric) -o libfabric
 *     FI_PROVIDER=tcp FI_MR_CACHE_MAX_COUNT=0 ./libfabric
 *
 * The second variable turns off libfabric's own cache, which would keep pinned what we deregister.
 */
#include <inttypes.h>
#include <pincache.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BUFFER_SIZE = 64 * 1024, BUFFERS = 10, WRITES_PER_BUFFER = 20 };

struct network {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *completions;
    struct fid_ep *endpoint;
    fi_addr_t self;
    atomic_uint_fast64_t next_key; /* for providers that let the caller choose */
};

#define TRY(call) check(call, #call)

static long check(long result, const char *call)
{
    if (result >= 0)
        return result;
    fprintf(stderr, "%s: %s. %s\n", call, fi_strerror((int) -result), pincache_last_error());
    exit(1);
}

/* The two callbacks are all the glue there is. libfabric's results are negative errnos already. */

static int register_memory(void *context, const pincache_request_t *request, void **handle)
{
    struct network *network = context;
    uint64_t access = FI_SEND | FI_WRITE;
    if (request->access & PINCACHE_ACCESS_LOCAL_WRITE)
        access |= FI_RECV | FI_READ;
    if (request->access & PINCACHE_ACCESS_REMOTE_READ)
        access |= FI_REMOTE_READ;
    if (request->access & PINCACHE_ACCESS_REMOTE_WRITE)
        access |= FI_REMOTE_WRITE;
    if (request->access & PINCACHE_ACCESS_REMOTE_ATOMIC)
        access |= FI_REMOTE_READ | FI_REMOTE_WRITE;

    struct fid_mr *region = NULL;
    int result = fi_mr_reg(network->domain, request->addr, request->len, access, 0,
                           network->next_key++, 0, &region, NULL);
    *handle = region;
    return result;
}

static int deregister_memory(void *context, void *handle)
{
    (void) context;
    struct fid_mr *region = handle;
    return fi_close(&region->fid);
}

/* Some providers count from the start of the registration, which may lie before the buffer. */
static uint64_t remote_address(const struct network *network, pincache_reg_t *reg, char *buffer)
{
    if (network->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
        return (uintptr_t) buffer;
    return (uint64_t) (buffer - (char *) pincache_reg_addr(reg));
}

static void put(struct network *network, pincache_t *cache, char *source, char *target, size_t len)
{
    pincache_reg_t *from, *to;
    uint32_t writable = PINCACHE_ACCESS_LOCAL_WRITE | PINCACHE_ACCESS_REMOTE_WRITE;
    TRY(pincache_register(cache, source, len, 0, 0, &from));
    TRY(pincache_register(cache, target, len, writable, 0, &to));

    struct fi_cq_entry completion;
    ssize_t result;
    while ((result = fi_write(network->endpoint, source, len, fi_mr_desc(pincache_handle(from)),
                              network->self, remote_address(network, to, target),
                              fi_mr_key(pincache_handle(to)), NULL)) == -FI_EAGAIN)
        fi_cq_read(network->completions, NULL, 0);
    check(result, "fi_write");
    while ((result = fi_cq_read(network->completions, &completion, 1)) == -FI_EAGAIN)
        continue;
    check(result, "fi_cq_read");

    pincache_release(cache, from);
    pincache_release(cache, to);
}

static void open_network(struct network *network)
{
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    /* The cache's reaper deregisters on its own thread. Without this, set reaper=off. */
    hints->domain_attr->threading = FI_THREAD_SAFE;
    TRY(fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &network->info));
    fi_freeinfo(hints);

    struct fi_av_attr av_attr = {.type = FI_AV_UNSPEC};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_CONTEXT};
    TRY(fi_fabric(network->info->fabric_attr, &network->fabric, NULL));
    TRY(fi_domain(network->fabric, network->info, &network->domain, NULL));
    TRY(fi_av_open(network->domain, &av_attr, &network->addresses, NULL));
    TRY(fi_cq_open(network->domain, &cq_attr, &network->completions, NULL));
    TRY(fi_endpoint(network->domain, network->info, &network->endpoint, NULL));
    TRY(fi_ep_bind(network->endpoint, &network->addresses->fid, 0));
    TRY(fi_ep_bind(network->endpoint, &network->completions->fid, FI_TRANSMIT | FI_RECV));
    TRY(fi_enable(network->endpoint));

    char name[256];
    size_t length = sizeof name;
    TRY(fi_getname(&network->endpoint->fid, name, &length));
    TRY(fi_av_insert(network->addresses, name, 1, &network->self, 0, NULL));
}

static void close_network(struct network *network)
{
    TRY(fi_close(&network->endpoint->fid));
    TRY(fi_close(&network->completions->fid));
    TRY(fi_close(&network->addresses->fid));
    TRY(fi_close(&network->domain->fid)); /* fails if anything is still registered */
    TRY(fi_close(&network->fabric->fid));
    fi_freeinfo(network->info);
}

int main(void)
{
    struct network network = {0};
    open_network(&network);
    pincache_t *cache;
    TRY(pincache_create(NULL, register_memory, deregister_memory, &network, &cache));

    int wrong = 0;
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        char *source =
            mmap(NULL, 2 * BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        check(source == MAP_FAILED ? -FI_ENOMEM : 0, "mmap");
        char *target = source + BUFFER_SIZE;
        for (int write = 0; write < WRITES_PER_BUFFER; write++) {
            size_t skipped = (size_t) write * 1000, len = BUFFER_SIZE - skipped;
            memset(source, 1 + buffer * WRITES_PER_BUFFER + write, len);
            put(&network, cache, source, target + skipped, len);
            wrong += memcmp(source, target + skipped, len) != 0;
        }
        munmap(source, 2 * BUFFER_SIZE); /* The cache notices by itself. */
    }

    pincache_stats_t stats;
    TRY(pincache_get_stats(cache, &stats, sizeof stats));
    printf("%s, monitor %s: wrong=%d hits=%" PRIu64 " misses=%" PRIu64 "\n",
           network.info->fabric_attr->prov_name, pincache_monitor(cache), wrong, stats.hits,
           stats.misses);
    TRY(pincache_destroy(cache));
    close_network(&network);
    return wrong != 0;
}
