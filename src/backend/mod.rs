//! Ready-made [`Registrar`](crate::Registrar)s, each behind a cargo feature.

#[cfg(feature = "verbs")]
pub mod verbs;
