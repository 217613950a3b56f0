//! What a cache tells the program of its own accord.

use std::ffi::{c_char, c_int, c_void};
use std::{io, ptr};

use pincache::Notice;

use crate::boundary::{Failure, Foreign, non_null, start_of, status, write_text};
use crate::config::pincache_config_t;
use crate::report::name_of;

/// The deregister callback failed, so the key may still work and the pages stay pinned.
pub const PINCACHE_NOTICE_DEREGISTRATION_FAILED: u32 = 1;
/// pincache_monitor() has a new answer.
pub const PINCACHE_NOTICE_MONITOR_CHANGED: u32 = 2;
/// The trace file takes no more. What it has stays readable.
pub const PINCACHE_NOTICE_TRACE_STOPPED: u32 = 3;

/// Something that deserves a line in the program's log. What does not apply is 0 or NULL. Only the library
/// fills one in, so later versions may add fields at the end.
#[repr(C)]
pub struct pincache_notice {
    /// One of PINCACHE_NOTICE_*. Later versions may add more.
    pub kind: u32,
    /// The negative errno of the callback or of the file.
    pub error: c_int,
    /// That line, with no newline.
    pub message: *const c_char,
    /// The range that is still registered.
    pub addr: *mut c_void,
    pub len: usize,
    /// The old and the new monitor, as pincache_monitor() names them.
    pub old_monitor: *const c_char,
    pub new_monitor: *const c_char,
}

pub type pincache_notice_t = pincache_notice;

/// Receives a notice, which is valid during the call.
pub type pincache_notice_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, notice: *const pincache_notice_t)>;

fn translate(notice: &Notice<'_>, message: *const c_char) -> pincache_notice {
    let errno = |error: &io::Error| -error.raw_os_error().unwrap_or(libc::EIO);
    let (addr, old_monitor, new_monitor) = (ptr::null_mut(), ptr::null(), ptr::null());
    let mut it =
        pincache_notice { kind: 0, error: 0, message, addr, len: 0, old_monitor, new_monitor };
    match *notice {
        Notice::DeregistrationFailed { region, error, .. } => {
            (it.kind, it.error) = (PINCACHE_NOTICE_DEREGISTRATION_FAILED, errno(error));
            (it.addr, it.len) = (start_of(region), region.len());
        }
        Notice::RungChanged { from, to, .. } => {
            it.kind = PINCACHE_NOTICE_MONITOR_CHANGED;
            (it.old_monitor, it.new_monitor) = (name_of(from), name_of(to));
        }
        Notice::TraceStopped { error, .. } => {
            (it.kind, it.error) = (PINCACHE_NOTICE_TRACE_STOPPED, errno(error));
        }
        _ => {}
    }
    it
}

/// Has the caches created from `config` call `notify` with each notice. `context` may be NULL.
///
/// It is a callback like the other two, and never runs inside free() or a hit. A change of monitor, or the
/// end of a trace, is told by the next miss or pincache_collect(), or by the reaper. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_config_on_notice(
    config: *mut pincache_config_t,
    notify: pincache_notice_fn,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses a configuration that is changing.
        let config = unsafe { non_null(config, "config")?.as_mut() };
        let (notify, context) = (notify.ok_or_else(|| Failure::null("notify"))?, Foreign(context));
        let handler = move |notice: &Notice<'_>| {
            // On the stack, since memory may be what has run out.
            let (mut message, Foreign(context)) = ([0; 768], { context });
            // SAFETY: the size is the array's. The caller vouched for the callback, and the notice and its
            // message outlive the call.
            unsafe {
                write_text(notice, message.as_mut_ptr(), message.len());
                notify(context, &translate(notice, message.as_ptr()));
            }
        };
        config.update(|builder| builder.on_notice(handler))
    })
}
