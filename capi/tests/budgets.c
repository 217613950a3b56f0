/* A budget on its own, its limits while it runs, and its totals. */
#include "counting.h"

static pincache_budget_t *budget;
static int result_inside;

static pincache_limits_t limits(void)
{
    pincache_limits_t limits;
    CHECK_OK(pincache_budget_get_limits(budget, &limits, sizeof limits));
    return limits;
}

static void change_a_limit(struct backend *backend)
{
    (void) backend;
    result_inside = pincache_budget_set(budget, "max_regions", "7");
}

static void each_limit_has_its_own_field(void)
{
    static const char *const settings[][2] = {
        {"max_bytes", "1"},        {"max_regions", "2"},      {"max_idle_regions", "3"}, {"hard_max_bytes", "4"},
        {"hard_max_regions", "5"}, {"max_device_bytes", "6"}, {"max_entry_bytes", "7"},  {"idle_timeout", "8us"}};
    CHECK_OK(pincache_budget_create(NULL, &budget));
    CHECK(limits().max_regions == UINT64_MAX && limits().idle_timeout_nanoseconds == UINT64_MAX);
    for (size_t index = 0; index < 8; index++)
        CHECK_OK(pincache_budget_set(budget, settings[index][0], settings[index][1]));
    pincache_limits_t expected = {.max_bytes = 1, .max_regions = 2, .max_idle_regions = 3, .hard_max_bytes = 4,
                                  .hard_max_regions = 5, .max_device_bytes = 6, .max_entry_bytes = 7,
                                  .idle_timeout_nanoseconds = 8000};
    CHECK_EQ(pincache_budget_set(budget, "max_regions", "6"), -EINVAL);
    CHECK_EQ(pincache_budget_set(budget, "merge", "off"), -EINVAL);
    CHECK_EQ(pincache_budget_set(NULL, "max_regions", "1"), -EINVAL);
    pincache_limits_t now = limits();
    CHECK_EQ(memcmp(&now, &expected, sizeof now), 0);
    pincache_budget_free(budget);
    pincache_budget_free(NULL);
}

int main(void)
{
    each_limit_has_its_own_field();

    pincache_config_t *config = pincache_config_new();
    CHECK_OK(pincache_config_set(config, "max_regions", "4"));
    CHECK_OK(pincache_budget_create(config, &budget));
    pincache_config_free(config);

    struct backend backends[2] = {0};
    char *memory = map_pages(12);
    for (size_t index = 0; index < 2; index++) {
        config = quiet_config();
        CHECK_OK(pincache_config_set_budget(config, budget));
        start(&backends[index], config);
        for (size_t buffer = 0; buffer < 3; buffer++)
            use(backends[index].cache, memory + (6 * index + 2 * buffer) * PAGE, PAGE);
    }
    CHECK(live(&backends[0]) == 1 && live(&backends[1]) == 3);

    /* Another reference is the same budget. */
    pincache_budget_free(budget);
    CHECK_OK(pincache_get_budget(backends[1].cache, &budget));
    backends[0].inside_callback = change_a_limit;
    CHECK_OK(pincache_budget_set(budget, "max_regions", "2"));
    CHECK(live(&backends[0]) == 0 && live(&backends[1]) == 2);
    CHECK(result_inside == -EDEADLK && limits().max_regions == 2);

    finish(&backends[0]);
    pincache_stats_t totals;
    CHECK_OK(pincache_budget_get_counters(budget, &totals, sizeof totals));
    CHECK(totals.misses == 6 && totals.evictions == 4 && totals.bytes_registered == 6 * PAGE);
    CHECK(totals.pinned_regions == 2 && totals.peak_bytes == 4 * PAGE && totals.idle.entries == 0);
    finish(&backends[1]);
    pincache_budget_free(budget);
}
