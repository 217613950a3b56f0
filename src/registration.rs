//! The guards that hold a registration.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::store::callback::handle_in;
use crate::store::hold::Hold;
use crate::{Access, Region, Registrar, Revocation};

/// Keeps a registration valid until it is dropped, on any thread.
///
/// It does not borrow the cache, and may outlive it. Dropping it can call the registrar, so hold no
/// lock that the registrar takes. Forgetting it leaks the registration, and does no other harm.
///
/// The buffer cannot be freed while a guard from [`Cache::register`](crate::Cache::register) lives:
///
/// ```compile_fail,E0505
/// # fn demo<R: pincache::Registrar>(cache: pincache::Cache<R>) {
/// let buffer = vec![0u8; 4096];
/// let registration = cache.register(&buffer, pincache::Access::LOCAL_READ).unwrap();
/// drop(buffer);
/// # }
/// ```
///
/// The handle cannot outlive the guard:
///
/// ```compile_fail,E0505
/// # fn demo<R: pincache::Registrar>(registration: pincache::Registration<'_, R>) {
/// let handle = registration.handle();
/// drop(registration);
/// let _used = handle;
/// # }
/// ```
#[must_use = "dropping it releases the registration at once"]
pub struct Registration<'buffer, R: Registrar> {
    hold: Hold,
    _borrow: Borrow<'buffer>,
    /// Invariant in `R`: a subtype could have another handle type.
    registrar: PhantomData<fn(R) -> R>,
}

/// Its destructor makes the borrow last until the guard is dropped, and not just until its last use.
struct Borrow<'buffer>(PhantomData<&'buffer ()>);

impl Drop for Borrow<'_> {
    #[inline(always)]
    fn drop(&mut self) {}
}

impl<R: Registrar> Registration<'_, R> {
    /// # Safety
    /// `hold` is on a completed entry that an `R` registered.
    #[inline(always)]
    pub(crate) unsafe fn new(hold: Hold) -> Self {
        Self { hold, _borrow: Borrow(PhantomData), registrar: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn unborrowed(self) -> Registration<'static, R> {
        // SAFETY: it is the same hold.
        unsafe { Registration::new(self.hold) }
    }

    /// What the registrar returned.
    #[inline]
    pub fn handle(&self) -> &R::Handle {
        // SAFETY: see `new`.
        unsafe { handle_in(self.hold.entry()) }
    }

    /// The registered range, which may be wider than the request.
    #[inline]
    pub fn region(&self) -> Region {
        self.hold.entry().registered()
    }

    /// The rights that it was registered with, which may be more than were asked for.
    #[inline]
    pub fn access(&self) -> Access {
        self.hold.entry().access()
    }

    /// Whether any page of [`region`](Self::region) has been unmapped, discarded or
    /// [invalidated](crate::Cache::invalidate), as far as the cache's [`Rung`](crate::Rung) sees, or
    /// another holder has revoked the registration. The key may then reach other pages than the program does.
    ///
    /// That page need not be one that this holder asked for. And false proves nothing about what is not
    /// seen: only hooks watch an uncached registration, and a freed device allocation shows only once a
    /// request, `collect` or the reaper has asked about it.
    pub fn has_lost_pages(&self) -> bool {
        self.hold.has_lost_pages()
    }

    /// Whether the cache will keep it after its last release. False for an uncached registration, and
    /// from the moment it is invalidated or revoked. It only reads a word, and never waits for a monitor.
    #[inline]
    pub fn is_cached(&self) -> bool {
        self.hold.entry().state.load().is_cached()
    }

    /// As `clone`, but `None` if the registration has two million holders already.
    pub fn try_clone(&self) -> Option<Self> {
        // SAFETY: it is a hold on the same entry.
        self.hold.try_clone().map(|hold| unsafe { Self::new(hold) })
    }

    /// Releases the registration and keeps new requests from getting it. The result tells when its
    /// key is really gone, which is after the last holder has let go.
    ///
    /// Other registrations of the same memory are not affected.
    pub fn revoke(self) -> Revocation {
        Revocation::of(self.hold)
    }

    /// Releases the registration, but never calls the registrar, as dropping it may. What is to be
    /// deregistered counts against the limits until the reaper, a miss or
    /// [`collect`](crate::Cache::collect) has done that. Only once the cache is gone is this the
    /// same as a drop.
    #[inline]
    pub fn release_later(self) {
        self.hold.release_later();
    }

    /// Turns the guard into one word, such as a work request's id, without allocating.
    #[inline]
    #[must_use = "the registration leaks unless this is passed to `from_raw`"]
    pub fn into_raw(self) -> NonNull<c_void> {
        self.hold.into_raw().cast()
    }

    /// Undoes [`into_raw`](Self::into_raw).
    ///
    /// # Safety
    /// `raw` came from `into_raw` on a guard of this type. Of the guards made from it at most one is
    /// dropped or revoked, and none is used after that.
    #[inline]
    pub unsafe fn from_raw(raw: NonNull<c_void>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::new(Hold::from_raw(raw.cast())) }
    }
}

/// Another hold on the same key, even one that no new request would get. It takes no lock, and panics
/// where [`try_clone`](Registration::try_clone) gives `None`.
impl<R: Registrar> Clone for Registration<'_, R> {
    fn clone(&self) -> Self {
        self.try_clone().expect("a registration has too many holders")
    }
}

impl<R: Registrar> fmt::Debug for Registration<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("region", &self.region())
            .field("access", &self.access())
            .finish()
    }
}

/// A [`Registration`] together with the buffer that it borrows, to which it dereferences.
///
/// Nothing else can use the buffer meanwhile:
///
/// ```compile_fail,E0499
/// # fn demo<R: pincache::Registrar>(cache: pincache::Cache<R>, mut buffer: Vec<u8>) {
/// let guard = cache.register_mut(&mut buffer, pincache::Access::LOCAL_WRITE).unwrap();
/// buffer.push(1);
/// # }
/// ```
#[must_use = "dropping it releases the registration at once"]
pub struct RegistrationMut<'buffer, T, R: Registrar> {
    registration: Registration<'buffer, R>,
    buffer: &'buffer mut [T],
}

impl<'buffer, T, R: Registrar> RegistrationMut<'buffer, T, R> {
    pub(crate) fn new(registration: Registration<'buffer, R>, buffer: &'buffer mut [T]) -> Self {
        Self { registration, buffer }
    }

    /// The registration, for its handle.
    pub fn registration(&self) -> &Registration<'buffer, R> {
        &self.registration
    }
}

impl<T, R: Registrar> Deref for RegistrationMut<'_, T, R> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.buffer
    }
}

impl<T, R: Registrar> DerefMut for RegistrationMut<'_, T, R> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.buffer
    }
}

impl<T, R: Registrar> fmt::Debug for RegistrationMut<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.registration.fmt(f)
    }
}
