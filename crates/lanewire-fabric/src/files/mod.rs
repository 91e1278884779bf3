//! Reading snapshots, the output of infiniband-diags, node-name maps and `partitions.conf`, and writing snapshots.

mod destination;
pub(crate) mod json;
mod lines;
mod link_info;
mod listing;
mod node_names;
mod partitions;
mod terminal;
#[cfg(test)]
mod tests;
mod topology;

use std::{fs::File, io::Read, path::Path};

pub use self::{destination::Destination, node_names::NodeNames, partitions::Partitions};
pub(crate) use self::{
    json::{FORMAT, VERSION},
    partitions::Member,
};
use crate::{Error, Result, Snapshot};

const SIZE_LIMIT: u64 = 256 << 20;

/// A parse error. It becomes an [`Error::Damaged`] once the file's path is added.
#[derive(Debug)]
pub(crate) struct Damage {
    pub line: Option<usize>,
    pub cause: String,
}

impl Damage {
    fn at(line: usize, cause: impl ToString) -> Self {
        Self { line: Some(line), cause: cause.to_string() }
    }

    fn overall(cause: impl ToString) -> Self {
        Self { line: None, cause: cause.to_string() }
    }
}

type Parsed<T> = std::result::Result<T, Damage>;

/// `parse` gets the file's text, and the bytes that it was decoded from.
fn read_with<T>(path: &Path, parse: fn(&str, &[u8]) -> Parsed<T>) -> Result<T> {
    let damaged = |Damage { line, cause }| Error::Damaged { path: path.into(), line, cause };
    let file = File::open(path).map_err(Error::io(path))?;
    let size = file.metadata().map_err(Error::io(path))?.len();
    let mut bytes = Vec::new();
    if size <= SIZE_LIMIT {
        bytes.reserve_exact(size as usize);
        // A pipe has no size.
        file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes).map_err(Error::io(path))?;
    }
    if size.max(bytes.len() as u64) > SIZE_LIMIT {
        return Err(damaged(Damage::overall(format!(
            "it is larger than the limit of {} MiB",
            SIZE_LIMIT >> 20
        ))));
    }
    parse(&encoding_rs::UTF_8.decode(&bytes).0, &bytes).map_err(damaged)
}

impl Snapshot {
    /// Reads a snapshot, or what `ibnetdiscover`, `iblinkinfo`, `ibhosts` or `ibswitches` printed.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_with(path.as_ref(), |text, _| Self::parse(text))
    }

    /// Writes the snapshot in its versioned format.
    pub fn write(&self, destination: &Destination) -> Result<()> {
        destination.write(|out| json::write(self, out))
    }

    pub(crate) fn parse(text: &str) -> Parsed<Self> {
        let mut text = terminal::without_codes(text);
        if !text.is_ascii() && !lines::numbered(&text).any(|(_, line)| json::is_start(line)) {
            text = lines::without_typography(&text).into();
        }
        let text = &*text;
        let from = |first: usize, is_record| {
            lines::of_one_command(
                lines::numbered(text).skip_while(move |(number, _)| *number < first),
                is_record,
            )
        };
        let mut first_node = None;
        // Skip anything before the first record, such as a prompt or a banner. A list of nodes says the least,
        // so it is used only if the log holds nothing else.
        for (number, line) in lines::numbered(text) {
            if json::is_start(line) {
                return json::parse(&text[line.as_ptr().addr() - text.as_ptr().addr()..], number);
            } else if listing::is_port(line) {
                return listing::parse_ports(from(number, listing::is_port));
            } else if topology::is_record(line) {
                return topology::parse(from(number, topology::is_record));
            } else if link_info::is_record(line) {
                return link_info::parse(from(number, link_info::is_record));
            } else if listing::is_node(line) {
                first_node.get_or_insert(number);
            } else if line.starts_with(['<', '>']) && link_info::is_record(line[1..].trim_start()) {
                return Err(Damage::at(number, lines::unexpected_line(line, "a fabric")));
            }
        }
        if let Some(number) = first_node {
            return listing::parse_nodes(from(number, listing::is_node));
        }
        Err(match lines::numbered(text).find(|(_, line)| !lines::is_noise(line)) {
            None => Damage::overall("it lists no nodes"),
            Some((number, line)) if line.contains('\0') => Damage::at(
                number,
                "this is not text; unpack it, or print a cache with `ibnetdiscover --load-cache`",
            ),
            Some((number, line)) => Damage::at(
                number,
                format!(
                    "{} starts neither a snapshot nor the output of ibnetdiscover, iblinkinfo, ibhosts or ibswitches",
                    crate::text::quoted(line)
                ),
            ),
        })
    }
}
