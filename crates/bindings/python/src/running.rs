//! Holds an object that has threads of its own until Python closes it.

use crate::fork::ProcessLocal;
use crate::interrupt;
use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// An object with threads, such as a communicator. One caller takes it out to use or close it.
pub struct Running<T: Send + 'static>(ProcessLocal<Mutex<Option<T>>>);

impl<T: Send + 'static> Running<T> {
    /// Holds `value`.
    pub fn new(value: T) -> Self {
        Self(ProcessLocal::new(Mutex::new(Some(value))))
    }

    /// The value, if nobody has taken it yet.
    pub fn take(&self) -> PyResult<Option<T>> {
        Ok(self.lock()?.take())
    }

    /// Python code must not run under the guard: it could give the GIL to a thread that locks.
    pub fn lock(&self) -> PyResult<MutexGuard<'_, Option<T>>> {
        Ok(self.0.get()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

// Dropping the value may wait for other ranks, which must not happen while the GIL is held.
impl<T: Send + 'static> Drop for Running<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.own().and_then(|value| value.lock().ok()?.take()) {
            Python::attach(|py| interrupt::discard(py, value));
        }
    }
}
