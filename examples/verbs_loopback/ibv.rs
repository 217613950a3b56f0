//! Just enough of libibverbs for a loopback queue pair. Nothing here concerns the cache: a real program
//! would use bindings instead. `tests/verbs_device.rs` checks the structures against the header.
#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::net::Ipv6Addr;
use std::sync::{Arc, OnceLock};
use std::{io, ptr, slice};

use libloading::Library;
use pincache::Region;

/// A pointer to something that only libibverbs looks inside.
type Opaque = *mut c_void;

/// An open device, and a protection domain on it.
pub struct Domain {
    pub pd: Opaque,
    pub context: *mut ibv_context,
    /// From the port to itself.
    path: ibv_ah_attr,
    mtu: c_uint,
    calls: &'static Calls,
}

// SAFETY: any thread may use and destroy the objects of libibverbs, and several may use one at once.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// On the first active port, if there is one. Without libibverbs there is none.
    pub fn open() -> io::Result<Option<Self>> {
        static CALLS: OnceLock<Option<Calls>> = OnceLock::new();
        let Some(calls) = CALLS.get_or_init(|| Calls::load().ok()) else { return Ok(None) };
        let mut count = 0;
        // SAFETY: the list holds `count` devices until it is freed, and an open context outlives it.
        unsafe {
            let list = (calls.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return Ok(None); // The kernel has no RDMA support.
            }
            let devices = slice::from_raw_parts(list, count as usize);
            let found = devices.iter().find_map(|&it| Self::on_device(calls, it).transpose());
            (calls.ibv_free_device_list)(list);
            found.transpose()
        }
    }

    /// # Safety
    /// `device` is from a list that has not been freed.
    unsafe fn on_device(calls: &'static Calls, device: Opaque) -> io::Result<Option<Self>> {
        // SAFETY: the caller's promise.
        let context = created("ibv_open_device", unsafe { (calls.ibv_open_device)(device) })?;
        let mut domain =
            Self { pd: ptr::null_mut(), context, path: Default::default(), mtu: 0, calls };
        let mut ports = (1..=u8::MAX).map_while(|number| {
            let mut port = ibv_port_attr::default();
            // SAFETY: the context is open, and the structure is large enough.
            (unsafe { (calls.ibv_query_port)(context, number, &mut port) } == 0)
                .then_some((number, port))
        });
        let Some((port_num, port)) = ports.find(|(_, port)| port.state == IBV_PORT_ACTIVE) else {
            return Ok(None);
        };
        domain.mtu = port.active_mtu;
        domain.path = ibv_ah_attr { port_num, dlid: port.lid, ..Default::default() };
        if port.link_layer == IBV_LINK_LAYER_ETHERNET {
            let route = domain.own_route(port_num, port.gid_tbl_len);
            domain.path.grh = route.ok_or_else(|| io::Error::other("the port has no address"))?;
            domain.path.is_global = 1;
        }
        // SAFETY: the context is open.
        domain.pd = created("ibv_alloc_pd", unsafe { (calls.ibv_alloc_pd)(context) })?;
        Ok(Some(domain))
    }

    /// Prefers an IPv4 address, since Soft-RoCE lists a link-local one that it may not reach.
    fn own_route(&self, port: u8, addresses: c_int) -> Option<ibv_global_route> {
        let routes = (0..addresses).zip(0..=u8::MAX).filter_map(|(index, sgid_index)| {
            let mut route = ibv_global_route { sgid_index, hop_limit: 1, ..Default::default() };
            // SAFETY: the context is open, and the call writes 16 bytes.
            let result =
                unsafe { (self.calls.ibv_query_gid)(self.context, port, index, &mut route.dgid) };
            (result == 0 && route.dgid != [0; 16]).then_some(route)
        });
        routes.max_by_key(|route| Ipv6Addr::from(route.dgid).to_ipv4_mapped().is_some())
    }

    fn operations(&self) -> &ibv_context {
        // SAFETY: the context is open, and these fields never change.
        unsafe { &*self.context }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain has kept it alive, and so has gone.
        unsafe {
            if !self.pd.is_null() {
                (self.calls.ibv_dealloc_pd)(self.pd);
            }
            (self.calls.ibv_close_device)(self.context);
        }
    }
}

/// A reliable queue pair that is its own peer, with one completion queue.
pub struct Loopback {
    pub qp: *mut ibv_qp,
    cq: Opaque,
    domain: Arc<Domain>,
}

impl Loopback {
    /// With room for `depth` sends and as many receives. Every request yields a completion.
    pub fn connect(domain: Arc<Domain>, depth: u32) -> io::Result<Self> {
        let (calls, null) = (domain.calls, ptr::null_mut());
        // SAFETY: the context is open.
        let cq =
            unsafe { (calls.ibv_create_cq)(domain.context, 2 * depth as c_int, null, null, 0) };
        let mut this = Self { qp: null.cast(), cq: created("ibv_create_cq", cq)?, domain };
        let mut shape = ibv_qp_init_attr {
            send_cq: cq as usize,
            recv_cq: cq as usize,
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            qp_type: IBV_QPT_RC,
            sq_sig_all: 1,
            ..Default::default()
        };
        // SAFETY: the domain and the queue outlive the queue pair.
        let qp = unsafe { (calls.ibv_create_qp)(this.domain.pd, &mut shape) };
        this.qp = created("ibv_create_qp", qp)?;

        // Each step reads only the attributes that its mask names.
        let mut attributes = ibv_qp_attr {
            port_num: this.domain.path.port_num,
            ah_attr: this.domain.path,
            path_mtu: this.domain.mtu,
            // SAFETY: the queue pair is live.
            dest_qp_num: unsafe { (*qp).qp_num },
            timeout: 20, // About four seconds, which an emulated machine can need.
            retry_cnt: 7,
            rnr_retry: 6, // 7 would mean for ever.
            ..Default::default()
        };
        for (state, mask) in [(IBV_QPS_INIT, TO_INIT), (IBV_QPS_RTR, TO_RTR), (IBV_QPS_RTS, TO_RTS)]
        {
            attributes.qp_state = state;
            // SAFETY: the queue pair is live.
            check("ibv_modify_qp", unsafe { (calls.ibv_modify_qp)(qp, &mut attributes, mask) })?;
        }
        Ok(this)
    }

    /// # Safety
    /// `buffer` must be left alone until the request completes or the queue pair is dropped.
    pub unsafe fn post_receive(&self, wr_id: u64, buffer: Region, lkey: u32) -> io::Result<()> {
        let post = self.domain.operations().post_recv;
        // SAFETY: the caller's promise.
        check("ibv_post_recv", unsafe { self.post(post, wr_id, buffer, lkey) })
    }

    /// # Safety
    /// As for [`post_receive`](Self::post_receive).
    pub unsafe fn post_send(&self, wr_id: u64, buffer: Region, lkey: u32) -> io::Result<()> {
        let post = self.domain.operations().post_send;
        // SAFETY: the caller's promise.
        check("ibv_post_send", unsafe { self.post(post, wr_id, buffer, lkey) })
    }

    /// # Safety
    /// As for [`post_receive`](Self::post_receive).
    unsafe fn post(&self, post: Post, wr_id: u64, buffer: Region, lkey: u32) -> c_int {
        let Ok(length) = buffer.len().try_into() else { return libc::EMSGSIZE };
        let piece = ibv_sge { addr: buffer.addr() as u64, length, lkey };
        let mut request = ibv_send_wr {
            wr_id,
            sg_list: &raw const piece as usize,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            ..Default::default()
        };
        // SAFETY: the caller's promise. The request itself is copied.
        unsafe { post(self.qp, &mut request, &mut ptr::null_mut()) }
    }

    /// The `wr_id` and the outcome of the next request that has completed, if any has.
    pub fn poll(&self) -> io::Result<Option<(u64, io::Result<()>)>> {
        let mut wc = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        match unsafe { (self.domain.operations().poll_cq)(self.cq, 1, &mut wc) } {
            0 => Ok(None),
            1 if wc.status == IBV_WC_SUCCESS => Ok(Some((wc.wr_id, Ok(())))),
            1 => {
                // SAFETY: it returns a static string for any value.
                let why =
                    unsafe { CStr::from_ptr((self.domain.calls.ibv_wc_status_str)(wc.status)) };
                let message = format!("a work request failed: {}", why.to_string_lossy());
                Ok(Some((wc.wr_id, Err(io::Error::other(message)))))
            }
            _ => Err(io::Error::other("cannot poll the completion queue")),
        }
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the queue pair goes before its completion queue.
        unsafe {
            if !self.qp.is_null() {
                (self.domain.calls.ibv_destroy_qp)(self.qp);
            }
            (self.domain.calls.ibv_destroy_cq)(self.cq);
        }
    }
}

/// For a call that returns an errno value.
fn check(call: &str, errno: c_int) -> io::Result<()> {
    match errno {
        0 => Ok(()),
        _ => Err(io::Error::other(format!("{call}: {}", io::Error::from_raw_os_error(errno)))),
    }
}

/// For a call that returns null and sets errno.
fn created<T>(call: &str, object: *mut T) -> io::Result<*mut T> {
    let error = io::Error::last_os_error();
    if object.is_null() { Err(io::Error::other(format!("{call}: {error}"))) } else { Ok(object) }
}

macro_rules! calls {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Calls {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: Library,
        }

        impl Calls {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: libibverbs is safe to load at any time, and the types are those of its header.
                unsafe {
                    let library = Library::new("libibverbs.so.1")?;
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* _library: library })
                }
            }
        }
    };
}

calls! {
    fn ibv_get_device_list(*mut c_int) -> *mut Opaque;
    fn ibv_free_device_list(*mut Opaque);
    fn ibv_open_device(Opaque) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut [u8; 16]) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> Opaque;
    fn ibv_dealloc_pd(Opaque) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, Opaque, Opaque, c_int) -> Opaque;
    fn ibv_destroy_cq(Opaque) -> c_int;
    fn ibv_create_qp(Opaque, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_wc_status_str(c_uint) -> *const c_char;
}

pub const IBV_PORT_ACTIVE: c_uint = 4;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_QPT_RC: c_uint = 2;
pub const IBV_QPS_INIT: c_uint = 1;
pub const IBV_QPS_RTR: c_uint = 2;
pub const IBV_QPS_RTS: c_uint = 3;
pub const IBV_WR_SEND: c_uint = 2;
pub const IBV_WC_SUCCESS: c_uint = 0;

// The `IBV_QP_` bits that each step must name.
/// `STATE`, `ACCESS_FLAGS`, `PKEY_INDEX` and `PORT`.
const TO_INIT: c_int = 1 | 1 << 3 | 1 << 4 | 1 << 5;
/// `STATE`, `AV`, `PATH_MTU`, `RQ_PSN`, `MIN_RNR_TIMER`, `MAX_DEST_RD_ATOMIC` and `DEST_QPN`.
const TO_RTR: c_int = 1 | 1 << 7 | 1 << 8 | 1 << 12 | 1 << 15 | 1 << 17 | 1 << 20;
/// `STATE`, `TIMEOUT`, `RETRY_CNT`, `RNR_RETRY`, `MAX_QP_RD_ATOMIC` and `SQ_PSN`.
const TO_RTS: c_int = 1 | 1 << 9 | 1 << 10 | 1 << 11 | 1 << 13 | 1 << 16;

// The header's structures, with the fields that are not used left unnamed. Pointers are held as
// integers, so that `Default` gives the zeros that verbs expects.

/// An `ibv_recv_wr` is the start of an `ibv_send_wr`, so one type serves for both calls.
type Post = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

#[repr(C)]
pub struct ibv_context {
    _a: [usize; 12],
    pub poll_cq: unsafe extern "C" fn(Opaque, c_int, *mut ibv_wc) -> c_int,
    _b: [usize; 13],
    pub post_send: Post,
    pub post_recv: Post,
}

#[repr(C)]
pub struct ibv_qp {
    _a: [usize; 6],
    _b: u32,
    pub qp_num: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_port_attr {
    pub state: c_uint,
    _a: c_uint,
    pub active_mtu: c_uint,
    pub gid_tbl_len: c_int,
    _b: [u16; 9],
    pub lid: u16,
    _c: [u8; 10],
    pub link_layer: u8,
    _d: [u32; 16],
}

#[repr(C, align(8))]
#[derive(Default, Clone, Copy)]
pub struct ibv_global_route {
    pub dgid: [u8; 16],
    _a: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    _b: [u8; 2],
}

#[repr(C)]
#[derive(Default, Clone, Copy)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    _a: [u8; 3],
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_qp_init_attr {
    _a: usize,
    pub send_cq: usize,
    pub recv_cq: usize,
    _b: usize,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    _c: u32,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_qp_attr {
    pub qp_state: c_uint,
    _a: c_uint,
    pub path_mtu: c_uint,
    _b: [u32; 4],
    pub dest_qp_num: u32,
    _c: [u32; 6],
    pub ah_attr: ibv_ah_attr,
    _d: ibv_ah_attr,
    _e: [u8; 9],
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    _f: [u32; 2],
}

#[repr(C)]
pub struct ibv_sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_send_wr {
    pub wr_id: u64,
    _a: usize,
    pub sg_list: usize,
    pub num_sge: c_int,
    pub opcode: c_uint,
    _b: [u64; 12],
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_wc {
    pub wr_id: u64,
    pub status: c_uint,
    _a: [u32; 9],
}
