//! Reductions in several steps, whose partial results are scaled or wide.

use super::{reference, values};
use crate::isa::SETS;
use crate::{Form, Kernel, Operands};
use allrail_types::{DType, Op, bf16, f16};

/// Reduces `inputs` two at a time, as a ring does. Every instruction set must give the same.
fn in_steps(dtype: DType, op: Op, inputs: &[Vec<u128>], wide: bool) -> Vec<u128> {
    let size = dtype.size();
    let ranks = inputs.len() as u32;
    let bytes = |values: &Vec<u128>| -> Vec<u8> {
        values.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size)).collect()
    };
    let run = |kernel: Kernel| {
        let mut total = bytes(&inputs[0]);
        let mut first = Form::INPUT;
        for next in inputs[1..].iter().map(bytes) {
            let result = Form { inputs: first.inputs + 1, wide: wide && first.inputs + 1 < ranks };
            let operands = Operands { first, rest: Form::INPUT, result, ranks };
            let mut into = vec![0; next.len() << u8::from(result.wide)];
            let sources = [total.as_ptr(), next.as_ptr()];
            // SAFETY: the CPU has the set, and each buffer is as long as its form says.
            unsafe { kernel.apply(into.as_mut_ptr(), &sources, next.len(), &operands) };
            total = into;
            first = result;
        }
        let element = |bytes: &[u8]| bytes.iter().rfold(0, |x, &byte| x << 8 | u128::from(byte));
        total.chunks(size).map(element).collect::<Vec<_>>()
    };
    let sets = SETS.iter().filter(|set| (set.detect)());
    let results: Vec<_> = sets.map(|set| run(Kernel((set.select)(dtype, op).unwrap()))).collect();
    assert!(results.iter().all(|result| *result == results[0]), "{op} of {dtype}");
    results[0].clone()
}

#[test]
fn wide_steps_round_once() {
    for dtype in [DType::F16, DType::BF16] {
        for op in [Op::Sum, Op::Product, Op::Mean] {
            let inputs: Vec<_> = (0..7).map(|seed| values::random(dtype, 1031, seed)).collect();
            let divisor = if op == Op::Mean { 7 } else { 1 };
            for (i, got) in in_steps(dtype, op, &inputs, true).into_iter().enumerate() {
                let column: Vec<_> = inputs.iter().map(|input| input[i]).collect();
                let expected = reference::reduce(dtype, op, &column, divisor);
                assert_eq!(got, expected, "{op} of {dtype} {column:x?}");
            }
        }
    }
}

#[test]
fn the_mean_of_the_largest_value_is_finite_and_that_of_infinity_is_not() {
    let types: [(DType, u128); 4] = [
        (DType::F16, f16::MAX.to_bits().into()),
        (DType::BF16, bf16::MAX.to_bits().into()),
        (DType::F32, f32::MAX.to_bits().into()),
        (DType::F64, f64::MAX.to_bits().into()),
    ];
    for (dtype, largest) in types {
        let infinity = largest + 1;
        let sign = 1 << (8 * dtype.size() - 1);
        for (ranks, wide) in (2..=17).flat_map(|ranks| [(ranks, false), (ranks, true)]) {
            let mut inputs = vec![[largest, sign | largest, largest].repeat(15); ranks];
            inputs[1][2] = infinity;
            let means = in_steps(dtype, Op::Mean, &inputs, wide && dtype.size() == 2);
            assert_eq!(means[2], infinity);
            for (mean, input) in means.into_iter().zip(&inputs[0]).skip(3) {
                // Each step may round down by one place.
                assert!((input - ranks as u128..=*input).contains(&mean), "{ranks} of {dtype}");
            }
        }
    }
}
