//! A guard that owns its buffer.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::{Registrar, Registration};

/// A buffer together with its registration, from [`Cache::register_owned`](crate::Cache::register_owned).
///
/// It dereferences to the buffer's slice, and borrows nothing, so it can travel with a request.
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
