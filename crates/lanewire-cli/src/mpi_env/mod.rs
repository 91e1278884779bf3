//! `lanewire mpi-env`: the environment that makes the MPI on the `PATH` use Lanewire.

mod forwarding;
mod mpi;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use mpi::Mpi;

use crate::{
    exports::{self, Variables},
    libraries::PROVIDER,
    ucx_env,
};

#[derive(clap::Args)]
pub struct Options {
    /// How the MPI reaches Lanewire [default: ucp, which is faster, if the MPI offers it; otherwise ofi]
    #[arg(long, value_enum, ignore_case = true)]
    route: Option<Route>,
    /// The directory of the route's library [default: beside this program, or in ../lib or ../lib/libfabric]
    #[arg(long, value_name = "DIR")]
    provider: Option<PathBuf>,
    #[command(flatten)]
    format: exports::Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Route {
    /// As a libfabric provider
    Ofi,
    /// In place of UCX
    #[value(alias = "ucx")]
    Ucp,
}

pub fn run(options: &Options) -> Result<()> {
    options.format.print(variables(options))
}

fn variables(options: &Options) -> Result<Variables> {
    let (directory, mpi) = (options.provider.as_deref(), Mpi::on_path()?);
    let by = |route| -> Result<[Variables; 2]> {
        Ok(match route {
            Route::Ofi => [mpi.on_libfabric()?, provider_variables(directory)?],
            Route::Ucp => [mpi.on_ucp()?, ucx_env::variables(directory)?],
        })
    };
    let [selection, own] = match options.route {
        Some(route) => by(route)?,
        None => by(Route::Ucp).or_else(|ucp| {
            by(Route::Ofi)
                .map_err(|ofi| anyhow!("no route leads to Lanewire\n  ucp: {ucp:#}\n  ofi: {ofi:#}"))
        })?,
    };
    let forwarding = forwarding::variables(&mpi, &own, options.format.is_for_here())?;
    Ok([own, selection, forwarding].into_iter().flatten().collect())
}

fn provider_variables(given: Option<&Path>) -> Result<Variables> {
    let mut directory = PROVIDER.find(given)?;
    directory.pop();
    let name = directory.to_str().filter(|name| !name.contains(':')).with_context(|| {
        format!(
            "FI_PROVIDER_PATH cannot name {directory:?}: use a directory whose name is text without a colon"
        )
    })?;
    let mut variables = vec![exports::prepended("FI_PROVIDER_PATH", &[name], ":")];
    variables.extend(exports::constants(&[("FI_PROVIDER", "lanewire")]));
    Ok(variables)
}
