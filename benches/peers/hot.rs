//! The `hot` workload of `driver.c` through the Rust API, with the same settings, batches and output.

use std::hint::black_box;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pincache::{Access, Cache, Monitor, RegisterError, Registrar, Request};

const BATCH: u32 = 20_480;
const TIME_BUDGET: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Counter {
    registrations: AtomicU64,
}

impl Registrar for Counter {
    type Handle = usize;

    fn register(&self, request: &Request<'_>) -> Result<usize, RegisterError> {
        self.registrations.fetch_add(1, Relaxed);
        Ok(request.region().addr())
    }

    fn deregister(&self, _: usize) -> io::Result<()> {
        Ok(())
    }
}

#[repr(align(4096))]
struct Page([u8; 4096]);

fn main() -> Result<(), pincache::Error> {
    let cache = Cache::builder()
        .max_bytes(usize::MAX)
        .max_regions(2_000_000)
        .monitor(Monitor::Auto)
        .build(Counter::default())?;
    let mut page = Box::new(Page([0; 4096]));

    let mut best = Duration::MAX;
    let deadline = Instant::now() + TIME_BUDGET;
    while Instant::now() < deadline {
        let start = Instant::now();
        for _ in 0..BATCH {
            let buffer = cache.register_mut(black_box(&mut page.0[..]), Access::LOCAL_WRITE)?;
            black_box(buffer.registration().handle());
        }
        best = best.min(start.elapsed());
    }

    let registrations = cache.registrar().registrations.load(Relaxed);
    assert_eq!(registrations, 1, "every use but the first must be a hit");
    println!("{:.2}\tbest", best.as_secs_f64() * 1e9 / f64::from(BATCH));
    Ok(())
}
