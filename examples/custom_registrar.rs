//! A registrar of your own: a device with room for four keys, behind a cache.
//!
//! Run with `cargo run --example custom_registrar`.

use std::io;
use std::sync::Mutex;

use pincache::{Access, Cache, RegisterError, Registrar, Request};

struct Device {
    free_keys: Mutex<Vec<u32>>,
}

impl Registrar for Device {
    type Handle = u32;

    fn register(&self, request: &Request<'_>) -> Result<u32, RegisterError> {
        // `Exhausted` makes the cache evict something and try again. `Failed` goes straight to the caller.
        let no_key_left =
            || RegisterError::Exhausted(io::Error::other("the device has no key left"));
        let key = self.free_keys.lock().unwrap().pop().ok_or_else(no_key_left)?;
        // A real backend pins the region here.
        println!("  device: key {key} now covers {}", request.region());
        Ok(key)
    }

    fn deregister(&self, key: u32) -> io::Result<()> {
        println!("  device: key {key} is free");
        self.free_keys.lock().unwrap().push(key);
        Ok(())
    }
}

fn main() -> Result<(), pincache::Error> {
    let cache = Cache::builder().build(Device { free_keys: Mutex::new(vec![4, 3, 2, 1]) })?;
    println!("monitor: {}", cache.rung());
    let buffers = vec![vec![1u8; 256 * 1024]; 6];

    println!("Only the first use of a buffer reaches the device:");
    for _ in 0..3 {
        let registration = cache.register(&buffers[0], Access::LOCAL_READ)?;
        println!("  send with key {}", registration.handle());
    }

    println!("Six buffers share four keys, and the least recently used makes way:");
    for buffer in &buffers[1..] {
        let registration = cache.register(buffer, Access::LOCAL_READ)?;
        println!("  send with key {}", registration.handle());
    }

    println!("Freed memory gives its keys back:");
    drop(buffers);
    cache.collect();

    println!("{}", cache.stats());
    cache.close()
}
