//! Address vectors. `FI_AV_MAP` and `FI_AV_TABLE` work alike: an inserted address gets the lowest free index.

use std::{
    collections::BTreeSet,
    ffi::{CStr, c_char, c_int, c_void},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use lanewire::Address;

use crate::{
    abi::*,
    boundary::{self, Out, Outcome, copy_out, copy_text, list, require, status, table},
    domain::{Domain, lock},
    object::{Handle, Object, parent},
};

/// An endpoint's name, as `fi_getname` returns it: the short address of its worker.
pub type Name = [u8; Address::SHORT_LEN];

/// Endpoints on several threads may share an address vector, so it has its own lock. An endpoint caches what
/// it looks up, and so takes the lock once per peer.
#[repr(C)]
pub struct AddressVector {
    handle: Handle<fid_av>,
    /// Counts removals, after which an index may come to mean another peer.
    pub removals: AtomicU64,
    table: Mutex<Table>,
    pub domain: Arc<Domain>,
}

#[derive(Default)]
struct Table {
    addresses: Vec<Option<Address>>,
    /// For each index, the number of the insertion that filled it last.
    serials: Vec<u64>,
    free: BTreeSet<usize>,
    insertions: u64,
}

// SAFETY: it begins with its handle.
unsafe impl Object for AddressVector {
    const CLASS: usize = FI_CLASS_AV;
}

const TABLE: &fi_ops_av = table!(fi_ops_av {
    insert: insert, insertsvc: insert_text, remove: remove, lookup: look_up, straddr: to_text; insertsym
});

pub unsafe extern "C" fn open(
    domain: *const fid,
    attributes: Option<&mut fi_av_attr>,
    out: Out<'_, *const AddressVector>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let attributes = attributes.ok_or(FI_EINVAL)?;
        // Named (shared) address vectors and asynchronous insertion are not supported.
        require(attributes.name.is_null() && attributes.flags & !FI_SYMMETRIC == 0, FI_ENOSYS)?;
        require(attributes.r#type <= FI_AV_TABLE, FI_EINVAL)?;
        if attributes.r#type != FI_AV_MAP {
            attributes.r#type = FI_AV_TABLE;
        }
        let vector = AddressVector {
            handle: Handle::new(fid_av { fid: AddressVector::fid(context), ops: TABLE }),
            removals: AtomicU64::new(0),
            table: Mutex::default(),
            // SAFETY: the crate's contract.
            domain: unsafe { parent(domain)? },
        };
        vector.publish(out)
    })
}

impl AddressVector {
    pub fn get(&self, index: u64) -> Outcome<Address> {
        lock(&self.table).addresses.get(index as usize).cloned().flatten().ok_or(FI_EINVAL)
    }

    /// The number of the insertion that filled this index. It changes when the index is reused.
    pub fn serial(&self, index: u64) -> Option<u64> {
        let table = lock(&self.table);
        table.addresses.get(index as usize)?.as_ref().map(|_| table.serials[index as usize])
    }

    pub fn index_of(&self, worker_id: u64) -> Option<u64> {
        let is_wanted =
            |address: &Option<Address>| address.as_ref().is_some_and(|it| it.worker_id() == worker_id);
        lock(&self.table).addresses.iter().position(is_wanted).map(|index| index as u64)
    }

    /// How many insertions there have been, and a number above every index.
    pub fn extent(&self) -> (u64, u64) {
        let table = lock(&self.table);
        (table.insertions, table.addresses.len() as u64)
    }

    /// # Safety
    /// `indexes` must be null or have room for each address. So must `errors`, if the flags ask for them.
    unsafe fn insert(
        &self,
        addresses: impl Iterator<Item = Option<Address>>,
        indexes: *mut u64,
        flags: u64,
        errors: *mut c_int,
    ) -> Outcome<usize> {
        require(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
        let (mut table, mut inserted) = (lock(&self.table), 0);
        for (at, address) in addresses.enumerate() {
            let index = address.map(|address| table.insert(address));
            inserted += usize::from(index.is_some());
            // SAFETY: the caller guarantees the capacity.
            unsafe {
                if !indexes.is_null() {
                    indexes.add(at).write(index.unwrap_or(FI_ADDR_NOTAVAIL));
                }
                if flags & FI_SYNC_ERR != 0 && !errors.is_null() {
                    errors.add(at).write(if index.is_some() { 0 } else { FI_EINVAL });
                }
            }
        }
        Ok(inserted)
    }
}

impl Table {
    fn insert(&mut self, address: Address) -> u64 {
        let index = self.free.pop_first().unwrap_or_else(|| {
            self.addresses.push(None);
            self.serials.push(0);
            self.addresses.len() - 1
        });
        self.addresses[index] = Some(address);
        self.insertions += 1;
        self.serials[index] = self.insertions;
        index as u64
    }
}

/// Reads an address as `fi_av_straddr` writes it.
///
/// # Safety
/// The text must end with a zero.
pub unsafe fn parse(text: *const c_char) -> Option<Address> {
    // SAFETY: the caller guarantees that the text is valid.
    unsafe { CStr::from_ptr(text) }.to_str().ok()?.parse().ok()
}

unsafe extern "C" fn insert(
    vector: &AddressVector,
    names: *const Name,
    count: usize,
    indexes: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> c_int {
    // SAFETY: the crate's contract.
    boundary::count(|| unsafe {
        let names = list(names, count, c_int::MAX as usize)?;
        vector.insert(names.iter().map(|name| Address::from_bytes(name).ok()), indexes, flags, errors)
    }) as c_int
}

/// `fi_av_insertsvc`. `node` must be a whole address in text form, because a host and a port lack the
/// worker's secret.
unsafe extern "C" fn insert_text(
    vector: &AddressVector,
    node: *const c_char,
    service: *const c_char,
    index: *mut u64,
    flags: u64,
    error: *mut c_int,
) -> c_int {
    boundary::count(|| {
        require(!node.is_null() && service.is_null(), FI_EINVAL)?;
        // SAFETY: the crate's contract.
        unsafe { vector.insert([parse(node)].into_iter(), index, flags, error) }
    }) as c_int
}

unsafe extern "C" fn remove(vector: &AddressVector, indexes: *const u64, count: usize, flags: u64) -> c_int {
    status(|| {
        require(flags == 0, FI_EBADFLAGS)?;
        // SAFETY: the crate's contract.
        let indexes = unsafe { list(indexes, count, c_int::MAX as usize)? };
        let (mut table, mut were_all_there) = (lock(&vector.table), true);
        for &index in indexes {
            match table.addresses.get_mut(index as usize).and_then(Option::take) {
                Some(_) => drop(table.free.insert(index as usize)),
                None => were_all_there = false,
            }
        }
        vector.removals.fetch_add(1, Ordering::Relaxed);
        require(were_all_there, FI_EINVAL)
    })
}

unsafe extern "C" fn look_up(
    vector: &AddressVector,
    index: u64,
    name: *mut u8,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        let (address, len) = (vector.get(index)?, len.ok_or(FI_EINVAL)?);
        // SAFETY: the crate's contract.
        unsafe { copy_out(&address.to_short(), name, *len) };
        *len = Address::SHORT_LEN;
        Ok(())
    })
}

unsafe extern "C" fn to_text(
    _vector: &AddressVector,
    name: Option<&Name>,
    buffer: *mut c_char,
    len: Option<&mut usize>,
) -> *const c_char {
    status(|| {
        let address = Address::from_bytes(name.ok_or(FI_EINVAL)?);
        let text = address.map_or_else(|error| error.to_string(), |address| address.to_string());
        let len = len.ok_or(FI_EINVAL)?;
        // SAFETY: the crate's contract.
        unsafe { copy_text(text.as_bytes(), buffer, *len) };
        *len = text.len() + 1;
        Ok(())
    });
    buffer
}
