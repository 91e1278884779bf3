//! The processes of a soak, and their settings.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Plain,
    SharedOnThread,
    SharedOnTokio,
}

pub struct Part {
    pub host: usize,
    pub style: Style,
    /// A mortal is killed and replaced. The others live through the run, and are measured.
    pub is_mortal: bool,
    pub transports: &'static str,
    pub devices: &'static str,
    /// Its `LANEWIRE_ENCRYPT`.
    pub encrypt: &'static str,
}

impl Part {
    const fn new(host: usize, style: Style, transports: &'static str, devices: &'static str) -> Self {
        Self { host, style, is_mortal: false, transports, devices, encrypt: "auto" }
    }

    const fn mortal(self) -> Self {
        Self { is_mortal: true, ..self }
    }

    /// Between hosts, traffic is in the clear only if both sides are such.
    const fn trusting(self) -> Self {
        Self { encrypt: "0", ..self }
    }

    pub fn rails(&self) -> Range<usize> {
        0..self.devices.split(',').filter(|&device| device != "lo").count()
    }
}

#[derive(Clone, Copy)]
pub struct Cast {
    pub parts: &'static [Part],
    /// The share of a core that each member paces itself to.
    pub load: f64,
    /// The routes that must have carried traffic.
    pub routes: &'static [&'static str],
}

impl Cast {
    pub fn hosts(&self) -> usize {
        self.parts.iter().map(|part| part.host + 1).max().unwrap()
    }
}

pub const ON_SOCKETS: Cast = Cast {
    parts: &[
        Part::new(0, Style::Plain, "shm,tcp,udp", "rail0,rail1").trusting(),
        Part::new(0, Style::SharedOnTokio, "shm,udp", "rail0,rail1").trusting(),
        Part::new(0, Style::SharedOnThread, "shm,tcp,udp", "rail0,rail1").mortal(),
        Part::new(1, Style::SharedOnThread, "shm,tcp,udp", "rail0,rail1").trusting(),
        Part::new(1, Style::Plain, "shm,udp", "rail0,rail1").mortal(),
        Part::new(2, Style::Plain, "shm,tcp,udp", "rail0,rail1"),
        Part::new(2, Style::Plain, "shm,tcp,udp", "rail0").trusting().mortal(),
    ],
    load: 0.06,
    routes: &[
        "self",
        "shm",
        "tcp",
        "udp",
        "tcp, 2 rails",
        "udp, 2 rails",
        "tcp, 2 rails, encrypted",
        "udp, 2 rails, encrypted",
    ],
};

/// In the guest of `scripts/rdma-guest`, a host is two of the four devices.
pub const ON_VERBS: Cast = Cast {
    parts: &[
        Part::new(0, Style::Plain, "verbs,tcp", "lo,rxe0,rxe1"),
        Part::new(1, Style::SharedOnThread, "verbs", "lo,rxe2,rxe3"),
        Part::new(1, Style::Plain, "verbs,tcp", "lo,rxe2,rxe3").mortal(),
    ],
    load: 0.3,
    routes: &["self", "verbs, 2 rails"],
};
