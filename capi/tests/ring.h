/* Real pins: io_uring fixed buffers, by raw system calls so that the tests need no liburing. */
#ifndef RING_H
#define RING_H

#include <errno.h>
#include <linux/io_uring.h>
#include <pincache.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "check.h"

enum { RING_SLOTS = 64 };

struct ring {
    int fd, pipe[2];
    struct io_uring_params layout;
    char *queues;
    struct io_uring_sqe *submission;
    atomic_bool taken[RING_SLOTS];
    atomic_int pins, unpins;
};

static inline void *ring_map(struct ring *ring, off_t part)
{
    void *memory = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring->fd, part);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline void ring_open(struct ring *ring)
{
    static const struct iovec empty[RING_SLOTS];
    memset(ring, 0, sizeof *ring);
    ring->fd = (int) syscall(SYS_io_uring_setup, 1, &ring->layout);
    if (ring->fd < 0 || syscall(SYS_io_uring_register, ring->fd, IORING_REGISTER_BUFFERS, empty,
                                RING_SLOTS) != 0)
        skip("io_uring's fixed buffers are blocked or too old here");
    ring->queues = ring_map(ring, IORING_OFF_SQ_RING);
    ring->submission = ring_map(ring, IORING_OFF_SQES);
    CHECK_OK(pipe(ring->pipe));
}

static inline int ring_set_slot(struct ring *ring, uintptr_t slot, struct iovec range)
{
    struct io_uring_rsrc_update2 update = {.offset = slot, .data = (uintptr_t) &range, .nr = 1};
    long updated = syscall(SYS_io_uring_register, ring->fd, IORING_REGISTER_BUFFERS_UPDATE, &update,
                           sizeof update);
    return updated < 0 ? -errno : 0;
}

static inline int ring_pin(void *context, const pincache_request_t *request, void **handle)
{
    struct ring *ring = context;
    for (uintptr_t slot = 0; slot < RING_SLOTS; slot++) {
        if (atomic_exchange(&ring->taken[slot], 1))
            continue;
        int result = ring_set_slot(ring, slot, (struct iovec){request->addr, request->len});
        ring->taken[slot] = result == 0;
        ring->pins += result == 0;
        *handle = (void *) slot;
        return result;
    }
    return -ENOSPC;
}

static inline int ring_unpin(void *context, void *handle)
{
    struct ring *ring = context;
    int result = ring_set_slot(ring, (uintptr_t) handle, (struct iovec){NULL, 0});
    ring->taken[(uintptr_t) handle] = 0;
    ring->unpins++;
    return result;
}

/* The byte that the kernel finds at `addr` in the pages pinned under `handle`. */
static inline char ring_read_byte(struct ring *ring, void *handle, const char *addr)
{
    *ring->submission = (struct io_uring_sqe){.opcode = IORING_OP_WRITE_FIXED,
                                              .fd = ring->pipe[1],
                                              .addr = (uintptr_t) addr,
                                              .len = 1,
                                              .buf_index = (uintptr_t) handle};
    ++*(atomic_uint *) (ring->queues + ring->layout.sq_off.tail);
    CHECK_EQ(syscall(SYS_io_uring_enter, ring->fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0), 1);
    unsigned head = (*(atomic_uint *) (ring->queues + ring->layout.cq_off.head))++;
    struct io_uring_cqe *completions = (void *) (ring->queues + ring->layout.cq_off.cqes);
    CHECK_EQ(completions[head % ring->layout.cq_entries].res, 1);
    char byte;
    CHECK_EQ(read(ring->pipe[0], &byte, 1), 1);
    return byte;
}

#endif
