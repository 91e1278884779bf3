//! What the line-based formats share: skipping lines that are not data, and a cursor for parsing.

use crate::{snapshot::Rate, text::quoted, values::number};

/// The lines that are not blank, trimmed, with their numbers.
pub fn numbered(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let line_end = if text.contains('\n') { '\n' } else { '\r' };
    (1..).zip(text.split(line_end).map(strip_ansi_codes)).filter(|(_, line)| !line.is_empty())
}

/// Strips the ANSI codes, such as `ESC[32m`, that a terminal's log has around its lines.
fn strip_ansi_codes(line: &str) -> &str {
    fn after_code(rest: &str) -> Option<&str> {
        rest.trim_start_matches(|next: char| next.is_ascii_digit() || ";?".contains(next))
            .strip_prefix(['m', 'K', 'h', 'l'])
    }
    let mut line = line.trim();
    while let Some(rest) = line.strip_prefix("\x1b[").and_then(after_code) {
        line = rest.trim_start();
    }
    while let Some(at) =
        line.rfind('\x1b').filter(|&at| line[at + 1..].strip_prefix('[').and_then(after_code) == Some(""))
    {
        line = line[..at].trim_end();
    }
    line
}

/// Whether a line is a shell's prompt, with or without a command.
pub fn is_prompt(line: &str) -> bool {
    let Some(at) = line.find(['$', '#', '%', '>', '❯']) else { return false };
    let (before, mut after) = (&line[..at], line[at..].chars());
    let is_marked =
        after.next() != Some('#') || before.contains(['@', '~']) || !before.ends_with([' ', '\t', ':']);
    is_marked
        && !line.starts_with('>')
        && !before.contains(['"', '\'', '=', ','])
        && (!before.contains(';') || before.contains('\x1b'))
        && (after.next().is_none_or(char::is_whitespace) || before.contains('@'))
}

/// Whether a line is a comment, a shell prompt, or a diagnostic of `ibnetdiscover`.
pub fn is_noise(line: &str) -> bool {
    let first_word = line.split_whitespace().next().unwrap_or("");
    line.starts_with('#')
        || line.starts_with("DR path ")
        || first_word == "ibwarn:"
        || first_word.contains(".c:") && first_word.ends_with(';')
        || is_prompt(line)
}

/// The error text for a line that is neither noise nor valid in `format`.
pub fn unexpected_line(line: &str, format: &str) -> String {
    if line.starts_with(['<', '>']) {
        return "this is the output of `ibnetdiscover --diff`, which is not a whole fabric".into();
    }
    format!("{} is not a line of {format}", quoted(line))
}

/// The part of a line that has not been parsed yet.
pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    /// Consumes `token` if it comes next.
    pub fn skip(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    pub fn word(&mut self) -> &'a str {
        let rest = self.0.trim_start();
        let word;
        (word, self.0) = rest.split_at(rest.find(char::is_whitespace).unwrap_or(rest.len()));
        word
    }

    pub fn number<T: TryFrom<u64>>(&mut self, what: &str) -> Result<T, String> {
        to_number(self.word(), what)
    }

    /// Consumes and returns the text between `open` and `close`, if `open` comes next.
    pub fn enclosed(&mut self, open: &str, close: char) -> Result<Option<&'a str>, String> {
        if !self.skip(open) {
            return Ok(None);
        }
        let inside;
        (inside, self.0) =
            self.0.split_once(close).ok_or_else(|| format!("a closing `{close}` is missing"))?;
        Ok(Some(inside))
    }

    pub fn required(&mut self, open: &str, close: char, what: &str) -> Result<&'a str, String> {
        self.enclosed(open, close)?.ok_or_else(|| expected(what, self.0.trim()))
    }
}

pub fn to_number<T: TryFrom<u64>>(word: &str, what: &str) -> Result<T, String> {
    number(word).ok_or_else(|| expected(what, word))
}

pub fn expected(what: &str, found: &str) -> String {
    match found {
        "" => format!("the line ends where {what} should be"),
        _ => format!("expected {what}, found {}", quoted(found)),
    }
}

/// `ibnetdiscover` prints question marks for a width or a speed that it does not know.
pub fn rate(width: &str, speed: &str) -> Result<Rate, String> {
    fn known<T: std::str::FromStr<Err = crate::Error>>(word: &str) -> Result<Option<T>, String> {
        let is_known = !word.trim_start_matches('?').is_empty();
        is_known.then(|| word.parse().map_err(|error: crate::Error| error.to_string())).transpose()
    }
    Ok(Rate { width: known(width)?, speed: known(speed)? })
}
