//! Finds the shared libraries that a process has loaded, and loads them.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_int, c_void},
    fs, mem,
    ptr::NonNull,
};

/// A library that is never unloaded.
pub struct Library(*mut c_void);

impl Library {
    /// # Safety
    /// Loading runs the library's constructors.
    pub unsafe fn load(path: &str) -> Result<Self, String> {
        // SAFETY: the caller trusts the library.
        unsafe { Self::open(path, 0) }
    }

    pub fn if_loaded(path: &str) -> Option<Self> {
        // SAFETY: with this flag nothing is loaded.
        unsafe { Self::open(path, libc::RTLD_NOLOAD) }.ok()
    }

    unsafe fn open(path: &str, flags: c_int) -> Result<Self, String> {
        let name = CString::new(path).map_err(|cause| cause.to_string())?;
        // SAFETY: the name is a C string, as is the loader's message, which belongs to this thread.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags);
            if !handle.is_null() {
                return Ok(Self(handle));
            }
            let why =
                NonNull::new(libc::dlerror()).map(|text| CStr::from_ptr(text.as_ptr()).to_string_lossy());
            Err(why.unwrap_or_default().into_owned())
        }
    }

    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F>(&self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe {
            NonNull::new(libc::dlsym(self.0, name.as_ptr())).map(|address| mem::transmute_copy(&address))
        }
    }
}

/// The paths of a process's mapped libraries whose file names start with `prefix`.
pub fn mapped(process: &str, prefix: &str) -> Vec<String> {
    let maps = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let is_wanted = |path: &&str| path.rsplit('/').next().is_some_and(|name| name.starts_with(prefix));
    let mut paths: Vec<_> = paths.filter(is_wanted).map(str::to_owned).collect();
    paths.dedup();
    paths
}

/// Whether this process has called `MPI_Init`.
pub fn has_started_mpi() -> bool {
    let loaded = mapped("self", "libmpi").into_iter().filter_map(|path| Library::if_loaded(&path));
    loaded.chain([Library(libc::RTLD_DEFAULT)]).any(|library| {
        let mut has_started = 0;
        // SAFETY: the MPI standard gives this signature, and allows the call at any time and on any thread.
        unsafe {
            let ask = library.function::<unsafe extern "C" fn(*mut c_int) -> c_int>(c"MPI_Initialized");
            ask.is_some_and(|ask| ask(&raw mut has_started) == 0) && has_started != 0
        }
    })
}
