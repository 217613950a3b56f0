/* What the layers ask of the dynamic loader. All of it takes the loader's locks, so no hit calls it. */
#ifndef RUN_LOADER_H
#define RUN_LOADER_H

#include <stdbool.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)

/* The function that `caller` would have reached without us, or NULL. Its library stays loaded. */
void *loader_next(const char *soname, const char *name, const char *version, const void *caller);

struct extent {
    uintptr_t start, end;
};

/* Where the library is whose file name begins with `prefix`. Empty if none is loaded. */
struct extent loader_extent(const char *prefix);

static inline bool loader_has(const char *prefix)
{
    return loader_extent(prefix).end != 0;
}

#endif
