//! Finding the libfabric provider, and `lanewire install-provider`, which exists because `cargo install`
//! installs only programs.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{output::note, process};

pub const LIBRARY: &str = "liblanewire_fi.so";
const PACKAGE: &str = "lanewire-ofi";

#[derive(clap::Args)]
pub struct Options {
    /// A checkout of Lanewire, or the unpacked crate lanewire-ofi [default: the source that this command came from]
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
    /// Where liblanewire_fi.so goes [default: ../lib from this program, where mpi-env looks]
    #[arg(long, value_name = "DIR")]
    directory: Option<PathBuf>,
}

/// Where to look for the provider: beside this program, and in `lib` and `lib/libfabric` of its prefix.
pub fn search_directories() -> Result<[PathBuf; 3]> {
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
    // Created before the build, so that a permission error shows at once. It is renamed into place, so
    // running jobs keep the old file.
    let staged = tempfile::NamedTempFile::new_in(directory).with_context(cannot_write)?;
    fs::copy(build(&manifest)?, &staged).with_context(cannot_write)?;
    staged.persist(directory.join(LIBRARY)).with_context(cannot_write)?;
    note(format_args!("installed {}", directory.join(LIBRARY).display()));
    Ok(())
}

fn own_source() -> Result<PathBuf> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(PACKAGE);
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

/// Builds with the profile of this command, and gives the file.
fn build(manifest: &Path) -> Result<PathBuf> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args([
        "build",
        "--package",
        PACKAGE,
        "--message-format=json-render-diagnostics",
        "--manifest-path",
    ]);
    cargo.arg(manifest).args((!cfg!(debug_assertions)).then_some("--release"));
    let built =
        cargo.stderr(Stdio::inherit()).output().context("cannot run cargo, which builds the provider")?;
    ensure!(built.status.success(), "cargo {}", process::describe_end(built.status));
    let messages =
        serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>().map_while(Result::ok);
    let files = messages.flat_map(|message| message["filenames"].as_array().cloned().unwrap_or_default());
    let library =
        files.filter_map(|file| file.as_str().map(PathBuf::from)).find(|file| file.ends_with(LIBRARY));
    library.with_context(|| format!("cargo made no {LIBRARY}"))
}
