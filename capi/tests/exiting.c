/* The library's threads call no registrar once exit() has begun. Each case is a process of its own. */
#include <pthread.h>
#include <sys/wait.h>

#include "counting.h"

enum { BUFFERS = 8, CALLED_LATE = 3 };

static struct backend backend;
static char *memory;
static atomic_int driver_is_down, is_destroying, reaper_is_inside, exit_is_near;

static void refuse_late_calls(struct backend *unused)
{
    (void) unused;
    if (driver_is_down && !is_destroying)
        _exit(CALLED_LATE);
}

/* Gives the reaper work, and time for it. Whatever it leaves must still be there for destroy. */
static void shut_driver_down(void)
{
    driver_is_down = 1;
    pincache_invalidate(backend.cache, memory, 2 * BUFFERS * PAGE);
    usleep(500000);
    is_destroying = 1;
    if (pincache_destroy(backend.cache) != 0 || live(&backend) != 0)
        _exit(1);
}

static void *create(void *unused)
{
    pincache_config_t *config = quiet_config();
    CHECK_OK(pincache_config_set(config, "reaper", "on"));
    start(&backend, config);
    backend.inside_callback = refuse_late_calls;
    memory = map_pages(2 * BUFFERS);
    return unused;
}

static void *fill(void *unused)
{
    for (size_t index = 0; index < BUFFERS; index++)
        use(backend.cache, memory + 2 * index * PAGE, PAGE);
    return unused;
}

static void *call_exit(void *unused)
{
    (void) unused;
    exit(0);
}

static void on_another_thread(void *(*body)(void *))
{
    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, body, NULL));
    CHECK_OK(pthread_join(thread, NULL));
}

static void handler_before_the_cache(void)
{
    atexit(shut_driver_down);
    create(NULL), fill(NULL);
}

static void handler_after_everything(void)
{
    on_another_thread(create), on_another_thread(fill);
    atexit(shut_driver_down);
}

static void handler_before_the_first_use_and_exit_on_another_thread(void)
{
    create(NULL);
    atexit(shut_driver_down);
    fill(NULL);
    on_another_thread(call_exit);
}

static void deregister_slowly(struct backend *backend)
{
    refuse_late_calls(backend);
    reaper_is_inside = 1;
    while (!exit_is_near)
        usleep(1000);
    usleep(20000);
}

static void exit_in_the_middle_of_a_batch(void)
{
    handler_after_everything();
    backend.inside_callback = deregister_slowly;
    pincache_invalidate(backend.cache, memory, 2 * BUFFERS * PAGE);
    while (!reaper_is_inside)
        usleep(1000);
    exit_is_near = 1;
}

/* The first call, which is the reaper's, outlasts the patience of exit(). */
static void deregister_during_destroy(struct backend *unused)
{
    (void) unused;
    reaper_is_inside = 1;
    while (!is_destroying)
        usleep(1000);
    usleep(20000);
}

static void *collect(void *cache)
{
    pincache_collect(cache);
    return NULL;
}

/* Threads of another cache on the budget compete with destroy for the rest of the reaper's batch. */
static void others_take_what_the_reaper_left(void)
{
    static struct backend sibling;
    pthread_t thread;
    handler_after_everything();
    pincache_config_t *config = quiet_config();
    pincache_config_share_budget(config, backend.cache);
    start(&sibling, config);
    backend.inside_callback = deregister_during_destroy;
    pincache_invalidate(backend.cache, memory, 2 * BUFFERS * PAGE);
    while (!reaper_is_inside)
        usleep(1000);
    for (int index = 0; index < 8; index++)
        CHECK_OK(pthread_create(&thread, NULL, collect, sibling.cache));
}

/* The control: with no exit the reaper does call, even after a thread that used the cache has ended. */
static void no_exit(void)
{
    on_another_thread(create), on_another_thread(fill);
    driver_is_down = 1;
    pincache_invalidate(backend.cache, memory, PAGE);
    for (;;)
        pause();
}

static void slowly(struct backend *unused)
{
    refuse_late_calls(unused);
    reaper_is_inside = 1;
    if (!is_destroying)
        usleep(200000);
}

/* The list takes longer than exit() waits. */
static void exit_in_the_middle_of_a_prefetch(void)
{
    pincache_buffer_t list[BUFFERS];
    atexit(shut_driver_down);
    create(NULL);
    backend.inside_callback = slowly;
    for (size_t index = 0; index < BUFFERS; index++)
        list[index] = (pincache_buffer_t) {backend.cache, memory + 2 * index * PAGE, PAGE};
    CHECK_EQ(pincache_begin_pieces(list, BUFFERS, 0, 0, NULL, NULL, NULL), -EINPROGRESS);
    while (!reaper_is_inside)
        usleep(100);
}

static int status_of(void (*program)(void))
{
    int status;
    if (fork() == 0)
        program(), exit(0);
    CHECK(wait(&status) > 0 && WIFEXITED(status));
    return WEXITSTATUS(status);
}

int main(void)
{
    CHECK_EQ(status_of(no_exit), CALLED_LATE);
    CHECK_OK(status_of(handler_before_the_cache));
    CHECK_OK(status_of(handler_after_everything));
    CHECK_OK(status_of(handler_before_the_first_use_and_exit_on_another_thread));
    CHECK_OK(status_of(exit_in_the_middle_of_a_batch));
    CHECK_OK(status_of(others_take_what_the_reaper_left));
    CHECK_OK(status_of(exit_in_the_middle_of_a_prefetch));
    return 0;
}
