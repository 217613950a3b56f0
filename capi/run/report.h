/* Adds up the caches of each layer, for one line a layer. Without print_stats it does nothing. */
#ifndef RUN_REPORT_H
#define RUN_REPORT_H

#include <pincache.h>
#include <stdbool.h>

#include "loader.h"

/*
 * Counts `cache` towards the line of `layer`. Call it once for each cache, just before destroying it.
 *
 * It is exported for layers that live elsewhere, such as the Open MPI component. They find it with
 * dlsym(RTLD_DEFAULT), and then keep their caches from printing.
 */
EXPORTED void pincache_run_report(const char *layer, const pincache_t *cache);

/* Notes why `layer` has to do without a cache. */
void report_failure(const char *layer, const char *why);

/* Writes the lines, and tells whether there were any. */
bool report_write(int fd);

/* One write, so that the lines of several processes do not mix. */
__attribute__((format(printf, 2, 3))) void report_line(int fd, const char *format, ...);

void report_forget_in_child(void);

#endif
