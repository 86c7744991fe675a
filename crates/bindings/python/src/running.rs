//! Holds what has threads of its own until Python ends it.

use crate::fork::Local;
use crate::interrupt;
use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Something with threads, which one caller takes in order to end it.
pub struct Running<T: Send + 'static>(Local<Mutex<Option<T>>>);

impl<T: Send + 'static> Running<T> {
    /// Holds `value`.
    pub fn new(value: T) -> Self {
        Self(Local::new(Mutex::new(Some(value))))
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

// Ending it may wait for other ranks, which a destructor that holds the GIL must not.
impl<T: Send + 'static> Drop for Running<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.own().and_then(|value| value.lock().ok()?.take()) {
            Python::attach(|py| interrupt::discard(py, value));
        }
    }
}
