//! The public names of the monitors: the one that is asked for, and the one in force.

use std::fmt;

/// How a cache is to notice that pages were replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Monitor {
    /// The best [`Rung`] whose self-test passes in this process.
    #[default]
    Auto,
    /// Hooks in libc alone, which miss raw system calls but leave the mappings as they are.
    Hooks,
    /// userfaultfd alone, which patches nothing but costs system calls on each hit.
    Userfaultfd,
    /// Nothing: the program calls [`Cache::invalidate`](crate::Cache::invalidate) itself, and any kind
    /// of memory is cached.
    External,
    /// The top rung, or else an error.
    HooksAndUserfaultfd,
    /// Nothing is patched or watched, and so no host memory is cached.
    Unwatched,
}

impl fmt::Display for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Hooks => "hooks",
            Self::Userfaultfd => "userfaultfd",
            Self::External => "external",
            Self::HooksAndUserfaultfd => "hooks+userfaultfd",
            Self::Unwatched => "none",
        })
    }
}

/// How a cache does notice that pages were replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rung {
    /// Hooks see libc's calls at once, and the kernel reports the rest.
    HooksAndUserfaultfd,
    /// The kernel reports all but `shmdt`, `SHM_REMAP`, guard pages and `remap_file_pages`. A hit costs
    /// two system calls.
    Userfaultfd,
    /// Hooks see libc's calls, and nothing sees raw system calls.
    Hooks,
    /// Nothing works, so host memory is registered anew for each request.
    Unwatched,
    /// The program reports.
    External,
}

impl Rung {
    /// `hooks+userfaultfd`, `userfaultfd`, `hooks`, `none` or `external`, as `Display` prints it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::HooksAndUserfaultfd => "hooks+userfaultfd",
            Self::Userfaultfd => "userfaultfd",
            Self::Hooks => "hooks",
            Self::Unwatched => "none",
            Self::External => "external",
        }
    }
}

impl fmt::Display for Rung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
