/* The library fits small stacks, and its own threads have small ones. */
#define _GNU_SOURCE
#include <pthread.h>

#include "counting.h"

#define KIB ((size_t) 1024)

/* glibc takes this out of every stack. */
static __thread volatile char thread_local_storage[TLS_KIB * KIB + 1];
static struct backend backend;
static _Atomic size_t reaper_stack_left;

static void *create(void *unused)
{
    start(&backend, pincache_config_new());
    return unused;
}

static void *make_requests(void *unused)
{
    pincache_reg_t *reg;
    /* Enough for the tree to grow, and for each rarer step of a miss to come up. */
    char *memory = map_pages(2000);
    for (size_t page = 0; page < 2000; page++)
        use(backend.cache, memory + page / 2 * PAGE, PAGE);
    use(backend.cache, memory + 999 * PAGE, 2 * PAGE);
    CHECK_EQ(pincache_register(backend.cache, memory, 0, 0, 0, &reg), -EINVAL);
    return unused;
}

static void on_a_stack_of(size_t bytes, void *(*body)(void *))
{
    pthread_t thread;
    pthread_attr_t attributes;
    size_t least = (size_t) sysconf(_SC_THREAD_STACK_MIN);
    CHECK_OK(pthread_attr_init(&attributes));
    CHECK_OK(pthread_attr_setstacksize(&attributes, (bytes < least ? least : bytes) + TLS_KIB * KIB));
    CHECK_OK(pthread_create(&thread, &attributes, body, NULL));
    CHECK_OK(pthread_join(thread, NULL));
}

static void measure_the_stack(struct backend *unused)
{
    pthread_attr_t attributes;
    void *lowest;
    size_t size;
    CHECK_OK(pthread_getattr_np(pthread_self(), &attributes));
    CHECK_OK(pthread_attr_getstack(&attributes, &lowest, &size));
    pthread_attr_destroy(&attributes);
    reaper_stack_left = (size_t) ((char *) &unused - (char *) lowest);
}

int main(void)
{
    thread_local_storage[0] = 1;
    on_a_stack_of(32 * KIB, create);
    on_a_stack_of(16 * KIB, make_requests);
    CHECK(backend.registered > 1000);

    backend.inside_callback = measure_the_stack;
    pincache_invalidate(backend.cache, NULL, SIZE_MAX);
    while (!reaper_stack_left)
        usleep(1000);
    CHECK(reaper_stack_left > 480 * KIB && reaper_stack_left < 1024 * KIB);
    finish(&backend);
    return 0;
}
