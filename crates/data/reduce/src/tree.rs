//! Reduces many buffers of 16-bit floats along the balanced tree, reading each buffer once.
//!
//! Partial results are `f32`, and so twice as long as the buffers. They are computed a part at a
//! time, so they never leave the first-level cache.

use crate::{Form, Kernel, Operands};
use std::mem::MaybeUninit;
use std::ops::Range;

/// How much of each source is reduced at a time. This sizes the stack buffers for partial results.
const PART_BYTES: usize = 1024;

/// One source of the tree, with elements of the kernel's type.
#[derive(Clone, Copy, Debug)]
pub struct Leaf {
    /// Its first byte.
    pub start: *const u8,
    /// How many ranks' inputs are in it.
    pub inputs: u32,
}

#[repr(align(64))]
struct Partial([MaybeUninit<u8>; 2 * PART_BYTES]);

/// The same `len` bytes of every leaf, from offset `at`.
struct Part<'a> {
    kernel: Kernel,
    leaves: &'a [Leaf],
    ranks: u32,
    at: usize,
    len: usize,
}

impl Kernel {
    /// Reduces this range of `bytes` of the `leaves` into `dst`, for a group of `ranks`. The range
    /// may have any length.
    ///
    /// The leaves at even indices are combined with those at odd indices, and each of these sets is
    /// reduced in the same way. The result has the same bits as [`apply`](Self::apply) gives for
    /// the same steps with wide partial results.
    ///
    /// # Safety
    ///
    /// As for [`apply`](Self::apply), with no wide buffer.
    ///
    /// # Panics
    ///
    /// If there are fewer than two leaves.
    pub unsafe fn apply_tree(self, dst: *mut u8, leaves: &[Leaf], bytes: Range<usize>, ranks: u32) {
        for at in bytes.clone().step_by(PART_BYTES) {
            let part =
                Part { kernel: self, leaves, ranks, at, len: PART_BYTES.min(bytes.end - at) };
            // SAFETY: the caller's promise. Only a part's last step writes to `dst`.
            unsafe { part.reduce(0, 1, dst.add(at - bytes.start)) };
        }
    }
}

impl Part<'_> {
    /// Reduces the leaves that are a multiple of `stride` after `first`. Only the whole tree's result
    /// is not wide.
    ///
    /// # Safety
    ///
    /// The leaves must hold this part, and `into` must have room for its result.
    unsafe fn reduce(&self, first: usize, stride: usize, into: *mut u8) -> Form {
        let mut partials = [const { Partial([MaybeUninit::uninit(); _]) }; 2];
        let [(left, first), (right, rest)] = [0, 1].map(|half| {
            let first = first + half * stride;
            if first + 2 * stride < self.leaves.len() {
                let partial = partials[half].0.as_mut_ptr().cast::<u8>();
                // SAFETY: the caller's promise, and a `Partial` holds one wide part.
                (partial.cast_const(), unsafe { self.reduce(first, 2 * stride, partial) })
            } else {
                let Leaf { start, inputs } = self.leaves[first];
                (start.wrapping_add(self.at), Form { inputs, wide: false })
            }
        });
        let result = Form { inputs: first.inputs + rest.inputs, wide: stride > 1 };
        let operands = Operands { first, rest, result, ranks: self.ranks };
        // SAFETY: the caller's promise, and each partial result that is read was computed above.
        unsafe { self.kernel.apply(into, &[left, right], self.len, &operands) };
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_types::{DType, Op, bf16, mix};

    fn tree_sum(values: &[f32]) -> f32 {
        let half = |first: usize| Vec::from_iter(values[first..].iter().step_by(2).copied());
        if values.len() == 1 { values[0] } else { tree_sum(&half(0)) + tree_sum(&half(1)) }
    }

    #[test]
    fn a_tree_keeps_its_order_and_rounds_once_even_in_place() {
        // The large values cancel, and the order decides which small ones they have swallowed.
        let values = [1e9, -1e9, 1.0, 3.0, 0.37, -11.0, 250.0].map(bf16::from_f32);
        let value = |rank: u32, at: usize| values[mix(rank.into(), at as u64) as usize % 7];
        for ranks in [2, 3, 4, 7, 64] {
            for (op, divisor) in [(Op::Sum, 1.0), (Op::Mean, ranks as f32)] {
                let count = 2 * PART_BYTES + 37;
                let input = |rank| Vec::from_iter((0..count).map(|at| value(rank, at)));
                let mut buffers = Vec::from_iter((0..ranks).map(input));
                let expected = Vec::from_iter((0..count).map(|at| {
                    let column = Vec::from_iter(buffers.iter().map(|buffer| buffer[at].to_f32()));
                    bf16::from_f32(tree_sum(&column) / divisor)
                }));
                let leaf =
                    |buffer: &mut Vec<bf16>| Leaf { start: buffer.as_mut_ptr().cast(), inputs: 1 };
                let leaves = Vec::from_iter(buffers.iter_mut().map(leaf));
                let kernel = Kernel::new(DType::BF16, op).unwrap();
                // SAFETY: every buffer has `count` elements, and the result is exactly one of them.
                unsafe {
                    kernel.apply_tree(leaves[1].start.cast_mut(), &leaves, 0..2 * count, ranks)
                };
                assert_eq!(buffers[1], expected, "{op} of {ranks}");
            }
        }
    }
}
