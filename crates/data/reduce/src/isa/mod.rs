//! The instruction sets, and the choice among them.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::fold::{KernelFn, Stored, map};
use crate::op::Combine;
use crate::select::select;
use crate::transcode::TranscodeFn;
use crate::{Operands, Transcode, float16};
use allrail_types::{DType, Op};
use std::sync::LazyLock;

/// An instruction set. A value of the type is proof that the CPU has it.
pub(crate) trait Isa: Copy {
    /// [`fold`](crate::fold::fold), compiled for this set.
    ///
    /// # Safety
    ///
    /// As for `fold`, and the CPU must have the set.
    unsafe fn entry<T: Stored, O: Combine<T::Wide>>(
        dst: *mut u8,
        first: *const u8,
        rest: &[*const u8],
        bytes: usize,
        operands: &Operands,
    );

    /// [`Transcode::run`], compiled for this set.
    ///
    /// # Safety
    ///
    /// As for `run`, and the CPU must have the set.
    unsafe fn transcode(arguments: &Transcode<'_>);

    #[inline(always)]
    fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N] {
        map(block, float16::widen_f16)
    }

    /// Rounds to nearest even. The canonical NaN must stay canonical.
    #[inline(always)]
    fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N] {
        map(block, float16::narrow_f16)
    }
}

/// Defines [`Isa::entry`] and [`Isa::transcode`], with these target features.
macro_rules! entry {
    ($($features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn entry<T: $crate::fold::Stored, O: $crate::op::Combine<T::Wide>>(
            dst: *mut u8,
            first: *const u8,
            rest: &[*const u8],
            bytes: usize,
            operands: &$crate::Operands,
        ) {
            // SAFETY: the caller's promise.
            unsafe { $crate::fold::fold::<T, O>(Self(()), dst, first, rest, bytes, operands) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn transcode(arguments: &$crate::Transcode<'_>) {
            // SAFETY: the caller's promise.
            unsafe { arguments.run_with(Self(())) }
        }
    };
}
use entry;

/// The instructions that every CPU of the target has.
#[derive(Clone, Copy)]
struct Portable(());

impl Isa for Portable {
    entry!();
}

/// The run-time description of an [`Isa`].
pub(crate) struct InstructionSet {
    pub name: &'static str,
    pub detect: fn() -> bool,
    pub select: fn(DType, Op) -> Option<KernelFn>,
    pub transcode: TranscodeFn,
}

/// The instruction sets of this architecture, best first.
pub(crate) static SETS: &[InstructionSet] = &[
    #[cfg(target_arch = "x86_64")]
    x86::AVX512,
    #[cfg(target_arch = "x86_64")]
    x86::AVX2,
    #[cfg(target_arch = "aarch64")]
    neon::NEON,
    InstructionSet {
        name: "portable",
        detect: || true,
        select: select::<Portable>,
        transcode: Portable::transcode,
    },
];

#[inline]
pub(crate) fn best() -> &'static InstructionSet {
    static BEST: LazyLock<&InstructionSet> = LazyLock::new(|| {
        SETS.iter().find(|set| (set.detect)()).expect("the portable set runs anywhere")
    });
    &BEST
}

/// Converts a block with an instruction that takes `LANES` elements, padding a shorter block.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
#[inline(always)]
fn in_lanes<A: Copy + Default, B: Copy + Default, const N: usize, const LANES: usize>(
    block: [A; N],
    convert: impl Fn([A; LANES]) -> [B; LANES],
) -> [B; N] {
    let mut converted = [B::default(); N];
    for (from, to) in block.chunks(LANES).zip(converted.chunks_mut(LANES)) {
        let mut lanes = [A::default(); LANES];
        lanes[..from.len()].copy_from_slice(from);
        to.copy_from_slice(&convert(lanes)[..to.len()]);
    }
    converted
}
