//! Ready-made [`Registrar`](crate::Registrar)s, each behind a cargo feature.
