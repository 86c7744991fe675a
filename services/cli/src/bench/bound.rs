//! Checks a compressed call's results against the error bound that the manual states.

use super::values::{PERIOD, TestData, Value};
use allrail::{Compression, Op};
use allrail_types::Operation;

/// How far the results of one call may be off.
pub struct ErrorBound {
    /// How many values share a bound.
    chunk: usize,
    /// By the index in the inputs' period at which a chunk begins.
    errors: Vec<f64>,
}

impl ErrorBound {
    pub fn new<T: Value>(
        data: &TestData,
        compression: Compression,
        operation: Operation,
        op: Op,
    ) -> Self {
        let chunk = if compression == Compression::Int8 { Compression::CHUNK } else { 1 };
        let mut divisor = if operation == Operation::AllReduce { 125.0 } else { 250.0 };
        if op == Op::Mean {
            divisor *= data.ranks as f64;
        }
        let mut errors = vec![0.0; PERIOD];
        for rank in 0..data.ranks {
            let input = data.input::<T>(rank).repeat(2);
            let magnitudes = Vec::from_iter(input.into_iter().map(|value| value.widen().abs()));
            for (error, magnitudes) in errors.iter_mut().zip(magnitudes.windows(chunk)) {
                *error += magnitudes.iter().copied().fold(0.0, f64::max) / divisor;
            }
        }
        Self { chunk, errors }
    }

    /// Counts the elements of `buffer` that are too far from the repeated `period`, read from
    /// `offset` on.
    pub fn count_wrong<T: Value>(&self, buffer: &[T], period: &[T], offset: usize) -> u64 {
        let is_right = |(index, got): (usize, &T)| {
            let want = period[(offset + index) % PERIOD].widen();
            let error = self.errors[(offset + index - index % self.chunk) % PERIOD];
            // Both values have also been rounded to their type.
            (got.widen() - want).abs() <= error + 2.0 * want.abs() / T::EXACT as f64
        };
        buffer.iter().enumerate().filter(|&element| !is_right(element)).count() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_just_beyond_the_bound_and_poison_count_as_wrong() {
        let data = TestData { ranks: 3, call: 1 };
        let sums = data.reduced::<f32>(Op::Sum);
        let wrong = |compression, change: &dyn Fn(f32) -> f32| {
            let buffer = Vec::from_iter(sums.iter().copied().map(change));
            let bound = ErrorBound::new::<f32>(&data, compression, Operation::AllReduce, Op::Sum);
            bound.count_wrong(&buffer, &sums, 0) as usize
        };
        assert_eq!(wrong(Compression::Bf16, &|sum| sum * 1.0079), 0);
        assert_eq!(wrong(Compression::Bf16, &|sum| sum * 1.0081), PERIOD);
        let largest = f32::EXACT as f32;
        assert_eq!(wrong(Compression::Int8, &|sum| sum + largest / 150.0), 0);
        assert_eq!(wrong(Compression::Int8, &|sum| sum + largest / 124.0), PERIOD);
        assert_eq!(wrong(Compression::Int8, &|_| f32::POISON), PERIOD);
    }
}
