//! Runs one reduction on every instruction set, against the reference.

use super::reference;
use crate::isa::SETS;
use crate::{Kernel, Operands};
use allrail_types::{DType, Op};

/// The bytes around each buffer, which must stay as they are.
const MARGIN: usize = 64;

pub struct Case {
    dtype: DType,
    op: Op,
    divisor: u32,
    sources: Vec<Vec<u8>>,
    expected: Vec<u8>,
}

impl Case {
    pub fn new(dtype: DType, op: Op, sources: &[Vec<u128>], divisor: u32) -> Self {
        let bytes = |values: &Vec<u128>| -> Vec<u8> {
            values.iter().flat_map(|x| x.to_le_bytes().into_iter().take(dtype.size())).collect()
        };
        let expected = (0..sources[0].len()).map(|i| {
            let inputs: Vec<_> = sources.iter().map(|source| source[i]).collect();
            reference::reduce(dtype, op, &inputs, divisor)
        });
        let expected = bytes(&expected.collect());
        Self { dtype, op, divisor, sources: sources.iter().map(bytes).collect(), expected }
    }

    /// Checks all elements, out of place.
    pub fn check(&self) {
        self.check_prefix(self.expected.len() / self.dtype.size(), self.sources.len(), 0);
    }

    /// Checks the first `count` elements, written over source `dst`, or to a buffer of their own
    /// if `dst` is the number of sources. `skew` varies how each buffer is misaligned.
    pub fn check_prefix(&self, count: usize, dst: usize, skew: usize) {
        let Self { dtype, op, divisor, .. } = *self;
        let size = dtype.size();
        let sources = self.sources.len();
        let start = |buffer: usize| MARGIN + skew * (2 * buffer + 1) % 64;
        let place = |buffer: usize, data: Option<&Vec<u8>>| {
            let mut bytes = vec![0xa5; start(buffer) + count * size + MARGIN];
            if let Some(data) = data {
                bytes[start(buffer)..][..count * size].copy_from_slice(&data[..count * size]);
            }
            bytes
        };
        let before: Vec<_> = (0..=sources).map(|i| place(i, self.sources.get(i))).collect();
        let mut after = before.clone();
        after[dst] = place(dst, Some(&self.expected));

        for set in SETS.iter().filter(|set| (set.detect)()) {
            let kernel = Kernel((set.select)(dtype, op).unwrap());
            let mut buffers = before.clone();
            let pointers: Vec<_> =
                (0..=sources).map(|i| buffers[i].as_mut_ptr().wrapping_add(start(i))).collect();
            let inputs: Vec<_> = pointers[..sources].iter().map(|p| p.cast_const()).collect();
            // SAFETY: the CPU has the set, and each pointer has `count` elements of its own.
            unsafe {
                kernel.apply(pointers[dst], &inputs, count * size, &Operands::all_inputs(divisor))
            };
            if buffers == after {
                continue;
            }
            let context = format!(
                "{}: {op} of {sources} x {count} {dtype} over {divisor}, dst {dst}, skew {skew}",
                set.name
            );
            for i in 0..count {
                let element = |bytes: &[u8]| bytes[i * size..][..size].to_vec();
                let inputs: Vec<_> = self.sources.iter().map(|source| element(source)).collect();
                let got = element(&buffers[dst][start(dst)..]);
                let want = element(&self.expected);
                assert!(got == want, "{context}: {inputs:x?} at {i} gave {got:x?}, not {want:x?}");
            }
            panic!("{context}: wrote outside the destination");
        }
    }
}
