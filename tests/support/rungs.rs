//! Brings a process to a chosen rung of the monitor ladder.

use pincache::{Builder, Cache, Monitor, Rung};

pub use super::userfaultfd::{
    counts_events, open_userfaultfd, userfaultfd_suffices, watch_with_own_userfaultfd,
};
use super::{Backend, Child, TestCache, knob, required, seccomp, skip};

/// The rungs on which the library watches memory itself.
pub const WATCHING: [Rung; 3] = [Rung::HooksAndUserfaultfd, Rung::Userfaultfd, Rung::Hooks];
/// The rungs that also see system calls which bypass libc.
pub const WITH_USERFAULTFD: [Rung; 2] = [Rung::HooksAndUserfaultfd, Rung::Userfaultfd];
pub const WITH_HOOKS: [Rung; 2] = [Rung::HooksAndUserfaultfd, Rung::Hooks];

/// Proof that this process is set up for a rung.
#[derive(Clone, Copy)]
pub struct Stage {
    pub rung: Rung,
}

/// Runs `body` once for each rung, each time in a new process.
pub fn on_rungs(rungs: &[Rung], body: impl Fn(Stage)) {
    for &rung in rungs {
        Child::new(rung).run(|| Stage::reach(rung).into_iter().for_each(&body));
    }
}

/// Runs `body` in a new process with nothing blocked.
pub fn on_top_rung(body: impl Fn(Stage)) {
    on_rungs(&[Rung::HooksAndUserfaultfd], body);
}

impl Stage {
    /// It needs no setting up.
    pub const EXTERNAL: Self = Self { rung: Rung::External };

    /// Blocks whatever `auto` would prefer to `rung`. `None` means that the test is skipped.
    pub fn reach(rung: Rung) -> Option<Self> {
        let rung = match (rung, knob("NO_HOOKS", false)) {
            (Rung::HooksAndUserfaultfd, true) => Rung::Userfaultfd,
            (Rung::Hooks, true) => {
                skip("PINTEST_NO_HOOKS is set");
                return None;
            }
            _ => rung,
        };
        let userfaultfd = open_userfaultfd();
        if WITH_USERFAULTFD.contains(&rung) {
            required("userfaultfd", userfaultfd)?;
        } else if rung != Rung::External && userfaultfd.is_ok() {
            seccomp::block_userfaultfd()?;
        }
        if rung == Rung::Userfaultfd {
            userfaultfd_suffices()?;
        }
        if matches!(rung, Rung::Userfaultfd | Rung::Unwatched) {
            seccomp::block_patching()?;
        }
        Some(Self { rung })
    }

    pub fn has_userfaultfd(self) -> bool {
        WITH_USERFAULTFD.contains(&self.rung)
    }

    /// Whether userfaultfd can stand in for the hooks: as a rung, or for memory that was mapped inline.
    pub fn trusts_userfaultfd(self) -> bool {
        self.has_userfaultfd() && counts_events()
    }

    pub fn has_hooks(self) -> bool {
        WITH_HOOKS.contains(&self.rung)
    }

    /// A cache with default settings, on real pins where there are any.
    #[track_caller]
    pub fn cache(self) -> TestCache {
        self.build(Cache::builder(), Backend::pinning_if_possible())
    }

    /// A cache with default settings on real pins. `None` means that the test is skipped.
    #[track_caller]
    pub fn pinning_cache(self) -> Option<TestCache> {
        Some(self.build(Cache::builder(), Backend::pinning()?))
    }

    #[track_caller]
    pub fn build(self, builder: Builder, backend: Backend) -> TestCache {
        let builder = match self.rung {
            Rung::External => builder.monitor(Monitor::External),
            _ => builder,
        };
        let cache = builder.build(backend).unwrap();
        assert_eq!(cache.rung(), self.rung, "{}", cache.rung_reason());
        cache
    }
}
