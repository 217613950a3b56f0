/*
 * Verbs refuses memory that the program may not read, or may not write if the region is writable. A pin
 * outlives mprotect(), so no monitor reports that call, and a hit would turn the refusal into a success.
 */
#include <dlfcn.h>
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "domain.h"

static int (*next_mprotect)(void *, size_t, int);
static int (*next_pkey_mprotect)(void *, size_t, int, int);

/* Not at the first call, which may come from inside malloc() or a signal handler. */
__attribute__((constructor)) static void find_next(void)
{
    next_mprotect = dlsym(RTLD_NEXT, "mprotect");
    next_pkey_mprotect = dlsym(RTLD_NEXT, "pkey_mprotect");
    dlerror();
}

/* After the call, so that it also finds what was registered meanwhile. One that fails may have done a part. */
static void forget(void *addr, size_t length)
{
    int saved = errno;
    size_t page = (size_t) getpagesize();
    domains_invalidate(addr, (length + page - 1) / page * page);
    errno = saved;
}

static bool restricts(int protection)
{
    return (~protection & (PROT_READ | PROT_WRITE)) != 0;
}

EXPORTED int mprotect(void *addr, size_t length, int protection)
{
    int result = next_mprotect ? next_mprotect(addr, length, protection)
                               : (int) syscall(SYS_mprotect, addr, length, protection);
    if (restricts(protection))
        forget(addr, length);
    return result;
}

EXPORTED int pkey_mprotect(void *addr, size_t length, int protection, int key)
{
    int result = next_pkey_mprotect ? next_pkey_mprotect(addr, length, protection, key)
                                    : (int) syscall(SYS_pkey_mprotect, addr, length, protection, key);
    if (restricts(protection) || key > 0)
        forget(addr, length);
    return result;
}
