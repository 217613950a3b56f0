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

/* Uses every other page, and tells how many registrations are left. */
static size_t kept_of(size_t buffers)
{
    pincache_t *cache;
    pincache_config_t *config = quiet_config();
    char *memory = map_pages(2 * buffers);
    CHECK_OK(pincache_config_set(config, "max_bytes", "unlimited"));
    CHECK_OK(pincache_create(config, pin, unpin, NULL, &cache));
    pincache_config_free(config);
    for (size_t index = 0; index < buffers; index++)
        use(cache, memory + 2 * index * PAGE, PAGE);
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
    CHECK_EQ(kept_of(limit), limit);
    splits = 1;
    CHECK(kept_of(limit) > limit / 8);
    CHECK_EQ(refused, 0);

    /* The program itself takes more than half. Evicting would not help, so nearly all stay. */
    size_t own = limit * 5 / 8;
    char *crowd = map_pages(own);
    for (size_t page = 0; page < own; page += 2)
        CHECK_OK(mprotect(crowd + page * PAGE, PAGE, PROT_READ));
    splits = 0;
    CHECK(kept_of(limit / 4) > limit / 4 - 1000);
    splits = 1;
    CHECK(kept_of(limit / 2) >= 256);
    CHECK_EQ(refused, 0);
    return 0;
}
