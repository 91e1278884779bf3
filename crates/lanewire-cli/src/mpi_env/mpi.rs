//! Which MPI is on the `PATH`, and the variables that select each of its routes.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::exports::{Variables, constants};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    OpenMpi4,
    OpenMpi5,
    Mpich,
    Intel,
}

pub struct Mpi {
    launcher: PathBuf,
    pub family: Family,
    /// Open MPI's components, or MPICH's device. `None` if the program that tells them is not installed.
    build: Option<String>,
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

impl Mpi {
    pub fn on_path() -> Result<Self> {
        let directories: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        let launcher = directories
            .iter()
            .flat_map(|directory| ["mpirun", "mpiexec"].map(|name| directory.join(name)))
            .find(|launcher| launcher.is_file())
            .context("there is no mpirun or mpiexec on the PATH")?;
        let version = output_of(&launcher, &["--version"])?.unwrap_or_default();
        let (family, build) = if version.contains("Open MPI") || version.contains("OpenRTE") {
            let is_old = version.contains("OpenRTE") || version.contains("Open MPI) 4.");
            let components = output_of(&launcher.with_file_name("ompi_info"), &["--parsable"])?;
            (if is_old { Family::OpenMpi4 } else { Family::OpenMpi5 }, components)
        } else if version.contains("HYDRA") {
            let build = output_of(&launcher.with_file_name("mpichversion"), &[])?.unwrap_or_default();
            (Family::Mpich, build.lines().find(|line| line.starts_with("MPICH Device:")).map(Into::into))
        } else if version.contains("Intel(R) MPI") {
            (Family::Intel, Some("ch4:ofi".into()))
        } else {
            let first_line = version.lines().next().unwrap_or_default();
            bail!("{} is not Open MPI's, MPICH's or Intel MPI's; it says {first_line:?}", launcher.display())
        };
        Ok(Self { launcher, family, build })
    }

    fn is_open_mpi(&self) -> bool {
        matches!(self.family, Family::OpenMpi4 | Family::OpenMpi5)
    }

    fn has(&self, part: &str) -> bool {
        self.build.as_ref().is_none_or(|build| build.contains(part))
    }

    /// An MPI without the library may ignore the settings, and silently use its own transport.
    fn require(&self, library: &str, component: &str, netmod: &str) -> Result<()> {
        let has_it =
            if self.is_open_mpi() { self.has(component) } else { self.has("ch4") && self.has(netmod) };
        ensure!(has_it, "the MPI of {} was built without {library}", self.launcher.display());
        Ok(())
    }

    pub fn on_libfabric(&self) -> Result<Variables> {
        self.require("libfabric", "mca:mtl:ofi:", "ofi")?;
        match self.family {
            Family::OpenMpi4 | Family::OpenMpi5 => Ok(self.open_mpi_on_libfabric()),
            // Its native one-sided calls crash on a provider that chooses keys and addresses by offset. They go as messages.
            Family::Intel => {
                Ok(constants(&[("I_MPI_OFI_PROVIDER", "lanewire"), ("MPIR_CVAR_CH4_OFI_ENABLE_RMA", "0")]))
            }
            Family::Mpich => {
                let device = self.build.as_deref().unwrap_or_default();
                if let Some((_, only)) =
                    device.split_once("ofi:").filter(|(_, only)| only.trim() != "lanewire")
                {
                    bail!(
                        "the MPI of {} was built for the libfabric provider {only} alone",
                        self.launcher.display()
                    );
                }
                // Ranks on one host keep MPICH's own shared memory. MPIR_CVAR_NOLOCAL would bring them to Lanewire, but
                // each would then believe that it is alone on its host.
                Ok(constants(&[("MPIR_CVAR_CH4_NETMOD", "ofi")]))
            }
        }
    }

    fn open_mpi_on_libfabric(&self) -> Variables {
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
                ("OMPI_MCA_osc", self.one_sided("sm,rdma")),
            ]);
        }
        constants(&variables)
    }

    /// In Open MPI 4, the route's own component fails on the dynamic windows of Fortran's coarrays: `rdma` hangs, and `ucx`
    /// crashes, on UCX itself too.
    fn one_sided(&self, own: &'static str) -> &'static str {
        if self.family == Family::OpenMpi4 { "sm,pt2pt" } else { own }
    }

    pub fn on_ucp(&self) -> Result<Variables> {
        self.require("UCX", "mca:pml:ucx:", "ucx")?;
        if !self.is_open_mpi() {
            return Ok(constants(&[("MPIR_CVAR_CH4_NETMOD", "ucx")]));
        }
        Ok(constants(&[
            ("OMPI_MCA_pml", "ucx"),
            ("OMPI_MCA_osc", self.one_sided("sm,ucx")),
            // `btl uct` would reach the real UCX.
            ("OMPI_MCA_btl", "self"),
            // Open MPI otherwise takes UCX only on certain adapters.
            ("OMPI_MCA_opal_common_ucx_tls", "any"),
            ("OMPI_MCA_opal_common_ucx_devices", "any"),
        ]))
    }
}
