/*
 * The library that `pincache run` preloads: what it does at load, fork and exit.
 *
 * Every process of a job loads it, shells and launchers too. So no cache is made, and nothing is patched,
 * until a layer is called. Nor is any cache destroyed at exit: other threads, and the destructors of other
 * libraries, may still use it.
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "libfabric/monitor.h"
#include "options.h"
#include "report.h"
#include "verbs/domain.h"

/* glibc runs the main thread's destructors first at exit, ahead of every atexit() handler. */
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));
extern void *__dso_handle;

static int output = STDERR_FILENO;
static bool is_forked;

/* Many programs close stderr in an exit handler. */
static void keep_stderr(void *unused)
{
    (void) unused;
    output = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

static void start_afresh_in_child(void)
{
    is_forked = true;
    report_forget_in_child();
    domains_forget_in_child();
    monitor_forget_in_child();
}

__attribute__((constructor)) static void at_load(void)
{
    pthread_atfork(NULL, NULL, start_afresh_in_child);
    if (options()->print_stats && __cxa_thread_atexit_impl)
        __cxa_thread_atexit_impl(keep_stderr, NULL, &__dso_handle);
}

/* The helpers that a program or a script starts say nothing, unless they have loaded a stack. */
static void explain_silence(void)
{
    const char *why[] = {
        !loader_has("libibverbs") ? ""
        : options()->without_verbs ? " The verbs layer is turned off."
            : " It loaded libibverbs, but registered no memory, or did so through dlsym.",
        !loader_has("libfabric") ? ""
        : options()->without_libfabric ? " The libfabric layer is turned off."
            : " It loaded libfabric, but opened no domain that has a registration cache, or did so through dlsym.",
        loader_has("libuct.") ? " It loaded UCX, which reaches pincache only through verbs." : "",
        loader_has("libopen-pal.") ? " It loaded Open MPI, but no transport asked the component for a cache." : "",
    };
    bool has_stack = *why[0] || *why[1] || *why[2] || *why[3];
    if (has_stack || getpid() == options()->started)
        report_line(output, "pincache: no layer was reached in %s.%s%s%s%s%s\n", program_invocation_short_name,
                    has_stack ? "" : " At its end it had none of libibverbs, libfabric, UCX and Open MPI loaded.",
                    why[0], why[1], why[2], why[3]);
}

static void print_lines(void)
{
    /* exit() does this next, and our lines must not land inside the program's last one. */
    if (ftrylockfile(stdout) == 0) {
        fflush(stdout);
        funlockfile(stdout);
    }

    /* A reader that has gone must not change the exit status. */
    sigset_t broken_pipe, before;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);

    domains_report();
    monitor_report();
    if (!report_write(output) && !is_forked)
        explain_silence();

    sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

__attribute__((destructor)) static void at_exit(void)
{
    if (options()->print_stats)
        print_lines();
}
