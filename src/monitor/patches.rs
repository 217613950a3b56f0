//! What the monitors need to know of libc's code.

use super::fast_path::PatchCanary;

/// The state of the hooks' patches. Async-signal-safe.
pub trait Patches {
    /// Whether no other library has patched a function that we hook.
    fn hooks_are_intact(&self) -> bool;

    /// The two hooked functions that each hit checks.
    fn canaries(&self) -> [PatchCanary; 2] {
        [PatchCanary::none(); 2]
    }
}
