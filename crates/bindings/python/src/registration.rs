//! Keeps a Python object's memory registered for RDMA.

use crate::buffer::{Buffer, Owner};
use crate::error::{invalid, to_exception};
use crate::fork::ProcessLocal;
use pyo3::prelude::*;
use std::sync::Mutex;

/// The address and length of a [`Buffer`], whose owner keeps the memory in place.
struct Memory(*mut u8, usize);

// SAFETY: it is only an address.
unsafe impl Send for Memory {}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is writable, and only the slice's address and length are used.
        unsafe { std::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

/// A registered buffer. The tuple's order ends the registration before the owner is released.
#[pyclass(frozen, module = "allrail._native")]
pub struct Registration(Mutex<Option<(ProcessLocal<Registered>, Owner)>>);

type Registered = allrail::Buffer<u8, Memory>;

impl Registration {
    pub fn new(world: &allrail::Group, values: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = values.py();
        let buffer =
            Buffer::of(values).map_err(|refusal| refusal.raise(py, format_args!("the buffer")))?;
        if !buffer.writable {
            return Err(invalid("the buffer is read-only, so it cannot be registered"));
        } else if matches!(buffer.owner, Owner::Capsule(_)) {
            // The exporter could free the memory, and a new tensor at that address would seem
            // registered.
            return Err(invalid(
                "DLPack does not hold memory in place, so register a tensor's `.numpy()`",
            ));
        } else if buffer.len == 0 {
            return Ok(Self(Mutex::new(None)));
        }
        let memory = Memory(buffer.start, buffer.len);
        let registered = py
            .detach(|| world.register(memory).map_err(|failed| failed.error))
            .map_err(to_exception)?;
        Ok(Self(Mutex::new(Some((ProcessLocal::new(registered), buffer.owner)))))
    }
}

#[pymethods]
impl Registration {
    fn close(&self) {
        drop(self.0.lock().ok().and_then(|mut parts| parts.take()));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, pyo3::types::PyTuple>) {
        self.close();
    }
}
