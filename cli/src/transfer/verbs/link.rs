//! Two reliable queue pairs, connected to each other through their own port.

use std::ffi::c_void;
use std::{io, ptr, thread};

use anyhow::{Context, Result};

use super::device::{Domain, text};
use super::ffi::*;

/// Small, because it counts against the memlock limit.
const OUTBOX_BYTES: usize = 64 * 1024;
/// About four seconds before a packet is sent again, which an emulated machine can need.
const ACK_TIMEOUT: u8 = 20;
const MAX_RETRIES: u8 = 7;

/// The fields are in the order in which they must be destroyed.
pub struct Link {
    sender: Owned<ibv_qp>,
    receiver: Owned<ibv_qp>,
    completions: Owned<c_void>,
    outbox_key: Owned<ibv_mr>,
    /// Where writes come from. It is registered once, outside the cache under test.
    outbox: Box<[u8]>,
    domain: &'static Domain,
}

impl Link {
    pub fn connect(domain: &'static Domain) -> Result<Self> {
        let verbs = domain.verbs;
        let mut outbox = vec![0; OUTBOX_BYTES].into_boxed_slice();
        // SAFETY: the domain is never freed, and the outbox is dropped after its key.
        let outbox_key = unsafe {
            Owned::new(
                (verbs.ibv_reg_mr)(domain.pd, outbox.as_mut_ptr().cast(), OUTBOX_BYTES, 0),
                verbs.ibv_dereg_mr,
            )
        }
        .context("cannot register the sending buffer; is the memlock limit too low?")?;
        // SAFETY: the context is open.
        let completions = unsafe {
            let queue = (verbs.ibv_create_cq)(
                domain.context.as_ptr(),
                2,
                ptr::null_mut(),
                ptr::null_mut(),
                0,
            );
            Owned::new(queue, verbs.ibv_destroy_cq)
        }
        .context("cannot create a completion queue")?;

        let create =
            || create_queue_pair(domain, &completions).context("cannot create a queue pair");
        let link = Self {
            sender: create()?,
            receiver: create()?,
            completions,
            outbox_key,
            outbox,
            domain,
        };
        link.activate(&link.sender, &link.receiver)
            .and_then(|()| link.activate(&link.receiver, &link.sender))
            .context("cannot connect the queue pairs")?;
        Ok(link)
    }

    /// Writes `bytes` to the pages that `rkey` holds for the addresses of `destination`.
    pub fn write(&mut self, bytes: &[u8], destination: &mut [u8], rkey: u32) -> io::Result<()> {
        assert_eq!(bytes.len(), destination.len());
        for (piece, place) in bytes.chunks(OUTBOX_BYTES).zip(destination.chunks_mut(OUTBOX_BYTES)) {
            self.outbox[..piece.len()].copy_from_slice(piece);
            let lkey = self.outbox_key.fields().lkey;
            let source =
                ibv_sge { addr: self.outbox.as_ptr() as u64, length: piece.len() as u32, lkey };
            let mut request = ibv_send_wr {
                opcode: IBV_WR_RDMA_WRITE,
                sg_list: &raw const source as usize,
                num_sge: 1,
                remote_addr: place.as_mut_ptr() as u64,
                rkey,
                ..Default::default()
            };
            let post_send = self.domain.context.fields().post_send;
            // SAFETY: both buffers stay borrowed until the write has completed.
            check(unsafe { post_send(self.sender.as_ptr(), &mut request, &mut ptr::null_mut()) })?;
            self.wait()?;
        }
        Ok(())
    }

    /// Needs no deadline: a write that gets no answer completes with an error after its retries.
    fn wait(&self) -> io::Result<()> {
        let poll_cq = self.domain.context.fields().poll_cq;
        let mut completion = ibv_wc::default();
        loop {
            // SAFETY: the queue is live, and there is room for one completion.
            match unsafe { poll_cq(self.completions.as_ptr(), 1, &mut completion) } {
                0 => thread::yield_now(),
                1 if completion.status == IBV_WC_SUCCESS => return Ok(()),
                1 => {
                    // SAFETY: it returns a static string for any value.
                    let status =
                        unsafe { text((self.domain.verbs.ibv_wc_status_str)(completion.status)) };
                    return Err(io::Error::other(status));
                }
                _ => return Err(io::Error::other("cannot poll the completion queue")),
            }
        }
    }

    /// Takes `queue_pair` through its three states, after which it can send to `peer`.
    fn activate(&self, queue_pair: &Owned<ibv_qp>, peer: &Owned<ibv_qp>) -> io::Result<()> {
        // Each step reads only the attributes that its mask names. Those left at 0 may be 0.
        let mut attributes = ibv_qp_attr {
            port_num: self.domain.path.port_num,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ah_attr: self.domain.path,
            path_mtu: self.domain.mtu,
            dest_qp_num: peer.fields().qp_num,
            timeout: ACK_TIMEOUT,
            retry_cnt: MAX_RETRIES,
            ..Default::default()
        };
        let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let sending = IBV_QP_SQ_PSN
            | IBV_QP_MAX_QP_RD_ATOMIC
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY;
        for (state, mask) in
            [(IBV_QPS_INIT, place), (IBV_QPS_RTR, route | receiving), (IBV_QPS_RTS, sending)]
        {
            attributes.qp_state = state;
            let modify = self.domain.verbs.ibv_modify_qp;
            // SAFETY: the queue pair is live.
            check(unsafe { modify(queue_pair.as_ptr(), &mut attributes, IBV_QP_STATE | mask) })?;
        }
        Ok(())
    }
}

fn create_queue_pair(domain: &Domain, completions: &Owned<c_void>) -> io::Result<Owned<ibv_qp>> {
    let mut attributes = ibv_qp_init_attr {
        send_cq: completions.as_ptr() as usize,
        recv_cq: completions.as_ptr() as usize,
        cap: ibv_qp_cap {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        },
        qp_type: IBV_QPT_RC,
        sq_sig_all: 1,
        ..Default::default()
    };
    // SAFETY: the domain is never freed, and `Link` destroys the queue pair before the completion queue.
    unsafe {
        Owned::new(
            (domain.verbs.ibv_create_qp)(domain.pd, &mut attributes),
            domain.verbs.ibv_destroy_qp,
        )
    }
}
