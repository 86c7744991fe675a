//! The ops, as types, so that each gets a loop of its own.

use crate::fold::{FoldArgs, Stored};
use crate::isa::Isa;

/// An op on accumulators of type `W`.
pub(crate) trait Combine<W: Copy>: Sized {
    fn combine(a: W, b: W) -> W;

    /// The result for the `N` elements from `at` on.
    ///
    /// # Safety
    ///
    /// As for [`FoldArgs::fold`].
    #[inline(always)]
    unsafe fn block<T: Stored<Wide = W>, const N: usize>(
        args: FoldArgs<'_, impl Isa>,
        at: usize,
    ) -> [W; N] {
        // SAFETY: the caller's promise.
        unsafe { args.fold::<T, Self, N>(at, |value, _| value) }
    }
}

pub(crate) struct Sum;
pub(crate) struct Mean;
pub(crate) struct Product;
pub(crate) struct Min;
pub(crate) struct Max;
pub(crate) struct And;
pub(crate) struct Or;
pub(crate) struct Xor;

/// Implements [`Combine`] for one type, from an expression for each op.
macro_rules! combine {
    ($type:ty, |$a:ident, $b:ident| { $($op:ident => $result:expr,)* }) => {$(
        impl $crate::op::Combine<$type> for $crate::op::$op {
            #[inline(always)]
            fn combine($a: $type, $b: $type) -> $type {
                $result
            }
        }
    )*};
}
pub(crate) use combine;
