//! Describes device memory to another process of this user over a socket, and maps it there.
//!
//! Memory from `cuMemAlloc` has one handle for its whole allocation. Virtual memory, as in PyTorch's expandable segments, has a
//! file for each segment. The description is a header, the handle, and then each segment's length with its file.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io,
    ops::Range,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    ptr,
    sync::OnceLock,
};

use super::{
    super::{random_id, socket::Socket},
    Device,
    abi::*,
    driver::{attributes, call},
};

/// A socket's buffer holds about 270 files.
const MAX_SEGMENTS: usize = 200;

/// Tells this process from others, whichever namespaces they are in. The driver opens no handle in the process that made it.
fn process_token() -> io::Result<u64> {
    static TOKEN: OnceLock<u64> = OnceLock::new();
    let fresh = random_id()?;
    Ok(*TOKEN.get_or_init(|| fresh))
}

pub fn write_all(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    (socket.write(bytes)? == bytes.len()).then_some(()).ok_or(io::ErrorKind::WriteZero.into())
}

/// The description was written before its socket was passed, so a read never has to wait.
pub fn read_array<const N: usize>(socket: &Socket) -> io::Result<([u8; N], Option<OwnedFd>)> {
    let mut bytes = [0; N];
    let (count, file) = socket.read_with_file(&mut bytes)?;
    if count == N { Ok((bytes, file.transpose()?)) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// The allocation or the segment that an address lies in.
fn range_at(address: usize) -> io::Result<Range<usize>> {
    let (mut start, mut len) = (0, 0);
    // SAFETY: the call writes only these numbers.
    unsafe { call!(cuMemGetAddressRange_v2(&mut start, &mut len, address as u64)) }?;
    Ok(start as usize..start as usize + len)
}

fn file_of(segment: usize) -> io::Result<OwnedFd> {
    let (mut handle, mut file): (_, c_int) = (0, -1);
    // SAFETY: the calls write only the handle and the descriptor, which is new.
    let file = unsafe {
        call!(cuMemRetainAllocationHandle(&mut handle, ptr::without_provenance_mut(segment)))?;
        let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let exported = call!(cuMemExportToShareableHandle((&raw mut file).cast(), handle, kind, 0));
        let _ = call!(cuMemRelease(handle));
        exported.map(|()| OwnedFd::from_raw_fd(file))?
    };
    Ok(file)
}

pub fn describe(device: &Device, bytes: Range<usize>, socket: &Socket) -> io::Result<()> {
    device.within(|| {
        let (first, mut handle) = (range_at(bytes.start)?, CUipcMemHandle { reserved: [0; 64] });
        let mut segments = Vec::new();
        if attributes(bytes.start, [CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE])? == [0] {
            segments.push(first.clone());
            while let Some(end) = segments.last().map(|it| it.end).filter(|&end| end < bytes.end) {
                if segments.len() == MAX_SEGMENTS {
                    return Err(io::Error::other(format!("it lies in more than {MAX_SEGMENTS} segments")));
                }
                segments.push(range_at(end)?);
            }
        } else if first.end < bytes.end {
            return Err(io::Error::other("it lies in more than one allocation"));
        } else {
            // SAFETY: the call writes only the handle.
            unsafe { call!(cuIpcGetMemHandle(&mut handle, first.start as u64)) }?;
        }
        let total = segments.last().unwrap_or(&first).end - first.start;
        let header = [first.start, total, bytes.start - first.start, bytes.len(), segments.len()];
        write_all(socket, &process_token()?.to_le_bytes())?;
        write_all(socket, header.map(|word| (word as u64).to_le_bytes()).as_flattened())?;
        write_all(socket, &handle.reserved)?;
        segments.iter().try_for_each(|segment| {
            let file = file_of(segment.start)?;
            socket.write_with_file(&(segment.len() as u64).to_le_bytes(), file.as_fd()).map(drop)
        })
    })
}

/// Another process's device memory, until this is dropped.
pub struct Mapping {
    pub device: &'static Device,
    /// Where the described bytes lie here.
    pub bytes: Range<usize>,
    base: u64,
    origin: Origin,
}

enum Origin {
    ThisProcess,
    Handle,
    /// The length of the reserved addresses, and those of the segments that are mapped.
    Segments(usize, Vec<usize>),
}

impl Mapping {
    /// After a failure, `place` has what was mapped until then, so that the caller chooses which thread unmaps it.
    pub fn open(device: &'static Device, socket: &Socket, place: &mut Option<Self>) -> io::Result<()> {
        let word = || read_array(socket).map(|(bytes, file)| (u64::from_le_bytes(bytes), file));
        let number = || word().map(|(word, _)| word as usize);
        let (process, mut base) = (word()?.0, word()?.0);
        let (total, offset, len, segments) = (number()?, number()?, number()?, number()?);
        let handle = CUipcMemHandle { reserved: read_array(socket)?.0 };
        if offset > total || len > total - offset || segments > MAX_SEGMENTS {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let is_own = process == process_token()?;
        // SAFETY: the calls write only their results, and map at addresses that the driver has just reserved.
        device.within(|| unsafe {
            let origin = match segments {
                _ if is_own => Origin::ThisProcess,
                0 => call!(cuIpcOpenMemHandle_v2(&mut base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
                    .map(|()| Origin::Handle)?,
                _ => call!(cuMemAddressReserve(&mut base, total, 0, 0, 0))
                    .map(|()| Origin::Segments(total, vec![]))?,
            };
            let start = (base as usize).saturating_add(offset);
            let mapping =
                place.insert(Self { device, bytes: start..start.saturating_add(len), base, origin });
            let mut done = 0;
            for _ in 0..segments {
                // Each file is read even for this process, as one that waits in the socket keeps its segment allocated.
                let ((len, file), mut handle) = (word()?, 0);
                let Origin::Segments(_, mapped) = &mut mapping.origin else { continue };
                let file = file.filter(|_| len <= total as u64 - done).ok_or(io::ErrorKind::InvalidData)?;
                let file = ptr::without_provenance_mut(file.as_fd().as_raw_fd() as usize);
                call!(cuMemImportFromShareableHandle(
                    &mut handle,
                    file,
                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                ))?;
                let result = call!(cuMemMap(base + done, len as usize, 0, handle, 0));
                let _ = call!(cuMemRelease(handle));
                result.map(|()| mapped.push(len as usize))?;
                done += len;
            }
            if let Origin::Segments(..) = mapping.origin {
                let (kind, flags) = (CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
                call!(cuMemSetAccess(
                    base,
                    total,
                    &CUmemAccessDesc { kind, id: device.ordinal() as c_int, flags },
                    1
                ))?;
            }
            Ok(())
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `open` made these mappings, and their owner has waited for its copies.
        let _ = self.device.within(|| unsafe {
            match &self.origin {
                Origin::ThisProcess => Ok(()),
                Origin::Handle => call!(cuIpcCloseMemHandle(self.base)),
                Origin::Segments(total, mapped) => {
                    let mut start = self.base;
                    for &len in mapped {
                        let _ = call!(cuMemUnmap(start, len));
                        start += len as u64;
                    }
                    call!(cuMemAddressFree(self.base, *total))
                }
            }
        });
    }
}
