//! Element types.

use std::fmt;

mod sealed {
    pub trait Sealed {}
}

/// A type that collectives can carry. Wrap any other plain type in [`Plain`].
///
/// The trait is sealed, because allrail relies on two things. An element has no padding. It only
/// ever receives bytes that another rank took from the same type.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The element type's tag, which must be the same on all ranks of a call.
    const DTYPE: DType;
}

/// The kind of number that a [`DType`] is. The values are DLPack's type codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberKind {
    /// A two's-complement integer.
    Signed = 0,
    /// An unsigned integer.
    Unsigned = 1,
    /// An IEEE 754 float.
    Float = 2,
    /// A bfloat16, which has the exponent range of `f32`.
    BFloat = 4,
    /// A pair of IEEE 754 floats.
    Complex = 5,
    /// A truth value in one byte.
    Bool = 6,
}

/// The table of element types. It calls the macro `$then` with any further arguments, followed by
/// the rows. Each row reads: variant = code on the wire, name, kind, Rust type.
#[macro_export]
macro_rules! element_types {
    ($then:ident $($arguments:tt)*) => {
        $then! { $($arguments)*
            Bool = 1, "bool", Bool, bool;
            U8 = 2, "u8", Unsigned, u8;
            I8 = 3, "i8", Signed, i8;
            U16 = 4, "u16", Unsigned, u16;
            I16 = 5, "i16", Signed, i16;
            U32 = 6, "u32", Unsigned, u32;
            I32 = 7, "i32", Signed, i32;
            U64 = 8, "u64", Unsigned, u64;
            I64 = 9, "i64", Signed, i64;
            F16 = 10, "f16", Float, $crate::f16;
            BF16 = 11, "bf16", BFloat, $crate::bf16;
            F32 = 12, "f32", Float, f32;
            F64 = 13, "f64", Float, f64;
            Complex64 = 14, "complex64", Complex, $crate::Complex<f32>;
            Complex128 = 15, "complex128", Complex, $crate::Complex<f64>;
        }
    };
}

macro_rules! define_dtype {
    ($($variant:ident = $code:literal, $name:literal, $kind:ident, $type:ty;)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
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

            /// The kind of number, or `None` for plain data.
            #[doc(hidden)]
            #[inline]
            pub const fn kind(self) -> Option<NumberKind> {
                match self {
                    $(Self::$variant => Some(NumberKind::$kind),)*
                    Self::Opaque(_) => None,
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

element_types!(define_dtype);

impl DType {
    /// Whether this is a real or complex float, whose sums round and so depend on their order.
    #[doc(hidden)]
    #[inline]
    pub const fn is_floating(self) -> bool {
        matches!(self.kind(), Some(NumberKind::Float | NumberKind::BFloat | NumberKind::Complex))
    }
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

    #[test]
    fn kind_and_size_identify_a_type() {
        let key = |dtype: &DType| (dtype.kind().unwrap() as u8, dtype.size());
        let keys = std::collections::BTreeSet::from_iter(DType::ALL.iter().map(key));
        assert_eq!(keys.len(), DType::ALL.len());
    }
}
