//! Borrows the memory of a Python object.

use crate::dlpack;
use crate::format::Format;
use allrail::Element;
use allrail::unstable::Span;
use pyo3::exceptions::PyException;
use pyo3::ffi;
use pyo3::prelude::*;
use std::ffi::CStr;
use std::ptr::NonNull;

/// Why an object is no use as a buffer.
pub enum Refusal {
    /// Follows the buffer's name in a sentence.
    Because(String),
    /// Asking the object for its memory raised this.
    Raised(PyErr),
}

impl From<&str> for Refusal {
    fn from(reason: &str) -> Self {
        Self::Because(reason.into())
    }
}

impl From<PyErr> for Refusal {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

impl Refusal {
    /// The exception, for the buffer called `name`.
    pub fn raise(self, py: Python<'_>, name: std::fmt::Arguments<'_>) -> PyErr {
        match self {
            Self::Because(reason) => crate::error::invalid(format!("{name} {reason}")),
            Self::Raised(cause) if cause.is_instance_of::<PyException>(py) => {
                let error = crate::error::invalid(format!("{name} gives no memory: {cause}"));
                error.set_cause(py, Some(cause));
                error
            }
            Self::Raised(interrupt) => interrupt,
        }
    }
}

/// Keeps a buffer's memory where it is.
pub enum Owner {
    Export(Export),
    Capsule(Py<PyAny>),
    Copy(Vec<u128>),
}

/// A view that an object has filled in. It is boxed, since it may point into itself.
pub struct Export(Box<ffi::Py_buffer>);

// SAFETY: once made, it is only released, which is done under the GIL.
unsafe impl Send for Export {}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was filled in, and is released once.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// Contiguous, aligned elements in host memory.
pub struct Buffer {
    pub start: *mut u8,
    /// In bytes.
    pub len: usize,
    pub format: Format,
    pub shape: Vec<usize>,
    pub writable: bool,
    pub owner: Owner,
}

/// The reason for refusing a strided array.
pub const STRIDED: &str = "is not contiguous in row-major order: pass a contiguous copy";

impl Buffer {
    /// The memory of a DLPack capsule, or of an object with the buffer protocol or DLPack.
    pub fn of(object: &Bound<'_, PyAny>) -> Result<Self, Refusal> {
        // SAFETY: the object is alive, and the GIL is held.
        let exports = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
        let buffer = if exports { Self::exported(object) } else { dlpack::borrow(object) }?;
        if buffer.len > 0 && buffer.start.is_null() {
            return Err("has no storage".into());
        }
        if buffer.len > 0 && !buffer.start.addr().is_multiple_of(buffer.format.alignment()) {
            return Err(Refusal::Because(format!("is not aligned for {}", buffer.format)));
        }
        Ok(buffer)
    }

    fn exported(object: &Bound<'_, PyAny>) -> Result<Self, Refusal> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, the GIL is held, and the view is there to be filled in.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_FULL_RO) } < 0 {
            return Err(PyErr::fetch(object.py()).into());
        }
        let export = Export(view);
        let view = &*export.0;
        // SAFETY: a view's format is null or a C string, and its shape null or `ndim` sizes.
        let (contiguous, text, shape) = unsafe {
            (
                ffi::PyBuffer_IsContiguous(view, b'C' as _) != 0,
                if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) },
                slice_or_empty(view.shape.cast::<usize>(), view.ndim as usize),
            )
        };
        if !contiguous {
            return Err(STRIDED.into());
        }
        let format = Format::of_struct(text.to_bytes(), view.itemsize as usize);
        Ok(Self {
            start: view.buf.cast(),
            len: view.len as usize,
            format: format.map_err(Refusal::Because)?,
            shape: shape.to_vec(),
            writable: view.readonly == 0,
            owner: Owner::Export(export),
        })
    }

    /// The same values in memory of its own.
    pub fn copied(self) -> Result<Self, Refusal> {
        // SAFETY: the owner keeps the bytes.
        let copy = aligned_copy(unsafe { slice_or_empty(self.start, self.len) });
        let mut copy = copy.ok_or("must be copied, but there is no memory for that")?;
        let start = copy.as_mut_ptr().cast();
        Ok(Self { start, writable: true, owner: Owner::Copy(copy), ..self })
    }

    /// Whether the two share a byte.
    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |buffer: &Self| buffer.start.addr() + buffer.len;
        self.start.addr().max(other.start.addr()) < end(self).min(end(other))
    }

    /// Its bytes, for a queued call.
    pub fn span(&self) -> Span {
        let start = NonNull::new(self.start).filter(|_| self.len > 0);
        start.map_or(Span::EMPTY, |start| Span::from_raw(start, self.len))
    }

    /// Its address, for use as a slice.
    ///
    /// # Safety
    /// The view may be used only while the owner lives, and only as elements of this format. To be
    /// written, the buffer must be writable and overlap no other buffer of the call.
    pub unsafe fn view(&self) -> View {
        if self.len == 0 { View::EMPTY } else { View { start: self.start, len: self.len } }
    }
}

/// A copy of `bytes` that is aligned for any element, if there is memory for it.
pub fn aligned_copy(bytes: &[u8]) -> Option<Vec<u128>> {
    let mut copy = Vec::<u128>::new();
    let words = bytes.len().div_ceil(16);
    copy.try_reserve_exact(words.max(1)).ok()?;
    // SAFETY: there is room for the bytes. They stay in the spare capacity, which only pointers reach.
    unsafe { copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Some(copy)
}

/// # Safety
/// `start` must be null, or point to `len` values that last for `'a`.
pub unsafe fn slice_or_empty<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// A buffer's bytes without their owner. One type for all elements keeps the module small.
pub struct View {
    start: *mut u8,
    len: usize,
}

// SAFETY: it is plain memory, which any thread may use on the terms of `Buffer::view`.
unsafe impl Send for View {}

impl View {
    /// No elements.
    pub const EMPTY: Self = Self { start: NonNull::<u128>::dangling().as_ptr().cast(), len: 0 };
}

// A `bool` may be any byte here, as it may from another rank: allrail reads them as bytes.
impl<T: Element> AsRef<[T]> for View {
    fn as_ref(&self) -> &[T] {
        // SAFETY: the promise made to `Buffer::view`.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / size_of::<T>()) }
    }
}

impl<T: Element> AsMut<[T]> for View {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: the promise made to `Buffer::view`.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len / size_of::<T>()) }
    }
}
