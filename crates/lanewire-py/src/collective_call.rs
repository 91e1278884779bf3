//! One call of a collective, from its raw arguments until it has started.
//!
//! Any error before the start must fail the group, or this rank's next collective would be matched with the others'
//! current one. PyO3 raises argument errors before a method's body runs, so collectives parse their arguments here.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use pyo3::{
    conversion::FromPyObjectOwned,
    exceptions::PyTypeError,
    prelude::*,
    types::{PyDict, PyString, PyTuple},
};

use crate::{
    arguments,
    error::Result,
    outcome::Finish,
    request::{CallMode, CallResult, run},
    worker::Worker,
};

pub type Args<'a, 'py> = &'a Bound<'py, PyTuple>;
pub type Keywords<'a, 'py> = &'a Bound<'py, PyDict>;

pub struct CollectiveCall<'a, 'py> {
    worker: &'a Bound<'py, Worker>,
    mode: CallMode,
    has_started: AtomicBool,
}

impl<'a, 'py> CollectiveCall<'a, 'py> {
    /// Runs `body`, and refuses the collective if that fails before it has [started](Self::start) it.
    #[inline]
    pub fn make(
        worker: &'a Bound<'py, Worker>,
        group: &lanewire::Group,
        mode: CallMode,
        body: impl FnOnce(&Self) -> CallResult,
    ) -> CallResult {
        let call = Self { worker, mode, has_started: AtomicBool::new(false) };
        body(&call).map_err(|error| {
            if call.has_started.load(Relaxed) {
                return error;
            }
            let error = PyErr::from(error);
            group.refuse(error.value(worker.py()));
            error.into()
        })
    }

    #[inline]
    pub fn start<B: Send + 'static>(
        &self,
        finish: impl Finish<B>,
        start: impl FnOnce(&mut lanewire::Worker) -> lanewire::Request<B> + Send,
    ) -> CallResult {
        let has_started = &self.has_started;
        run(self.worker, self.mode, finish, |worker| {
            has_started.store(true, Relaxed);
            start(worker)
        })
    }
}

/// A parameter, and the value that the caller gave it.
pub struct Argument<'py> {
    name: &'static str,
    value: Option<Bound<'py, PyAny>>,
}

/// Binds arguments to parameters, as Python would. The first `positional` may be given without their names.
#[inline]
pub fn bind<'py, const N: usize>(
    args: Args<'_, 'py>,
    keywords: Option<Keywords<'_, 'py>>,
    positional: usize,
    names: [&'static str; N],
) -> PyResult<[Argument<'py>; N]> {
    if args.len() > positional {
        let text = format!("this call takes at most {positional} positional arguments, not {}", args.len());
        return Err(PyTypeError::new_err(text));
    }
    let mut given = args.iter();
    let mut bound = names.map(|name| Argument { name, value: given.next() });
    for (name, value) in keywords.into_iter().flatten() {
        let name = name.cast::<PyString>()?.to_str()?;
        let Some(argument) = bound.iter_mut().find(|argument| argument.name == name) else {
            return Err(PyTypeError::new_err(format!("unexpected keyword argument '{name}'")));
        };
        if argument.value.replace(value).is_some() {
            return Err(PyTypeError::new_err(format!("multiple values for argument '{name}'")));
        }
    }
    Ok(bound)
}

impl<'py> Argument<'py> {
    #[inline]
    pub fn object(&self) -> PyResult<&Bound<'py, PyAny>> {
        self.value
            .as_ref()
            .ok_or_else(|| PyTypeError::new_err(format!("missing required argument '{}'", self.name)))
    }

    #[inline]
    pub fn required<T: FromPyObjectOwned<'py>>(&self) -> PyResult<T> {
        self.object()?.extract().map_err(|error: T::Error| self.named(error.into()))
    }

    #[inline]
    pub fn or<T: FromPyObjectOwned<'py>>(&self, default: T) -> PyResult<T> {
        if self.value.is_some() { self.required() } else { Ok(default) }
    }

    #[inline]
    pub fn text_or(&self, default: &'static str) -> PyResult<&str> {
        let Some(value) = &self.value else { return Ok(default) };
        value.cast::<PyString>().map_err(|error| self.named(error.into()))?.to_str()
    }

    /// As a timeout in seconds.
    #[inline]
    pub fn limit(&self) -> Result<Duration> {
        arguments::limit(self.or(None)?)
    }

    #[cold]
    pub fn named(&self, error: PyErr) -> PyErr {
        Python::attach(|py| {
            let text = format!("argument '{}': {}", self.name, error.value(py));
            if error.get_type(py).is(py.get_type::<PyTypeError>()) {
                PyTypeError::new_err(text)
            } else {
                error
            }
        })
    }
}
