//! Finds and loads libpmix, and wraps its calls safely. Calls that wait for other ranks use the non-blocking
//! forms, as the library's own timeouts depend on the launcher.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_void},
    ptr,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
};

use super::abi::{self, Data, Functions, Info, Process, Status, Value};
use crate::{
    error::{Error, ErrorKind, Result},
    job::launcher::{detect::ancestors, misconfigured},
    os::library::{Library, mapped},
};

const LIBRARY: &str = "libpmix.so.2";

pub struct Pmix {
    functions: Functions,
    own: Process,
}

/// An owned copy of a PMIx value.
pub enum Datum {
    Number(u32),
    Text(String),
    Other,
}

/// The result of a non-blocking call.
type Answer = Result<Datum, Status>;

/// The arguments that must stay alive until the library calls back, which it may never do.
struct CallState {
    process: Process,
    collect: Info,
    sender: SyncSender<Answer>,
}

/// A process can load only one library of this name. So prefer the launcher's copy to the system's: it is the
/// one that an MPI library needs, if the program loads one later.
fn load() -> Result<Library> {
    if let Some(library) = Library::if_loaded(LIBRARY) {
        return Ok(library);
    }
    let of_ancestors = ancestors().flat_map(|process| mapped(&process, LIBRARY));
    let of_open_mpi = env::var("OMPI_LIBDIR_LOC").map(|directory| format!("{directory}/{LIBRARY}"));
    // SAFETY: it is the library that the launcher runs or names, or the system's.
    let load = |path: &str| unsafe { Library::load(path) };
    let found = of_ancestors.chain(of_open_mpi).find_map(|path| load(&path).ok());
    found.map_or_else(|| load(LIBRARY), Ok).map_err(|why| {
        misconfigured(format!(
            "the launcher speaks PMIx, but its library cannot be loaded ({why}); \
             install it, or add its directory to LD_LIBRARY_PATH"
        ))
    })
}

impl Pmix {
    /// The library counts its initialisations, so an MPI library in this process may start and finish before
    /// or after this.
    pub fn start() -> Result<Self> {
        let functions =
            Functions::of(&load()?).map_err(|_| misconfigured(format!("{LIBRARY} lacks a function")))?;
        let mut pmix = Self { functions, own: Process { namespace: [0; 256], rank: 0 } };
        // SAFETY: the call fills in the process, and takes an empty list.
        let status = unsafe { (pmix.functions.PMIx_Init)(&raw mut pmix.own, ptr::null(), 0) };
        pmix.check("reach the launcher that PMIX_NAMESPACE belongs to", status)?;
        Ok(pmix)
    }

    pub fn rank(&self) -> usize {
        self.own.rank as usize
    }

    pub fn put(&self, key: &CStr, text: &CStr) -> Result<()> {
        let mut value = Value { kind: abi::STRING, data: Data { words: [0; 3] } };
        value.data.string = text.as_ptr();
        // SAFETY: the call copies the key and the value.
        let status = unsafe { (self.functions.PMIx_Put)(abi::SCOPE_GLOBAL, key.as_ptr(), &raw mut value) };
        self.check("give the launcher this rank's address", status)?;
        // SAFETY: it takes nothing.
        self.check("give the launcher this rank's address", unsafe { (self.functions.PMIx_Commit)() })
    }

    /// Starts a barrier of all ranks, which also collects their values on each host.
    pub fn start_fence(&self) -> Receiver<Answer> {
        // SAFETY: the process and the directive live until the callback, which takes this request.
        self.request(abi::RANK_WILDCARD, |request| unsafe {
            let (all, collect) = (&raw const (*request).process, &raw const (*request).collect);
            (self.functions.PMIx_Fence_nb)(all, 1, collect, 1, on_end, request.cast())
        })
    }

    pub fn start_get(&self, rank: u32, key: &'static CStr) -> Receiver<Answer> {
        // SAFETY: the process and the key live until the callback, which takes this request.
        self.request(rank, |request| unsafe {
            let process = &raw const (*request).process;
            (self.functions.PMIx_Get_nb)(process, key.as_ptr(), ptr::null(), 0, on_value, request.cast())
        })
    }

    fn request(&self, rank: u32, start: impl FnOnce(*mut CallState) -> Status) -> Receiver<Answer> {
        let mut collect =
            Info { key: [0; 512], flags: 0, value: Value { kind: abi::BOOL, data: Data { words: [0; 3] } } };
        collect.key[..abi::COLLECT_DATA.count_bytes()].copy_from_slice(abi::COLLECT_DATA.to_bytes());
        collect.value.data.flag = true;
        let (sender, receiver) = sync_channel(1);
        let request =
            Box::into_raw(Box::new(CallState { process: Process { rank, ..self.own }, collect, sender }));
        let status = start(request);
        if status != abi::SUCCESS {
            let status = if status == abi::OPERATION_SUCCEEDED { abi::SUCCESS } else { status };
            // SAFETY: the library calls back only after `SUCCESS`, so the request is still unused.
            unsafe { on_end(status, request.cast()) };
        }
        receiver
    }

    pub fn finalize(&self) {
        // SAFETY: it takes an empty list. Later calls would fail cleanly.
        unsafe { (self.functions.PMIx_Finalize)(ptr::null(), 0) };
    }

    fn check(&self, doing: &str, status: Status) -> Result<()> {
        if status == abi::SUCCESS { Ok(()) } else { Err(self.failure(doing, status)) }
    }

    pub fn failure(&self, doing: &str, status: Status) -> Error {
        // SAFETY: the call gives a constant C string for any number.
        let name = unsafe { CStr::from_ptr((self.functions.PMIx_Error_string)(status)) }.to_string_lossy();
        let kind = if status == abi::TIMEOUT { ErrorKind::TimedOut } else { ErrorKind::Rejected };
        Error::new(kind, format!("cannot {doing}: PMIx says {name}"))
    }
}

/// # Safety
/// As for [`on_value`].
unsafe extern "C" fn on_end(status: Status, request: *mut c_void) {
    // SAFETY: the caller vouches for the request.
    unsafe { on_value(status, ptr::null(), request) }
}

/// # Safety
/// The request must come from [`Pmix::request`], once. The value, which stays the library's, must be null or
/// valid.
unsafe extern "C" fn on_value(status: Status, value: *const Value, request: *mut c_void) {
    // SAFETY: the caller vouches for both, and a value's kind says which member it holds.
    let (request, answer) = unsafe {
        let answer = match value.as_ref() {
            _ if status != abi::SUCCESS => Err(status),
            Some(Value { kind: abi::UINT32, data }) => Ok(Datum::Number(data.uint32)),
            Some(Value { kind: abi::STRING, data }) if !data.string.is_null() => {
                Ok(Datum::Text(CStr::from_ptr(data.string).to_string_lossy().into_owned()))
            }
            _ => Ok(Datum::Other),
        };
        (Box::from_raw(request.cast::<CallState>()), answer)
    };
    // The caller may have timed out.
    let _ = request.sender.try_send(answer);
}
