/* Bad arguments and calls at the wrong time get a code and a message, and change nothing. */
#include <pthread.h>
#include <sys/wait.h>

#include "counting.h"

#define CHECK_FAILS(call, code, words)                                                             \
    do {                                                                                           \
        CHECK_EQ(call, code);                                                                      \
        CHECK(strstr(pincache_last_error(), words));                                               \
    } while (0)

static char *memory;

static void *own_last_error(void *unused)
{
    CHECK_EQ(*pincache_last_error(), '\0');
    return unused;
}

static void bad_settings(void)
{
    pincache_config_t *config = quiet_config();
    CHECK_FAILS(pincache_config_set(config, "max_bites", "1"), -EINVAL, "max_bites");
    CHECK_FAILS(pincache_config_set(config, "max_bytes", "plenty"), -EINVAL, "plenty");
    CHECK_FAILS(pincache_config_set(config, "merge", "\xff"), -EINVAL, "UTF-8");

    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, own_last_error, NULL));
    CHECK_OK(pthread_join(thread, NULL));

    pincache_t *cache = NULL;
    setenv("PINCACHE_MAX_BYTES", "plenty", 1);
    CHECK_FAILS(pincache_create(config, counting_register, counting_deregister, NULL, &cache),
                -EINVAL, "PINCACHE_MAX_BYTES");
    unsetenv("PINCACHE_MAX_BYTES");
    CHECK_PTR(cache, NULL);
    pincache_config_free(config);
}

static void null_pointers(pincache_t *cache)
{
    pincache_config_t *config = quiet_config();
    pincache_reg_t *held = hold(cache, memory, 1), *reg;
    pincache_revocation_t *revocation;
    pincache_stats_t stats;
    pincache_t *other;
    const int results[] = {
        pincache_config_set(NULL, "merge", "on"),
        pincache_config_set(config, NULL, "on"),
        pincache_config_set(config, "merge", NULL),
        pincache_config_share_budget(NULL, cache),
        pincache_config_share_budget(config, NULL),
        pincache_config_set_device_memory(NULL, NULL, NULL),
        pincache_config_set_device_memory(config, NULL, NULL),
        pincache_config_use_cuda(NULL),
        pincache_create(config, NULL, counting_deregister, NULL, &other),
        pincache_create(config, counting_register, NULL, NULL, &other),
        pincache_create(config, counting_register, counting_deregister, NULL, NULL),
        pincache_destroy(NULL),
        pincache_evict_one(NULL),
        pincache_register(NULL, memory, 1, 0, 0, &reg),
        pincache_register(cache, NULL, 1, 0, 0, &reg),
        pincache_register(cache, memory, 1, 0, 0, NULL),
        pincache_find(NULL, memory, 1, 0, &reg),
        pincache_find(cache, NULL, 1, 0, &reg),
        pincache_find(cache, memory, 1, 0, NULL),
        pincache_revoke(NULL, held, &revocation),
        pincache_revoke(cache, NULL, &revocation),
        pincache_revoke(cache, held, NULL),
        pincache_revocation_wait(NULL, 0),
        pincache_get_stats(NULL, &stats, sizeof stats),
        pincache_get_stats(cache, NULL, sizeof stats),
        pincache_list_entries(cache, NULL, NULL),
    };
    for (size_t i = 0; i < sizeof results / sizeof *results; i++)
        check_equal(results[i], -EINVAL, "this row of the results", "null_pointers", (int) i);
    CHECK(strstr(pincache_last_error(), "null pointer"));

    CHECK(!pincache_handle(NULL) && !pincache_reg_addr(NULL) && !pincache_reg_len(NULL));
    CHECK(!pincache_reg_access(NULL) && !pincache_flush(NULL) && !pincache_collect(NULL));
    CHECK(!pincache_monitor(NULL) && !pincache_monitor_reason(NULL, NULL, 0));
    pincache_config_free(NULL);
    pincache_revocation_free(NULL);
    pincache_invalidate(NULL, memory, 1);
    pincache_release(cache, NULL);
    pincache_release(NULL, held);
    CHECK_EQ(stats_of(cache).held.entries, 1);
    pincache_release(cache, held);
    pincache_config_free(config);
}

static void bad_requests(struct backend *backend)
{
    pincache_t *cache = backend->cache;
    pincache_reg_t *reg = NULL;
    uint32_t both = PINCACHE_FLAG_BYPASS | PINCACHE_FLAG_PERSISTENT;
    CHECK_EQ(pincache_register(cache, memory, 0, 0, 0, &reg), -EINVAL);
    CHECK_EQ(pincache_register(cache, memory, SIZE_MAX, 0, 0, &reg), -EINVAL);
    CHECK_EQ(pincache_find(cache, memory, 0, 0, &reg), -EINVAL);
    CHECK_EQ(pincache_find(cache, memory, SIZE_MAX, 0, &reg), -EINVAL);
    CHECK_FAILS(pincache_register(cache, memory, 1, 16, 0, &reg), -EINVAL, "access");
    CHECK_FAILS(pincache_find(cache, memory, 1, 1u << 31, &reg), -EINVAL, "access");
    CHECK_FAILS(pincache_register(cache, memory, 1, 0, 1u << 31, &reg), -EINVAL, "flags");
    CHECK_FAILS(pincache_register(cache, memory, 1, 0, both, &reg), -EINVAL, "flags");
    pincache_invalidate(cache, memory, 0);
    for (int round = 0; round < 3; round++) /* enough for a fast hit, on any other page */
        use(cache, (void *) 1, 1);
    CHECK_FAILS(pincache_register(cache, NULL, 1, 0, 0, &reg), -EINVAL, "addr");
    pincache_invalidate(cache, (void *) 1, 1);
    CHECK_EQ(pincache_collect(cache), 1);

    /* A callback's failure comes back as it is, whatever its sign, and evicts nothing. */
    backend->register_result = -EACCES;
    CHECK_EQ(pincache_register(cache, memory + 2 * PAGE, 1, 0, 0, &reg), -EACCES);
    backend->register_result = EACCES;
    CHECK_EQ(pincache_register(cache, memory + 2 * PAGE, 1, 0, 0, &reg), -EACCES);
    backend->register_result = 0;
    CHECK_PTR(reg, NULL);
    CHECK(is_cached(cache, memory));

    /* A range that wraps reaches to the end of memory. */
    pincache_invalidate(cache, memory, SIZE_MAX);
    CHECK(!is_cached(cache, memory));
}

static void destroy_refuses_while_held(pincache_t *cache)
{
    pincache_reg_t *held = hold(cache, memory, 1);
    CHECK_FAILS(pincache_destroy(cache), -EBUSY, "held");
    use(cache, memory + 2 * PAGE, 1);
    pincache_release(cache, held);
    CHECK(is_cached(cache, memory));
}

static int reentries;

static void call_back_in(struct backend *backend)
{
    pincache_reg_t *reg;
    CHECK_EQ(pincache_register(backend->cache, memory + 6 * PAGE, 1, 0, 0, &reg), -EDEADLK);
    CHECK_EQ(pincache_destroy(backend->cache), -EDEADLK);
    pincache_invalidate(backend->cache, memory + 6 * PAGE, 1);
    reentries++;
}

static void callbacks_cannot_reenter(void)
{
    struct backend backend = {.inside_callback = call_back_in};
    pincache_t *cache = start(&backend, quiet_config());
    use(cache, memory, 1);
    CHECK_EQ(pincache_flush(cache), 1);
    use(cache, memory, 1);
    finish(&backend);
    CHECK_EQ(reentries, 4);
}

static void a_forked_child_is_refused(pincache_t *cache)
{
    pid_t child = fork();
    if (child == 0) {
        pincache_reg_t *reg;
        CHECK_EQ(pincache_register(cache, memory, 1, 0, 0, &reg), -ECHILD);
        CHECK_EQ(pincache_destroy(cache), -ECHILD);
        _exit(0);
    }
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}

static void a_failed_deregistration_is_not_taken_for_busy(void)
{
    struct backend backend = {.deregister_result = -EBUSY};
    use(start(&backend, quiet_config()), memory, 1);
    CHECK_EQ(pincache_destroy(backend.cache), -EIO);
    CHECK_EQ(backend.deregistered, 1);
}

int main(void)
{
    memory = map_pages(8);
    bad_settings();
    struct backend backend = {0};
    pincache_t *cache = start(&backend, quiet_config());
    null_pointers(cache);
    bad_requests(&backend);
    destroy_refuses_while_held(cache);
    a_forked_child_is_refused(cache);
    finish(&backend);
    callbacks_cannot_reenter();
    a_failed_deregistration_is_not_taken_for_busy();
    return 0;
}
