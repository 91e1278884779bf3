//! Finding the shared libraries, and `lanewire install-provider`, which exists because `cargo install` installs only
//! programs.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{output::note, process};

/// One of the shared libraries that other programs load.
pub struct Library {
    file: &'static str,
    package: &'static str,
}

pub const PROVIDER: Library = Library { file: "liblanewire_fi.so", package: "lanewire-ofi" };
pub const UCP: Library = Library { file: "liblanewire_ucp.so", package: "lanewire-ucp" };

/// That of the Python package, whose wheel holds the libraries.
static PACKAGE_DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

pub fn set_package_directory(directory: PathBuf) {
    PACKAGE_DIRECTORY.get_or_init(|| directory);
}

impl Library {
    /// The library's file. `given` names it, or its directory.
    pub fn find(&self, given: Option<&Path>) -> Result<PathBuf> {
        let candidates = match given {
            Some(file) if file.ends_with(self.file) => vec![Path::new(".").join(file).with_file_name("")],
            Some(directory) => vec![directory.to_owned()],
            None => PACKAGE_DIRECTORY.get().cloned().into_iter().chain(search_directories()?).collect(),
        };
        let found = candidates.iter().find(|candidate| candidate.join(self.file).is_file()).with_context(|| {
            let candidates: Vec<_> = candidates.iter().map(|candidate| candidate.display().to_string()).collect();
            format!(
                "{} is not in {}; `lanewire install-provider` builds and installs it, or --provider names its directory",
                self.file,
                candidates.join(" or ")
            )
        })?;
        Ok(found
            .canonicalize()
            .with_context(|| format!("cannot resolve {}", found.display()))?
            .join(self.file))
    }
}

#[derive(clap::Args)]
pub struct Options {
    /// A checkout of Lanewire, or the unpacked crate lanewire-ofi or lanewire-ucp [default: the source that this command came from]
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
    /// Where the libraries go [default: ../lib from this program, where mpi-env looks]
    #[arg(long, value_name = "DIR")]
    directory: Option<PathBuf>,
}

/// Where to look for a library: beside this program, and in `lib` and `lib/libfabric` of its prefix.
fn search_directories() -> Result<[PathBuf; 3]> {
    let program = PathBuf::from(process::own_command()?.get_program());
    let beside = program.parent().unwrap_or(Path::new(""));
    let prefix = if beside.file_name().is_some() { beside.with_file_name("") } else { beside.join("..") };
    Ok([beside.into(), prefix.join("lib"), prefix.join("lib/libfabric")])
}

pub fn install(options: &Options) -> Result<()> {
    let source = options.source.clone().map_or_else(own_source, Ok)?;
    let manifest = source.join("Cargo.toml");
    ensure!(
        manifest.is_file(),
        "{} has no Cargo.toml; --source names a checkout of Lanewire",
        source.display()
    );
    let [_, lib, _] = search_directories()?;
    let directory = options.directory.as_ref().unwrap_or(&lib);
    let cannot_write =
        || format!("cannot write into {}; --directory names another place", directory.display());
    fs::create_dir_all(directory).with_context(cannot_write)?;
    // Before the build, so that a permission error shows at once.
    tempfile::tempfile_in(directory).with_context(cannot_write)?;
    for library in libraries_of(&manifest)? {
        // It is renamed into place, so running jobs keep the old file.
        let (staged, file) = (
            tempfile::NamedTempFile::new_in(directory).with_context(cannot_write)?,
            directory.join(library.file),
        );
        fs::copy(build(&library, &manifest)?, &staged).with_context(cannot_write)?;
        staged.persist(&file).with_context(cannot_write)?;
        note(format_args!("installed {}", file.display()));
    }
    Ok(())
}

fn own_source() -> Result<PathBuf> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(PROVIDER.package);
    // Building runs code, and another user may have recreated this path if it was in a temporary directory.
    let is_trusted = |path: &Path| {
        let own = rustix::process::geteuid().as_raw();
        fs::symlink_metadata(path).is_ok_and(|found| [0, own].contains(&found.uid()))
    };
    ensure!(
        source.ancestors().all(is_trusted),
        "the source that this command came from is gone, or another user's; --source names a checkout of Lanewire"
    );
    Ok(source)
}

/// Runs cargo on a source, and gives the JSON values that it prints.
fn cargo(arguments: &[&str], manifest: &Path) -> Result<Vec<Value>> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(arguments).arg("--manifest-path").arg(manifest).stderr(Stdio::inherit());
    let ended = cargo.output().context("cannot run cargo, which builds the libraries")?;
    ensure!(ended.status.success(), "cargo {}", process::describe_end(ended.status));
    Ok(serde_json::Deserializer::from_slice(&ended.stdout).into_iter().map_while(Result::ok).collect())
}

/// A checkout has both libraries, and an unpacked crate has one.
fn libraries_of(manifest: &Path) -> Result<Vec<Library>> {
    let metadata = cargo(&["metadata", "--no-deps", "--format-version=1"], manifest)?;
    let packages: Vec<_> = metadata.iter().filter_map(|all| all["packages"].as_array()).flatten().collect();
    let mut libraries = vec![PROVIDER, UCP];
    libraries.retain(|library| packages.iter().any(|package| package["name"] == library.package));
    ensure!(
        !libraries.is_empty(),
        "{} has none of Lanewire's libraries; --source names a checkout",
        manifest.display()
    );
    Ok(libraries)
}

/// Builds with the profile of this command, and gives the file.
fn build(library: &Library, manifest: &Path) -> Result<PathBuf> {
    let profile = if cfg!(debug_assertions) { "--profile=dev" } else { "--profile=release" };
    let messages = cargo(
        &["build", "--package", library.package, profile, "--message-format=json-render-diagnostics"],
        manifest,
    )?;
    let files = messages.iter().filter_map(|message| message["filenames"].as_array()).flatten();
    let file =
        files.filter_map(|file| file.as_str().map(PathBuf::from)).find(|file| file.ends_with(library.file));
    file.with_context(|| format!("cargo made no {}", library.file))
}
