//! Printing an answer as text or as JSON.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
};

use anyhow::{Context, Result};
use lanewire_fabric::Text;
use serde::Serialize;
use serde_json::{Serializer, ser::Formatter};

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Format {
    pub fn print(self, answer: &(impl Display + Serialize)) -> Result<()> {
        self.print_either(answer, answer)
    }

    pub fn print_either(self, text: &dyn Display, data: &impl Serialize) -> Result<()> {
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        let written = match self.json {
            true => data
                .serialize(&mut Serializer::with_formatter(&mut out, TerminalSafe))
                .map_err(io::Error::from),
            false => write!(out, "{text}"),
        };
        match written.and_then(|()| writeln!(out)).and_then(|()| out.flush()) {
            // The exit status still carries the answer, as in `check | head`.
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.context("cannot write to standard output"),
        }
    }
}

/// A JSON formatter that also escapes the characters that terminals act on. JSON itself requires that only
/// for those below U+0020.
struct TerminalSafe;

impl Formatter for TerminalSafe {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, mut text: &str) -> io::Result<()> {
        while let Some((at, character)) =
            text.char_indices().find(|(_, character)| Text::is_unsafe(*character))
        {
            write!(out, "{}\\u{:04x}", &text[..at], u32::from(character))?;
            text = &text[at + character.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}
