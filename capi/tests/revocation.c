/* A revocation finishes when the last holder has let go and the key is gone. */
#include <pthread.h>

#include "counting.h"

static struct backend backend;

static void *release(void *reg)
{
    pincache_release(backend.cache, reg);
    return NULL;
}

int main(void)
{
    char *memory = map_pages(1);
    pincache_t *cache = start(&backend, quiet_config());
    pincache_reg_t *other_holder = hold(cache, memory, 1);
    pincache_revocation_t *revocation;
    CHECK_OK(pincache_revoke(cache, hold(cache, memory, 1), &revocation));
    CHECK(!is_cached(cache, memory));
    CHECK_EQ(pincache_revocation_wait(revocation, 0), -ETIMEDOUT);
    CHECK_EQ(pincache_revocation_wait(revocation, 5), -ETIMEDOUT);
    CHECK_EQ(live(&backend), 1);

    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, release, other_holder));
    CHECK_OK(pincache_revocation_wait(revocation, -1));
    CHECK_EQ(live(&backend), 0);
    CHECK_OK(pthread_join(thread, NULL));
    pincache_revocation_free(revocation);

    /* A key that could not be removed is reported, even once the cache is gone. */
    backend.deregister_result = -EPERM;
    CHECK_OK(pincache_revoke(cache, hold(cache, memory, 1), &revocation));
    CHECK_EQ(pincache_destroy(cache), -EIO);
    CHECK_EQ(pincache_revocation_wait(revocation, -1), -EIO);
    pincache_revocation_free(revocation);
    return 0;
}
