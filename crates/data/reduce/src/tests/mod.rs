//! Every instruction set that the CPU has, against a scalar reference, bit for bit.

mod case;
mod partial;
mod reference;
mod values;

use crate::isa::SETS;
use crate::{Kernel, Operands, instruction_set};
use allrail_types::{DType, ErrorKind, Op};
use case::Case;
use std::io::Write;

const DIVISORS: &[u32] =
    &[2, 3, 7, 49, 128, 255, 300, 16_384, 65_535, 65_537, (1 << 24) + 1, 1 << 31, u32::MAX];

fn supported() -> impl Iterator<Item = (DType, Op)> {
    let pairs = DType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
    pairs.filter(|&(dtype, op)| Kernel::new(dtype, op).is_ok())
}

fn divisor(op: Op, sources: usize) -> u32 {
    if op == Op::Mean { sources as u32 } else { 1 }
}

fn random_case(dtype: DType, op: Op, sources: usize, count: usize) -> Case {
    let inputs: Vec<_> = (0..sources).map(|i| values::random(dtype, count, i as u64)).collect();
    Case::new(dtype, op, &inputs, divisor(op, sources))
}

#[test]
fn the_best_set_is_chosen_and_the_missing_are_reported() {
    let has = |name: &&str| SETS.iter().any(|set| set.name == *name && (set.detect)());
    let (run, missing): (Vec<_>, Vec<_>) =
        ["avx512", "avx2", "neon", "portable"].into_iter().partition(has);
    assert_eq!(instruction_set(), run[0]);
    // `eprintln!` would be captured, and hidden when the tests pass.
    writeln!(std::io::stderr(), "instruction sets run: {run:?}; not run: {missing:?}").unwrap();
}

#[test]
fn every_length_alignment_and_destination() {
    for (dtype, op) in supported() {
        for sources in 1..=5 {
            let case = random_case(dtype, op, sources, 1031);
            for count in (0..=80).chain([127, 128, 129, 255, 256, 1031]) {
                for dst in 0..=sources {
                    case.check_prefix(count, dst, count / 2 + 11 * dst);
                }
            }
        }
    }
}

#[test]
fn many_sources() {
    for (dtype, op) in supported() {
        random_case(dtype, op, 300, 75).check_prefix(75, 299, 1);
    }
}

#[test]
fn every_pair_of_special_values_in_blocks_of_every_size() {
    for (dtype, op) in supported() {
        let special = values::special(dtype);
        let pairs: Vec<_> =
            special.iter().flat_map(|&a| special.iter().map(move |&b| (a, b))).collect();
        for length in [pairs.len(), 8, 1] {
            for chunk in pairs.chunks(length) {
                let (a, b) = chunk.iter().copied().unzip();
                Case::new(dtype, op, &[a, b], divisor(op, 2)).check();
            }
        }
    }
}

#[test]
fn a_mean_is_a_true_division() {
    for (dtype, op) in supported().filter(|&(_, op)| op == Op::Mean) {
        let mask = u128::MAX >> (128 - 8 * dtype.size());
        for &divisor in DIVISORS {
            let mut sums = [values::special(dtype), values::random(dtype, 1000, 0)].concat();
            // An inexact integer quotient would show next to a multiple of the divisor.
            for multiple in sums.clone().iter().map(|x| x - x % u128::from(divisor)) {
                let near = [multiple.wrapping_sub(1), multiple, multiple.wrapping_add(1)];
                sums.extend(near.iter().flat_map(|x| [x & mask, x.wrapping_neg() & mask]));
            }
            Case::new(dtype, op, &[sums], divisor).check();
        }
    }
}

#[test]
fn every_16_bit_value_converts_rounds_and_divides() {
    let all: Vec<u128> = (0..1 << 16).collect();
    for dtype in [DType::F16, DType::BF16, DType::U16, DType::I16] {
        for divisor in [1, 2, 3, 300] {
            Case::new(dtype, Op::Mean, std::slice::from_ref(&all), divisor).check();
        }
        // The mean of two neighbours is a tie.
        let next = all.iter().map(|x| (x + 1) & 0xffff).collect();
        Case::new(dtype, Op::Mean, &[all.clone(), next], 2).check();
        for op in [Op::Sum, Op::Product] {
            Case::new(dtype, op, &[all.clone(), values::random(dtype, all.len(), 0)], 1).check();
        }
    }
}

#[test]
fn types_have_exactly_their_ops() {
    use Op::{And, Max, Mean, Min, Or, Product, Sum, Xor};
    for &dtype in DType::ALL.iter().chain(&[DType::Opaque(4)]) {
        let ops: &[Op] = match dtype {
            DType::Bool => &[Sum, Product, Min, Max, And, Or, Xor],
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => &[Sum, Mean, Product, Min, Max],
            DType::Complex64 | DType::Complex128 => &[Sum, Mean, Product],
            DType::Opaque(_) => &[],
            _ => Op::ALL,
        };
        for &op in Op::ALL {
            let refusal = Kernel::new(dtype, op).err().map(|error| error.kind());
            assert_eq!(refusal, (!ops.contains(&op)).then_some(ErrorKind::Invalid), "{dtype} {op}");
        }
    }
}

#[test]
fn a_refusal_lists_the_ops_that_the_type_has() {
    let message = |dtype, op| Kernel::new(dtype, op).unwrap_err().to_string();
    assert_eq!(
        message(DType::F32, Op::Xor),
        "cannot reduce f32 with xor: it has sum, mean, product, min and max"
    );
    assert_eq!(
        message(DType::Opaque(3), Op::Sum),
        "cannot reduce 3-byte plain data with sum: it has no built-in ops"
    );
}

#[test]
#[should_panic(expected = "at least one source")]
fn no_source_panics() {
    let kernel = Kernel::new(DType::U8, Op::Sum).unwrap();
    // SAFETY: there are no elements to access.
    unsafe { kernel.apply(std::ptr::null_mut(), &[], 0, &Operands::all_inputs(1)) };
}
