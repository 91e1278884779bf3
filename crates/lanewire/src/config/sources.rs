//! Where a setting's value comes from.

use std::{fmt, path::PathBuf};

use super::variable;
use crate::error::{Error, ErrorKind};

/// Where a [`Setting`](super::Setting) got its value. Each source overrides those before it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingSource {
    /// Lanewire's default, or that of [`set_default`](super::ContextBuilder::set_default).
    Default,
    /// The site's file, or the user's.
    File {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// The setting's environment variable.
    Environment,
    /// A call of the builder.
    Builder,
}

impl fmt::Display for SettingSource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => out.write_str("default"),
            Self::File { path, line } => write!(out, "{}:{line}", path.display()),
            Self::Environment => out.write_str("environment"),
            Self::Builder => out.write_str("builder"),
        }
    }
}

impl SettingSource {
    /// The error for a wrong value from this source.
    pub(super) fn error(&self, why: &str) -> Error {
        let text = if matches!(self, Self::File { .. }) { format!("{self}: {why}") } else { why.into() };
        Error::new(ErrorKind::Config, text)
    }
}

/// The text that one source gives for one setting.
#[derive(Clone)]
pub(crate) struct Given {
    pub name: String,
    pub value: String,
    pub source: SettingSource,
}

/// The source of each setting that was given a value.
#[derive(Clone, Debug)]
pub(crate) struct Sources(pub(super) Vec<(String, SettingSource)>);

impl Sources {
    pub(super) fn of(&self, name: &str) -> SettingSource {
        self.0
            .iter()
            .find(|(set, _)| set == name)
            .map_or(SettingSource::Default, |(_, source)| source.clone())
    }

    /// Adds the file and line of each setting that an error names. The user would otherwise look for a variable that is not set.
    pub fn locate(&self, error: Error) -> Error {
        let text = error.to_string();
        let place = |(name, source): &(String, SettingSource)| {
            let is_named = matches!(source, SettingSource::File { .. }) && text.contains(&variable(name));
            is_named.then(|| format!("{} is set at {source}", variable(name)))
        };
        match self.0.iter().filter_map(place).collect::<Vec<_>>().join(", ") {
            places if places.is_empty() => error,
            places => Error::new(error.kind(), format!("{text} ({places})")),
        }
    }
}
