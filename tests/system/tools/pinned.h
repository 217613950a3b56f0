/* One cache on real pins, and a transfer that ends the program with STALE if its byte is wrong. */
#ifndef PINNED_H
#define PINNED_H

#include <pthread.h>

#include "ring.h"

enum { STALE = 3 };

static struct ring ring;
static pincache_t *cache;

/* The scripts read the lines that this prints. */
static inline void open_cache(const char *monitor)
{
    ring_open(&ring);
    pincache_config_t *config = pincache_config_new();
    CHECK_OK(pincache_config_set(config, "monitor", monitor));
    CHECK_OK(pincache_create(config, ring_pin, ring_unpin, &ring, &cache));
    pincache_config_free(config);
    printf("process %d\non %s\n", getpid(), pincache_monitor(cache));
    fflush(stdout);
}

static inline void transfer(char *buffer)
{
    static pthread_mutex_t ring_lock = PTHREAD_MUTEX_INITIALIZER;
    static char stamp;
    pincache_reg_t *reg = NULL;
    CHECK_OK(pincache_register(cache, buffer, 1, 0, 0, &reg));
    pthread_mutex_lock(&ring_lock);
    *buffer = ++stamp;
    if (ring_read_byte(&ring, pincache_handle(reg), buffer) != stamp)
        _exit(STALE);
    pthread_mutex_unlock(&ring_lock);
    pincache_release(cache, reg);
}

/* Whether a second transfer from `buffer` needs no new pin. No other thread may be making requests. */
static inline int is_cached(char *buffer)
{
    transfer(buffer);
    int pins = ring.pins;
    transfer(buffer);
    return ring.pins == pins;
}

static inline void close_cache(void)
{
    CHECK_OK(pincache_destroy(cache));
    CHECK_EQ(ring.pins, ring.unpins);
}

static inline void discard_inline(void *addr, size_t len)
{
    long result = SYS_madvise;
    __asm__ volatile("syscall" : "+a"(result) : "D"(addr), "S"(len), "d"(MADV_DONTNEED) : "rcx", "r11", "memory");
    CHECK_OK(result);
}

#endif
