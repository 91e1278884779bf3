//! Replacing a file atomically, so that a reader never sees it half written.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// A file that can be written. It is replaced only once its new contents are complete.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
}

impl Destination {
    /// Checks that the file could be written, so that a wrong path fails before a long scan.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // For a symbolic link, replace its target.
        let target =
            if path.is_file() { fs::canonicalize(path).map_err(Error::io(path))? } else { path.into() };
        let destination = Self { path: target };
        if path.is_dir() {
            return Err(Error::io(path)(io::ErrorKind::IsADirectory.into()));
        } else if !destination.is_stream() {
            destination.temp_file().map_err(Error::io(path))?;
        }
        Ok(destination)
    }

    /// A pipe or a device must be written to, not replaced.
    fn is_stream(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|existing| !existing.is_file())
    }

    fn temp_file(&self) -> io::Result<NamedTempFile> {
        let folder = self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        fs::metadata(folder)?;
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
    }

    pub(crate) fn write(&self, contents: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
        let fill = |file: &File| {
            let mut out = BufWriter::new(file);
            contents(&mut out).and_then(|()| out.flush())
        };
        let write = || {
            if self.is_stream() {
                return fill(&File::create(&self.path)?);
            }
            let temp_file = self.temp_file()?;
            if let Ok(existing) = fs::metadata(&self.path) {
                temp_file.as_file().set_permissions(existing.permissions())?;
            }
            fill(temp_file.as_file())?;
            temp_file.as_file().sync_all()?;
            temp_file.persist(&self.path).map(drop).map_err(|failure| failure.error)
        };
        write().map_err(Error::io(&self.path))
    }
}
