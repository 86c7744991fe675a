//! Element types.

use half::{bf16, f16};
use num_complex::Complex;
use std::fmt;

mod sealed {
    pub trait Sealed {}
}

/// A type that collectives can carry. Wrap any other plain type in [`Plain`].
///
/// The trait is sealed: an element has no padding, and only ever receives bytes that another
/// rank took from the same type.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The tag that ranks compare.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $type:ty;)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
            /// Plain data of this many bytes, which has no built-in arithmetic.
            Opaque(u16),
        }

        impl DType {
            /// Every type that has arithmetic.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Bytes per element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                    Self::Opaque(bytes) => bytes as usize,
                }
            }

            #[doc(hidden)]
            #[inline]
            pub const fn code(self) -> u32 {
                match self {
                    $(Self::$variant => $code,)*
                    Self::Opaque(bytes) => (bytes as u32) << 8,
                }
            }

            #[doc(hidden)]
            pub fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ if code & 0xff == 0 => u16::try_from(code >> 8).ok().map(Self::Opaque),
                    _ => None,
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => f.pad($name),)*
                    Self::Opaque(bytes) => write!(f, "{bytes}-byte plain data"),
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

dtypes! {
    Bool = 1, "bool", bool;
    U8 = 2, "u8", u8;
    I8 = 3, "i8", i8;
    U16 = 4, "u16", u16;
    I16 = 5, "i16", i16;
    U32 = 6, "u32", u32;
    I32 = 7, "i32", i32;
    U64 = 8, "u64", u64;
    I64 = 9, "i64", i64;
    F16 = 10, "f16", f16;
    BF16 = 11, "bf16", bf16;
    F32 = 12, "f32", f32;
    F64 = 13, "f64", f64;
    Complex64 = 14, "complex64", Complex<f32>;
    Complex128 = 15, "complex128", Complex<f64>;
}

/// Makes an [`Element`] of any plain type of 1 to 4,096 bytes, such as an FP8 number or a struct.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::TransparentWrapper)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

impl<T: bytemuck::Pod> Plain<T> {
    /// Views a slice as elements, without copying.
    pub fn slice(values: &[T]) -> &[Self] {
        bytemuck::TransparentWrapper::wrap_slice(values)
    }

    /// Views a mutable slice as elements, without copying.
    pub fn slice_mut(values: &mut [T]) -> &mut [Self] {
        bytemuck::TransparentWrapper::wrap_slice_mut(values)
    }
}

impl<T: bytemuck::Pod> sealed::Sealed for Plain<T> {}

impl<T: bytemuck::Pod + Send + Sync> Element for Plain<T> {
    const DTYPE: DType = {
        assert!(size_of::<T>() >= 1 && size_of::<T>() <= 4096, "an element has 1 to 4,096 bytes");
        DType::Opaque(size_of::<T>() as u16)
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_round_trip() {
        for &dtype in DType::ALL.iter().chain(&[Plain::<[u8; 3]>::DTYPE]) {
            assert_eq!(DType::from_code(dtype.code()), Some(dtype));
        }
        assert_eq!(DType::from_code(200), None);
    }
}
