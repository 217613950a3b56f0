//! The traits that users implement.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use pincache::{
    Access, Allocation, DeviceMemory, Memory, Region, RegisterError, Registrar, Request,
};

use crate::Shareable;

/// Has only the released bounds and methods, so a new supertrait or required method fails.
struct Minimal<T>(PhantomData<T>);

impl<T: Send + Sync + 'static> Registrar for Minimal<T> {
    type Handle = T;

    fn register(&self, _: &Request<'_>) -> Result<T, RegisterError> {
        unimplemented!()
    }

    fn deregister(&self, _: T) -> io::Result<()> {
        unimplemented!()
    }
}

impl<T: Send + Sync + 'static> DeviceMemory for Minimal<T> {
    fn allocation_at(&self, _: usize) -> io::Result<Option<Allocation>> {
        unimplemented!()
    }
}

fn registrar<R: Registrar + ?Sized>() {
    implements!(R: Send + Sync + 'static);
    implements!(R::Handle: Send + Sync + Sized + 'static);
    implements!(dyn Registrar<Handle = u32>: Registrar);
    let _: fn(&R, &Request<'_>) -> Result<R::Handle, RegisterError> = R::register;
    let _: fn(&R, R::Handle) -> io::Result<()> = R::deregister;
    let _: fn(&Arc<R>, R::Handle) -> io::Result<()> = <Arc<R> as Registrar>::deregister;
}

fn device_memory<D: DeviceMemory + ?Sized>() {
    implements!(D: Send + Sync + 'static);
    implements!(Arc<D>: DeviceMemory);
    implements!(dyn DeviceMemory: DeviceMemory);
    let _: fn(&D, usize) -> io::Result<Option<Allocation>> = D::allocation_at;
}

fn request<'short, 'long: 'short>(request: Request<'long>) -> Request<'short> {
    implements!(Request<'long>: Shareable);
    let _: fn(&Request<'long>) -> Region = Request::region;
    let _: fn(&Request<'long>) -> Access = Request::access;
    let _: fn(&Request<'long>) -> Memory = Request::memory;
    request
}

fn register_error() {
    implements!(RegisterError: Shareable + std::error::Error + From<io::Error>);
    let _: [fn(io::Error) -> RegisterError; 2] = [RegisterError::Exhausted, RegisterError::Failed];
}
