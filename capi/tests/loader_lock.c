/* A thread's first hit, and its first error, while a constructor holds the loader's lock.
 * With -DPLUGIN this is the library that has the constructor. */
#define _GNU_SOURCE
void while_loading(void);

#ifdef PLUGIN
__attribute__((constructor)) static void construct(void)
{
    while_loading();
}
#else
#include <dlfcn.h>
#include <pthread.h>

#include "counting.h"

static struct backend backend;
static char *memory;
static pthread_barrier_t loading;
static atomic_int has_hit, has_asked_the_loader;

static void *hit(void *unused)
{
    pincache_reg_t *reg;
    pthread_barrier_wait(&loading);
    use(backend.cache, memory, PAGE);
    CHECK_EQ(pincache_register(backend.cache, memory, 0, 0, 0, &reg), -EINVAL);
    has_hit = 1;
    return unused;
}

/* The control: what does take that lock has to wait. */
static void *ask_the_loader(void *unused)
{
    pthread_barrier_wait(&loading);
    dlopen(NULL, RTLD_NOW);
    has_asked_the_loader = 1;
    return unused;
}

void while_loading(void)
{
    pthread_barrier_wait(&loading);
    do
        usleep(50000);
    while (!has_hit);
    CHECK(!has_asked_the_loader);
}

int main(int argc, char **argv)
{
    pthread_t threads[2];
    CHECK_EQ(argc, 2);
    memory = map_pages(1);
    use(start(&backend, pincache_config_new()), memory, PAGE);
    int misses = backend.registered;
    pthread_barrier_init(&loading, NULL, 3);
    CHECK_OK(pthread_create(&threads[0], NULL, hit, NULL));
    CHECK_OK(pthread_create(&threads[1], NULL, ask_the_loader, NULL));
    CHECK(dlopen(argv[1], RTLD_NOW));
    CHECK_OK(pthread_join(threads[0], NULL) | pthread_join(threads[1], NULL));
    CHECK(has_hit && has_asked_the_loader && backend.registered == misses);
    finish(&backend);
    return 0;
}
#endif
