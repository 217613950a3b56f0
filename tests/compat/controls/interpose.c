/* Preloaded, this makes the library treat a setting differently. Define one of the two macros. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pincache.h>
#include <stdlib.h>
#include <string.h>

#define REAL(function) ((__typeof__(function) *) dlsym(RTLD_NEXT, #function))

#ifdef BEFORE_SET
int pincache_config_set(pincache_config_t *config, const char *name, const char *value)
{
    BEFORE_SET;
    return REAL(pincache_config_set)(config, name, value);
}
#endif

#ifdef BEFORE_CREATE
int pincache_create(const pincache_config_t *config, pincache_register_fn reg,
                    pincache_deregister_fn dereg, void *context, pincache_t **cache)
{
    BEFORE_CREATE;
    return REAL(pincache_create)(config, reg, dereg, context, cache);
}
#endif
