/* Imports the monitor into libfabric, from the calls that come before any domain or any other import. */
#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "../options.h"
#include "../report.h"
#include "monitor.h"

#define CACHE_OBJECT "mr_cache"

typedef int open_fn(uint32_t, const char *, void *, size_t, uint64_t, struct fabric_fid **, void *);

static void *next(const char *name, const char *version, const void *caller)
{
    int saved = errno;
    void *function = loader_next("libfabric.so.1", name, version, caller);
    errno = saved;
    return function;
}

static open_fn *_Atomic real_open;

static void import(void)
{
    struct fabric_fid *cache;
    if (!real_open || real_open(FABRIC_VERSION, CACHE_OBJECT, NULL, 0, 0, &cache, NULL) != 0) {
        report_failure("libfabric", "this libfabric cannot import a monitor, which takes version 1.13");
        return;
    }
    if (cache->ops->bind(cache, &monitor.fid, 0) != 0)
        report_failure("libfabric", "libfabric already has another monitor in use");
    cache->ops->close(cache);
}

static void import_once(const void *caller)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (options()->without_libfabric)
        return;
    int saved = errno;
    real_open = next("fi_open", "FABRIC_1.5", caller);
    pthread_once(&once, import);
    errno = saved;
}

EXPORTED int fi_fabric(void *attributes, void *fabric, void *context)
{
    int (*real)(void *, void *, void *) = next("fi_fabric", "FABRIC_1.1", CALLER);
    if (!real)
        return -ENOSYS;
    import_once(CALLER);
    return real(attributes, fabric, context);
}

EXPORTED int fi_fabric2(void *info, void *fabric, uint64_t flags, void *context)
{
    int (*real)(void *, void *, uint64_t, void *) = next("fi_fabric2", "FABRIC_1.8", CALLER);
    if (!real)
        return -ENOSYS;
    import_once(CALLER);
    return real(info, fabric, flags, context);
}

/* A process has one import. Open MPI would make it with a monitor that misses inline system calls. */
EXPORTED int fi_open(uint32_t version, const char *name, void *attributes, size_t size, uint64_t flags,
                     struct fabric_fid **object, void *context)
{
    open_fn *real = next("fi_open", "FABRIC_1.5", CALLER);
    if (!real)
        return -ENOSYS;
    if (name && strcasecmp(name, CACHE_OBJECT) == 0)
        import_once(CALLER);
    return real(version, name, attributes, size, flags, object, context);
}
