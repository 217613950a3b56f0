/* Registrations that go past the cache must not fail for what it keeps idle. */
#ifndef RUN_VERBS_ROOM_H
#define RUN_VERBS_ROOM_H

#include <errno.h>
#include <pincache.h>
#include <stdbool.h>

#include "real.h"

static inline bool is_exhaustion(int error)
{
    return error == ENOMEM || error == ENOSPC || error == EAGAIN;
}

static inline struct verbs_mr *register_making_room(const struct request *request, pincache_t *cache)
{
    /* Other threads give and take room too, so it gives up only with nothing to evict before and after a try. */
    for (bool was_empty = false;;) {
        struct verbs_mr *mr = real_register(request);
        int error = errno;
        if (mr || !is_exhaustion(error))
            return mr;
        bool is_empty = pincache_collect(cache) == 0 && pincache_evict_one(cache) != 0;
        if (is_empty && was_empty) {
            errno = error;
            return NULL;
        }
        was_empty = is_empty;
    }
}

#endif
