/*
 * Threads pass addresses to each other through malloc and free, and move a byte through each pin.
 * Under a sanitizer or valgrind, no hook sees those blocks come or go.
 *
 * Usage: handover MONITOR ROUNDS      the status is STALE if a pin had the wrong byte
 */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>

#include "ring.h"

enum { THREADS = 4, BLOCK = 256 * 1024, STALE = 3 };

static struct ring ring;
static pthread_mutex_t ring_lock = PTHREAD_MUTEX_INITIALIZER;
static pincache_t *cache;
static int rounds;
static atomic_bool done;

static void transfer(char *buffer)
{
    static char stamp;
    pincache_reg_t *reg;
    CHECK_OK(pincache_register(cache, buffer, 1, 0, 0, &reg));
    pthread_mutex_lock(&ring_lock);
    *buffer = ++stamp;
    if (ring_read_byte(&ring, pincache_handle(reg), buffer) != stamp)
        _exit(STALE);
    pthread_mutex_unlock(&ring_lock);
    pincache_release(cache, reg);
}

static void *hand_over(void *unused)
{
    for (int round = 0; round < rounds; round++) {
        char *block = malloc(BLOCK);
        transfer(block);
        free(block);
    }
    return unused;
}

/* As an allocator purges. A debugger must be able to stop the thread inside the call. */
static void *purge(void *watched_page)
{
    while (!done)
        CHECK_OK(madvise(watched_page, PAGE, MADV_DONTNEED));
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK_EQ(argc, 3);
    rounds = atoi(argv[2]);
    /* Each free is then an munmap in glibc too. */
    mallopt(M_MMAP_THRESHOLD, BLOCK);
    ring_open(&ring);
    pincache_config_t *config = pincache_config_new();
    CHECK_OK(pincache_config_set(config, "monitor", argv[1]));
    CHECK_OK(pincache_create(config, ring_pin, ring_unpin, &ring, &cache));
    pincache_config_free(config);

    /* Caching nothing would be another way to pass. */
    char *lasting = map_pages(1);
    transfer(lasting);
    transfer(lasting);
    CHECK_EQ(ring.pins, 1);

    pthread_t threads[THREADS], purger;
    CHECK_OK(pthread_create(&purger, NULL, purge, lasting));
    for (int i = 0; i < THREADS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, hand_over, NULL));
    for (int i = 0; i < THREADS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));
    done = 1;
    CHECK_OK(pthread_join(purger, NULL));
    CHECK_OK(pincache_destroy(cache));
    CHECK_EQ(ring.pins, ring.unpins);
}
