//! The command line of `pincache transfer`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use pincache::Monitor;

#[derive(Args)]
pub struct Options {
    /// The file to move; it is only read [default: generated data]
    pub file: Option<PathBuf>,
    /// Threads that move the file
    #[arg(short, long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: u16,
    /// Time for each column of the report, such as 2, 0.5, 300ms or 10min; each always moves the whole file
    #[arg(short, long, value_name = "TIME", default_value = "1.5s", value_parser = parse_duration)]
    #[arg(allow_negative_numbers = true)]
    pub duration: Duration,
    /// What pins the buffers
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Backend::Auto)]
    pub backend: Backend,
    /// The RDMA device for --backend verbs [default: the first with an active port]
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// auto, hooks, userfaultfd or external; nothing reports frees to external, so it must move wrong bytes
    /// [default: PINCACHE_MONITOR, or auto]
    #[arg(short, long)]
    pub monitor: Option<Monitor>,
    /// Read through the page cache, even where O_DIRECT works
    #[arg(long)]
    pub buffered: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    /// io_uring where it works, otherwise mlock
    Auto,
    /// io_uring fixed buffers
    #[value(name = "io_uring", alias = "io-uring")]
    IoUring,
    /// mlock, which has no key that could go stale
    Mlock,
    /// RDMA writes between two queue pairs on one port
    Verbs,
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration.ok_or("expected a time such as 2, 0.5, 300ms or 10min")
}
