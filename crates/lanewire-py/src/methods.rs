//! Writes each operation once, for its blocking form and its `start_` form.

/// The `#[pymethods]` of a class: its plain methods, and then its operations. An operation has two names and one
/// signature, and its body gets the [`Way`](crate::request::Way) of the form that was called.
///
/// PyO3 takes one such block for a class, as several would need load-time constructors.
macro_rules! methods {
    (
        impl $Class:ident { $($plain:tt)* }
        $(
            $(#[doc = $doc:tt])+
            $(#[pyo3 $options:tt])+
            fn $blocking:ident, $start:ident $parameters:tt = |$way:ident| $body:block
        )*
    ) => {
        #[pymethods]
        impl $Class {
            $($plain)*
            $(
                $(#[doc = $doc])+
                $(#[pyo3 $options])+
                fn $blocking $parameters -> $crate::request::Answer {
                    let $way = $crate::request::Way::Block;
                    $body
                }

                #[doc = concat!("Starts `", stringify!($blocking), "`, and gives its request.")]
                $(#[pyo3 $options])+
                fn $start $parameters -> $crate::request::Answer {
                    let $way = $crate::request::Way::Start;
                    $body
                }
            )*
        }
    };
}
pub(crate) use methods;
