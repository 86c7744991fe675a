//! Inputs, as bits.

use allrail_types::{DType, mix};

/// The values at which arithmetic tends to go wrong.
pub fn special(dtype: DType) -> Vec<u128> {
    let width = dtype.size() as u32 * 8;
    if let Some(part) = part(dtype) {
        let parts: Vec<_> = special(part).into_iter().step_by(3).collect();
        return parts
            .iter()
            .flat_map(|re| parts.iter().map(move |im| re | im << (width / 2)))
            .collect();
    }
    let sign = 1 << (width - 1);
    let positive = match fraction_bits(dtype) {
        Some(fraction) => {
            let normal = 1 << fraction;
            let infinity = sign - normal;
            let one = sign / 2 - normal;
            let small = [0, 1, 3, normal - 1, normal];
            let middle = [one - normal * u128::from(fraction + 1), one - 1, one, one + 1];
            let nans = [infinity + 1, infinity + normal / 2, infinity + normal / 2 + 5, sign - 1];
            [&small[..], &middle, &[infinity - 1, infinity], &nans].concat()
        }
        None => vec![0, 1, 2, 3, sign / 2, sign - 2, sign - 1],
    };
    positive.iter().flat_map(|&x| [x, x | sign]).collect()
}

/// A mixture of special values, arbitrary bits, and floats so close in size that sums round.
pub fn random(dtype: DType, count: usize, seed: u64) -> Vec<u128> {
    let width = dtype.size() as u32 * 8;
    if let Some(part) = part(dtype) {
        return random(part, 2 * count, seed)
            .chunks(2)
            .map(|z| z[0] | z[1] << (width / 2))
            .collect();
    }
    let special = special(dtype);
    let sign = 1 << (width - 1);
    let draw = |i| {
        let choice = mix(mix(1, seed), i);
        let bits = u128::from(mix(choice, 0) >> (64 - width));
        match (choice % 8, fraction_bits(dtype)) {
            (0, _) => special[bits as usize % special.len()],
            (1..=3, _) => bits,
            (_, Some(fraction)) => bits & (sign | ((4 << fraction) - 1)) | (sign / 2),
            (_, None) => bits >> ((choice >> 8) as u32 % (width + 1)),
        }
    };
    (0..count as u64).map(draw).collect()
}

fn part(dtype: DType) -> Option<DType> {
    match dtype {
        DType::Complex64 => Some(DType::F32),
        DType::Complex128 => Some(DType::F64),
        _ => None,
    }
}

fn fraction_bits(dtype: DType) -> Option<u32> {
    match dtype {
        DType::BF16 => Some(7),
        DType::F16 => Some(10),
        DType::F32 => Some(23),
        DType::F64 => Some(52),
        _ => None,
    }
}
