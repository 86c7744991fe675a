//! DLPack's C structures.

use pyo3::ffi;
use std::ffi::{CStr, c_void};

/// The device type of host memory.
pub const CPU: i32 = 1;
/// The device types of host memory: ordinary, pinned by CUDA, and pinned by ROCm.
pub const HOST_DEVICES: [i32; 3] = [CPU, 3, 11];
/// The flag of a tensor that must not be written.
pub const READ_ONLY: u64 = 1;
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
