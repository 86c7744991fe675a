//! Memory from allrail's allocator, which backs NumPy arrays and PyTorch tensors.

use crate::error::to_exception;
use crate::fork::ProcessLocal;
use pyo3::ffi;
use pyo3::prelude::*;
use std::ffi::c_int;

/// Zeroed bytes with the buffer protocol.
#[pyclass(frozen, module = "allrail._native")]
pub struct Memory {
    address: usize,
    len: usize,
    _buffer: ProcessLocal<allrail::Buffer<u8>>,
}

impl Memory {
    pub fn new(py: Python<'_>, group: &allrail::Group, len: usize) -> PyResult<Self> {
        let mut buffer = py.detach(|| group.allocate::<u8>(len)).map_err(to_exception)?;
        Ok(Self {
            address: buffer.as_mut_ptr().expose_provenance(),
            len,
            _buffer: ProcessLocal::new(buffer),
        })
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let start = std::ptr::with_exposed_provenance_mut(this.get().address);
        let len = this.get().len;
        // SAFETY: Python gives a view to fill in, which then holds this object and so the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
