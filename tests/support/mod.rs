//! Helpers shared by the black-box tests.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `CI` | when `true`, a blocked kernel facility fails a test instead of skipping it | |
//! | `PINTEST_SCALE` | multiplies the length of the big loops, such as `0.01` in an emulator | 1 |
//! | `PINTEST_TIMEOUT` | seconds after which a child process counts as hung | 300 |
//! | `PINTEST_SEED` | seed of the randomised tests | 1 |
//! | `PINTEST_SANITIZED` | `true` when a sanitizer has replaced `malloc` | `false` |
//! | `PINTEST_NO_HOOKS` | `true` puts userfaultfd alone in place of the top rung | `false` |
//! | `PINTEST_NO_MREMAP` | `true` keeps the stress tests from resizing their buffers | `false` |
//! | `PINTEST_SOAK_SECONDS` | length of the soak | 4 |

// Each test binary uses a part of this module.
#![allow(dead_code, unused_imports)]

mod backend;
mod block;
mod child;
mod knobs;
mod memory;
pub mod process;
mod requests;
mod ring;
pub mod rungs;
pub mod seccomp;
mod userfaultfd;
mod waiting;

pub use backend::{Backend, Key, Ledger, Record};
pub use block::{Block, Source};
pub use child::{Child, isolated};
pub use knobs::{knob, required, scaled, seed, skip};
pub use memory::{Mapping, fill, inline_syscall, memfd, page_size, pages};
pub use requests::{Held, READ, Requests, TestCache};
pub use waiting::{Gate, block_on, eventually, in_parallel, under_load};
