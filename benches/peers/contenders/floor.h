/* No cache: an empty pair of calls into a shared library, with the C library's arguments. */
#include "../empty.h"

#define REGISTERS false

static inline void cache_open(const char *variant, size_t max_regions)
{
    (void)variant, (void)max_regions;
}

static inline void *cache_get(char *addr, size_t len)
{
    void *registration;
    if (empty_get(NULL, addr, len, 1, 0, &registration) != 0)
        fail("empty_get failed");
    return registration;
}

static inline void cache_release(void *registration)
{
    empty_release(NULL, registration);
}
