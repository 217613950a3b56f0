/* No call aborts when malloc fails. The failures start at each allocation of a cache's life in turn. */
#include <pthread.h>
#include <sys/wait.h>

#include "counting.h"

enum { ENTRIES = 3000, ALL_WORKED = 0, REFUSED = 2, NEVER_FAILED = 3 };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

static atomic_long allowed = 1L << 60;
static atomic_int refusals, pinned;
static int unpin_result;
static pincache_t *cache;
static char *memory;

static int has_memory(void)
{
    return allowed-- > 0 || (errno = ENOMEM, 0);
}

void *malloc(size_t size)
{
    return has_memory() ? __libc_malloc(size) : NULL;
}

void *calloc(size_t count, size_t size)
{
    return has_memory() ? __libc_calloc(count, size) : NULL;
}

void *realloc(void *old, size_t size)
{
    return has_memory() ? __libc_realloc(old, size) : NULL;
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
    return has_memory() && (*block = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

static int pin(void *context, const pincache_request_t *request, void **handle)
{
    (void) context, (void) request, (void) handle;
    pinned++;
    return 0;
}

static int unpin(void *context, void *handle)
{
    (void) context, (void) handle;
    pinned--;
    return unpin_result;
}

static void count_entry(void *count, const pincache_entry_t *entry)
{
    (void) entry;
    ++*(int *) count;
}

static int works(int result)
{
    if (result != 0) {
        CHECK_EQ(result, -ENOMEM);
        CHECK(*pincache_last_error());
        refusals++;
    }
    return result == 0;
}

static void live_a_whole_life(void)
{
    pincache_reg_t *reg;
    pincache_revocation_t *revocation;
    pincache_stats_t stats;
    int listed = 0;
    pincache_config_t *config = pincache_config_new();
    if (config)
        works(pincache_config_set(config, "max_regions", "3"));
    int created = works(pincache_create(config, pin, unpin, NULL, &cache));
    pincache_config_free(config);
    if (!created)
        return;
    for (size_t page = 0; page < 5; page++)
        if (works(pincache_register(cache, memory + page * PAGE, 2 * PAGE, 0, 0, &reg)))
            pincache_release(cache, reg);
    if (works(pincache_list_entries(cache, count_entry, &listed)))
        CHECK_EQ(listed, pinned);
    if (works(pincache_register(cache, memory, PAGE, 0, 0, &reg))) {
        if (works(pincache_revoke(cache, reg, &revocation))) {
            CHECK_OK(pincache_revocation_wait(revocation, -1));
            pincache_revocation_free(revocation);
        } else {
            pincache_release(cache, reg);
        }
    }
    CHECK_EQ(pincache_register(cache, memory, 0, 0, 0, &reg), -EINVAL);
    CHECK_OK(pincache_get_stats(cache, &stats, sizeof stats));
    CHECK(pincache_monitor_reason(cache, NULL, 0) > 0);
    CHECK_OK(pincache_destroy(cache));
    CHECK_EQ(pinned, 0);
}

static int outcome_with(long allocations)
{
    int status;
    if (fork() == 0) {
        allowed = allocations;
        live_a_whole_life();
        _exit(refusals ? REFUSED : allowed < 0 ? ALL_WORKED : NEVER_FAILED);
    }
    CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) != 1);
    return WEXITSTATUS(status);
}

static void *first_hit_without_memory(void *unused)
{
    allowed = 0;
    use(cache, memory, PAGE);
    return unused;
}

static void a_large_cache_still_hits_and_closes(int deregistration_fails)
{
    pthread_t thread;
    int listed = 0;
    CHECK_OK(pincache_create(NULL, pin, unpin, NULL, &cache));
    for (size_t page = 0; page < ENTRIES; page++)
        use(cache, memory + page * PAGE, PAGE);
    CHECK_OK(pthread_create(&thread, NULL, first_hit_without_memory, NULL));
    CHECK_OK(pthread_join(thread, NULL));
    CHECK_EQ(pinned, ENTRIES);
    CHECK_EQ(pincache_list_entries(cache, count_entry, &listed), -ENOMEM);
    unpin_result = deregistration_fails ? -EBUSY : 0;
    CHECK_EQ(pincache_destroy(cache), deregistration_fails ? -EIO : 0);
    CHECK_EQ(pinned, 0);
    allowed = 1L << 60;
}

int main(void)
{
    int outcome, refused = 0;
    memory = map_pages(ENTRIES);
    for (long allocations = 0; (outcome = outcome_with(allocations)) != NEVER_FAILED; allocations++)
        refused += outcome == REFUSED;
    /* The control: the failures did reach the library. */
    CHECK(refused > 10);

    setenv("PINCACHE_MAX_BYTES", "unlimited", 1);
    a_large_cache_still_hits_and_closes(0);
    a_large_cache_still_hits_and_closes(1);
    return 0;
}
