//! Reduction kernels, chosen at run time.
//!
//! Hosts with different CPUs must agree, so a result depends on nothing but the inputs: not on
//! the instruction set, the length, the alignment or an element's position.
//!
//! | types | ops | arithmetic |
//! |---|---|---|
//! | integers | all | wraps; a mean is the wrapped sum, divided towards zero |
//! | `bool` | all but mean | any non-zero byte is true; results are 0 or 1 |
//! | `f32`, `f64` | sum, mean, product, min, max | IEEE 754 |
//! | `f16`, `bf16` | the same | in `f32`, rounded to nearest even where the result is stored in 16 bits |
//! | complex | sum, mean, product | `(ac - bd) + (ad + bc)i`, with no fused multiply-add |
//!
//! Subnormals are kept. Min and max propagate NaN and order -0 below +0. Every NaN result is the
//! positive quiet NaN with no payload. The kernels round to nearest and never flush to zero, whatever mode
//! their thread is in.

#![allow(unsafe_code)]

mod float;
mod float16;
mod fold;
mod integer;
mod isa;
mod mean;
mod mode;
mod op;
mod operands;
mod select;
#[cfg(test)]
mod tests;
mod transcode;
mod tree;

pub use mode::in_default_float_mode;
pub use operands::{Form, Operands};
pub use transcode::{Format, Source, Transcode};
pub use tree::Leaf;

use allrail_types::{DType, Error, Op};

/// One op on one element type, in the best instructions that this CPU has.
///
/// ```
/// use allrail_reduce::{Kernel, Operands};
/// use allrail_types::{DType, Op};
///
/// let mut mine = [1.0f32, 2.0];
/// let theirs = [3.0f32, 6.0];
/// let dst = mine.as_mut_ptr().cast::<u8>();
/// let kernel = Kernel::new(DType::F32, Op::Mean)?;
/// // SAFETY: both arrays hold two `f32`, and `dst` is exactly the first source.
/// unsafe { kernel.apply(dst, &[dst, theirs.as_ptr().cast()], 8, &Operands::all_inputs(2)) };
/// assert_eq!(mine, [2.0, 4.0]);
/// # Ok::<(), allrail_types::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Kernel(fold::KernelFn);

impl Kernel {
    /// Finds the kernel, without allocating.
    ///
    /// # Errors
    ///
    /// If `dtype` does not have `op`. The message lists the ops that it has.
    #[inline]
    pub fn new(dtype: DType, op: Op) -> Result<Self, Error> {
        (isa::best().select)(dtype, op).map(Self).ok_or_else(|| refusal(dtype, op))
    }

    /// Sets `dst[i]` to `sources[0][i] op sources[1][i] op ...`, strictly left to right, for as
    /// many elements as `bytes` holds of the kernel's type.
    ///
    /// # Safety
    ///
    /// Every source must be readable, and `dst` writable, for `bytes`, or for twice that if
    /// `operands` says that it is wide. `dst` may equal a source of the same width, but must not
    /// otherwise overlap one. No pointer needs to be aligned.
    ///
    /// # Panics
    ///
    /// If `sources` is empty.
    #[inline]
    pub unsafe fn apply(
        &self,
        dst: *mut u8,
        sources: &[*const u8],
        bytes: usize,
        operands: &Operands,
    ) {
        let (&first, rest) = sources.split_first().expect("a reduction has at least one source");
        // SAFETY: the entry is from a set that this CPU has; the caller vouches for the memory.
        in_default_float_mode(|| unsafe { (self.0)(dst, first, rest, bytes, operands) })
    }
}

/// The instruction set that kernels use on this CPU: `avx512`, `avx2`, `neon` or `portable`.
pub fn instruction_set() -> &'static str {
    isa::best().name
}

#[cold]
fn refusal(dtype: DType, op: Op) -> Error {
    let has = |op: &&Op| (isa::best().select)(dtype, **op).is_some();
    let names: Vec<_> = Op::ALL.iter().filter(has).map(|op| op.name()).collect();
    let choices = match names.as_slice() {
        [rest @ .., last] => format!("{} and {last}", rest.join(", ")),
        [] => "no built-in ops".to_owned(),
    };
    Error::invalid(format!("cannot reduce {dtype} with {op}: it has {choices}"))
}
