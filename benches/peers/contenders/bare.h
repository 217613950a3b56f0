/* No cache and no hooks: what mmap and munmap cost by themselves. Every request is a registration. */
#define CACHES false

static inline void cache_open(const char *variant, size_t max_regions)
{
    (void)variant, (void)max_regions;
}

static inline void *cache_get(char *addr, size_t len)
{
    (void)len;
    count(&registrations);
    return addr;
}

static inline void cache_release(void *registration)
{
    (void)registration;
    count(&deregistrations);
}
