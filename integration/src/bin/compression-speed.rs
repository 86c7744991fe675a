//! Times the kernel of compressed calls on one core, in GB of `f32` a second.
#![allow(unsafe_code)]

use allrail_reduce::{Format, Source, Transcode};
use std::ptr::NonNull;
use std::time::Instant;

/// The values in one piece, which one run of the kernel handles.
const PIECE: usize = 60 << 10;
const TOTAL: usize = 1 << 28;
const AIM: f64 = 4.0;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Compress,
    CompressWithFeedback,
    Decompress,
    /// An owner adds its own values and two hosts' compressed ones, and compresses the sum.
    Add,
}

/// The median rate over a tensor of this many `pieces`.
fn rate(step: Step, format: Format, pieces: usize) -> f64 {
    let mut tensor = Vec::from_iter((0..pieces * PIECE).map(|_| fastrand::f32() - 0.5));
    let mut residual = vec![0f32; tensor.len()];
    let mut compressed = [(); 3].map(|()| vec![0u8; format.bytes(PIECE)]);
    let compressed = compressed.each_mut().map(|bytes| bytes.as_mut_ptr());
    let mut run = |step, piece: usize, into: usize| {
        let values = tensor[piece * PIECE..].as_mut_ptr().cast::<u8>();
        let sources = [(values, Format::F32), (compressed[0], format), (compressed[1], format)]
            .map(|(start, format)| Source { start, format, inputs: 1 });
        let (sources, into, format) = match step {
            Step::Decompress => (&sources[1..2], values, Format::F32),
            Step::Add => (&sources[..], compressed[into], format),
            _ => (&sources[..1], compressed[into], format),
        };
        let residual = NonNull::new(residual[piece * PIECE..].as_mut_ptr())
            .filter(|_| step == Step::CompressWithFeedback);
        // SAFETY: every buffer has a piece in its format, and the result is none of the sources.
        unsafe { Transcode { sources, into, format, count: PIECE, is_mean: true, residual }.run() };
    };
    (0..2).for_each(|into| run(Step::Compress, 0, into));
    let mut rates = [(); 5].map(|()| {
        let start = Instant::now();
        (0..TOTAL / PIECE).for_each(|piece| run(step, piece % pieces, 2));
        (4 * TOTAL) as f64 / start.elapsed().as_secs_f64() / 1e9
    });
    rates.sort_by(f64::total_cmp);
    rates[2]
}

fn main() -> std::process::ExitCode {
    println!("GB/s with {}, in the cache and on 240 MiB:\n", allrail_reduce::instruction_set());
    println!("| step | bf16 | int8 |\n|---|---:|---:|");
    let mut slowest = f64::MAX;
    for (name, step) in [
        ("compress", Step::Compress),
        ("compress, with error feedback", Step::CompressWithFeedback),
        ("add three hosts' values, and compress", Step::Add),
        ("decompress", Step::Decompress),
    ] {
        let [bf16, int8] = [Format::Bf16, Format::Int8].map(|format| {
            let [cached, large] = [1, 1024].map(|pieces| rate(step, format, pieces));
            slowest = slowest.min(cached).min(large);
            format!("{cached:.1} and {large:.1}")
        });
        println!("| {name} | {bf16} | {int8} |");
    }
    u8::from(slowest < AIM).into()
}
