/* A reliable queue pair that is connected to itself. */
#ifndef LINK_H
#define LINK_H

#include <infiniband/verbs.h>

#include "rounds.h"

enum { WRITABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

struct link {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
};

static inline struct ibv_pd *open_domain(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    REQUIRE(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    REQUIRE(context);
    ibv_free_device_list(devices);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    REQUIRE(pd);
    return pd;
}

static inline struct link link_open(struct ibv_pd *pd)
{
    enum { PORT = 1, IPV4_GID = 1 };
    struct link link = {.cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0)};
    REQUIRE(link.cq);
    struct ibv_qp_init_attr shape = {.send_cq = link.cq, .recv_cq = link.cq, .cap = {2, 2, 1, 1, 0},
                                     .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    REQUIRE(link.qp = ibv_create_qp(pd, &shape));
    struct ibv_qp_attr state = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = WRITABLE | IBV_ACCESS_REMOTE_READ,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = link.qp->qp_num, .max_dest_rd_atomic = 1, .max_rd_atomic = 1,
        .min_rnr_timer = 12, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = PORT, .grh = {.sgid_index = IPV4_GID, .hop_limit = 1}},
    };
    REQUIRE(ibv_query_gid(pd->context, PORT, IPV4_GID, &state.ah_attr.grh.dgid) == 0);
    REQUIRE(!ibv_modify_qp(link.qp, &state, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    state.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(link.qp, &state,
                           IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    state.qp_state = IBV_QPS_RTS;
    REQUIRE(!ibv_modify_qp(link.qp, &state,
                           IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                               IBV_QP_MAX_QP_RD_ATOMIC));
    return link;
}

static inline void link_close(struct link link)
{
    REQUIRE(ibv_destroy_qp(link.qp) == 0 && ibv_destroy_cq(link.cq) == 0);
}

/* An RDMA read or write. After a failure the link is of no more use. */
static inline bool link_move(struct link link, enum ibv_wr_opcode operation, void *local, uint32_t lkey, void *remote,
                             uint32_t rkey, uint32_t bytes)
{
    struct ibv_sge piece = {(uintptr_t) local, bytes, lkey};
    struct ibv_send_wr *refused, work = {.sg_list = &piece, .num_sge = 1, .opcode = operation,
                                         .wr.rdma = {(uintptr_t) remote, rkey}};
    REQUIRE(ibv_post_send(link.qp, &work, &refused) == 0);
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(link.cq, 1, &completion)) == 0)
        usleep(100);
    REQUIRE(count == 1);
    return completion.status == IBV_WC_SUCCESS;
}

#endif
