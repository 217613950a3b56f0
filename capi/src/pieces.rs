//! Several registrations that one call makes.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use pincache::{Cache, Pieces, Region};

use crate::backend::Callbacks;
use crate::boundary::{Failure, allocating, non_null, or_else, region, start_of, status};
use crate::cache::pincache_t;
use crate::registration::{Hold, pincache_reg_t, take};
use crate::request::options;

/// One range of a list, and the cache that is to register it. Since 0.2.0.
#[repr(C)]
pub struct pincache_buffer {
    pub cache: *mut pincache_t,
    pub addr: *mut c_void,
    pub len: usize,
}

pub type pincache_buffer_t = pincache_buffer;

/// A part of one buffer. Only the library fills one in, so later versions may add fields at the end.
/// Since 0.2.0.
#[repr(C)]
pub struct pincache_piece {
    /// The index of its buffer in the list.
    pub buffer: usize,
    /// With `len`: its bytes of that buffer. The registration may be wider.
    pub addr: *mut c_void,
    pub len: usize,
    /// What the register callback stored.
    pub handle: *mut c_void,
    /// It is released with the other pieces. To keep it longer, use pincache_hold().
    pub reg: *const pincache_reg_t,
}

pub type pincache_piece_t = pincache_piece;

pub struct pincache_pieces(Vec<pincache_piece>);

/// The pieces of a list, in the order of its buffers and then of their addresses. Since 0.2.0.
pub type pincache_pieces_t = pincache_pieces;

impl pincache_pieces {
    pub(crate) fn boxed(pieces: Pieces<Callbacks>) -> Result<*mut Self, Failure> {
        let mut list = Vec::new();
        let place = list.try_reserve_exact(pieces.len()).map_err(|_| Failure::out_of_memory());
        let place = match place.and_then(|()| allocating(Box::new_uninit)) {
            Ok(place) => place,
            Err(failure) => {
                pieces.release_later();
                return Err(failure);
            }
        };
        list.extend(pieces.into_iter().map(|piece| pincache_piece {
            buffer: piece.buffer(),
            addr: start_of(piece.region()),
            len: piece.region().len(),
            handle: piece.registration().handle().0,
            reg: piece.into_registration().into_raw().cast().as_ptr(),
        }));
        Ok(Box::into_raw(Box::write(place, Self(list))))
    }

    /// # Safety
    /// `pieces` is null, or came from `boxed` and has not been released.
    unsafe fn release(pieces: *mut Self, release: fn(Hold)) {
        or_else((), || {
            // SAFETY: the caller's promise, and each piece has a hold of its own.
            unsafe {
                let Self(list) = *Box::from_raw(NonNull::new(pieces)?.as_ptr());
                let holds = list.iter().filter_map(|piece| NonNull::new(piece.reg.cast_mut()));
                holds.for_each(|reg| release(take(reg)));
            }
            Some(())
        });
    }
}

/// # Safety
/// `buffers` is null or has `count` elements, which stay valid for `'a` with their caches.
pub(crate) unsafe fn buffers_of<'a>(
    buffers: *const pincache_buffer_t,
    count: usize,
) -> Result<impl Iterator<Item = (&'a Cache<Callbacks>, Region)>, Failure> {
    let start =
        if count == 0 { NonNull::dangling() } else { non_null(buffers.cast_mut(), "buffers")? };
    // SAFETY: the caller's promise.
    let buffers = unsafe { slice::from_raw_parts(start.as_ptr(), count) };
    for buffer in buffers {
        non_null(buffer.cache, "cache")?;
        if buffer.len > 0 {
            non_null(buffer.addr, "addr")?;
        }
    }
    // SAFETY: the caller's promise, and none is null.
    Ok(buffers.iter().map(|buffer| (unsafe { &**buffer.cache }, region(buffer.addr, buffer.len))))
}

/// Registers a list of buffers, a buffer above max_registration, or a buffer with several caches.
///
/// It cuts the buffers where max_registration or allow_overlaps=off needs that. Pieces of 4 MiB or more
/// are faulted in on several threads, and registered on those too unless the reaper is off. It fails as
/// pincache_register() does, and then holds nothing. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_register_pieces(
    buffers: *const pincache_buffer_t,
    count: usize,
    access: u32,
    flags: u32,
    argument: *mut c_void,
    pieces: *mut *mut pincache_pieces_t,
) -> c_int {
    status(|| {
        let (out, options) = (non_null(pieces, "pieces")?, options(access, flags, argument)?);
        // SAFETY: the header's rules.
        unsafe {
            out.write(pincache_pieces::boxed(Pieces::acquire(
                buffers_of(buffers, count)?,
                options,
            )?)?)
        };
        Ok(())
    })
}

/// How many pieces there are. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pieces_count(pieces: *const pincache_pieces_t) -> usize {
    // SAFETY: the header's rules.
    unsafe { pieces.as_ref() }.map_or(0, |pieces| pieces.0.len())
}

/// The piece with this index, or NULL after the last. It is valid until the pieces are released.
/// Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pieces_get(
    pieces: *const pincache_pieces_t,
    index: usize,
) -> *const pincache_piece_t {
    // SAFETY: the header's rules.
    unsafe { pieces.as_ref() }
        .and_then(|pieces| pieces.0.get(index))
        .map_or(ptr::null(), ptr::from_ref)
}

/// Releases each piece as pincache_release() does, and frees `pieces`. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pieces_release(pieces: *mut pincache_pieces_t) {
    // SAFETY: the header's rules.
    unsafe { pincache_pieces::release(pieces, drop) };
}

/// The same, as pincache_release_later() does. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pieces_release_later(pieces: *mut pincache_pieces_t) {
    // SAFETY: the header's rules.
    unsafe { pincache_pieces::release(pieces, Hold::release_later) };
}
