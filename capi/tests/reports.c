/* Statistics, the lists of entries and of settings, and the monitor's name. */
#include "counting.h"

static size_t pages_by_status[4], settings_seen;

static void add_entry(void *memory, const pincache_entry_t *entry)
{
    CHECK((char *) entry->addr >= (char *) memory && entry->status < 4);
    pages_by_status[entry->status] += entry->len / PAGE;
}

/* One entry in each state, told apart by its size. */
static void each_state_is_reported(pincache_t *cache, char *memory)
{
    pincache_reg_t *held = hold(cache, memory, PAGE), *uncached;
    use(cache, memory + 2 * PAGE, 2 * PAGE);
    use(cache, memory + 5 * PAGE, 3 * PAGE);
    CHECK_OK(pincache_register(cache, memory, 4 * PAGE, 0, PINCACHE_FLAG_BYPASS, &uncached));
    use(cache, memory, 1);
    pincache_invalidate(cache, memory + 5 * PAGE, 1);
    CHECK(is_cached(cache, memory) && is_cached(cache, memory));
    CHECK(!is_cached(cache, memory + PAGE));

    pincache_stats_t stats = stats_of(cache);
    CHECK(stats.hits == 1 && stats.misses >= 3 && stats.found == 2 && stats.not_found == 1);
    CHECK_EQ(stats.peak_bytes, 10 * PAGE);
    CHECK_OK(pincache_list_entries(cache, add_entry, memory));
    const pincache_usage_t usage[] = {[PINCACHE_ENTRY_HELD] = stats.held,
                                      [PINCACHE_ENTRY_IDLE] = stats.idle,
                                      [PINCACHE_ENTRY_DEAD] = stats.dead,
                                      [PINCACHE_ENTRY_UNCACHED] = stats.uncached};
    for (size_t status = 0; status < 4; status++) {
        CHECK_EQ(usage[status].entries, 1);
        CHECK_EQ(usage[status].bytes, (status + 1) * PAGE);
        CHECK_EQ(pages_by_status[status], status + 1);
    }
    pincache_release(cache, held);
    pincache_release(cache, uncached);
}

static void older_and_newer_programs_get_their_size(pincache_t *cache)
{
    struct {
        pincache_stats_t stats;
        uint64_t added_later;
    } newer = {.stats.misses = 999, .added_later = 999};
    CHECK_OK(pincache_get_stats(cache, &newer.stats, sizeof newer.stats.hits));
    CHECK(newer.stats.hits == 1 && newer.stats.misses == 999);
    CHECK_OK(pincache_get_stats(cache, &newer.stats, sizeof newer));
    CHECK(newer.stats.misses != 999 && newer.added_later == 0);
}

struct listing {
    uint64_t values[sizeof(pincache_stats_t) / sizeof(uint64_t)], idle_bytes;
    size_t count;
};

static void note_statistic(void *context, const char *name, uint64_t value)
{
    struct listing *listing = context;
    CHECK(listing->count < sizeof listing->values / sizeof value);
    listing->values[listing->count++] = value;
    if (strcmp(name, "idle_bytes") == 0)
        listing->idle_bytes = value;
}

static void statistics_are_listed_by_name(pincache_t *cache)
{
    struct listing listing = {0};
    pincache_stats_t stats = stats_of(cache);
    CHECK_OK(pincache_list_stats(cache, note_statistic, &listing));
    CHECK_EQ(listing.count * sizeof(uint64_t), sizeof stats);
    CHECK_OK(memcmp(listing.values, &stats, sizeof stats));
    CHECK(stats.idle.bytes > 0 && listing.idle_bytes == stats.idle.bytes);
    CHECK_EQ(pincache_list_stats(cache, NULL, NULL), -EINVAL);
    CHECK_EQ(pincache_list_stats(NULL, note_statistic, &listing), -EINVAL);
}

static void the_monitor_has_a_name_and_a_reason(pincache_t *cache)
{
    CHECK_OK(strcmp(pincache_monitor(cache), "external"));
    char whole[1024], cut[8] = "xxxxxxx";
    size_t length = pincache_monitor_reason(cache, NULL, 0);
    CHECK_EQ(pincache_monitor_reason(cache, whole, sizeof whole), length);
    CHECK(length > 4 && strlen(whole) == length);
    CHECK_EQ(pincache_monitor_reason(cache, cut, 4), length);
    CHECK(strlen(cut) == 3 && memcmp(cut, whole, 3) == 0 && cut[4] == 'x');
}

/* Each default is a value that the setting takes, and only the budget's are refused beside a budget. */
static void try_setting(void *cache, const pincache_setting_t *setting)
{
    settings_seen++;
    CHECK(*setting->summary && *setting->values);
    CHECK_EQ(!setting->default_value, strcmp(setting->name, "max_bytes") == 0);
    pincache_config_t *config = quiet_config();
    const char *value = setting->default_value ? setting->default_value : "1M";
    CHECK_OK(pincache_config_set(config, setting->name, value));
    CHECK_OK(pincache_config_share_budget(config, cache));
    pincache_t *sibling = NULL;
    int created = pincache_create(config, counting_register, counting_deregister, NULL, &sibling);
    CHECK_EQ(created, setting->flags & PINCACHE_SETTING_BUDGET ? -EINVAL : 0);
    if (sibling)
        CHECK_OK(pincache_destroy(sibling));
    pincache_config_free(config);
}

int main(void)
{
    struct backend backend = {0};
    pincache_t *cache = start(&backend, quiet_config());
    each_state_is_reported(cache, map_pages(8));
    older_and_newer_programs_get_their_size(cache);
    statistics_are_listed_by_name(cache);
    the_monitor_has_a_name_and_a_reason(cache);
    CHECK_OK(pincache_list_settings(try_setting, cache));
    CHECK(settings_seen >= 12);
    CHECK_EQ(pincache_list_settings(NULL, NULL), -EINVAL);
    finish(&backend);

    CHECK(strcmp(pincache_monitor(start(&backend, NULL)), "unknown") != 0);
    finish(&backend);
    return 0;
}
