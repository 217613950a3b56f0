/*
 * Treats memory as Go's runtime does under cgo: it maps through libc, and discards inline.
 *
 * Usage: scavenger MONITOR      the status is STALE if a pin had the wrong byte
 */
#include "ring.h"

enum { STALE = 3 };

/* The library knows that runtime by this name, if the program exports it. */
void _cgo_topofstack(void) {}

static void discard_inline(void *addr, size_t len)
{
    long result = SYS_madvise;
    __asm__ volatile("syscall" : "+a"(result) : "D"(addr), "S"(len), "d"(MADV_DONTNEED) : "rcx", "r11", "memory");
    CHECK_OK(result);
}

int main(int argc, char **argv)
{
    static struct ring ring;
    pincache_t *cache;
    CHECK_EQ(argc, 2);
    ring_open(&ring);
    pincache_config_t *config = pincache_config_new();
    CHECK_OK(pincache_config_set(config, "monitor", argv[1]));
    CHECK_OK(pincache_create(config, ring_pin, ring_unpin, &ring, &cache));

    char *span = map_pages(1);
    for (char stamp = 1; stamp <= 2; stamp++) {
        pincache_reg_t *reg;
        *span = stamp;
        CHECK_OK(pincache_register(cache, span, 1, 0, 0, &reg));
        if (ring_read_byte(&ring, pincache_handle(reg), span) != stamp)
            return STALE;
        pincache_release(cache, reg);
        discard_inline(span, PAGE);
    }
}
