/* Uses the stand-in libibverbs from a plugin, as UCX's transports do. It passes only on the verbs layer. */
#include <errno.h>
#include <infiniband/verbs.h>

#include "../../tests/check.h"
#include "stand_in.h"

enum { LOCAL = IBV_ACCESS_LOCAL_WRITE, REMOTE = LOCAL | IBV_ACCESS_REMOTE_WRITE };

static unsigned key_of(struct ibv_mr *mr)
{
    CHECK(mr);
    unsigned key = mr->lkey;
    CHECK_OK(ibv_dereg_mr(mr));
    return key;
}

static void every_call_hits(struct ibv_pd *pd, char *page)
{
    unsigned key = key_of(ibv_reg_mr(pd, page, PAGE, LOCAL));
    CHECK_EQ(key_of(ibv_reg_mr_iova2(pd, page, PAGE, (uintptr_t) page, LOCAL)), key);
    struct ibv_mr_init_attr plain = {.length = PAGE, .access = LOCAL, .comp_mask = IBV_REG_MR_MASK_ADDR, .addr = page};
    CHECK_EQ(key_of(ibv_reg_mr_ex(pd, &plain)), key);
    plain.comp_mask |= IBV_REG_MR_MASK_DMAH;
    CHECK(key_of(ibv_reg_mr_ex(pd, &plain)) != key);
}

static void reregistering_changes_no_other_region(struct ibv_pd *pd, char *page, unsigned access)
{
    struct ibv_pd *other = ibv_alloc_pd(NULL);
    struct ibv_mr *mr = ibv_reg_mr(pd, page, PAGE, access), *twin = ibv_reg_mr(pd, page, PAGE, access);
    CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD, other, page + 1, 7, 0));
    CHECK(mr->pd == other && mr->addr == page + 1 && mr->length == 7);
    CHECK(mr->lkey == stand_in.reregistered_key && mr->lkey != twin->lkey);
    CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
    CHECK_EQ(ibv_dealloc_pd(other), EBUSY);
    key_of(mr);
    key_of(twin);
    CHECK_OK(ibv_dealloc_pd(other));
}

static void a_key_that_lives_on_is_reported(struct ibv_pd *pd, char *page)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, page, PAGE, REMOTE);
    stand_in.deregistration_error = EBUSY;
    CHECK_EQ(ibv_dereg_mr(mr), EBUSY);
    stand_in.deregistration_error = 0;
    key_of(mr);
}

static void idle_regions_make_way(struct ibv_pd *pd, char *page)
{
    stand_in.capacity = stand_in.live;
    struct ibv_mr *last = ibv_reg_mr(pd, page, PAGE, IBV_ACCESS_MW_BIND);
    CHECK(last);
    CHECK(!ibv_reg_mr(pd, page, PAGE, IBV_ACCESS_MW_BIND) && errno == ENOMEM);
    CHECK(!ibv_reg_mr(pd, page, PAGE, LOCAL) && errno == ENOMEM);
    key_of(last);
}

int test(void)
{
    stand_in.capacity = 100;
    struct ibv_pd *pd = ibv_alloc_pd(NULL);
    char *page = map_pages(1);
    every_call_hits(pd, page);
    reregistering_changes_no_other_region(pd, page, LOCAL);
    reregistering_changes_no_other_region(pd, page, REMOTE);
    a_key_that_lives_on_is_reported(pd, page);
    idle_regions_make_way(pd, page);
    CHECK_OK(ibv_dealloc_pd(pd));
    CHECK_EQ(stand_in.live, 0);
    return 0;
}
