//! The formats' errors and special values, and equal bits in every instruction set.

use super::*;
use crate::isa::SETS;
use allrail_types::{bf16, mix};

const FORMATS: [Format; 5] = [Format::F16, Format::Bf16, Format::F32, Format::F64, Format::Int8];
const GUARD: u8 = 0xa5;

/// A buffer that is misaligned, and has a guard byte at each end.
#[derive(Clone, Debug, PartialEq)]
struct Buffer {
    format: Format,
    count: usize,
    bytes: Vec<u8>,
}

impl Buffer {
    fn new(format: Format, count: usize) -> Self {
        Self { format, count, bytes: vec![GUARD; format.bytes(count) + 2] }
    }

    fn of(values: &[f32]) -> Self {
        let mut buffer = Self::new(Format::F32, values.len());
        buffer.bytes[1..][..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        buffer
    }

    fn to(&self, format: Format) -> Self {
        add(&[(self, 1)], format, false, None)
    }

    fn values(&self) -> Vec<f32> {
        let bytes = self.to(Format::F32).bytes;
        bytes[1..].chunks_exact(4).map(bytemuck::pod_read_unaligned).collect()
    }
}

/// Runs the kernel in every instruction set that this CPU has, and checks that all agree.
fn add(
    sources: &[(&Buffer, u32)],
    format: Format,
    is_mean: bool,
    residual: Option<&mut Vec<f32>>,
) -> Buffer {
    let count = sources[0].0.count;
    let sources = Vec::from_iter(sources.iter().map(|&(buffer, inputs)| Source {
        start: buffer.bytes[1..].as_ptr(),
        format: buffer.format,
        inputs,
    }));
    let run = |transcode: TranscodeFn| {
        let mut sum = Buffer::new(format, count);
        let mut errors = residual.as_deref().cloned();
        let into = sum.bytes[1..].as_mut_ptr();
        let residual = errors.as_mut().and_then(|errors| NonNull::new(errors.as_mut_ptr()));
        // SAFETY: the CPU has the set, and all buffers have `count` values.
        unsafe {
            transcode(&Transcode { sources: &sources, into, format, count, is_mean, residual })
        };
        assert_eq!([sum.bytes[0], sum.bytes[sum.bytes.len() - 1]], [GUARD; 2]);
        (sum, errors)
    };
    let sets = SETS.iter().filter(|set| (set.detect)());
    let mut results = Vec::from_iter(sets.map(|set| run(set.transcode)));
    let (sum, errors) = results.pop().unwrap();
    assert!(results.iter().all(|other| other.0 == sum && other.1 == errors));
    residual.into_iter().zip(errors).for_each(|(residual, errors)| *residual = errors);
    sum
}

fn noise(seed: u64, count: usize, magnitude: f32) -> Vec<f32> {
    let value = |index| mix(seed, index) as i32 as f32 / i32::MAX as f32 * magnitude;
    (0..count as u64).map(value).collect()
}

#[test]
fn one_compression_is_within_half_a_step_at_every_length_and_magnitude() {
    let magnitudes = [0.0, 1e-44, 1e-39, 1e-37, 1e-10, 1.0, 3e5, f32::MAX];
    for (count, magnitude) in (0..200).flat_map(|count| magnitudes.map(|size| (count, size))) {
        let values = noise(count as u64, count, magnitude);
        let [int8, bf16] =
            [Format::Int8, Format::Bf16].map(|to| Buffer::of(&values).to(to).values());
        for (chunk, got) in values.chunks(CHUNK).zip(int8.chunks(CHUNK)) {
            let largest = chunk.iter().fold(0f32, |largest, value| largest.max(value.abs()));
            for (value, got) in chunk.iter().zip(got) {
                assert!((value - got).abs() <= largest / 251.9 + 1e-45, "{value} became {got}");
                assert!(value.abs() < largest || value == got);
            }
        }
        for (value, got) in values.into_iter().zip(bf16) {
            let limit = bf16::MAX.to_f32();
            assert_eq!(got, bf16::from_f32(value).to_f32().clamp(-limit, limit));
        }
    }
}

#[test]
fn infinities_and_nan_keep_their_places_and_spare_their_neighbours() {
    let mut finite = noise(1, 150, 2.0);
    let places = [0, 63, 70, 149];
    let specials = [f32::INFINITY, f32::NAN, f32::NEG_INFINITY, -f32::NAN];
    places.into_iter().for_each(|at| finite[at] = 0.0);
    let mut values = finite.clone();
    places.into_iter().zip(specials).for_each(|(at, special)| values[at] = special);
    for format in FORMATS {
        let mut expected = Buffer::of(&finite).to(format).values();
        places.into_iter().zip(specials).for_each(|(at, special)| expected[at] = special);
        let mut residual = vec![0.0; values.len()];
        let got = add(&[(&Buffer::of(&values), 1)], format, false, Some(&mut residual));
        assert_eq!(format!("{:?}", got.values()), format!("{expected:?}"));
        assert!(residual.iter().all(|error| error.abs() < 0.01));
    }
}

#[test]
fn sums_and_means_of_mixed_formats_are_made_in_f32() {
    let buffers = [0, 1, 2, 3, 4].map(|at| Buffer::of(&noise(at as u64, 131, 9.0)).to(FORMATS[at]));
    let inputs = [1, 3, 2, 1, 4];
    let sources = Vec::from_iter(buffers.iter().zip(inputs));
    let values = buffers.each_ref().map(Buffer::values);
    // A partial mean is held divided by its number of inputs, rounded up to a power of two.
    for (is_mean, weights, divisor) in
        [(false, [1.0; 5], 1.0), (true, [1.0, 4.0, 2.0, 1.0, 4.0], 11.0)]
    {
        let total =
            |at: usize| values.iter().zip(weights).map(|(own, by)| own[at] * by).sum::<f32>();
        let expected = Buffer::of(&Vec::from_iter((0..131).map(|at| total(at) / divisor)));
        for format in FORMATS {
            assert_eq!(add(&sources, format, is_mean, None), expected.to(format));
        }
    }
}

#[test]
fn a_mean_of_the_largest_values_does_not_overflow() {
    let largest = Buffer::of(&[f32::MAX, f32::MIN]).to(Format::Int8);
    for ranks in 2..1030 {
        let means = add(&vec![(&largest, 1); ranks], Format::F32, true, None).values();
        assert!(
            means.iter().all(|mean| (0.9999..=1.0).contains(&(mean.abs() / f32::MAX))),
            "{ranks}"
        );
    }
}

#[test]
fn with_a_residual_errors_do_not_add_up_and_zeros_stay_zero() {
    let mut values = noise(7, 100, 1e-3);
    values[0] = 1.0;
    for format in [Format::Int8, Format::Bf16] {
        let mut residual = vec![0.0; values.len()];
        let mut totals = vec![0f64; values.len()];
        for _ in 0..1000 {
            let sent = add(&[(&Buffer::of(&values), 1)], format, false, Some(&mut residual));
            let idle = add(&[(&Buffer::of(&[0.0; 100]), 1)], format, false, Some(&mut residual));
            assert_eq!(idle.values(), [0.0; 100]);
            totals
                .iter_mut()
                .zip(sent.values())
                .for_each(|(total, sent)| *total += f64::from(sent));
        }
        for ((total, value), left) in totals.into_iter().zip(&values).zip(residual) {
            assert!((total + f64::from(left) - 1000.0 * f64::from(*value)).abs() < 1e-6);
            assert!(left.abs() < 0.004);
        }
    }
}

#[test]
fn any_bytes_from_a_peer_decode_alike_in_every_instruction_set() {
    for format in FORMATS {
        let mut junk = Buffer::new(format, 10_001);
        (0..).zip(&mut junk.bytes).for_each(|(at, byte)| *byte = mix(3, at) as u8);
        for into in FORMATS {
            assert_eq!(add(&[(&junk, 1), (&junk, 1)], into, true, None).values().len(), 10_001);
        }
    }
}
