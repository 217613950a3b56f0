/*
 * The C library, as the component calls it.
 *
 * Caches share a monitor and a budget only within one copy of the library, so the component binds to
 * libpincache.so.0. It does that by hand: the loader would refuse a component that was copied away from
 * its prefix, and would mix the functions of an older library with those that it lacks.
 */
#ifndef PINCACHE_OPENMPI_LIBRARY_H
#define PINCACHE_OPENMPI_LIBRARY_H

#include <pincache.h>

#define LIBRARY_FUNCTIONS(X)                                                                       \
    X(register_with) X(handle) X(release) X(find) X(invalidate) X(collect) X(evict_one)            \
    X(create) X(destroy) X(monitor) X(last_error) X(list_settings)                                 \
    X(config_new) X(config_set) X(config_share_budget) X(config_set_device_memory) X(config_free)

extern __attribute__((visibility("hidden"))) struct library {
#define DECLARE(name) __typeof__(pincache_##name) *name;
    LIBRARY_FUNCTIONS(DECLARE)
#undef DECLARE
    /* Under `pincache run`, which then prints the statistics. Otherwise NULL. */
    void (*run_report)(const char *layer, const pincache_t *cache);
} library;

/*
 * Fills in `library`, once: from the shared library if there is one with all these functions, and
 * otherwise from the component's own copy.
 */
void library_bind(void);

#endif
