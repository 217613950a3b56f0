//! Runs the `pincache` program as a user would.

mod advise;
mod doctor;
mod doctor_process;
mod doctor_settings;
mod program;
mod traces;
mod transfer;
mod workloads;
