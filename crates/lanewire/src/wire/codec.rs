//! Little-endian fields, read with their lengths checked.

use super::Malformed;

const MAX_TEXT: usize = 400;

/// Truncates a text to [`MAX_TEXT`] bytes, at a character boundary.
fn clipped(text: &str) -> &str {
    &text[..(0..=MAX_TEXT).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0)]
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed("it is cut short"))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads bytes that are prefixed with a 16-bit length.
    pub fn sized(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u16()?;
        self.take(len.into())
    }

    /// A peer's text ends up in errors and on terminals, so control characters are replaced.
    pub fn text(&mut self) -> Result<String, Malformed> {
        Ok(clipped(&String::from_utf8_lossy(self.sized()?).replace(char::is_control, "\u{fffd}")).into())
    }
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    pub fn sized(&mut self, bytes: &[u8]) -> &mut Self {
        self.put((bytes.len() as u16).to_le_bytes()).put(bytes)
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.sized(clipped(text).as_bytes())
    }
}
