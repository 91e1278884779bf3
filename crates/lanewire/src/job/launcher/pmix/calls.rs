//! Finds and loads libpmix, and wraps its calls safely. Calls that wait for other ranks use the non-blocking
//! forms, as the library's own timeouts depend on the launcher.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_void},
    ptr,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    time::Duration,
};

use super::abi::{self, Data, Functions, Info, Process, Status, Value};
use crate::{
    error::{Error, ErrorKind, Result},
    job::launcher::{
        detect::ancestors,
        libraries::{Library, mapped},
        misconfigured,
    },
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

type Answer = Result<Datum, Status>;

/// The arguments that must stay alive until the library calls back, which it may never do.
struct CallState {
    process: Process,
    collect: Info,
    sender: SyncSender<Answer>,
}

/// Receives the result of a non-blocking PMIx call.
pub struct PendingAnswer(Receiver<Answer>);

impl PendingAnswer {
    /// `None` on timeout.
    pub fn wait(&self, timeout: Duration) -> Option<Answer> {
        self.0.recv_timeout(timeout).ok()
    }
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

fn functions(library: &Library) -> Option<Functions> {
    // SAFETY: the fields have the signatures that the PMIx standard gives these names.
    unsafe {
        Some(Functions {
            init: library.function(c"PMIx_Init")?,
            finalize: library.function(c"PMIx_Finalize")?,
            put: library.function(c"PMIx_Put")?,
            commit: library.function(c"PMIx_Commit")?,
            fence_nb: library.function(c"PMIx_Fence_nb")?,
            get_nb: library.function(c"PMIx_Get_nb")?,
            error_string: library.function(c"PMIx_Error_string")?,
        })
    }
}

impl Pmix {
    /// The library counts its initialisations, so an MPI library in this process may start and finish before
    /// or after this.
    pub fn start() -> Result<Self> {
        let functions =
            functions(&load()?).ok_or_else(|| misconfigured(format!("{LIBRARY} lacks a function")))?;
        let mut pmix = Self { functions, own: Process { namespace: [0; 256], rank: 0 } };
        // SAFETY: the call fills in the process, and takes an empty list.
        let status = unsafe { (pmix.functions.init)(&raw mut pmix.own, ptr::null(), 0) };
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
        let status = unsafe { (self.functions.put)(abi::SCOPE_GLOBAL, key.as_ptr(), &raw mut value) };
        self.check("give the launcher this rank's address", status)?;
        // SAFETY: it takes nothing.
        self.check("give the launcher this rank's address", unsafe { (self.functions.commit)() })
    }

    /// Starts a barrier of all ranks, which also collects their values on each host.
    pub fn start_fence(&self) -> PendingAnswer {
        // SAFETY: the process and the directive live until the callback, which takes this request.
        self.request(abi::RANK_WILDCARD, |request| unsafe {
            let (all, collect) = (&raw const (*request).process, &raw const (*request).collect);
            (self.functions.fence_nb)(all, 1, collect, 1, on_end, request.cast())
        })
    }

    pub fn start_get(&self, rank: u32, key: &'static CStr) -> PendingAnswer {
        // SAFETY: the process and the key live until the callback, which takes this request.
        self.request(rank, |request| unsafe {
            let process = &raw const (*request).process;
            (self.functions.get_nb)(process, key.as_ptr(), ptr::null(), 0, on_value, request.cast())
        })
    }

    fn request(&self, rank: u32, start: impl FnOnce(*mut CallState) -> Status) -> PendingAnswer {
        let mut collect =
            Info { key: [0; 512], flags: 0, value: Value { kind: abi::BOOL, data: Data { words: [0; 3] } } };
        collect.key[..abi::COLLECT_DATA.count_bytes()].copy_from_slice(abi::COLLECT_DATA.to_bytes());
        collect.value.data.flag = true;
        let (sender, receiver) = sync_channel(1);
        let request =
            Box::into_raw(Box::new(CallState { process: Process { rank, ..self.own }, collect, sender }));
        match start(request) {
            abi::SUCCESS => {}
            // SAFETY: with any other status the library does not call back.
            status => unsafe {
                on_end(
                    if status == abi::OPERATION_SUCCEEDED { abi::SUCCESS } else { status },
                    request.cast(),
                );
            },
        }
        PendingAnswer(receiver)
    }

    pub fn finalize(&self) {
        // SAFETY: it takes an empty list. Later calls would fail cleanly.
        unsafe { (self.functions.finalize)(ptr::null(), 0) };
    }

    fn check(&self, doing: &str, status: Status) -> Result<()> {
        if status == abi::SUCCESS { Ok(()) } else { Err(self.failure(doing, status)) }
    }

    pub fn failure(&self, doing: &str, status: Status) -> Error {
        // SAFETY: the call gives a constant C string for any number.
        let name = unsafe { CStr::from_ptr((self.functions.error_string)(status)) }.to_string_lossy();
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
