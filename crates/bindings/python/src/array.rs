//! The result of `broadcast_array`, and its export through DLPack.

use crate::buffer::aligned_copy;
use crate::dlpack::{COPIED, CPU, Legacy, Managed, Tensor, Versioned};
use crate::format::Format;
use pyo3::exceptions::{PyBufferError, PyMemoryError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::ptr::null_mut;
use std::sync::Arc;

/// The result of `broadcast_array`. It can be read and written through DLPack.
#[pyclass(frozen, module = "allrail._native")]
pub struct Array(pub Arc<allrail::Tensor>);

#[pymethods]
impl Array {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn dtype(&self) -> String {
        Format::Number(self.0.dtype()).to_string()
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (CPU, 0)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if stream.is_some_and(|stream| stream != -1) || dl_device.is_some_and(|(to, _)| to != CPU) {
            return Err(PyBufferError::new_err("the array is in host memory, and has no stream"));
        }
        let format = Format::Number(self.0.dtype());
        let code = format.code();
        let code = code.ok_or_else(|| PyBufferError::new_err(format!("DLPack has no {format}")))?;
        let (data, flags, owner): (_, _, Box<dyn Send>) = if copy == Some(true) {
            let mut copy =
                aligned_copy(self.0.bytes()).ok_or_else(|| PyMemoryError::new_err(()))?;
            (copy.as_mut_ptr().cast(), COPIED, Box::new(copy))
        } else {
            // The tensor holds its bytes by address and never reads them, so consumers may write.
            (self.0.bytes().as_ptr().cast_mut().cast(), 0, Box::new(self.0.clone()))
        };
        let shape: Vec<_> = self.0.shape().iter().map(|&size| size as i64).collect();
        let mut strides = vec![1i64; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        let tensor = Tensor {
            data,
            device_type: CPU,
            device_id: 0,
            ndim: shape.len() as i32,
            code,
            bits: 8 * format.size() as u8,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        let context = null_mut();
        let kept = Box::new((owner, shape, strides));
        if max_version.is_some_and(|(major, _)| major >= 1) {
            let version = [1, 0];
            let deleter = Some(delete::<Versioned> as _);
            capsule(py, Versioned { version, context, deleter, flags, tensor }, kept)
        } else {
            capsule(py, Legacy { tensor, context, deleter: Some(delete::<Legacy>) }, kept)
        }
    }

    fn __repr__(&self) -> String {
        format!("<allrail.Array: {} of shape {:?}>", self.dtype(), self.0.shape())
    }
}

/// A DLPack tensor and the memory it points to. It holds no Python object, so any thread may free
/// it.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _kept: Box<dyn Send>,
}

fn capsule<M: Managed>(
    py: Python<'_>,
    managed: M,
    kept: Box<dyn Send>,
) -> PyResult<Bound<'_, PyAny>> {
    let held = Box::into_raw(Box::new(Exported { managed, _kept: kept })).cast::<M>();
    // SAFETY: the GIL is held and the name is static. The capsule owns `held`, if it was made.
    unsafe {
        let capsule = ffi::PyCapsule_New(held.cast(), M::NAME.as_ptr(), Some(unconsumed::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(held))
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a boxed `Exported`, and DLPack deletes a tensor once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

unsafe extern "C" fn unconsumed<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this under the GIL. A consumer that took the tensor renamed the capsule.
    unsafe { M::inside(capsule).into_iter().for_each(|held| delete(held)) }
}
