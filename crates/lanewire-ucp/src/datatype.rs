//! Datatypes: a contiguous buffer is used where it lies, and any other is staged in a copy.

use std::{ffi::c_void, ptr};

use lanewire::raw::is_device_memory;
use lanewire_ffi::memory::{append, copy_out};

use crate::{
    abi::*,
    boundary::{Outcome, answer, given, printed, require, slice_at, status},
};

/// The alignment leaves the low bits of its address for the datatype's class.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

/// The state of one use of a generic datatype.
struct Conversion(ucp_generic_dt_ops_t, *mut c_void);

impl Drop for Conversion {
    fn drop(&mut self) {
        // SAFETY: the state is from this datatype, and this is its last use.
        unsafe { (self.0.finish)(self.1) }
    }
}

/// The bytes of an operation whose buffer is not contiguous, or not the program's.
pub struct Staging {
    /// Only the capacity is used by a receive.
    bytes: Vec<u8>,
    destination: Destination,
}

enum Destination {
    Nowhere,
    Pieces(Vec<(*mut u8, usize)>),
    Generic(Conversion),
}

impl Staging {
    /// Ends an operation that had this outcome and length. Gives the outcome once a receive's bytes are unpacked.
    #[cold]
    pub fn finish(self, outcome: i8, len: usize) -> i8 {
        let has_bytes = matches!(outcome, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED);
        let (mut from, mut left) =
            (self.bytes.as_ptr(), if has_bytes { len.min(self.bytes.capacity()) } else { 0 });
        match &self.destination {
            Destination::Pieces(pieces) => {
                for &(start, len) in pieces.iter().filter(|piece| piece.1 != 0) {
                    let len = len.min(left);
                    // SAFETY: the receive has written these bytes, and the program has given the piece.
                    if let Err(error) = unsafe { copy_out(slice_at(from, len), start) } {
                        return printed(error);
                    }
                    (from, left) = (from.wrapping_add(len), left - len);
                }
                outcome
            }
            Destination::Generic(Conversion(ops, state)) if left != 0 => {
                // SAFETY: as above.
                match unsafe { (ops.unpack)(*state, 0, from, left) } {
                    UCS_OK => outcome,
                    failure => failure,
                }
            }
            _ => outcome,
        }
    }
}

/// An operation's bytes, as one run.
pub struct Buffer {
    pub start: *mut u8,
    pub len: usize,
    pub staging: Option<Box<Staging>>,
}

/// The length of a contiguous buffer.
#[inline(always)]
pub fn contiguous_len(count: usize, datatype: u64) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then(|| count.wrapping_mul((datatype >> UCP_DATATYPE_SHIFT) as usize))
}

/// The pieces of an I/O vector.
///
/// # Safety
/// `start` must point to `count` elements of the datatype.
pub unsafe fn pieces(
    start: *const u8,
    count: usize,
    datatype: u64,
) -> Option<impl Iterator<Item = (*mut u8, usize)>> {
    (datatype == UCP_DATATYPE_IOV).then(|| {
        // SAFETY: the caller vouches for the list.
        unsafe { slice_at(start.cast::<ucp_dt_iov_t>(), count) }
            .iter()
            .map(|piece| (piece.buffer, piece.length))
    })
}

/// # Safety
/// A generic datatype must be open.
unsafe fn generic(datatype: u64) -> Outcome<Generic> {
    require(datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC, UCS_ERR_UNSUPPORTED)?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { *ptr::with_exposed_provenance((datatype & !UCP_DATATYPE_CLASS_MASK) as usize) })
}

/// Appends a buffer's bytes to a vector.
///
/// # Safety
/// `start` must point to `count` elements of the datatype.
pub unsafe fn pack_into(bytes: &mut Vec<u8>, start: *const u8, count: usize, datatype: u64) -> Outcome {
    let reserve = |bytes: &mut Vec<u8>, len| bytes.try_reserve(len).map_err(|_| UCS_ERR_NO_MEMORY);
    // SAFETY: the caller vouches for the buffer, and the datatype's functions keep to the lengths that they are given.
    unsafe {
        if let Some(len) = contiguous_len(count, datatype) {
            return reserve(bytes, len).and_then(|()| append(bytes, start, len).map_err(printed));
        } else if let Some(mut pieces) = pieces(start, count, datatype) {
            return pieces.try_for_each(|(start, len)| {
                reserve(bytes, len).and_then(|()| append(bytes, start, len).map_err(printed))
            });
        }
        let Generic { ops, context } = generic(datatype)?;
        let conversion = Conversion(ops, (ops.start_pack)(context, start, count));
        let (len, mut done) = ((ops.packed_size)(conversion.1), 0);
        reserve(bytes, len)?;
        while done < len {
            let packed = (ops.pack)(conversion.1, done, bytes.as_mut_ptr().add(bytes.len()), len - done);
            require((1..=len - done).contains(&packed), UCS_ERR_IO_ERROR)?;
            bytes.set_len(bytes.len() + packed);
            done += packed;
        }
    }
    Ok(())
}

impl Buffer {
    /// For a send of these bytes.
    pub fn owning(mut bytes: Vec<u8>) -> Self {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        Self { start, len, staging: Some(Box::new(Staging { bytes, destination: Destination::Nowhere })) }
    }

    /// # Safety
    /// `start` must point to `count` elements of the datatype.
    #[inline(always)]
    pub unsafe fn to_send(start: *const u8, count: usize, datatype: u64) -> Outcome<Self> {
        if let Some(len) = contiguous_len(count, datatype) {
            return Ok(Self { start: start.cast_mut(), len, staging: None });
        }
        let mut bytes = Vec::new();
        // SAFETY: the caller promises the same.
        unsafe { pack_into(&mut bytes, start, count, datatype) }.map(|()| Self::owning(bytes))
    }

    /// # Safety
    /// `start` must point to room for `count` elements of the datatype, until the staging is finished or dropped.
    #[inline(always)]
    pub unsafe fn to_receive(start: *mut u8, count: usize, datatype: u64) -> Outcome<Self> {
        match contiguous_len(count, datatype) {
            Some(len) => Ok(Self { start, len, staging: None }),
            // SAFETY: the caller promises the same.
            None => unsafe { Self::staged(start, count, datatype) },
        }
    }

    /// As [`to_receive`](Self::to_receive), for a buffer that the processor is to write.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn to_receive_on_host(start: *mut u8, count: usize, datatype: u64) -> Outcome<Self> {
        match contiguous_len(count, datatype).filter(|_| is_device_memory(start)) {
            Some(len) => Self::staged_for(len, Destination::Pieces(vec![(start, len)])),
            // SAFETY: the caller promises the same.
            None => unsafe { Self::to_receive(start, count, datatype) },
        }
    }

    /// # Safety
    /// As for [`to_receive`](Self::to_receive).
    #[inline(never)]
    unsafe fn staged(start: *mut u8, count: usize, datatype: u64) -> Outcome<Self> {
        // SAFETY: the caller vouches for the buffer and the datatype.
        let (len, destination) = unsafe {
            if let Some(pieces) = pieces(start, count, datatype) {
                let pieces: Vec<_> = pieces.collect();
                (pieces.iter().map(|piece| piece.1).sum(), Destination::Pieces(pieces))
            } else {
                let Generic { ops, context } = generic(datatype)?;
                let conversion = Conversion(ops, (ops.start_unpack)(context, start, count));
                ((ops.packed_size)(conversion.1), Destination::Generic(conversion))
            }
        };
        Self::staged_for(len, destination)
    }

    fn staged_for(len: usize, destination: Destination) -> Outcome<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| UCS_ERR_NO_MEMORY)?;
        Ok(Self { start: bytes.as_mut_ptr(), len, staging: Some(Box::new(Staging { bytes, destination })) })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_create_generic(
    &ops: &ucp_generic_dt_ops_t,
    context: *mut c_void,
    out: *mut u64,
) -> i8 {
    let address = Box::into_raw(Box::new(Generic { ops, context })).expose_provenance();
    // SAFETY: the crate's contract.
    unsafe { out.write(address as u64 | UCP_DATATYPE_GENERIC) };
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        // SAFETY: it was made from a box, and operations keep their own copy.
        drop(unsafe {
            Box::from_raw(ptr::with_exposed_provenance_mut::<Generic>(
                (datatype & !UCP_DATATYPE_CLASS_MASK) as usize,
            ))
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, attributes: *mut ucp_datatype_attr_t) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        let count = given!(attributes.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let len = || {
            let start =
                given!(attributes.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER).ok_or(UCS_ERR_INVALID_PARAM)?;
            if let Some(pieces) = pieces(start, count, datatype) {
                return Outcome::Ok(pieces.map(|piece| piece.1).sum());
            }
            let Generic { ops, context } = generic(datatype)?;
            let conversion = Conversion(ops, (ops.start_pack)(context, start, count));
            Ok((ops.packed_size)(conversion.1))
        };
        answer!(attributes { packed_size if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE: contiguous_len(count, datatype).map_or_else(len, Ok)? });
        Ok(())
    })
}
