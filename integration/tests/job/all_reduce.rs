//! All-reduce gives the right answer, however it is run.

use allrail::{Algorithm, Communicator, Element, ErrorKind, Op, RailThreads, Transport, bf16, f16};
use allrail_integration::{Job, RAILS};
use std::sync::atomic::{AtomicUsize, Ordering};

fn value(rank: usize, index: usize) -> i64 {
    ((rank * 7919 + index * 31 + index / 251) % 1009) as i64 - 500
}

/// Checks every form of all-reduce, with counts below and above the sizes of a block, a piece and a
/// window.
fn sweep(world: &Communicator) {
    for algorithm in [Algorithm::Auto, Algorithm::RecursiveDoubling, Algorithm::Ring] {
        let group = world.with_algorithm(algorithm);
        for count in [0, 1, 2, 65, 4097, 150_001] {
            let input: Vec<_> = (0..count).map(|index| value(world.rank(), index)).collect();
            let expected: Vec<i64> = (0..count)
                .map(|index| (0..world.size()).map(|rank| value(rank, index)).sum())
                .collect();
            let queued_in_place = group.queue().all_reduce(input.clone(), Op::Sum).unwrap();
            let queued =
                group.queue().all_reduce_into(input.clone(), vec![-1; count], Op::Sum).unwrap();
            let mut in_place = input.clone();
            let mut output = vec![-1; count];
            group.all_reduce(&mut in_place, Op::Sum).unwrap();
            group.all_reduce_into(&input, &mut output, Op::Sum).unwrap();
            let (kept, queued) = queued.wait().unwrap();
            assert!(kept == input);
            assert!(
                [in_place, output, queued, queued_in_place.wait().unwrap()]
                    .iter()
                    .all(|got| *got == expected),
                "{algorithm} of {count}"
            );
        }
    }
}

#[test]
fn any_world_size_and_count_on_both_rails() {
    for transport in RAILS {
        for size in [1, 2, 3, 4, 7] {
            Job::new(size).over(transport).run(|world| sweep(&world));
        }
    }
}

#[test]
fn without_credit_every_piece_waits_to_be_asked_for() {
    for transport in RAILS {
        Job::new(3)
            .over(transport)
            .with(|_, settings| settings.memory(0))
            .run(|world| sweep(&world));
    }
}

#[test]
fn ranks_that_cannot_share_memory_use_tcp_and_rails_can_have_threads() {
    let job = Job::new(4).with(|rank, settings| {
        settings.transport(if rank == 2 { Transport::Tcp } else { Transport::Auto })
    });
    job.with(|_, settings| settings.rail_threads(RailThreads::On)).run(|world| {
        sweep(&world);
        let mut bulk = vec![world.rank() as u32; 3 << 20];
        world.all_reduce(&mut bulk, Op::Sum).unwrap();
        assert!(bulk.iter().all(|&element| element == 6));
    });
}

#[test]
fn each_type_and_op() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(
        world: &Communicator,
        make: impl Fn(i8) -> T,
    ) {
        for (op, expected) in [(Op::Sum, 9), (Op::Mean, 3), (Op::Min, -3), (Op::Max, 8)] {
            let mut values = vec![make([4, -3, 8][world.rank()]); 100];
            world.all_reduce(&mut values, op).unwrap();
            assert_eq!(values, vec![make(expected); 100], "{op}");
        }
    }
    Job::new(3).run(|world| {
        check(&world, f32::from);
        check(&world, f64::from);
        check(&world, f16::from);
        check(&world, bf16::from);
        check(&world, i32::from);
        check(&world, i64::from);
    });
}

#[test]
fn all_ranks_get_the_same_bits_though_the_sum_is_inexact() {
    for algorithm in [Algorithm::RecursiveDoubling, Algorithm::Ring] {
        let results = Job::new(5).run(|world| {
            let mut values: Vec<_> =
                (0..1000).map(|index| 1.0 / (value(world.rank(), index) as f32 + 0.1)).collect();
            world.with_algorithm(algorithm).all_reduce(&mut values, Op::Mean).unwrap();
            values.into_iter().map(f32::to_bits).collect::<Vec<_>>()
        });
        assert!(results.iter().all(|bits| *bits == results[0]));
    }
}

#[test]
fn a_refused_call_leaves_the_group_usable() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            let error = world.all_reduce_into(&[1.0f32; 3], &mut [0.0; 2], Op::Sum).unwrap_err();
            assert_eq!(error.to_string(), "all-reduce: the output has 2 elements, but must have 3");
            let failed = world.queue().all_reduce(vec![1.5f32], Op::Xor).unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffers), (ErrorKind::Invalid, vec![1.5]));
        }
        let mut one = [1];
        world.all_reduce(&mut one, Op::Sum).unwrap();
        assert_eq!(one, [2]);
    });
}

#[test]
fn nobody_passes_a_barrier_before_all_have_reached_it() {
    let arrivals = AtomicUsize::new(0);
    Job::new(5).run(|world| {
        for round in 0..60 {
            arrivals.fetch_add(1, Ordering::SeqCst);
            match round % 3 {
                0 => world.barrier().unwrap(),
                1 => world.queue().barrier().unwrap().wait().unwrap(),
                _ => world.named_barrier("round").unwrap(),
            }
            assert!(arrivals.load(Ordering::SeqCst) >= 5 * (round + 1));
        }
    });
}

#[test]
fn more_different_calls_than_there_is_room_for_plans() {
    Job::new(2).run(|world| {
        for count in (0..5000).chain(0..5000) {
            let mut values = vec![count as u8; count];
            world.all_reduce(&mut values, Op::Sum).unwrap();
            assert_eq!(values, vec![(2 * count) as u8; count]);
        }
    });
}
