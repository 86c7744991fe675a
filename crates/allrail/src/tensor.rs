//! Values that carry their type and shape.

use allrail_engine::{Allocate, MAX_DIMENSIONS};
use allrail_group::RawCall;
use allrail_rail::Span;
use allrail_types::{DType, Element, Error, Result};

/// Values with their type and shape, for [`Group::broadcast_tensor`](crate::Group::broadcast_tensor).
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Span,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: `data` points into `_owner`, and is written only through `&mut`.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// Makes a tensor of `values`, whose length must be the product of `shape`. A shape has at most
    /// 64 dimensions.
    pub fn new<T: Element>(mut values: Vec<T>, shape: &[usize]) -> Result<Self> {
        if shape.len() > MAX_DIMENSIONS || elements(shape) != Some(values.len()) {
            return Err(Error::invalid(format!(
                "{} elements do not make a tensor of shape {shape:?}, with at most {MAX_DIMENSIONS} dimensions",
                values.len()
            )));
        }
        Ok(Self {
            dtype: T::DTYPE,
            shape: shape.to_vec(),
            data: Span::of_mut(&mut values),
            _owner: Box::new(values),
        })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The values. Fails unless they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        let start = self.data.start().cast::<T>();
        if T::DTYPE != self.dtype || !start.is_aligned() {
            return Err(Error::invalid(format!(
                "the tensor holds {}, not {}",
                self.dtype,
                std::any::type_name::<T>()
            )));
        }
        // SAFETY: the bytes are aligned, and are zero or came from elements of this dtype.
        Ok(unsafe { std::slice::from_raw_parts(start, self.data.len() / size_of::<T>()) })
    }

    /// The values as bytes.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the tensor owns the bytes, and elements have no padding.
        unsafe { self.data.bytes() }
    }

    /// The call that broadcasts the tensor in `place`. If `place` is empty, it receives the tensor.
    pub(crate) fn broadcast(place: &mut Option<Self>) -> RawCall<'_> {
        match place {
            // SAFETY: the data fits the shape, and the tensor is borrowed exclusively.
            Some(tensor) => unsafe {
                RawCall::send_tensor(tensor.dtype, &tensor.shape, tensor.data)
            },
            empty => {
                // SAFETY: `TensorSlot` is transparent.
                let slot = unsafe { &mut *std::ptr::from_mut(empty).cast::<TensorSlot>() };
                RawCall::receive_tensor(slot)
            }
        }
    }
}

fn elements(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}

/// Where a received tensor is put.
#[repr(transparent)]
struct TensorSlot(Option<Tensor>);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

// SAFETY: the span is fresh memory of the right size, which the slot keeps until the call has
// ended.
unsafe impl Allocate for TensorSlot {
    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Span> {
        let bytes =
            elements(shape).and_then(|count| count.checked_mul(dtype.size())).unwrap_or(usize::MAX);
        let mut lines = Vec::new();
        let reserved = lines.try_reserve_exact(bytes.div_ceil(64));
        reserved.map_err(|cause| {
            Error::system(format_args!("allocate a {dtype} tensor of shape {shape:?}"), cause)
        })?;
        lines.resize(bytes.div_ceil(64), CacheLine([0; 64]));
        let data = Span::of_mut(&mut lines).slice(0..bytes);
        self.0 = Some(Tensor { dtype, shape: shape.to_vec(), data, _owner: Box::new(lines) });
        Ok(data)
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a {} tensor of shape {:?}", self.dtype, self.shape)
    }
}
