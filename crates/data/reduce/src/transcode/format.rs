//! Reads and writes one chunk of values in each format.

use super::{CHUNK, Chunk, int8};
use crate::float::Canonical;
use crate::fold::{Stored, map};
use crate::isa::Isa;
use allrail_types::{Compression, DType, bf16, f16};
use bytemuck::Pod;

/// How a buffer stores its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "as in `DType` and `Compression`")]
pub enum Format {
    F16,
    Bf16,
    F32,
    F64,
    Int8,
}

impl Format {
    /// The format of elements of `dtype` under `compression`.
    ///
    /// # Panics
    ///
    /// If `dtype` is not a real float.
    pub fn new(dtype: DType, compression: Compression) -> Self {
        match (compression, dtype) {
            (Compression::Int8, _) => Self::Int8,
            (Compression::Bf16, _) | (_, DType::BF16) => Self::Bf16,
            (_, DType::F16) => Self::F16,
            (_, DType::F32) => Self::F32,
            (_, DType::F64) => Self::F64,
            _ => panic!("{dtype} cannot be compressed"),
        }
    }

    /// The bytes that `count` values take.
    #[inline(always)]
    pub const fn bytes(self, count: usize) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2 * count,
            Self::F32 => 4 * count,
            Self::F64 => 8 * count,
            Self::Int8 => Compression::Int8.bytes(count, 0),
        }
    }

    /// Reads a chunk of `len` values, and pads it with zeros.
    ///
    /// # Safety
    ///
    /// `from` must be readable for that many values, which are at most a chunk.
    #[inline(always)]
    pub(super) unsafe fn load(self, isa: impl Isa, from: *const u8, len: usize) -> Chunk {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F16 => f16::widen(isa, read(from, len)),
                Self::Bf16 => bf16::widen(isa, read(from, len)),
                Self::F32 => read(from, len),
                Self::F64 => map(read(from, len), |value: f64| value as f32),
                Self::Int8 => {
                    let scale = from.cast::<u32>().read_unaligned();
                    int8::decode(scale, read(from.add(size_of::<u32>()), len))
                }
            }
        }
    }

    /// Writes the first `len` values of a chunk, whose others are zeros.
    ///
    /// # Safety
    ///
    /// `into` must be writable for that many values, which are at most a chunk.
    #[inline(always)]
    pub(super) unsafe fn store(self, isa: impl Isa, values: Chunk, into: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F16 => write(f16::narrow(isa, values), into, len),
                Self::Bf16 => write(bf16::narrow(isa, map(values, within_bf16)), into, len),
                Self::F32 => write(map(values, f32::canonical), into, len),
                Self::F64 => write(map(values, |value| f64::from(value).canonical()), into, len),
                Self::Int8 => {
                    let (scale, codes) = int8::encode(values);
                    into.cast::<u32>().write_unaligned(scale);
                    write(codes, into.add(size_of::<u32>()), len);
                }
            }
        }
    }
}

/// Keeps the largest finite values from rounding to infinity.
#[inline(always)]
fn within_bf16(value: f32) -> f32 {
    let is_at_limit = value.to_bits() >> 16 & 0x7fff == u32::from(bf16::MAX.to_bits());
    f32::from_bits(value.to_bits() & if is_at_limit { 0xffff_0000 } else { u32::MAX })
}

#[inline(always)]
unsafe fn read<T: Pod>(from: *const u8, len: usize) -> [T; CHUNK] {
    let mut values = [T::zeroed(); CHUNK];
    // SAFETY: the promise of `load`'s caller, and any bits are a valid `T`.
    unsafe { from.copy_to_nonoverlapping(values.as_mut_ptr().cast(), len * size_of::<T>()) };
    values
}

/// # Safety
///
/// `into` must be writable for `len` values, which are at most a chunk.
#[inline(always)]
pub(super) unsafe fn write<T: Pod>(values: [T; CHUNK], into: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { into.copy_from_nonoverlapping(values.as_ptr().cast(), len * size_of::<T>()) };
}
