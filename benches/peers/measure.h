/* Timing, and the memory that workloads register. Nothing here depends on the contender. */
#ifndef MEASURE_H
#define MEASURE_H

#include <stddef.h>

/* Noise only adds to one thread's time, so its best batch counts. With several threads the best batch
 * is the one in which they happened not to meet, so the median counts. */
enum statistic { BEST, MEDIAN };

struct result {
    double value;
    enum statistic statistic;
};

/* Performs `operations` of a workload on thread number `thread`. */
typedef void batch_fn(int thread, long operations);

/* Nanoseconds for an operation, from as many batches as fit in a fifth of a second. */
struct result time_best(batch_fn *batch, long operations);

/* The same from a fixed number of batches, for work that changes the cache as it goes. */
struct result time_median(batch_fn *batch, long operations, int batches);

/* The same with `threads` running each batch together on two cores. The figure is the elapsed time
 * of both cores, divided by the operations of all threads. A batch is a multiple of 1,024. */
struct result time_threads(batch_fn *batch, int threads);

/* Private anonymous memory that is never touched, near `hint` if that is not null. */
char *map(void *hint, size_t len);

/* The anonymous memory that this process has touched, in bytes. */
double resident_bytes(void);

/* Says what went wrong, and ends the run. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
