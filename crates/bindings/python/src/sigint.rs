//! Counts Ctrl-C, so that any thread can notice it. Python tells only the main thread, which may be
//! blocked inside PyTorch.

use pyo3::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static COUNT: AtomicUsize = AtomicUsize::new(0);
/// The previous handler, which `count` calls.
static PREVIOUS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count(signal: libc::c_int) {
    COUNT.fetch_add(1, SeqCst);
    // SAFETY: it was set to a handler of this type before this one was installed.
    let previous =
        unsafe { std::mem::transmute::<usize, extern "C" fn(libc::c_int)>(PREVIOUS.load(SeqCst)) };
    previous(signal);
}

/// The number of SIGINTs since the first call. Python's handler must be installed at that call.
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
        // Wrap only the handler that was found first. A later one may call ours, which would loop.
        if is_plain && [0, handler].contains(&PREVIOUS.load(SeqCst)) {
            PREVIOUS.store(handler, SeqCst);
            action.sa_sigaction = own;
            libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut());
        }
    }
    COUNT.load(SeqCst)
}
