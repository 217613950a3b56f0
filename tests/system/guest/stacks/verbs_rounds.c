/* Plain verbs, with a registration for each transfer. With an argument, the peer reads the buffer. */
#include "link.h"

static struct ibv_pd *pd;
static struct link loop;
static struct ibv_mr *target;
static bool is_remote;

static bool send_buffer(char *buffer, char value)
{
    memset(target->addr, 0, BYTES);
    struct ibv_mr *source = ibv_reg_mr(pd, buffer, BYTES, is_remote ? IBV_ACCESS_REMOTE_READ : 0);
    REQUIRE(source);
    REQUIRE(is_remote ? link_move(loop, IBV_WR_RDMA_READ, target->addr, target->lkey, buffer, source->rkey, BYTES)
                      : link_move(loop, IBV_WR_RDMA_WRITE, buffer, source->lkey, target->addr, target->rkey, BYTES));
    REQUIRE(ibv_dereg_mr(source) == 0);
    return is_filled(target->addr, value);
}

int main(int count, char **arguments)
{
    is_remote = count > 1 && strcmp(arguments[1], "remote") == 0;
    pd = open_domain();
    loop = link_open(pd);
    REQUIRE(target = ibv_reg_mr(pd, map(BYTES), BYTES, WRITABLE));
    run_rounds(send_buffer);

    struct ibv_context *context = pd->context;
    link_close(loop);
    REQUIRE(ibv_dereg_mr(target) == 0 && ibv_dealloc_pd(pd) == 0 && ibv_close_device(context) == 0);
    return 0;
}
