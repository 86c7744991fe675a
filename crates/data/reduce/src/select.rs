//! Which types have which ops.

use crate::fold::KernelFn;
use crate::integer::BoolByte;
use crate::isa::Isa;
use crate::op::{And, Max, Mean, Min, Or, Product, Sum, Xor};
use allrail_types::{Complex, DType, Op, bf16, f16};

/// The kernel of instruction set `I`, if the type has the op.
pub(crate) fn select<I: Isa>(dtype: DType, op: Op) -> Option<KernelFn> {
    macro_rules! ops {
        ($($type:ty: $($op:ident)*);*) => {
            match op {
                $($(Op::$op => Some(I::entry::<$type, $op>),)*)*
                _ => None,
            }
        };
    }
    // Where the sign makes no difference, both types share one kernel.
    macro_rules! integer {
        ($type:ty, $unsigned:ty) => {
            ops!($type: Mean Min Max; $unsigned: Sum Product And Or Xor)
        };
    }
    match dtype {
        DType::Bool => match op {
            Op::Sum | Op::Max | Op::Or => Some(I::entry::<BoolByte, Or>),
            Op::Product | Op::Min | Op::And => Some(I::entry::<BoolByte, And>),
            Op::Xor => Some(I::entry::<BoolByte, Xor>),
            _ => None,
        },
        DType::U8 => integer!(u8, u8),
        DType::I8 => integer!(i8, u8),
        DType::U16 => integer!(u16, u16),
        DType::I16 => integer!(i16, u16),
        DType::U32 => integer!(u32, u32),
        DType::I32 => integer!(i32, u32),
        DType::U64 => integer!(u64, u64),
        DType::I64 => integer!(i64, u64),
        DType::F16 => ops!(f16: Sum Mean Product Min Max),
        DType::BF16 => ops!(bf16: Sum Mean Product Min Max),
        DType::F32 => ops!(f32: Sum Mean Product Min Max),
        DType::F64 => ops!(f64: Sum Mean Product Min Max),
        DType::Complex64 => ops!(f32: Sum Mean; Complex<f32>: Product),
        DType::Complex128 => ops!(f64: Sum Mean; Complex<f64>: Product),
        _ => None,
    }
}
