//! The reduction loop. It is compiled for every instruction set, element type and op.
//!
//! It works on fixed-size arrays, which the compiler keeps in vector registers. A plain loop over
//! pointers would get an overlap check, and fall back to scalar code when reducing in place.

use crate::isa::Isa;
use crate::op::Combine;
use crate::{Form, Operands};
use std::sync::atomic::{Ordering, compiler_fence};

/// A compiled [`fold`]: destination, first source, other sources, bytes and forms.
pub(crate) type KernelFn = unsafe fn(*mut u8, *const u8, &[*const u8], usize, &Operands);

/// An element type as it is stored in memory. Every bit pattern must be a valid value.
pub(crate) trait Stored: Copy {
    /// The type in which it is accumulated.
    type Wide: Copy;
    /// The largest finite value of a float that is narrower than `Wide`.
    const LARGEST: f64 = f64::MAX;

    fn widen<const N: usize>(isa: impl Isa, block: [Self; N]) -> [Self::Wide; N];

    /// Also makes the result canonical.
    fn narrow<const N: usize>(isa: impl Isa, block: [Self::Wide; N]) -> [Self; N];
}

/// Like `array::map`, but sure to be inlined, and so compiled for the caller's instruction set.
#[inline(always)]
pub(crate) fn map<A: Copy, B: Copy + Default, const N: usize>(
    block: [A; N],
    f: impl Fn(A) -> B,
) -> [B; N] {
    let mut mapped = [B::default(); N];
    for i in 0..N {
        mapped[i] = f(block[i]);
    }
    mapped
}

/// Reduces as many elements as `bytes` holds.
///
/// # Safety
///
/// As for [`Kernel::apply`](crate::Kernel::apply), with elements of type `T`.
#[inline(always)]
pub(crate) unsafe fn fold<T: Stored, O: Combine<T::Wide>>(
    isa: impl Isa,
    dst: *mut u8,
    first: *const u8,
    rest: &[*const u8],
    bytes: usize,
    operands: &Operands,
) {
    let args =
        FoldArgs { isa, dst, first, rest, count: bytes / size_of::<T>(), operands: *operands };
    // SAFETY: the caller's promise.
    unsafe {
        match const { size_of::<T>() } {
            1 => args.run::<T, O, 64, 8>(),
            2 | 4 => args.run::<T, O, 32, 8>(),
            _ => args.run::<T, O, 16, 4>(),
        }
    }
}

/// The arguments of [`fold`], whose safety contract holds for every method.
#[derive(Clone, Copy)]
pub(crate) struct FoldArgs<'a, I> {
    isa: I,
    dst: *mut u8,
    first: *const u8,
    rest: &'a [*const u8],
    count: usize,
    pub operands: Operands,
}

impl<I: Isa> FoldArgs<'_, I> {
    /// Reduces long blocks, then short ones, then single elements. The tail is not done as a block
    /// that overlaps the one before, since in place that would reduce some elements twice.
    #[inline(always)]
    unsafe fn run<T: Stored, O: Combine<T::Wide>, const LONG: usize, const SHORT: usize>(self) {
        // SAFETY: the caller's promise, and each sweep starts where the last one ended.
        unsafe {
            let done = match *self.rest {
                // With a known length, the loop over the sources disappears.
                [second] => FoldArgs { rest: &[second], ..self }.sweep::<T, O, LONG>(0),
                _ => self.sweep::<T, O, LONG>(0),
            };
            let done = self.sweep::<T, O, SHORT>(done);
            self.sweep::<T, O, 1>(done);
        }
    }

    /// Reduces the whole blocks of `N` from element `at <= count` on, and returns their end.
    #[inline(always)]
    unsafe fn sweep<T: Stored, O: Combine<T::Wide>, const N: usize>(self, mut at: usize) -> usize {
        while self.count - at >= N {
            // SAFETY: `at + N <= count`, and every source of these elements is read before the store.
            unsafe { self.store::<T, N>(at, O::block::<T, N>(self, at)) };
            at += N;
        }
        at
    }

    /// Combines `N` elements of all sources from left to right, each after `prepare`.
    ///
    /// # Safety
    ///
    /// `at + N` must not exceed `count`.
    #[inline(always)]
    pub unsafe fn fold<T: Stored, O: Combine<T::Wide>, const N: usize>(
        self,
        at: usize,
        prepare: impl Fn(T::Wide, Form) -> T::Wide,
    ) -> [T::Wide; N] {
        let Operands { first, rest, .. } = self.operands;
        // SAFETY: the caller's promise.
        let mut total = unsafe { self.load::<T, N>(self.first, first, at) };
        for value in &mut total {
            *value = prepare(*value, first);
        }
        for &source in self.rest {
            // Emits nothing, but keeps the compiler from vectorising across blocks or sources
            // instead, with gathers that are up to 30 times slower.
            compiler_fence(Ordering::SeqCst);
            // SAFETY: the caller's promise.
            let next = unsafe { self.load::<T, N>(source, rest, at) };
            for i in 0..N {
                total[i] = O::combine(total[i], prepare(next[i], rest));
            }
        }
        total
    }

    /// `at + N` must not exceed `count`.
    #[inline(always)]
    unsafe fn load<T: Stored, const N: usize>(
        self,
        source: *const u8,
        form: Form,
        at: usize,
    ) -> [T::Wide; N] {
        // SAFETY: the block lies within the source, and any bits are a valid element.
        unsafe {
            if is_wide::<T>(form) {
                source.cast::<T::Wide>().add(at).cast::<[T::Wide; N]>().read_unaligned()
            } else {
                T::widen(self.isa, source.cast::<T>().add(at).cast::<[T; N]>().read_unaligned())
            }
        }
    }

    /// `at + N` must not exceed `count`.
    #[inline(always)]
    unsafe fn store<T: Stored, const N: usize>(self, at: usize, block: [T::Wide; N]) {
        // SAFETY: the block lies within the destination.
        unsafe {
            if is_wide::<T>(self.operands.result) {
                self.dst.cast::<T::Wide>().add(at).cast::<[T::Wide; N]>().write_unaligned(block);
            } else {
                let block = T::narrow(self.isa, block);
                self.dst.cast::<T>().add(at).cast::<[T; N]>().write_unaligned(block);
            }
        }
    }
}

/// Known at compile time to be false for all but the 16-bit floats.
#[inline(always)]
fn is_wide<T: Stored>(form: Form) -> bool {
    size_of::<T>() < size_of::<T::Wide>() && form.wide
}
