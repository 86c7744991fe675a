//! Arithmetic on integers and `bool`.

use crate::fold::{Stored, map};
use crate::isa::Isa;
use crate::mean::Divide;
use crate::op::combine;

/// A `bool` as it may arrive from another rank: any byte.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct BoolByte(u8);

impl Stored for BoolByte {
    type Wide = u8;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, block: [Self; N]) -> [u8; N] {
        map(block, |flag| flag.0.min(1))
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, block: [u8; N]) -> [Self; N] {
        map(block, Self)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            type Wide = Self;

            #[inline(always)]
            fn widen<const N: usize>(_: impl Isa, block: [Self; N]) -> [Self; N] {
                block
            }

            #[inline(always)]
            fn narrow<const N: usize>(_: impl Isa, block: [Self; N]) -> [Self; N] {
                block
            }
        }

        combine!($type, |a, b| {
            Sum => a.wrapping_add(b),
            Product => a.wrapping_mul(b),
            Min => if a < b { a } else { b },
            Max => if a > b { a } else { b },
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
        });
    )*};
}
integers!(u8, i8, u16, i16, u32, i32, u64, i64);

/// Vector units have no integer division, so this divides floats. A float with more digits than the
/// dividend never rounds the quotient up to the next integer, so truncating gives the exact result.
macro_rules! divide_as_float {
    ($float:ty: $($type:ty),*) => {$(
        impl Divide for $type {
            #[inline(always)]
            fn divide(self, divisor: u32) -> Self {
                let quotient = self as $float / divisor as $float;
                // SAFETY: the divisor is 2 or more, so the quotient is finite and fits.
                unsafe { quotient.to_int_unchecked::<i32>() as Self }
            }
        }
    )*};
}
divide_as_float!(f32: u8, i8, u16, i16);
divide_as_float!(f64: u32, i32);

impl Divide for u64 {
    /// Long division in two digits, of 52 and 12 bits. Only the estimates of the quotient's digits
    /// are rounded: remainders are integers below 2⁵³, so the result is exact.
    #[inline(always)]
    fn divide(self, divisor: u32) -> Self {
        // Floats near these constants lie 1 apart. So adding one of them rounds to an integer,
        // which the low bits then hold. AVX2 has no other conversion for 64-bit integers.
        const UNSIGNED: f64 = (1u64 << 52) as f64;
        const SIGNED: f64 = (3u64 << 51) as f64;
        let float = |digit: u64| f64::from_bits(UNSIGNED.to_bits() | digit) - UNSIGNED;
        let divisor = f64::from(divisor);
        // The digit may be one off, which leaves the remainder negative or large.
        let step = |dividend: f64, bias: f64| {
            let biased = dividend * divisor.recip() + bias;
            (biased.to_bits().wrapping_sub(bias.to_bits()), dividend - (biased - bias) * divisor)
        };
        let (high, remainder) = step(float(self >> 12), UNSIGNED);
        let (low, remainder) = step(remainder * 4096.0 + float(self & 0xfff), SIGNED);
        // `low` is rounded to nearest, so it is right or one too large.
        (high << 12).wrapping_add(low).wrapping_sub(u64::from(remainder < 0.0))
    }
}

impl Divide for i64 {
    #[inline(always)]
    fn divide(self, divisor: u32) -> Self {
        let sign = self >> 63;
        let magnitude = self.unsigned_abs().divide(divisor).cast_signed();
        (magnitude ^ sign).wrapping_sub(sign)
    }
}
