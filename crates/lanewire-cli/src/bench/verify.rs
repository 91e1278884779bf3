//! Filling and checking messages, for `--verify` and `--rewrite`. Without `VERIFY`, `fill` and `check` compile
//! to nothing.

use anyhow::{Result, bail, ensure};

/// A pattern that depends on the message's number and on the offset, so that stale or misplaced bytes are
/// detected.
fn words(number: u64) -> impl Iterator<Item = [u8; 8]> {
    let first = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0u64..).map(move |index| first.wrapping_add(index.wrapping_mul(0xd134_2543_de82_ef95)).to_le_bytes())
}

#[inline(always)]
pub fn fill<const VERIFY: bool>(buffer: &mut [u8], number: u64) {
    if VERIFY {
        let (whole, rest) = buffer.as_chunks_mut();
        let mut words = words(number);
        whole.iter_mut().zip(&mut words).for_each(|(place, word)| *place = word);
        rest.iter_mut().zip(words.flatten()).for_each(|(place, byte)| *place = byte);
    }
}

/// Checks the contents of message `number`. `len` bytes were received, and `size` were expected.
#[inline(always)]
pub fn check<const VERIFY: bool>(buffer: &[u8], len: usize, size: usize, number: u64) -> Result<()> {
    if !VERIFY {
        return Ok(());
    }
    ensure!(len == size, "verification failed: message {number} has {len} bytes, not {size}");
    let (whole, _) = buffer.as_chunks();
    let good = whole.iter().zip(words(number)).take_while(|(found, word)| *found == word).count();
    let mut rest = buffer[good * 8..].iter().zip(words(number).skip(good).flatten()).zip(good * 8..);
    if let Some(((found, expected), offset)) = rest.find(|((found, expected), _)| *found != expected) {
        bail!("verification failed: byte {offset} of message {number} is {found:#04x}, not {expected:#04x}");
    }
    Ok(())
}

/// What the sender writes before each message, and the receiver checks after it.
pub trait Contents: 'static {
    /// False if both functions do nothing.
    const TOUCHES_BYTES: bool;

    fn fill(buffer: &mut [u8], number: u64);

    /// `len` bytes were received, which should fill the buffer.
    fn check(buffer: &[u8], len: usize, number: u64) -> Result<()>;
}

/// The pattern of `--verify`, or nothing.
pub struct Pattern<const VERIFY: bool>;

impl<const VERIFY: bool> Contents for Pattern<VERIFY> {
    const TOUCHES_BYTES: bool = VERIFY;

    #[inline(always)]
    fn fill(buffer: &mut [u8], number: u64) {
        fill::<VERIFY>(buffer, number);
    }

    #[inline(always)]
    fn check(buffer: &[u8], len: usize, number: u64) -> Result<()> {
        check::<VERIFY>(buffer, len, buffer.len(), number)
    }
}

/// The work of `--rewrite`: every byte is written and read, as cheaply as possible. `benches/mpi_bench.c` makes
/// the same calls of `memset` and `memcmp`, so that neither compiler's loops affect the comparison.
pub struct Rewritten;

impl Rewritten {
    const BLOCK: usize = 4096;

    /// The modulus is prime, so that a buffer's next message differs whenever the window is a power of two.
    fn byte(number: u64) -> u8 {
        (number % 251) as u8
    }
}

impl Contents for Rewritten {
    const TOUCHES_BYTES: bool = true;

    fn fill(buffer: &mut [u8], number: u64) {
        buffer.fill(Self::byte(number));
    }

    fn check(buffer: &[u8], len: usize, number: u64) -> Result<()> {
        let expected = [Self::byte(number); Self::BLOCK];
        let is_right = |block: &[u8]| block == &expected[..block.len()];
        ensure!(
            len == buffer.len() && buffer.chunks(Self::BLOCK).all(is_right),
            "verification failed: message {number} is not what was sent"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewritten_message_is_read_to_its_last_byte() {
        let mut buffer = vec![0; 10_000];
        Rewritten::fill(&mut buffer, 5);
        Rewritten::check(&buffer, 10_000, 5).unwrap();
        assert!(Rewritten::check(&buffer, 10_000, 5 + 256).is_err());
        assert!(Rewritten::check(&buffer, 9_999, 5).is_err());
        buffer[9_999] ^= 1;
        assert!(Rewritten::check(&buffer, 10_000, 5).is_err());
    }

    #[test]
    fn any_wrong_byte_a_stale_message_and_a_short_one_are_caught() {
        for size in 1..40 {
            let mut buffer = vec![0; size];
            fill::<true>(&mut buffer, 5);
            check::<true>(&buffer, size, size, 5).unwrap();
            assert!(check::<true>(&buffer, size, size, 6).is_err());
            assert!(check::<true>(&buffer, size - 1, size, 5).is_err());
            for offset in 0..size {
                buffer[offset] ^= 0x10;
                let error = check::<true>(&buffer, size, size, 5).unwrap_err().to_string();
                assert!(error.contains(&format!("byte {offset} of message 5")), "{error}");
                buffer[offset] ^= 0x10;
            }
        }
    }
}
