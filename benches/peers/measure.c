#include "measure.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { CORES = 2, MAX_THREADS = 8, MAX_BATCHES = 4096, MIN_BATCHES = 5 };
static const double TIME_BUDGET_NS = 2e8;
/* Long enough to hide the wake-ups at the start of a batch, and for threads to be preempted. */
static const double TEAM_BATCH_NS = 1e7;

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: ", program_invocation_short_name);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _Exit(1);
}

static double now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Times `min_batches`, and then more while `budget_ns` lasts. */
static struct result time_batches(batch_fn *batch, long operations, int min_batches, double budget_ns,
                                  enum statistic statistic)
{
    static double samples[MAX_BATCHES];
    double deadline = now_ns() + budget_ns;
    int taken = 0;
    while (taken < MAX_BATCHES && (taken < min_batches || now_ns() < deadline)) {
        double start = now_ns();
        batch(0, operations);
        samples[taken++] = (now_ns() - start) / operations;
    }
    qsort(samples, taken, sizeof *samples, compare_doubles);
    return (struct result){samples[statistic == BEST ? 0 : taken / 2], statistic};
}

struct result time_best(batch_fn *batch, long operations)
{
    return time_batches(batch, operations, MIN_BATCHES, TIME_BUDGET_NS, BEST);
}

struct result time_median(batch_fn *batch, long operations, int batches)
{
    return time_batches(batch, operations, batches, 0, MEDIAN);
}

/* Threads that run each batch together. The caller of time_threads is thread 0. */
static struct {
    batch_fn *batch;
    long operations;
    bool finished;
    cpu_set_t allowed;
    pthread_barrier_t start, end;
} team;

/* Left to itself, the scheduler often wakes two threads on one core, where they never contend. */
static void bind_to_core(int thread)
{
    int skip = thread % CORES;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &team.allowed) && skip-- == 0) {
            cpu_set_t one;
            CPU_ZERO(&one);
            CPU_SET(cpu, &one);
            if (sched_setaffinity(0, sizeof one, &one) == 0)
                return;
        }
    }
    fail("this workload needs %d cores", CORES);
}

static void *follow(void *argument)
{
    int thread = (intptr_t)argument;
    bind_to_core(thread);
    for (;;) {
        pthread_barrier_wait(&team.start);
        if (team.finished)
            return NULL;
        team.batch(thread, team.operations);
        pthread_barrier_wait(&team.end);
    }
}

static void lead(int thread, long operations)
{
    team.operations = operations;
    pthread_barrier_wait(&team.start);
    team.batch(thread, operations);
    pthread_barrier_wait(&team.end);
}

struct result time_threads(batch_fn *batch, int threads)
{
    pthread_t followers[MAX_THREADS];
    team.batch = batch;
    sched_getaffinity(0, sizeof team.allowed, &team.allowed);
    pthread_barrier_init(&team.start, NULL, threads);
    pthread_barrier_init(&team.end, NULL, threads);
    for (intptr_t thread = 1; thread < threads; thread++)
        if (pthread_create(&followers[thread], NULL, follow, (void *)thread) != 0)
            fail("cannot start a thread");
    bind_to_core(0);

    long operations = 1024;
    while (time_batches(lead, operations, 2, 0, BEST).value * operations < TEAM_BATCH_NS)
        operations *= 2;
    struct result result = time_batches(lead, operations, MIN_BATCHES, TIME_BUDGET_NS, MEDIAN);
    result.value *= (double)CORES / threads;

    team.finished = true;
    pthread_barrier_wait(&team.start);
    for (int thread = 1; thread < threads; thread++)
        pthread_join(followers[thread], NULL);
    return result;
}

char *map(void *hint, size_t len)
{
    char *addr = mmap(hint, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (addr == MAP_FAILED)
        fail("mmap of %zu bytes: %s", len, strerror(errno));
    return addr;
}

double resident_bytes(void)
{
    /* Unlike the counters in /proc/self/status, this file is exact. */
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    char line[256];
    double kibibytes;
    while (file && fgets(line, sizeof line, file)) {
        if (sscanf(line, "Anonymous: %lf", &kibibytes) == 1) {
            fclose(file);
            return kibibytes * 1024;
        }
    }
    fail("cannot read /proc/self/smaps_rollup");
}
