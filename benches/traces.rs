//! What tracing adds to a request, and traces of ten million events for timing `pincache advise`.

mod support;

use std::fs;
use std::path::Path;

use support::{Arena, Null};

const BUFFERS: usize = 100_000;
/// Each is an event, and so is its release.
const REQUESTS: usize = 5_000_000;

/// The nanoseconds for one request and its release.
fn run(order: &[u32], trace: Option<&Path>) -> f64 {
    let cache = support::builder().trace(trace.map(Into::into)).build(Null).unwrap();
    let arena = Arena::of_pages(BUFFERS);
    support::nanoseconds_each(order.len(), || {
        order.iter().for_each(|index| support::touch(&cache, arena.page(*index as usize)));
    })
}

fn main() {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("traces");
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    let zipf = |_| (BUFFERS as f64).powf(fastrand::f64()) as u32 - 1;
    let orders: [(&str, Vec<u32>); 3] = [
        ("hot", vec![0; REQUESTS]),
        ("zipf", (0..REQUESTS).map(zipf).collect()),
        ("cyclic", (0..REQUESTS).map(|round| (round % BUFFERS) as u32).collect()),
    ];
    println!("| Workload | Untraced | Traced | Bytes for an event |\n|---|--:|--:|--:|");
    for (name, order) in orders {
        let [plain, traced] = [None, Some(&*directory.join(name))].map(|trace| run(&order, trace));
        let mut files = fs::read_dir(&directory).unwrap().map(Result::unwrap);
        let file = files.find(|it| it.file_name().to_string_lossy().starts_with(name));
        let bytes = file.unwrap().metadata().unwrap().len() as f64 / (2 * REQUESTS) as f64;
        println!("| {name} | {plain:.0} ns | {traced:.0} ns | {bytes:.1} |");
    }
    println!("\nThe traces are in {}.", directory.display());
}
