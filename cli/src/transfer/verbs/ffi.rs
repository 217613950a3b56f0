//! The part of `infiniband/verbs.h` that a transfer needs, under the header's names.
//! `layout.rs` checks each structure and constant against the header.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use libloading::Library;

/// A pointer to something that only libibverbs looks inside.
pub type Opaque = *mut c_void;

pub const IBV_PORT_ACTIVE: c_uint = 4;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_ACCESS_REMOTE_WRITE: c_uint = 2;
pub const IBV_QPT_RC: c_uint = 2;
pub const IBV_QPS_INIT: c_uint = 1;
pub const IBV_QPS_RTR: c_uint = 2;
pub const IBV_QPS_RTS: c_uint = 3;
pub const IBV_WR_RDMA_WRITE: c_uint = 0;
pub const IBV_WC_SUCCESS: c_uint = 0;

pub const IBV_QP_STATE: c_int = 1 << 0;
pub const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
pub const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub const IBV_QP_PORT: c_int = 1 << 5;
pub const IBV_QP_AV: c_int = 1 << 7;
pub const IBV_QP_PATH_MTU: c_int = 1 << 8;
pub const IBV_QP_TIMEOUT: c_int = 1 << 9;
pub const IBV_QP_RETRY_CNT: c_int = 1 << 10;
pub const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub const IBV_QP_RQ_PSN: c_int = 1 << 12;
pub const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub const IBV_QP_DEST_QPN: c_int = 1 << 20;

// Only libibverbs allocates the next three, so they stop at the last field in use.

#[repr(C)]
pub struct ibv_context {
    _before_poll_cq: [usize; 12],
    pub poll_cq: unsafe extern "C" fn(Opaque, c_int, *mut ibv_wc) -> c_int,
    _before_post_send: [usize; 13],
    pub post_send:
        unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
}

#[repr(C)]
pub struct ibv_mr {
    _pointers: [usize; 4],
    _handle: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct ibv_qp {
    _pointers: [usize; 6],
    _handle: u32,
    pub qp_num: u32,
}

// The rest are whole. Pointers are held as integers, so that `Default` gives the zeros that verbs expects.

#[repr(C)]
#[derive(Default, Clone, Copy)]
pub struct ibv_port_attr {
    pub state: c_uint,
    _max_mtu: c_uint,
    pub active_mtu: c_uint,
    pub gid_tbl_len: c_int,
    _before_lid: [u16; 9],
    pub lid: u16,
    _before_link_layer: [u8; 10],
    pub link_layer: u8,
    /// The structure grows with new releases.
    _room: [u32; 16],
}

#[repr(C, align(8))]
#[derive(Default, Clone, Copy)]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

#[repr(C)]
#[derive(Default, Clone, Copy)]
pub struct ibv_global_route {
    pub dgid: ibv_gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[repr(C)]
#[derive(Default, Clone, Copy)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_qp_cap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_qp_init_attr {
    pub qp_context: usize,
    pub send_cq: usize,
    pub recv_cq: usize,
    pub srq: usize,
    pub cap: ibv_qp_cap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_qp_attr {
    pub qp_state: c_uint,
    pub cur_qp_state: c_uint,
    pub path_mtu: c_uint,
    pub path_mig_state: c_uint,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: c_uint,
    pub cap: ibv_qp_cap,
    pub ah_attr: ibv_ah_attr,
    pub alt_ah_attr: ibv_ah_attr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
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
    pub next: usize,
    pub sg_list: usize,
    pub num_sge: c_int,
    pub opcode: c_uint,
    pub send_flags: c_uint,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    pub other_operations: [u64; 9],
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_wc {
    _wr_id: u64,
    pub status: c_uint,
    _rest: [u32; 9],
}

/// Declares the functions once, for both the table and its loader.
macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: Library,
        }

        fn load() -> Result<Functions, libloading::Error> {
            // SAFETY: libibverbs is safe to load at any time, and the types are those of its header.
            unsafe {
                let library = Library::new("libibverbs.so.1")?;
                Ok(Functions { $($name: *library.get(stringify!($name).as_bytes())?,)* _library: library })
            }
        }
    };
}

functions! {
    fn ibv_get_device_list(*mut c_int) -> *mut Opaque;
    fn ibv_free_device_list(*mut Opaque);
    fn ibv_get_device_name(Opaque) -> *const c_char;
    fn ibv_open_device(Opaque) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_port_state_str(c_uint) -> *const c_char;
    fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> Opaque;
    fn ibv_reg_mr(Opaque, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, Opaque, Opaque, c_int) -> Opaque;
    fn ibv_destroy_cq(Opaque) -> c_int;
    fn ibv_create_qp(Opaque, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_wc_status_str(c_uint) -> *const c_char;
}

pub fn functions() -> Result<&'static Functions> {
    static LOADED: OnceLock<Result<Functions, libloading::Error>> = OnceLock::new();
    LOADED.get_or_init(load).as_ref().map_err(|error| anyhow!("cannot load libibverbs: {error}"))
}

/// Checks the result of a call that returns an errno value.
pub fn check(errno: c_int) -> io::Result<()> {
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
}

/// Checks the result of a call that returns null and sets errno.
pub fn created<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

/// An object of libibverbs that is destroyed on drop.
pub struct Owned<T> {
    object: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: any thread may use and destroy the objects of libibverbs, and several may use one at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` must be the result of the call that `destroy` undoes, and errno still be that call's.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { object: created(object)?, destroy })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.object
    }

    /// The fields declared above, none of which changes after the object is made.
    pub fn fields(&self) -> &T {
        // SAFETY: the object is not null, and lives until `self` is dropped.
        unsafe { &*self.object }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { (self.destroy)(self.object) };
    }
}
