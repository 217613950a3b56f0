/* A hold can be taken again and asked about its pages, and a refusal says whether to try later. */
#include "counting.h"

static struct backend backend;

int main(void)
{
    char *memory = map_pages(8);
    pincache_config_t *config = quiet_config();
    char limit[32];
    snprintf(limit, sizeof limit, "%zu", 2 * PAGE);
    CHECK_OK(pincache_config_set(config, "hard_max_bytes", limit));
    pincache_t *cache = start(&backend, config);

    pincache_reg_t *first = hold(cache, memory, 2 * PAGE), *second, *refused;
    CHECK_EQ(pincache_register(cache, memory + 4 * PAGE, PAGE, 0, 0, &refused), -ENOMEM);
    CHECK_EQ(pincache_last_error_is_transient(), 1);
    CHECK_EQ(pincache_hold(cache, NULL, &second), -EINVAL);
    CHECK_EQ(pincache_last_error_is_transient(), 0);
    CHECK_EQ(pincache_register(cache, memory + 4 * PAGE, 3 * PAGE, 0, 0, &refused), -ENOMEM);
    CHECK_EQ(pincache_last_error_is_transient(), 0);

    CHECK_EQ(pincache_reg_has_lost_pages(first), 0);
    pincache_invalidate(cache, memory + PAGE, PAGE);
    CHECK_OK(pincache_hold(cache, first, &second));
    CHECK_PTR(pincache_handle(second), pincache_handle(first));
    pincache_release(cache, first);
    pincache_flush(cache);
    CHECK_EQ(live(&backend), 1);
    CHECK_EQ(pincache_reg_has_lost_pages(second), 1);
    pincache_release(cache, second);
    CHECK_EQ(live(&backend), 0);
    finish(&backend);
    return 0;
}
