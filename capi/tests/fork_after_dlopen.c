/*
 * A fork allocates nothing, since an allocator's fork handler may hold its lock. In a library that was
 * loaded at run time, a thread's first use of a thread-local would. The argument is the library's path.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>

#include "counting.h"

static _Thread_local int allocations;

void *__libc_malloc(size_t size);

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

static void *fork_once(void *unused)
{
    if (fork() == 0)
        _exit(0);
    CHECK_EQ(allocations, 0);
    CHECK(wait(NULL) > 0);
    return unused;
}

int main(int argc, char **argv)
{
    static struct backend backend;
    pthread_t thread;
    CHECK_EQ(argc, 2);
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library);
    __typeof__(pincache_create) *create = (__typeof__(create)) dlsym(library, "pincache_create");
    CHECK_OK(create(NULL, counting_register, counting_deregister, &backend, &backend.cache));
    /* The control: the library's allocations are counted. */
    CHECK(allocations > 0);
    CHECK_OK(pthread_create(&thread, NULL, fork_once, NULL));
    CHECK_OK(pthread_join(thread, NULL));
}
