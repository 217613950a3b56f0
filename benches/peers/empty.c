#include "empty.h"

int empty_get(void *cache, void *addr, size_t len, unsigned access, unsigned flags, void **registration)
{
    (void)cache, (void)len, (void)access, (void)flags;
    *registration = addr;
    return 0;
}

void empty_release(void *cache, void *registration)
{
    (void)cache, (void)registration;
}
