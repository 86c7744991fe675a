//! The arithmetic, one element at a time, sharing no code with the kernels.
//!
//! An element is its bits, in the low end of a `u128`.

use allrail_types::{Complex, DType, Op, bf16, f16};

pub fn reduce(dtype: DType, op: Op, inputs: &[u128], divisor: u32) -> u128 {
    let inputs = inputs.iter().copied();
    let width = dtype.size() as u32 * 8;
    let from_32 = |x: u128| f32::from_bits(x as u32);
    let from_64 = |x: u128| f64::from_bits(x as u64);
    let to_32 = |x: f32| if x.is_nan() { 0x7fc0_0000 } else { u128::from(x.to_bits()) };
    let to_64 = |x: f64| if x.is_nan() { 0x7ff8 << 48 } else { u128::from(x.to_bits()) };
    match dtype {
        DType::Bool => {
            let all = inputs.len();
            let set = inputs.filter(|&x| x != 0).count();
            u128::from(match op {
                Op::Sum | Op::Max | Op::Or => set > 0,
                Op::Xor => set % 2 == 1,
                _ => set == all,
            })
        }
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => {
            integer(op, inputs, divisor, |x| x & ((1 << width) - 1))
        }
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            integer(op, inputs, divisor, |x| x << (128 - width) >> (128 - width))
        }
        DType::F16 => {
            let inputs = inputs.map(|x| f16::from_bits(x as u16).to_f32());
            let x = real_32(op, inputs, divisor, f16::MAX.to_f32());
            if x.is_nan() { 0x7e00 } else { f16::from_f32(x).to_bits().into() }
        }
        DType::BF16 => {
            let inputs = inputs.map(|x| bf16::from_bits(x as u16).to_f32());
            let x = real_32(op, inputs, divisor, bf16::MAX.to_f32());
            if x.is_nan() { 0x7fc0 } else { bf16::from_f32(x).to_bits().into() }
        }
        DType::F32 => to_32(real_32(op, inputs.map(from_32), divisor, f32::MAX)),
        DType::F64 => to_64(real_64(op, inputs.map(from_64), divisor, f64::MAX)),
        DType::Complex64 if op == Op::Product => {
            let inputs = inputs.map(|x| Complex::new(from_32(x), from_32(x >> 32)));
            let z = inputs.reduce(|a, b| a * b).unwrap();
            to_32(z.re) | to_32(z.im) << 32
        }
        DType::Complex128 if op == Op::Product => {
            let inputs = inputs.map(|x| Complex::new(from_64(x), from_64(x >> 64)));
            let z = inputs.reduce(|a, b| a * b).unwrap();
            to_64(z.re) | to_64(z.im) << 64
        }
        DType::Complex64 | DType::Complex128 => {
            let real = if width == 64 { DType::F32 } else { DType::F64 };
            let part = |shift: u32| {
                let parts: Vec<_> = inputs.clone().map(|x| x >> shift).collect();
                reduce(real, op, &parts, divisor) << shift
            };
            part(0) | part(width / 2)
        }
        _ => panic!("no reference for {dtype}"),
    }
}

fn integer(
    op: Op,
    inputs: impl Iterator<Item = u128>,
    divisor: u32,
    wrap: impl Fn(i128) -> i128,
) -> u128 {
    let total = inputs.map(|x| wrap(x as i128)).reduce(|a, b| match op {
        Op::Sum | Op::Mean => wrap(a + b),
        Op::Product => wrap(a.wrapping_mul(b)),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        _ => panic!("no reference for {op}"),
    });
    (total.unwrap() / i128::from(divisor)) as u128
}

macro_rules! real {
    ($name:ident, $type:ty) => {
        fn $name(
            op: Op,
            inputs: impl Iterator<Item = $type> + Clone,
            divisor: u32,
            largest: $type,
        ) -> $type {
            let total = inputs.clone().reduce(|a, b| match op {
                _ if a.is_nan() || b.is_nan() => <$type>::NAN,
                Op::Sum | Op::Mean => a + b,
                Op::Product => a * b,
                Op::Min => std::cmp::min_by(a, b, <$type>::total_cmp),
                Op::Max => std::cmp::max_by(a, b, <$type>::total_cmp),
                _ => panic!("no reference for {op}"),
            });
            let result = total.unwrap() / divisor as $type;
            if op != Op::Mean || result.abs() <= largest {
                return result;
            }
            let factor = (1u64 << 33) as $type;
            let mean =
                inputs.clone().map(|x| x / factor).sum::<$type>() / divisor as $type * factor;
            let is_finite = inputs.into_iter().all(<$type>::is_finite);
            if is_finite { mean.clamp(-largest, largest) } else { mean }
        }
    };
}
real!(real_32, f32);
real!(real_64, f64);
