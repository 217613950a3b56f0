//! Starts the program: as it is, as an ordinary user, or with a kernel facility blocked.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, process, ptr, thread};

use linux_raw_sys::general::UFFD_USER_MODE_ONLY;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Uid;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub enum Facility {
    IoUring,
    Userfaultfd,
    Namespaces,
}

impl Facility {
    fn system_call(self) -> libc::c_long {
        match self {
            Self::IoUring => libc::SYS_io_uring_setup,
            Self::Userfaultfd => libc::SYS_userfaultfd,
            Self::Namespaces => libc::SYS_unshare,
        }
    }

    /// Asks the kernel, not the program under test.
    fn is_available(self) -> bool {
        if let Self::Namespaces = self {
            return pincache("--version")
                .seeing(Path::new("/proc"), c"/proc")
                .command
                .output()
                .is_ok();
        }
        // Both calls refuse these arguments if they exist.
        const NO_SUCH_FLAG: usize = 1 << 30;
        let flags = NO_SUCH_FLAG | UFFD_USER_MODE_ONLY as usize;
        // SAFETY: the only pointer is null.
        unsafe { libc::syscall(self.system_call(), flags, 0usize) };
        matches!(io::Error::last_os_error().raw_os_error(), Some(libc::EINVAL | libc::EFAULT))
    }
}

/// Whether the test must stop for lack of one of `facilities`. In CI that is a failure.
pub fn skipped_without(facilities: &[Facility]) -> bool {
    let Some(missing) = facilities.iter().find(|facility| !facility.is_available()) else {
        return false;
    };
    assert!(
        env::var("CI").as_deref() != Ok("true"),
        "{missing:?} is blocked, and CI must not skip"
    );
    // Written directly, since the harness hides what a passing test prints.
    let _ = writeln!(
        io::stderr(),
        "skipped {}: {missing:?} is blocked",
        thread::current().name().unwrap_or("a test")
    );
    true
}

pub struct Program {
    command: Command,
    /// Run through its descriptor, since another user may have no way to its directory. Locked,
    /// since all of a user's processes share one memlock limit.
    _executable: Flock<File>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// The program with the arguments in `line`, and no settings from the environment.
pub fn pincache(line: &str) -> Program {
    let executable = File::open(env!("CARGO_BIN_EXE_pincache")).unwrap();
    let mut command = Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()));
    command.arg0("pincache").args(line.split_whitespace()).env_clear();
    Program { command, _executable: Flock::lock(executable, FlockArg::LockExclusive).unwrap() }
}

impl Program {
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn stdout(mut self, stdout: impl Into<Stdio>) -> Self {
        self.command.stdout(stdout);
        self
    }

    pub fn stderr(mut self, stderr: impl Into<Stdio>) -> Self {
        self.command.stderr(stderr);
        self
    }

    /// Runs without privileges, under a memlock limit of at most `memlock` bytes.
    pub fn ordinary_user(mut self, memlock: u64) -> Self {
        if Uid::effective().is_root() {
            // An id of our own, so that nothing else is charged to it.
            let id = 40_000 + process::id() % 20_000;
            self.command.uid(id).gid(id);
        }
        let limit = memlock.min(getrlimit(Resource::RLIMIT_MEMLOCK).unwrap().1);
        // SAFETY: setrlimit is async-signal-safe.
        unsafe {
            self.command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit)?))
        };
        self
    }

    /// Makes the facility's system call fail with EPERM, as a container's seccomp profile does.
    pub fn blocking(mut self, facility: Facility) -> Self {
        let rules = [(facility.system_call(), Vec::new())].into();
        let refuse = SeccompAction::Errno(libc::EPERM as u32);
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            refuse,
            env::consts::ARCH.try_into().unwrap(),
        );
        let filter: BpfProgram = filter.unwrap().try_into().unwrap();
        let apply =
            move || seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error());
        // SAFETY: applying a finished filter takes two system calls and no allocation.
        unsafe { self.command.pre_exec(apply) };
        self
    }

    /// Shows the program `stand_in` at `path`, in namespaces of its own, where it has no privileges.
    pub fn seeing(mut self, stand_in: &Path, path: &'static CStr) -> Self {
        let stand_in = CString::new(stand_in.as_os_str().as_bytes()).unwrap();
        // SAFETY: it makes two system calls, on strings that it owns.
        unsafe {
            self.command.pre_exec(move || {
                Errno::result(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS))?;
                let flags = libc::MS_BIND | libc::MS_REC;
                Errno::result(libc::mount(
                    stand_in.as_ptr(),
                    path.as_ptr(),
                    ptr::null(),
                    flags,
                    ptr::null(),
                ))?;
                Ok(())
            })
        };
        self
    }

    pub fn run(mut self) -> Outcome {
        let output = self.command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// The JSON report of a run that must end with `status`.
    #[track_caller]
    pub fn report(self, status: i32) -> Value {
        let mut outcome = self.arg("--json").run();
        // libibverbs, where it is installed, prints a warning of its own about a tiny memlock limit.
        if outcome.stderr.starts_with("libibverbs: Warning: RLIMIT_MEMLOCK") {
            outcome.stderr = outcome.stderr.lines().skip(2).collect();
        }
        assert_eq!(
            (outcome.status, outcome.stderr.as_str()),
            (Some(status), ""),
            "{}",
            outcome.stdout
        );
        serde_json::from_str(&outcome.stdout).unwrap()
    }

    /// Asserts that the program refuses to run, with a message that has all of `words`.
    #[track_caller]
    pub fn assert_refuses(self, words: &[&str]) {
        let outcome = self.run();
        assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(2), ""), "{outcome:?}");
        assert_mentions(&outcome.stderr, words);
    }
}

#[track_caller]
pub fn assert_mentions(text: &(impl ToString + ?Sized), words: &[&str]) {
    let text = text.to_string();
    for word in words {
        assert!(text.contains(word), "expected {word:?} in:\n{text}");
    }
}
