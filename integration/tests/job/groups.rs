//! Sub-groups, named barriers, aborts and timeouts.

use allrail::{ErrorKind, Op};
use allrail_integration::{Job, RAILS};
use std::time::Duration;

#[test]
fn a_split_orders_by_key_and_groups_nest() {
    Job::new(6).run(|world| {
        let rank = world.rank();
        let Some(half) =
            world.split((rank < 5).then_some(rank as u64 % 2), -(rank as i64)).unwrap()
        else {
            return assert_eq!(rank, 5);
        };
        let expected = if rank % 2 == 0 { &[4, 2, 0][..] } else { &[3, 1] };
        let mut gathered = vec![0; half.size()];
        half.all_gather(&[rank as u64], &mut gathered).unwrap();
        assert!(
            half.world_ranks() == expected
                && gathered.iter().map(|&rank| rank as usize).eq(expected.iter().copied())
        );
        if half.rank() < 2 {
            let mut mean = [rank as f32];
            half.subgroup(&[1, 0]).unwrap().all_reduce(&mut mean, Op::Mean).unwrap();
            assert_eq!(mean, [if rank % 2 == 0 { 3.0 } else { 2.0 }]);
        }
    });
}

#[test]
fn a_bad_list_is_refused() {
    Job::new(1).run(|world| {
        for (list, reason) in [
            (&[][..], "not in the list"),
            (&[0, 0], "rank 0 is given twice"),
            (&[0, 1], "has no rank 1"),
        ] {
            assert!(world.subgroup(list).unwrap_err().to_string().contains(reason));
        }
    });
}

#[test]
fn groups_progress_independently_even_with_the_same_members() {
    for transport in RAILS {
        Job::new(2).over(transport).with(|_, settings| settings.memory(1 << 20)).run(|world| {
            let groups = [(); 2].map(|()| world.subgroup(&[0, 1]).unwrap());
            // A rank's first call matches the other rank's second. Until then it waits, and holds
            // all the credit.
            let [first, second] = [world.rank(), 1 - world.rank()];
            let stuck =
                groups[first].queue().all_reduce(vec![first as u32 + 1; 1 << 20], Op::Sum).unwrap();
            world.barrier().unwrap();
            let mut values = vec![second as u32 + 1; 1 << 20];
            groups[second].all_reduce(&mut values, Op::Sum).unwrap();
            drop(groups);
            assert_eq!(
                [stuck.wait().unwrap()[777], values[777]],
                [first, second].map(|group| 2 * group as u32 + 2)
            );
        });
    }
}

#[test]
fn a_group_outlives_a_rank_that_is_not_in_it() {
    Job::new(3).run(|world| {
        if world.rank() != 1 {
            let pair = world.subgroup(&[0, 2]).unwrap();
            assert_eq!(world.barrier().unwrap_err().ranks(), [1]);
            pair.all_reduce(&mut [1], Op::Sum).unwrap();
            pair.named_barrier("end").unwrap();
        }
    });
}

#[test]
fn a_named_barrier_names_who_is_missing_and_can_be_waited_for_again() {
    Job::new(3).run(|world| {
        let other = world.queue().named_barrier("other").unwrap();
        if world.rank() == 0 {
            let error = world.with_timeout(Duration::from_millis(100)).unwrap().named_barrier("save").unwrap_err();
            assert_eq!(error.to_string(), r#"barrier "save" of group world timed out after 100ms: ranks 1 and 2 did not arrive"#);
        }
        world.barrier().unwrap();
        world.named_barrier("save").unwrap();
        other.wait().unwrap();
        assert_eq!(world.named_barrier(&"x".repeat(257)).unwrap_err().kind(), ErrorKind::Invalid);
    });
}

#[test]
fn an_abort_reaches_every_rank_and_every_kind_of_wait() {
    let waiting = std::sync::Barrier::new(4);
    let errors = Job::new(4).run(|world| {
        let group = world.subgroup(&[0, 1, 2, 3]).unwrap();
        waiting.wait();
        match world.rank() {
            0 => group.barrier(),
            1 => world.receive(&mut [0u8], None, 0).map(drop),
            2 => world.named_barrier("never"),
            _ => {
                world.abort("out of data");
                world.health()
            }
        }
    });
    assert!(
        errors
            .iter()
            .all(|error| error.as_ref().unwrap_err().to_string() == "rank 3 aborted: out of data"),
        "{errors:?}"
    );
}

#[test]
fn a_timeout_can_be_changed_under_a_running_call() {
    Job::new(2).with(|_, settings| settings.timeout(None)).run(|world| {
        assert_eq!(world.set_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::Invalid);
        let handle = if world.rank() == 0 {
            world.queue().barrier()
        } else {
            world.queue().named_barrier("never")
        }
        .unwrap();
        if world.rank() == 0 {
            world.set_timeout(Duration::from_millis(50)).unwrap();
        }
        assert_eq!(
            handle.wait().unwrap_err().to_string(),
            "call 0 of group world (barrier) timed out after 50ms: rank 1 did not make the call (ALLRAIL_TIMEOUT)"
        );
    });
}

#[test]
fn a_new_timeout_reaches_a_named_barrier_that_waits() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            let handle = world.queue().named_barrier("alone").unwrap();
            world.set_timeout(std::time::Duration::from_millis(50)).unwrap();
            assert!(handle.wait().unwrap_err().to_string().contains("timed out after 50ms"));
            world.set_timeout(None).unwrap();
        }
        world.barrier().unwrap();
    });
}
