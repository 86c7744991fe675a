//! Conversions between 16-bit floats and `f32`. Unlike those of `half`, they vectorise.

use crate::float::Canonical;
use crate::fold::{Stored, map};
use crate::isa::Isa;
use allrail_types::{bf16, f16};
use bytemuck::cast;

impl Stored for bf16 {
    type Wide = f32;
    const LARGEST: f64 = bf16::MAX.to_f64_const();

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, block: [Self; N]) -> [f32; N] {
        map(block, |x| f32::from_bits(u32::from(x.to_bits()) << 16))
    }

    /// Uses integer arithmetic, since AVX-512's conversion instruction flushes subnormals.
    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, block: [f32; N]) -> [Self; N] {
        map(block, |x| Self::from_bits(shift_to_nearest_even(x.canonical().to_bits(), 16) as u16))
    }
}

impl Stored for f16 {
    type Wide = f32;
    const LARGEST: f64 = f16::MAX.to_f64_const();

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, block: [Self; N]) -> [f32; N] {
        isa.widen_f16(cast(block))
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, block: [f32; N]) -> [Self; N] {
        cast(isa.narrow_f16(map(block, f32::canonical)))
    }
}

/// The fraction bits that `f32` has beyond those of `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference between their exponents' biases, in the place of an `f32`'s exponent.
const REBIAS: u32 = (127 - 15) << 23;
const SMALLEST_NORMAL: f32 = 1.0 / 16384.0;
/// The `f32` values just above this are spaced like the subnormals of `f16`.
const SUBNORMAL_BASE: f32 = 0.5;

#[inline(always)]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    let sign = u32::from(bits) & 0x8000;
    let magnitude = u32::from(bits) & 0x7fff;
    let subnormal = f32::from_bits(SUBNORMAL_BASE.to_bits() | magnitude) - SUBNORMAL_BASE;
    let rebias = if magnitude < 0x7c00 { REBIAS } else { 2 * REBIAS };
    let normal = (magnitude << EXTRA_BITS).wrapping_add(rebias);
    f32::from_bits(sign << 16 | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
}

#[inline(always)]
pub(crate) fn narrow_f16(x: f32) -> u16 {
    // 65,536 converts to infinity, which all larger numbers must too.
    let magnitude = if x.abs() < 65536.0 { x.abs() } else { 65536.0 };
    let subnormal = (magnitude + SUBNORMAL_BASE).to_bits().wrapping_sub(SUBNORMAL_BASE.to_bits());
    let normal = shift_to_nearest_even(magnitude.to_bits().wrapping_sub(REBIAS), EXTRA_BITS);
    let bits = if magnitude < SMALLEST_NORMAL { subnormal } else { normal };
    let quiet = if x.is_nan() { 0x200 } else { 0 };
    (x.to_bits() >> 16 & 0x8000 | bits | quiet) as u16
}

#[inline(always)]
fn shift_to_nearest_even(bits: u32, by: u32) -> u32 {
    bits.wrapping_add((1 << (by - 1)) - 1).wrapping_add(bits >> by & 1) >> by
}
