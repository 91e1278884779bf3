//! The crate's error type.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

/// The result of this crate's calls.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its text names the cause, and is safe to print on a terminal.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The system refused to read or write a file.
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A file is damaged, or of another kind.
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// The line at fault, counted from 1, if there is one.
        line: Option<usize>,
        /// What is wrong with it.
        cause: String,
    },
    /// The question has no answer: a name is unknown or ambiguous, or the snapshot lacks the data.
    Question(String),
    /// The live subnet cannot be reached, or refused to answer.
    Subnet(String),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io { path, cause } => write!(out, "{}: {cause}", path.display()),
            Self::Damaged { path, line: Some(line), cause } => {
                write!(out, "{}: line {line}: {cause}", path.display())
            }
            Self::Damaged { path, line: None, cause } => write!(out, "{}: {cause}", path.display()),
            Self::Question(cause) | Self::Subnet(cause) => out.write_str(cause),
        }
    }
}

impl std::error::Error for Error {}
