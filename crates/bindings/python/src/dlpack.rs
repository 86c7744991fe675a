//! DLPack's structures, and borrowing the memory that they describe.

use crate::buffer::{Buffer, Owner, Refusal, STRIDED, slice_or_empty};
use crate::format::Format;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};
use std::ffi::{CStr, c_void};

/// The device type of host memory.
pub const CPU: i32 = 1;
/// Host memory, and that which CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [CPU, 3, 11];
const READ_ONLY: u64 = 1;
/// The flag of a tensor that is a copy of what was asked for.
pub const COPIED: u64 = 2;

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`, from before version 1.
#[repr(C)]
pub struct Legacy {
    pub tensor: Tensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Tensor,
}

/// What a capsule holds.
pub trait Managed: Sized {
    /// The capsule's name, until a consumer takes the tensor.
    const NAME: &CStr;

    /// The tensor in `capsule`, if it is of this kind and nobody has taken it.
    ///
    /// # Safety
    /// `capsule` must be a Python object, and the GIL held.
    unsafe fn inside(capsule: *mut ffi::PyObject) -> Option<*mut Self> {
        let name = Self::NAME.as_ptr();
        // SAFETY: the caller's promise.
        unsafe {
            (ffi::PyCapsule_IsValid(capsule, name) != 0)
                .then(|| ffi::PyCapsule_GetPointer(capsule, name).cast())
        }
    }
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// The memory of a capsule, or of an object with `__dlpack__`. The capsule is held, not consumed,
/// so it can serve several calls, and its own destructor frees the tensor.
pub fn borrow(object: &Bound<'_, PyAny>) -> Result<Buffer, Refusal> {
    let capsule = if object.is_instance_of::<PyCapsule>() { object.clone() } else { ask(object)? };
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
        return Err(Refusal::Because(reason));
    }
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits == 0 || !bits.is_multiple_of(8) {
        return Err(Refusal::Because(format!("has elements of {bits} bits: view it as bytes")));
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
        shape: shape.iter().map(|&size| size as usize).collect(),
        // Nobody would see what is written to a copy.
        writable: flags & (READ_ONLY | COPIED) == 0,
        owner: Owner::Capsule(capsule.unbind()),
    })
}

fn ask<'py>(object: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, Refusal> {
    let py = object.py();
    let object = &match object.getattr_opt(intern!(py, "untyped_storage"))? {
        Some(storage) => alias_of_torch(object, &storage)?,
        None => object.clone(),
    };
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        let name = object.get_type().name()?;
        let reason = format!("is of type {name}, which has neither the buffer protocol nor DLPack");
        return Err(Refusal::Because(reason));
    };
    let options = PyDict::new(py);
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    Ok(match export.call((), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0(),
        capsule => capsule,
    }?)
}

/// PyTorch's capsule holds the tensor, whose storage a program can replace or may have freed. An alias keeps it.
fn alias_of_torch<'py>(
    tensor: &Bound<'py, PyAny>,
    storage: &Bound<'py, PyAny>,
) -> Result<Bound<'py, PyAny>, Refusal> {
    let py = tensor.py();
    // Exporting either fails, with a better message.
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        || !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
    {
        return Ok(tensor.clone());
    }
    let number = |object: &Bound<'py, PyAny>, name| object.call_method0(name)?.extract::<usize>();
    let count = number(tensor, intern!(py, "numel"))?;
    let end = number(tensor, intern!(py, "storage_offset"))?.saturating_add(count);
    let needed = end.saturating_mul(number(tensor, intern!(py, "element_size"))?);
    if count > 0 && needed > number(&storage.call0()?, intern!(py, "nbytes"))? {
        return Err("has no storage for all its elements".into());
    }
    Ok(tensor.call_method0(intern!(py, "detach"))?)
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
