/*
 * The users of one registration, counted without a lock and without a write that threads share.
 *
 * Open MPI lets go of a registration by its address alone, while the cache wants back a hold that it
 * gave. Any hold on that registration will do. So each thread has a tally, as in a distributed reference
 * count, with one hold for all the users that it has added. A release takes from the thread's own tally,
 * or if that is empty from any other.
 *
 * The tallies form a hash trie by thread, which only grows. Its root is that of the thread that registered.
 */
#ifndef PINCACHE_OPENMPI_USERS_H
#define PINCACHE_OPENMPI_USERS_H

#include <pincache.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { CACHE_LINE = 64, TALLY_FANOUT_BITS = 2 };

struct tally {
    /* Other threads read these on the way to their own tally, so the rest has a cache line to itself. */
    uintptr_t thread;
    struct tally *_Atomic children[1 << TALLY_FANOUT_BITS];

    /* The count of users in the low half, and of changes in the high half. Only `thread` adds a user. */
    _Alignas(CACHE_LINE) _Atomic uint64_t state;
    /* Meaningful while there are users. `thread` writes it while there are none. */
    pincache_reg_t *_Atomic hold;
};

#define TALLY_CHANGE ((uint64_t) 1 << 32)

static inline uintptr_t this_thread(void)
{
#if defined __aarch64__ || __GNUC__ >= 11
    return (uintptr_t) __builtin_thread_pointer();
#else
    return (uintptr_t) pthread_self();
#endif
}

/* The place of this thread's tally below `root`, which is another's. It has NULL if there is none yet. */
static inline struct tally *_Atomic *tally_place(struct tally *root, struct tally **own)
{
    uint64_t path = this_thread() * 0x9e3779b97f4a7c15u;
    for (*own = root;; path <<= TALLY_FANOUT_BITS) {
        struct tally *_Atomic *place = &(*own)->children[path >> (64 - TALLY_FANOUT_BITS)];
        /* Acquire pairs with the insertion in users_add(). */
        *own = atomic_load_explicit(place, memory_order_acquire);
        if (!*own || (*own)->thread == this_thread())
            return place;
    }
}

/* NULL if this thread has none. */
static inline struct tally *own_tally(struct tally *root)
{
    struct tally *own = root;
    if (__builtin_expect(root->thread != this_thread(), false))
        tally_place(root, &own);
    return own;
}

/* Adds the first user to this thread's tally. Nobody else changes an empty one, so plain stores do. */
static inline bool tally_try_begin(struct tally *own, pincache_reg_t *hold)
{
    /* Acquire: whoever emptied it has read the old hold. */
    uint64_t state = atomic_load_explicit(&own->state, memory_order_acquire);
    if (__builtin_expect((uint32_t) state != 0, false))
        return false;
    atomic_store_explicit(&own->hold, hold, memory_order_relaxed);
    atomic_store_explicit(&own->state, state + TALLY_CHANGE + 1, memory_order_release);
    return true;
}

/*
 * Takes one user, unless there is none or another thread interferes. `*hold` is then the caller's to
 * release, or NULL if users are left. The count of changes keeps an older hold from passing for this one.
 */
static inline bool tally_try_take(struct tally *tally, pincache_reg_t **hold)
{
    uint64_t state = atomic_load_explicit(&tally->state, memory_order_acquire);
    *hold = atomic_load_explicit(&tally->hold, memory_order_relaxed);
    if (__builtin_expect((uint32_t) state != 1, false)) {
        if ((uint32_t) state == 0)
            return false;
        *hold = NULL;
    }
    return atomic_compare_exchange_strong_explicit(&tally->state, &state, state + TALLY_CHANGE - 1,
                                                   memory_order_acq_rel, memory_order_relaxed);
}

/*
 * Adds a user, whatever the state of this thread's tally. False if there is no memory. `*hold` becomes
 * NULL if the tally keeps it, and otherwise is the caller's to release.
 */
bool users_add(struct tally *root, pincache_reg_t **hold);

/* As tally_try_take(), from any tally. False only if the registration has no user. */
bool users_take(struct tally *root, pincache_reg_t **hold);

/* Frees all but the root. */
void users_free(struct tally *root);

#endif
