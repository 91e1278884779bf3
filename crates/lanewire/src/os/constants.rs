//! Declares a C header's constants, and lists them for the test that compares them with that header.

macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => {
        $(pub const $name: u32 = $value;)*
        #[cfg(test)]
        #[allow(dead_code, reason = "the test of the header includes this file")]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}
