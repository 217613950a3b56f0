/* Requests, modes, eviction and budgets. */
#include "counting.h"

static void a_repeated_request_hits(char *memory)
{
    struct backend backend = {0};
    pincache_t *cache = start(&backend, quiet_config());
    uint32_t access = PINCACHE_ACCESS_LOCAL_WRITE | PINCACHE_ACCESS_REMOTE_READ;
    pincache_reg_t *first;
    CHECK_OK(pincache_register(cache, memory + 10, PAGE, access, 0, &first));
    pincache_reg_t *second = hold(cache, memory + PAGE, 1);

    const pincache_request_t *request = pincache_handle(first);
    CHECK_PTR(pincache_handle(second), request);
    CHECK_PTR(request->addr, memory);
    CHECK_EQ(request->len, 2 * PAGE);
    CHECK_EQ(request->access, access);
    CHECK_EQ(request->memory, PINCACHE_MEMORY_HOST);
    CHECK_PTR(pincache_reg_addr(second), memory);
    CHECK_EQ(pincache_reg_len(second), 2 * PAGE);
    CHECK_EQ(pincache_reg_access(second), access);
    pincache_release(cache, first);
    pincache_release(cache, second);
    CHECK_EQ(backend.registered, 1);
    finish(&backend);
}

static void each_access_bit_reaches_the_callback(char *memory)
{
    const uint32_t bits[] = {PINCACHE_ACCESS_LOCAL_WRITE, PINCACHE_ACCESS_REMOTE_WRITE,
                             PINCACHE_ACCESS_REMOTE_READ, PINCACHE_ACCESS_REMOTE_ATOMIC,
                             PINCACHE_ACCESS_RELAXED_ORDERING};
    struct backend backend = {0};
    pincache_t *cache = start(&backend, quiet_config());
    for (size_t i = 0; i < sizeof bits / sizeof *bits; i++) {
        pincache_reg_t *reg;
        CHECK_OK(pincache_register(cache, memory, 1, bits[i], PINCACHE_FLAG_BYPASS, &reg));
        CHECK_EQ(((pincache_request_t *) pincache_handle(reg))->access, bits[i]);
        pincache_release(cache, reg);
    }
    finish(&backend);
}

static void bypass_and_persistent_end_at_release(char *memory, uint32_t flag)
{
    struct backend backend = {0};
    pincache_t *cache = start(&backend, quiet_config());
    pincache_reg_t *reg;
    CHECK_OK(pincache_register(cache, memory, 1, 0, flag, &reg));
    CHECK_EQ(is_cached(cache, memory), flag == PINCACHE_FLAG_PERSISTENT);
    pincache_release(cache, reg);
    CHECK_EQ(live(&backend), 0);
    finish(&backend);
}

static void evict_collect_and_flush(char *memory)
{
    struct backend backend = {0};
    pincache_t *cache = start(&backend, quiet_config());
    for (size_t page = 0; page < 8; page += 2)
        use(cache, memory + page * PAGE, 1);

    CHECK_OK(pincache_evict_one(cache));
    CHECK(!is_cached(cache, memory));
    pincache_invalidate(cache, memory + 2 * PAGE, 1);
    CHECK_EQ(live(&backend), 3);
    CHECK_EQ(pincache_collect(cache), 1);
    CHECK_EQ(pincache_flush(cache), 2);
    CHECK_EQ(pincache_evict_one(cache), -ENOENT);
    CHECK_EQ(live(&backend), 0);
    finish(&backend);
}

static void exhaustion_evicts_and_then_fails(char *memory)
{
    struct backend backend = {.keys = 1};
    pincache_t *cache = start(&backend, quiet_config());
    use(cache, memory, 1);
    pincache_reg_t *held = hold(cache, memory + 2 * PAGE, 1), *refused;
    CHECK_EQ(pincache_register(cache, memory, 1, 0, 0, &refused), -ENOSPC);
    pincache_release(cache, held);
    finish(&backend);
}

static void a_hard_limit_refuses(char *memory)
{
    struct backend backend = {0};
    pincache_config_t *config = quiet_config();
    CHECK_OK(pincache_config_set(config, "hard_max_regions", "1"));
    pincache_t *cache = start(&backend, config);
    pincache_reg_t *held = hold(cache, memory, 1), *refused;
    CHECK_EQ(pincache_register(cache, memory + 2 * PAGE, 1, 0, 0, &refused), -ENOMEM);
    pincache_release(cache, held);
    finish(&backend);
}

static void a_shared_budget_evicts_across_caches(char *memory)
{
    struct backend first = {0}, second = {0};
    pincache_config_t *config = quiet_config();
    CHECK_OK(pincache_config_set(config, "max_regions", "1"));
    use(start(&first, config), memory, 1);

    config = quiet_config();
    CHECK_OK(pincache_config_share_budget(config, first.cache));
    use(start(&second, config), memory, 1);
    CHECK_EQ(live(&first), 0);
    finish(&first);
    use(second.cache, memory + 2 * PAGE, 1);
    CHECK_EQ(live(&second), 1);
    finish(&second);
}

int main(void)
{
    char *memory = map_pages(8);
    a_repeated_request_hits(memory);
    each_access_bit_reaches_the_callback(memory);
    bypass_and_persistent_end_at_release(memory, PINCACHE_FLAG_BYPASS);
    bypass_and_persistent_end_at_release(memory, PINCACHE_FLAG_PERSISTENT);
    evict_collect_and_flush(memory);
    exhaustion_evicts_and_then_fails(memory);
    a_hard_limit_refuses(memory);
    a_shared_budget_evicts_across_caches(memory);
    return 0;
}
