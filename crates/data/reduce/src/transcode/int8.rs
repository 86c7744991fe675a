//! The `int8` format.
//!
//! A chunk begins with its scale, an `f32` that is its largest finite magnitude. One signed byte for
//! each value follows, in which 126 stands for the scale. The three codes beyond ±126 are the
//! infinities and NaN, so these do not harm their neighbours. A negative scale marks a chunk that
//! has any of them.

use super::{CHUNK, Chunk};
use crate::fold::map;

const STEPS: f32 = 126.0;
const INFINITY: i8 = 127;
const NEG_INFINITY: i8 = -127;
const NAN: i8 = -128;
const SIGN: u32 = 1 << 31;

/// Adding this to a small number rounds that to an integer, which is then in the sum's low bits.
const ROUNDER: f32 = (3 << 22) as f32;

// So a chunk's largest value keeps all its bits.
const _: () = assert!(STEPS * STEPS.recip() == 1.0);

/// Returns the bits of the scale, and the codes.
#[inline(always)]
pub fn encode(values: Chunk) -> (u32, [i8; CHUNK]) {
    let scale = largest_magnitude(values);
    if scale < f32::INFINITY.to_bits() {
        (scale, quantise(values, scale))
    } else {
        encode_non_finite(values)
    }
}

#[inline(always)]
pub fn decode(scale: u32, codes: [i8; CHUNK]) -> Chunk {
    if scale & SIGN == 0 {
        map(codes, |code| dequantise(code, scale))
    } else {
        decode_non_finite(scale & !SIGN, codes)
    }
}

/// The bits of magnitudes are in the same order as their values, with NaN last.
#[inline(always)]
fn largest_magnitude(values: Chunk) -> u32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.to_bits() & !SIGN);
    }
    largest
}

#[inline(always)]
fn quantise(values: Chunk, scale: u32) -> [i8; CHUNK] {
    // A tiny scale has no finite reciprocal, so this divides. A chunk of zeros may take any divisor.
    let divisor = f32::from_bits(scale.max(1));
    map(values, |value| (value / divisor * STEPS + ROUNDER).to_bits() as i8)
}

#[inline(always)]
fn dequantise(code: i8, scale: u32) -> f32 {
    f32::from(code) * STEPS.recip() * f32::from_bits(scale)
}

#[cold]
fn encode_non_finite(values: Chunk) -> (u32, [i8; CHUNK]) {
    let scale = largest_magnitude(values.map(|value| if value.is_finite() { value } else { 0.0 }));
    let mut codes = quantise(values, scale);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = match value {
            f32::INFINITY => INFINITY,
            f32::NEG_INFINITY => NEG_INFINITY,
            _ if value.is_nan() => NAN,
            _ => *code,
        };
    }
    (scale | SIGN, codes)
}

#[cold]
fn decode_non_finite(scale: u32, codes: [i8; CHUNK]) -> Chunk {
    codes.map(|code| match code {
        INFINITY => f32::INFINITY,
        NEG_INFINITY => f32::NEG_INFINITY,
        NAN => f32::NAN,
        _ => dequantise(code, scale),
    })
}
