/* No call aborts when malloc fails. The failures start at each allocation of a cache's life in turn. */
#include <pthread.h>
#include <sys/wait.h>

#include "counting.h"

enum { ENTRIES = 3000, ALL_WORKED = 0, REFUSED = 2, NEVER_FAILED = 3 };
enum { THREADS = 64, IDLE_ENTRIES = 100000 };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

static atomic_long allowed = 1L << 60;
static atomic_int refusals, pinned;
static _Thread_local volatile long own_allocations;
static _Thread_local volatile int is_starved;
static int unpin_result;
static pincache_t *cache;
static char *memory;

static int has_memory(void)
{
    own_allocations++;
    return (!is_starved && allowed-- > 0) || (errno = ENOMEM, 0);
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

static pthread_barrier_t barrier;

/* It sleeps, so that the retries of all threads overlap. */
static int pin_while_there_is_memory(void *context, const pincache_request_t *request, void **handle)
{
    return allowed > 0 ? pin(context, request, handle) : (usleep(2000), -ENOMEM);
}

static void *miss_without_memory(void *buffer)
{
    pincache_reg_t *reg;
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    CHECK(pincache_register(cache, buffer, PAGE, 0, 0, &reg) < 0);
    return NULL;
}

static void many_threads_retry_at_once(void)
{
    pthread_t threads[THREADS];
    char *buffers = map_pages(IDLE_ENTRIES + THREADS);
    pincache_config_t *config = quiet_config();
    unpin_result = 0;
    CHECK_OK(pincache_create(config, pin_while_there_is_memory, unpin, NULL, &cache));
    pincache_config_free(config);
    for (size_t page = THREADS; page < THREADS + IDLE_ENTRIES; page++)
        use(cache, buffers + page * PAGE, PAGE);
    CHECK_OK(pthread_barrier_init(&barrier, NULL, THREADS + 1));
    for (size_t index = 0; index < THREADS; index++)
        CHECK_OK(pthread_create(&threads[index], NULL, miss_without_memory, buffers + index * PAGE));
    pthread_barrier_wait(&barrier);
    allowed = 0;
    pthread_barrier_wait(&barrier);
    for (size_t index = 0; index < THREADS; index++)
        CHECK_OK(pthread_join(threads[index], NULL));
    allowed = 1L << 60;
    CHECK_OK(pincache_destroy(cache));
    CHECK_EQ(pinned, 0);
}

static atomic_int may_pin;

/* Its argument, if there is one, is what pincache_begin() gave for the request. */
static int pin_when_let(void *context, const pincache_request_t *request, void **handle)
{
    while (!may_pin)
        usleep(1000);
    CHECK(!request->argument || *(atomic_int *) request->argument == -EINPROGRESS);
    return pin(context, request, handle);
}

/* Misses that are queued behind a slow callback use up what memory the library had put by. */
static void a_begun_request_hits_or_is_refused_for_good(void)
{
    static atomic_int results[ENTRIES];
    pincache_reg_t *reg;
    pincache_pending_t *pending;
    may_pin = 1;
    CHECK_OK(pincache_create(NULL, pin_when_let, unpin, NULL, &cache));
    use(cache, memory, PAGE);
    may_pin = 0;
    CHECK_EQ(pincache_begin(cache, memory + PAGE, PAGE, 0, 0, NULL, NULL, NULL), -EINPROGRESS);
    /* Only this thread, since workers with no memory would fail the misses and empty the queue. */
    is_starved = 1;
    for (size_t page = 3; page < ENTRIES; page++) {
        results[page] = pincache_begin(cache, memory + page * PAGE, PAGE, 0, 0, &results[page], NULL, NULL);
        CHECK(results[page] == -EINPROGRESS || results[page] == -ENOMEM);
        CHECK_OK(pincache_begin(cache, memory, PAGE, 0, PINCACHE_FLAG_EXACT, NULL, &reg, &pending));
        pincache_release(cache, reg);
    }
    /* The control: memory did run short. */
    CHECK_EQ(results[ENTRIES - 1], -ENOMEM);
    is_starved = 0;
    may_pin = 1;
    /* Misses work again once the queue has shrunk. This one is last in it. */
    while (pincache_begin(cache, memory + 2 * PAGE, PAGE, 0, 0, NULL, &reg, &pending) == -ENOMEM)
        usleep(1000);
    CHECK_OK(pincache_pending_take(pending, &reg));
    pincache_release(cache, reg);
    CHECK_OK(pincache_destroy(cache));
    CHECK_EQ(pinned, 0);
}

/* An allocator's fork handler may run first, and hold its locks. */
static void a_fork_allocates_nothing(void)
{
    CHECK_OK(pincache_create(NULL, pin, unpin, NULL, &cache));
    use(cache, memory, PAGE);
    own_allocations = 0;
    if (fork() == 0)
        _exit(0);
    CHECK_EQ(own_allocations, 0);
    CHECK(wait(NULL) > 0);
    CHECK_OK(pincache_destroy(cache));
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
    many_threads_retry_at_once();
    a_begun_request_hits_or_is_refused_for_good();
    a_fork_allocates_nothing();
    return 0;
}
