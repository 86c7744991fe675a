//! The checker passes compressed schedules, and rejects ones that were broken on purpose.

use allrail_schedule::{
    Action, Counts, Defect, Hosts, Networks, Region, Schedule, ScheduleSpec, Space, check,
};
use allrail_types::{Call, Compression, DType, Op, Operation};
use std::sync::Arc;

fn spec(operation: Operation, dtype: DType, hosts: impl IntoIterator<Item = u32>) -> ScheduleSpec {
    let call = Call {
        op: Some(Op::Mean),
        compression: Compression::Int8,
        ..Call::new(operation, dtype, 1000)
    };
    Networks::default().choose(&call, &Arc::new(Hosts::new(hosts)), false).unwrap()
}

fn schedules(spec: &ScheduleSpec, in_place: bool) -> Vec<Schedule> {
    (0..spec.ranks).map(|rank| spec.schedule(rank, in_place)).collect()
}

#[test]
fn compressed_calls_are_right_on_every_layout_of_hosts() {
    let layouts: [fn(u32) -> u32; 6] =
        [|_| 0, |rank| rank, |rank| rank / 4, |rank| rank % 3, u32::isqrt, |rank| rank.max(4)];
    for (ranks, host) in (1..=18).chain([31, 72]).flat_map(|n| layouts.map(|host| (n, host))) {
        for dtype in [DType::F32, DType::BF16] {
            for (operation, in_place) in [
                (Operation::AllReduce, false),
                (Operation::AllReduce, true),
                (Operation::ReduceScatter, false),
            ] {
                let spec = spec(operation, dtype, (0..ranks).map(host));
                let is_one_host = (0..ranks).all(|rank| host(rank) == host(0));
                assert_eq!(spec.compression == Compression::None, is_one_host);
                assert_eq!(check(&spec, &schedules(&spec, in_place), in_place), Ok(()), "{spec:?}");
            }
        }
    }
}

#[test]
fn scratch_space_is_bounded_and_several_segments_run_at_once() {
    for (ranks, per_host) in [(2, 1), (3, 1), (64, 1), (1024, 1), (1024, 8), (100, 7)] {
        for operation in [Operation::AllReduce, Operation::ReduceScatter] {
            let spec = spec(operation, DType::F16, (0..ranks).map(|rank| rank / per_host));
            let layout = spec.layout(Counts::Even(1 << 32), 2, 256 << 10);
            let schedule = spec.schedule(0, false);
            let lanes = ScheduleSpec::lanes(&schedule, &layout, 128);
            assert!(lanes >= 4 && lanes * schedule.scratch_bytes(&layout) <= 32 << 20);
            assert!(layout.block_bytes().is_multiple_of(2 * Compression::CHUNK));
        }
    }
}

/// The defect of three hosts' all-reduce, after `damage` to each of rank 0's steps.
fn broken(mut damage: impl FnMut(&mut Action)) -> Defect {
    let spec = spec(Operation::AllReduce, DType::F32, 0..3);
    let mut schedules = schedules(&spec, false);
    schedules[0].steps.iter_mut().for_each(|step| damage(&mut step.action));
    check(&spec, &schedules, false).unwrap_err()
}

#[test]
fn a_block_that_leaves_its_host_uncompressed_is_found() {
    let defect = broken(|action| {
        if let Action::Send { from, .. } = action {
            *from = Region { space: Space::Input, at: from.holds, ..*from };
        }
    });
    assert!(matches!(&defect, Defect::Misuse(how) if how.contains("must compress")), "{defect:?}");
}

#[test]
fn an_owner_that_keeps_its_exact_result_is_found() {
    let mut totals = None;
    let defect = broken(|action| match action {
        Action::Transcode { sources, inputs, .. } if sources.len() == 3 => {
            totals = Some((sources.clone(), inputs.clone()));
        }
        Action::Transcode { sources, inputs, into } if into.holds == 0 => {
            (*sources, *inputs) = totals.take().unwrap();
        }
        _ => {}
    });
    assert!(matches!(&defect, Defect::WrongResult(how) if how.contains("rank 0's")), "{defect:?}");
}

#[test]
fn a_compressed_block_that_is_copied_or_reduced_as_if_it_were_plain_is_found() {
    for copies in [true, false] {
        let defect = broken(|action| {
            if let Action::Transcode { ref sources, into, .. } = *action
                && !into.is_compressed()
            {
                *action = match copies {
                    true => Action::Copy { from: sources[0], into },
                    false => Action::Reduce { sources: sources.clone(), into, inputs: [3, 3] },
                };
            }
        });
        assert!(matches!(defect, Defect::Misuse(_)), "{defect:?}");
    }
}
