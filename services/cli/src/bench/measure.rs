//! Checks and times one size.

use super::arguments::Arguments;
use super::bound::ErrorBound;
use super::calls::Caller;
use super::case::{Case, OutputPart};
use super::storage::Storage;
use super::values::{TestData, Value, count_wrong, fill};
use allrail::unstable::{Usage, usage};
use allrail::{Communicator, Compression, Group, Op, Result, Tensor};
use allrail_types::Operation;
use std::time::{Duration, Instant};

/// The number of checked calls before the timed calls, and again after them.
const CHECKS: u64 = 2;
const WARM_UP: Duration = Duration::from_millis(40);
const TIMED: Duration = Duration::from_millis(250);
const MIN_ITERATIONS: u64 = 5;
const MAX_SAMPLES: u64 = 100_000;

/// The result for one size.
pub struct Row {
    pub bytes: usize,
    pub iterations: u64,
    /// The mean time of a call on the slowest rank.
    pub seconds: f64,
    /// The highest of the ranks' 99th percentiles, if `--tail` is given.
    pub tail_seconds: Option<f64>,
    /// The number of wrong elements, summed over all ranks.
    pub wrong: u64,
    /// The rails' counters for the timed calls, summed over all ranks.
    pub usage: Usage,
}

struct Bench<'a, T> {
    caller: Caller<'a, T>,
    case: Case,
    /// Whether the input goes into the output buffer.
    in_place: bool,
}

pub fn measure<T: Value>(world: &Communicator, arguments: &Arguments, bytes: usize) -> Result<Row> {
    let operation = arguments.subject.operation;
    let root = arguments.root;
    let case = Case::new(operation, bytes / size_of::<T>(), world.rank(), world.size(), root);
    let bytes = case.count * size_of::<T>();
    let in_place = arguments.in_place || operation == Operation::Broadcast;
    let (input, output) =
        if in_place { (0, case.input_len) } else { (case.input_len, case.output_len()) };
    let allocate = |count| Storage::new(world, arguments.buffers, count);
    let input = allocate(input)?;
    let output = allocate(output)?;
    let counts = case.counts.clone();
    let group = arguments.handle(world);
    let caller = Caller { group, arguments, input, output, counts, tensor: None };
    let mut bench = Bench::<T> { caller, case, in_place };
    let mut wrong = bench.check(0..CHECKS)?;

    // Double the number of warm-up calls until they take long enough to estimate the time of one.
    // All ranks get the same times, so they make the same number of calls.
    let mut calls = 1;
    let estimate = loop {
        let each = bench.time(world, calls)?;
        if each * calls as f64 >= WARM_UP.as_secs_f64() / 2.0
            || arguments.iterations.is_some_and(|most| calls >= most)
        {
            break each;
        }
        calls *= 2;
    };
    let iterations = arguments
        .iterations
        .unwrap_or(((TIMED.as_secs_f64() / estimate) as u64).max(MIN_ITERATIONS));
    let before = usage(world);
    let seconds = bench.time(world, iterations)?;
    let after = usage(world);
    let mut spent =
        [after.work_requests - before.work_requests, after.copied_bytes - before.copied_bytes];
    world.all_reduce(&mut spent, Op::Sum)?;
    let usage = Usage { work_requests: spent[0], copied_bytes: spent[1] };

    let tail_seconds = arguments.tail.then(|| bench.tail(world, iterations)).transpose()?;

    wrong += bench.check(CHECKS..2 * CHECKS)?;
    // Also take the maximum, so that a bug in the sum cannot hide the wrong elements.
    let mut total = [wrong];
    let mut most = [wrong];
    world.all_reduce(&mut total, Op::Sum)?;
    world.all_reduce(&mut most, Op::Max)?;
    let wrong = total[0].max(most[0]).max(wrong);
    Ok(Row { bytes, iterations, seconds, tail_seconds, usage, wrong })
}

impl<T: Value> Bench<'_, T> {
    /// Makes one checked call for each number in `calls`, and counts the wrong elements.
    fn check(&mut self, calls: std::ops::Range<u64>) -> Result<u64> {
        let Self { caller, case, in_place } = self;
        let operation = caller.arguments.subject.operation;
        let op = caller.arguments.op;
        let mut wrong = 0;
        for call in calls {
            let data = TestData { ranks: caller.group.size(), call };
            caller.output.fill(T::POISON);
            let input = if *in_place { &mut caller.output } else { &mut caller.input };
            fill(input, &data.input(caller.group.rank()));
            if operation == Operation::BroadcastTensor {
                caller.tensor = Some(Tensor::new(caller.input.to_vec(), &[case.count])?);
            }
            caller.call()?;
            let mut rest = caller.tensor.as_ref().map_or(Ok(&caller.output[..]), Tensor::values)?;
            for &OutputPart { rank, offset, len } in &case.expected {
                let (got, after) = rest.split_at(len.min(rest.len()));
                let period = rank.map_or_else(|| data.reduced(op), |rank| data.input(rank));
                wrong += (len - got.len()) as u64;
                wrong += match caller.arguments.compression {
                    Compression::None => count_wrong(got, &period, offset),
                    compression => ErrorBound::new::<T>(&data, compression, operation, op)
                        .count_wrong(got, &period, offset),
                };
                rest = after;
            }
        }
        Ok(wrong)
    }

    #[inline]
    fn rewrite(&mut self) {
        let Caller { arguments, input, output, .. } = &mut self.caller;
        if arguments.rewrite {
            if self.in_place { output } else { input }.fill(T::POISON);
        }
    }

    /// Times each call separately, and returns the highest of the ranks' 99th percentiles.
    fn tail(&mut self, world: &Group, calls: u64) -> Result<f64> {
        let mut times = vec![0.0; calls.min(MAX_SAMPLES) as usize];
        world.barrier()?;
        for time in &mut times {
            self.rewrite();
            let start = Instant::now();
            self.caller.call()?;
            *time = start.elapsed().as_secs_f64();
        }
        times.sort_by(f64::total_cmp);
        let mut tail = [times[times.len() * 99 / 100]];
        world.all_reduce(&mut tail, Op::Max)?;
        Ok(tail[0])
    }

    /// The slowest rank's mean over back-to-back calls, in seconds.
    fn time(&mut self, world: &Group, calls: u64) -> Result<f64> {
        world.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            self.rewrite();
            self.caller.call()?;
        }
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        world.all_reduce(&mut seconds, Op::Max)?;
        Ok(seconds[0])
    }
}
