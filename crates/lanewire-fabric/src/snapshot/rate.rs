//! Widths and speeds of links, and the sets of them that a port can use.

use std::{fmt, str::FromStr};

use crate::{
    Error,
    values::{stored_as_text, string_enum},
};

string_enum! {
    /// The lanes of a link, from the fewest up.
    Width, "a link width" { X1 = "1x", X2 = "2x", X4 = "4x", X8 = "8x", X12 = "12x" }
}

string_enum! {
    /// The speed of a lane, from the slowest up.
    Speed, "a link speed" {
        Sdr = "SDR", Ddr = "DDR", Qdr = "QDR", Fdr10 = "FDR10", Fdr = "FDR", Edr = "EDR", Hdr = "HDR", Ndr = "NDR",
        Xdr = "XDR",
    }
}

/// A set of widths and a set of speeds, written as `1x 4x SDR DDR`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rates {
    widths: u16,
    speeds: u16,
}

impl Rates {
    pub fn add_width(&mut self, width: Width) {
        self.widths |= 1 << width as u8;
    }

    pub fn add_speed(&mut self, speed: Speed) {
        self.speeds |= 1 << speed as u8;
    }

    pub fn shared_with(self, other: Self) -> Self {
        Self { widths: self.widths & other.widths, speeds: self.speeds & other.speeds }
    }

    pub fn widths(self) -> impl Iterator<Item = Width> {
        Width::ALL.iter().copied().filter(move |&width| self.widths & (1 << width as u8) != 0)
    }

    pub fn speeds(self) -> impl Iterator<Item = Speed> {
        Speed::ALL.iter().copied().filter(move |&speed| self.speeds & (1 << speed as u8) != 0)
    }

    pub fn best(self) -> Rate {
        Rate { width: self.widths().last(), speed: self.speeds().last() }
    }
}

impl From<Rate> for Rates {
    fn from(rate: Rate) -> Self {
        let mut rates = Self::default();
        rate.width.into_iter().for_each(|width| rates.add_width(width));
        rate.speed.into_iter().for_each(|speed| rates.add_speed(speed));
        rates
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.widths().map(Width::word).chain(self.speeds().map(Speed::word));
        let mut text = String::with_capacity(64);
        words.for_each(|word| text.extend([word, " "]));
        out.write_str(text.trim_end())
    }
}

impl FromStr for Rates {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut rates = Self::default();
        for word in text.split_ascii_whitespace() {
            match word.ends_with('x') {
                true => rates.add_width(word.parse()?),
                false => rates.add_speed(word.parse()?),
            }
        }
        Ok(rates)
    }
}

stored_as_text!(Rates);

/// One width and one speed, each if known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Rate {
    pub width: Option<Width>,
    pub speed: Option<Speed>,
}

impl Rate {
    /// The lower width and the lower speed, ignoring any that is unknown.
    pub fn lower(self, other: Self) -> Self {
        fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Self { width: lower(self.width, other.width), speed: lower(self.speed, other.speed) }
    }

    pub fn higher(self, other: Self) -> Self {
        Self { width: self.width.max(other.width), speed: self.speed.max(other.speed) }
    }

    /// A link's rate, from those that its two ends report. An end that could not be asked about FDR10 shows it
    /// as QDR.
    pub fn agreed_with(self, other: Self) -> Self {
        if self.higher(other).speed == Some(Speed::Fdr10) { self.higher(other) } else { self.lower(other) }
    }

    pub fn is_narrower_than(self, other: Self) -> bool {
        self.width.is_some() && self.width < other.width
    }

    pub fn is_slower_than(self, other: Self) -> bool {
        self.speed.is_some() && self.speed < other.speed
    }

    /// The megabits of data that the link carries in a second.
    pub fn megabits(self) -> Option<u32> {
        let lanes = [1, 2, 4, 8, 12][self.width? as usize];
        let lane =
            [2_000, 4_000, 8_000, 10_000, 13_636, 25_000, 50_000, 100_000, 200_000][self.speed? as usize];
        Some(lanes * lane)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.width, self.speed) {
            (Some(width), Some(speed)) => write!(out, "{width} {speed}"),
            (Some(width), None) => write!(out, "{width}"),
            (None, Some(speed)) => write!(out, "{speed}"),
            (None, None) => out.write_str("unknown rate"),
        }
    }
}
