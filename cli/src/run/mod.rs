//! `pincache run`: starts an unchanged program on pincache.

mod environment;
mod exec;
mod installation;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use nix::unistd::{AccessFlags, access};
use pincache::{Cache, Monitor, Setting};

use self::environment::Environment;
use self::installation::Installation;
use crate::doctor::NoPins;
use crate::settings;

pub use self::environment::VARIABLES;

#[derive(Args)]
#[command(
    override_usage = "pincache run [OPTIONS] -- PROGRAM...\n       pincache run [OPTIONS] --print-env"
)]
pub struct Options {
    /// At exit, print a line for each layer that was reached, or why none was
    #[arg(long)]
    print_stats: bool,
    /// Record each process's requests for `pincache advise`, in FILE.HOST.PID [default: pincache.trace]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "pincache.trace")]
    trace: Option<PathBuf>,
    /// Also cache verbs regions with remote rights, whose keys then outlive ibv_dereg_mr
    #[arg(long)]
    cache_remote: bool,
    /// Leave these stacks as they are; verbs includes ucx
    #[arg(long, value_name = "STACKS", value_delimiter = ',', ignore_case = true)]
    without: Vec<Stack>,
    /// Print the environment as commands for a POSIX shell, and start nothing
    #[arg(long, conflicts_with = "command")]
    print_env: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present = "print_env")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Stack {
    Verbs,
    Libfabric,
    Ucx,
    Openmpi,
}

impl Options {
    fn uses(&self, stack: Stack) -> bool {
        // With its own cache off and none of ours, UCX would register for each message.
        !self.without.contains(&stack) && (stack != Stack::Ucx || self.uses(Stack::Verbs))
    }
}

/// Returns only if it has not become the program.
pub fn run(options: &Options, json: bool) -> Result<ExitCode> {
    ensure!(options.print_env || !json, "run takes --json only with --print-env");
    let environment = environment_for(options).inspect_err(|_| {
        if options.print_env && !json {
            // `eval "$(...)"` has the status of what it reads, and not ours.
            let _ = crate::print(&"false\n", false);
        }
    })?;
    let Some((program, arguments)) = options.command.split_first() else {
        crate::print(&environment, json)?;
        return Ok(ExitCode::SUCCESS);
    };
    Ok(exec::become_program(program, arguments, &environment.for_this_process()))
}

fn environment_for(options: &Options) -> Result<Environment> {
    check_settings()?;
    let is_program = |file: &&Path| file.is_file() && access(*file, AccessFlags::X_OK).is_ok();
    if let Some(program) = options.trace.as_deref().filter(is_program) {
        bail!("--trace has taken the program {} for its FILE: put -- before it", program.display());
    }
    let trace = options.trace.as_deref().map(settings::trace_stem).transpose()?;
    let environment = Environment::new(options, &Installation::find()?, trace);
    if options.print_env {
        environment.check_printable()?;
    }
    Ok(environment)
}

/// Inside the program a bad variable could only turn the caches off, and silently.
fn check_settings() -> Result<()> {
    for Setting { name, .. } in Setting::all() {
        if let Some(value) = settings::given(name) {
            Cache::builder().set(name, &value).with_context(|| settings::variable(name))?;
        }
    }
    settings::check_trace()?;
    let mut builder = Cache::builder().monitor(Monitor::External).print_stats(false).trace(None);
    // A process's first thread makes glibc take over a signal, which the program may have to inherit.
    if settings::given("reaper").is_none() {
        builder = builder.reaper(false);
    }
    Ok(builder.build(NoPins)?.close()?)
}
