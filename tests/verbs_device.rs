//! The verbs backend's options on the real libibverbs and its first active port. Where there is none they
//! are skipped, even in CI: the guest's `verbs` suite runs them on Soft-RoCE.
#![cfg(feature = "verbs")]

#[path = "../cli/src/transfer/verbs/claims.rs"]
mod claims;
#[path = "../examples/verbs_loopback/ibv.rs"]
mod ibv;
mod support;

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, thread};

use claims::{constants, header_agrees, offsets, sizes};
use ibv::*;
use pincache::backend::DmaBufExporter;
use pincache::backend::verbs::Verbs;
use pincache::{Access, Allocation, Cache, DeviceMemory, Region};
use support::{eventually, page_size, required, skip};

fn open() -> Option<(Arc<Domain>, Verbs)> {
    let Some(domain) = Domain::open().unwrap().map(Arc::new) else {
        skip("needs an RDMA device");
        return None;
    };
    // SAFETY: the domain came from `ibv_alloc_pd`, and the backend keeps it allocated.
    let verbs = unsafe { Verbs::new(domain.pd) }.unwrap().owner(domain.clone());
    Some((domain, verbs))
}

fn next_outcome(queue_pair: &Loopback) -> io::Result<()> {
    loop {
        match queue_pair.poll().unwrap() {
            Some((_, outcome)) => return outcome,
            None => thread::yield_now(),
        }
    }
}

/// Sends the first half of `buffer` into the second, and checks that it arrived.
fn check_key(domain: Arc<Domain>, buffer: &mut [u8], lkey: u32) {
    let (start, half) = (buffer.as_mut_ptr().expose_provenance(), buffer.len() / 2);
    let queue_pair = Loopback::connect(domain, 1).unwrap();
    // SAFETY: the buffer is left alone until both requests have completed.
    unsafe {
        queue_pair.post_receive(1, Region::new(start + half, half), lkey).unwrap();
        queue_pair.post_send(2, Region::new(start, half), lkey).unwrap();
    }
    next_outcome(&queue_pair).and_then(|()| next_outcome(&queue_pair)).unwrap();
    assert_eq!(buffer[..half], buffer[half..]);
}

fn unequal_halves() -> Vec<u8> {
    [[7; 5000], [0; 5000]].concat()
}

#[test]
fn the_backend_alone_keeps_its_domain_for_a_held_registration() {
    let Some((domain, verbs)) = open() else { return };
    let (weak, mut buffer) = (Arc::downgrade(&domain), unequal_halves());
    let cache = Cache::builder().build(verbs).unwrap();
    let mut held = cache.register_mut(&mut buffer, Access::LOCAL_WRITE).unwrap();
    drop((domain, cache));

    let lkey = held.registration().handle().lkey();
    check_key(weak.upgrade().expect("the domain is alive"), &mut held, lkey);
    drop(held);
    eventually("the domain is freed", || weak.strong_count() == 0);
}

#[test]
fn on_demand_paging_works_or_says_why_not() {
    let Some((domain, verbs)) = open() else { return };
    let (cache, mut buffer) =
        (Cache::builder().build(verbs.on_demand_paging(true)).unwrap(), unequal_halves());
    match cache.register_mut(&mut buffer, Access::LOCAL_WRITE) {
        Ok(mut held) => {
            let lkey = held.registration().handle().lkey();
            check_key(domain, &mut held, lkey);
        }
        Err(error) => {
            assert!(error.to_string().contains("may lack on-demand paging"), "{error}");
            println!("{error}");
        }
    }
}

/// Host memory that passes for a device's. Its exports are no dma-bufs, so any kernel refuses them.
struct Pretender {
    memory: Region,
    exports: AtomicUsize,
}

impl DeviceMemory for Pretender {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        let is_inside = (self.memory.addr()..self.memory.end()).contains(&addr);
        Ok(is_inside.then(|| Allocation::new(self.memory, 1, 0)))
    }
}

impl DmaBufExporter for Pretender {
    fn export(&self, region: Region) -> io::Result<(OwnedFd, u64)> {
        self.exports.fetch_add(1, SeqCst);
        Ok((fs::File::open("/dev/null")?.into(), (region.addr() % page_size()) as u64))
    }
}

#[test]
fn a_refused_dma_buf_falls_back_on_a_key_that_works() {
    let Some((domain, verbs)) = open() else { return };
    let mut buffer = unequal_halves();
    let device = Arc::new(Pretender { memory: Region::of(&buffer), exports: 0.into() });
    let cache = Cache::builder()
        .device_memory(device.clone())
        .build(verbs.exporter(device.clone()))
        .unwrap();
    let mut held = cache.register_mut(&mut buffer, Access::LOCAL_WRITE).unwrap();
    assert_eq!(device.exports.load(SeqCst), 1);
    let lkey = held.registration().handle().lkey();
    check_key(domain, &mut held, lkey);
}

/// The start of `ibv_context`, for the calls that the header makes inline.
#[repr(C)]
struct WindowCalls {
    _before: [usize; 8],
    alloc_mw: unsafe extern "C" fn(*mut c_void, c_uint) -> *mut c_void,
    bind_mw: unsafe extern "C" fn(*mut ibv_qp, *mut c_void, *mut Bind) -> c_int,
    dealloc_mw: unsafe extern "C" fn(*mut c_void) -> c_int,
}

/// `ibv_mw_bind`.
#[repr(C)]
struct Bind {
    wr_id: u64,
    send_flags: c_uint,
    mr: *mut c_void,
    addr: usize,
    length: usize,
    mw_access_flags: c_uint,
}

const IBV_MW_TYPE_1: c_uint = 1;

#[test]
fn a_window_binds_only_with_the_option() {
    for enabled in [true, false] {
        let Some((domain, verbs)) = open() else { return };
        let cache = Cache::builder().build(verbs.memory_windows(enabled)).unwrap();
        let buffer = unequal_halves();
        let held = cache.register(&buffer, Access::LOCAL_READ).unwrap();
        let queue_pair = Loopback::connect(domain.clone(), 1).unwrap();
        let mut bind = Bind {
            wr_id: 1,
            send_flags: 0,
            mr: held.handle().as_ptr(),
            addr: buffer.as_ptr().addr(),
            length: buffer.len(),
            mw_access_flags: Access::REMOTE_READ.bits(),
        };
        // SAFETY: the types are the header's, and the window goes before the registration.
        let is_bound = unsafe {
            let calls = &*domain.context.cast::<WindowCalls>();
            let window = (calls.alloc_mw)(domain.pd, IBV_MW_TYPE_1);
            if window.is_null() {
                return skip("needs a device with memory windows");
            }
            let is_bound = (calls.bind_mw)(queue_pair.qp, window, &mut bind) == 0
                && next_outcome(&queue_pair).is_ok();
            assert_eq!((calls.dealloc_mw)(window), 0);
            is_bound
        };
        assert_eq!(is_bound, enabled);
        drop(held);
        cache.close().unwrap();
    }
}

#[test]
fn declarations_match_the_header() {
    if required("libibverbs-dev", fs::metadata("/usr/include/infiniband/verbs.h")).is_none() {
        return;
    }
    let offsets = offsets! {
        ibv_context { poll_cq as "ops.poll_cq", post_send as "ops.post_send", post_recv as "ops.post_recv" }
        ibv_qp { qp_num }
        ibv_port_attr { state, active_mtu, gid_tbl_len, lid, link_layer }
        ibv_global_route { dgid, sgid_index, hop_limit }
        ibv_ah_attr { grh, dlid, is_global, port_num }
        ibv_qp_init_attr {
            send_cq, recv_cq, max_send_wr as "cap.max_send_wr", max_recv_wr as "cap.max_recv_wr",
            max_send_sge as "cap.max_send_sge", max_recv_sge as "cap.max_recv_sge", qp_type, sq_sig_all
        }
        ibv_qp_attr { qp_state, path_mtu, dest_qp_num, ah_attr, port_num, timeout, retry_cnt, rnr_retry }
        ibv_sge { addr, length, lkey }
        ibv_send_wr { wr_id, sg_list, num_sge, opcode }
        ibv_send_wr as ibv_recv_wr { wr_id, sg_list, num_sge }
        ibv_wc { wr_id, status }
        WindowCalls as ibv_context { alloc_mw as "ops.alloc_mw", bind_mw as "ops.bind_mw", dealloc_mw as "ops.dealloc_mw" }
        Bind as ibv_mw_bind {
            wr_id, send_flags, mr as "bind_info.mr", addr as "bind_info.addr",
            length as "bind_info.length", mw_access_flags as "bind_info.mw_access_flags"
        }
    };
    let sizes = sizes!(ibv_port_attr, ibv_qp_init_attr, ibv_qp_attr, ibv_sge, ibv_send_wr, ibv_wc);
    let constants = constants! {
        IBV_PORT_ACTIVE IBV_LINK_LAYER_ETHERNET IBV_QPT_RC IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS
        IBV_WR_SEND IBV_WC_SUCCESS IBV_MW_TYPE_1
    };
    assert!(header_agrees(offsets.into_iter().chain(sizes).chain(constants), Stdio::inherit()));

    let misplaced = offsets! { ibv_sge as ibv_mr { lkey } };
    assert!(!header_agrees(misplaced, Stdio::null()), "the control must be refused");
}
