//! Borrows the memory of a Python object.

use crate::dlpack::{COPIED, HOST_DEVICES, Legacy, Managed, READ_ONLY, Versioned};
use crate::format::Format;
use allrail::Element;
use allrail::unstable::Span;
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};
use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;

/// Why an object cannot be used as a buffer.
pub enum BadBuffer {
    /// The reason, worded to follow the buffer's name, as in "is read-only".
    Because(String),
    /// The object raised this exception when it was asked for its memory.
    Raised(PyErr),
}

impl From<&str> for BadBuffer {
    fn from(reason: &str) -> Self {
        Self::Because(reason.into())
    }
}

impl From<PyErr> for BadBuffer {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

impl BadBuffer {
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

/// Keeps a buffer's memory alive and in place.
pub enum Owner {
    Export(Export),
    Capsule(Py<PyAny>),
    /// A PyTorch tensor's capsule, and its storage.
    Tensor(Py<PyAny>, Py<PyAny>),
    Copy(Arc<Vec<u128>>),
}

/// A view from the buffer protocol. It is boxed, since it may point into itself.
pub struct Export(Box<ffi::Py_buffer>);

// SAFETY: the only use of the view after its creation is its release, under the GIL.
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
    /// It points into the owner.
    shape: *const [usize],
    pub writable: bool,
    pub owner: Owner,
}

/// The reason for refusing a strided array.
const STRIDED: &str = "is not contiguous in row-major order: pass a contiguous copy";

impl Buffer {
    /// The memory of a DLPack capsule, or of an object with the buffer protocol or DLPack.
    pub fn of(object: &Bound<'_, PyAny>) -> Result<Self, BadBuffer> {
        // SAFETY: the object is alive, and the GIL is held.
        let exports = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
        let buffer = if exports { Self::exported(object) } else { from_dlpack(object) }?;
        if buffer.len > 0 && buffer.start.is_null() {
            return Err("has no storage".into());
        }
        if buffer.len > 0 && !buffer.start.addr().is_multiple_of(buffer.format.alignment()) {
            return Err(BadBuffer::Because(format!("is not aligned for {}", buffer.format)));
        }
        Ok(buffer)
    }

    fn exported(object: &Bound<'_, PyAny>) -> Result<Self, BadBuffer> {
        // Not zeroed, since `calloc` takes several times as long as `malloc`.
        let mut view = Box::<ffi::Py_buffer>::new_uninit();
        // SAFETY: the object is alive, the GIL is held, and the view is there to be filled in.
        if unsafe {
            ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_FULL_RO)
        } < 0
        {
            return Err(PyErr::fetch(object.py()).into());
        }
        // SAFETY: every field is an integer or a raw pointer, and an exporter that succeeds sets them.
        let export = Export(unsafe { view.assume_init() });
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
            format: format.map_err(BadBuffer::Because)?,
            shape,
            writable: view.readonly == 0,
            owner: Owner::Export(export),
        })
    }

    /// The buffer's shape. A copy has none.
    pub fn shape(&self) -> &[usize] {
        // SAFETY: the owner keeps it.
        unsafe { &*self.shape }
    }

    /// A writable buffer of zeros, of `len` bytes.
    pub fn zeros(format: Format, len: usize) -> Self {
        Self::owning(vec![0; len.div_ceil(16)], format, len)
    }

    fn owning(mut words: Vec<u128>, format: Format, len: usize) -> Self {
        let start = words.as_mut_ptr().cast();
        Self { start, len, format, shape: &[], writable: true, owner: Owner::Copy(Arc::new(words)) }
    }

    /// Another handle to the memory of a buffer that [`zeros`](Self::zeros) made.
    pub fn shared(&self) -> Option<Self> {
        let Owner::Copy(words) = &self.owner else { return None };
        Some(Self { owner: Owner::Copy(words.clone()), ..*self })
    }

    /// A writable copy of the buffer.
    pub fn copied(self) -> Result<Self, BadBuffer> {
        // SAFETY: the owner keeps the bytes.
        let copy = aligned_copy(unsafe { slice_or_empty(self.start, self.len) });
        let copy = copy.ok_or("must be copied, but there is no memory for that")?;
        Ok(Self::owning(copy, self.format, self.len))
    }

    /// Whether the two share a byte.
    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |buffer: &Self| buffer.start.addr() + buffer.len;
        self.start.addr().max(other.start.addr()) < end(self).min(end(other))
    }

    /// The buffer's address range, for a queued call.
    pub fn span(&self) -> Span {
        let start = NonNull::new(self.start).filter(|_| self.len > 0);
        start.map_or(Span::EMPTY, |start| Span::from_raw(start, self.len))
    }

    /// The buffer's address range, for use as a slice.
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
unsafe fn slice_or_empty<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// A buffer's bytes without their owner. It is not generic, which keeps the compiled module small.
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

/// The memory of a capsule, or of an object with `__dlpack__`. The capsule is held, not consumed,
/// so it can serve several calls, and its own destructor frees the tensor.
fn from_dlpack(object: &Bound<'_, PyAny>) -> Result<Buffer, BadBuffer> {
    let capsule = if object.is_instance_of::<PyCapsule>() {
        object.clone()
    } else {
        request_capsule(object)?
    };
    // SAFETY: the GIL is held, and a capsule of either name holds that structure. Every version
    // starts with its number.
    let (tensor, flags) = unsafe {
        match (Versioned::inside(capsule.as_ptr()), Legacy::inside(capsule.as_ptr())) {
            (Some(held), _) if (*held).version[0] == 1 => ((*held).tensor, (*held).flags),
            (Some(_), _) => return Err("needs a version of DLPack after 1".into()),
            (_, Some(held)) => ((*held).tensor, 0),
            _ => return Err("is a capsule that is not DLPack's, or that has been consumed".into()),
        }
    };
    if !HOST_DEVICES.contains(&tensor.device_type) {
        let device = tensor.device_type;
        let reason = format!("is not in host memory: its DLPack device type is {device}");
        return Err(BadBuffer::Because(reason));
    }
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits == 0 || !bits.is_multiple_of(8) {
        return Err(BadBuffer::Because(format!("has elements of {bits} bits: view it as bytes")));
    }
    let format = match tensor.lanes {
        1 => Format::of_code(tensor.code, bits / 8),
        _ => Format::Plain(bits / 8),
    };
    let ndim = tensor.ndim.max(0) as usize;
    // SAFETY: each is null or has `ndim` values, and lasts as long as the capsule.
    let (shape, strides) =
        unsafe { (slice_or_empty(tensor.shape, ndim), slice_or_empty(tensor.strides, ndim)) };
    let count = element_count(shape, strides).ok_or(STRIDED)?;
    Ok(Buffer {
        start: tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset as usize),
        len: count.checked_mul(format.size()).ok_or("is larger than memory")?,
        format,
        // No size is negative.
        shape: std::ptr::slice_from_raw_parts(shape.as_ptr().cast(), shape.len()),
        // Nobody would see what is written to a copy.
        writable: flags & (READ_ONLY | COPIED) == 0,
        owner: Owner::Capsule(capsule.unbind()),
    })
}

fn request_capsule<'py>(object: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, BadBuffer> {
    let py = object.py();
    let object = &match object.getattr_opt(intern!(py, "untyped_storage"))? {
        Some(storage) => crate::torch::alias(object, &storage)?,
        None => object.clone(),
    };
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        let name = object.get_type().name()?;
        let reason = format!("is of type {name}, which has neither the buffer protocol nor DLPack");
        return Err(BadBuffer::Because(reason));
    };
    let options = PyDict::new(py);
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    Ok(match export.call((), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0(),
        capsule => capsule,
    }?)
}

/// The number of elements, if they are contiguous in row-major order. No strides means they are.
fn element_count(shape: &[i64], strides: &[i64]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let count = shape.iter().enumerate().try_rfold(1i64, |count, (axis, &size)| {
        let dense = size == 1 || strides.get(axis).is_none_or(|&stride| stride == count);
        count.checked_mul(size).filter(|_| dense && size > 0)
    });
    count?.try_into().ok()
}
