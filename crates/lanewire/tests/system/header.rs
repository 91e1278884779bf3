//! Has the C compiler check statements about a header.

use std::{
    io::Write,
    process::{Command, Stdio},
};

/// The statements that a struct has Rust's size, by the comparison given, and its offsets.
macro_rules! facts {
    ($keyword:literal; $($whole:ident $name:ident { $($field:ident),* })*) => {
        [$(
            format!("sizeof({} {}) {} {}", $keyword, stringify!($name), $whole, size_of::<$name>()),
            $(format!("offsetof({} {}, {}) == {}", $keyword, stringify!($name), stringify!($field), offset_of!($name, $field)),)*
        )*]
    };
}

/// Compiles a source, followed by an assertion of each fact and of each constant's value.
pub fn check(
    flags: &[&str],
    source: &str,
    facts: impl IntoIterator<Item = String>,
    constants: &[(&str, u32)],
) {
    let facts = facts.into_iter().chain(constants.iter().map(|(name, value)| format!("{name} == {value}")));
    let assertions: String = facts.map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n")).collect();
    let mut compiler = Command::new("cc")
        .args(flags)
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    write!(compiler.stdin.take().unwrap(), "#include <stddef.h>\n{source}\n{assertions}").unwrap();
    assert!(compiler.wait().unwrap().success());
}
