//! The type of a collective's elements, as ranks compare it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use crate::{memory::Element, redaction::impl_format, wire::collective::Signature};

/// The types whose names every rank can recover from their codes, also with the prefix [`SWAPPED`]: each
/// family of numbers with its widths in bits, and `bool`.
const KNOWN: [(&str, &[u32]); 5] = [
    ("int", &[8, 16, 32, 64, 128]),
    ("uint", &[8, 16, 32, 64, 128]),
    ("float", &[16, 32, 64, 128]),
    ("bfloat", &[16]),
    ("complex", &[64, 128, 256]),
];
const SWAPPED: &str = if cfg!(target_endian = "little") { "big-endian " } else { "little-endian " };

/// The first types that this process has [named](ElementType::named), so that errors can give their names in
/// place of their codes. Slots are filled in order, and never emptied.
static NAMED: [OnceLock<ElementType>; 256] = [const { OnceLock::new() }; 256];
/// The text in an error for a type whose name is unknown. Its code follows in hexadecimal.
const UNNAMED: &str = "a type with the code ";

/// The type of a collective's elements, on which all members must agree.
///
/// A collective takes the type from its slices. Numbers have NumPy's names, such as `float64` and `uint8`. An
/// array has the type of its elements, and any other type is identified by its name without the module path.
/// A program that passes typed data as bytes states the type with
/// [`Group::with_element_type`](crate::Group::with_element_type).
///
/// ```
/// # use lanewire::ElementType;
/// assert!(ElementType::of::<[f32; 3]>().agrees_with(&ElementType::named("float32")));
/// assert!(!ElementType::of::<i32>().agrees_with(&ElementType::of::<f32>()));
/// assert!(ElementType::BYTES.agrees_with(&ElementType::of::<f32>()));
/// ```
#[derive(Clone)]
pub struct ElementType {
    code: u32,
    name: Name,
}

#[derive(Clone)]
enum Name {
    Static(&'static str),
    Shared(Arc<str>),
}

impl ElementType {
    /// Plain bytes, which agree with every type. `u8` does not.
    pub const BYTES: Self = Self { code: 0, name: Name::Static("plain bytes") };

    /// The type of a slice of `T`.
    #[inline(always)]
    pub fn of<T: Element>() -> Self {
        let name = T::type_name();
        Self {
            code: const { code_of_number(T::NUMBER) }.unwrap_or_else(|| code_of(name)),
            name: Name::Static(name),
        }
    }

    /// The type with this name.
    pub fn named(name: &str) -> Self {
        let element = Self { code: code_of(name), name: Name::Shared(name.into()) };
        _ = NAMED.iter().find(|slot| slot.get_or_init(|| element.clone()).code == element.code);
        element
    }

    /// Whether two members may pass these types to the same collective.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.code == other.code || self.is_bytes() || other.is_bytes()
    }

    /// Whether it is [`BYTES`](Self::BYTES).
    pub fn is_bytes(&self) -> bool {
        self.code == 0
    }

    #[inline(always)]
    pub(super) fn code(&self) -> u32 {
        self.code
    }
}

const fn code_of_number(name: Option<&str>) -> Option<u32> {
    if let Some(name) = name { Some(code_of(name)) } else { None }
}

/// Hashes a name with FNV-1a. Module paths are left out, as they differ between programs that share a type.
/// The code's low 16 bits are never 0.
const fn code_of(name: &str) -> u32 {
    let (bytes, mut at) = (name.as_bytes(), 0);
    let mut hash = 0xcbf2_9ce4_8422_2325u64;
    let mut before_word = hash;
    while at < bytes.len() {
        let byte = bytes[at];
        at += 1;
        if byte == b':' && at < bytes.len() && bytes[at] == b':' {
            (hash, at) = (before_word, at + 1);
            continue;
        }
        hash = (hash ^ byte as u64).wrapping_mul(0x100_0000_01b3);
        if byte.is_ascii() && !byte.is_ascii_alphanumeric() && byte != b'_' {
            before_word = hash;
        }
    }
    let code = (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - Signature::TYPE_BITS)) as u32;
    if code as u16 == 0 { code | 1 } else { code }
}

fn without_paths(name: &str) -> String {
    let (paths, last) = name.rsplit_once("::").unwrap_or(("", name));
    let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    paths.split("::").map(|part| part.trim_end_matches(is_in_word)).chain([last]).collect()
}

fn known_names() -> impl Iterator<Item = String> {
    let numbers =
        KNOWN.iter().flat_map(|(family, widths)| widths.iter().map(move |bits| format!("{family}{bits}")));
    numbers.chain(["bool".into()]).flat_map(|name| [format!("{SWAPPED}{name}"), name])
}

/// The name of the type whose code, under `mask`, equals `code`. `own` is this rank's type, if the caller
/// knows it.
pub fn name_of(code: u32, mask: u32, own: Option<&ElementType>) -> String {
    match own {
        _ if code == 0 => ElementType::BYTES.to_string(),
        Some(own) if own.code & mask == code => own.to_string(),
        _ => known_names()
            .find(|name| code_of(name) & mask == code)
            .or_else(|| local_name(code, mask))
            .unwrap_or_else(|| format!("{UNNAMED}{code:x}")),
    }
}

fn local_name(code: u32, mask: u32) -> Option<String> {
    NAMED.iter().map_while(OnceLock::get).find(|it| it.code & mask == code).map(ElementType::to_string)
}

/// Replaces the type codes in another rank's error with names, where this process knows them.
pub fn with_local_names(text: &str) -> String {
    let mut parts = text.split(UNNAMED);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        let (digits, rest) = part.split_at(part.find(|c: char| !c.is_ascii_hexdigit()).unwrap_or(part.len()));
        // An error about an earlier collective has only the low 16 bits of the code.
        let name = u32::from_str_radix(digits, 16)
            .ok()
            .and_then(|code| local_name(code, u32::MAX).or_else(|| local_name(code, 0xffff)));
        match name {
            Some(name) => format!("{text}{name:.80}{rest}"),
            None => format!("{text}{UNNAMED}{part}"),
        }
    })
}

impl fmt::Display for ElementType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Name::Static(name) => out.pad(&without_paths(name)),
            Name::Shared(name) => out.pad(name),
        }
    }
}

impl_format!(Debug for ElementType, |self| "ElementType({})", self);

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn known_types_differ_even_in_their_short_codes() {
        for name in known_names() {
            assert_eq!(name_of(code_of(&name) & 0xffff, 0xffff, None), name);
        }
    }

    #[test]
    fn paths_play_no_part_in_a_name_or_a_code() {
        assert_eq!(without_paths("a::b::Pair<c::X, f32>"), "Pair<X, f32>");
        assert_eq!(code_of("a::b::Pair<c::X, f32>"), code_of("Pair<X, f32>"));
        assert_ne!(code_of("a::Pair<X, f32>"), code_of("a::Pair<X, i32>"));
        assert_ne!(code_of("{x: int8}"), code_of("{y: int8}"));
    }
}
