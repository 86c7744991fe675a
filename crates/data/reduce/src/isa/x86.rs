//! AVX-512, and AVX2 with F16C.

use super::{InstructionSet, Isa, entry, in_lanes};
use crate::select::select;
use bytemuck::cast;
use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::{
    _MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm512_cvtph_ps,
    _mm512_cvtps_ph,
};

pub(super) const AVX2: InstructionSet = InstructionSet {
    name: "avx2",
    detect: || has!("avx2") && has!("f16c"),
    select: select::<Avx2>,
    transcode: Avx2::transcode,
};

pub(super) const AVX512: InstructionSet = InstructionSet {
    name: "avx512",
    detect: || {
        (AVX2.detect)()
            && has!("fma")
            && has!("avx512f")
            && has!("avx512bw")
            && has!("avx512dq")
            && has!("avx512vl")
    },
    select: select::<Avx512>,
    transcode: Avx512::transcode,
};

#[derive(Clone, Copy)]
struct Avx2(());

impl Isa for Avx2 {
    entry!("avx2,f16c");

    #[inline(always)]
    fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N] {
        // SAFETY: `self` proves that the CPU has F16C.
        in_lanes(
            block,
            #[inline(always)]
            |x: [u16; 8]| cast(unsafe { _mm256_cvtph_ps(cast(x)) }),
        )
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N] {
        // SAFETY: `self` proves that the CPU has F16C.
        in_lanes(
            block,
            #[inline(always)]
            |x: [f32; 8]| cast(unsafe { _mm256_cvtps_ph::<NEAREST>(cast(x)) }),
        )
    }
}

#[derive(Clone, Copy)]
struct Avx512(());

impl Isa for Avx512 {
    entry!("avx512f,avx512bw,avx512dq,avx512vl");

    #[inline(always)]
    fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N] {
        if N < 16 {
            return Avx2(()).widen_f16(block);
        }
        // SAFETY: `self` proves that the CPU has AVX-512.
        in_lanes(
            block,
            #[inline(always)]
            |x: [u16; 16]| cast(unsafe { _mm512_cvtph_ps(cast(x)) }),
        )
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N] {
        if N < 16 {
            return Avx2(()).narrow_f16(block);
        }
        // SAFETY: `self` proves that the CPU has AVX-512.
        in_lanes(
            block,
            #[inline(always)]
            |x: [f32; 16]| cast(unsafe { _mm512_cvtps_ph::<NEAREST>(cast(x)) }),
        )
    }
}
