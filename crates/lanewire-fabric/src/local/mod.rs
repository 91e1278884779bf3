//! This host's ports, as sysfs shows them.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fmt, fs, io,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use crate::{
    Error, Guid, Pkey, PortState, Result, Text,
    text::{joined, or_dash, quoted},
    values::{number, string_enum, trim_table},
};

string_enum! {
    /// The kind of network that a port belongs to.
    Technology, "a technology" { InfiniBand = "InfiniBand", OmniPath = "Omni-Path", Roce = "RoCE", Iwarp = "iWARP",
        Efa = "EFA", Usnic = "usNIC" }
}

/// A port of this host. A field that its driver does not report is `None` or empty.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "subnet", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LocalPort {
    /// The adapter, such as `mlx5_0`.
    pub device: Text,
    /// The port's number on the adapter.
    pub port: u8,
    /// The kind of network.
    pub technology: Technology,
    /// The adapter's GUID.
    pub node_guid: Option<Guid>,
    /// The logical state.
    pub state: Option<PortState>,
    /// The kernel's word for the physical state, such as `LinkUp` or `Polling`.
    pub physical_state: Option<Text>,
    /// The LID at which peers reach the port, or 0 if it has no usable one.
    pub lid: u32,
    /// Whether the link is up and active, and the port has a LID.
    pub lid_usable: bool,
    /// The LID that the port still shows although its link is not up and active.
    pub stale_lid: Option<u32>,
    /// The port answers to 2 to the power of this many LIDs.
    pub lmc: u8,
    /// The subnet manager's LID.
    pub manager_lid: Option<u32>,
    /// The kernel's words for the rate, such as `56 Gb/sec (4X FDR)`.
    pub rate: Option<Text>,
    /// The rate in gigabits a second.
    pub gigabits: Option<f64>,
    /// The GIDs in use.
    pub gids: Vec<Gid>,
    /// The key table, by slot, up to the last slot in use.
    pub pkeys: Vec<Pkey>,
    /// The counters of errors, drops and retries, by the kernel's names.
    pub error_counters: BTreeMap<Text, u64>,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "subnet", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Gid {
    /// Its slot.
    pub index: u16,
    /// The GID.
    pub gid: Ipv6Addr,
    /// Its type, such as `RoCE v2`.
    pub kind: Option<Text>,
    /// The network interface that it belongs to, on RoCE.
    pub interface: Option<Text>,
}

/// Lists this host's InfiniBand, Omni-Path and RoCE ports. `sysfs` is `/sys`, or a copy of it.
///
/// ```
/// for port in lanewire_fabric::local_ports("/sys")? {
///     println!("{} port {} has LID {}", port.device, port.port, port.lid);
/// }
/// # Ok::<(), lanewire_fabric::Error>(())
/// ```
pub fn local_ports(sysfs: impl AsRef<Path>) -> Result<Vec<LocalPort>> {
    read_ports(sysfs.as_ref(), None)
}

/// A quicker [`local_ports`], for a program's start-up. It leaves out the error counters, each of which is a
/// query to the adapter's firmware, and GIDs past slot 255, which no queue pair can use.
pub fn local_ports_in_brief(sysfs: impl AsRef<Path>) -> Result<Vec<LocalPort>> {
    read_ports(sysfs.as_ref(), Some(&|_| false))
}

/// As [`local_ports_in_brief`], but it reads a key table only until `is_enough` accepts the slots so far, and not at
/// all for a port that is not active. Each slot is a query to the driver.
pub fn local_ports_up_to_key(
    sysfs: impl AsRef<Path>,
    is_enough: impl Fn(&[Pkey]) -> bool,
) -> Result<Vec<LocalPort>> {
    read_ports(sysfs.as_ref(), Some(&|port| port.state != Some(PortState::Active) || is_enough(&port.pkeys)))
}

/// A brief listing has a test for whether enough of a port's keys have been read.
type Brief<'a> = Option<&'a dyn Fn(&LocalPort) -> bool>;

fn read_ports(sysfs: &Path, brief: Brief<'_>) -> Result<Vec<LocalPort>> {
    let class = sysfs.join("class");
    // A host without adapters has no `class/infiniband`, but a folder without `class` is a mistake.
    fs::metadata(&class).map_err(Error::io(&class))?;
    let mut devices = entries(&class.join("infiniband"))?;
    devices.sort_by_cached_key(|(name, _)| {
        (name.trim_end_matches(|digit: char| digit.is_ascii_digit()).to_owned(), name.len(), name.clone())
    });
    let mut ports = Vec::new();
    for (name, device) in devices {
        for (number, folder) in numbered(&device.join("ports"))? {
            ports.push(read_port(&name, &device, number, &folder, brief)?);
        }
    }
    Ok(ports)
}

fn read_port(name: &str, device: &Path, port: u8, folder: &Path, brief: Brief<'_>) -> Result<LocalPort> {
    let file = |name| folder.join(name);
    let (is_brief, node_type) = (brief.is_some(), read(&device.join("node_type"))?.unwrap_or_default());
    let has_driver = |line| {
        Ok::<_, Error>(
            read(&device.join("device/uevent"))?.is_some_and(|text| text.lines().any(|it| it == line)),
        )
    };
    let technology = match read(&file("link_layer"))?.as_deref() {
        _ if node_type.contains("usNIC") => Technology::Usnic,
        _ if !node_type.ends_with("CA") && has_driver("DRIVER=efa")? => Technology::Efa,
        Some("Ethernet") if node_type.ends_with("RNIC") => Technology::Iwarp,
        Some("Ethernet") => Technology::Roce,
        _ if is_omni_path(name) => Technology::OmniPath,
        _ => Technology::InfiniBand,
    };
    let code = |text: &str| number(text.split(':').next()?);
    let state = parse(&file("state"), "a port state", code)?.and_then(PortState::from_code);
    let physical_state =
        read(&file("phys_state"))?.map(|text| Text::from(text.rsplit(": ").next().unwrap_or("")));
    let is_up = state == Some(PortState::Active)
        && physical_state.as_ref().is_none_or(|state| matches!(state.as_str(), "LinkUp" | "ACTIVE"));
    let is_unicast = |lid: &u32| match technology {
        Technology::InfiniBand => (1..0xc000).contains(lid),
        Technology::OmniPath => (1..0xf0_0000).contains(lid) && *lid != 0xffff,
        _ => false,
    };
    let lid = parse(&file("lid"), "a LID", number)?.filter(is_unicast);
    let rate = read(&file("rate"))?;
    let mut found = LocalPort {
        device: name.into(),
        port,
        technology,
        node_guid: parse(&device.join("node_guid"), "a GUID", |text| text.parse().ok())?,
        state,
        physical_state,
        lid: lid.filter(|_| is_up).unwrap_or(0),
        lid_usable: is_up && lid.is_some(),
        stale_lid: lid.filter(|_| !is_up),
        lmc: parse(&file("lid_mask_count"), "a number", number)?.unwrap_or(0),
        manager_lid: parse(&file("sm_lid"), "a LID", number)?.filter(is_unicast),
        gigabits: rate.as_ref().and_then(|rate| rate.split(' ').next()?.parse().ok()),
        rate: rate.as_deref().map(Text::from),
        gids: read_gids(folder, is_brief)?,
        pkeys: Vec::new(),
        error_counters: if is_brief { BTreeMap::new() } else { read_error_counters(folder)? },
    };
    read_pkeys(folder, &mut found, brief)?;
    Ok(found)
}

/// Omni-Path reports its link layer as InfiniBand, so it is recognised by the device's name: the kernel's or
/// udev's.
pub(crate) fn is_omni_path(device: &str) -> bool {
    device.starts_with("hfi") || device.starts_with("opa")
}

fn read_gids(port: &Path, is_brief: bool) -> Result<Vec<Gid>> {
    let mut gids = Vec::new();
    // In a container, the slots of other containers read as unused, so a gap of any length may come first.
    for (index, file) in numbered::<u16>(&port.join("gids"))? {
        if is_brief && index > 255 {
            break;
        }
        // An unused slot holds zeros, or the subnet's prefix alone.
        let is_used = |gid: &Ipv6Addr| gid.to_bits() as u64 != 0;
        if let Some(gid) = parse(&file, "a GID", |text| text.parse::<Ipv6Addr>().ok())?.filter(is_used) {
            let attribute = |name| {
                read(&port.join(format!("gid_attrs/{name}/{index}")))
                    .map(|text| text.as_deref().map(Text::from))
            };
            gids.push(Gid { index, gid, kind: attribute("types")?, interface: attribute("ndevs")? });
        }
    }
    Ok(gids)
}

fn read_pkeys(folder: &Path, port: &mut LocalPort, brief: Brief<'_>) -> Result<()> {
    for (slot, file) in numbered::<u16>(&folder.join("pkeys"))? {
        if brief.is_some_and(|is_enough| is_enough(port)) {
            break;
        }
        port.pkeys.resize(slot.into(), Pkey(0));
        port.pkeys.extend(parse(&file, "a partition key", |text| text.parse::<Pkey>().ok())?);
    }
    trim_table(&mut port.pkeys);
    Ok(())
}

fn read_error_counters(port: &Path) -> Result<BTreeMap<Text, u64>> {
    const SIGNS: [&str; 8] = ["err", "discard", "drop", "downed", "out_of", "retr", "duplicate", "invalid"];
    let mut counters = BTreeMap::new();
    for (name, file) in [entries(&port.join("counters"))?, entries(&port.join("hw_counters"))?].concat() {
        if SIGNS.iter().any(|sign| name.to_lowercase().contains(sign)) {
            // A virtual function's counters read "N/A (no PMA)".
            counters
                .extend(read(&file)?.and_then(|text| Some((name.as_str().into(), number::<u64>(&text)?))));
        }
    }
    Ok(counters)
}

fn entries(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    match fs::read_dir(folder) {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(vec![])
        }
        listing => {
            listing.and_then(|all| all.map(|entry| entry.map(named)).collect()).map_err(Error::io(folder))
        }
    }
}

fn numbered<T: TryFrom<u64> + Ord>(folder: &Path) -> Result<BTreeMap<T, PathBuf>> {
    Ok(entries(folder)?.into_iter().filter_map(|(name, path)| Some((number(&name)?, path))).collect())
}

/// Reads a sysfs attribute. Drivers use various errors for one that has no value now, so any error but a lack
/// of permission gives `None`.
fn read(file: &Path) -> Result<Option<String>> {
    match fs::read(file) {
        Ok(bytes) => {
            Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty()))
        }
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(Error::io(file)(cause)),
        Err(_) => Ok(None),
    }
}

fn parse<T>(file: &Path, what: &str, parser: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let damaged = |text| Error::Damaged {
        path: file.into(),
        line: None,
        cause: format!("{} is not {what}", quoted(text)),
    };
    read(file)?.as_deref().map(|text| parser(text).ok_or_else(|| damaged(text))).transpose()
}

impl fmt::Display for LocalPort {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} port {} ({})", self.device, self.port, self.technology)?;
        let mut row = |name: &str, value: String| write!(out, "\n  {name:8}{value}");
        row(
            "state",
            format!("{}, physically {}", or_dash(self.state), or_dash(self.physical_state.as_ref())),
        )?;
        row("rate", or_dash(self.rate.as_ref()))?;
        let lid = match (self.lid, self.stale_lid) {
            (0, None) => "-".into(),
            (0, Some(lid)) => format!("not usable: the link is not up and active (it was {lid})"),
            (lid, _) => {
                format!("{lid} ({lid:#x}), LMC {}, subnet manager at {}", self.lmc, or_dash(self.manager_lid))
            }
        };
        row("LID", lid)?;
        for Gid { index, gid, kind, interface } in &self.gids {
            let words = [kind, interface].into_iter().flatten().map(|word| format!(", {word}"));
            row("GID", format!("[{index}] {gid}{}", joined(words, "")))?;
        }
        for (slot, key) in self.pkeys.iter().enumerate().filter(|(_, key)| !key.is_empty()) {
            row("key", format!("[{slot}] {key}, {}", key.membership()))?;
        }
        let errors = self.error_counters.iter().filter(|(_, count)| **count != 0);
        let errors = joined(errors.map(|(name, count)| format!("{name} {count}")), ", ");
        let nothing = if self.error_counters.is_empty() { "-" } else { "none" };
        row("errors", if errors.is_empty() { nothing.into() } else { errors })
    }
}
