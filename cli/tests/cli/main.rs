//! Runs the `pincache` program as a user would.

mod doctor;
mod doctor_process;
mod doctor_settings;
mod program;
mod transfer;
