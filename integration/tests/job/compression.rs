//! Compressed sums and means, through whole jobs.

use crate::arithmetic::layouts;
use allrail::unstable::{self, RawCall, Span};
use allrail::{Algorithm, Compression, Element, ErrorKind, Group, Op, Transport, bf16, f16};
use allrail_integration::Job;
use allrail_types::{Operation, mix};

const COMPRESSIONS: [Compression; 2] = [Compression::Bf16, Compression::Int8];
const PERIOD: usize = 509;

/// Values of both signs, with an outlier and a long run of zeros.
fn value(rank: usize, index: usize) -> f64 {
    let noise = f64::from(mix(rank as u64, (index % PERIOD) as u64) as i32) / f64::from(i32::MAX);
    match index % PERIOD {
        200..400 => 0.0,
        at if at == 17 * rank + 5 => 3000.0 * noise,
        _ => noise,
    }
}

/// An element type, and the relative error of rounding to it.
struct Float<T> {
    narrow: fn(f64) -> T,
    widen: fn(T) -> f64,
    rounding: f64,
}

impl<T: Element + PartialEq> Float<T> {
    fn inputs(&self, rank: usize, count: usize) -> Vec<T> {
        let period = Vec::from_iter((0..PERIOD).map(|index| (self.narrow)(value(rank, index))));
        period.into_iter().cycle().take(count).collect()
    }

    /// Checks `got`, which reduces the inputs from `offset` on, against the documented bound.
    fn check(&self, got: &[T], offset: usize, ranks: usize, call: (Compression, Op, f64)) {
        let (compression, op, share) = call;
        let inputs = Vec::from_iter((0..ranks).map(|rank| self.inputs(rank, PERIOD)));
        let divisor = if op == Op::Mean { ranks as f64 } else { 1.0 };
        let chunk = if compression == Compression::Int8 { 64 } else { 1 };
        // A long result is sampled.
        for (number, got) in got.chunks(chunk).enumerate().step_by(1 + got.len() / 10_000) {
            let input = |rank: usize, at| {
                (self.widen)(inputs[rank][(offset + number * chunk + at) % PERIOD])
            };
            let largest = |rank| (0..got.len()).map(|at| input(rank, at).abs()).fold(0.0, f64::max);
            let bound = (0..ranks).map(largest).sum::<f64>() * share / divisor;
            for (at, &got) in got.iter().enumerate() {
                let want = (0..ranks).map(|rank| input(rank, at)).sum::<f64>() / divisor;
                let got = (self.widen)(got);
                assert!(
                    (got - want).abs() <= bound + got.abs() * self.rounding,
                    "{call:?}: {got} for {want}"
                );
            }
        }
    }

    /// Returns the results of the all-reduces.
    fn check_all(&self, world: &Group, compression: Compression, counts: &[usize]) -> Vec<Vec<T>> {
        let group = world.with_compression(compression);
        let rank = world.rank();
        let ranks = world.size();
        let check = |(&count, op)| {
            let input = self.inputs(rank, count);
            let mut output = input.clone();
            let mut in_place = input.clone();
            group.all_reduce_into(&input, &mut output, op).unwrap();
            group.all_reduce(&mut in_place, op).unwrap();
            assert!(in_place == output);
            self.check(&output, 0, ranks, (compression, op, 1.0 / 125.0));

            let even = count / ranks;
            let block = &mut in_place[..even];
            group.reduce_scatter(&input[..even * ranks], block, op).unwrap();
            self.check(block, rank * even, ranks, (compression, op, 1.0 / 250.0));

            let mut counts = vec![0; ranks];
            counts[0] = count / 9;
            counts[ranks - 1] = count - count / 9;
            let block = &mut in_place[..counts[rank]];
            group.reduce_scatter_uneven(&input, block, &counts, op).unwrap();
            self.check(block, counts[..rank].iter().sum(), ranks, (compression, op, 1.0 / 250.0));
            output
        };
        counts.iter().zip([Op::Sum, Op::Mean].into_iter().cycle()).map(check).collect()
    }
}

#[test]
fn errors_are_within_the_bound_and_all_ranks_get_the_same_bits() {
    let single = Float { narrow: |x| x as f32, widen: f64::from, rounding: 0.0 };
    let double = Float { narrow: |x| x, widen: |x| x, rounding: 0.0 };
    let brain = Float { narrow: bf16::from_f64, widen: f64::from, rounding: 1.0 / 256.0 };
    let half = Float { narrow: f16::from_f64, widen: f64::from, rounding: 1.0 / 2048.0 };
    let folder = tempfile::tempdir().unwrap();
    for (job, hosts) in layouts(folder.path()).into_iter().skip(1) {
        let results = job.run(|world| {
            let counts = [0, 1, 63, 65, 1001, 700_001];
            let short = [1001, 777];
            (
                COMPRESSIONS.map(|compression| single.check_all(&world, compression, &counts)),
                COMPRESSIONS.map(|compression| double.check_all(&world, compression, &short)),
                brain.check_all(&world, Compression::Int8, &[777, 700_001]),
                half.check_all(&world, Compression::Int8, &short),
            )
        });
        assert!(results.iter().all(|result| *result == results[0]), "{hosts:?}");
        let exact = (0..hosts.concat().len()).map(|rank| value(rank, 0)).sum::<f64>();
        assert!(
            results[0].1.iter().all(|sums| (sums[0][0] - exact).abs() > 1e-6),
            "nothing is rounded"
        );
    }
}

#[test]
fn infinities_and_nan_reach_every_rank_in_their_own_places() {
    let folder = tempfile::tempdir().unwrap();
    for (job, _) in layouts(folder.path()) {
        job.run(|world| {
            for compression in COMPRESSIONS {
                let mut values = vec![1f32; 1000];
                values[world.rank() * 70] = f32::INFINITY;
                match world.rank() {
                    1 => values[1] = f32::NAN,
                    2 => values[998..].fill(f32::NEG_INFINITY),
                    3 => values[998] = f32::INFINITY,
                    _ => {}
                }
                world.with_compression(compression).all_reduce(&mut values, Op::Mean).unwrap();
                let mut expected = vec![1f32; 1000];
                (0..world.size()).for_each(|rank| expected[rank * 70] = f32::INFINITY);
                expected[1] = f32::NAN;
                expected[998] = f32::NAN;
                expected[999] = f32::NEG_INFINITY;
                assert_eq!(format!("{values:?}"), format!("{expected:?}"));
            }
        });
    }
}

#[test]
fn with_a_residual_the_errors_of_many_calls_are_those_of_one() {
    const CALLS: usize = 60;
    let folder = tempfile::tempdir().unwrap();
    for (job, _) in layouts(folder.path()).into_iter().skip(1) {
        job.run(|world| {
            let group = world.with_compression(Compression::Int8);
            // Each small value is far less than half a step, so one call alone loses all of them.
            let input = Vec::from_iter((0..1500).map(|at| if at % 64 == 0 { 1f32 } else { 1e-3 }));
            let mut residual = vec![0f32; input.len()];
            let mut totals = vec![0f32; input.len()];
            for _ in 0..CALLS {
                let mut means = input.clone();
                let call = RawCall::new(Operation::AllReduce, None, &mut means).op(Op::Mean);
                // SAFETY: the call blocks, and nothing else uses the residual.
                #[allow(unsafe_code)]
                let call = unsafe { call.residual(Some(Span::of_mut(&mut residual))) };
                unstable::call(&group, call).unwrap();
                totals.iter_mut().zip(means).for_each(|(total, mean)| *total += mean);
            }
            for (total, input) in totals.into_iter().zip(input) {
                assert!((total - CALLS as f32 * input).abs() <= 1.0 / 125.0, "{total}");
            }
        });
    }
}

#[test]
fn one_host_and_calls_that_take_no_compression_are_exact() {
    let input = |world: &Group| Vec::from_iter((0..999).map(|at| value(world.rank(), at) as f32));
    Job::new(3).over(Transport::Shm).run(|world| {
        let [mut plain, mut compressed] = [input(&world), input(&world)];
        world.all_reduce(&mut plain, Op::Sum).unwrap();
        world.with_compression(Compression::Int8).all_reduce(&mut compressed, Op::Sum).unwrap();
        assert_eq!(plain, compressed);
    });
    Job::new(3).over(Transport::Tcp).run(|world| {
        let results = |group: &Group| {
            let [mut largest, mut at_root] = [input(group), input(group)];
            let mut integers = [1_000_003, 5];
            group.all_reduce(&mut largest, Op::Max).unwrap();
            group.reduce(&mut at_root, Op::Sum, 0).unwrap();
            group.all_reduce(&mut integers, Op::Sum).unwrap();
            (largest, at_root, integers)
        };
        // Ranks may even differ in a compression that the call does not take.
        assert_eq!(
            results(&world.with_compression(Compression::ALL[world.rank()])),
            results(&world)
        );
        let mut halves = [f16::from_f32(513.0)];
        world.with_compression(Compression::Bf16).all_reduce(&mut halves, Op::Sum).unwrap();
        assert_eq!(halves[0].to_f32(), 1539.0);
    });
}

#[test]
fn a_forced_algorithm_and_deterministic_mode_are_refused() {
    for (deterministic, algorithm, reason) in [
        (false, Algorithm::Ring, "with int8 compression its only algorithm is pairwise, not ring"),
        (true, Algorithm::Auto, "which deterministic mode forbids"),
    ] {
        Job::new(2).with(move |_, settings| settings.deterministic(deterministic)).run(|world| {
            let group = world.with_algorithm(algorithm).with_compression(Compression::Int8);
            let error = group.all_reduce(&mut [1f32], Op::Sum).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Invalid && error.to_string().contains(reason),
                "{error}"
            );
            world.barrier().unwrap();
        });
    }
}
