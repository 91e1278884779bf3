//! `lanewire mpi-env`: the environment that makes the MPI on the `PATH` use Lanewire.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    exports::{self, Variables, constants},
    libraries::PROVIDER,
    ucx_env,
};

#[derive(clap::Args)]
pub struct Options {
    /// How the MPI reaches Lanewire
    #[arg(long, value_enum, default_value_t = Route::Ofi, ignore_case = true)]
    route: Route,
    /// The directory of the route's library [default: beside this program, or in ../lib or ../lib/libfabric]
    #[arg(long, value_name = "DIR")]
    provider: Option<PathBuf>,
    /// Print one JSON object instead of shell commands
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Route {
    /// As a libfabric provider
    Ofi,
    /// In place of UCX
    Ucp,
}

pub fn run(options: &Options) -> Result<()> {
    let directory = options.provider.as_deref();
    let own = match options.route {
        Route::Ofi => provider_variables(directory)?,
        Route::Ucp => ucx_env::variables(directory)?,
    };
    let mpi = Mpi::on_path()?;
    let selection = match options.route {
        Route::Ofi => mpi.on_libfabric()?,
        Route::Ucp => mpi.on_ucp()?,
    };
    let forwarding = mpi.forwarding(&own);
    exports::print([own, selection, forwarding].concat(), options.json)
}

fn provider_variables(given: Option<&Path>) -> Result<Variables> {
    let mut directory = PROVIDER.find(given)?;
    directory.pop();
    let name = directory.to_str().filter(|name| !name.contains(':')).with_context(|| {
        format!(
            "FI_PROVIDER_PATH cannot name {directory:?}: use a directory whose name is text without a colon"
        )
    })?;
    Ok(vec![exports::prepended("FI_PROVIDER_PATH", &[name], ":"), ("FI_PROVIDER", "lanewire".into())])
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

struct Mpi {
    launcher: PathBuf,
    is_open_mpi: bool,
    /// Open MPI's components, or MPICH's device. `None` if the program that tells them is not installed.
    build: Option<String>,
}

impl Mpi {
    fn on_path() -> Result<Self> {
        let directories: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        let launcher = directories
            .iter()
            .flat_map(|directory| ["mpirun", "mpiexec"].map(|name| directory.join(name)))
            .find(|launcher| launcher.is_file())
            .context("there is no mpirun or mpiexec on the PATH")?;
        let version = output_of(&launcher, &["--version"])?.unwrap_or_default();
        let is_open_mpi = version.contains("Open MPI") || version.contains("OpenRTE");
        let build = if is_open_mpi {
            output_of(&launcher.with_file_name("ompi_info"), &["--parsable"])?
        } else if version.contains("HYDRA") {
            let build = output_of(&launcher.with_file_name("mpichversion"), &[])?.unwrap_or_default();
            build.lines().find(|line| line.starts_with("MPICH Device:")).map(Into::into)
        } else {
            let first_line = version.lines().next().unwrap_or_default();
            bail!("{} belongs to neither Open MPI nor MPICH; it says {first_line:?}", launcher.display())
        };
        Ok(Self { launcher, is_open_mpi, build })
    }

    fn has(&self, part: &str) -> bool {
        self.build.as_ref().is_none_or(|build| build.contains(part))
    }

    /// An MPI without the library may ignore the settings, and silently use its own transport.
    fn require(&self, library: &str, component: &str, netmod: &str) -> Result<()> {
        let has_it = if self.is_open_mpi { self.has(component) } else { self.has("ch4") && self.has(netmod) };
        ensure!(
            has_it,
            "the MPI of {} was built without {library}; --route names another way to Lanewire",
            self.launcher.display()
        );
        Ok(())
    }

    /// Makes Open MPI 5 pass these variables and the settings on to other hosts, besides its own. Unlike
    /// `mca_base_env_list`, this takes patterns and does not conflict with `-x`. MPICH passes everything on.
    fn forwarding(&self, own: &Variables) -> Variables {
        let names =
            ["OMPI_*", "OPAL_*", "LANEWIRE_*", "UCX_*"].into_iter().chain(own.iter().map(|(name, _)| *name));
        let variable =
            exports::prepended("PMIX_MCA_pmdl_ompi_include_envars", &names.collect::<Vec<_>>(), ",");
        self.is_open_mpi.then_some(variable).into_iter().collect()
    }

    fn on_libfabric(&self) -> Result<Variables> {
        self.require("libfabric", "mca:mtl:ofi:", "ofi")?;
        if !self.is_open_mpi {
            let device = self.build.as_deref().unwrap_or_default();
            if let Some((_, only)) = device.split_once("ofi:").filter(|(_, only)| only.trim() != "lanewire") {
                bail!(
                    "the MPI of {} was built for the libfabric provider {only} alone",
                    self.launcher.display()
                );
            }
            // Ranks on one host keep MPICH's own shared memory. MPIR_CVAR_NOLOCAL would bring them to Lanewire, but each
            // would then believe that it is alone on its host.
            return Ok(constants(&[("MPIR_CVAR_CH4_NETMOD", "ofi")]));
        }
        let mut variables = vec![
            ("OMPI_MCA_pml", "cm"),
            ("OMPI_MCA_mtl", "ofi"),
            // Open MPI 5 keeps the names that 4 has, as synonyms of one setting.
            ("OMPI_MCA_mtl_ofi_provider_include", "lanewire"),
        ];
        if self.has("mca:btl:ofi:") {
            variables.extend([
                ("OMPI_MCA_btl", "self,ofi"),
                ("OMPI_MCA_btl_ofi_provider_include", "lanewire"),
                ("OMPI_MCA_osc", "sm,rdma"),
            ]);
        }
        Ok(constants(&variables))
    }

    fn on_ucp(&self) -> Result<Variables> {
        self.require("UCX", "mca:pml:ucx:", "ucx")?;
        if !self.is_open_mpi {
            return Ok(constants(&[("MPIR_CVAR_CH4_NETMOD", "ucx")]));
        }
        Ok(constants(&[
            ("OMPI_MCA_pml", "ucx"),
            ("OMPI_MCA_osc", "sm,ucx"),
            // `btl uct` would reach the real UCX.
            ("OMPI_MCA_btl", "self"),
            // Open MPI otherwise takes UCX only on certain adapters.
            ("OMPI_MCA_opal_common_ucx_tls", "any"),
            ("OMPI_MCA_opal_common_ucx_devices", "any"),
        ]))
    }
}
