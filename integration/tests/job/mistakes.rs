//! Ranks that disagree get an error that says who and in what.

use allrail::{Algorithm, Compression, ErrorKind, Group, Op, Result};
use allrail_integration::{Job, RAILS};
use std::time::Duration;

/// A call in which one rank, the odd one, passes other arguments than the rest. The buffer starts
/// as zeros.
type Mistake = fn(&Group, bool, &mut [f32]) -> Result<()>;

const MISTAKES: [(Mistake, &str); 11] = [
    (
        |group, odd, output| {
            group.all_reduce_into(
                &[1.0; 1000][..1000 >> u8::from(odd)],
                &mut output[..1000 >> u8::from(odd)],
                Op::Sum,
            )
        },
        "rank 1 passed 500 elements, ranks 0, 2 and 3 passed 1000 elements",
    ),
    (
        |group, odd, output| {
            if odd { group.barrier() } else { group.all_gather(&[1.0], &mut output[..4]) }
        },
        "rank 1 called barrier, ranks 0, 2 and 3 called all-gather",
    ),
    (
        |group, odd, output| {
            if odd {
                group.all_reduce(&mut [1i32], Op::Sum)
            } else {
                group.all_reduce(&mut output[..1], Op::Sum)
            }
        },
        "rank 1 passed i32, ranks 0, 2 and 3 passed f32",
    ),
    (
        |group, odd, output| {
            group.reduce_into(&[1.0], &mut output[..1], if odd { Op::Max } else { Op::Sum }, 2)
        },
        "rank 1 asked for max, ranks 0, 2 and 3 asked for sum",
    ),
    (
        |group, odd, output| {
            group.with_shape(if odd { &[3, 2] } else { &[2, 3] }).broadcast(&mut output[..6], 0)
        },
        "rank 1 gave the shape [3, 2], ranks 0, 2 and 3 gave the shape [2, 3]",
    ),
    (
        |group, odd, output| {
            let compression = if odd { Compression::None } else { Compression::Int8 };
            group.with_compression(compression).all_reduce(output, Op::Sum)
        },
        "rank 1 asked for sum, ranks 0, 2 and 3 asked for sum with int8 compression",
    ),
    (
        |group, odd, output| {
            let compression = if odd { Compression::Bf16 } else { Compression::Int8 };
            group.with_compression(compression).reduce_scatter(
                &[1.0; 400],
                &mut output[..100],
                Op::Mean,
            )
        },
        "rank 1 asked for mean with bf16 compression, ranks 0, 2 and 3 asked for mean with int8 compression",
    ),
    // No rank sends, since each takes another rank to be the root.
    (
        |group, odd, output| group.broadcast(output, usize::from(!odd)),
        "rank 1 named root 0, ranks 0, 2 and 3 named root 1",
    ),
    (
        |group, odd, output| {
            group
                .with_algorithm(if odd { Algorithm::Ring } else { Algorithm::Tree(3) })
                .all_reduce(output, Op::Sum)
        },
        "rank 1 chose the algorithm ring, ranks 0, 2 and 3 chose the algorithm tree:3",
    ),
    (
        |group, odd, output| {
            group.all_gather_uneven(
                &[1.0],
                &mut output[..4],
                if odd { &[2, 1, 0, 1] } else { &[1; 4] },
            )
        },
        "rank 1 passed the counts [2, 1, 0, 1], ranks 0, 2 and 3 passed the counts [1, 1, 1, 1]",
    ),
    (
        |group, odd, output| {
            group.all_to_all_uneven(
                &[1.0; 5][..4 + usize::from(odd)],
                &[1, 1, 1, 1 + usize::from(odd)],
                &mut output[..4],
                &[1; 4],
            )
        },
        "rank 1 sends 2 elements to rank 3, which expects 1",
    ),
];

#[test]
fn every_kind_of_difference_is_named_on_every_rank() {
    for (index, (mistake, text)) in MISTAKES.into_iter().enumerate() {
        Job::new(4).over(RAILS[index % 2]).run(|world| {
            world.barrier().unwrap();
            // A rank that only sends, or that the mistake does not affect, gets the error in its
            // next call.
            let error = mistake(&world, world.rank() == 1, &mut [0.0; 1000])
                .and_then(|()| world.barrier())
                .unwrap_err();
            assert_eq!(
                (error.kind(), error.to_string()),
                (ErrorKind::Mismatch, format!("call 1 of group world: {text}"))
            );
            assert!(error.ranks().contains(&1));
        });
    }
}

#[test]
fn in_strict_mode_no_data_moves_and_the_group_stays_usable() {
    for transport in RAILS {
        Job::new(4).over(transport).with(|_, settings| settings.strict(true)).run(|world| {
            for (index, (mistake, text)) in MISTAKES.into_iter().enumerate() {
                let mut output = [0.0; 1000];
                let mut one = [1];
                let error = mistake(&world, world.rank() == 1, &mut output).unwrap_err();
                assert_eq!(error.to_string(), format!("call {} of group world: {text}", 2 * index));
                world.all_reduce(&mut one, Op::Sum).unwrap();
                assert!(output == [0.0; 1000] && one == [4]);
            }
        });
    }
}

#[test]
fn two_roots_that_only_send_hear_of_it_in_their_next_call() {
    Job::new(2).run(|world| {
        let error = world
            .broadcast(&mut [1u8], world.rank())
            .and_then(|()| world.named_barrier(&world.rank().to_string()))
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "call 0 of group world: rank 0 named root 0, rank 1 named root 1"
        );
    });
}

#[test]
fn a_call_on_a_group_that_a_rank_has_dropped_is_an_error() {
    Job::new(2).run(|world| {
        let group = world.subgroup(&[0, 1]).unwrap();
        let outcome =
            if world.rank() == 0 { group.barrier() } else { (drop(group), world.barrier()).1 };
        assert!(
            outcome
                .unwrap_err()
                .to_string()
                .ends_with("rank 0 called barrier, rank 1 dropped the group")
        );
    });
}

#[test]
fn arguments_that_are_wrong_by_themselves_are_refused_at_once() {
    Job::new(2).run(|world| {
        let input = [0u8; 3];
        let mut output = [0u8; 3];
        for (outcome, text) in [
            (
                world.broadcast(&mut output, 2),
                "broadcast: the root is 2, but the group has 2 ranks",
            ),
            (
                world.all_gather(&input, &mut output),
                "all-gather: the output has 3 elements, but must have 6",
            ),
            (
                world.all_to_all(&input, &mut output),
                "all-to-all: 3 elements do not divide among 2 ranks",
            ),
            (
                world.scatter_uneven(&input, &mut output, &[3], 0),
                "scatter-uneven: there are 1 counts for 2 ranks",
            ),
            (
                world.gather_uneven(&input, &mut output, &[usize::MAX; 2], 0),
                "gather-uneven: the counts are too large",
            ),
            (
                world.with_algorithm(Algorithm::Tree(0)).barrier(),
                "barrier: a tree's arity is 0, but must be at least 1",
            ),
            (world.send(&input, 5, 0), "send: the peer is 5, but the group has 2 ranks"),
        ] {
            assert_eq!(outcome.unwrap_err().to_string(), text);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn in_strict_mode_a_late_rank_does_not_make_a_mismatch_fatal() {
    Job::new(3).with(|_, settings| settings.strict(true)).run(|world| {
        if world.rank() == 2 {
            // Long enough for the others to compare their calls without it.
            std::thread::sleep(Duration::from_millis(2500));
        }
        let error = world.all_reduce(&mut vec![1; 1 + world.rank() % 2], Op::Sum).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[1][..]));
        world.barrier().unwrap();
    });
}

#[test]
fn two_ranks_that_each_reduce_to_the_other_hear_of_it_though_they_drop_the_group() {
    Job::new(2).run(|world| {
        let group = world.subgroup(&[0, 1]).unwrap();
        let outcome = group.reduce(&mut [1u8], Op::Sum, 1 - world.rank());
        drop(group);
        let never = world.rank().to_string();
        let error = outcome.and_then(|()| world.named_barrier(&never)).unwrap_err();
        assert!(error.to_string().ends_with("rank 0 named root 1, rank 1 named root 0"), "{error}");
    });
}

#[test]
fn a_wrong_root_in_the_last_call_is_an_error_though_the_other_rank_has_left() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            world.reduce(&mut [1u8], Op::Sum, 1).unwrap();
            return drop(world.close());
        }
        std::thread::sleep(Duration::from_millis(300));
        let error = world.reduce(&mut [1u8; 2], Op::Sum, 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("passed 2 elements"), "{error}");
    });
    // The rank that leaves sends nothing to the rank that waits for it.
    Job::new(3).run(|world| {
        let outcome = world.gather(&[1u8], &mut [0; 3], if world.rank() == 2 { 1 } else { 0 });
        if world.rank() == 0 {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch);
        }
    });
}

#[test]
fn an_untyped_call_that_lacks_an_argument_is_refused_and_ignores_needless_ones() {
    use allrail::unstable::{RawCall, call};
    use allrail_types::Operation::*;
    Job::new(2).run(|world| {
        for (operation, input, reason) in [
            (AllReduce, None, "all-reduce: it has no reduction"),
            (Broadcast, None, "broadcast: it has no root"),
            (Send, Some(&[1, 2][..]), "send: it has no peer"),
            (AllToAll, None, "all-to-all: it cannot run in place"),
            (AllGatherUneven, Some(&[1]), "all-gather-uneven: there are 0 counts for 2 ranks"),
            (BroadcastTensor, None, "broadcast-tensor: it has no tensor"),
        ] {
            let error = call(&world, RawCall::new(operation, input, &mut [0u32; 2])).unwrap_err();
            assert_eq!(error.to_string(), reason);
        }
        let own = [world.rank() as u32];
        let mut all = [9; 2];
        let gather = RawCall::new(AllGather, Some(&own), &mut all);
        call(&world, gather.op(Op::Max).root(world.rank()).counts(&[5])).unwrap();
        assert_eq!(all, [0, 1]);
    });
}
