/* Callbacks that yield to other coroutines of their thread. */
#include <pthread.h>
#include <ucontext.h>

#include "counting.h"

enum { REQUESTER, RELEASER, VISITOR, COROUTINES };

static struct backend backend;
static ucontext_t scheduler, coroutines[COROUTINES];
static int running = -1, finished[COROUTINES], request_result;
static char *memory;
static pincache_reg_t *held;

static int request(char *addr)
{
    pincache_reg_t *reg;
    int result = pincache_register(backend.cache, addr, 1, 0, 0, &reg);
    if (result == 0)
        pincache_release(backend.cache, reg);
    return result;
}

static int is_cancellable(void)
{
    int state;
    CHECK_OK(pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state));
    CHECK_OK(pthread_setcancelstate(state, NULL));
    return state == PTHREAD_CANCEL_ENABLE;
}

static void yield(struct backend *unused)
{
    (void) unused;
    if (running >= 0)
        swapcontext(&coroutines[running], &scheduler);
    /* The control: whatever has returned meanwhile, this is still inside a callback. */
    CHECK_EQ(request(memory), -EDEADLK);
    CHECK(!is_cancellable());
}

static void requester(void)
{
    request_result = request(memory + 2 * PAGE);
    finished[REQUESTER] = 1;
}

static void releaser(void)
{
    pincache_release(backend.cache, held);
    finished[RELEASER] = 1;
}

static void yield_once(void *visits, const char *name, uint64_t value)
{
    (void) name, (void) value;
    if (++*(int *) visits == 1)
        swapcontext(&coroutines[VISITOR], &scheduler);
    CHECK(!is_cancellable());
}

static void visitor(void)
{
    int visits = 0;
    CHECK_OK(pincache_list_stats(backend.cache, yield_once, &visits));
    finished[VISITOR] = 1;
}

static void resume(int index)
{
    running = index;
    swapcontext(&scheduler, &coroutines[index]);
    running = -1;
}

static void prepare(int index, void (*body)(void))
{
    ucontext_t *context = &coroutines[index];
    getcontext(context);
    context->uc_stack = (stack_t) {.ss_sp = map_pages(64), .ss_size = 64 * PAGE};
    context->uc_link = &scheduler;
    makecontext(context, body, 0);
    finished[index] = 0;
}

/* Parks both in their callbacks, and lets `first` finish first. Gives the request's result. */
static int interleave(int first, int keys)
{
    backend = (struct backend) {.keys = keys};
    start(&backend, quiet_config());
    CHECK_OK(pincache_register(backend.cache, memory, 1, 0, PINCACHE_FLAG_BYPASS, &held));
    backend.inside_callback = yield;
    prepare(REQUESTER, requester), prepare(RELEASER, releaser);
    resume(REQUESTER), resume(RELEASER);
    CHECK_EQ(pincache_flush(backend.cache) + pincache_collect(backend.cache), 0);
    resume(first), resume(!first);
    CHECK(finished[REQUESTER] && finished[RELEASER]);
    CHECK(is_cancellable());
    CHECK_OK(request(memory));
    finish(&backend);
    return request_result;
}

/* Parks a visitor and a callback, and lets the one that began first finish first. */
static void interleave_with_a_visitor(int first, int second)
{
    backend = (struct backend) {.inside_callback = yield};
    start(&backend, quiet_config());
    prepare(REQUESTER, requester), prepare(VISITOR, visitor);
    resume(first), resume(second), resume(first), resume(second);
    CHECK(finished[REQUESTER] && finished[VISITOR]);
    CHECK(is_cancellable());
    finish(&backend);
}

int main(void)
{
    memory = map_pages(4);
    CHECK_OK(interleave(REQUESTER, 0));
    CHECK_OK(interleave(RELEASER, 0));
    CHECK_OK(interleave(RELEASER, 1));
    /* The only key is on its way back, but waiting for it would stop the coroutine that has it. */
    CHECK_EQ(interleave(REQUESTER, 1), -ENOSPC);
    interleave_with_a_visitor(VISITOR, REQUESTER);
    interleave_with_a_visitor(REQUESTER, VISITOR);
    return 0;
}
