/* The variables through which `pincache run` passes its options on. */
#ifndef RUN_OPTIONS_H
#define RUN_OPTIONS_H

#include <stdbool.h>
#include <sys/types.h>

struct options {
    bool print_stats, cache_remote;
    bool without_verbs, without_libfabric, without_ucx;
    /* The process that `pincache run` turned into, or 0. */
    pid_t started;
};

/* They are read once, since the program may change its environment. */
const struct options *options(void);

#endif
