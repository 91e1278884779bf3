//! Parsing and printing of each type of setting.

use std::{io, ops::RangeInclusive, time::Duration};

use crate::{
    redaction::{HIDDEN, impl_format, redact},
    transport::{Transport, shm::single_copy::SingleCopyMode},
    wire::{Partition, handshake::Encryption},
};

/// The type of a setting's value.
pub trait Value: Sized {
    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

/// The exact text of a duration, which has no `Display`.
pub fn nanoseconds(time: Duration) -> String {
    format!("{}ns", time.as_nanos())
}

/// Strips the byte-order mark, the blanks and the quotes that environment files leave around a value.
pub fn unquote(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text).trim()
}

/// Reads a number followed by one of `units`, each a list of spellings and a factor.
fn scaled(text: &str, units: &[(&[&str], f64)]) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, factor) = units.iter().find(|(names, _)| names.contains(&unit.to_lowercase().as_str()))?;
    Some(number.trim().replace('_', "").parse::<f64>().ok().filter(|number| *number >= 0.0)? * factor)
}

/// Reads a number in decimal, or in hexadecimal after `0x`.
fn integer(text: &str) -> Option<u16> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u16::from_str_radix(hex, 16)).ok()
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "1" | "y" | "yes" | "on" | "true" => Ok(true),
            "0" | "n" | "no" | "off" | "false" => Ok(false),
            _ => Err("write 1 or 0".into()),
        }
    }

    fn show(&self) -> String {
        u8::from(*self).to_string()
    }
}

impl Value for Encryption {
    fn parse(text: &str) -> Result<Self, String> {
        let switch = Option::<bool>::parse(text).map_err(|_| "write auto, 1 or 0")?;
        Ok(switch.map_or(Self::BetweenHosts, |is_on| if is_on { Self::Always } else { Self::Never }))
    }

    fn show(&self) -> String {
        (*self != Self::BetweenHosts).then_some(*self == Self::Always).show()
    }
}

impl Value for SingleCopyMode {
    fn parse(text: &str) -> Result<Self, String> {
        match (text.to_lowercase().as_str(), Option::<bool>::parse(text)) {
            ("receiver", _) => Ok(Self::Receiver),
            ("both", _) | (_, Ok(Some(true))) => Ok(Self::Both),
            (_, Ok(Some(false))) => Ok(Self::Off),
            (_, Ok(None)) => Ok(Self::Auto),
            _ => Err("write auto, off, receiver or both".into()),
        }
    }

    fn show(&self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        const UNITS: &[(&[&str], f64)] = &[
            (&["ns"], 1e-9),
            (&["us", "µs", "μs"], 1e-6),
            (&["ms"], 1e-3),
            (&["", "s", "sec", "secs", "second", "seconds"], 1.0),
            (&["m", "min", "mins", "minute", "minutes"], 60.0),
            (&["h", "hour", "hours"], 3600.0),
        ];
        // Longer than any job, and short enough to add to any instant.
        const TEN_YEARS: f64 = 10.0 * 365.0 * 86_400.0;
        let seconds = scaled(text, UNITS).ok_or("write a time, such as 10s, 500ms or 2min")?;
        Ok(Self::from_secs_f64(seconds.min(TEN_YEARS)))
    }

    fn show(&self) -> String {
        format!("{self:?}").replace('µ', "u")
    }
}

/// A size in bytes, written with an optional binary unit such as `K` or `G`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub usize);

impl Value for Bytes {
    fn parse(text: &str) -> Result<Self, String> {
        const UNITS: &[(&[&str], f64)] = &[
            (&["", "b"], 1.0),
            (&["k", "kb", "kib"], (1u64 << 10) as f64),
            (&["m", "mb", "mib"], (1u64 << 20) as f64),
            (&["g", "gb", "gib"], (1u64 << 30) as f64),
            (&["t", "tb", "tib"], (1u64 << 40) as f64),
        ];
        let bytes = scaled(text, UNITS).ok_or("write a size, such as 4096, 64K or 1.5G")?;
        Ok(Self((bytes as usize).min(1 << 60)))
    }

    fn show(&self) -> String {
        let whole = |&(shift, _): &(u32, &str)| self.0 != 0 && self.0.trailing_zeros() >= shift;
        let (shift, unit) = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(whole).unwrap_or((0, ""));
        format!("{}{unit}", self.0 >> shift)
    }
}

/// An integer from 0 to `MOST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UpTo<const MOST: u8>(pub u8);

impl<const MOST: u8> Value for UpTo<MOST> {
    fn parse(text: &str) -> Result<Self, String> {
        let number = integer(&text.to_lowercase()).filter(|&number| number <= MOST.into());
        number.map(|number| Self(number as u8)).ok_or(format!("write a number from 0 to {MOST}"))
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// A range of ports, which is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ports(RangeInclusive<u16>);

impl Ports {
    /// Calls `bind` with one port after the other, until one is free.
    pub fn bind<T>(&self, mut bind: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let setting = || format!("LANEWIRE_PORTS={}", self.show());
        match self.0.clone().map(&mut bind).find(|bound| !bound.as_ref().is_err_and(is_taken)) {
            Some(Err(cause)) if cause.kind() == io::ErrorKind::PermissionDenied => {
                let text = format!("{} has a port that this user may not open: {cause}", setting());
                Err(io::Error::new(cause.kind(), text))
            }
            Some(bound) => bound,
            None => {
                let text = format!(
                    "every port of {} is taken; widen it, as each worker on a host needs one",
                    setting()
                );
                Err(io::Error::new(io::ErrorKind::AddrInUse, text))
            }
        }
    }
}

impl Value for Ports {
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once(['-', '–', ':']).unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err("write auto, a port from 1 to 65535, or a range such as 20000-20100".into()),
        }
    }

    fn show(&self) -> String {
        format!("{}-{}", self.0.start(), self.0.end())
    }
}

impl Value for Partition {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        let (number, membership) = text.split_once([':', '=']).unwrap_or((&text, "full"));
        let membership = match membership.trim() {
            "full" => Self::FULL,
            "limited" => 0,
            other => return Err(format!("the membership is `full` or `limited`, not {other:?}")),
        };
        match Self(integer(number.trim()).ok_or("write a 16-bit key, such as 0x8010 or 0x10:limited")?).key()
        {
            0 => Err("0 is no key; the default partition is 0x7fff".into()),
            key => Ok(Self(key | membership)),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") { Ok(None) } else { T::parse(text).map(Some) }
    }

    fn show(&self) -> String {
        self.as_ref().map_or("auto".into(), T::show)
    }
}

#[derive(Clone)]
pub struct Secret(pub Option<String>);

impl Secret {
    /// Whether printing `text`, which was given for another setting, would reveal this secret or a
    /// significant part of it. The comparison ignores case and dashes and accepts fragments, because settings
    /// normalise names and split lists.
    pub fn is_shown_by(&self, text: &str) -> bool {
        let plain = |text: &str| text.to_lowercase().replace('-', "_");
        let (secret, text) = (plain(self.0.as_deref().unwrap_or_default()), plain(text));
        !secret.is_empty() && (text.contains(&secret) || (text.len() >= 8 && secret.contains(&text)))
    }
}

impl Value for Secret {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self((!text.is_empty()).then(|| text.into())))
    }

    fn show(&self) -> String {
        if self.0.is_some() { HIDDEN } else { "" }.into()
    }
}

impl_format!(Debug for Secret, |self| "{}", self.show());

/// A setting of the form `all`, `a,b` or `^a,b`. Its lower-case names are either an allow list or, with
/// `excludes`, a deny list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    pub names: Vec<String>,
    pub excludes: bool,
}

impl Selection {
    pub fn is_all(&self) -> bool {
        self.excludes && self.names.is_empty()
    }

    pub fn allows(&self, is_named_by: impl Fn(&str) -> bool) -> bool {
        self.names.iter().any(|name| is_named_by(name)) != self.excludes
    }
}

impl Value for Selection {
    fn parse(text: &str) -> Result<Self, String> {
        // Reject a credential now. Once it is in lower case, `redact` could not recognise it in a later
        // error.
        if redact(text) != text {
            return Err("it holds a credential".into());
        }
        let excludes = text.starts_with('^');
        if !excludes && text.contains('^') {
            return Err("`^` negates the whole list, so it must come first".into());
        }
        let parts = text.split(|letter: char| letter.is_whitespace() || ",;^\"'\u{feff}".contains(letter));
        let names: Vec<_> = parts.filter(|name| !name.is_empty()).map(str::to_lowercase).collect();
        match (names.iter().any(|name| name == "all"), excludes) {
            _ if names.is_empty() => Err("the list is empty; write `all`, a list, or `^list`".into()),
            (true, true) => Err("`^all` leaves nothing to use".into()),
            (true, false) if names.len() > 1 => {
                Err("`all` must stand alone; write `^list` to leave some out".into())
            }
            (true, false) => Ok(Self { names: Vec::new(), excludes: true }),
            (false, _) => Ok(Self { names, excludes }),
        }
    }

    fn show(&self) -> String {
        if self.is_all() {
            "all".into()
        } else {
            format!("{}{}", if self.excludes { "^" } else { "" }, self.names.join(","))
        }
    }
}

impl_format!(Display for Selection, |self| "{}", self.show());

/// A selection in which every name is that of a transport.
#[derive(Clone, Debug)]
pub struct Transports(pub Selection);

impl Transports {
    pub fn allows(&self, transport: Transport) -> bool {
        // A rank that sends to itself should not break because its user listed only the network.
        (transport == Transport::Local && !self.0.excludes)
            || self.0.allows(|name| Transport::named(name) == Some(transport))
    }
}

impl Value for Transports {
    fn parse(text: &str) -> Result<Self, String> {
        let selection = Selection::parse(text)?;
        match selection.names.iter().find(|name| Transport::named(name).is_none()) {
            Some(name) => {
                Err(format!("there is no transport {name:?}; the transports are {}", Transport::catalogue()))
            }
            None => Ok(Self(selection)),
        }
    }

    fn show(&self) -> String {
        self.0.show()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forbidden_port_names_the_setting() {
        let refuse = |_| Err::<(), _>(io::ErrorKind::PermissionDenied.into());
        let error = Ports::parse("80 – 90").unwrap().bind(refuse).unwrap_err();
        assert!(error.to_string().starts_with("LANEWIRE_PORTS=80-90 has a port that"), "{error}");
    }

    #[test]
    fn a_byte_order_mark_is_no_part_of_a_name() {
        assert_eq!(Selection::parse("eth0,\u{feff}eth1").unwrap().show(), "eth0,eth1");
    }
}
