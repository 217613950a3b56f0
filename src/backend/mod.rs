//! Ready-made [`Registrar`](crate::Registrar)s, each behind a cargo feature.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(any(feature = "io-uring", feature = "mlock", feature = "verbs"))]
mod explained;
#[cfg(feature = "io-uring")]
pub mod io_uring;
#[cfg(feature = "key-table")]
pub mod key_table;
#[cfg(feature = "mlock")]
pub mod mlock;
#[cfg(feature = "verbs")]
pub mod verbs;
