//! What `doctor` found, as text or JSON.

use std::fmt;

use serde::Serialize;

use super::witness::Verdict;
use crate::memlock::Memlock;
use crate::transfer::verbs::Port;

#[derive(Serialize)]
pub struct Report {
    pub kernel: String,
    pub memlock: Memlock,
    pub backends: Vec<BackendCheck>,
    pub rdma_ports: Vec<Port>,
    pub monitor: &'static str,
    pub monitor_reason: String,
    pub replacements: Vec<Replacement>,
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
        writeln!(f, "kernel   {}", self.kernel)?;
        writeln!(f, "memlock  {}", self.memlock)?;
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

        writeln!(
            f,
            "\n{}",
            if self.advice.is_empty() { "Nothing needs changing." } else { "What to change" }
        )?;
        self.advice.iter().try_for_each(|advice| writeln!(f, "  - {advice}"))
    }
}
