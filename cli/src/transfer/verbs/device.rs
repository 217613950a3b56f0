//! Finds the RDMA ports of this machine, and opens one.

use std::ffi::{CStr, c_char};
use std::net::Ipv6Addr;
use std::sync::OnceLock;
use std::{fmt, io, slice};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::ffi::*;

/// A line of `doctor`'s list.
#[derive(Serialize)]
pub struct Port {
    pub device: String,
    /// The three are absent when the device cannot be opened.
    pub port: Option<u8>,
    pub link_layer: Option<&'static str>,
    pub state: Option<String>,
    pub error: Option<String>,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:9} ", self.device)?;
        match (self.port, self.link_layer, &self.state) {
            (Some(port), Some(link_layer), Some(state)) => {
                write!(f, "port {port}, {link_layer}, {state}")
            }
            _ => write!(f, "cannot be opened: {}", self.error.as_deref().unwrap_or_default()),
        }
    }
}

/// Every port of every device. Without libibverbs there are none.
pub fn ports() -> Vec<Port> {
    let Ok(verbs) = functions() else {
        return Vec::new();
    };
    let mut ports = Vec::new();
    for (device, context) in open_devices(verbs) {
        match context {
            Ok(context) => {
                ports.extend(query_ports(verbs, &context).map(|(number, attributes)| Port {
                    device: device.clone(),
                    port: Some(number),
                    link_layer: Some(if is_ethernet(&attributes) {
                        "Ethernet"
                    } else {
                        "InfiniBand"
                    }),
                    // SAFETY: it returns a static string for any value.
                    state: Some(unsafe { text((verbs.ibv_port_state_str)(attributes.state)) }),
                    error: None,
                }))
            }
            Err(error) => {
                let error = Some(error.to_string());
                ports.push(Port { device, port: None, link_layer: None, state: None, error });
            }
        }
    }
    ports
}

/// A protection domain on an active port.
pub struct Domain {
    pub(super) verbs: &'static Functions,
    pub(super) context: Owned<ibv_context>,
    pub(super) pd: Opaque,
    /// The path from the port to itself.
    pub(super) path: ibv_ah_attr,
    pub(super) mtu: u32,
}

// SAFETY: libibverbs allows any thread to use a protection domain, and several at once.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// The one domain of this process, which is never freed and so outlives every cache. The first call
    /// opens it, on the first active port of `device` or of any device.
    pub fn shared(device: Option<&str>) -> Result<&'static Self> {
        static SHARED: OnceLock<Domain> = OnceLock::new();
        if let Some(domain) = SHARED.get() {
            return Ok(domain);
        }
        let domain = Self::open(device)?;
        Ok(SHARED.get_or_init(|| domain))
    }

    fn open(wanted: Option<&str>) -> Result<Self> {
        let verbs = functions()?;
        let mut problems = Vec::new();
        for (name, context) in open_devices(verbs) {
            if wanted.is_none_or(|wanted| wanted == name) {
                match context
                    .context("cannot be opened")
                    .and_then(|context| Self::on_device(verbs, context))
                {
                    Ok(domain) => return Ok(domain),
                    Err(error) => problems.push(format!("{name} {error:#}")),
                }
            }
        }
        match wanted {
            _ if !problems.is_empty() => bail!("{}", problems.join("; ")),
            Some(name) => {
                bail!("there is no RDMA device called {name}; `pincache doctor` lists them")
            }
            None => bail!("there is no RDMA device"),
        }
    }

    fn on_device(verbs: &'static Functions, context: Owned<ibv_context>) -> Result<Self> {
        let (port_num, port) = query_ports(verbs, &context)
            .find(|(_, port)| port.state == IBV_PORT_ACTIVE)
            .context("has no active port")?;
        let mut path = ibv_ah_attr { port_num, dlid: port.lid, ..Default::default() };
        if is_ethernet(&port) {
            path.is_global = 1;
            path.grh = own_route(verbs, &context, port_num, &port).context("has no address")?;
        }
        // SAFETY: the context is open.
        let pd = created(unsafe { (verbs.ibv_alloc_pd)(context.as_ptr()) })
            .context("refuses a protection domain")?;
        Ok(Self { verbs, context, pd, path, mtu: port.active_mtu })
    }
}

fn open_devices(verbs: &Functions) -> Vec<(String, io::Result<Owned<ibv_context>>)> {
    let mut count = 0;
    // SAFETY: the list holds `count` devices until it is freed, and an open context outlives it.
    unsafe {
        // Null means that the kernel has no RDMA support.
        let list = (verbs.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let open = |&device| {
            let name = text((verbs.ibv_get_device_name)(device));
            (name, Owned::new((verbs.ibv_open_device)(device), verbs.ibv_close_device))
        };
        let devices = slice::from_raw_parts(list, count as usize).iter().map(open).collect();
        (verbs.ibv_free_device_list)(list);
        devices
    }
}

/// Ports are numbered from 1, and the first that does not exist is refused.
fn query_ports(
    verbs: &Functions,
    context: &Owned<ibv_context>,
) -> impl Iterator<Item = (u8, ibv_port_attr)> {
    (1..=u8::MAX).map_while(|number| {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is open, and the structure is large enough.
        let result = unsafe { (verbs.ibv_query_port)(context.as_ptr(), number, &mut attributes) };
        (result == 0).then_some((number, attributes))
    })
}

fn is_ethernet(port: &ibv_port_attr) -> bool {
    port.link_layer == IBV_LINK_LAYER_ETHERNET
}

/// Prefers an IPv4 address, since Soft-RoCE lists a link-local one that it may not be able to reach.
fn own_route(
    verbs: &Functions,
    context: &Owned<ibv_context>,
    port_num: u8,
    port: &ibv_port_attr,
) -> Option<ibv_global_route> {
    let routes = (0..port.gid_tbl_len).zip(0..=u8::MAX).filter_map(|(index, sgid_index)| {
        let mut dgid = ibv_gid::default();
        // SAFETY: the context is open.
        let result = unsafe { (verbs.ibv_query_gid)(context.as_ptr(), port_num, index, &mut dgid) };
        let route = ibv_global_route { dgid, sgid_index, hop_limit: 1, ..Default::default() };
        (result == 0 && dgid.raw != [0; 16]).then_some(route)
    });
    routes.max_by_key(|route| Ipv6Addr::from(route.dgid.raw).to_ipv4_mapped().is_some())
}

/// # Safety
/// `string` must point to a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
