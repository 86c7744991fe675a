//! Keeps a thread's floating-point mode out of the results.
//!
//! A program may flush subnormals to zero or change the rounding on its own threads, as
//! `torch.set_flush_denormal` does, and any of those threads may reduce a piece.

use std::arch::asm;

/// Runs `work` with rounding to nearest and with subnormals, and then restores the thread's mode.
///
/// `work` must do its arithmetic behind a call that is not inlined, such as one through a pointer. The compiler
/// could otherwise move it past the change of mode.
#[inline(always)]
pub fn in_default_float_mode<T>(work: impl FnOnce() -> T) -> T {
    let mode = read();
    let _restore = (mode & MODE_BITS != DEFAULT).then(|| {
        write(mode & !MODE_BITS | DEFAULT);
        Restore(mode)
    });
    work()
}

struct Restore(u64);

impl Drop for Restore {
    fn drop(&mut self) {
        write(self.0);
    }
}

/// All bits of MXCSR except the flags that record exceptions. By default only the exception masks are set.
#[cfg(target_arch = "x86_64")]
const MODE_BITS: u64 = 0xffc0;
#[cfg(target_arch = "x86_64")]
const DEFAULT: u64 = 0x1f80;

/// All of FPCR.
#[cfg(not(target_arch = "x86_64"))]
const MODE_BITS: u64 = u64::MAX;
#[cfg(not(target_arch = "x86_64"))]
const DEFAULT: u64 = 0;

#[inline(always)]
fn read() -> u64 {
    let mut mode = 0u64;
    // SAFETY: each stores the register in `mode`, and does nothing else.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", inout(reg) mode, options(nostack, preserves_flags));
    }
    mode
}

#[cold]
fn write(mode: u64) {
    // SAFETY: the mode is the one that Rust assumes, or the one that the thread had before.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kernel, Operands};
    use allrail_types::{DType, Op};

    #[test]
    fn a_thread_that_flushes_subnormals_and_rounds_to_zero_gets_the_usual_bits_and_keeps_its_mode()
    {
        let odd = if cfg!(target_arch = "x86_64") { 0xffc0 } else { 0x1c0_0000 };
        let mut sums = [1e-40f32, 1.0];
        let other = [1e-40f32, 0.75 * f32::EPSILON];
        let into = sums.as_mut_ptr().cast::<u8>();
        let kernel = Kernel::new(DType::F32, Op::Sum);
        let restore = Restore(read());
        write(odd);
        // SAFETY: both arrays hold two `f32`.
        unsafe {
            kernel.unwrap().apply(into, &[into, other.as_ptr().cast()], 8, &Operands::all_inputs(2))
        };
        let mode = read() & MODE_BITS;
        drop(restore);
        let expected = [2 * 1e-40f32.to_bits(), 1f32.to_bits() + 1];
        assert_eq!((sums.map(f32::to_bits), mode), (expected, odd));
    }
}
