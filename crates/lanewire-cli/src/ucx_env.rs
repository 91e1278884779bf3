//! `lanewire ucx-env`: the environment that makes a UCP program load Lanewire's library in place of UCX's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{
    exports::{self, Variables},
    libraries::UCP,
};

#[derive(clap::Args)]
pub struct Options {
    /// The directory of liblanewire_ucp.so [default: beside this program, or in ../lib or ../lib/libfabric]
    #[arg(long, value_name = "DIR")]
    provider: Option<PathBuf>,
    #[command(flatten)]
    format: exports::Format,
}

pub fn run(options: &Options) -> Result<()> {
    options.format.print(variables(options.provider.as_deref()))
}

/// `LD_LIBRARY_PATH` would not do, as a program's RPATH comes before it.
pub fn variables(directory: Option<&Path>) -> Result<Variables> {
    let file = UCP.find(directory)?;
    let name = file.to_str().filter(|name| !name.contains([':', ' ', '$'])).with_context(|| {
        format!("LD_PRELOAD cannot name {file:?}: use a directory whose name is text without a colon, a space or a dollar sign")
    })?;
    Ok(vec![exports::prepended("LD_PRELOAD", &[name], ":")])
}
