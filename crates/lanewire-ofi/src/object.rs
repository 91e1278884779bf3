//! Reference counting of objects: C holds one reference, and each dependent object holds another.

use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    sync::Arc,
};

use crate::{
    abi::*,
    boundary::{Out, Outcome, require, status, table},
};

/// The structure that C sees. C may write into it, and the provider only ever reads its class.
#[repr(transparent)]
pub struct Handle<T>(UnsafeCell<T>);

// SAFETY: the provider never writes it after it is made.
unsafe impl<T> Sync for Handle<T> {}
// SAFETY: it points to constant tables and to the program's context, which is never followed.
unsafe impl<T> Send for Handle<T> {}

impl<T> Handle<T> {
    pub fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }
}

/// A libfabric object, which C knows by a pointer to its `fid`.
///
/// # Safety
/// The type must be `repr(C)` and begin with a [`Handle`] that begins with [`Object::fid`].
pub unsafe trait Object: Sized {
    const CLASS: usize;
    const TABLE: &'static fi_ops =
        table!(fi_ops { close: close::<Self>, bind: bind::<Self>, control: control::<Self>; ops_open });

    fn fid(context: *mut c_void) -> fid {
        fid { fclass: Self::CLASS, context, ops: Self::TABLE }
    }

    /// Gives the object to C.
    fn publish(self, out: Out<'_, *const Self>) -> Outcome {
        out.ok_or(FI_EINVAL)?.write(Arc::into_raw(Arc::new(self)));
        Ok(())
    }

    /// Another reference to the object, if the handle is of this class.
    ///
    /// # Safety
    /// The handle must be null or one of this provider's open objects.
    unsafe fn share(handle: *const fid) -> Option<Arc<Self>> {
        // SAFETY: the class tells the type, and `publish` made the pointer.
        unsafe {
            (!handle.is_null() && (*handle).fclass == Self::CLASS).then(|| {
                Arc::increment_strong_count(handle.cast::<Self>());
                Arc::from_raw(handle.cast())
            })
        }
    }

    /// Called by `fi_close` before the object is dropped, while it is still at the address that others know.
    fn on_close(&self) {}

    /// # Safety
    /// As for [`share`](Self::share).
    unsafe fn bind(&self, _other: *const fid, _flags: u64) -> Outcome {
        Err(FI_ENOSYS)
    }

    /// # Safety
    /// The argument must be what the manual gives for the command.
    unsafe fn control(&self, _command: c_int, _argument: *mut c_void) -> Outcome {
        Err(FI_ENOSYS)
    }
}

/// The object that a call was made on, to be kept by the one that the call opens.
///
/// # Safety
/// As for [`Object::share`].
pub unsafe fn parent<T: Object>(handle: *const fid) -> Outcome<Arc<T>> {
    // SAFETY: the caller guarantees that the handle is valid.
    unsafe { T::share(handle) }.ok_or(FI_EINVAL)
}

unsafe extern "C" fn close<T: Object>(handle: *const fid) -> c_int {
    status(|| {
        // SAFETY: the handle is open.
        let object = unsafe { parent::<T>(handle)? };
        require(Arc::strong_count(&object) == 2, FI_EBUSY)?;
        object.on_close();
        // SAFETY: this is C's reference, which it gives up.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(&object)) };
        Ok(())
    })
}

unsafe extern "C" fn bind<T: Object>(object: &T, other: *const fid, flags: u64) -> c_int {
    // SAFETY: the crate's contract.
    status(|| unsafe { object.bind(other, flags) })
}

unsafe extern "C" fn control<T: Object>(object: &T, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the crate's contract.
    status(|| unsafe { object.control(command, argument) })
}
