/* Assertions and scratch memory for the C tests. */
#ifndef CHECK_H
#define CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t) sysconf(_SC_PAGESIZE))

#define CHECK(condition) CHECK_EQ(!!(condition), 1)
#define CHECK_EQ(actual, expected)                                                                 \
    check_equal((intmax_t) (actual), (intmax_t) (expected), #actual, __FILE__, __LINE__)
#define CHECK_PTR(actual, expected) CHECK_EQ((intptr_t) (actual), (intptr_t) (expected))
#define CHECK_OK(call) CHECK_EQ(call, 0)

static inline void check_equal(intmax_t actual, intmax_t expected, const char *text,
                               const char *file, int line)
{
    if (actual == expected)
        return;
    fprintf(stderr, "%s:%d: %s is %jd, not %jd\n", file, line, text, actual, expected);
    exit(1);
}

/* Ends the test. The runner turns this status into a failure when CI=true. */
static inline void skip(const char *reason)
{
    printf("%s\n", reason);
    exit(77);
}

/* Maps zeroed pages: in place of those at `addr`, or anywhere if it is NULL. */
static inline char *map_pages_at(void *addr, size_t pages)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (addr ? MAP_FIXED : 0);
    char *memory = mmap(addr, pages * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline char *map_pages(size_t pages)
{
    return map_pages_at(NULL, pages);
}

#endif
