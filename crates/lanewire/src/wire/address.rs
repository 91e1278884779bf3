//! A worker's address, as bytes and as text.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::{
    Malformed,
    codec::{Field, Reader, Writer},
};
use crate::{
    error::{Error, Result},
    redaction::{impl_debug, impl_format},
};

/// Addresses are stored, so every earlier format must stay readable.
const FORMAT: u8 = 1;
const TEXT_PREFIX: &str = "lw:";
const OFFERS_SHM: u8 = 1;
/// An entry's first byte holds one of these in its top three bits, and its length in the rest.
const LOOPBACK_V4: u8 = 1;
const LOOPBACK_V6: u8 = 2;
const IP: u8 = 3;

/// A worker's identity and the ways to reach it. Carry it to a peer as bytes or as text.
///
/// It holds the worker's secret: whoever has the address may connect. `Debug` leaves the secret out.
///
/// ```
/// # let context = lanewire::Context::builder().devices("lo").build()?;
/// let address = context.worker()?.address();
/// let text = address.to_string();
/// assert_eq!(text.parse::<lanewire::Address>()?, address);
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) worker: u64,
    pub(crate) secret: [u8; 16],
    pub(crate) host: u32,
    pub(crate) offers_shm: bool,
    pub(crate) port: u16,
    /// Best first.
    pub(crate) ips: Vec<IpAddr>,
}

impl Address {
    /// The length of the short form.
    pub const SHORT_LEN: usize = 64;
    const MAX_LEN: usize = 1024;

    /// The worker's id: random, and new for each worker.
    pub fn worker_id(&self) -> u64 {
        self.worker
    }

    /// The address as bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.pack(Self::MAX_LEN)
    }

    /// The address in 64 bytes, with as many of the worker's IP addresses as fit, the best first.
    pub fn to_short(&self) -> [u8; Self::SHORT_LEN] {
        let (mut short, packed) = ([0; Self::SHORT_LEN], self.pack(Self::SHORT_LEN));
        short[..packed.len()].copy_from_slice(&packed);
        short
    }

    /// Reads what [`to_bytes`](Self::to_bytes) or [`to_short`](Self::to_short) made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let why = match (Self::unpack(bytes), bytes.first()) {
            (Ok(address), _) => return Ok(address),
            _ if bytes.starts_with(TEXT_PREFIX.as_bytes()) => {
                "it is the text form, which must be parsed".into()
            }
            (_, Some(0)) => "it starts with a zero, as if it was never filled in".into(),
            (_, Some(&format)) if format > FORMAT => format!(
                "it has format {format}, and this release reads up to {FORMAT}; it is from a newer one, or damaged"
            ),
            (Err(Malformed(why)), _) => why.into(),
        };
        Err(Error::invalid(format!("not a Lanewire address: {why}")))
    }

    fn pack(&self, limit: usize) -> Vec<u8> {
        let mut out = Writer::default();
        out.put(&FORMAT).put(&self.worker).put(&self.secret).put(&self.host);
        out.put(&if self.offers_shm { OFFERS_SHM } else { 0 }).put(&self.port).put(&0u8);
        let count_at = out.0.len() - 1;
        for ip in &self.ips {
            let (kind, bytes) = match *ip {
                IpAddr::V4(Ipv4Addr::LOCALHOST) => (LOOPBACK_V4, Vec::new()),
                IpAddr::V6(Ipv6Addr::LOCALHOST) => (LOOPBACK_V6, Vec::new()),
                IpAddr::V4(ip) => (IP, ip.octets().to_vec()),
                IpAddr::V6(ip) => (IP, ip.octets().to_vec()),
            };
            if out.0.len() + 1 + bytes.len() <= limit && out.0[count_at] < u8::MAX {
                out.put(&(kind << 5 | bytes.len() as u8)).0.extend(bytes);
                out.0[count_at] += 1;
            }
        }
        out.0
    }

    fn unpack(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        if input.get::<u8>()? != FORMAT {
            return Err(Malformed("its address has a format that this release does not read"));
        }
        let (worker, secret, host) = (input.get()?, input.get()?, input.get()?);
        let (offers_shm, port, mut ips) = (input.get::<u8>()? & OFFERS_SHM != 0, input.get()?, Vec::new());
        for _ in 0..input.get::<u8>()? {
            let entry = input.get::<u8>()?;
            let mut body = Reader(input.take(usize::from(entry & 31))?);
            match (entry >> 5, body.0.len()) {
                (LOOPBACK_V4, 0) => ips.push(Ipv4Addr::LOCALHOST.into()),
                (LOOPBACK_V6, 0) => ips.push(Ipv6Addr::LOCALHOST.into()),
                (IP, 4) => ips.push(body.get::<[u8; 4]>()?.into()),
                (IP, 16) => ips.push(body.get::<[u8; 16]>()?.into()),
                // A newer peer's entry.
                _ => {}
            }
        }
        if bytes.len() - input.0.len() > Self::MAX_LEN {
            return Err(Malformed("it is longer than 1,024 bytes"));
        }
        if worker == 0 || input.0.iter().any(|&padding| padding != 0) {
            return Err(Malformed("it is damaged"));
        }
        Ok(Self { worker, secret, host, offers_shm, port, ips })
    }
}

impl Field for Address {
    fn write(&self, out: &mut Writer) {
        out.sized(&self.to_bytes());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        Self::unpack(input.sized()?)
    }
}

impl_format!(Display for Address, |self| "{TEXT_PREFIX}{}", URL_SAFE_NO_PAD.encode(self.to_bytes()));

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // Terminals and mail wrap long lines.
        let text: String = text.split_whitespace().collect();
        let encoded = text.strip_prefix(TEXT_PREFIX).ok_or_else(|| {
            Error::invalid(format!("not a Lanewire address: it does not start with {TEXT_PREFIX:?}"))
        })?;
        let bytes = URL_SAFE_NO_PAD.decode(encoded);
        Self::from_bytes(
            &bytes.map_err(|_| Error::invalid("not a Lanewire address: it is damaged or cut short"))?,
        )
    }
}

impl_debug!(Address, |self| {
    worker: format_args!("{:016x}", self.worker), shm: self.offers_shm, port, ips, ..
});
