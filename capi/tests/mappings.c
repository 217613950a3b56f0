/* Idle registrations that split mappings leave the program room for its own. */
#include "counting.h"

static int splits;
static size_t registered, refused;

static int pin(void *context, const pincache_request_t *request, void **handle)
{
    (void) context;
    *handle = request->addr;
    if (splits && madvise(request->addr, PAGE, MADV_DONTFORK) != 0)
        return refused++, -ENOMEM;
    return registered++, 0;
}

static int unpin(void *context, void *handle)
{
    (void) context;
    registered--;
    return splits && madvise(handle, PAGE, MADV_DOFORK) != 0 ? -errno : 0;
}

static void take_mappings(size_t count)
{
    char *crowd = map_pages(count);
    for (size_t page = 0; page < count; page += 2)
        CHECK_OK(mprotect(crowd + page * PAGE, PAGE, PROT_READ));
}

/* Uses every other page, and tells how many registrations are left. Just after the cache's first
 * count, the program takes `own` mappings for good. */
static size_t kept_of(size_t buffers, size_t own)
{
    pincache_t *cache;
    pincache_config_t *config = quiet_config();
    char *memory = map_pages(2 * buffers);
    CHECK_OK(pincache_config_set(config, "max_bytes", "unlimited"));
    CHECK_OK(pincache_create(config, pin, unpin, NULL, &cache));
    pincache_config_free(config);
    for (size_t index = 0; index < buffers; index++) {
        if (own && index == 300)
            take_mappings(own);
        use(cache, memory + 2 * index * PAGE, PAGE);
    }
    CHECK(is_cached(cache, memory + 2 * (buffers - 1) * PAGE));
    size_t kept = registered;
    CHECK_OK(pincache_destroy(cache));
    return kept;
}

int main(void)
{
    size_t limit;
    FILE *file = fopen("/proc/sys/vm/max_map_count", "r");
    if (!file || fscanf(file, "%zu", &limit) != 1 || limit > 1 << 20)
        skip("vm.max_map_count is unknown, or too large to reach");

    /* The control: a registrar that splits nothing loses nothing. */
    CHECK_EQ(kept_of(limit, 0), limit);
    splits = 1;
    CHECK(kept_of(limit, 0) > limit / 8);
    CHECK_EQ(refused, 0);

    /* The program itself takes more than half, between two counts. */
    CHECK(kept_of(limit / 2, limit * 5 / 8) >= 256);
    CHECK_EQ(refused, 0);

    /* Where evicting would not help, nearly all stay. */
    splits = 0;
    CHECK(kept_of(limit / 4, 0) > limit / 4 - 1000);
    splits = 1;
    CHECK(kept_of(limit / 2, 0) >= 256);
    CHECK_EQ(refused, 0);
    return 0;
}
