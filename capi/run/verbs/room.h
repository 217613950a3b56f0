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
    for (bool has_made_room = true;;) {
        struct verbs_mr *mr = real_register(request);
        if (mr || !is_exhaustion(errno) || !has_made_room)
            return mr;
        /* Even with nothing left it tries once more: the reaper may have given something back meanwhile. */
        has_made_room = pincache_collect(cache) > 0 || pincache_evict_one(cache) == 0;
    }
}

#endif
