//! Keeps credentials out of the text of errors, logs and `Debug`, and has the macros that implement formatting.

/// Returns `text` with all recognisable credentials hidden: the text form of an [`Address`](crate::Address),
/// a [`Key`](crate::Key) as a decimal number, and the value after `SECRET=`. The text of every
/// [`Error`](crate::Error) is redacted in this way.
///
/// ```
/// # let context = lanewire::Context::builder().devices("lo").build()?;
/// let line = format!("joining {} at 10.0.0.7:7000", context.worker()?.address());
/// assert_eq!(lanewire::redact(&line), "joining lw:(hidden) at 10.0.0.7:7000");
/// # Ok::<(), lanewire::Error>(())
/// ```
pub fn redact(text: &str) -> String {
    let is_base64 = |letter: char| letter.is_ascii_alphanumeric() || letter == '-' || letter == '_';
    let (mut shown, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(start) = rest.find(is_base64) {
        shown.push_str(&rest[..start]);
        let word = rest[start..].split(|letter| !is_base64(letter)).next().unwrap_or_default();
        rest = &rest[start + word.len()..];
        let is_address = match word.as_bytes() {
            // An address without its prefix is recognised by its format number and its minimum length.
            [b'A', b'Q'..=b'Z' | b'a'..=b'f', ..] if word.len() >= 44 => true,
            // An address's secret starts after the 12th character, and no port number is that long.
            _ => word.len() > 12 && ends_with(&shown, "lw:"),
        };
        let is_key = word.parse().is_ok_and(may_be_key);
        shown.push_str(if is_address || is_key { HIDDEN } else { word });
        if ends_with(word, "secret") && rest.starts_with('=') {
            // The value may contain blanks and quotes. It extends to the line's last quote of the kind that
            // is open, or else to the end of the line.
            let line = rest.lines().next().unwrap_or_default();
            let open = shown.chars().rev().find(|letter| "\"'`".contains(*letter));
            rest = &rest[open.and_then(|quote| line.rfind(quote)).unwrap_or(line.len())..];
            shown.extend(["=", HIDDEN]);
        }
    }
    shown + rest
}

/// Implements `Debug` or `Display` with a format string and its arguments. Generic parameters go in brackets first.
macro_rules! impl_format {
    ($([$($generics:tt)*])? $Trait:ident for $Type:ty, |$this:ident| $($format:tt)+) => {
        impl<$($($generics)*)?> std::fmt::$Trait for $Type {
            fn fmt(&$this, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(out, $($format)+)
            }
        }
    };
}
pub(crate) use impl_format;

/// Redacts the `Debug` output of a message's arguments and user data, in which programs send keys.
pub(crate) struct Redacted<T>(pub T);

impl_format!([T: std::fmt::Debug] Debug for Redacted<T>, |self| "{}", redact(&format!("{:?}", self.0)));

/// Implements `Debug` with only the listed fields, so that a handle shows neither its internals nor a credential.
///
/// The list reads as a struct expression: `len` is that field, `len: self.len()` is any value, and a last `..`
/// marks the output as incomplete. Generic parameters go in brackets before the type.
macro_rules! impl_debug {
    ($([$($generics:tt)*])? $Name:ident $(<$($argument:tt),+>)?, |$this:ident| { $($fields:tt)* }) => {
        impl<$($($generics)*)?> std::fmt::Debug for $Name<$($($argument),+)?> {
            fn fmt(&$this, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                impl_debug!(@ out.debug_struct(stringify!($Name)), $this, $($fields)*)
            }
        }
    };
    (@ $out:expr, $this:ident,) => { $out.finish() };
    (@ $out:expr, $this:ident, ..) => { $out.finish_non_exhaustive() };
    (@ $out:expr, $this:ident, $name:ident $(, $($rest:tt)*)?) => {
        impl_debug!(@ $out, $this, $name: $this.$name, $($($rest)*)?)
    };
    (@ $out:expr, $this:ident, $name:ident: $value:expr $(, $($rest:tt)*)?) => {
        impl_debug!(@ $out.field(stringify!($name), &$value), $this, $($($rest)*)?)
    };
}
pub(crate) use impl_debug;

/// The text that replaces a credential.
pub(crate) const HIDDEN: &str = "(hidden)";

/// Whether a number has a key's format in its top four bits, and is not a round size.
pub(crate) fn may_be_key(number: u64) -> bool {
    number >> 60 == 1 && number.trailing_zeros() < 40
}

fn ends_with(text: &str, end: &str) -> bool {
    text.len() >= end.len() && text.as_bytes()[text.len() - end.len()..].eq_ignore_ascii_case(end.as_bytes())
}
