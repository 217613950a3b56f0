/* Why requests miss, the counters, notices, and the page for Prometheus. */
#include "counting.h"

static pincache_notice_t last_notice;
static char last_message[256];

static void keep(void *count, const pincache_notice_t *notice)
{
    ++*(int *) count;
    last_notice = *notice;
    snprintf(last_message, sizeof last_message, "%s", notice->message);
}

/* The request is explained, and then made. */
static void expect(pincache_t *cache, char *addr, size_t len, uint32_t access, uint32_t flags, uint32_t reason,
                   const char *words)
{
    uint32_t found;
    char text[1024];
    pincache_reg_t *reg;
    CHECK_OK(pincache_explain(cache, addr, len, access, flags, &found, text, sizeof text));
    CHECK_EQ(found, reason);
    CHECK(strstr(text, words));
    CHECK_OK(pincache_register(cache, addr, len, access, flags, &reg));
    pincache_release(cache, reg);
}

static void metrics_are_cut_like_snprintf(pincache_t *cache)
{
    static char page[16384];
    char small[8];
    size_t length, again;
    pincache_budget_t *budget;
    CHECK_OK(pincache_get_budget(cache, &budget));
    pincache_metrics_source_t sources[] = {{"send", cache, NULL}, {"nic", NULL, budget}};
    CHECK_OK(pincache_format_metrics(sources, 2, page, sizeof page, &length));
    CHECK_EQ(strlen(page), length);
    CHECK(strstr(page, "\npincache_hits_total{cache=\"send\"} 1\n"));
    CHECK(strstr(page, "\npincache_budget_max_regions{budget=\"nic\"} 1\n"));
    CHECK_OK(pincache_format_metrics(sources, 2, small, sizeof small, &again));
    CHECK(again == length && strcmp(small, "# HELP ") == 0);
    sources[1] = sources[0];
    CHECK_EQ(pincache_format_metrics(sources, 2, NULL, 0, &length), -EINVAL);
    sources[0].name = NULL;
    CHECK_EQ(pincache_format_metrics(sources, 2, NULL, 0, &length), -EINVAL);
    pincache_budget_free(budget);
}

int main(void)
{
    int notices = 0;
    struct backend backend = {0};
    pincache_config_t *config = quiet_config();
    CHECK_OK(pincache_config_set(config, "max_regions", "1"));
    CHECK_OK(pincache_config_set(config, "max_entry_bytes", "1M"));
    CHECK_EQ(pincache_config_on_notice(config, NULL, NULL), -EINVAL);
    CHECK_OK(pincache_config_on_notice(config, keep, &notices));
    pincache_t *cache = start(&backend, config);
    char *one = map_pages(4096), *other = one + 2 * PAGE;

    expect(cache, one, 1, 0, 0, PINCACHE_MISS_FIRST_USE, "first_use");
    expect(cache, one, 1, 0, 0, PINCACHE_MISS_NONE, "would hit");
    expect(cache, one, 1, PINCACHE_ACCESS_REMOTE_READ, 0, PINCACHE_MISS_MORE_RIGHTS, "rights");
    use(cache, other, 1);
    expect(cache, one, 1, 0, 0, PINCACHE_MISS_EVICTED, "max_regions=1");
    pincache_invalidate(cache, one, 1);
    expect(cache, one, 1, 0, 0, PINCACHE_MISS_REPLACED, "invalidated");
    expect(cache, one, 2 << 20, 0, 0, PINCACHE_MISS_TOO_LARGE, "max_entry_bytes=1048576");
    expect(cache, one, 1, 0, PINCACHE_FLAG_BYPASS, PINCACHE_MISS_BYPASS, "Bypass");
    use(cache, one, 1);
    uint32_t reason = 99;
    CHECK_EQ(pincache_explain(cache, one, 0, 0, 0, &reason, NULL, 0), -EINVAL);
    CHECK_EQ(reason, 99);

    pincache_stats_t counters, stats = stats_of(cache);
    CHECK_OK(pincache_get_counters(cache, &counters, sizeof counters));
    CHECK(counters.misses == 8 && counters.misses_first_use == 2 && counters.misses_bypass == 1);
    CHECK(stats.idle.entries == 1 && counters.idle.entries == 0);
    counters.idle = stats.idle;
    CHECK_EQ(memcmp(&counters, &stats, sizeof stats), 0);
    metrics_are_cut_like_snprintf(cache);

    CHECK_EQ(notices, 0);
    backend.deregister_result = -EBUSY;
    CHECK_EQ(pincache_destroy(cache), -EIO);
    CHECK(notices == 1 && last_notice.kind == PINCACHE_NOTICE_DEREGISTRATION_FAILED);
    CHECK(last_notice.error == -EBUSY && last_notice.addr == one && last_notice.len == PAGE);
    CHECK(strstr(last_message, "failed to deregister") && !last_notice.new_monitor);
}
