//! Calls from Rust into Python code.
//!
//! Before 3.14, CPython ends a daemon thread that asks for the GIL during finalisation with `pthread_exit`. That
//! unwinds the stack, and aborts the process when it reaches PyO3's `catch_unwind`. So these calls park such a thread
//! for ever, as PyO3 does where it takes the GIL itself, and as CPython does from 3.14 on.
#![allow(unsafe_code)]

use std::{hint, mem, sync::OnceLock, thread};

use pyo3::{BoundObject, ffi::PyObject, prelude::*, types::PyTuple};

unsafe extern "C-unwind" {
    fn PyObject_CallObject(function: *mut PyObject, args: *mut PyObject) -> *mut PyObject;
}

struct ParkOnUnwind;

impl Drop for ParkOnUnwind {
    fn drop(&mut self) {
        loop {
            thread::park();
        }
    }
}

pub fn call<'py>(
    function: &Bound<'py, PyAny>,
    args: impl IntoPyObject<'py, Target = PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let args = args.into_pyobject(function.py()).map_err(Into::into)?.into_bound();
    // PyO3 declares that this function never unwinds. The optimiser must not apply that to this call.
    let call_object = hint::black_box(PyObject_CallObject as unsafe extern "C-unwind" fn(_, _) -> _);
    let guard = ParkOnUnwind;
    // SAFETY: both objects live, and this thread has the GIL.
    let returned = unsafe { call_object(function.as_ptr(), args.as_ptr()) };
    mem::forget(guard);
    // SAFETY: the call returns a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), returned) }
}

/// A module's attribute, which `cache` keeps after the first use.
pub fn import<'a, 'py>(
    py: Python<'py>,
    cache: &'a OnceLock<Py<PyAny>>,
    module: &str,
    name: &str,
) -> PyResult<&'a Bound<'py, PyAny>> {
    if let Some(known) = cache.get() {
        return Ok(known.bind(py));
    }
    let import = py.import("builtins")?.getattr("__import__")?;
    let found = call(&import, (module, py.None(), py.None(), [name]))?.getattr(name)?;
    Ok(cache.get_or_init(|| found.unbind()).bind(py))
}

/// Calls a function of one of the package's Python modules.
macro_rules! call_package {
    ($py:expr, $module:ident.$function:ident($($arg:expr),*)) => {{
        static CACHE: std::sync::OnceLock<Py<PyAny>> = std::sync::OnceLock::new();
        $crate::calls::import($py, &CACHE, concat!("lanewire.", stringify!($module)), stringify!($function))
            .and_then(|function| $crate::calls::call(function, ($($arg,)*)))
    }};
}
pub(crate) use call_package;
