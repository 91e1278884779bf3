//! An open object of the virtual kernel.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, RawFd};

use crate::world::{self, Object};

#[derive(Debug)]
pub struct Descriptor(pub RawFd);

impl Descriptor {
    pub fn open(object: impl FnOnce() -> Object) -> Self {
        Self(world::with(|world, host| world.open(host, object())))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is only ever given to the virtual kernel, and no real file can have it.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        world::with(|world, _| {
            world.forget(self.0);
            world.close(self.0);
        });
    }
}

/// Gives types whose first field is a [`Descriptor`] its `AsFd`.
macro_rules! as_fd {
    ($($kind:ty),*) => {$(
        impl std::os::fd::AsFd for $kind {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.0.as_fd()
            }
        }
    )*};
}
pub(super) use as_fd;
