//! Parses the launcher's answers, which are lines of `name=value` words.

use crate::{
    error::{Error, ErrorKind, Result},
    redaction::redact,
};

pub const MAX_LINE: usize = 4096;

/// A buffer of bytes that have been read but not yet taken as lines.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// `None` if no line is complete.
    pub fn take(&mut self) -> Result<Option<String>> {
        match self.0.iter().position(|&byte| byte == b'\n') {
            Some(end) => Ok(Some(String::from_utf8_lossy(self.0.drain(..=end).as_slice()).into_owned())),
            None if self.0.len() > MAX_LINE => {
                Err(Error::new(ErrorKind::Protocol, "what answers on PMI_FD does not speak PMI-1"))
            }
            None => Ok(None),
        }
    }
}

pub fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

pub fn is_success(answer: &str) -> bool {
    field(answer, "rc").is_none_or(|code| code == "0")
}

/// The error for a refused request. It shows only the command and a redacted reason, as both request and
/// answer may hold an address.
pub fn refusal(command: &str, answer: &str) -> Error {
    let why = redact(field(answer, "msg").unwrap_or("no reason given"))
        .replace(|one: char| one == '_' || one.is_control(), " ");
    Error::new(ErrorKind::Rejected, format!("the launcher refused `{command}`: {why}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_refusal_does_not_repeat_the_address() {
        let error =
            super::refusal("put", "cmd=put_result rc=1 msg=cannot_put_lw:AQ_aaaaaaaaaaaa_bbbbbbbbbbbb\n");
        assert_eq!(error.to_string(), "the launcher refused `put`: cannot put lw:(hidden)");
    }

    #[test]
    fn a_refusal_cannot_act_on_a_terminal() {
        let error = super::refusal("get", "cmd=get_result rc=1 msg=no_such\x1b[2Jkey\n");
        assert_eq!(error.to_string(), "the launcher refused `get`: no such [2Jkey");
    }
}
