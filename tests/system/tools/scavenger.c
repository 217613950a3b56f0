/*
 * Treats memory as Go's runtime does under cgo: it maps through libc, and discards inline.
 *
 * Usage: scavenger MONITOR      the status is STALE if a pin had the wrong byte
 */
#include "pinned.h"

/* The library knows that runtime by this name, if the program exports it. */
void _cgo_topofstack(void) {}

int main(int argc, char **argv)
{
    CHECK_EQ(argc, 2);
    open_cache(argv[1]);
    char *span = map_pages(1);
    transfer(span);
    discard_inline(span, PAGE);
    transfer(span);
    close_cache();
}
