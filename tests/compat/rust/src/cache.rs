//! The cache, its builder and its guards.

use std::ffi::c_void;
use std::fmt::Debug;
use std::ops::{Deref, DerefMut};
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::time::Duration;

use pincache::{
    Access, Budget, Builder, Cache, DeviceMemory, EntryInfo, Error, Mode, Monitor, Region,
    Registrar, Registration, RegistrationMut, Revocation, Rung, Stats,
};

use crate::{Shareable, Unwinds};

fn builder<R: Registrar, D: DeviceMemory>() {
    implements!(Builder: Shareable + Clone + Default);
    let _: fn() -> Builder = Cache::builder;
    let _: fn(Builder, bool) -> Builder = Builder::leave_pinned;
    let _: fn(Builder, usize) -> Builder = Builder::max_bytes;
    let _: fn(Builder, usize) -> Builder = Builder::max_regions;
    let _: fn(Builder, usize) -> Builder = Builder::max_idle_regions;
    let _: fn(Builder, usize) -> Builder = Builder::hard_max_bytes;
    let _: fn(Builder, usize) -> Builder = Builder::hard_max_regions;
    let _: fn(Builder, Option<Duration>) -> Builder = Builder::idle_timeout;
    let _: fn(Builder, bool) -> Builder = Builder::merge;
    let _: fn(Builder, bool) -> Builder = Builder::cache_shared_mappings;
    let _: fn(Builder, Monitor) -> Builder = Builder::monitor;
    let _: fn(Builder, bool) -> Builder = Builder::reaper;
    let _: fn(Builder, bool) -> Builder = Builder::print_stats;
    let _: fn(Builder, &Budget) -> Builder = Builder::budget;
    let _: fn(Builder, D) -> Builder = Builder::device_memory;
    let _: fn(&mut Builder, &str, &str) -> Result<(), Error> = Builder::set;
    let _: fn(Builder, R) -> Result<Cache<R>, Error> = Builder::build::<R>;

    implements!(Budget: Shareable + Unwinds + Clone);
}

fn cache<R: Registrar>() {
    let _: unsafe fn(&Cache<R>, Region, Access, Mode) -> Result<Registration<'static, R>, Error> =
        Cache::register_raw;
    let _: fn(&Cache<R>, Region, Access) -> Option<Registration<'static, R>> = Cache::find;
    let _: fn(&Cache<R>, Region) = Cache::invalidate;
    let _: fn(&Cache<R>) -> bool = Cache::evict_one;
    let _: fn(&Cache<R>) -> usize = Cache::flush;
    let _: fn(&Cache<R>) -> usize = Cache::collect;
    let _: fn(&Cache<R>) -> Result<(), Error> = Cache::close;
    let _: fn(&Cache<R>) -> Stats = Cache::stats;
    let _: fn(&Cache<R>) -> Vec<EntryInfo> = Cache::entries;
    let _: fn(&Cache<R>) -> Rung = Cache::rung;
    let _: fn(&Cache<R>) -> String = Cache::rung_reason;
    let _: fn(&Cache<R>) -> Budget = Cache::budget;
    let _: fn(&Cache<R>) -> &R = Cache::registrar;
}

/// A guard borrows its buffer, and not the cache.
fn borrowing<'b, T: 'b, R: Registrar>() {
    let _: fn(&Cache<R>, &'b [T], Access) -> Result<Registration<'b, R>, Error> =
        Cache::register::<T>;
    let _: fn(&Cache<R>, &'b [T], Access, Mode) -> Result<Registration<'b, R>, Error> =
        Cache::register_with::<T>;
    let _: fn(&Cache<R>, &'b mut [T], Access) -> Result<RegistrationMut<'b, T, R>, Error> =
        Cache::register_mut::<T>;
}

fn cache_traits<Any, Shared: Send + Sync, Safe: RefUnwindSafe>() {
    implements!(Cache<Any>: Unpin + Clone + Debug);
    implements!(Cache<Shared>: Send + Sync);
    implements!(Cache<Safe>: Unwinds);
}

fn registration<'b, R: Registrar>() {
    implements!(Registration<'b, R>: Shareable + Unwinds);
    let _: for<'r> fn(&'r Registration<'b, R>) -> &'r R::Handle = Registration::handle;
    let _: fn(&Registration<'b, R>) -> Region = Registration::region;
    let _: fn(&Registration<'b, R>) -> Access = Registration::access;
    let _: fn(Registration<'b, R>) -> Revocation = Registration::revoke;
    let _: fn(Registration<'b, R>) -> NonNull<c_void> = Registration::into_raw;
    let _: unsafe fn(NonNull<c_void>) -> Registration<'b, R> = Registration::from_raw;
}

fn registration_mut<'b, T: 'b, R: Registrar>() {
    implements!(RegistrationMut<'b, T, R>: Unpin + Debug + DerefMut);
    let _: for<'r> fn(&'r RegistrationMut<'b, T, R>) -> &'r [T] = Deref::deref;
    let _: for<'r> fn(&'r RegistrationMut<'b, T, R>) -> &'r Registration<'b, R> =
        RegistrationMut::registration;
}

fn registration_mut_traits<Sent: Send, Shared: Sync, Safe: RefUnwindSafe, R: Registrar>() {
    implements!(RegistrationMut<'_, Sent, R>: Send);
    implements!(RegistrationMut<'_, Shared, R>: Sync);
    implements!(RegistrationMut<'_, Safe, R>: RefUnwindSafe);
}

fn guards_are_covariant<'short, 'long: 'short, T, R: Registrar>(
    guards: (Registration<'long, R>, RegistrationMut<'long, T, R>),
) -> (Registration<'short, R>, RegistrationMut<'short, T, R>) {
    guards
}

fn revocation() {
    implements!(Revocation: Shareable + Unwinds);
    let _: fn(&Revocation) -> Result<(), Error> = Revocation::wait;
    let _: fn(&Revocation, Duration) -> Option<Result<(), Error>> = Revocation::wait_timeout;
}
