//! `lanewire fabric`: this host's ports, the live subnet, and snapshots of it.

mod live;
mod print;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use lanewire_fabric::{Destination, LocalPort, NodeNames, Partitions, Pkey, Snapshot, local_ports};

use self::print::Format;
use crate::output::note;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 for yes or nothing found; 1 for no, faults or changes; 2 for an error."
)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show this host's InfiniBand, Omni-Path and RoCE ports
    Ports {
        /// The folder that stands for /sys
        #[arg(long, value_name = "DIR", default_value = "/sys")]
        sysfs: PathBuf,
    },
    /// Take a snapshot of the subnet
    Scan(live::Scan),
    /// Ask the subnet administrator for a port's key table
    Pkeys(live::Pkeys),
    /// Ask the subnet administrator for the path between two ports
    Path {
        #[command(flatten)]
        ends: Ends,
        #[command(flatten)]
        subnet_args: live::SubnetArgs,
    },
    /// Show a summary of a fabric, or one node or partition in full
    Show {
        #[command(flatten)]
        input: Input,
        /// Show the node with this host name, description, GUID or LID
        #[arg(long, value_name = "NAME", conflicts_with = "pkey")]
        node: Option<String>,
        /// Show the members of this partition
        #[arg(long, visible_alias = "partition", value_name = "KEY")]
        pkey: Option<Pkey>,
    },
    /// Tell whether two ports can talk, and if not, why
    Reach {
        #[command(flatten)]
        input: Input,
        #[command(flatten)]
        ends: Ends,
    },
    /// Look for slow links, port errors, stuck ports, repeated addresses and broken partitions
    Check {
        #[command(flatten)]
        input: CheckInput,
        /// List faults that are alike one by one
        #[arg(long)]
        all: bool,
    },
    /// Show what appeared, vanished, moved or slowed, and which error counts rose
    Diff {
        /// The earlier snapshot, or output of ibnetdiscover, iblinkinfo, ibhosts or ibswitches
        old: PathBuf,
        /// The later one
        new: PathBuf,
        #[command(flatten)]
        names: Names,
        /// List changes that are alike one by one
        #[arg(long)]
        all: bool,
    },
    /// Draw the fabric on one self-contained page
    Map {
        #[command(flatten)]
        input: CheckInput,
        /// The page to write
        #[arg(short, long, value_name = "FILE.html")]
        output: PathBuf,
    },
}

#[derive(clap::Args)]
struct Ends {
    /// A host name, description, GUID or LID, with :PORT after it if need be
    a: String,
    /// The other port
    b: String,
    /// The partition, with or without its top bit [default: any]
    #[arg(long, visible_alias = "partition", value_name = "KEY")]
    pkey: Option<Pkey>,
}

#[derive(clap::Args)]
struct Names {
    /// Name nodes as this file does, which has lines such as: 0x0002c90300f9bfa0 "leaf1"
    #[arg(long, value_name = "FILE")]
    node_name_map: Option<PathBuf>,
}

impl Names {
    fn read(&self) -> Result<NodeNames> {
        Ok(self.node_name_map.as_ref().map(NodeNames::read).transpose()?.unwrap_or_default())
    }
}

fn read_named(path: &Path, names: &NodeNames) -> Result<Snapshot> {
    let mut snapshot = Snapshot::read(path)?;
    snapshot.rename(names);
    Ok(snapshot)
}

#[derive(clap::Args)]
struct Input {
    /// A snapshot, or the output of ibnetdiscover, iblinkinfo, ibhosts or ibswitches
    file: PathBuf,
    #[command(flatten)]
    names: Names,
}

impl Input {
    fn read(&self) -> Result<Snapshot> {
        read_named(&self.file, &self.names.read()?)
    }
}

#[derive(clap::Args)]
struct CheckInput {
    #[command(flatten)]
    fabric: Input,
    /// Compare the key tables with OpenSM's partitions.conf
    #[arg(long, value_name = "FILE")]
    partitions: Option<PathBuf>,
}

impl CheckInput {
    fn read(&self) -> Result<(Snapshot, Option<Partitions>)> {
        let (snapshot, partitions) =
            (self.fabric.read()?, self.partitions.as_ref().map(Partitions::read).transpose()?);
        partitions.iter().flat_map(Partitions::warnings).for_each(note);
        Ok((snapshot, partitions))
    }
}

/// Errors exit with 2, because 1 means "no" or "faults found".
pub const ERROR_STATUS: u8 = 2;

pub fn run(options: &Options) -> Result<u8> {
    answer(&options.command, options.format).map(|is_good| u8::from(!is_good))
}

/// Runs the command. False if the answer is no, or if it found faults or changes.
fn answer(command: &Command, format: Format) -> Result<bool> {
    match command {
        Command::Ports { sysfs } => {
            let ports = local_ports(sysfs)?;
            format.print_either(&describe_ports(&ports), &ports)?;
        }
        Command::Scan(scan) => scan.run(format)?,
        Command::Pkeys(pkeys) => pkeys.run(format)?,
        Command::Path { ends, subnet_args } => return live::path(ends, subnet_args, format),
        Command::Show { input, node, pkey } => {
            let snapshot = input.read()?;
            format.print(&match (node, pkey) {
                (Some(name), _) => snapshot.show_node(name)?,
                (_, Some(pkey)) => snapshot.show_partition(*pkey)?,
                _ => snapshot.show(),
            })?;
        }
        Command::Reach { input, ends } => {
            let reach = input.read()?.reach(&ends.a, &ends.b, ends.pkey)?;
            return format.print(&reach).map(|()| reach.reachable);
        }
        Command::Check { input, all } => {
            let (snapshot, partitions) = input.read()?;
            let check = snapshot.check(partitions.as_ref());
            let check = if *all { check.ungrouped() } else { check };
            return format.print(&check).map(|()| check.faults.is_empty());
        }
        Command::Diff { old, new, names, all } => {
            let names = names.read()?;
            let diff = read_named(old, &names)?.diff(&read_named(new, &names)?);
            let diff = if *all { diff.ungrouped() } else { diff };
            return format.print(&diff).map(|()| diff.changes.is_empty());
        }
        Command::Map { input, output } => {
            ensure!(
                !format.json,
                "a map is a page, and has no JSON; `lanewire fabric show --json` gives its data"
            );
            let Input { file, names } = &input.fabric;
            for source in [file].into_iter().chain(&input.partitions).chain(&names.node_name_map) {
                ensure!(
                    !is_same_file(source, output),
                    "the map would replace its own input, {}",
                    source.display()
                );
            }
            let (snapshot, partitions) = input.read()?;
            snapshot.write_map(&Destination::new(output)?, partitions.as_ref())?;
        }
    }
    Ok(true)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    matches!((fs::canonicalize(a), fs::canonicalize(b)), (Ok(a), Ok(b)) if a == b)
}

pub fn describe_ports(ports: &[LocalPort]) -> String {
    if ports.is_empty() {
        return "This host has no InfiniBand, Omni-Path or RoCE ports.".into();
    }
    ports.iter().map(LocalPort::to_string).collect::<Vec<_>>().join("\n\n")
}
