//! Untrusted text, escaped so that it cannot control a terminal.

use std::fmt::{self, Display, Write};

/// Untrusted text, such as a node's description.
///
/// It is displayed with escapes in place of control characters and of those that reorder a line.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "subnet", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct Text(Box<str>);

impl Text {
    /// The text as it came, without escapes.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether a terminal would act on this character instead of showing it.
    pub fn is_unsafe(character: char) -> bool {
        character.is_control()
            || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Display for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match Self::is_unsafe(character) {
            true => write!(out, "{}", character.escape_default()),
            false => out.write_char(character),
        })
    }
}

/// The start of some input, in quotes, for an error message.
pub(crate) fn quoted(input: &str) -> String {
    let end = input.char_indices().nth(70).map_or(input.len(), |(at, _)| at);
    format!("`{}{}`", Text::from(&input[..end]), if end < input.len() { "…" } else { "" })
}

pub(crate) fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
