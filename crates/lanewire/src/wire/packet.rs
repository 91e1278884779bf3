//! The packets of a UDP flow. Numbers and positions travel whole, in 64 bits, so neither ever wraps.

use super::{Malformed, codec::Reader};

/// The token, the number and the length, which stay in the clear.
pub const HEAD_LEN: usize = 18;
/// The most words in an acknowledgement's bitmap.
pub const MAX_WORDS: usize = 33;
const IS_URGENT: u8 = 1;
const HAS_DATA: u8 = 2;
const IS_CONGESTED: u8 = 4;

/// The token of the flow that a datagram claims to belong to.
#[inline]
pub fn token(datagram: &[u8]) -> Option<u64> {
    Reader(datagram).get().ok()
}

/// Splits the bytes of one read, which GRO may have coalesced, into packets. Each packet states its length,
/// so the read needs no control message and can use the cheapest system call.
#[inline]
pub fn each(mut bytes: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
    std::iter::from_fn(move || {
        let named = bytes
            .first_chunk::<HEAD_LEN>()
            .map(|&[.., low, high]| usize::from(u16::from_le_bytes([low, high])));
        let len = named.filter(|len| (HEAD_LEN..bytes.len()).contains(len)).unwrap_or(bytes.len());
        bytes.split_off_mut(..len).filter(|packet| !packet.is_empty())
    })
}

/// Completes the head of a packet that will have `len` bytes.
#[inline]
pub fn set_len(packet: &mut [u8], len: usize) {
    packet[HEAD_LEN - 2..HEAD_LEN].copy_from_slice(&(len as u16).to_le_bytes());
}

/// The packet's number, its head and its body.
#[inline]
pub fn split(datagram: &mut [u8]) -> Option<(u64, &[u8], &mut [u8])> {
    let (head, body) = datagram.split_first_chunk_mut::<HEAD_LEN>()?;
    Some((Reader(&head[8..]).get().ok()?, head, body))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack<'a> {
    /// The highest packet number received.
    pub largest: u64,
    /// How long ago that packet was received.
    pub delay_micros: u32,
    /// The position up to which the stream has been received, on any lane.
    pub position: u64,
    /// Whether a router has marked a packet (ECN) since the last acknowledgement.
    pub is_congested: bool,
    /// Bit `n % 64` of word `largest / 64 - n / 64` is set if packet `n` was received.
    pub bitmap: &'a [[u8; 8]],
}

impl Ack<'_> {
    #[inline]
    pub fn covers(&self, number: u64) -> bool {
        let word = self.bitmap.get((self.largest / 64).wrapping_sub(number / 64) as usize);
        word.is_some_and(|word| u64::from_le_bytes(*word) >> (number % 64) & 1 != 0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Body<'a> {
    /// Whether an acknowledgement is wanted at once.
    pub is_urgent: bool,
    pub ack: Option<Ack<'a>>,
    /// Bytes of the stream, and their position. Without them, the rest of the packet is padding.
    pub data: Option<(u64, &'a [u8])>,
}

impl<'a> Body<'a> {
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Reader(bytes);
        let (flags, words) = (input.get::<u8>()?, usize::from(input.get::<u8>()?));
        let mut body = Self { is_urgent: flags & IS_URGENT != 0, ack: None, data: None };
        if words != 0 {
            let (largest, delay_micros, position) = (input.get()?, input.get()?, input.get()?);
            let is_congested = flags & IS_CONGESTED != 0;
            body.ack = Some(Ack {
                largest,
                delay_micros,
                position,
                is_congested,
                bitmap: input.take(8 * words)?.as_chunks().0,
            });
        }
        if flags & HAS_DATA != 0 {
            body.data = Some((input.get()?, input.0));
        }
        Ok(body)
    }

    /// The length of a packet's fields before its data, with a bitmap of `words` words.
    #[inline]
    pub fn overhead(words: usize) -> usize {
        HEAD_LEN + 2 + if words == 0 { 0 } else { 20 + 8 * words } + 8
    }

    #[inline]
    pub fn encode(&self, token: u64, number: u64, out: &mut Vec<u8>) {
        let flags =
            if self.is_urgent { IS_URGENT } else { 0 } | if self.data.is_some() { HAS_DATA } else { 0 };
        let flags = flags | if self.ack.is_some_and(|ack| ack.is_congested) { IS_CONGESTED } else { 0 };
        out.extend_from_slice(&(u128::from(token) | u128::from(number) << 64).to_le_bytes());
        out.extend_from_slice(&[0, 0, flags, self.ack.map_or(0, |ack| ack.bitmap.len() as u8)]);
        if let Some(ack) = &self.ack {
            out.extend_from_slice(&ack.largest.to_le_bytes());
            out.extend_from_slice(&ack.delay_micros.to_le_bytes());
            out.extend_from_slice(&ack.position.to_le_bytes());
            out.extend_from_slice(ack.bitmap.as_flattened());
        }
        if let Some((position, bytes)) = self.data {
            out.extend_from_slice(&position.to_le_bytes());
            out.extend_from_slice(bytes);
        }
    }
}
