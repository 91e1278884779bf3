//! The encoding of control messages: little-endian fields, read with their lengths checked.
//!
//! A message's layout is declared once, by [`wire_struct`] or [`wire_enum`], which give both its writer and its
//! reader.

use std::net::{IpAddr, Ipv6Addr};

use super::Malformed;

const MAX_TEXT: usize = 400;

/// A value that has an encoding.
pub trait Field: Sized {
    /// The most values of this type in one list. Both the writer and the reader drop the rest.
    const MAX_IN_LIST: usize = u8::MAX as usize;

    fn write(&self, out: &mut Writer);
    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed>;
}

pub fn encode(message: &impl Field) -> Vec<u8> {
    let mut out = Writer::default();
    message.write(&mut out);
    out.0
}

/// Skips any bytes after the known fields, so that a newer release can add fields.
pub fn decode<T: Field>(bytes: &[u8]) -> Result<T, Malformed> {
    Reader(bytes).get()
}

/// Decodes values that follow each other up to the end.
pub fn decode_all<T: Field>(bytes: &[u8]) -> Result<Vec<T>, Malformed> {
    let mut input = Reader(bytes);
    std::iter::from_fn(|| (!input.0.is_empty()).then(|| input.get())).collect()
}

/// Encodes a struct as its fields, in the order given. `at most` limits a list of such structs.
macro_rules! wire_struct {
    ($name:ident: $($field:tt),* $(; at most $most:expr)?) => {
        impl Field for $name {
            $(const MAX_IN_LIST: usize = $most;)?

            fn write(&self, out: &mut Writer) {
                $(out.put(&self.$field);)*
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
                Ok(Self { $($field: input.get()?),* })
            }
        }
    };
}

/// Encodes an enum as a `u8` code and the variant's fields. The last arm reads what follows an unknown code.
macro_rules! wire_enum {
    ($name:ident: $($code:literal => $variant:ident $(($($item:ident),*))? $({$($field:ident),*})?,)*
     else $input:pat => $unknown:expr) => {
        impl Field for $name {
            fn write(&self, out: &mut Writer) {
                match self {
                    $(Self::$variant $(($($item),*))? $({$($field),*})? =>
                        out.put::<u8>(&$code) $($(.put($item))*)? $($(.put($field))*)?,)*
                };
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
                match (input.get::<u8>()?, input) {
                    $(($code, _input) => {
                        $($(let $item = _input.get()?;)*)? $($(let $field = _input.get()?;)*)?
                        Ok(Self::$variant $(($($item),*))? $({$($field),*})?)
                    })*
                    (_, $input) => $unknown,
                }
            }
        }
    };
}

/// Declares an enum whose discriminants are its codes on the wire, with `from_code` to decode them.
macro_rules! codes {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_doc])* $variant = $code,)* }

        impl $name {
            const fn from_code(code: u64) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }
    };
}
pub(super) use {codes, wire_enum, wire_struct};

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn get<T: Field>(&mut self) -> Result<T, Malformed> {
        T::read(self)
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed("it is cut short"))
    }

    /// Reads bytes that are prefixed with a 16-bit length.
    pub fn sized(&mut self) -> Result<&'a [u8], Malformed> {
        let len: u16 = self.get()?;
        self.take(len.into())
    }
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn put<T: Field>(&mut self, field: &T) -> &mut Self {
        field.write(self);
        self
    }

    pub fn sized(&mut self, bytes: &[u8]) {
        self.put(&(bytes.len() as u16)).0.extend_from_slice(bytes);
    }
}

impl<const N: usize> Field for [u8; N] {
    fn write(&self, out: &mut Writer) {
        out.0.extend_from_slice(self);
    }

    #[inline]
    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(input.take(N)?.as_chunks().0[0])
    }
}

/// Encodes each type as another, with the conversions to and from that.
macro_rules! encoded_as {
    ($($($name:ty)|+: $to:expr, $from:expr;)*) => {$($(
        impl Field for $name {
            fn write(&self, out: &mut Writer) {
                out.put(&$to(*self));
            }

            #[inline]
            fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
                input.get().map($from)
            }
        }
    )+)*};
}

encoded_as! {
    u8 | u16 | u32 | u64 | u128: Self::to_le_bytes, Self::from_le_bytes;
    bool: u8::from, |byte: u8| byte != 0;
    Ipv6Addr: |ip: Self| ip.octets(), |octets: [u8; 16]| octets.into();
    IpAddr: |ip| match ip { Self::V4(ip) => ip.to_ipv6_mapped(), Self::V6(ip) => ip },
        |ip: Ipv6Addr| ip.to_canonical();
}

/// A peer's text ends up in errors and on terminals, so the reader replaces control characters.
impl Field for String {
    fn write(&self, out: &mut Writer) {
        out.sized(clipped(self).as_bytes());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(clipped(&String::from_utf8_lossy(input.sized()?).replace(char::is_control, "\u{fffd}")).into())
    }
}

/// Truncates a text to [`MAX_TEXT`] bytes, at a character boundary.
fn clipped(text: &str) -> &str {
    &text[..(0..=MAX_TEXT).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0)]
}

impl<T: Field> Field for Option<T> {
    fn write(&self, out: &mut Writer) {
        self.iter().fold(out.put(&self.is_some()), Writer::put);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        input.get::<bool>()?.then(|| input.get()).transpose()
    }
}

/// Each entry has its length, so that a newer release can add fields to it.
impl<T: Field> Field for Vec<T> {
    fn write(&self, out: &mut Writer) {
        out.put(&(self.len().min(T::MAX_IN_LIST) as u8));
        self.iter().take(T::MAX_IN_LIST).for_each(|entry| out.sized(&encode(entry)));
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Malformed> {
        let mut list =
            (0..input.get::<u8>()?).map(|_| decode(input.sized()?)).collect::<Result<Self, _>>()?;
        list.truncate(T::MAX_IN_LIST);
        Ok(list)
    }
}
