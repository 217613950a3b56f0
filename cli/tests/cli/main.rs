//! Runs the `pincache` program as a user would.

mod doctor;
mod program;
mod transfer;
