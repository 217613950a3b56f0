//! A guard that owns its buffer.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use crate::{Error, Registrar, Registration};

/// A buffer together with its registration, from [`Cache::register_owned`](crate::Cache::register_owned).
///
/// It dereferences to the buffer's slice, and borrows nothing, so it can travel with a request. Put it in
/// an `Arc` to share it between several.
#[must_use = "dropping it releases the registration at once"]
pub struct OwnedRegistration<B, R: Registrar> {
    /// First, so that it is released before the buffer is freed.
    registration: Registration<'static, R>,
    buffer: B,
}

impl<B, R: Registrar> OwnedRegistration<B, R> {
    pub(crate) fn new(registration: Registration<'static, R>, buffer: B) -> Self {
        Self { registration, buffer }
    }

    /// The registration, for its handle. A clone of it cannot outlive the buffer.
    pub fn registration(&self) -> &Registration<'_, R> {
        &self.registration
    }

    /// Releases the registration, and gives the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B: Deref<Target = [T]>, T, R: Registrar> Deref for OwnedRegistration<B, R> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.buffer
    }
}

impl<B: DerefMut<Target = [T]>, T, R: Registrar> DerefMut for OwnedRegistration<B, R> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.buffer
    }
}

impl<B, R: Registrar> fmt::Debug for OwnedRegistration<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.registration.fmt(f)
    }
}

/// The error of [`Cache::register_owned`](crate::Cache::register_owned), with the buffer.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Refused<B> {
    pub(crate) error: Error,
    pub(crate) buffer: B,
}

impl<B> Refused<B> {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Gives the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

impl<B> From<Refused<B>> for io::Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error.into()
    }
}

/// It leaves the buffer's contents out.
impl<B> fmt::Debug for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}
