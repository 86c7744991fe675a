//! Arithmetic on real and complex floats.

use crate::fold::{Stored, map};
use crate::isa::Isa;
use crate::op::combine;
use allrail_types::Complex;

/// A float that has one canonical NaN.
pub(crate) trait Canonical {
    /// Replaces any NaN with the positive quiet one: CPUs differ in which they produce.
    fn canonical(self) -> Self;
}

macro_rules! float {
    ($type:ty, $nan:literal) => {
        impl Canonical for $type {
            #[inline(always)]
            fn canonical(self) -> Self {
                // Select between integers, because the compiler may replace one NaN with another.
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }

        impl Canonical for Complex<$type> {
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::new(self.re.canonical(), self.im.canonical())
            }
        }

        combine!($type, |a, b| {
            Sum => a + b,
            Product => a * b,
            // `one` and `other` differ only for zeros and NaN. Their bitwise or is then -0, or a NaN.
            Min => {
                let one = if a < b { a } else { b };
                let other = if b < a { b } else { a };
                <$type>::from_bits(one.to_bits() | other.to_bits())
            },
            // As for `Min`, but the sign bit is their bitwise and.
            Max => {
                let one = if a > b { a } else { b };
                let other = if b > a { b } else { a };
                let one = one.to_bits();
                let other = other.to_bits();
                let sign = <$type>::to_bits(-0.0);
                <$type>::from_bits((one | other) ^ ((one ^ other) & sign))
            },
        });

        combine!(Complex<$type>, |a, b| {
            Product => Complex::new(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re),
        });
    };
}
float!(f32, 0x7fc0_0000);
float!(f64, 0x7ff8_0000_0000_0000);

impl<T: Canonical + Copy + Default> Stored for T {
    type Wide = Self;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, block: [Self; N]) -> [Self; N] {
        block
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, block: [Self; N]) -> [Self; N] {
        map(block, T::canonical)
    }
}
