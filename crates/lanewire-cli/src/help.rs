//! `lanewire completions` and `lanewire manual`, which are made from the definition of the command line.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::output;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that is to read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct Manual {
    /// Write a page for each command into this directory, such as ~/.local/share/man/man1
    #[arg(long, value_name = "DIR")]
    directory: Option<PathBuf>,
}

pub fn completions(options: &Completions, mut definition: Command) -> Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut definition, "lanewire", &mut script);
    output::print(String::from_utf8_lossy(&script).trim_end())
}

pub fn manual(options: &Manual, definition: Command) -> Result<()> {
    if let Some(directory) = &options.directory {
        return fs::create_dir_all(directory)
            .and_then(|()| clap_mangen::generate_to(definition, directory))
            .with_context(|| format!("cannot write the pages into {}", directory.display()));
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(definition.disable_help_subcommand(true)).render(&mut page)?;
    output::print(String::from_utf8_lossy(&page).trim_end())
}
