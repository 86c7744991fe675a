//! NEON.

use super::{InstructionSet, Isa, entry, in_lanes};
use crate::select::select;
use bytemuck::cast;
use std::arch::aarch64::{vcvt_f16_f32, vcvt_f32_f16, vreinterpret_f16_u16, vreinterpret_u16_f16};
use std::arch::is_aarch64_feature_detected as has;

pub(super) const NEON: InstructionSet = InstructionSet {
    name: "neon",
    detect: || has!("neon"),
    select: select::<Neon>,
    transcode: Neon::transcode,
};

#[derive(Clone, Copy)]
struct Neon(());

impl Isa for Neon {
    entry!("neon");

    #[inline(always)]
    fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N] {
        // SAFETY: `self` proves that the CPU has NEON.
        in_lanes(block, |x: [u16; 4]| cast(unsafe { vcvt_f32_f16(vreinterpret_f16_u16(cast(x))) }))
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N] {
        // SAFETY: `self` proves that the CPU has NEON.
        in_lanes(block, |x: [f32; 4]| cast(unsafe { vreinterpret_u16_f16(vcvt_f16_f32(cast(x))) }))
    }
}
