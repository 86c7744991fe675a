//! Stops a forked child from using its parent's allrail objects.
//!
//! The child has none of allrail's threads, may have inherited locked mutexes, and shares the
//! parent's shared-memory rings. So it must neither use nor drop those objects.

use crate::error::to_exception;
use allrail::{Error, ErrorKind};
use pyo3::PyResult;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// How many forks lie between the process that loaded the module and this one.
static DEPTH: AtomicU32 = AtomicU32::new(0);

/// Starts counting forks. Python's own hooks would run too late, after it has freed some objects.
pub fn watch() {
    extern "C" fn count_fork() {
        DEPTH.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only changes an atomic, which is allowed in a forked child.
    unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
}

/// A value that only the process that made it can reach. A child leaks it.
pub struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    depth: u32,
}

impl<T> ProcessLocal<T> {
    /// Ties `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), depth: DEPTH.load(Relaxed) }
    }

    /// The value, unless this is a child.
    pub fn own(&self) -> Option<&T> {
        (self.depth == DEPTH.load(Relaxed)).then_some(&self.value)
    }

    /// The value, or a `ClosedError` in a child.
    pub fn get(&self) -> PyResult<&T> {
        let message = "the communicator belongs to the process that this one was forked from";
        self.own().ok_or_else(|| to_exception(Error::new(ErrorKind::Closed, message)))
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.own().is_some() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
