#include "domain.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "../report.h"
#include "real.h"

enum { BUCKET_BITS = 6, SHARDS = 16, CACHE_LINE = 64 };

enum state {
    /* Unused, or one thread is making or destroying the cache. */
    CLOSED,
    OPEN,
    /* The domain has gone, but leases keep its cache for ever. */
    ABANDONED,
};

/*
 * Records are reused but never freed, so they are read without a lock. All accesses are sequentially
 * consistent: a user raises a count and then reads `state` or `cache`, and a closer does the reverse.
 */
struct domain {
    struct domain *next;
    struct verbs_pd *_Atomic pd;
    struct verbs_context *_Atomic context;
    _Atomic enum state state;
    pincache_t *_Atomic cache;
    struct extent ucx;
    /* Short uses without a lease, which a closer waits for. */
    alignas(CACHE_LINE) atomic_long visitors;
    /* Spread over threads, so that their hits write no common line. */
    struct {
        alignas(CACHE_LINE) atomic_long count;
    } leases[SHARDS];
};

static struct domain *_Atomic buckets[1 << BUCKET_BITS];
static atomic_bool has_records;
/* For giving a record to a domain. Nothing is called under it but malloc. */
static pthread_mutex_t claiming = PTHREAD_MUTEX_INITIALIZER;

#define FOR_EACH_DOMAIN(domain)                                                                    \
    for (size_t bucket = 0; has_records && bucket < 1 << BUCKET_BITS; bucket++)                    \
        for (struct domain *domain = buckets[bucket]; domain; domain = domain->next)

static struct domain *_Atomic *bucket_of(const struct verbs_pd *pd)
{
    return &buckets[(uintptr_t) pd * 0x9e3779b97f4a7c15 >> (64 - BUCKET_BITS)];
}

static struct domain *find_from(struct domain *domain, const struct verbs_pd *pd)
{
    while (domain && domain->pd != pd)
        domain = domain->next;
    return domain;
}

static struct domain *find(const struct verbs_pd *pd)
{
    return find_from(*bucket_of(pd), pd);
}

static int register_region(void *context, const pincache_request_t *wanted, void **handle)
{
    struct domain *domain = context;
    struct request request = plain_request(domain->pd, wanted->addr, wanted->len, wanted->access);
    struct region *region = malloc(sizeof *region);
    if (region && (region->mr = real_register(&request))) {
        *handle = region;
        return 0;
    }
    int error = errno > 0 ? errno : EIO;
    free(region);
    return -error;
}

static int deregister_region(void *context, void *handle)
{
    struct domain *domain = context;
    struct region *region = handle;
    domain->visitors++;
    int result = region->mr && domain->state != ABANDONED ? real_deregister(region->mr) : 0;
    domain->visitors--;
    free(region);
    /* The documented result is an errno value, but some providers give -1. */
    return result == -1 ? -EIO : -abs(result);
}

/* NULL if another thread was first. */
static struct domain *claim(struct verbs_pd *pd)
{
    struct domain *_Atomic *bucket = bucket_of(pd);
    struct domain *domain = NULL;
    pthread_mutex_lock(&claiming);
    if (!find(pd)) {
        domain = find_from(*bucket, NULL);
        while (domain && domain->state == ABANDONED)
            domain = find_from(domain->next, NULL);
        if (!domain && (domain = aligned_alloc(CACHE_LINE, sizeof *domain))) {
            memset(domain, 0, sizeof *domain);
            domain->next = *bucket;
            *bucket = domain;
            has_records = true;
        }
    }
    if (domain) {
        domain->context = pd->context;
        domain->pd = pd;
    }
    pthread_mutex_unlock(&claiming);
    return domain;
}

/* After a failure the record stays closed, so that not every registration tries again. */
static void open_cache(struct domain *domain)
{
    pincache_t *cache;
    pincache_config_t *config = pincache_config_new();
    if (pincache_config_set(config, "print_stats", "off") == 0 &&
        pincache_create(config, register_region, deregister_region, domain, &cache) == 0) {
        domain->ucx = loader_extent("libuct_ib.so");
        domain->cache = cache;
        domain->state = OPEN;
    } else {
        report_failure("verbs", pincache_last_error());
    }
    pincache_config_free(config);
}

static unsigned own_shard(void)
{
    static atomic_uint threads;
    static _Thread_local unsigned number;
    if (!number)
        number = ++threads;
    return number % SHARDS;
}

bool domain_lease(struct verbs_pd *pd, struct lease *lease)
{
    struct domain *domain = find(pd);
    if (!domain) {
        if (!(domain = claim(pd)))
            return false;
        open_cache(domain);
    }
    lease->count = &domain->leases[own_shard()].count;
    atomic_fetch_add(lease->count, 1);
    if (domain->state != OPEN || domain->pd != pd) {
        lease_end(lease);
        return false;
    }
    lease->cache = domain->cache;
    lease->ucx = domain->ucx;
    return true;
}

static bool is_leased(struct domain *domain)
{
    for (size_t shard = 0; shard < SHARDS; shard++)
        if (domain->leases[shard].count != 0)
            return true;
    return false;
}

static void wait_for_visitors(struct domain *domain)
{
    while (domain->visitors != 0)
        sched_yield();
}

/* Fails inside another cache's callback. The cache then stays, and must not call libibverbs again. */
static bool destroy_cache(struct domain *domain)
{
    pincache_t *cache = atomic_exchange(&domain->cache, NULL);
    wait_for_visitors(domain);
    pincache_run_report("verbs", cache);
    int result = pincache_destroy(cache);
    return result == 0 || result == -EIO;
}

/* Deregisters all that is idle. Gives the record up, and says so, unless it is leased and `may_stay`. */
static bool close_record(struct domain *domain, bool may_stay)
{
    int saved = errno;
    domain->state = CLOSED;
    bool is_in_use = domain->cache && is_leased(domain), stays = is_in_use && may_stay;
    if (is_in_use)
        pincache_flush(domain->cache);
    if (!stays) {
        if (is_in_use || (domain->cache && !destroy_cache(domain)))
            domain->state = ABANDONED;
        wait_for_visitors(domain);
        domain->pd = NULL;
    }
    errno = saved;
    return !stays;
}

int domain_deallocate(struct verbs_pd *pd)
{
    struct domain *domain = pd ? find(pd) : NULL;
    if (!domain || close_record(domain, true))
        return real_dealloc_pd(pd);
    /* It can succeed, if the leases are the provider's own. Meanwhile a new domain at this address gets none. */
    int result = real_dealloc_pd(pd);
    if (result == 0)
        close_record(domain, false);
    else
        domain->state = OPEN;
    return result;
}

void domain_abandon(struct verbs_pd *pd)
{
    struct domain *domain = pd ? find(pd) : NULL;
    if (domain)
        close_record(domain, false);
}

void domains_abandon(struct verbs_context *context)
{
    FOR_EACH_DOMAIN(domain)
        if (domain->pd && domain->context == context)
            close_record(domain, false);
}

void domains_invalidate(void *addr, size_t length)
{
    FOR_EACH_DOMAIN(domain) {
        domain->visitors++;
        pincache_invalidate(domain->cache, addr, length);
        domain->visitors--;
    }
}

void domains_report(void)
{
    FOR_EACH_DOMAIN(domain) {
        domain->visitors++;
        pincache_run_report("verbs", domain->cache);
        domain->visitors--;
    }
}

/* The old records stay allocated, for the leases that the child has inherited. */
void domains_forget_in_child(void)
{
    claiming = (pthread_mutex_t) PTHREAD_MUTEX_INITIALIZER;
    for (size_t bucket = 0; bucket < 1 << BUCKET_BITS; bucket++)
        buckets[bucket] = NULL;
}
