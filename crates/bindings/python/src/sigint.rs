//! Counts Ctrl-C for threads other than the main one. Python tells only that, which may be waiting
//! inside PyTorch.

use pyo3::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static COUNT: AtomicUsize = AtomicUsize::new(0);
/// The handler that `count` stands in front of.
static NEXT: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count(signal: libc::c_int) {
    COUNT.fetch_add(1, SeqCst);
    // SAFETY: it was set to a handler of this type before this one was installed.
    let next =
        unsafe { std::mem::transmute::<usize, extern "C" fn(libc::c_int)>(NEXT.load(SeqCst)) };
    next(signal);
}

/// How many have come since the first call, which must be made while Python handles the signal.
#[pyfunction]
pub fn interrupts(_py: Python<'_>) -> usize {
    let own = count as *const () as usize;
    // SAFETY: only the function changes, to one that calls the old. Python changes handlers under
    // the GIL, which is held.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &mut action);
        let handler = action.sa_sigaction;
        let is_plain = action.sa_flags & libc::SA_SIGINFO == 0
            && ![libc::SIG_DFL, libc::SIG_IGN, own].contains(&handler);
        // Another library's handler may itself lead here, so only the first is ever stood in front of.
        if is_plain && [0, handler].contains(&NEXT.load(SeqCst)) {
            NEXT.store(handler, SeqCst);
            action.sa_sigaction = own;
            libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut());
        }
    }
    COUNT.load(SeqCst)
}
