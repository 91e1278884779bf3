//! `lanewire mpi-env`: the environment that makes the MPI on the `PATH` use the libfabric provider.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::{
    output,
    provider::{self, LIBRARY},
};

#[derive(clap::Args)]
pub struct Options {
    /// The directory of liblanewire_fi.so [default: beside this program, or in ../lib or ../lib/libfabric]
    #[arg(long, value_name = "DIR")]
    provider: Option<PathBuf>,
    /// Print one JSON object instead of shell commands
    #[arg(long)]
    json: bool,
}

type Variables = Vec<(&'static str, &'static str)>;

pub fn run(options: &Options) -> Result<()> {
    let search_path = search_path(&find_provider(options.provider.as_deref())?)?;
    let of_provider = [("FI_PROVIDER_PATH", search_path.as_str()), ("FI_PROVIDER", "lanewire")];
    let variables = of_provider.into_iter().chain(variables_of_mpi()?);
    if options.json {
        return output::print(variables.collect::<Value>());
    }
    variables.map(|(name, value)| format!("export {name}={}", quoted(value))).try_for_each(output::print)
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn find_provider(given: Option<&Path>) -> Result<PathBuf> {
    let candidates = match given {
        Some(file) if file.ends_with(LIBRARY) => vec![Path::new(".").join(file).with_file_name("")],
        Some(directory) => vec![directory.to_owned()],
        None => provider::search_directories()?.into(),
    };
    let found = candidates.iter().find(|candidate| candidate.join(LIBRARY).is_file()).with_context(|| {
        let candidates: Vec<_> = candidates.iter().map(|candidate| candidate.display().to_string()).collect();
        format!(
            "{LIBRARY} is not in {}; `lanewire install-provider` builds and installs it, or --provider names its directory",
            candidates.join(" or ")
        )
    })?;
    found.canonicalize().with_context(|| format!("cannot resolve {}", found.display()))
}

/// The provider's directory, and then the others that libfabric searches already.
fn search_path(directory: &Path) -> Result<String> {
    let directory = directory.to_str().filter(|name| !name.contains(':')).with_context(|| {
        format!(
            "FI_PROVIDER_PATH cannot name {directory:?}: use a directory whose name is text without a colon"
        )
    })?;
    let before = env::var("FI_PROVIDER_PATH").unwrap_or_default();
    let others = before.split(':').filter(|other| !other.is_empty() && *other != directory);
    Ok([directory].into_iter().chain(others).collect::<Vec<_>>().join(":"))
}

/// What a program prints, or `None` if there is no such program.
fn output_of(program: &Path, arguments: &[&str]) -> Result<Option<String>> {
    if !program.is_file() {
        return Ok(None);
    }
    let answer = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let answer = answer.with_context(|| format!("cannot run {}", program.display()))?;
    let text = String::from_utf8_lossy(&[answer.stdout, answer.stderr].concat()).into_owned();
    ensure!(
        answer.status.success(),
        "{} failed ({}):\n{}",
        program.display(),
        answer.status,
        text.trim_end()
    );
    Ok(Some(text))
}

fn variables_of_mpi() -> Result<Variables> {
    let directories: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let launcher = directories
        .iter()
        .flat_map(|directory| ["mpirun", "mpiexec"].map(|name| directory.join(name)))
        .find(|launcher| launcher.is_file())
        .context("there is no mpirun or mpiexec on the PATH")?;
    let version = output_of(&launcher, &["--version"])?.unwrap_or_default();
    // An MPI without libfabric may ignore these settings, and silently use its own transport.
    let lacks_libfabric = || format!("the MPI of {} was built without libfabric", launcher.display());
    if version.contains("Open MPI") || version.contains("OpenRTE") {
        let components = output_of(&launcher.with_file_name("ompi_info"), &["--parsable"])?;
        let has = |component| components.as_ref().is_none_or(|list| list.contains(component));
        ensure!(has("mca:mtl:ofi:"), lacks_libfabric());
        Ok(open_mpi(has("mca:btl:ofi:")))
    } else if version.contains("HYDRA") {
        let build = output_of(&launcher.with_file_name("mpichversion"), &[])?.unwrap_or_default();
        let device = build.lines().find(|line| line.starts_with("MPICH Device:"));
        ensure!(device.is_none_or(|line| line.contains("ch4") && line.contains("ofi")), lacks_libfabric());
        // Ranks on one host keep MPICH's own shared memory. MPIR_CVAR_NOLOCAL would bring them to the provider, but each
        // would then believe that it is alone on its host.
        Ok(vec![("MPIR_CVAR_CH4_NETMOD", "ofi")])
    } else {
        bail!(
            "{} belongs to neither Open MPI nor MPICH; it says {:?}",
            launcher.display(),
            version.lines().next().unwrap_or_default()
        )
    }
}

fn open_mpi(has_one_sided: bool) -> Variables {
    let mut variables = vec![
        ("OMPI_MCA_pml", "cm"),
        ("OMPI_MCA_mtl", "ofi"),
        // Open MPI 5 keeps the names that 4 has, as synonyms of one setting.
        ("OMPI_MCA_mtl_ofi_provider_include", "lanewire"),
    ];
    if has_one_sided {
        variables.extend([
            ("OMPI_MCA_btl", "self,ofi"),
            ("OMPI_MCA_btl_ofi_provider_include", "lanewire"),
            ("OMPI_MCA_osc", "sm,rdma"),
        ]);
    }
    variables
}
