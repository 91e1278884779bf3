//! What the line-based formats share: skipping lines that are not data, and a cursor for parsing.

use super::terminal;
use crate::{snapshot::Rate, text::quoted, values::number};

/// Undoes what a wiki or a word processor does to pasted output. The tools themselves print only ASCII.
pub fn without_typography(text: &str) -> String {
    let plain = |character| match character {
        '\u{a0}' => ' ',
        '‘' | '’' => '\'',
        '“' | '”' => '"',
        '–' | '—' => '-',
        other => other,
    };
    text.chars().map(plain).collect()
}

/// All the lines, as they are.
pub fn split(text: &str) -> impl Iterator<Item = &str> {
    text.split(if text.contains('\n') { '\n' } else { '\r' })
}

/// The lines that are not blank, trimmed, with their numbers. What follows a carriage return within a line, as
/// after a pager's prompt, is a line of its own with the same number.
pub fn numbered(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(split(text))
        .flat_map(|(number, line)| line.split('\r').map(move |part| (number, terminal::without_margin(part))))
        .filter(|(_, line)| !line.is_empty())
}

/// Drops the output of other commands from a terminal's log: the lines from a prompt up to the next record.
pub fn of_one_command<'a>(
    lines: impl Iterator<Item = (usize, &'a str)>,
    is_record: fn(&str) -> bool,
) -> impl Iterator<Item = (usize, &'a str)> {
    let mut is_other = false;
    lines.filter(move |(_, line)| {
        is_other = (is_other || terminal::is_prompt(line)) && !is_record(line);
        !is_other || line.starts_with('#')
    })
}

/// Whether a line is a comment, a part of a terminal's log, or a diagnostic of infiniband-diags.
pub fn is_noise(line: &str) -> bool {
    let first_word = line.split_whitespace().next().unwrap_or("");
    line.starts_with('#')
        || line.starts_with("DR path ")
        || first_word == "ibwarn:"
        || first_word.contains(".c:") && first_word.ends_with(';')
        || terminal::is_prompt(line)
        || terminal::is_remark(line)
}

/// The error text for a line that is neither noise nor valid in `format`.
pub fn unexpected_line(line: &str, format: &str) -> String {
    if line.starts_with(['<', '>']) {
        return "this is the output of `--diff`, which is not a whole fabric".into();
    }
    format!("{} is not a line of {format}", quoted(line))
}

/// The error text for a port and its peer that a listing has had before.
pub fn listed_again(first_line: usize) -> String {
    format!("this cable is already on line {first_line}; keep one listing in a file")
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

/// Parses a word, unless it is empty or the question marks that stand for an unknown value.
pub fn known<T: std::str::FromStr<Err = crate::Error>>(word: &str) -> Result<Option<T>, String> {
    let is_known = !word.trim_start_matches('?').is_empty();
    is_known.then(|| word.parse().map_err(|error: crate::Error| error.to_string())).transpose()
}

pub fn rate(width: &str, speed: &str) -> Result<Rate, String> {
    Ok(Rate { width: known(width)?, speed: known(speed)? })
}

/// A number as C reads it, where a leading zero means octal.
pub fn c_number(text: &str) -> Option<u64> {
    match text.strip_prefix('0') {
        Some(digits) if digits.starts_with(|first: char| first.is_ascii_digit()) => {
            u64::from_str_radix(digits, 8).ok()
        }
        _ => number(text),
    }
}
