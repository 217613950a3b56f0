/* Requests that never wait: polled, waited for through a descriptor, given up, and prefetched. */
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include "counting.h"

static struct backend backend;
static atomic_int is_stalled;
static pthread_t progress_thread;

static void in_the_background(struct backend *unused)
{
    (void) unused;
    CHECK(!pthread_equal(pthread_self(), progress_thread));
    while (is_stalled)
        usleep(100);
}

static pincache_pending_t *begin_miss(char *addr, uint32_t flags)
{
    pincache_reg_t *reg = NULL;
    pincache_pending_t *pending;
    CHECK_EQ(pincache_begin(backend.cache, addr, 1, 0, flags, addr, &reg, &pending), -EINPROGRESS);
    CHECK(!reg);
    return pending;
}

static uint64_t signals(int fd, int timeout_ms)
{
    eventfd_t count = 0;
    if (poll(&(struct pollfd) {.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1)
        CHECK_OK(eventfd_read(fd, &count));
    return count;
}

static void a_miss_signals_its_descriptor_and_then_hits(char *memory, int fd)
{
    is_stalled = 1;
    pincache_pending_t *pending = begin_miss(memory, 0);
    CHECK_EQ(pincache_pending_wait(pending, 0), -ETIMEDOUT);
    CHECK_EQ(pincache_pending_wait(pending, 5), -ETIMEDOUT);
    CHECK_EQ(pincache_pending_notify(pending, -1), -EBADF);
    CHECK_OK(pincache_pending_notify(pending, fd));
    CHECK_EQ(signals(fd, 0), 0);
    CHECK_EQ(pincache_destroy(backend.cache), -EBUSY);
    is_stalled = 0;
    CHECK_EQ(signals(fd, -1), 1);
    CHECK_OK(pincache_pending_wait(pending, 0));
    for (int again = 0; again < 2; again++) {
        CHECK_OK(pincache_pending_notify(pending, fd));
        CHECK_EQ(signals(fd, 0), 1);
    }

    pincache_reg_t *reg, *hit;
    pincache_pieces_t *pieces;
    CHECK_EQ(pincache_pending_take_pieces(pending, &pieces), -EINVAL);
    CHECK_EQ(pincache_pending_take(pending, NULL), -EINVAL);
    CHECK_OK(pincache_pending_take(pending, &reg));
    CHECK_PTR(((pincache_request_t *) pincache_handle(reg))->argument, memory);
    CHECK_OK(pincache_begin(backend.cache, memory, 1, 0, 0, NULL, &hit, &pending));
    CHECK_PTR(pincache_handle(hit), pincache_handle(reg));
    CHECK_EQ(pincache_begin(backend.cache, memory, 1, 0, 0, NULL, &hit, NULL), -EINVAL);
    pincache_release_later(backend.cache, reg);
    pincache_release_later(backend.cache, hit);
}

static void a_request_that_is_given_up_is_a_silent_prefetch(char *memory, int fd)
{
    is_stalled = 1;
    pincache_pending_t *pending = begin_miss(memory, 0);
    CHECK_OK(pincache_pending_notify(pending, fd));
    pincache_pending_free(pending);
    CHECK_EQ(pincache_begin(backend.cache, memory + PAGE, 1, 0, 0, NULL, NULL, NULL), -EINPROGRESS);
    is_stalled = 0;
    while (stats_of(backend.cache).idle.entries < 2 || !is_cached(backend.cache, memory) ||
           !is_cached(backend.cache, memory + PAGE))
        usleep(100);
    CHECK_OK(pincache_begin(backend.cache, memory + PAGE, 1, 0, 0, NULL, NULL, NULL));
    CHECK_EQ(signals(fd, 0), 0);
}

static void room_and_a_revocation_can_be_waited_for(char *memory, int fd)
{
    pincache_reg_t *regs[3], *last;
    for (size_t index = 0; index < 3; index++) {
        is_stalled = 1;
        pincache_pending_t *pending = begin_miss(memory + index * PAGE, 0);
        is_stalled = 0;
        if (index == 2) {
            CHECK_EQ(pincache_pending_take(pending, &regs[index]), -ENOMEM);
            CHECK(pincache_last_error_is_transient());
        } else {
            CHECK_OK(pincache_pending_take(pending, &regs[index]));
        }
    }
    pincache_pending_t *waiting = begin_miss(memory + 2 * PAGE, PINCACHE_FLAG_WAIT_FOR_ROOM);
    CHECK_EQ(pincache_pending_wait(waiting, 20), -ETIMEDOUT);

    pincache_revocation_t *revocation;
    CHECK_OK(pincache_hold(backend.cache, regs[0], &last));
    CHECK_OK(pincache_revoke(backend.cache, regs[0], &revocation));
    CHECK_OK(pincache_revocation_notify(revocation, fd));
    CHECK_EQ(signals(fd, 0), 0);
    pincache_release_later(backend.cache, last);
    CHECK_EQ(signals(fd, -1), 1);
    CHECK_OK(pincache_revocation_wait(revocation, 0));
    pincache_revocation_free(revocation);

    CHECK_OK(pincache_pending_take(waiting, &regs[2]));
    pincache_release_later(backend.cache, regs[1]);
    pincache_release_later(backend.cache, regs[2]);
}

/* The worker often ends before the call does. */
static void a_quick_miss_is_still_no_hit(char *memory)
{
    for (int round = 0; round < 2000; round++) {
        pincache_reg_t *reg;
        CHECK_OK(pincache_pending_take(begin_miss(memory, PINCACHE_FLAG_BYPASS), &reg));
        pincache_release_later(backend.cache, reg);
    }
}

int main(void)
{
    char *memory = map_pages(8);
    int fd = eventfd(0, 0);
    pincache_config_t *config = quiet_config();
    CHECK_OK(pincache_config_set(config, "reaper", "on"));
    CHECK_OK(pincache_config_set(config, "hard_max_regions", "2"));
    progress_thread = pthread_self();
    backend.inside_callback = in_the_background;
    start(&backend, config);
    a_miss_signals_its_descriptor_and_then_hits(memory, fd);
    a_request_that_is_given_up_is_a_silent_prefetch(memory + PAGE, fd);
    room_and_a_revocation_can_be_waited_for(memory + 4 * PAGE, fd);
    a_quick_miss_is_still_no_hit(memory);
    progress_thread = 0;
    finish(&backend);
    return 0;
}
