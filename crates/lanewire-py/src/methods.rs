//! Generates an operation's blocking form and its `start_` form from one definition.

/// The `#[pymethods]` of a class: its plain methods, its getters, and then its operations. An operation has two names
/// and one signature, and its body gets the [`CallMode`](crate::request::CallMode) of the form that was called.
///
/// PyO3 allows one such block for a class, as several would need load-time constructors.
macro_rules! methods {
    (
        impl $Class:ident { $($plain:tt)* }
        $(getters {$(
            $(#[doc = $getter_doc:tt])+
            fn $getter:ident $(<$py:lifetime>)? ($($receiver:tt)+) -> $Type:ty = $value:expr;
        )+})?
        $(
            $(#[doc = $doc:tt])+
            $(#[pyo3 $options:tt])+
            fn $blocking:ident, $start:ident $parameters:tt = |$mode:ident| $body:block
        )*
    ) => {
        #[pymethods]
        impl $Class {
            $($plain)*
            $($(
                $(#[doc = $getter_doc])+
                #[getter]
                fn $getter $(<$py>)? ($($receiver)+) -> $Type { $value }
            )+)?
            $(
                $(#[doc = $doc])+
                $(#[pyo3 $options])+
                fn $blocking $parameters -> $crate::request::CallResult {
                    let $mode = $crate::request::CallMode::Block;
                    $body
                }

                #[doc = concat!("Starts `", stringify!($blocking), "`, and gives its request.")]
                $(#[pyo3 $options])+
                fn $start $parameters -> $crate::request::CallResult {
                    let $mode = $crate::request::CallMode::Start;
                    $body
                }
            )*
        }
    };
}
pub(crate) use methods;
