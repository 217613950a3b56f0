//! The `pincache` program: shows the cache at work and what it can do here, and runs programs on it.

mod advise;
mod doctor;
mod memlock;
mod pages;
mod run;
mod settings;
mod transfer;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use pincache::{Builder, Cache, Monitor};
use serde::Serialize;

const WRONG_BYTES: u8 = 1;
/// The status that clap gives for bad usage, too.
const COULD_NOT_RUN: u8 = 2;

/// Try out the pincache memory-registration cache on this machine, or run a program on it
#[derive(Parser)]
#[command(name = "pincache", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Move a file through pinned buffers that are freed and reallocated, and check every byte
    Transfer(transfer::Options),
    /// Report what works for this machine and user, and what to change
    Doctor(doctor::Options),
    /// Start an unchanged verbs, libfabric, UCX or MPI program on pincache
    Run(run::Options),
    /// Replay traces under other limits, and recommend settings
    Advise(advise::Options),
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("pincache: {}", describe(&error));
        ExitCode::from(COULD_NOT_RUN)
    })
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    match &arguments.command {
        Command::Transfer(options) => {
            let report = transfer::run(options)?;
            print(&report, arguments.json)?;
            if report.wrong_bytes > 0 {
                return Ok(ExitCode::from(WRONG_BYTES));
            }
        }
        Command::Doctor(options) => print(&doctor::run(options)?, arguments.json)?,
        Command::Advise(options) => advise::run(options, arguments.json)?,
        Command::Run(options) => return run::run(options, arguments.json),
    }
    Ok(ExitCode::SUCCESS)
}

fn print(report: &(impl Display + Serialize), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot print the report"),
    }
}

/// An error and its causes on one line, leaving out causes that the message already quotes.
fn describe(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |line, cause| {
        if line.contains(&cause) { line } else { format!("{line}: {cause}") }
    })
}

/// A cache that takes its settings from the environment, but for a monitor named on the command line.
fn builder(monitor: Option<Monitor>) -> Builder {
    monitor.map_or_else(Cache::builder, |monitor| Cache::builder().monitor(monitor))
}
