//! Filling and checking messages for `--verify`. Without `VERIFY` both compile to nothing.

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

#[cfg(test)]
mod tests {
    use super::*;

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
