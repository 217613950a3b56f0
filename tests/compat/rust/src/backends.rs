//! What each cargo feature adds.

#[cfg(any(feature = "io-uring", feature = "defaults"))]
const _: () = {
    use std::io;
    use std::os::fd::BorrowedFd;

    use pincache::Registrar;
    use pincache::backend::io_uring::{FixedBuffer, FixedBuffers};

    use crate::{Shareable, Unwinds};

    implements!(FixedBuffers: Shareable + Unwinds + Registrar<Handle = FixedBuffer>);
    let _: fn(BorrowedFd<'_>, u16) -> io::Result<FixedBuffers> = FixedBuffers::new;
    assert!(FixedBuffers::MAX_SLOTS >= 16_384_u16);

    implements!(FixedBuffer: Shareable + Unwinds);
    let _: fn(&FixedBuffer) -> u16 = FixedBuffer::index;
};

#[cfg(any(feature = "mlock", feature = "defaults"))]
const _: () = {
    use pincache::Registrar;
    use pincache::backend::mlock::{Locked, Mlock};

    use crate::{Shareable, Unwinds};

    implements!(Mlock: Shareable + Unwinds + Default + Registrar<Handle = Locked>);
    let _: fn() -> Mlock = Mlock::new;

    implements!(Locked: Shareable + Unwinds);
};

#[cfg(feature = "key-table")]
const _: () = {
    use std::io;
    use std::time::Duration;

    use pincache::backend::key_table::{
        Addressing, Grant, Key, KeyTable, Operation, Refusal, Removal,
    };
    use pincache::{Access, Region, Registrar};

    use crate::{Shareable, Unwinds, Value};

    implements!(KeyTable: Shareable + Unwinds + Clone + Registrar<Handle = Key>);
    let _: fn(Addressing) -> KeyTable = KeyTable::new;
    let _: unsafe fn(&KeyTable, &[Region], Access, Option<u64>) -> io::Result<Key> =
        KeyTable::insert;
    let _: fn(&KeyTable, Key) -> io::Result<Removal> = KeyTable::remove;
    let _: fn(&KeyTable, u64, u64, u64, Operation) -> Result<Grant, Refusal> = KeyTable::grant;

    implements!(Key: Shareable);
    let _: fn(&Key) -> u64 = Key::value;
    let _: fn(&Key, usize) -> Option<u64> = Key::remote_address;

    implements!(Removal: Shareable);
    let _: fn(&Removal) = Removal::wait;
    let _: fn(&Removal, Duration) -> bool = Removal::wait_timeout;

    implements!(Grant: Shareable);
    let _: unsafe fn(&Grant, &mut [u8]) -> Result<(), Refusal> = Grant::read;
    let _: unsafe fn(&Grant, &[u8]) -> Result<(), Refusal> = Grant::write;

    /// An opaque type still shows its auto traits.
    fn segments(grant: &Grant) -> impl Iterator<Item = Region> + Send + Sync + Unpin + Unwinds {
        grant.segments()
    }

    implements!(Addressing: Value);
    numbered!(Addressing: VirtualAddress, Offset);

    implements!(Operation: Value);
    numbered!(Operation: Read, Write, Atomic);

    implements!(Refusal: Value + std::error::Error);
    numbered!(Refusal: UnknownKey, Denied, OutOfBounds);
};

#[cfg(feature = "cuda")]
const _: () = {
    use std::io;

    use pincache::DeviceMemory;
    use pincache::backend::cuda::Cuda;

    use crate::{Shareable, Unwinds};

    implements!(Cuda: Shareable + Unwinds + DeviceMemory);
    let _: fn() -> io::Result<Cuda> = Cuda::new;
};

#[cfg(feature = "verbs")]
const _: () = {
    use std::ffi::c_void;
    use std::io;

    use pincache::Registrar;
    use pincache::backend::verbs::{MemoryRegion, Verbs};

    use crate::{Shareable, Unwinds};

    implements!(Verbs: Shareable + Unwinds + Registrar<Handle = MemoryRegion>);
    let _: unsafe fn(*mut c_void) -> io::Result<Verbs> = Verbs::new;

    implements!(MemoryRegion: Shareable + Unwinds);
    let _: [fn(&MemoryRegion) -> u32; 2] = [MemoryRegion::lkey, MemoryRegion::rkey];
    let _: fn(&MemoryRegion) -> *mut c_void = MemoryRegion::as_ptr;
};
