//! Shared libraries that are loaded at run time, so that a program needs none that it does not use.
#![allow(unsafe_code)]

use std::{ffi::c_int, fs, mem::ManuallyDrop};

use libloading::os::unix::{self, RTLD_LAZY};

/// A library that is never unloaded.
pub struct Library(ManuallyDrop<unix::Library>);

/// Declares a table of a library's functions, with their C names and signatures.
macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            pub fn of(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the table has the signatures of the library's header.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(crate) use functions;

impl Library {
    /// # Safety
    /// Loading runs the library's constructors.
    pub unsafe fn load(path: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the caller trusts the library.
        unsafe { unix::Library::open(Some(path), RTLD_LAZY) }.map(ManuallyDrop::new).map(Self)
    }

    pub fn if_loaded(path: &str) -> Option<Self> {
        // SAFETY: with this flag nothing is loaded.
        unsafe { unix::Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }
            .map(ManuallyDrop::new)
            .map(Self)
            .ok()
    }

    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, libloading::Error> {
        // SAFETY: the caller vouches for the type, and the pointer stays valid as the library stays loaded.
        unsafe { self.0.get(name.as_bytes()) }.map(|symbol| *symbol)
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
    loaded.chain([Library(ManuallyDrop::new(unix::Library::this()))]).any(|library| {
        let mut has_started = 0;
        // SAFETY: the MPI standard gives this signature, and allows the call at any time and on any thread.
        unsafe {
            let ask = library.function::<unsafe extern "C" fn(*mut c_int) -> c_int>("MPI_Initialized");
            ask.is_ok_and(|ask| ask(&raw mut has_started) == 0) && has_started != 0
        }
    })
}
