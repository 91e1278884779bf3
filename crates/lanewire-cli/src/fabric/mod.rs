//! `lanewire fabric`: this host's ports, the live subnet, and snapshots of it.

mod live;
mod print;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use lanewire_fabric::{Destination, LocalPort, Partitions, Pkey, Snapshot, local_ports};

use self::print::Format;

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
        /// A snapshot, or the output of ibnetdiscover
        file: PathBuf,
        /// Show the node with this host name, description, GUID or LID
        #[arg(long, value_name = "NAME", conflicts_with = "pkey")]
        node: Option<String>,
        /// Show the members of this partition
        #[arg(long, visible_alias = "partition", value_name = "KEY")]
        pkey: Option<Pkey>,
    },
    /// Tell whether two ports can talk, and if not, why
    Reach {
        /// A snapshot, or the output of ibnetdiscover
        file: PathBuf,
        #[command(flatten)]
        ends: Ends,
    },
    /// Look for slow links, stuck ports, repeated addresses and broken partitions
    Check(CheckInput),
    /// Show what appeared, vanished, moved or slowed
    Diff {
        /// The earlier snapshot, or output of ibnetdiscover
        old: PathBuf,
        /// The later one
        new: PathBuf,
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
struct CheckInput {
    /// A snapshot, or the output of ibnetdiscover
    file: PathBuf,
    /// Compare the key tables with OpenSM's partitions.conf
    #[arg(long, value_name = "FILE")]
    partitions: Option<PathBuf>,
}

impl CheckInput {
    fn read(&self) -> Result<(Snapshot, Option<Partitions>)> {
        Ok((Snapshot::read(&self.file)?, self.partitions.as_ref().map(Partitions::read).transpose()?))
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
        Command::Show { file, node, pkey } => {
            let snapshot = Snapshot::read(file)?;
            format.print(&match (node, pkey) {
                (Some(name), _) => snapshot.show_node(name)?,
                (_, Some(pkey)) => snapshot.show_partition(*pkey)?,
                _ => snapshot.show(),
            })?;
        }
        Command::Reach { file, ends } => {
            let reach = Snapshot::read(file)?.reach(&ends.a, &ends.b, ends.pkey)?;
            return format.print(&reach).map(|()| reach.reachable);
        }
        Command::Check(input) => {
            let (snapshot, partitions) = input.read()?;
            let check = snapshot.check(partitions.as_ref());
            return format.print(&check).map(|()| check.faults.is_empty());
        }
        Command::Diff { old, new } => {
            let diff = Snapshot::read(old)?.diff(&Snapshot::read(new)?);
            return format.print(&diff).map(|()| diff.changes.is_empty());
        }
        Command::Map { input, output } => {
            ensure!(
                !format.json,
                "a map is a page, and has no JSON; `lanewire fabric show --json` gives its data"
            );
            for source in [&input.file].into_iter().chain(&input.partitions) {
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
