//! Builds and loads the stand-in, and calls its controls.
#![allow(unsafe_code, dead_code, reason = "the cases use what they need")]

use std::{
    ffi::{CStr, CString, c_char, c_long},
    fs,
    mem::MaybeUninit,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::OnceLock,
};

use libloading::Library;

use crate::adapter::{Adapter, folder, write};

/// The folder that holds the built `libibverbs.so.1`.
pub fn build() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stand_in_verbs/libibverbs");
        let sources: Vec<_> = fs::read_dir(sources).unwrap().map(|entry| entry.unwrap().path()).collect();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in-verbs");
        let built = folder.join("libibverbs.so.1");
        let age = |path: &PathBuf| fs::metadata(path).and_then(|it| it.modified()).ok();
        if sources.iter().any(|source| age(&built) <= age(source)) {
            fs::create_dir_all(&folder).unwrap();
            let unfinished = built.with_extension(process::id().to_string());
            let flags =
                "-O1 -g -Wall -shared -fPIC -fvisibility=hidden -pthread -Wl,-soname,libibverbs.so.1 -o";
            let sources = sources.iter().filter(|source| source.extension().is_some_and(|it| it == "c"));
            let status = Command::new("cc").args(flags.split(' ')).arg(&unfinished).args(sources).status();
            assert!(status.unwrap().success(), "the stand-in needs libibverbs-dev");
            fs::rename(unfinished, &built).unwrap();
        }
        folder
    })
}

/// Lanewire finds the stand-in by its SONAME, as that is loaded already.
pub fn load() -> &'static Library {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    // SAFETY: its only constructor registers handlers for `fork`.
    LIBRARY.get_or_init(|| unsafe { Library::new(build().join("libibverbs.so.1")) }.unwrap())
}

macro_rules! control {
    ($name:literal($($argument:expr => $kind:ty),*) $(-> $result:ty)?) => {{
        // SAFETY: this is the control's signature in `devices.c`.
        let control = unsafe { load().get::<extern "C" fn($($kind),*) $(-> $result)?>($name.as_bytes()) };
        control.unwrap()($($argument),*)
    }};
}

/// `enum ibv_event_type`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Event {
    CqError,
    QpFatal,
    QpRequestError,
    QpAccessError,
    CommunicationEstablished,
    SendQueueDrained,
    PathMigrated,
    PathMigrationError,
    DeviceFatal,
    PortActive,
    PortError,
    LidChange,
    PkeyChange,
    SmChange,
    SrqError,
    SrqLimitReached,
    LastWqeReached,
    ClientReregister,
    GidChange,
}

/// A memory region, now or earlier.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Registration {
    pub device: Name,
    pub len: c_long,
    /// `enum ibv_access_flags`.
    pub access: c_long,
    pub is_live: c_long,
}

/// A queue pair, now or earlier.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct QueuePair {
    pub device: Name,
    /// The device that its address leads to. It is empty if there is none.
    pub target: Name,
    pub is_live: c_long,
    pub has_srq: c_long,
    /// In bytes.
    pub path_mtu: c_long,
    pub traffic_class: c_long,
    pub service_level: c_long,
    pub pkey_index: c_long,
    pub gid_index: c_long,
    pub posts: c_long,
    /// Of the requests that it has executed.
    pub bytes: c_long,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Name(*const c_char);

impl Name {
    pub fn get(self) -> &'static str {
        // SAFETY: the stand-in never frees or renames a device.
        unsafe { CStr::from_ptr(self.0) }.to_str().unwrap()
    }
}

impl std::fmt::Debug for Name {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().fmt(out)
    }
}

/// The controls and counters of a device.
pub struct Device {
    adapter: Adapter,
    name: CString,
}

impl Device {
    pub fn plug_in(adapter: Adapter) -> Self {
        adapter.write();
        Self { name: CString::new(&*adapter.name).unwrap(), adapter }
    }

    pub fn name(&self) -> &str {
        &self.adapter.name
    }

    /// Changes one of the `SETTINGS` in `libibverbs/fabric.h`.
    pub fn set(&self, setting: &str, value: i64) {
        let setting = CString::new(setting).unwrap();
        control!("stand_in_set"(self.name.as_ptr() => *const c_char, setting.as_ptr() => *const c_char, value => c_long));
    }

    /// Reads one of the `COUNTERS` in `libibverbs/fabric.h`.
    pub fn count(&self, counter: &str) -> i64 {
        let counter = CString::new(counter).unwrap();
        control!("stand_in_count"(self.name.as_ptr() => *const c_char, counter.as_ptr() => *const c_char) -> c_long)
    }

    /// How much these counters grow during the work.
    pub fn counting<const N: usize>(&self, counters: [&str; N], work: impl FnOnce()) -> [i64; N] {
        let before = counters.map(|counter| self.count(counter));
        work();
        std::array::from_fn(|at| self.count(counters[at]) - before[at])
    }

    pub fn raise(&self, event: Event) {
        control!("stand_in_raise"(self.name.as_ptr() => *const c_char, event => Event));
    }

    /// Rewrites files of the port, such as `lid` or `pkeys/1`, and raises the event that tells of it.
    pub fn change_port(&self, files: &[(&str, &str)], event: Event) {
        files.iter().for_each(|(path, text)| write(folder(self.name()).join("ports/1").join(path), text));
        control!("stand_in_read_port"(self.name.as_ptr() => *const c_char));
        self.raise(event);
    }

    pub fn pull_cable(&self) {
        self.change_port(&[("state", "1: DOWN"), ("phys_state", "2: Polling")], Event::PortError);
    }

    pub fn restore_cable(&self) {
        self.change_port(&[("state", "4: ACTIVE"), ("phys_state", "5: LinkUp")], Event::PortActive);
    }

    /// Open contexts get `DeviceFatal`, and never complete anything again. A new one works.
    pub fn reset(&self) {
        control!("stand_in_reset"(self.name.as_ptr() => *const c_char, false => bool));
    }

    /// A reset after which the device is gone, from sysfs too. Its descriptors stay readable, and give `EIO`.
    pub fn vanish(&self) {
        control!("stand_in_reset"(self.name.as_ptr() => *const c_char, true => bool));
        fs::rename(folder(self.name()), self.hidden_folder()).unwrap();
    }

    pub fn come_back(&self) {
        fs::rename(self.hidden_folder(), folder(self.name())).unwrap();
        self.reset();
    }

    fn hidden_folder(&self) -> PathBuf {
        Path::new("/sys/class").join(self.name())
    }

    /// The oldest first.
    pub fn registrations(&self) -> Vec<Registration> {
        let all = records(
            |at, into| control!("stand_in_registration"(at => usize, into => *mut Registration) -> bool),
        );
        all.filter(|it: &Registration| it.device.get() == self.name()).collect()
    }

    /// The oldest first.
    pub fn pairs(&self) -> Vec<QueuePair> {
        let all = records(|at, into| control!("stand_in_pair"(at => usize, into => *mut QueuePair) -> bool));
        all.filter(|it: &QueuePair| it.device.get() == self.name()).collect()
    }
}

fn records<T>(read: impl Fn(usize, *mut T) -> bool) -> impl Iterator<Item = T> {
    (0..).map_while(move |at| {
        let mut record = MaybeUninit::uninit();
        // SAFETY: the control has filled the record if it returns true.
        read(at, record.as_mut_ptr()).then(|| unsafe { record.assume_init() })
    })
}
