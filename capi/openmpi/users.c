#include "users.h"

#include <stdlib.h>

enum { FANOUT = 1 << TALLY_FANOUT_BITS };

static struct tally *insert_own_tally(struct tally *root)
{
    struct tally *own = aligned_alloc(_Alignof(struct tally), sizeof *own), *none;
    if (!own)
        return NULL;
    *own = (struct tally){.thread = this_thread()};
    while (!atomic_compare_exchange_strong(tally_place(root, &none), &(struct tally *){NULL}, own))
        ;
    return own;
}

bool users_add(struct tally *root, pincache_reg_t **hold)
{
    struct tally *own = own_tally(root);
    if (!own && !(own = insert_own_tally(root)))
        return false;
    while (!tally_try_begin(own, *hold)) {
        uint64_t state = own->state;
        if ((uint32_t) state != 0 &&
            atomic_compare_exchange_strong(&own->state, &state, state + TALLY_CHANGE + 1))
            return true;
    }
    *hold = NULL;
    return true;
}

/* Adds the state of each tally that it passes over to `*sum`. */
static bool take_below(struct tally *tally, pincache_reg_t **hold, uint64_t *sum)
{
    uint64_t state;
    while ((uint32_t) (state = tally->state) != 0)
        if (tally_try_take(tally, hold))
            return true;
    *sum += state;
    for (size_t index = 0; index < FANOUT; index++) {
        struct tally *child = tally->children[index];
        if (child && take_below(child, hold, sum))
            return true;
    }
    return false;
}

bool users_take(struct tally *root, pincache_reg_t **hold)
{
    /*
     * One pass can find nothing while there is always a user, since others add behind it and take ahead
     * of it. Every change raises a state, so two passes with one sum saw all tallies empty at once.
     */
    for (uint64_t sum = 1, before = 0; sum != before;) {
        before = sum;
        sum = 0;
        if (take_below(root, hold, &sum))
            return true;
    }
    return false;
}

void users_free(struct tally *root)
{
    for (size_t index = 0; index < FANOUT; index++) {
        struct tally *child = root->children[index];
        if (child)
            users_free(child);
        free(child);
    }
}
