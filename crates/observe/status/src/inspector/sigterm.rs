//! Writes the flight records at SIGTERM, and then lets the signal have its usual effect. A member
//! of an elastic job instead takes the signal as a request to leave.
//!
//! signal-hook cannot do this for a library. It runs an earlier handler first, which may exit before
//! the records are written. And it would hide a handler that the program adds later through tokio or
//! signal-hook, so that SIGTERM would end a program that means to handle it.
#![allow(unsafe_code)]

use libc::{SA_SIGINFO, SIG_DFL, SIG_IGN, SIGTERM, c_int, c_void, siginfo_t};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{OnceLock, Weak, mpsc};
use std::time::Duration;

/// How long the records may hold up the end of the process.
const WRITE_LIMIT: Duration = Duration::from_secs(1);
/// How long the signal handler waits for the records. The wait is short, because the interrupted
/// thread may hold a lock that writing them needs.
const HOLD_MILLISECONDS: u32 = 100;

/// What a rank does at SIGTERM.
pub trait OnSigterm: Send + Sync {
    /// Asks to leave an elastic job. Returns whether the process must keep running to do so.
    fn retire(&self) -> bool;

    /// Writes the flight record.
    fn write_flight_record(&self);
}

static RANKS: Mutex<Vec<Weak<dyn OnSigterm>>> = Mutex::new(Vec::new());
/// SIGTERM's action before this module's handler was installed.
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();
/// The process that runs the writer thread. A forked child inherits this value, but not the thread.
static OWNER_PID: AtomicI32 = AtomicI32::new(0);
/// The eventfd that wakes the writer thread.
static WAKE_FD: AtomicI32 = AtomicI32::new(-1);
/// Whether the writer thread must end the process once the records are written.
static FATAL: AtomicBool = AtomicBool::new(false);
static WRITING: AtomicBool = AtomicBool::new(false);

/// Adds a rank to those whose records are written.
pub fn register(rank: Weak<impl OnSigterm + 'static>) {
    let rank: Weak<dyn OnSigterm> = rank;
    let mut ranks = RANKS.lock();
    let pid = std::process::id() as i32;
    if OWNER_PID.load(SeqCst) != pid {
        // Any ranks in the list belong to the parent process, and must not even be dropped.
        std::mem::forget(std::mem::take(&mut *ranks));
        let Ok(wake_fd) = eventfd(0, EventfdFlags::CLOEXEC) else { return };
        WAKE_FD.store(wake_fd.as_raw_fd(), SeqCst);
        if std::thread::Builder::new()
            .name("allrail-sigterm".into())
            .spawn(move || run_writer(&wake_fd))
            .is_err()
        {
            return;
        }
        OWNER_PID.store(pid, SeqCst);
        install();
    }
    ranks.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&rank));
    ranks.push(rank);
}

fn current() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(SIGTERM, std::ptr::null(), &mut action);
        action
    }
}

fn install() {
    let mut action = current();
    if action.sa_sigaction != SIG_IGN && PREVIOUS_ACTION.set(action).is_ok() {
        // A program that had no handler does not expect its system calls to be interrupted.
        action.sa_flags |=
            SA_SIGINFO | if action.sa_sigaction == SIG_DFL { libc::SA_RESTART } else { 0 };
        action.sa_sigaction = handle as *const () as usize;
        // SAFETY: the handler makes only async-signal-safe calls.
        unsafe { libc::sigaction(SIGTERM, &action, std::ptr::null_mut()) };
    }
}

extern "C" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let Some(previous) = PREVIOUS_ACTION.get() else { return };
    // If a later handler has passed the signal on, that handler decides whether the process ends.
    let fatal =
        previous.sa_sigaction == SIG_DFL && current().sa_sigaction == handle as *const () as usize;
    FATAL.fetch_or(fatal, SeqCst);
    WRITING.store(true, SeqCst);
    // SAFETY: these system calls are safe in a handler, and the flags give the earlier handler's type.
    unsafe {
        let errno = *libc::__errno_location();
        let woken = libc::getpid() == OWNER_PID.load(SeqCst)
            && libc::eventfd_write(WAKE_FD.load(SeqCst), 1) == 0;
        // The program, or its own handler, might otherwise exit first.
        for _ in (0..HOLD_MILLISECONDS).take_while(|_| woken && WRITING.load(SeqCst)) {
            libc::poll(std::ptr::null_mut(), 0, 1);
        }
        *libc::__errno_location() = errno;
        match previous.sa_sigaction {
            SIG_DFL if fatal && !woken => die(),
            SIG_DFL => {}
            other if previous.sa_flags & SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, extern "C" fn(c_int, *mut siginfo_t, *mut c_void)>(
                    other,
                )(signal, info, context)
            }
            other => std::mem::transmute::<usize, extern "C" fn(c_int)>(other)(signal),
        }
    }
}

fn die() {
    // SAFETY: neither takes a pointer, and both are safe in a handler.
    unsafe {
        libc::signal(SIGTERM, SIG_DFL);
        libc::kill(libc::getpid(), SIGTERM);
    }
}

fn run_writer(wake_fd: &OwnedFd) {
    while rustix::io::retry_on_intr(|| rustix::io::read(wake_fd, &mut [0; 8])).is_ok() {
        let (done, written) = mpsc::channel::<()>();
        let ranks: Vec<_> = RANKS.lock().iter().filter_map(Weak::upgrade).collect();
        for rank in &ranks {
            FATAL.fetch_and(!rank.retire(), SeqCst);
        }
        let write = move || {
            ranks.iter().for_each(|rank| rank.write_flight_record());
            drop(done);
        };
        let _ = std::thread::Builder::new().spawn(write);
        let _ = written.recv_timeout(WRITE_LIMIT);
        if FATAL.swap(false, SeqCst) {
            die();
        }
        WRITING.store(false, SeqCst);
    }
}
