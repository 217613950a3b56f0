/* As much of libibverbs' binary interface as the layer needs. tests/layouts.c checks it against the header. */
#ifndef RUN_VERBS_ABI_H
#define RUN_VERBS_ABI_H

#include <stddef.h>
#include <stdint.h>

struct verbs_context;

struct verbs_pd {
    struct verbs_context *context;
};

struct verbs_mr {
    struct verbs_context *context;
    struct verbs_pd *pd;
    void *addr;
    size_t length;
    uint32_t handle, lkey, rkey;
    /* In libibverbs this is padding. */
    uint32_t mark;
};

/* Its first fields. The others count only if `comp_mask` names them. */
struct verbs_mr_init_attr {
    size_t length;
    int access;
    uint64_t comp_mask;
    uint64_t iova;
    void *addr;
};

enum { VERBS_MASK_IOVA = 1 << 0, VERBS_MASK_ADDR = 1 << 1 };
enum { VERBS_REREG_TRANSLATION = 1 << 0 };
/* Results of ibv_rereg_mr(). After the first the old region is valid, and after the second the new one. */
enum { VERBS_REREG_ERR_INPUT = -1, VERBS_REREG_ERR_DO_FORK_OLD = -3 };

#endif
