//! The site's and the user's file of settings: where they are, and their syntax.
//!
//! No error here quotes a line, as any line that cannot be understood may be a secret.

use std::{
    env,
    fs::File,
    io::{self, Read},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use super::{Given, NAMES, SettingSource, names, plain_name, variable};
use crate::error::{Error, ErrorKind, Result};

pub const SITE_VARIABLE: &str = "LANEWIRE_SITE_FILE";
pub const USER_VARIABLE: &str = "LANEWIRE_USER_FILE";
/// Far more than any real file has. It ends the reading of a wrong one, such as `/dev/zero`.
const LONGEST_FILE: u64 = 1 << 20;
/// The pairs of quotes, with those that word processors put in their place.
const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

/// Where a file of settings is looked for.
pub struct Place {
    pub path: PathBuf,
    /// The variable that named the file. Such a file must exist.
    named_by: Option<&'static str>,
    /// The permission bits that forbid a secret in the file. A site may share its secret with a group.
    exposing_bits: u32,
}

/// The site's file, and then the user's.
pub fn places() -> Vec<Place> {
    let path_in = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let directory_in = |name| path_in(name).filter(|path| path.is_absolute());
    let of_user = directory_in("XDG_CONFIG_HOME").or_else(|| Some(directory_in("HOME")?.join(".config")));
    let place = |name, directory: Option<PathBuf>, exposing_bits| match path_in(name) {
        Some(path) => Some(Place { path, named_by: Some(name), exposing_bits }),
        None => Some(Place { path: directory?.join("lanewire.conf"), named_by: None, exposing_bits }),
    };
    let places = [place(SITE_VARIABLE, Some("/etc".into()), 0o004), place(USER_VARIABLE, of_user, 0o044)];
    places.into_iter().flatten().collect()
}

impl Place {
    /// The file's settings, in the order of its lines.
    pub(super) fn read(&self) -> Result<Vec<Given>> {
        if self.named_by.is_none() && self.is_absent() {
            return Ok(Vec::new());
        }
        let (text, mode) = self.contents().map_err(|cause| {
            let named_by = self.named_by.map(|name| format!(", which {name} names")).unwrap_or_default();
            let text = format!("cannot read {}{named_by}: {cause}", self.path.display());
            Error::new(ErrorKind::Config, text)
        })?;
        let settings = parse(&self.path, &text)?;
        match settings.iter().find(|given| given.name == "secret" && !given.value.is_empty()) {
            Some(secret) if mode & self.exposing_bits != 0 => Err(secret.source.error(
                "other users can read this file, so it must not hold the secret; run `chmod 600` on it, and choose a new secret",
            )),
            _ => Ok(settings),
        }
    }

    /// A directory that cannot be entered counts as empty: a process that changed its user often keeps the old `HOME`.
    fn is_absent(&self) -> bool {
        use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        self.path
            .metadata()
            .is_err_and(|cause| matches!(cause.kind(), NotFound | NotADirectory | PermissionDenied))
    }

    fn contents(&self) -> io::Result<(String, u32)> {
        // Opening a FIFO or reading a terminal would otherwise wait for ever.
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(&self.path)?;
        let (metadata, mut bytes) = (file.metadata()?, Vec::new());
        if metadata.file_type().is_fifo() {
            return Err(io::Error::other("it is a pipe (FIFO); put the settings in a regular file"));
        }
        let mode = metadata.mode();
        if file.take(LONGEST_FILE + 1).read_to_end(&mut bytes)? as u64 > LONGEST_FILE {
            return Err(io::Error::other("it is longer than 1 MiB"));
        }
        // A comment in another encoding does no harm.
        Ok((String::from_utf8_lossy(&bytes).into_owned(), mode))
    }
}

/// The settings in a file's text. Their values are not checked yet.
pub(crate) fn parse(path: &Path, text: &str) -> Result<Vec<Given>> {
    let mut settings = Vec::new();
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let source = SettingSource::File { path: path.into(), line: index + 1 };
        if let Some((name, value)) = parse_line(line).map_err(|why| source.error(&why))? {
            settings.push(Given { name, value: value.into(), source });
        }
    }
    Ok(settings)
}

fn parse_line(line: &str) -> Result<Option<(String, &str)>, String> {
    let line = line.trim_start_matches('\u{feff}').trim();
    let code = without_comment(line);
    if code.is_empty() || line.starts_with(';') || code.eq_ignore_ascii_case("[lanewire]") {
        return Ok(None);
    }
    check_encoding(code)?;
    let is_command = |word: &str| ["export", "setenv"].iter().any(|it| word.eq_ignore_ascii_case(it));
    let line = match line.split_once(char::is_whitespace) {
        Some((word, rest)) if is_command(word) => rest.trim_start(),
        _ => line,
    };
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    let (name, rest) = line.split_at(line.find(|letter| !is_in_name(letter)).unwrap_or(line.len()));
    let value = match rest.trim_start().strip_prefix(['=', ':']) {
        Some(value) if !name.is_empty() => value,
        None if rest.starts_with(char::is_whitespace) && !without_comment(rest).is_empty() => rest,
        _ => return Err("write NAME=VALUE, or start a comment with #".into()),
    };
    let name = plain_name(name);
    if !NAMES.contains(&name.as_str()) {
        return Err(why_unknown(&name));
    }
    let value = if name == "secret" { secret_in(value)? } else { value_in(value)? };
    // Between quotes, a value goes on after a `#`.
    check_encoding(value)?;
    Ok(Some((name, value)))
}

fn check_encoding(text: &str) -> Result<(), &'static str> {
    match text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        true => Err("this is not UTF-8 text; save the file as UTF-8"),
        false => Ok(()),
    }
}

fn why_unknown(name: &str) -> String {
    match names::setting_meant_by(name) {
        _ if names::OTHER_VARIABLES.contains(&variable(name).as_str()) => {
            format!("{} is read only from the environment", variable(name))
        }
        Some(meant) => format!("there is no such setting; did you mean {}?", variable(meant)),
        None => format!("there is no such setting; the settings are {}", NAMES.join(", ")),
    }
}

/// As in a shell, `#` starts a comment only at the start of a word.
fn without_comment(text: &str) -> &str {
    let starts_word = |&at: &usize| text[..at].chars().next_back().is_none_or(char::is_whitespace);
    let end = text.match_indices('#').map(|(at, _)| at).find(starts_word);
    text[..end.unwrap_or(text.len())].trim()
}

/// What stands between the quotes at the start of `text`, and whether it is the whole value.
fn quoted(text: &str) -> Result<Option<(&str, bool)>, &'static str> {
    let opened = |&(open, close): &(char, char)| Some((text.trim_start().strip_prefix(open)?, close));
    let Some((rest, close)) = QUOTES.iter().find_map(opened) else { return Ok(None) };
    let (inside, after) = rest.split_once(close).ok_or("the quote is not closed")?;
    Ok(Some((inside, ["", ";"].contains(&without_comment(after)))))
}

fn value_in(text: &str) -> Result<&str, &'static str> {
    let value = match quoted(text)? {
        Some((inside, true)) => inside,
        // A list may quote each of its names.
        _ => without_comment(text).trim_end_matches(';'),
    };
    // An error about this value would show the secret that follows it.
    if value.to_lowercase().contains("secret") {
        Err("write each setting on a line of its own")
    } else {
        Ok(value)
    }
}

/// Any text is a valid secret, so a misreading would go unnoticed. What a shell would read differently is refused.
fn secret_in(text: &str) -> Result<&str, &'static str> {
    let is_literal = text.trim_start().starts_with('\'');
    let (secret, is_clear) = match quoted(text)? {
        Some(found) => found,
        None => (without_comment(text), !text.starts_with('#') && !without_comment(text).ends_with(';')),
    };
    if is_clear && (is_literal || !secret.contains(['$', '`', '\\'])) {
        Ok(secret)
    } else {
        Err("put the secret itself in single quotes; no shell reads this file, so nothing is expanded")
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Result<Vec<String>> {
        let show = |given: Given| format!("{} {} {}", given.source, given.name, given.value);
        Ok(parse(Path::new("f"), text)?.into_iter().map(show).collect())
    }

    #[test]
    fn a_line_is_read_as_people_write_it() {
        for line in [
            "LANEWIRE_PEER_TIMEOUT=30 s",
            "\u{feff}peer_timeout = 30 s\r\n",
            "\t Peer-Timeout\t=\u{a0}30 s  # the switch's reboot",
            "export lanewire_peer_timeout=\"30 s\";",
            "EXPORT  PEER_TIMEOUT='30 s' # it's \"long\"",
            "setenv LANEWIRE_PEER_TIMEOUT \"30 s\"",
            "peer_timeout: “30 s”",
            "peer_timeout 30 s;",
        ] {
            assert_eq!(read(line).unwrap(), ["f:1 peer_timeout 30 s"], "{line:?}");
        }
    }

    #[test]
    fn lines_are_counted_with_any_ending() {
        for end in ["\n", "\r\n", "\r"] {
            let text =
                ["# caf\u{fffd}", "[Lanewire]", "; spin=1", " ", "ports=1:2", "stats= # off"].join(end);
            assert_eq!(read(&text).unwrap(), ["f:5 ports 1:2", "f:6 stats "]);
        }
    }

    #[test]
    fn a_secret_keeps_its_punctuation() {
        for (written, secret) in
            [("a#b+/==", "a#b+/=="), ("'a #$b\\;' # c", "a #$b\\;"), ("\"it's\"", "it's")]
        {
            assert_eq!(read(&format!("secret={written}")).unwrap(), [format!("f:1 secret {secret}")]);
        }
    }

    #[test]
    fn a_bad_line_gives_its_place_and_cause_but_not_its_text() {
        for (line, cause) in [
            ("barley", "write NAME=VALUE"),
            ("=barley", "write NAME=VALUE"),
            ("[barley]", "write NAME=VALUE"),
            ("stats # barley", "write NAME=VALUE"),
            ("barley==", "the settings are transports"),
            ("secert=barley", "did you mean LANEWIRE_SECRET?"),
            ("log=barley", "LANEWIRE_LOG is read only from the environment"),
            ("secret=\"barley", "not closed"),
            ("secret='barley'corn", "single quotes"),
            ("secret=#barley", "single quotes"),
            ("secret=barley;", "single quotes"),
            ("export LANEWIRE_SECRET=$(cat barley)", "single quotes"),
            ("devices=lo secret = barley", "a line of its own"),
            ("s\0e\0barley", "UTF-8"),
            ("secret='barley #\u{fffd}'", "UTF-8"),
        ] {
            let error = read(&format!("\n{line}")).unwrap_err().to_string();
            assert!(
                error.starts_with("f:2: ") && error.contains(cause) && !error.contains("barley"),
                "{error}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::os::seeded(256))]

        #[test]
        fn any_text_gives_settings_or_names_a_line(text in "(export|secret|spin|[ =:#;'\"“”é$\r\n]){0,12}") {
            match parse(Path::new("f"), &text) {
                Ok(settings) => prop_assert!(settings.iter().all(|given| text.contains(&given.value))),
                Err(error) => prop_assert!(error.to_string().starts_with("f:")),
            }
        }
    }
}
