//! Has the C compiler check `ffi.rs` against the real header.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use super::claims::{constants, header_agrees, offsets, sizes};
use super::ffi::*;

#[test]
fn declarations_match_the_header() {
    if !Path::new("/usr/include/infiniband/verbs.h").exists() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI must install libibverbs-dev");
        // Unlike `eprintln!`, this is not swallowed by the test harness.
        let notice = b"skipped: infiniband/verbs.h is not installed\n";
        std::io::stderr().write_all(notice).unwrap();
        return;
    }
    let offsets = offsets! {
        ibv_context { poll_cq as "ops.poll_cq", post_send as "ops.post_send" }
        ibv_mr { lkey }
        ibv_qp { qp_num }
        ibv_port_attr { state, active_mtu, gid_tbl_len, lid, link_layer }
        ibv_global_route { dgid, sgid_index, hop_limit }
        ibv_ah_attr { grh, dlid, is_global, port_num }
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge }
        ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, sq_sig_all }
        ibv_qp_attr { qp_state, path_mtu, dest_qp_num, qp_access_flags, ah_attr, port_num, timeout, retry_cnt }
        ibv_sge { addr, length, lkey }
        ibv_send_wr { sg_list, num_sge, opcode, remote_addr as "wr.rdma.remote_addr", rkey as "wr.rdma.rkey" }
        ibv_wc { status }
    };
    let sizes = sizes!(ibv_port_attr, ibv_qp_init_attr, ibv_qp_attr, ibv_sge, ibv_send_wr, ibv_wc);
    let constants = constants! {
        IBV_PORT_ACTIVE IBV_LINK_LAYER_ETHERNET IBV_ACCESS_REMOTE_WRITE IBV_QPT_RC
        IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS IBV_WR_RDMA_WRITE IBV_WC_SUCCESS
        IBV_QP_STATE IBV_QP_ACCESS_FLAGS IBV_QP_PKEY_INDEX IBV_QP_PORT IBV_QP_AV IBV_QP_PATH_MTU
        IBV_QP_TIMEOUT IBV_QP_RETRY_CNT IBV_QP_RNR_RETRY IBV_QP_RQ_PSN IBV_QP_MAX_QP_RD_ATOMIC
        IBV_QP_MIN_RNR_TIMER IBV_QP_SQ_PSN IBV_QP_MAX_DEST_RD_ATOMIC IBV_QP_DEST_QPN
    };
    assert!(header_agrees(offsets.into_iter().chain(sizes).chain(constants), Stdio::inherit()));

    let misplaced = offsets! { ibv_mr { lkey as "rkey" } };
    assert!(!header_agrees(misplaced, Stdio::null()), "the control must be refused");
}
