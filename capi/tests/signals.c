/* A signal handler invalidates while its thread is anywhere in the library, or in malloc. */
#include <signal.h>
#include <sys/time.h>

#include "counting.h"

enum { BUFFERS = 16, SIGNALS = 3000 };

static struct backend backend;
static char *memory;
static size_t page;
static volatile sig_atomic_t signals;

static void invalidate_all(int signal)
{
    (void) signal;
    int deregistered = backend.deregistered;
    pincache_invalidate(backend.cache, memory, 2 * BUFFERS * page);
    if (backend.deregistered != deregistered)
        _exit(2);
    signals++;
}

int main(void)
{
    page = PAGE;
    memory = map_pages(2 * BUFFERS);
    pincache_t *cache = start(&backend, quiet_config());
    CHECK(signal(SIGALRM, invalidate_all) != SIG_ERR);
    struct itimerval often = {{0, 100}, {0, 100}}, never = {{0, 0}, {0, 0}};
    CHECK_OK(setitimer(ITIMER_REAL, &often, NULL));

    /* How many signals had come by the time that each buffer was last registered. */
    int registered_at[BUFFERS] = {0};
    for (size_t turn = 0; signals < SIGNALS; turn++) {
        size_t buffer = turn % BUFFERS;
        int signals_before = signals, registered_before = backend.registered;
        use(cache, memory + 2 * buffer * page, 1);
        if (backend.registered != registered_before)
            registered_at[buffer] = signals;
        CHECK(registered_at[buffer] >= signals_before);
        if (turn % 61 == 0)
            pincache_evict_one(cache);
    }
    CHECK_OK(setitimer(ITIMER_REAL, &never, NULL));
    pincache_stats_t stats = stats_of(cache);
    CHECK(stats.hits > 0 && stats.invalidations > 0);
    finish(&backend);
    return 0;
}
