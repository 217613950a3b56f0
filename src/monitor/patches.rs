//! What the monitors need to know of libc's code.

use super::fast_path::PatchCanary;

/// Which of libc's calls reach the hooks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// All of them.
    Complete,
    /// All but `brk`, which can replace only the heap's pages.
    AllButBrk,
    /// A call that can replace any page goes round them.
    Failed,
}

/// The state of the hooks' patches. The defaults are those of a libc that nobody patches.
pub trait Patches {
    /// Whether the hooked functions begin as they did at the last [`Self::prove`]. Whoever sees that
    /// also sees all that came before the proof. Async-signal-safe.
    fn is_as_proven(&self) -> bool {
        true
    }

    /// Puts back the patches that were undone, and tests each function whose code has changed.
    ///
    /// It runs other libraries' hooks, but itself neither allocates nor locks. Threads must take turns.
    fn prove(&self) -> Proof {
        Proof::Failed
    }

    /// The part of [`Self::is_as_proven`] that each hit checks.
    fn canary(&self) -> PatchCanary {
        PatchCanary::none()
    }
}
