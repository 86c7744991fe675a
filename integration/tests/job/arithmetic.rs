//! Types, reductions and deterministic mode, through whole jobs.

use allrail::{Algorithm, Complex, Element, ErrorKind, Group, Op, Reduction, Transport, bf16, f16};
use allrail_integration::{Job, RAILS};
use allrail_types::mix;

fn reduced<T: Element>(world: &Group, inputs: [T; 3], op: Op) -> T {
    let mut values = [inputs[world.rank()]];
    world.all_reduce(&mut values, op).unwrap();
    values[0]
}

#[test]
fn arithmetic_is_as_defined() {
    Job::new(3).run(|world| {
        assert_eq!(reduced(&world, [200u8, 100, 1], Op::Sum), 45);
        assert_eq!(reduced(&world, [-7i16, 0, 0], Op::Mean), -2);
        assert_eq!(reduced(&world, [u64::MAX, 2, 3], Op::Product), u64::MAX - 5);
        assert_eq!(
            [Op::And, Op::Or, Op::Xor].map(|op| reduced(&world, [0b111u32, 0b101, 0b100], op)),
            [0b100, 0b111, 0b110]
        );
        assert_eq!(
            [Op::Sum, Op::Max, Op::Product, Op::Min].map(|op| reduced(
                &world,
                [true, true, false],
                op
            )),
            [true, true, false, false]
        );
        assert!(
            [Op::Min, Op::Max].iter().all(|&op| reduced(&world, [1.0, f64::NAN, 2.0], op).is_nan())
        );
        assert_eq!(
            reduced(&world, [Complex::new(0.0f32, 1.0); 3], Op::Product),
            Complex::new(0.0, -1.0)
        );
        assert_eq!(world.all_reduce(&mut [true], Op::Mean).unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(
            world.all_reduce(&mut [Complex::new(0.0, 0.0f64)], Op::Max).unwrap_err().kind(),
            ErrorKind::Invalid
        );
    });
}

#[test]
fn a_custom_reduction_is_used_and_its_panic_ends_the_job() {
    for transport in RAILS {
        Job::new(3).over(transport).run(|world| {
            let saturating = Reduction::custom(|totals: &mut [u16], next| {
                totals
                    .iter_mut()
                    .zip(next)
                    .for_each(|(total, next)| *total = total.saturating_add(*next))
            });
            let handle =
                world.queue().all_reduce((0..=u16::MAX).collect::<Vec<_>>(), saturating).unwrap();
            assert!(
                handle
                    .wait()
                    .unwrap()
                    .into_iter()
                    .eq((0..=u16::MAX).map(|value| value.saturating_mul(3)))
            );
            let broken = Reduction::custom(|_: &mut [u8], _| panic!("on purpose"));
            let error = world
                .with_algorithm(Algorithm::Centralized)
                .all_reduce(&mut [1], broken)
                .unwrap_err();
            assert_eq!(error.to_string(), "rank 0's custom reduction panicked");
        });
    }
}

#[test]
fn deterministic_bits_depend_on_neither_size_offset_rail_nor_algorithm() {
    let value = |rank: usize, index: usize| {
        bf16::from_f32(((index * 37 + rank * 101) % 997) as f32 * 0.37f32.powi(rank as i32))
    };
    let mean =
        |index| bf16::from_f32((0..5).map(|rank| value(rank, index).to_f32()).sum::<f32>() / 5.0);
    for transport in RAILS {
        Job::new(5).over(transport).with(|_, settings| settings.deterministic(true)).run(|world| {
            for (range, algorithm) in [
                (0..5, Algorithm::Auto),
                (3..200_003, Algorithm::Auto),
                (7..5007, Algorithm::Centralized),
                (11..61, Algorithm::Pairwise),
            ] {
                let input: Vec<_> = range.clone().map(|index| value(world.rank(), index)).collect();
                let (expected, mut output): (Vec<_>, _) =
                    (range.map(mean).collect(), input.clone());
                let group = world.with_algorithm(algorithm);
                let block = input.len() / 5;
                group.all_reduce(&mut output, Op::Mean).unwrap();
                assert!(output == expected);
                group.reduce_into(&input, &mut output, Op::Mean, 3).unwrap();
                world.reduce_scatter(&input, &mut output[..block], Op::Mean).unwrap();
                assert!(
                    output[..block] == expected[block * world.rank()..][..block]
                        && output[block..] == expected[block..]
                );
            }
            let mut digits = [world.rank() as u32 + 1];
            world
                .all_reduce(
                    &mut digits,
                    Reduction::custom(|totals: &mut [u32], next| {
                        totals[0] = 10 * totals[0] + next[0]
                    }),
                )
                .unwrap();
            assert_eq!(digits, [12_345]);
            let error =
                world.with_algorithm(Algorithm::Ring).all_reduce(&mut digits, Op::Sum).unwrap_err();
            assert!(error.to_string().contains("deterministic"), "{error}");
        });
    }
}

#[test]
fn two_deterministic_ranks_fold_in_rank_order_at_any_size() {
    Job::new(2).with(|_, settings| settings.deterministic(true)).run(|world| {
        for count in [1, 1000, 300_000] {
            let mut digits = vec![world.rank() as u32 + 1; count];
            let append = Reduction::custom(|totals: &mut [u32], next| {
                totals.iter_mut().zip(next).for_each(|(total, next)| *total = 10 * *total + next)
            });
            world.all_reduce(&mut digits, append).unwrap();
            assert!(digits.iter().all(|&number| number == 12));

            // Their sum overflows, unless it is divided before it is rounded.
            let mut highest = vec![f16::MAX; count];
            world.all_reduce(&mut highest, Op::Mean).unwrap();
            assert!(highest.iter().all(|&mean| mean == f16::MAX));
        }
    });
}

/// Returns jobs with several layouts, each with the ranks of each host. The layouts are one host, a
/// host for each rank, and the groups of a profile.
pub fn layouts(folder: &std::path::Path) -> Vec<(Job, Vec<Vec<usize>>)> {
    let grouped = |name: &str, groups: Vec<Vec<usize>>| {
        let path = folder.join(name);
        let size = groups.concat().len();
        let ring = Vec::from_iter((0..size).rev());
        let rails = vec![["shm"]; size];
        let text = format!(
            "version = 1\ntransport = 'shm'\nworld_size = {size}\nring = {ring:?}\ngroups = {groups:?}\nrails = {rails:?}"
        );
        std::fs::write(&path, text).unwrap();
        (Job::new(size).over(Transport::Shm).with(move |_, own| own.profile(&path)), groups)
    };
    vec![
        (Job::new(7).over(Transport::Shm), vec![(0..7).collect()]),
        (Job::new(7).over(Transport::Tcp), (0..7).map(|rank| vec![rank]).collect()),
        grouped("uneven", vec![vec![0, 2, 6], vec![1], vec![3, 4, 5]]),
        grouped("even", vec![vec![0, 1, 2], vec![3, 4, 5], vec![6, 7, 8]]),
    ]
}

/// Sums recursively: the values at even indices, plus the values at odd indices.
fn balanced_sum(values: &[f32]) -> f32 {
    let half = |first: usize| Vec::from_iter(values[first..].iter().copied().step_by(2));
    if let &[only] = values { only } else { balanced_sum(&half(0)) + balanced_sum(&half(1)) }
}

fn check_balanced_sums<T: Element + PartialEq>(
    world: &Group,
    hosts: &[Vec<usize>],
    narrow: fn(f32) -> T,
    widen: fn(T) -> f32,
) {
    const PERIOD: usize = 509;
    let value = |rank: usize, index: usize| {
        narrow(((index * 37 + rank * 101) % 997) as f32 * (-0.61f32).powi(rank as i32))
    };
    let sum = |index| {
        let total = |ranks: &Vec<usize>| {
            let inputs = ranks.iter().map(|&rank| widen(value(rank, index)));
            widen(narrow(balanced_sum(&Vec::from_iter(inputs))))
        };
        narrow(balanced_sum(&Vec::from_iter(hosts.iter().map(total))))
    };
    let rank = world.rank();
    let size = world.size();
    let own = Vec::from_iter((0..PERIOD).map(|index| value(rank, index)));
    let sums = Vec::from_iter((0..PERIOD).map(sum));
    for (start, block) in [(0, 1), (3, 100), (5, 3001), (11, 70_001)] {
        let part =
            |all: &[T]| Vec::from_iter(all.iter().copied().cycle().skip(start).take(block * size));
        let input = part(&own);
        let expected = part(&sums);
        let mut output = input.clone();
        world.all_reduce(&mut output, Op::Sum).unwrap();
        assert!(output == expected, "all-reduce of {block} {} on {hosts:?}", T::DTYPE);
        output.clone_from(&input);
        world.reduce_into(&input, &mut output, Op::Sum, 4).unwrap();
        assert!(rank != 4 || output == expected, "reduce of {block} {} on {hosts:?}", T::DTYPE);
        world.reduce_scatter(&input, &mut output[..block], Op::Sum).unwrap();
        assert!(output[..block] == expected[block * rank..][..block], "{block} on {hosts:?}");
    }
}

#[test]
fn default_sums_depend_only_on_the_inputs_and_the_hosts_and_round_once_at_each_level() {
    let folder = tempfile::tempdir().unwrap();
    for (job, hosts) in layouts(folder.path()) {
        job.run(|world| {
            check_balanced_sums(&world, &hosts, |value| value, |value| value);
            check_balanced_sums(&world, &hosts, f16::from_f32, f16::to_f32);
            check_balanced_sums(&world, &hosts, bf16::from_f32, bf16::to_f32);
        });
    }
}

/// Gives all ranks the same `values`, and checks that each mean is that value, up to rounding.
fn check_means<T: Element>(group: &Group, values: [T; 3], widen: fn(T) -> f64, tolerance: f64) {
    for block in [3, 6000] {
        let input = values.repeat(block / 3 * group.size());
        let mut all = input.clone();
        let mut reduced = input.clone();
        let mut own = input[..block].to_vec();
        group.all_reduce(&mut all, Op::Mean).unwrap();
        group.reduce_into(&input, &mut reduced, Op::Mean, 1).unwrap();
        group.reduce_scatter(&input, &mut own, Op::Mean).unwrap();
        for (&mean, &value) in [all, reduced, own].iter().flatten().zip(values.iter().cycle()) {
            let mean = widen(mean);
            let value = widen(value);
            assert!((mean / value - 1.0).abs() <= tolerance, "{mean} for {value} {}", T::DTYPE);
        }
    }
}

#[test]
fn a_mean_that_fits_its_type_is_finite_in_every_algorithm() {
    let folder = tempfile::tempdir().unwrap();
    let deterministic = Job::new(4).with(|_, settings| settings.deterministic(true));
    let jobs = layouts(folder.path()).into_iter().map(|(job, _)| (job, Algorithm::ALL));
    for (job, algorithms) in jobs.chain([(deterministic, &[Algorithm::Auto][..])]) {
        job.run(|world| {
            for group in algorithms.iter().map(|&algorithm| world.with_algorithm(algorithm)) {
                let halves = [f16::from_f32(40_000.0), f16::MIN, f16::from_bits(1024)];
                check_means(&group, halves, f16::to_f64, 0.002);
                check_means(&group, [bf16::MAX, bf16::MIN, bf16::ONE], bf16::to_f64, 0.02);
                check_means(&group, [f32::MAX, f32::MIN, 1e-40], f64::from, 1e-4);
                check_means(&group, [f64::MAX, f64::MIN, 1e-310], |value| value, 1e-12);
            }
        });
    }
}

#[test]
fn a_default_mean_has_the_same_bits_alone_and_inside_a_long_buffer() {
    let folder = tempfile::tempdir().unwrap();
    for (job, hosts) in layouts(folder.path()) {
        job.run(|world| {
            // These bits cover every sign and exponent, so some sums overflow and some are subnormal.
            let value = |index: u64| bf16::from_bits(mix(world.rank() as u64, index) as u16);
            let mut short = Vec::from_iter((0..64).map(value));
            let mut long = short.repeat(8192);
            world.all_reduce(&mut short, Op::Mean).unwrap();
            world.all_reduce(&mut long, Op::Mean).unwrap();
            let same =
                |part: &[bf16]| part.iter().zip(&short).all(|(a, b)| a.to_bits() == b.to_bits());
            assert!(long.chunks(64).all(same), "on {hosts:?}");
        });
    }
}

#[test]
fn a_16_bit_sum_is_right_in_an_output_too_long_for_the_cache() {
    const BLOCK: usize = (8 << 20) + 3;
    Job::new(3).over(Transport::Shm).run(|world| {
        let pattern = [1.0, 2.0, 3.0, 4.0, 5.0]
            .map(|value| bf16::from_f32(value * (world.rank() + 1) as f32));
        let input = pattern.repeat(3 * BLOCK / 5 + 1);
        let mut output = vec![bf16::ZERO; BLOCK];
        world.reduce_scatter(&input[..3 * BLOCK], &mut output, Op::Sum).unwrap();
        let sums = [6.0, 12.0, 18.0, 24.0, 30.0].map(bf16::from_f32).repeat(BLOCK / 5 + 2);
        assert!(output == sums[world.rank() * BLOCK % 5..][..BLOCK]);
    });
}
