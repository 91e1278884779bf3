//! Reads the arguments that many calls share.

use std::time::Duration;

use lanewire::{Active, Endpoint, Envelope, Filter, Level, NumberType, Operation, Side, Until};
use pyo3::{
    conversion::FromPyObjectOwned,
    exceptions::PyTypeError,
    prelude::*,
    types::{PyDict, PyList, PyString, PyTuple, PyType},
};

use crate::error::{CallError, Result};

/// `None` stands for no limit, as does infinity.
#[inline]
pub fn timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    match seconds {
        None => Ok(None),
        Some(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).ok()),
        Some(seconds) => {
            Err(CallError::invalid(format!("a timeout is 0 or more seconds, or None, not {seconds}")))
        }
    }
}

fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        CallError::invalid(format!("there is no {what} {name:?}; choose from {}", names.join(", ")))
    })
}

#[inline]
pub fn level(name: &str) -> Result<Level> {
    if name == "local" {
        return Ok(Level::Local);
    }
    let levels = [("local", Level::Local), ("delivered", Level::Delivered), ("matched", Level::Matched)];
    choose("level", name, &levels)
}

pub fn side(name: &str) -> Result<Side> {
    choose("side", name, &[("low", Side::Low), ("high", Side::High)])
}

pub fn operation(name: &str) -> Result<Operation> {
    let operations = [
        ("sum", Operation::Sum),
        ("average", Operation::Average),
        ("product", Operation::Product),
        ("min", Operation::Min),
        ("max", Operation::Max),
        ("and", Operation::And),
        ("or", Operation::Or),
        ("xor", Operation::Xor),
        ("logical_and", Operation::LogicalAnd),
        ("logical_or", Operation::LogicalOr),
        ("logical_xor", Operation::LogicalXor),
        ("replace", Operation::Replace),
        ("keep", Operation::Keep),
    ];
    choose("operation", name, &operations)
}

/// Takes a name, a dtype of NumPy or PyTorch, or a class such as `numpy.int32` or `float`.
pub fn number_type(dtype: Option<&Bound<'_, PyAny>>) -> Result<NumberType> {
    let Some(dtype) = dtype else { return Ok(NumberType::I64) };
    let name = dtype.cast::<PyType>().map_or_else(|_| dtype.str(), PyTypeMethods::name)?;
    let name = name.to_str()?;
    let types = [
        ("int8", NumberType::I8),
        ("uint8", NumberType::U8),
        ("int16", NumberType::I16),
        ("uint16", NumberType::U16),
        ("int32", NumberType::I32),
        ("uint32", NumberType::U32),
        ("int64", NumberType::I64),
        ("uint64", NumberType::U64),
        ("float32", NumberType::F32),
        ("float64", NumberType::F64),
        ("int", NumberType::I64),
        ("float", NumberType::F64),
    ];
    choose("atomic dtype", name.strip_prefix("torch.").unwrap_or(name), &types)
}

/// Runs `$body` with `$T` standing for the type that `$number` names.
macro_rules! with_number {
    ($number:expr, $T:ident => $body:expr) => {
        $crate::arguments::with_number!(@ $number, $T, $body,
            I8 i8 U8 u8 I16 i16 U16 u16 I32 i32 U32 u32 I64 i64 U64 u64 F32 f32 F64 f64)
    };
    (@ $number:expr, $T:ident, $body:expr, $($name:ident $type:ident)*) => {
        match $number {
            $(lanewire::NumberType::$name => {
                type $T = $type;
                $body
            })*
            _ => unreachable!("this module names no other type"),
        }
    };
}
pub(crate) use with_number;

#[inline]
pub fn envelope(
    tag: u64,
    channel: u16,
    data: Option<u64>,
    level: Level,
    seconds: Option<f64>,
) -> Result<Envelope> {
    let envelope = Envelope::tag(tag).channel(channel).level(level);
    let envelope = data.map_or(envelope, |data| envelope.data(data));
    Ok(timeout(seconds)?.map_or(envelope, |timeout| envelope.timeout(timeout)))
}

#[inline]
pub fn filter(
    tag: Option<u64>,
    source: Option<Endpoint>,
    mask: Option<u64>,
    channel: u16,
    seconds: Option<f64>,
) -> Result<Filter> {
    let filter = match (tag, mask) {
        (Some(tag), mask) => Filter::tag(tag).mask(mask.unwrap_or(u64::MAX)),
        (None, None) => Filter::any(),
        (None, Some(_)) => return Err(CallError::invalid("a mask needs a tag to compare with")),
    };
    let filter = source.map_or(filter, |source| filter.source(source)).channel(channel);
    Ok(timeout(seconds)?.map_or(filter, |timeout| filter.timeout(timeout)))
}

pub fn until(value: u64, source: Option<Endpoint>, seconds: Option<f64>) -> Result<Until> {
    let until = source.map_or(Until::value(value), |source| Until::value(value).source(source));
    Ok(timeout(seconds)?.map_or(until, |timeout| until.timeout(timeout)))
}

pub fn active<'a>(
    handler: u16,
    args: &'a [u64],
    level_name: &str,
    seconds: Option<f64>,
) -> Result<Active<'a>> {
    let active = Active::handler(handler).args(args).level(level(level_name)?);
    Ok(timeout(seconds)?.map_or(active, |timeout| active.timeout(timeout)))
}

pub fn is_list(value: &Bound<'_, PyAny>) -> bool {
    value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>()
}

/// The items of a list or a tuple, or else the value alone. It does not recurse, as a list may contain itself.
pub fn parts_of<'py>(value: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    if is_list(value) { value.try_iter()?.collect() } else { Ok(vec![value.clone()]) }
}

pub type Args<'a, 'py> = &'a Bound<'py, PyTuple>;
pub type Keywords<'a, 'py> = &'a Bound<'py, PyDict>;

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

    /// `None` also if the caller gave Python's.
    #[inline]
    pub fn optional(&self) -> Option<&Bound<'py, PyAny>> {
        self.value.as_ref().filter(|value| !value.is_none())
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

    /// As a [`timeout`], for library calls that take no `Option`.
    #[inline]
    pub fn limit(&self) -> Result<Duration> {
        Ok(timeout(self.or(None)?)?.unwrap_or(Duration::MAX))
    }

    #[cold]
    fn named(&self, error: PyErr) -> PyErr {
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
