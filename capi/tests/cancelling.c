/* A pending pthread_cancel() acts neither in the library nor in a callback, and is not lost. */
#include <pthread.h>

#include "counting.h"

static struct backend backend;
static int reached_the_end;

static void cancellation_point(struct backend *unused)
{
    (void) unused;
    pthread_testcancel();
}

static void visit_entry(void *context, const pincache_entry_t *entry)
{
    (void) entry;
    cancellation_point(context);
}

static void visit_setting(void *context, const pincache_setting_t *setting)
{
    (void) setting;
    cancellation_point(context);
}

static void *use_the_library(void *unused)
{
    char *memory = map_pages(4);
    pincache_reg_t *reg;
    pthread_cancel(pthread_self());
    backend.inside_callback = cancellation_point;
    pincache_t *cache = start(&backend, pincache_config_new());
    use(cache, memory, PAGE);
    CHECK_OK(pincache_register(cache, memory, PAGE, 0, PINCACHE_FLAG_BYPASS, &reg));
    pincache_release(cache, reg);
    CHECK_OK(pincache_list_entries(cache, visit_entry, NULL));
    CHECK_OK(pincache_list_settings(visit_setting, NULL));
    pincache_flush(cache);
    use(cache, memory + 2 * PAGE, PAGE);
    finish(&backend);
    reached_the_end = 1;
    /* The control: the same call cancels the thread out here. */
    cancellation_point(NULL);
    return unused;
}

int main(void)
{
    pthread_t thread;
    void *result;
    CHECK_OK(pthread_create(&thread, NULL, use_the_library, NULL));
    CHECK_OK(pthread_join(thread, &result));
    CHECK(reached_the_end && result == PTHREAD_CANCELED);
    return 0;
}
