//! Single transfers that tell whether a backend, or a cached key, moves the right bytes.

use anyhow::{Context, Result, ensure};
use pincache::{Builder, Cache, Mode, Monitor, Region};

use super::source::Source;
use super::transport::Transport;
use crate::pages::Pages;
use crate::settings;

const PROBE_BYTES: usize = 64;

/// Finds out whether a backend works, by moving a few bytes through it.
pub fn probe<T: Transport>() -> Result<()> {
    let (transport, registrar) = T::open(1)?;
    // The question is what the machine can do, whatever the environment sets.
    let cache = settings::defaults().monitor(Monitor::External).build(registrar)?;
    let wrong = wrong_bytes(&transport, &cache, Mode::Bypass, &mut Pages::anonymous(PROBE_BYTES)?)?;
    ensure!(wrong == 0, "{wrong} of {PROBE_BYTES} bytes arrived wrong");
    Ok(())
}

/// Whether a buffer that was cached before `event` gets the right bytes while the event's result lives.
pub fn key_survives<T: Transport, G>(
    builder: Builder,
    event: fn(&Pages) -> Result<G>,
) -> Result<bool> {
    let (transport, registrar) = T::open(1)?;
    let cache = builder.build(registrar)?;
    let mut buffer = Pages::anonymous(PROBE_BYTES)?;
    wrong_bytes(&transport, &cache, Mode::Cached, &mut buffer)?;
    let _lasting = event(&buffer)?;
    Ok(wrong_bytes(&transport, &cache, Mode::Cached, &mut buffer)? == 0)
}

/// Writes to `buffer`, moves new bytes into it, and counts those that did not arrive.
fn wrong_bytes<T: Transport>(
    transport: &T,
    cache: &Cache<T::Registrar>,
    mode: Mode,
    buffer: &mut [u8],
) -> Result<u64> {
    let (source, mut scratch) = (Source::generate(PROBE_BYTES)?, [0; PROBE_BYTES]);
    let chunk = source.chunk(0, &mut scratch)?;
    chunk.spoil(buffer);
    // SAFETY: the buffer outlives the registration, and its key goes only to the transport, which
    // is done with it when `fetch` returns.
    let registration = unsafe { cache.register_raw(Region::of(buffer), T::ACCESS, mode) }?;
    transport
        .fetch(&chunk, buffer, Some(registration.handle()))
        .with_context(|| format!("a transfer through {} failed", T::NAME))?;
    Ok(chunk.wrong_bytes(buffer))
}
