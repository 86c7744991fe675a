//! The checker passes every algorithm, and rejects schedules that were broken on purpose.

use allrail_schedule::Pattern::{self, *};
use allrail_schedule::{
    Action, Combine, Defect, Hosts, Networks, Order, Position, Schedule, ScheduleSpec, check,
};
use allrail_types::Algorithm::{self, *};
use allrail_types::{Call, DType, Op, Operation};
use std::sync::Arc;

fn schedules(spec: &ScheduleSpec, in_place: bool) -> Vec<Schedule> {
    (0..spec.ranks).map(|rank| spec.schedule(rank, in_place)).collect()
}

const PATTERNS: [Pattern; 7] =
    [AllReduce, Reduce, Broadcast, AllGather, Gather, Scatter, ReduceScatter];
const FLAT: [Algorithm; 8] =
    [Centralized, Tree(1), Tree(2), Tree(5), Ring, RecursiveDoubling, RecursiveHalving, Pairwise];

/// Proves `spec` in all its forms, with a root that is neither first nor last where it can.
fn prove(mut spec: ScheduleSpec) {
    let has_root = matches!(spec.pattern, Reduce | Broadcast | Gather | Scatter);
    spec.root = if has_root { spec.ranks * 2 / 3 } else { 0 };
    let in_place: &[_] = if matches!(spec.pattern, AllReduce | Reduce | AllGather) {
        &[false, true]
    } else {
        &[false]
    };
    for &in_place in in_place {
        // Any algorithm may be asked for a mean of `f16`.
        if spec.order == Order::Any && matches!(spec.pattern, AllReduce | Reduce | ReduceScatter) {
            spec.widens = in_place == spec.ranks.is_multiple_of(3);
        }
        assert_eq!(check(&spec, &schedules(&spec, in_place), in_place), Ok(()), "{spec:?}");
    }
}

#[test]
fn every_algorithm_is_right_for_1_to_33_ranks() {
    for ranks in 1..=33 {
        PATTERNS.into_iter().for_each(|pattern| {
            FLAT.into_iter()
                .for_each(|algorithm| prove(ScheduleSpec::flat(pattern, algorithm, ranks)))
        });
        prove(ScheduleSpec::flat(AllToAll, Pairwise, ranks));
        for pattern in [AllGather, ReduceScatter] {
            prove(ScheduleSpec {
                contiguous: true,
                ..ScheduleSpec::flat(pattern, RecursiveHalving, ranks)
            });
        }
        for (pattern, algorithm) in [
            (AllReduce, Centralized),
            (AllReduce, Pairwise),
            (Reduce, Centralized),
            (Reduce, Pairwise),
            (ReduceScatter, Pairwise),
        ] {
            prove(ScheduleSpec {
                order: Order::ByRank,
                ..ScheduleSpec::flat(pattern, algorithm, ranks)
            });
        }
    }
    prove(ScheduleSpec {
        order: Order::ByRank,
        ..ScheduleSpec::flat(AllReduce, RecursiveDoubling, 2)
    });
}

/// Proves every spec that a sum of floats gets by default, at any size.
fn prove_defaults(positions: impl IntoIterator<Item = Position>) {
    let positions = Vec::from_iter(positions);
    let ranks = positions.len() as u32;
    let hosts = Arc::new(Hosts::positioned(positions));
    let mut specs = std::collections::HashSet::new();
    for operation in [Operation::AllReduce, Operation::Reduce, Operation::ReduceScatter] {
        for (dtype, cores) in [(DType::F32, None), (DType::BF16, None), (DType::F16, Some(2))] {
            let networks =
                Networks { cores: cores.filter(|_| hosts.count() == 1), ..Networks::default() };
            for count in (0..30).map(|power| 1 << power) {
                let call = Call { op: Some(Op::Sum), ..Call::new(operation, dtype, count) };
                specs.insert(networks.choose(&call, &hosts, false).unwrap());
            }
        }
    }
    for spec in specs {
        assert!(spec.order == Order::Balanced || ranks <= 2, "{spec:?}");
        assert_eq!(spec.hosts.is_some(), (2..ranks).contains(&hosts.count()), "{spec:?}");
        prove(spec);
    }
}

#[test]
fn default_sums_follow_the_balanced_tree_at_every_size() {
    let layouts: [fn(u32) -> u32; 6] =
        [|_| 0, |rank| rank, |rank| rank / 4, |rank| rank % 3, u32::isqrt, |rank| rank.max(4)];
    for (ranks, host) in
        (1..=18).chain([31, 64]).flat_map(|ranks| layouts.map(|host| (ranks, host)))
    {
        // The order of the ring must make no difference.
        prove_defaults((0..ranks).map(|rank| Position { host: host(rank), place: ranks - rank }));
    }
}

#[test]
fn every_root_is_right() {
    for pattern in [Reduce, Broadcast, Gather, Scatter] {
        for (algorithm, root) in
            FLAT.into_iter().flat_map(|algorithm| (0..7).map(move |root| (algorithm, root)))
        {
            let can_balance = pattern == Reduce && !matches!(algorithm, Tree(_) | Ring);
            let order = if can_balance { Order::Balanced } else { Order::Any };
            let spec = ScheduleSpec { root, order, ..ScheduleSpec::flat(pattern, algorithm, 7) };
            assert_eq!(check(&spec, &schedules(&spec, false), false), Ok(()), "{spec:?}");
        }
    }
}

#[test]
fn every_pair_of_levels_is_right_on_uneven_and_interleaved_hosts() {
    for ranks in 2..=33u32 {
        for (index, levels) in
            (0..).zip(FLAT.into_iter().flat_map(|within| FLAT.map(|across| [within, across])))
        {
            // Up to 7 ranks get all pairs, and larger groups every seventh.
            if ranks < 8 || index % 7 == ranks % 7 {
                let host =
                    |rank: u32| if index % 2 == 0 { rank % (2 + index % 3) } else { rank.isqrt() };
                let hosts = Some(Arc::new(Hosts::new((0..ranks).map(host))));
                PATTERNS.into_iter().for_each(|pattern| {
                    prove(ScheduleSpec {
                        levels,
                        hosts: hosts.clone(),
                        ..ScheduleSpec::flat(pattern, Ring, ranks)
                    })
                });
            }
        }
    }
}

#[test]
fn a_ring_in_any_order_is_right_and_keeps_to_neighbours() {
    for ranks in [3, 4, 7, 12] {
        let place = |rank: u32| rank * 5 % ranks;
        let positions = (0..ranks).map(|rank| Position { host: rank, place: place(rank) });
        let ring = Some(Arc::new(Hosts::positioned(positions)));
        for pattern in PATTERNS {
            let spec =
                ScheduleSpec { ring: ring.clone(), ..ScheduleSpec::flat(pattern, Ring, ranks) };
            for (rank, schedule) in (0..).zip(schedules(&spec, false)) {
                let steps = |peer| (place(peer) + ranks - place(rank)) % ranks;
                assert!(
                    schedule.peers().all(|peer| [1, ranks - 1].contains(&steps(peer))),
                    "{spec:?}"
                );
            }
            prove(spec);
        }
    }
}

#[test]
fn a_one_way_ring_is_right_and_sends_to_one_neighbour() {
    for ranks in 2..=12 {
        let spec = ScheduleSpec { one_way: true, ..ScheduleSpec::flat(AllReduce, Ring, ranks) };
        for (rank, schedule) in (0..).zip(schedules(&spec, false)) {
            let receivers = (0..ranks).filter(|&peer| schedule.send_step(peer, 0).is_some());
            assert_eq!(Vec::from_iter(receivers), [(rank + ranks - 1) % ranks]);
        }
        let hosts = Some(Arc::new(Hosts::new((0..2 * ranks).map(|rank| rank / 2))));
        prove(ScheduleSpec { levels: [Tree(2), Ring], hosts, ranks: 2 * ranks, ..spec.clone() });
        prove(spec);
    }
}

#[test]
fn large_groups_are_right() {
    for ranks in [1000, 1024] {
        for (pattern, algorithm) in [
            (AllReduce, RecursiveDoubling),
            (AllReduce, Tree(3)),
            (Broadcast, Ring),
            (Reduce, RecursiveDoubling),
            (Gather, Tree(4)),
        ] {
            prove(ScheduleSpec::flat(pattern, algorithm, ranks));
        }
        let hosts = Some(Arc::new(Hosts::new((0..ranks).map(|rank| rank / 32))));
        prove(ScheduleSpec {
            levels: [Tree(2), Ring],
            hosts,
            ..ScheduleSpec::flat(AllReduce, Ring, ranks)
        });
    }
    [Ring, RecursiveHalving]
        .into_iter()
        .for_each(|algorithm| prove(ScheduleSpec::flat(AllReduce, algorithm, 200)));
}

#[test]
fn a_ring_is_in_no_promised_order_and_a_gather_to_another_root_is_no_gather() {
    let ring = ScheduleSpec::flat(AllReduce, Ring, 4);
    for order in [Order::ByRank, Order::Balanced] {
        let defect =
            check(&ScheduleSpec { order, ..ring.clone() }, &schedules(&ring, false), false);
        assert!(
            matches!(&defect, Err(Defect::WrongResult(how)) if how.contains("order")),
            "{defect:?}"
        );
    }
    let gather = ScheduleSpec::flat(Gather, Tree(2), 4);
    assert!(
        check(&ScheduleSpec { root: 1, ..gather.clone() }, &schedules(&gather, false), false)
            .is_err()
    );
}

fn broken(
    algorithm: Algorithm,
    ranks: u32,
    in_place: bool,
    damage: impl FnOnce(&mut [Schedule]),
) -> Defect {
    let spec = ScheduleSpec::flat(AllReduce, algorithm, ranks);
    let mut schedules = schedules(&spec, in_place);
    damage(&mut schedules);
    check(&spec, &schedules, in_place).unwrap_err()
}

fn combines(schedule: &mut Schedule) -> impl Iterator<Item = &mut Option<Combine>> {
    schedule.steps.iter_mut().filter_map(|step| match &mut step.action {
        Action::Receive { combine, .. } => Some(combine),
        _ => None,
    })
}

#[test]
fn a_lost_contribution_is_found() {
    let defect = broken(Ring, 2, false, |all| *combines(&mut all[0]).next().unwrap() = None);
    assert!(
        matches!(&defect, Defect::WrongResult(how) if how.contains("whole reduction")),
        "{defect:?}"
    );
}

#[test]
fn a_double_contribution_is_found() {
    let defect = broken(RecursiveDoubling, 3, false, |all| {
        let Action::Send { from, .. } = all[2].steps[0].action else { panic!() };
        *combines(&mut all[2]).next().unwrap() = Some(Combine {
            with: from,
            incoming_first: true,
            incoming_wide: false,
            inputs: [3, 1],
        });
    });
    assert!(matches!(&defect, Defect::WrongResult(how) if how.contains("twice")), "{defect:?}");
}

#[test]
fn a_miscounted_mean_is_found() {
    let defect = broken(Ring, 4, false, |all| {
        combines(&mut all[0]).flatten().for_each(|c| c.inputs = [2, 2])
    });
    assert!(matches!(&defect, Defect::WrongResult(how) if how.contains("mean")), "{defect:?}");
}

#[test]
fn a_different_order_of_operands_is_found() {
    let defect = broken(RecursiveDoubling, 2, false, |all| {
        combines(&mut all[1]).flatten().for_each(|combine| combine.incoming_first ^= true);
    });
    assert!(matches!(&defect, Defect::WrongResult(how) if how.contains("order")), "{defect:?}");
}

#[test]
fn receives_that_wait_for_each_other_are_found() {
    let defect = broken(RecursiveDoubling, 2, false, |all| {
        for schedule in all {
            schedule.steps[0].unlocks.push(1);
            schedule.steps[1].waits += 1;
        }
    });
    assert!(matches!(defect, Defect::Deadlock(_)), "{defect:?}");
}

#[test]
fn overwriting_a_source_that_is_being_sent_is_found() {
    let defect = broken(RecursiveDoubling, 2, true, |all| {
        let copy = all[0].steps[0].unlocks.pop().unwrap();
        all[0].steps[copy as usize].waits -= 1;
    });
    assert!(matches!(defect, Defect::Race(_)), "{defect:?}");
}

#[test]
fn a_block_in_the_wrong_place_is_found() {
    let defect = broken(Ring, 3, false, |all| {
        let Action::Send { from, .. } = &mut all[2].steps[0].action else { panic!() };
        from.at = 1;
        from.holds = 1;
    });
    assert!(matches!(defect, Defect::Misuse(_)), "{defect:?}");
}
