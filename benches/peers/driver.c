/* Runs one workload on one cache, checks the backend's counters, and prints the figure.
 * workloads.tsv describes the workloads, and run.sh runs them all.
 *
 * Usage: driver WORKLOAD [VARIANT]
 */
#include "bench.h"

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum {
    HIT_BATCH = 20480,
    MISS_BATCH = 1000,
    MAP_BATCH = 200,
    HELD = 64,
    ROOMY_LIMIT = 2000000,
    TIGHT_LIMIT = 1024,
};
#define CHURN_LEN (16 * PAGE)
#define PURGE_DISTANCE (16 * MIB)

atomic_long registrations, deregistrations;

static inline void use(char *addr, size_t len)
{
    cache_release(cache_get(addr, len));
}

/* A number below `bound`, at the cost of two multiplications. Every contender sees the same sequence. */
static inline size_t pick(uint64_t *state, size_t bound)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 32) * bound >> 32;
}

static uint64_t random_state = 1;

static void expect_registrations(long expected)
{
    if (REGISTERS && registrations != expected)
        fail("the backend saw %ld registrations, not %ld", (long)registrations, expected);
}

/* Evenly spaced regions of one mapping, with a page between them. Their addresses are computed, because
 * a table of a million would miss the processor's cache more often than the contender does. */

static struct grid {
    char *base;
    size_t count, len, stride;
} grid;

static inline char *cell(const struct grid *cells, size_t index)
{
    return cells->base + index * cells->stride;
}

static void map_grid(size_t count, size_t len)
{
    grid = (struct grid){map(NULL, count * (len + PAGE)), count, len, len + PAGE};
}

static void use_grid(void)
{
    for (size_t i = 0; i < grid.count; i++)
        use(cell(&grid, i), grid.len);
}

static void hit_first(int thread, long operations)
{
    (void)thread;
    for (char *addr = grid.base; operations > 0; operations--)
        use(addr, PAGE);
}

static void hit_first_and_read_key(int thread, long operations)
{
    (void)thread;
    static volatile uintptr_t key;
    for (char *addr = grid.base; operations > 0; operations--) {
        void *registration = cache_get(addr, PAGE);
        key = cache_key(registration);
        cache_release(registration);
    }
    (void)key;
}

static void hit_own(int thread, long operations)
{
    for (char *addr = cell(&grid, thread); operations > 0; operations--)
        use(addr, PAGE);
}

static void hit_random(int thread, long operations)
{
    (void)thread;
    const struct grid cells = grid;
    uint64_t state = random_state;
    while (operations-- > 0)
        use(cell(&cells, pick(&state, cells.count)), PAGE);
    random_state = state;
}

static void hit_random_lists(int thread, long operations)
{
    (void)thread;
    const struct grid cells = grid;
    uint64_t state = random_state;
    char *addrs[LIST_LEN];
    size_t lens[LIST_LEN];
    for (; operations > 0; operations -= LIST_LEN) {
        for (size_t i = 0; i < LIST_LEN; i++)
            addrs[i] = cell(&cells, pick(&state, cells.count)), lens[i] = PAGE;
        cache_use_list(addrs, lens);
    }
    random_state = state;
}

static void hit_random_page(int thread, long operations)
{
    (void)thread;
    const struct grid cells = grid;
    uint64_t state = random_state;
    while (operations-- > 0) {
        char *region = cell(&cells, pick(&state, cells.count));
        use(region + pick(&state, cells.len / PAGE) * PAGE, PAGE);
    }
    random_state = state;
}

/* A window of HELD registrations slides on: each step releases the oldest and takes a new one. */
static void hit_held(int thread, long operations)
{
    (void)thread;
    const struct grid cells = grid;
    void *held[HELD];
    for (size_t i = 0; i < HELD; i++)
        held[i] = cache_get(cell(&cells, i), PAGE);
    for (size_t i = HELD; i < (size_t)operations; i++) {
        cache_release(held[i % HELD]);
        held[i % HELD] = cache_get(cell(&cells, i % HELD), PAGE);
    }
    for (size_t i = 0; i < HELD; i++)
        cache_release(held[i]);
}

/* The same, but each step takes a region at random. */
static void hit_held_random(int thread, long operations)
{
    (void)thread;
    const struct grid cells = grid;
    uint64_t state = random_state;
    void *held[HELD];
    for (size_t i = 0; i < HELD; i++)
        held[i] = cache_get(cell(&cells, pick(&state, cells.count)), PAGE);
    for (size_t i = HELD; i < (size_t)operations; i++) {
        cache_release(held[i % HELD]);
        held[i % HELD] = cache_get(cell(&cells, pick(&state, cells.count)), PAGE);
    }
    for (size_t i = 0; i < HELD; i++)
        cache_release(held[i]);
    random_state = state;
}

/* Thread 0 gets and thread 1 releases. They pass HELD at a time, so that the queue costs little. */
static void hit_handoff(int thread, long operations)
{
    static struct {
        _Alignas(128) atomic_bool full;
        void *held[HELD];
    } trays[4];
    const struct grid cells = grid;
    bool releases = thread == 1;
    for (size_t turn = 0; turn < (size_t)operations / HELD; turn++) {
        size_t tray = turn % LENGTH(trays);
        while (atomic_load_explicit(&trays[tray].full, memory_order_acquire) != releases)
            ;
        for (size_t i = 0; i < HELD; i++) {
            if (releases)
                cache_release(trays[tray].held[i]);
            else
                trays[tray].held[i] = cache_get(cell(&cells, (turn * HELD + i) % cells.count), PAGE);
        }
        atomic_store_explicit(&trays[tray].full, !releases, memory_order_release);
    }
}

struct workload {
    const char *name;
    struct result (*run)(const struct workload *);
    batch_fn *batch;
    size_t regions, len;
    int threads;
    size_t limit;
};

static struct result grid_hits(const struct workload *workload)
{
    map_grid(workload->regions, workload->len);
    use_grid();
    use_grid(); /* an entry's first hit may cost more than its later ones */
    struct result result = workload->threads ? time_threads(workload->batch, workload->threads)
                                             : time_best(workload->batch, HIT_BATCH);
    expect_registrations(workload->regions);
    return result;
}

static struct result grid_memory(const struct workload *workload)
{
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); /* or the heap would grow in steps of 2 MiB */
    use(map(NULL, PAGE), PAGE);            /* leaves out what a cache allocates once */
    map_grid(workload->regions, workload->len);
    double before = resident_bytes();
    use_grid();
    double after = resident_bytes();
    use_grid();
    expect_registrations(1 + workload->regions);
    return (struct result){(after - before) / workload->regions, MEDIAN};
}

/* Misses, and unmapping. */

static long requests;

static void miss_next(int thread, long operations)
{
    (void)thread;
    while (operations-- > 0)
        use(cell(&grid, requests++ % grid.count), PAGE);
}

static struct result misses(const struct workload *workload)
{
    map_grid(workload->regions, PAGE);
    miss_next(0, MISS_BATCH); /* lets the cache learn the mapping */
    struct result result = time_median(miss_next, MISS_BATCH, workload->regions / MISS_BATCH - 1);
    expect_registrations(requests);
    return result;
}

static struct result evictions(const struct workload *workload)
{
    map_grid(workload->regions, PAGE);
    miss_next(0, workload->regions);
    struct result result = time_median(miss_next, MISS_BATCH, 200);
    expect_registrations(requests);
    long cached = registrations - deregistrations;
    if (cached > TIGHT_LIMIT + 1 || cached < TIGHT_LIMIT / 2)
        fail("%ld regions are cached under a limit of %d", cached, TIGHT_LIMIT);
    return result;
}

static void map_use_unmap(int thread, long operations)
{
    (void)thread;
    for (requests += operations; operations > 0; operations--) {
        char *addr = map(NULL, CHURN_LEN);
        use(addr, CHURN_LEN);
        munmap(addr, CHURN_LEN);
    }
}

static void map_use_twice_unmap(int thread, long operations)
{
    (void)thread;
    for (requests += operations; operations > 0; operations--) {
        char *addr = map(NULL, CHURN_LEN);
        use(addr, CHURN_LEN);
        if (CACHES)
            use(addr, CHURN_LEN);
        munmap(addr, CHURN_LEN);
    }
}

/* No address comes twice, as under an allocator that quarantines what is freed. */
static void map_use_unmap_elsewhere(int thread, long operations)
{
    (void)thread;
    static uintptr_t next = (uintptr_t)1 << 44;
    for (requests += operations; operations > 0; operations--) {
        char *addr = map((void *)(next += CHURN_LEN + PAGE), CHURN_LEN);
        use(addr, CHURN_LEN);
        munmap(addr, CHURN_LEN);
    }
}

static void map_unmap(int thread, long operations)
{
    (void)thread;
    while (operations-- > 0)
        munmap(map(NULL, CHURN_LEN), CHURN_LEN);
}

static struct result churn(const struct workload *workload)
{
    map_grid(workload->regions, PAGE);
    use_grid();
    long before = registrations;
    struct result result = time_best(workload->batch, MAP_BATCH);
    /* Where the address is the same each time, a cache that missed an unmap would register too little. */
    expect_registrations(before + requests);
    if (CACHES) {
        /* And one that had given up caching for good would register these again. */
        char *addr = map(NULL, CHURN_LEN);
        use(addr, CHURN_LEN);
        use(addr, CHURN_LEN);
        before = registrations;
        use(addr, CHURN_LEN);
        use_grid();
        expect_registrations(before);
    }
    return result;
}

static void discard(int thread, long operations)
{
    (void)thread;
    while (operations-- > 0)
        if (madvise(grid.base + PURGE_DISTANCE, CHURN_LEN, MADV_DONTNEED) != 0)
            fail("madvise failed");
}

/* An allocator's purge of pages that were once cached, in a mapping that still has an entry. */
static struct result purge(const struct workload *workload)
{
    grid = (struct grid){map(NULL, 4 * PURGE_DISTANCE), 1, PAGE, PAGE};
    use_grid();
    use(grid.base + PURGE_DISTANCE, CHURN_LEN);
    struct result result = time_best(workload->batch, MAP_BATCH);
    use_grid();
    expect_registrations(CACHES ? 2 : 3);
    return result;
}

/* Irregular regions, kept in a table. */

static struct span {
    char *addr;
    size_t len;
} table[16384];
static size_t table_len;

static void hit_table(int thread, long operations)
{
    (void)thread;
    uint64_t state = random_state;
    for (size_t len = table_len; operations > 0; operations--) {
        struct span span = table[pick(&state, len)];
        use(span.addr, span.len);
    }
    random_state = state;
}

static void hit_table_held(int thread, long operations)
{
    (void)thread;
    uint64_t state = random_state;
    void *held[HELD];
    for (size_t i = 0, len = table_len; i < (size_t)operations; i++) {
        struct span span = table[pick(&state, len)];
        if (i >= HELD)
            cache_release(held[i % HELD]);
        held[i % HELD] = cache_get(span.addr, span.len);
    }
    for (size_t i = 0; i < HELD; i++)
        cache_release(held[i]);
    random_state = state;
}

static void hit_table_lists(int thread, long operations)
{
    (void)thread;
    uint64_t state = random_state;
    char *addrs[LIST_LEN];
    size_t lens[LIST_LEN];
    for (size_t len = table_len; operations > 0; operations -= LIST_LEN) {
        for (size_t i = 0; i < LIST_LEN; i++) {
            struct span span = table[pick(&state, len)];
            addrs[i] = span.addr, lens[i] = span.len;
        }
        cache_use_list(addrs, lens);
    }
    random_state = state;
}

static struct result table_hits(const struct workload *workload)
{
    /* Merging may take a few passes to settle. */
    long settled = -1;
    for (int pass = 0; pass < 8 && settled != registrations; pass++) {
        settled = registrations;
        for (size_t i = 0; i < table_len; i++)
            use(table[i].addr, table[i].len);
    }
    struct result result = time_best(workload->batch, HIT_BATCH);
    expect_registrations(settled);
    return result;
}

/* Eight regions in each of many mappings, which lie at random in 16 TiB. */
static struct result scattered(const struct workload *workload)
{
    while (table_len < workload->regions) {
        uintptr_t hint = ((uintptr_t)1 << 44) + pick(&random_state, UINT32_MAX) * PAGE;
        char *mapping = map((void *)hint, 8 * 32 * PAGE);
        for (size_t i = 0; i < 8; i++)
            table[table_len++] = (struct span){mapping + (i * 32 + pick(&random_state, 31)) * PAGE, PAGE};
    }
    return table_hits(workload);
}

/* Each power of two from a page to a gigabyte equally often, laid out as by malloc. */
static struct result mixed(const struct workload *workload)
{
    while (table_len < workload->regions) {
        size_t len = PAGE << pick(&random_state, 19);
        table[table_len++] = (struct span){map(NULL, len + 2 * PAGE) + 16, len};
    }
    return table_hits(workload);
}

/* Windows of up to 64 pages at random in 1,024, so that some 30 of them lie over each page. */
static struct result overlapping(const struct workload *workload)
{
    char *area = map(NULL, (1024 + 64) * PAGE);
    while (table_len < workload->regions) {
        char *addr = area + pick(&random_state, 1024) * PAGE;
        table[table_len++] = (struct span){addr, (1 + pick(&random_state, 64)) * PAGE};
    }
    return table_hits(workload);
}

/* For the handoff, an operation takes both threads. */
static struct result handoff(const struct workload *workload)
{
    struct result result = grid_hits(workload);
    result.value *= workload->threads;
    return result;
}

static const struct workload workloads[] = {
    {"hot", grid_hits, hit_first, .regions = 1, .len = PAGE},
    {"key", grid_hits, hit_first_and_read_key, .regions = 1, .len = PAGE},
    {"random-1k", grid_hits, hit_random, .regions = 1024, .len = PAGE},
    {"random-100k", grid_hits, hit_random, .regions = 100000, .len = PAGE},
    {"random-1m", grid_hits, hit_random, .regions = 1000000, .len = PAGE},
    {"lists", grid_hits, hit_random_lists, .regions = 1000000, .len = PAGE},
    {"large", grid_hits, hit_random_page, .regions = 10000, .len = MIB},
    {"threads-own", grid_hits, hit_own, .regions = 2, .len = PAGE, .threads = 2},
    {"threads-same", grid_hits, hit_first, .regions = 1, .len = PAGE, .threads = 2},
    {"threads-8", grid_hits, hit_own, .regions = 8, .len = PAGE, .threads = 8},
    {"held", grid_hits, hit_held, .regions = HELD, .len = PAGE},
    {"held-random", grid_hits, hit_held_random, .regions = 1024, .len = PAGE},
    {"miss", misses, .regions = 100000},
    {"evict", evictions, .regions = 4 * TIGHT_LIMIT, .limit = TIGHT_LIMIT},
    {"memory-page", grid_memory, .regions = 100000, .len = PAGE},
    {"memory-large", grid_memory, .regions = 10000, .len = MIB},
    {"churn", churn, map_use_unmap, .regions = 1},
    {"churn-twice", churn, map_use_twice_unmap, .regions = 1},
    {"churn-fresh", churn, map_use_unmap_elsewhere, .regions = 1},
    {"purge", purge, discard, .regions = 1},
    {"unrelated", churn, map_unmap, .regions = 100000},
    {"scattered", scattered, hit_table, .regions = LENGTH(table)},
    {"scattered-lists", scattered, hit_table_lists, .regions = LENGTH(table)},
    {"mixed", mixed, hit_table, .regions = 1024},
    {"mixed-held", mixed, hit_table_held, .regions = 1024},
    {"overlap", overlapping, hit_table, .regions = 1024},
    {"handoff", handoff, hit_handoff, .regions = 1024, .len = PAGE, .threads = 2},
};

static void *sleep_forever(void *unused)
{
    for (;;)
        pause();
    return unused;
}

int main(int argc, char **argv)
{
    /* In a process that never had a second thread, glibc's locks skip their atomic instructions. */
    pthread_t sleeper;
    if (pthread_create(&sleeper, NULL, sleep_forever, NULL) != 0)
        fail("cannot start a thread");

    for (const struct workload *workload = workloads; workload < workloads + LENGTH(workloads); workload++) {
        if (argc < 2 || strcmp(argv[1], workload->name) != 0)
            continue;
        cache_open(argc > 2 ? argv[2] : "", workload->limit ? workload->limit : ROOMY_LIMIT);
        struct result result = workload->run(workload);
        printf("%.2f\t%s\n", result.value, result.statistic == BEST ? "best" : "median");
        fflush(stdout);
        _exit(0); /* tearing down a million regions is not part of any workload */
    }
    fail("usage: %s WORKLOAD [VARIANT], with a workload from workloads.tsv", argv[0]);
}
