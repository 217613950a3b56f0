//! Names every released item of `pincache` with its exact type. The test is that this compiles.
//!
//! A generic item is named inside a function with the released bounds, so a new bound fails too. A
//! `const fn` is called from a `const fn`.

#![allow(dead_code, reason = "nothing here is called")]
#![allow(deprecated, reason = "a deprecation is not a break")]
#![allow(clippy::type_complexity, reason = "an alias would hide the signature")]
#![allow(clippy::extra_unused_lifetimes, reason = "the bodies use them")]

/// Compiles if the type has all these traits.
macro_rules! implements {
    ($type:ty: $($bounds:tt)+) => {{
        const fn check<T: ?Sized + $($bounds)+>() {}
        check::<$type>()
    }};
}

/// Asserts that the enum starts with these variants, since a user's `as` cast shows their numbers.
macro_rules! numbered {
    ($enum:ident: $($variant:ident),+) => {{
        enum Released {
            $($variant),+
        }
        $(assert!($enum::$variant as u8 == Released::$variant as u8);)+
    }};
}

mod backends;
mod cache;
mod extension;
mod values;

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

/// The auto traits that every released type has, and `Debug`.
trait Shareable: Send + Sync + Unpin + Debug {}
impl<T: Send + Sync + Unpin + Debug> Shareable for T {}

trait Unwinds: UnwindSafe + RefUnwindSafe {}
impl<T: UnwindSafe + RefUnwindSafe> Unwinds for T {}

trait Value: Shareable + Unwinds + Copy + Eq + 'static {}
impl<T: Shareable + Unwinds + Copy + Eq + 'static> Value for T {}
