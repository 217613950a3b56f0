/*
 * Each released setting has its default and its effect, by name and as a variable. This is built
 * with the released header, so it is also a released program on today's library.
 */
#include <ctype.h>
#include <sys/syscall.h>

#include "counting.h"

static pincache_t *cache;
static struct backend backend;
/* What the running probe should return. */
static long expected;

static void close_cache(void)
{
    finish(&backend);
    cache = NULL;
}

/* Holds `count` separate pages at once, releases them, and returns how many it was given. */
static long hold_pages(size_t count)
{
    char *memory = map_pages(2 * count);
    pincache_reg_t **regs = calloc(count, sizeof *regs);
    size_t held = 0;
    while (held < count &&
           pincache_register(cache, memory + 2 * held * PAGE, 1, 0, 0, &regs[held]) == 0)
        held++;
    for (size_t i = 0; i < held; i++)
        pincache_release(cache, regs[i]);
    free(regs);
    return (long) held;
}

/* Waits up to 20 s for a deregistration that should come, and briefly for one that should not. */
static long live_after_a_while(void)
{
    for (int i = 0; i < (expected == 0 ? 2000 : 10) && live(&backend) > 0; i++)
        usleep(10000);
    return live(&backend);
}

/* Each probe uses the cache and returns something that a setting changes. */

static long granted_of_three(void)
{
    return hold_pages(3);
}

static long kept_of_three(void)
{
    CHECK_EQ(hold_pages(3), 3);
    return (long) stats_of(cache).idle.entries;
}

static long kept_after_a_while(void)
{
    hold_pages(1);
    return live_after_a_while();
}

static long merges(void)
{
    char *memory = map_pages(3);
    use(cache, memory, 2 * PAGE);
    use(cache, memory + PAGE, 2 * PAGE);
    return (long) stats_of(cache).merges;
}

static long caches_shared_memory(void)
{
    int file = (int) syscall(SYS_memfd_create, "shared", 0);
    CHECK(file >= 0 && ftruncate(file, (off_t) PAGE) == 0);
    void *memory = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(memory != MAP_FAILED);
    use(cache, memory, 1);
    return is_cached(cache, memory);
}

static long is_external(void)
{
    return strcmp(pincache_monitor(cache), "external") == 0;
}

static long kept_when_dead(void)
{
    char *memory = map_pages(1);
    use(cache, memory, 1);
    pincache_invalidate(cache, memory, 1);
    return live_after_a_while();
}

static long prints_the_released_names(void)
{
    static const char *const names[] = {
        "misses", "found", "not_found", "evictions", "invalidations", "held_unmaps", "merges",
        "retries", "failures", "failed_deregistrations", "peak_bytes", "held", "held_bytes",
        "idle", "idle_bytes", "dead", "dead_bytes", "uncached", "uncached_bytes"};
    char line[4096], wanted[64];
    FILE *captured = tmpfile();
    int saved = dup(STDERR_FILENO);
    CHECK(captured && dup2(fileno(captured), STDERR_FILENO) >= 0);
    close_cache();
    CHECK(dup2(saved, STDERR_FILENO) >= 0);
    rewind(captured);
    if (!fgets(line, sizeof line, captured))
        return 0;
    CHECK_PTR(strstr(line, "pincache: hits=0 "), line);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        snprintf(wanted, sizeof wanted, " %s=0", names[i]);
        if (!strstr(line, wanted)) {
            fprintf(stderr, "print_stats lacks%s: %s", wanted, line);
            exit(1);
        }
    }
    return 1;
}

static char two_pages[32];

static const struct setting {
    const char *name, *value;
    long (*probe)(void);
    long by_default, when_set;
} settings[] = {
    {"leave_pinned", "off", kept_of_three, 3, 0},
    {"max_bytes", two_pages, kept_of_three, 3, 2},
    {"max_regions", "2", kept_of_three, 3, 2},
    {"max_idle_regions", "1", kept_of_three, 3, 1},
    {"hard_max_bytes", two_pages, granted_of_three, 3, 2},
    {"hard_max_regions", "2", granted_of_three, 3, 2},
    {"idle_timeout", "10ms", kept_after_a_while, 1, 0},
    {"merge", "off", merges, 1, 0},
    {"cache_shared_mappings", "on", caches_shared_memory, 0, 1},
    {"monitor", "external", is_external, 0, 1},
    {"reaper", "off", kept_when_dead, 0, 1},
    {"print_stats", "on", prints_the_released_names, 0, 1},
};

/* Frees `config`. */
static void expect(const struct setting *setting, const char *how, pincache_config_t *config,
                   long result)
{
    printf("%s, %s\n", setting->name, how);
    expected = result;
    cache = start(&backend, config);
    CHECK_EQ(setting->probe(), expected);
    if (cache)
        close_cache();
}

static void try_each_way(const struct setting *setting)
{
    char variable[64];
    snprintf(variable, sizeof variable, "PINCACHE_%s", setting->name);
    for (char *letter = variable; *letter; letter++)
        *letter = (char) toupper(*letter);

    /* An empty variable is unset. */
    CHECK_OK(setenv(variable, "", 1));
    expect(setting, "by default", NULL, setting->by_default);

    CHECK_OK(setenv(variable, setting->value, 1));
    expect(setting, "as a variable", NULL, setting->when_set);
    CHECK_OK(unsetenv(variable));

    pincache_config_t *config = pincache_config_new();
    printf("%s, being set\n", setting->name);
    CHECK_OK(pincache_config_set(config, setting->name, setting->value));
    expect(setting, "by name", config, setting->when_set);
}

static void counts_are_unlimited_by_default(void)
{
    enum { MANY = 70000 };
    puts("the number of regions, by default");
    pincache_config_t *config = quiet_config();
    CHECK_OK(pincache_config_set(config, "max_bytes", "unlimited"));
    cache = start(&backend, config);
    CHECK_EQ(hold_pages(MANY), MANY);
    CHECK_EQ(stats_of(cache).idle.entries, MANY);
    close_cache();
}

int main(void)
{
    /* The last line says which case failed. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    snprintf(two_pages, sizeof two_pages, "%zu", 2 * PAGE);
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        try_each_way(&settings[i]);
    counts_are_unlimited_by_default();
    return 0;
}
