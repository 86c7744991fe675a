//! Lossy encodings for the floats that cross between hosts.

use crate::names::named;
use crate::{DType, Op, Operation};
use std::fmt;

named! {
    /// How sums and means of floats are encoded between hosts.
    ///
    /// An all-reduce is then off by at most 1/125 of the sum of the ranks' magnitudes, and a
    /// reduce-scatter by half as much. For a mean, divide that by the number of ranks.
    #[non_exhaustive]
    Compression {
        /// Values travel as they are.
        None = 0, "none";
        /// Two bytes for each value. A rank's magnitude is that of the value itself.
        Bf16 = 1, "bf16";
        /// One byte for each value, and a scale for each chunk of 64. A rank's magnitude is the
        /// largest finite one in the value's chunk.
        Int8 = 2, "int8";
    }
}

impl Compression {
    /// How many neighbouring values share a scale.
    pub const CHUNK: usize = 64;

    /// Whether such a call takes a compression at all.
    #[inline]
    pub fn applies_to(operation: Operation, dtype: DType, op: Op) -> bool {
        use Operation::*;
        matches!(operation, AllReduce | ReduceScatter | ReduceScatterUneven)
            && matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
            && matches!(op, Op::Sum | Op::Mean)
    }

    /// The bytes that `count` values take, if each has `element_bytes` uncompressed.
    #[inline]
    pub const fn bytes(self, count: usize, element_bytes: usize) -> usize {
        match self {
            Self::None => count * element_bytes,
            Self::Bf16 => count * 2,
            Self::Int8 => count + count.div_ceil(Self::CHUNK) * size_of::<f32>(),
        }
    }

    /// Whether it makes values of `dtype` shorter.
    pub const fn shortens(self, dtype: DType) -> bool {
        self.bytes(Self::CHUNK, dtype.size()) < Self::CHUNK * dtype.size()
    }
}
