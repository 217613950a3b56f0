//! Several registrations that one call has made.

use std::ops::Deref;
use std::{fmt, slice, vec};

use crate::engine::{Engine, List};
use crate::error::Cause;
use crate::sync::try_collect;
use crate::workers::Ticket;
use crate::{Cache, Error, Options, Pending, Region, Registrar, Registration};

/// The registrations of a list of buffers, of a buffer that is too large for one, or of a buffer on several
/// devices. It dereferences to the pieces, in the order of the buffers and then of their addresses.
///
/// ```
/// # use pincache::{Access, Cache, Error, Options, Pieces, Region, Registrar};
/// # fn demo<R: Registrar>(cards: &[Cache<R>], header: &[u8], body: &[u8]) -> Result<(), Error> {
/// let options = Options::new(Access::LOCAL_READ);
/// let gathered = Pieces::acquire([header, body].map(|it| (&cards[0], Region::of(it))), options)?;
/// let on_each_card = Pieces::acquire(cards.iter().map(|card| (card, Region::of(body))), options)?;
/// for piece in &gathered {
///     let (range, key) = (piece.region(), piece.registration().handle());
/// }
/// # Ok(())
/// # }
/// ```
#[must_use = "dropping it releases the registrations at once"]
pub struct Pieces<R: Registrar>(Vec<Piece<R>>);

/// A part of one buffer, and the registration that serves it.
pub struct Piece<R: Registrar> {
    buffer: usize,
    region: Region,
    registration: Registration<'static, R>,
}

impl<R: Registrar> Pieces<R> {
    /// Registers each range with its cache, and fails holding nothing if one fails.
    ///
    /// A range is cut where the registrar's [constraints](crate::Constraints) need it. Pieces of 4 MiB or
    /// more are faulted in on several threads, and registered on those too unless the reaper is off.
    ///
    /// # Errors
    /// As [`Cache::acquire`], but never [`TooLarge`](crate::ErrorKind::TooLarge). Exhaustion is not
    /// transient if only the list's own pieces are in the way.
    pub fn acquire<'a>(
        buffers: impl IntoIterator<Item = (&'a Cache<R>, Region)>,
        options: Options,
    ) -> Result<Self, Error> {
        let buffers = buffers.into_iter().map(|(cache, region)| (&cache.engine, region));
        let mut list = List::new(buffers, options)?;
        list.complete()?;
        // SAFETY: the engines are those of caches of `R`.
        unsafe { Self::take(&mut list) }
    }

    /// As [`acquire`](Self::acquire), in the way of [`Cache::begin`]. A prefetch that is under way makes
    /// `close` fail as busy on each cache but that of its first miss.
    pub fn begin<'a>(
        buffers: impl IntoIterator<Item = (&'a Cache<R>, Region)>,
        options: Options,
    ) -> Pending<Self> {
        let begin = || {
            let caches = try_collect(buffers.into_iter()).ok_or(Cause::NoMemoryForRequest)?;
            let mut list =
                List::new(caches.iter().map(|(cache, it)| (&cache.engine, *it)), options)?;
            let Some(missing) = list.parts.iter().find(|part| part.hold.is_none()) else {
                // SAFETY: as above.
                return Ok(Pending::ready(unsafe { Self::take(&mut list) }, Self::release_later));
            };
            let background = caches[missing.buffer].0.background();
            let mut list = list.detach()?;
            let attempt = move |ticket: &Ticket| {
                if let Some(freed) = ticket.is_abandoned().then(|| list.freed_part()).flatten() {
                    return Err((Cause::Unmapped(freed).into(), None));
                }
                list.attempt()
                    .map_err(|(error, engine): (_, Engine)| engine.failure(&options, error))?;
                // SAFETY: as above.
                unsafe { Self::take(&mut list) }.map_err(|error| (error, None))
            };
            Pending::begin(background, Ticket::new(None, false), attempt, Self::release_later)
        };
        begin().unwrap_or_else(|error| Pending::ready(Err(error), Self::release_later))
    }

    /// # Safety
    /// The registrar of each part's engine is an `R`.
    unsafe fn take<E>(list: &mut List<E>) -> Result<Self, Error> {
        let mut pieces = Vec::new();
        pieces.try_reserve_exact(list.parts.len()).map_err(|_| Cause::NoMemoryForRequest)?;
        pieces.extend(list.parts.iter_mut().filter_map(|part| {
            // SAFETY: the caller's promise, and an engine gives holds on completed entries.
            let registration = unsafe { Registration::new(part.hold.take()?) };
            Some(Piece { buffer: part.buffer, region: part.region, registration })
        }));
        Ok(Self(pieces))
    }

    /// As [`Registration::release_later`], for each piece.
    pub fn release_later(self) {
        self.into_iter().for_each(|piece| piece.registration.release_later());
    }
}

impl<R: Registrar> Piece<R> {
    /// The index of its buffer in the list that was asked for.
    pub fn buffer(&self) -> usize {
        self.buffer
    }

    /// Its bytes of that buffer. The registration may be wider.
    pub fn region(&self) -> Region {
        self.region
    }

    /// The registration, for its handle. A clone of it can outlive the other pieces.
    pub fn registration(&self) -> &Registration<'static, R> {
        &self.registration
    }

    /// The registration, to release or revoke on its own.
    pub fn into_registration(self) -> Registration<'static, R> {
        self.registration
    }
}

impl<R: Registrar> Deref for Pieces<R> {
    type Target = [Piece<R>];

    fn deref(&self) -> &[Piece<R>] {
        &self.0
    }
}

impl<R: Registrar> IntoIterator for Pieces<R> {
    type Item = Piece<R>;
    type IntoIter = vec::IntoIter<Piece<R>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, R: Registrar> IntoIterator for &'a Pieces<R> {
    type Item = &'a Piece<R>;
    type IntoIter = slice::Iter<'a, Piece<R>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl<R: Registrar> fmt::Debug for Pieces<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<R: Registrar> fmt::Debug for Piece<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Piece")
            .field("buffer", &self.buffer)
            .field("region", &self.region)
            .field("registration", &self.registration)
            .finish()
    }
}
