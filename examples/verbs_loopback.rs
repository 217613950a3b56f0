//! Sends messages through a queue pair that is connected to itself, from and into buffers that the
//! cache registers. Each work request carries its registration in `wr_id` until it completes.
//!
//! Run with `cargo run --features verbs --example verbs_loopback`.

#[path = "verbs_loopback/ibv.rs"]
mod ibv;

use std::error::Error;
use std::process::ExitCode;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::thread;

use ibv::{Domain, Loopback};
use pincache::backend::verbs::Verbs;
use pincache::{Access, Cache, Mode, Region, Registration};

const MESSAGE_BYTES: usize = 128 * 1024;
const IN_FLIGHT: usize = 4;
const ROUNDS: usize = 12;
/// New buffers tend to get the old ones' addresses, so a key that outlived its buffer would show.
const ROUNDS_PER_BUFFER: usize = 4;

type Guard = Registration<'static, Verbs>;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let Some(domain) = Domain::open()?.map(Arc::new) else {
        println!("there is no RDMA device with an active port, so nothing was sent");
        return Ok(());
    };
    // SAFETY: the domain came from `ibv_alloc_pd`, and the backend keeps it allocated.
    let verbs = unsafe { Verbs::new(domain.pd) }?.owner(domain.clone());
    let cache = Cache::builder().build(verbs)?;

    // Declared before the queue pair, so that after an error they outlive its requests.
    let (mut outboxes, mut inboxes) = (Vec::new(), Vec::new());
    let queue_pair = Loopback::connect(domain, IN_FLIGHT as u32)?;

    for round in 0..ROUNDS {
        if round % ROUNDS_PER_BUFFER == 0 {
            for buffers in [&mut outboxes, &mut inboxes] {
                // The cache notices by itself that the old ones have gone.
                buffers.clear();
                buffers.resize_with(IN_FLIGHT, || vec![0u8; MESSAGE_BYTES]);
            }
        }
        for (slot, (outbox, inbox)) in outboxes.iter_mut().zip(&mut inboxes).enumerate() {
            for (offset, byte) in outbox.iter_mut().enumerate() {
                *byte = ((offset + round * IN_FLIGHT + slot) % 251) as u8;
            }
            // SAFETY: neither buffer is used or freed until its request completes or the queue pair goes.
            unsafe {
                post(&cache, inbox, Access::LOCAL_WRITE, |id, buffer, lkey| {
                    queue_pair.post_receive(id, buffer, lkey)
                })?;
                post(&cache, outbox, Access::LOCAL_READ, |id, buffer, lkey| {
                    queue_pair.post_send(id, buffer, lkey)
                })?;
            }
        }
        complete(&queue_pair, 2 * IN_FLIGHT)?;
        if inboxes != outboxes {
            return Err(format!("wrong bytes arrived in round {round}").into());
        }
    }
    println!("{} messages arrived intact: {}", ROUNDS * IN_FLIGHT, cache.stats());
    // This would fail if any guard had been left in a `wr_id`.
    Ok(cache.close()?)
}

/// Registers `buffer`, and has `request` post it with the guard as its `wr_id`.
fn post(
    cache: &Cache<Verbs>,
    buffer: &mut [u8],
    access: Access,
    request: impl FnOnce(u64, Region, u32) -> std::io::Result<()>,
) -> Result<(), Box<dyn Error>> {
    let region = Region::new(buffer.as_mut_ptr().expose_provenance(), buffer.len());
    // SAFETY: no remote right is granted. Unlike `register`, this gives a guard that borrows nothing.
    let guard = unsafe { cache.register_raw(region, access, Mode::Cached) }?;
    let lkey = guard.handle().lkey();
    let raw = guard.into_raw();
    request(raw.as_ptr().expose_provenance() as u64, region, lkey).map_err(|error| {
        // SAFETY: a request that was refused never completes, so the guard is still ours.
        drop(unsafe { Guard::from_raw(raw) });
        format!("cannot post a work request: {error}").into()
    })
}

/// Waits for `count` completions, and releases the registration of each.
fn complete(queue_pair: &Loopback, mut count: usize) -> Result<(), Box<dyn Error>> {
    let mut first_failure = Ok(());
    while count > 0 {
        let Some((wr_id, outcome)) = queue_pair.poll()? else {
            thread::yield_now();
            continue;
        };
        let raw = NonNull::new(ptr::with_exposed_provenance_mut(wr_id as usize));
        // SAFETY: `post` made every `wr_id`, and each request completes once, even if it fails.
        drop(unsafe { Guard::from_raw(raw.ok_or("a completion has no wr_id")?) });
        // A failure flushes the other requests, whose guards must come back too.
        first_failure = first_failure.and(outcome);
        count -= 1;
    }
    Ok(first_failure?)
}
