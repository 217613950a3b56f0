/*
 * What the programs of this folder share. None of them knows of pincache.
 *
 * A round puts new pages under a buffer, fills them, and sends them several times, so that a cache has
 * hits. A cache that missed the replacement sends the bytes of an earlier round.
 */
#ifndef ROUNDS_H
#define ROUNDS_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ROUNDS = 4, SENDS = 4, BYTES = 256 << 10 };
enum { READ_WRITE = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };
enum way { LIBC, SYSCALL, INLINE, WAYS };

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void) 0 : (fprintf(stderr, "%s:%d: failed: %s (%m)\n", __FILE__, __LINE__, #condition), exit(2)))

static inline char *map(size_t bytes)
{
    char *memory = mmap(NULL, bytes, READ_WRITE, ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

/* For x86-64, as is the only guest with Soft-RoCE. */
static inline long inline_mmap(void *addr, size_t bytes, long protection, long flags)
{
    register long r10 __asm__("r10") = flags, r8 __asm__("r8") = -1, r9 __asm__("r9") = 0;
    long result = SYS_mmap;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(addr), "S"(bytes), "d"(protection), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return result;
}

static inline void replace_pages(char *buffer, enum way way)
{
    long flags = ANONYMOUS | MAP_FIXED;
    long result = way == LIBC      ? (long) mmap(buffer, BYTES, READ_WRITE, (int) flags, -1, 0)
                  : way == SYSCALL ? syscall(SYS_mmap, buffer, (long) BYTES, (long) READ_WRITE, flags, -1L, 0L)
                                   : inline_mmap(buffer, BYTES, READ_WRITE, flags);
    REQUIRE(result == (long) buffer);
}

static inline bool is_filled(const char *memory, char value)
{
    return memory[0] == value && memcmp(memory, memory + 1, BYTES - 1) == 0;
}

/* `send` moves the buffer, and tells whether `value` arrived. It prints the wrong rounds of each way. */
static inline void run_rounds(bool (*send)(char *buffer, char value))
{
    int wrong[WAYS] = {0};
    char value = 0;
    for (enum way way = 0; way < WAYS; way++) {
        char *buffer = map(BYTES);
        /* The first has nothing before it to be stale. */
        for (int round = 0; round <= ROUNDS; round++) {
            if (round > 0)
                replace_pages(buffer, way);
            memset(buffer, ++value, BYTES);
            bool is_right = true;
            for (int repeat = 0; repeat < SENDS; repeat++)
                is_right &= send(buffer, value);
            REQUIRE(is_right || round > 0);
            wrong[way] += !is_right;
        }
    }
    printf("wrong_libc=%d wrong_syscall=%d wrong_inline=%d\n", wrong[LIBC], wrong[SYSCALL], wrong[INLINE]);
    fflush(stdout);
}

#endif
