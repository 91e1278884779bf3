//! Process exit: a hook that runs in `exit`, tracking of what the exiting thread was doing, and blocking of
//! other threads meanwhile.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    hint,
    mem::{self, MaybeUninit},
    os::fd::{AsRawFd, BorrowedFd},
    panic::catch_unwind,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

/// How long other threads stay blocked after the hook. The process ends sooner, unless a destructor waits for
/// one of them.
const LAST_HOLD: Duration = Duration::from_secs(1);
/// How long a thread is blocked at a time while another worker's thread may be waiting for it.
const BRIEF_HOLD: Duration = Duration::from_millis(20);

static HOOK: OnceLock<fn()> = OnceLock::new();
static HAS_RUN: AtomicBool = AtomicBool::new(false);
static EXITING_THREAD: AtomicUsize = AtomicUsize::new(0);
static HOLD: AtomicU8 = AtomicU8::new(ExitHold::Over as u8);

/// Finalizers run after the program's `atexit` handlers and static destructors, which may still use or close workers.
#[used]
#[unsafe(link_section = ".fini_array")]
static FINALIZER: extern "C" fn() = run_hook;

unsafe extern "C" {
    fn at_quick_exit(handler: extern "C" fn()) -> c_int;
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, &mut c_int) -> c_int, found: &mut c_int) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, is_signal_frame: &mut c_int) -> usize;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

/// Makes `hook` run as the process exits. Every call must give the same function.
pub fn on_exit(hook: fn()) {
    // The linker keeps the finalizer only if something refers to its object file.
    hint::black_box(&FINALIZER);
    if HOOK.set(hook).is_ok() {
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { at_quick_exit(run_hook) };
    }
    run_hook_again();
}

/// Registers the hook again if it has run already, as a later destructor may send more.
fn run_hook_again() {
    if HAS_RUN.swap(false, SeqCst) {
        // SAFETY: as above. `exit` also runs the handlers that are added while it runs.
        unsafe { libc::atexit(run_hook) };
    }
}

extern "C" fn run_hook() {
    if let Some(hook) = HOOK.get() {
        let _ = catch_unwind(hook).map_err(mem::forget);
        HAS_RUN.store(true, SeqCst);
    }
}

/// What becomes of a thread that uses a worker while the process exits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitHold {
    /// It blocks, so that it completes no further send.
    Firm,
    /// It blocks only briefly, as it may have to return from another worker's handler.
    Brief,
    /// The hook is not running.
    Over,
}

fn this_thread() -> usize {
    // SAFETY: the call has no conditions.
    unsafe { libc::pthread_self() as usize }
}

/// Sets how other threads are blocked. The exiting thread calls this, and is never blocked itself.
pub fn hold_others(hold: ExitHold) {
    EXITING_THREAD.store(this_thread(), SeqCst);
    HOLD.store(hold as u8, SeqCst);
}

pub fn is_hold_firm() -> bool {
    HOLD.load(SeqCst) == ExitHold::Firm as u8 && EXITING_THREAD.load(SeqCst) != this_thread()
}

/// Blocks this thread as the current [`ExitHold`] demands. True if the hook has finished.
pub fn wait_while_held() -> bool {
    let is_over = || HOLD.load(SeqCst) == ExitHold::Over as u8;
    if EXITING_THREAD.load(SeqCst) != this_thread() {
        thread::sleep(BRIEF_HOLD);
        while is_hold_firm() {
            thread::sleep(BRIEF_HOLD);
        }
        if is_over() {
            thread::sleep(LAST_HOLD);
        }
    }
    run_hook_again();
    is_over()
}

/// What a thread does, as far as that matters to an exit that begins on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Other,
    Sleeping,
    /// It runs a `tracing` subscriber.
    Logging,
    /// It delivers the last sends, and runs no subscriber: thread-local values have been destroyed by then.
    Exiting,
}

thread_local!(static ACTIVITY: Cell<Activity> = const { Cell::new(Activity::Other) });

impl Activity {
    pub fn current() -> Self {
        ACTIVITY.get()
    }

    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let before = ACTIVITY.replace(self);
        let result = work();
        ACTIVITY.set(before);
        result
    }
}

/// Whether `exit` was called at a point where an engine may be inconsistent: by a subscriber, or by a signal
/// handler that did not interrupt a sleep. All other user code runs while the engine is consistent.
pub fn has_interrupted_work() -> bool {
    match Activity::current() {
        Activity::Sleeping => false,
        Activity::Other => is_in_signal_handler(),
        Activity::Logging | Activity::Exiting => true,
    }
}

fn is_in_signal_handler() -> bool {
    extern "C" fn visit(frame: *mut c_void, found: &mut c_int) -> c_int {
        // SAFETY: the unwinder gave this frame.
        unsafe { _Unwind_GetIPInfo(frame, found) };
        // Anything but 0 ends the walk.
        *found
    }
    is_on_stack(visit)
}

/// Whether this thread runs a handler or a destructor for `exit`. Those run before the hook, so only the stack tells.
pub fn is_in_exit() -> bool {
    extern "C" fn visit(frame: *mut c_void, found: &mut c_int) -> c_int {
        // SAFETY: the unwinder gave this frame.
        *found = c_int::from(unsafe { _Unwind_GetRegionStart(frame) } == libc::exit as *const () as usize);
        *found
    }
    is_on_stack(visit)
}

/// Visits this thread's frames until one is found.
fn is_on_stack(visit: extern "C" fn(*mut c_void, &mut c_int) -> c_int) -> bool {
    let mut found = 0;
    // SAFETY: the walk only reads this thread's stack.
    unsafe { _Unwind_Backtrace(visit, &mut found) };
    found != 0
}

/// Stores this thread's stack pointer. That costs no more than storing a flag, and lets [`is_on_this_stack`]
/// identify the thread later.
#[inline(always)]
pub fn store_stack_pointer(to: &super::sync::AtomicUsize) {
    #[cfg(loom)]
    to.store(1, std::sync::atomic::Ordering::Relaxed);
    // SAFETY: an aligned store of a word is a relaxed atomic store.
    #[cfg(not(loom))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov [{}], rsp", in(reg) to.as_ptr(), options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mov {top}, sp", "str {top}, [{}]", in(reg) to.as_ptr(), top = out(reg) _,
            options(nostack, preserves_flags));
    }
}

pub fn is_on_this_stack(address: usize) -> bool {
    let (mut attributes, mut start, mut len) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once the first call has initialised them.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return false;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    address.wrapping_sub(start.addr()) < len
}

/// How many of the bytes that were written to a TCP socket the peer's kernel has not acknowledged.
pub fn unacknowledged_bytes(socket: BorrowedFd<'_>) -> Option<usize> {
    let mut count: c_int = 0;
    // SAFETY: the request writes one `int`.
    (unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) } == 0)
        .then_some(count as usize)
}

/// Reports lost sends on standard error, where no caller is left to take an error. It takes no lock, as a
/// blocked thread may hold that of `stderr`.
pub fn print_loss(when: &str, why: impl std::fmt::Display) {
    print_line(format_args!("completed sends may be lost {when}: {why}"));
}

pub fn print_line(text: impl std::fmt::Display) {
    let line = format!("lanewire: pid={}: {text}\n", std::process::id());
    // SAFETY: the line is readable for its length.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}
