/* The ways in which a program puts new pages at an address, and the routes by which it calls the kernel. */
#ifndef REPLACE_H
#define REPLACE_H

#include <sys/syscall.h>

#include "check.h"

enum route { LIBC, SYSCALL, INLINE, ROUTES };
static const char *const route_names[] = {"libc", "syscall", "inline"};

enum way { UNMAP_AND_MAP, MAP_OVER, DISCARD, MOVE_ONTO, WAYS };

static inline long inline_call(long number, long a, long b, long c, long d, long e)
{
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#endif
}

static inline long call(enum route route, long number, void *addr, size_t len, long c, long d, long e)
{
    if (route == INLINE)
        return inline_call(number, (long) addr, (long) len, c, d, e);
    if (route == SYSCALL)
        return syscall(number, addr, len, c, d, e, 0L);
    switch (number) {
    case SYS_mmap:
        return (long) mmap(addr, len, (int) c, (int) d, (int) e, 0);
    case SYS_munmap:
        return munmap(addr, len);
    case SYS_madvise:
        return madvise(addr, len, (int) c);
    default:
        return (long) mremap(addr, len, (size_t) c, (int) d, (void *) e);
    }
}

/*
 * A buffer whose address no other thread's mapping takes while it is unmapped: the kernel fills the
 * address space from the top, and this is far below.
 */
static inline char *map_apart(size_t len)
{
    static uintptr_t next = (uintptr_t) 1 << 37;
    char *buffer = mmap((void *) next, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK_PTR(buffer, next);
    next += 2 * len;
    return buffer;
}

static inline void replace_pages(enum route route, enum way way, char *addr, size_t len)
{
    const long rights = PROT_READ | PROT_WRITE, fixed = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (way == UNMAP_AND_MAP)
        CHECK_OK(call(route, SYS_munmap, addr, len, 0, 0, 0));
    if (way == DISCARD)
        CHECK_OK(call(route, SYS_madvise, addr, len, MADV_DONTNEED, 0, 0));
    else if (way == MOVE_ONTO)
        CHECK_PTR(call(route, SYS_mremap, map_pages(len / PAGE), len, (long) len,
                       MREMAP_MAYMOVE | MREMAP_FIXED, (long) addr),
                  addr);
    else
        CHECK_PTR(call(route, SYS_mmap, addr, len, rights, fixed, -1), addr);
}

#endif
