//! What `doctor` found, as text or JSON.

use std::fmt;

use indicatif::HumanBytes;
use serde::Serialize;

use super::checks::Check;
use super::limits::Limits;
use super::peers::Peers;
use super::witness::Verdict;
use crate::memlock::Memlock;
use crate::transfer::verbs::Port;

#[derive(Serialize)]
pub struct Report {
    pub kernel: String,
    pub glibc: Option<String>,
    pub peers: Peers,
    pub memlock: Memlock,
    pub limits: Limits,
    pub backends: Vec<BackendCheck>,
    pub rdma_ports: Vec<Port>,
    pub monitor: &'static str,
    pub monitor_reason: String,
    pub replacements: Vec<Replacement>,
    pub checks: Vec<Check>,
    pub advice: Vec<String>,
}

#[derive(Serialize)]
pub struct BackendCheck {
    pub name: &'static str,
    pub works: bool,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Replacement {
    pub operation: &'static str,
    pub verdict: Verdict,
    pub error: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size =
            |bytes: Option<u64>| bytes.map_or("unlimited".into(), |it| HumanBytes(it).to_string());
        let Limits { max_bytes, max_bytes_origin, cgroup_bytes, mappings, max_mappings } =
            &self.limits;
        writeln!(f, "kernel   {}", self.kernel)?;
        writeln!(f, "glibc    {}", self.glibc.as_deref().unwrap_or("not dynamically linked"))?;
        writeln!(f, "memlock  {}", self.memlock)?;
        writeln!(f, "cgroup   {}", size(*cgroup_bytes))?;
        writeln!(f, "budget   max_bytes is {} ({max_bytes_origin})", size(*max_bytes))?;
        if let Some((count, limit)) = mappings.zip(*max_mappings) {
            writeln!(f, "mappings {count} of {limit} (vm.max_map_count)")?;
        }
        let verdict =
            match (self.peers.patched_functions.is_empty(), self.monitor.starts_with("hooks")) {
                (false, true) => "; pincache's hooks still work",
                _ => "",
            };
        writeln!(f, "peers    {}{verdict}", self.peers)?;
        writeln!(f, "monitor  {} ({})", self.monitor, self.monitor_reason)?;

        writeln!(f, "\nBackends")?;
        for BackendCheck { name, error, .. } in &self.backends {
            match error {
                None => writeln!(f, "  {name:10}works")?,
                Some(error) => writeln!(f, "  {name:10}does not work: {error}")?,
            }
        }

        if !self.rdma_ports.is_empty() {
            writeln!(f, "\nRDMA devices")?;
            self.rdma_ports.iter().try_for_each(|port| writeln!(f, "  {port}"))?;
        }

        writeln!(f, "\nWays of replacing cached pages")?;
        for Replacement { operation, verdict, error } in &self.replacements {
            match error {
                None => writeln!(f, "  {operation:26}{verdict}")?,
                Some(error) => writeln!(f, "  {operation:26}{verdict}: {error}")?,
            }
        }

        writeln!(f, "\nOther things that programs do")?;
        for Check { title, detail, .. } in &self.checks {
            writeln!(f, "  {title:26}{detail}")?;
        }

        writeln!(
            f,
            "\n{}",
            if self.advice.is_empty() { "Nothing needs changing." } else { "What to change" }
        )?;
        self.advice.iter().try_for_each(|advice| writeln!(f, "  - {advice}"))
    }
}
