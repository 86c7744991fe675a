//! Means.
//!
//! An integer mean is the wrapped sum, divided once. A sum of floats may overflow even though their
//! mean fits. So a partial mean of floats is stored as its sum divided by its number of inputs,
//! rounded up to a power of two. That division is exact, unless the quotient is subnormal.

use crate::Form;
use crate::fold::{FoldArgs, Stored, map};
use crate::isa::Isa;
use crate::op::{Combine, Mean, Sum};

/// An integer that has a mean.
pub(crate) trait Divide: Copy + Default {
    /// `divisor` is at least 2.
    fn divide(self, divisor: u32) -> Self;
}

impl<W: Divide> Combine<W> for Mean
where
    Sum: Combine<W>,
{
    #[inline(always)]
    fn combine(a: W, b: W) -> W {
        Sum::combine(a, b)
    }

    #[inline(always)]
    unsafe fn block<T: Stored<Wide = W>, const N: usize>(
        args: FoldArgs<'_, impl Isa>,
        at: usize,
    ) -> [W; N] {
        // SAFETY: the caller's promise.
        let sums = unsafe { args.fold::<T, Sum, N>(at, |value, _| value) };
        let ranks = args.operands.ranks;
        if args.operands.is_complete() && ranks > 1 {
            map(sums, |sum| sum.divide(ranks))
        } else {
            sums
        }
    }
}

/// What the sum in a partial mean has been divided by.
#[inline(always)]
pub(crate) fn scale(form: Form) -> u32 {
    form.inputs.next_power_of_two()
}

macro_rules! float_mean {
    ($($type:ty),*) => {$(
        impl Combine<$type> for Mean {
            #[inline(always)]
            fn combine(a: $type, b: $type) -> $type {
                a + b
            }

            #[inline(always)]
            unsafe fn block<T: Stored<Wide = $type>, const N: usize>(
                args: FoldArgs<'_, impl Isa>,
                at: usize,
            ) -> [$type; N] {
                /// No sum overflows if its inputs were divided by this.
                const HEADROOM: $type = (1u64 << 33) as $type;
                let operands = args.operands;
                let divisor =
                    if operands.is_complete() { operands.ranks } else { scale(operands.result) };
                let largest = (T::LARGEST as $type).min(<$type>::MAX);

                let unscaled = |value, form| value * scale(form) as $type;
                // SAFETY: the caller's promise.
                let sums = unsafe { args.fold::<T, Sum, N>(at, unscaled) };
                let mut means = if divisor.is_power_of_two() {
                    // The same bits as a division, several times as fast.
                    map(sums, |sum| sum * (divisor as $type).recip())
                } else {
                    map(sums, |sum| sum / divisor as $type)
                };
                let mut all_fit = true;
                for mean in means {
                    all_fit &= mean.abs() <= largest;
                }
                if all_fit {
                    return means;
                }

                let small = |value, form| value * (scale(form) as $type / HEADROOM);
                // SAFETY: the caller's promise.
                let sums = unsafe { args.fold::<T, Sum, N>(at, small) };
                for i in 0..N {
                    // If all inputs are finite, only rounding can take their mean out of range.
                    let limit = if sums[i].is_finite() { largest } else { <$type>::INFINITY };
                    let mean = (sums[i] / divisor as $type * HEADROOM).clamp(-limit, limit);
                    means[i] = if means[i].abs() <= largest { means[i] } else { mean };
                }
                means
            }
        }
    )*};
}
float_mean!(f32, f64);
