/* Compiles only if the layers' declarations agree with the real headers. -DFLAW=1 is the control. */
#include <infiniband/verbs.h>
#include <pincache.h>
#include <rdma/fi_ext.h>

#include "../libfabric/abi.h"
#include "../verbs/abi.h"

#ifndef FLAW
#define FLAW 0
#endif

#define SAME(ours, theirs) _Static_assert((long) (ours) == (long) (theirs) + FLAW, #ours)
#define SIZE(ours, theirs) SAME(sizeof(struct ours), sizeof(struct theirs))
#define FIELD(ours, theirs, field)                                                                 \
    SAME(offsetof(struct ours, field), offsetof(struct theirs, field));                            \
    SAME(sizeof((struct ours *) 0)->field, sizeof((struct theirs *) 0)->field)

FIELD(verbs_pd, ibv_pd, context);
SIZE(verbs_mr, ibv_mr);
FIELD(verbs_mr, ibv_mr, context);
FIELD(verbs_mr, ibv_mr, pd);
FIELD(verbs_mr, ibv_mr, addr);
FIELD(verbs_mr, ibv_mr, length);
FIELD(verbs_mr, ibv_mr, handle);
FIELD(verbs_mr, ibv_mr, lkey);
FIELD(verbs_mr, ibv_mr, rkey);
SAME(VERBS_REREG_TRANSLATION, IBV_REREG_MR_CHANGE_TRANSLATION);
SAME(VERBS_REREG_ERR_INPUT, IBV_REREG_MR_ERR_INPUT);
SAME(VERBS_REREG_ERR_DO_FORK_OLD, IBV_REREG_MR_ERR_DO_FORK_OLD);
SAME(PINCACHE_ACCESS_LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE);
SAME(PINCACHE_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_WRITE);
SAME(PINCACHE_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_READ);
SAME(PINCACHE_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_REMOTE_ATOMIC);
SAME(PINCACHE_ACCESS_RELAXED_ORDERING, IBV_ACCESS_RELAXED_ORDERING);

#ifdef HAS_REG_MR_EX
FIELD(verbs_mr_init_attr, ibv_mr_init_attr, length);
FIELD(verbs_mr_init_attr, ibv_mr_init_attr, access);
FIELD(verbs_mr_init_attr, ibv_mr_init_attr, comp_mask);
FIELD(verbs_mr_init_attr, ibv_mr_init_attr, iova);
FIELD(verbs_mr_init_attr, ibv_mr_init_attr, addr);
SAME(VERBS_MASK_IOVA, IBV_REG_MR_MASK_IOVA);
SAME(VERBS_MASK_ADDR, IBV_REG_MR_MASK_ADDR);
#endif

SAME(FABRIC_CLASS_MEM_MONITOR, FI_CLASS_MEM_MONITOR);
SAME(FABRIC_VERSION, FI_VERSION(1, 13));
SIZE(fabric_fid, fid);
FIELD(fabric_fid, fid, fclass);
FIELD(fabric_fid, fid, ops);
FIELD(fabric_ops, fi_ops, close);
FIELD(fabric_ops, fi_ops, bind);
SIZE(fabric_monitor, fid_mem_monitor);
FIELD(fabric_monitor, fid_mem_monitor, export_ops);
FIELD(fabric_monitor, fid_mem_monitor, import_ops);
SIZE(fabric_monitor_ops, fi_ops_mem_monitor);
FIELD(fabric_monitor_ops, fi_ops_mem_monitor, start);
FIELD(fabric_monitor_ops, fi_ops_mem_monitor, stop);
FIELD(fabric_monitor_ops, fi_ops_mem_monitor, subscribe);
FIELD(fabric_monitor_ops, fi_ops_mem_monitor, unsubscribe);
FIELD(fabric_monitor_ops, fi_ops_mem_monitor, valid);
FIELD(fabric_notify_ops, fi_ops_mem_notify, notify);
