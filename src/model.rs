//! The door through which the loom models reach the monitors. It exists only in their build.

pub use crate::monitor::kernel::{Event, Kernel, Kind, Mapping};
pub use crate::monitor::observer::{Fresh, Observer, Placement};

use crate::monitor::attachment::Attachment;
use crate::monitor::status::{HOOKS, Status, USERFAULTFD};
use crate::monitor::{External, Gate, Watch};
use crate::{Builder, Cache, Error, Monitor, Registrar, Rung};

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

pub(crate) fn process_gate() -> Result<Gate, Error> {
    Ok(Gate::of_process(leak(Status::alive())))
}

pub(crate) fn attach(_: Monitor, _: bool) -> Result<Box<dyn Watch>, Error> {
    Ok(Box::new(External(process_gate()?)))
}

/// A process on `kernel` in which both monitors work.
pub fn observer<K: Kernel>(kernel: K) -> &'static Observer<K> {
    let status = leak(Status::alive());
    status.set(HOOKS | USERFAULTFD);
    leak(Observer::new(kernel, status))
}

/// A cache on `rung` of that process.
pub fn build<K: Kernel, R: Registrar>(
    builder: Builder,
    registrar: R,
    observer: &'static Observer<K>,
    rung: Rung,
) -> Cache<R> {
    let hooks = matches!(rung, Rung::HooksAndUserfaultfd | Rung::Hooks);
    let userfaultfd = matches!(rung, Rung::HooksAndUserfaultfd | Rung::Userfaultfd);
    let attachment = Attachment::new(observer, hooks, userfaultfd, false, String::new());
    builder
        .build_watched(registrar, |_, _| Ok(Box::new(attachment)))
        .expect("the settings are valid")
}

/// Takes holds on the request's entry as the key table does for a remote access.
#[cfg(feature = "key-table")]
pub fn accessor(request: &crate::Request<'_>) -> Accessor {
    let liveness = request.liveness();
    std::sync::Arc::new(move || Some(Box::new(liveness.hold()?)))
}

/// Gives a hold, unless the entry refuses accesses.
pub type Accessor = std::sync::Arc<dyn Fn() -> Option<Box<dyn Send>> + Send + Sync>;
