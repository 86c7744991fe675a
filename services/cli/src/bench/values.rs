//! Inputs whose results are known exactly, whatever the order of reduction.

use allrail::{DType, Element, Op, bf16, f16};

pub const DTYPES: &[DType] =
    &[DType::F16, DType::BF16, DType::F32, DType::F64, DType::I32, DType::I64];
pub const OPS: &[Op] = &[Op::Sum, Op::Mean, Op::Min, Op::Max];

/// Inputs repeat after this many elements. It is prime, so that a misplaced piece does not match.
pub const PERIOD: usize = 8191;

/// An element type for which the benchmark can generate inputs and predict results.
pub trait Value: Element + PartialEq {
    /// The type represents all whole numbers up to this one exactly.
    const EXACT: i64;
    /// A value that no correct call produces.
    const POISON: Self;

    /// `total / divisor`, rounded as a mean is.
    fn ratio(total: i64, divisor: i64) -> Self;

    fn widen(self) -> f64;
}

macro_rules! value {
    ($($type:ty: $exact:expr, $poison:expr, $ratio:expr, $widen:expr;)*) => {$(
        impl Value for $type {
            const EXACT: i64 = $exact;
            const POISON: Self = $poison;

            fn ratio(total: i64, divisor: i64) -> Self {
                let ratio: fn(i64, i64) -> Self = $ratio;
                ratio(total, divisor)
            }

            fn widen(self) -> f64 {
                let widen: fn(Self) -> f64 = $widen;
                widen(self)
            }
        }
    )*};
}

value! {
    f16: 1 << 11, f16::NAN, |total, divisor| f16::from_f32(f32::ratio(total, divisor)), f64::from;
    bf16: 1 << 8, bf16::NAN, |total, divisor| bf16::from_f32(f32::ratio(total, divisor)), f64::from;
    f32: 1 << 24, f32::NAN, |total, divisor| total as f32 / divisor as f32, f64::from;
    f64: 1 << 40, f64::NAN, |total, divisor| total as f64 / divisor as f64, f64::from;
    i32: 1 << 30, -1, |total, divisor| (total / divisor) as i32, f64::from;
    i64: 1 << 40, -1, |total, divisor| total / divisor, |value| value as f64;
}

/// Generates one period of the inputs and of the expected results, for the call numbered `call`.
pub struct TestData {
    pub ranks: usize,
    pub call: u64,
}

impl TestData {
    /// One input element. It depends on the rank, the index and the call, and is small enough for
    /// every sum to be exact.
    fn number<T: Value>(&self, rank: usize, index: usize) -> i64 {
        let hash = allrail_types::mix(allrail_types::mix(self.call, rank as u64), index as u64);
        match T::EXACT / self.ranks as i64 {
            // With more ranks than `EXACT`, only some ranks contribute to each element.
            0 => i64::from((rank + index) % self.ranks < T::EXACT as usize) * (hash & 1) as i64,
            most => (hash % (most as u64 + 1)) as i64,
        }
    }

    pub fn input<T: Value>(&self, rank: usize) -> Vec<T> {
        (0..PERIOD).map(|index| T::ratio(self.number::<T>(rank, index), 1)).collect()
    }

    pub fn reduced<T: Value>(&self, op: Op) -> Vec<T> {
        let result = |index| {
            let numbers = (0..self.ranks).map(|rank| self.number::<T>(rank, index));
            match op {
                Op::Min => T::ratio(numbers.min().unwrap_or(0), 1),
                Op::Max => T::ratio(numbers.max().unwrap_or(0), 1),
                Op::Mean => T::ratio(numbers.sum(), self.ranks as i64),
                _ => T::ratio(numbers.sum(), 1),
            }
        };
        (0..PERIOD).map(result).collect()
    }
}

pub fn fill<T: Value>(buffer: &mut [T], period: &[T]) {
    buffer.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

/// Counts the elements of `buffer` that differ from the repeated `period`, read from `offset` on.
pub fn count_wrong<T: Value>(buffer: &[T], period: &[T], offset: usize) -> u64 {
    let expected = period.iter().cycle().skip(offset % PERIOD);
    buffer.iter().zip(expected).filter(|(got, want)| got != want).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poison_stale_results_and_one_bad_element_all_count_as_wrong() {
        let count = 3 * PERIOD;
        let result = |call| TestData { ranks: 4, call }.reduced::<f32>(Op::Sum);
        let mut buffer = vec![f32::POISON; count];
        assert_eq!(count_wrong(&buffer, &result(1), 0), count as u64);
        fill(&mut buffer, &result(1));
        assert_eq!(count_wrong(&buffer, &result(1), 0), 0);
        assert!(count_wrong(&buffer, &result(2), 0) > count as u64 * 99 / 100);
        buffer[2 * PERIOD + 5] += 1.0;
        assert_eq!(count_wrong(&buffer, &result(1), 0), 1);
    }
}
