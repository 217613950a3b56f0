/*
 * Each range that libfabric caches gets a *watch*: an exact entry of a cache that registers nothing.
 * libfabric asks before each hit, and its range is valid while a request still gets the subscribed watch.
 *
 * It does not say which domain is asking. If one domain could subscribe to a replaced range again, another
 * domain's old entry would come back to life. So an ended watch keeps its range in `subscribed`, and blocks
 * new ones, until `notify` has dropped the range from every domain. That takes the lock under which
 * libfabric calls us, so a thread of our own does it. Nothing depends on how soon.
 */
#include "monitor.h"

#include <errno.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "../report.h"

/* libfabric need not say when it drops a range, so the oldest watches end. It keeps 1,024 by default. */
#define MAX_WATCHES "256k"

struct watch {
    const void *addr;
    size_t len;
    atomic_bool is_subscribed;
    struct watch *next_ended;
};

#define FRESH_STATE                                                                                \
    {.reporting = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER}

static struct state {
    pincache_t *_Atomic cache;
    /* Keeps `cache` while it is being reported. */
    pthread_mutex_t reporting;
    /* Guards the fields below. It comes after libfabric's lock, and the cache is never called under it. */
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    void *subscribed;
    struct watch *ended;
    bool has_notifier, is_stopping;
} state = FRESH_STATE;

static int by_range(const void *left, const void *right)
{
    const struct watch *a = left, *b = right;
    uintptr_t x = (uintptr_t) a->addr, y = (uintptr_t) b->addr;
    return x != y ? (x > y) - (x < y) : (a->len > b->len) - (a->len < b->len);
}

static int begin_watch(void *context, const pincache_request_t *request, void **handle)
{
    (void) context;
    struct watch *watch = malloc(sizeof *watch);
    if (!watch)
        return -ENOMEM;
    *watch = (struct watch){.addr = request->addr, .len = request->len};
    *handle = watch;
    return 0;
}

static int end_watch(void *context, void *handle)
{
    (void) context;
    struct watch *watch = handle;
    if (!watch->is_subscribed) {
        free(watch);
        return 0;
    }
    pthread_mutex_lock(&state.lock);
    watch->next_ended = state.ended;
    state.ended = watch;
    pthread_cond_signal(&state.has_work);
    pthread_mutex_unlock(&state.lock);
    return 0;
}

static void *notify_of_ended_watches(void *unused)
{
    pthread_mutex_lock(&state.lock);
    while (state.ended || !state.is_stopping) {
        struct watch *watch = state.ended;
        if (!watch) {
            pthread_cond_wait(&state.has_work, &state.lock);
            continue;
        }
        state.ended = watch->next_ended;
        pthread_mutex_unlock(&state.lock);
        monitor.import_ops->notify(&monitor, watch->addr, watch->len);
        pthread_mutex_lock(&state.lock);
        tdelete(watch, &state.subscribed, by_range);
        free(watch);
    }
    state.has_notifier = false;
    pthread_mutex_unlock(&state.lock);
    return unused;
}

static int hold_watch(const void *addr, size_t len, pincache_reg_t **hold)
{
    return pincache_register(state.cache, (void *) addr, len, 0, PINCACHE_FLAG_EXACT, hold);
}

/* What no monitor can watch is registered, but cannot be found. */
static bool is_watchable(const void *addr, size_t len)
{
    pincache_reg_t *found;
    if (pincache_find(state.cache, (void *) addr, len, 0, &found) != 0)
        return false;
    pincache_release(state.cache, found);
    return true;
}

static bool enlist(struct watch *watch)
{
    pthread_mutex_lock(&state.lock);
    struct watch **listed = tsearch(watch, &state.subscribed, by_range);
    watch->is_subscribed = listed && *listed == watch;
    pthread_mutex_unlock(&state.lock);
    return watch->is_subscribed;
}

/* After a failure libfabric uses its registration once, and does not cache it. */
static int subscribe(struct fabric_monitor *self, const void *addr, size_t len)
{
    (void) self;
    int saved = errno;
    pincache_reg_t *hold;
    int result = hold_watch(addr, len, &hold);
    if (result == 0) {
        result = is_watchable(addr, len) && enlist(pincache_handle(hold)) ? 0 : -EBUSY;
        pincache_release(state.cache, hold);
    }
    errno = saved;
    return result;
}

/* Another domain may have the same range, and not every version of libfabric calls this. */
static void unsubscribe(struct fabric_monitor *self, const void *addr, size_t len)
{
    (void) self, (void) addr, (void) len;
}

static bool is_valid(struct fabric_monitor *self, const void *addr, size_t len)
{
    (void) self;
    int saved = errno;
    bool is_subscribed = false;
    pincache_reg_t *hold;
    if (hold_watch(addr, len, &hold) == 0) {
        is_subscribed = ((struct watch *) pincache_handle(hold))->is_subscribed;
        pincache_release(state.cache, hold);
    }
    errno = saved;
    return is_subscribed;
}

static int create_cache(pincache_t **cache)
{
    /* A watch pins nothing, so it has no place in the budget. The verbs layer counts libfabric's pins. */
    static const char *const settings[][2] = {
        {"process_budget", "off"},         {"max_regions", MAX_WATCHES},    {"max_bytes", "unlimited"},
        {"max_idle_regions", "unlimited"}, {"hard_max_bytes", "unlimited"}, {"hard_max_regions", "unlimited"},
        {"max_registration", "unlimited"}, {"allow_overlaps", "on"},        {"single_thread", "off"},
        {"print_stats", "off"},            {"trace", "off"},
    };
    pincache_config_t *config = pincache_config_new();
    int result = 0;
    for (size_t index = 0; result == 0 && index < sizeof settings / sizeof *settings; index++)
        result = pincache_config_set(config, settings[index][0], settings[index][1]);
    if (result == 0)
        result = pincache_create(config, begin_watch, end_watch, NULL, cache);
    pincache_config_free(config);
    return result;
}

/* The program's signals must not be delivered to it. */
static int spawn_notifier(void)
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, notify_of_ended_watches, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error == 0) {
        pthread_setname_np(thread, "pincache-fabric");
        pthread_detach(thread);
    }
    return -error;
}

/* The one from before the last `stop` goes on, if it has not ended yet. */
static int start_notifier(void)
{
    pthread_mutex_lock(&state.lock);
    state.is_stopping = false;
    int result = state.has_notifier ? 0 : spawn_notifier();
    state.has_notifier = result == 0;
    pthread_mutex_unlock(&state.lock);
    return result;
}

/* libfabric calls this for its first domain that has a cache, and `stop` after the last. */
static int start(struct fabric_monitor *self)
{
    (void) self;
    pincache_t *cache;
    int result = create_cache(&cache);
    if (result != 0) {
        report_failure("libfabric", pincache_last_error());
    } else if ((result = start_notifier()) != 0) {
        report_failure("libfabric", "cannot start a thread");
        pincache_destroy(cache);
    } else {
        state.cache = cache;
    }
    return result;
}

static void stop(struct fabric_monitor *self)
{
    (void) self;
    pthread_mutex_lock(&state.reporting);
    pincache_t *cache = atomic_exchange(&state.cache, NULL);
    pincache_run_report("libfabric", cache);
    pthread_mutex_unlock(&state.reporting);
    if (!cache)
        return;
    pincache_destroy(cache);

    /* No join: `notify` may be waiting for a thread that opens a domain, and that one for our return. */
    pthread_mutex_lock(&state.lock);
    state.is_stopping = true;
    pthread_cond_signal(&state.has_work);
    pthread_mutex_unlock(&state.lock);
}

static const struct fabric_monitor_ops operations = {sizeof operations, start, stop, subscribe, unsubscribe, is_valid};

struct fabric_monitor monitor = {.fid.fclass = FABRIC_CLASS_MEM_MONITOR, .export_ops = &operations};

void monitor_report(void)
{
    pthread_mutex_lock(&state.reporting);
    pincache_run_report("libfabric", state.cache);
    pthread_mutex_unlock(&state.reporting);
}

/* With no cache every range is invalid, until libfabric starts the monitor again. */
void monitor_forget_in_child(void)
{
    state = (struct state) FRESH_STATE;
}
