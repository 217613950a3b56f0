/*
 * Threads pass addresses to each other through malloc and free, and move a byte through each pin.
 * Under a sanitizer or valgrind, no hook sees those blocks come or go.
 *
 * Usage: handover MONITOR ROUNDS      the status is STALE if a pin had the wrong byte
 *
 * Controls are built with -DPURGE_INLINE, which a debugger cannot stop, and -DRACE.
 */
#define _GNU_SOURCE
#include <malloc.h>

#include "pinned.h"

#ifndef BLOCK
#define BLOCK (256 * 1024)
#endif

enum { THREADS = 4 };

static int rounds;
static atomic_bool done;

static void *hand_over(void *unused)
{
    for (int round = 0; round < rounds; round++) {
#ifdef RACE
        static volatile int unguarded;
        unguarded++;
#endif
        char *block = malloc(BLOCK);
        transfer(block);
        free(block);
    }
    return unused;
}

/* As an allocator purges. A debugger must be able to stop the thread inside the call. */
static void *purge(void *watched_page)
{
    while (!done) {
#ifdef PURGE_INLINE
        discard_inline(watched_page, PAGE);
#else
        CHECK_OK(madvise(watched_page, PAGE, MADV_DONTNEED));
#endif
    }
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK_EQ(argc, 3);
    rounds = atoi(argv[2]);
    /* Each free is then an munmap in glibc too. */
    mallopt(M_MMAP_THRESHOLD, BLOCK);
    open_cache(argv[1]);

    /* Caching nothing would be another way to pass. */
    char *lasting = map_pages(1);
    CHECK_EQ(is_cached(lasting), strcmp(pincache_monitor(cache), "none") != 0);

    pthread_t threads[THREADS], purger;
    CHECK_OK(pthread_create(&purger, NULL, purge, lasting));
    for (int i = 0; i < THREADS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, hand_over, NULL));
    for (int i = 0; i < THREADS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));
    done = 1;
    CHECK_OK(pthread_join(purger, NULL));
    close_cache();
}
