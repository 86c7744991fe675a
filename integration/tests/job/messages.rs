//! Sends and receives.

use allrail::{ErrorKind, Op};
use allrail_integration::{Job, RAILS};
use std::time::Duration;

const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn messages_keep_their_order_for_each_peer_and_tag() {
    for transport in RAILS {
        Job::new(3).over(transport).run(|world| {
            let message = |rank: usize, tag: u64, number: usize| {
                vec![(rank * 1000 + number) as u64 ^ tag; number * number * 37]
            };
            for (number, tag) in (0..30).flat_map(|number| [(number, 0), (number, u64::MAX)]) {
                world.send(&message(world.rank(), tag, number), 0, tag).unwrap();
            }
            world.barrier().unwrap();
            for (tag, from) in [u64::MAX, 0]
                .into_iter()
                .flat_map(|tag| [2, 0, 1].map(|from| (tag, from)))
                .filter(|_| world.rank() == 0)
            {
                for expected in (0..30).map(|number| message(from, tag, number)) {
                    let mut got = vec![0; expected.len()];
                    assert_eq!(world.receive(&mut got, from, tag), Ok(from));
                    assert!(got == expected);
                }
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_receive_from_any_rank_reports_the_sender_as_a_rank_of_its_group() {
    Job::new(4).run(|world| {
        let group = world.subgroup(&[3, 2, 1, 0]).unwrap();
        if group.rank() > 0 {
            return group.send_acknowledged(&[group.rank() as u32], 0, 5).unwrap();
        }
        let handles = [(); 3].map(|()| group.queue().receive([0u32], None, 5).unwrap());
        let mut got = handles.map(|handle| handle.wait().unwrap());
        got.sort_unstable();
        assert_eq!(got, [([1], 1), ([2], 2), ([3], 3)]);
        assert_eq!(group.receive(&mut [0u32], None, 5).unwrap_err().kind(), ErrorKind::RankLeft);
    });
}

#[test]
fn a_batch_cannot_deadlock_even_with_no_room_anywhere() {
    for transport in RAILS {
        Job::new(3).over(transport).with(|_, settings| settings.memory(0).inbox(0)).run(|world| {
            let own = vec![world.rank() as u8; 1 << 20];
            let mut got = [(); 3].map(|()| vec![9u8; 1 << 20]);
            let sends = (0..3).fold(world.batch(), |batch, to| batch.send(&own, to, 1));
            let batch = got
                .iter_mut()
                .enumerate()
                .fold(sends, |batch, (from, buffer)| batch.receive(buffer, from, 1));
            assert_eq!(batch.run().unwrap(), [0, 1, 2]);
            assert!(got.iter().zip(0..).all(|(buffer, from)| *buffer == vec![from; 1 << 20]));
        });
    }
}

#[test]
fn an_acknowledged_send_needs_no_receive_within_the_inbox_and_waits_beyond_it() {
    for transport in RAILS {
        Job::new(2).over(transport).with(|_, settings| settings.inbox(3 << 20)).run(|world| {
            let mut buffer = vec![7u8; 2 << 20];
            if world.rank() == 0 {
                world.send_acknowledged(&buffer, 1, 1).unwrap();
                let second = world.queue().send_acknowledged(buffer, 1, 2).unwrap();
                assert!(!second.wait_timeout(MOMENT));
                world.barrier().unwrap();
                // Receiving the first makes room for the second.
                second.wait().unwrap();
                return;
            }
            world.barrier().unwrap();
            world.receive(&mut buffer, 0, 1).unwrap();
            assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::RankLeft);
            buffer.fill(0);
            world.receive(&mut buffer, 0, 2).unwrap();
            assert!(buffer.iter().all(|&byte| byte == 7));
        });
    }
}

#[test]
fn a_timeout_or_a_wrong_buffer_loses_no_message_and_leaves_the_group_usable() {
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            let error = world.with_timeout(MOMENT).unwrap().receive(&mut [0f32; 3], 0, 9).unwrap_err();
            assert_eq!(error.to_string(), "a receive with tag 9 in group world timed out after 100ms on rank 1: rank 0 did not send it");
        }
        world.barrier().unwrap();
        if world.rank() == 0 {
            world.send(&[1f32, 2.0, 3.0], 1, 9).unwrap();
        } else {
            let error = world.receive(&mut [0i32; 4], 0, 9).unwrap_err();
            assert_eq!(error.to_string(), "tag 9 of group world: rank 0 sent 3 f32 elements, but rank 1 expects 4 i32 elements");
            let mut got = [0f32; 3];
            world.receive(&mut got, 0, 9).unwrap();
            assert_eq!(got, [1.0, 2.0, 3.0]);
        }
        world.all_reduce(&mut [1], Op::Sum).unwrap();
        world.health().unwrap();
    });
}

#[test]
fn a_message_can_be_pinned_to_either_rail_from_either_end() {
    Job::new(3)
        .with(|rank, settings| if rank == 2 { settings.transport(RAILS[1]) } else { settings })
        .run(|world| {
            let tcp = world.with_rail(" TCP").unwrap();
            let rank = world.rank();
            if rank == 2 {
                assert_eq!(
                    world.with_rail("shm").unwrap_err().to_string(),
                    r#"this rank has no rail "shm": expected one of tcp:lo"#
                );
                return tcp.send_acknowledged(&[2u8], 0, 0).unwrap();
            }
            let shm = world.with_rail("shm").unwrap();
            for (group, sender) in [(&tcp, 1), (&tcp, 0), (&shm, 1), (&shm, 0)] {
                let mut values = vec![rank as u32; 300_000];
                if rank == sender {
                    group.send(&values, 1 - rank, 0)
                } else {
                    group.receive(&mut values, sender, 0).map(drop)
                }
                .unwrap();
                assert_eq!(values[299_999], sender as u32);
            }
            if rank == 0 {
                assert!(
                    shm.send(&[0u8], 2, 0)
                        .unwrap_err()
                        .to_string()
                        .contains("does not reach rank 2")
                );
                let unpinned = world.with_timeout(MOMENT).unwrap();
                let hint = "with that tag is pinned to tcp:lo, but the receive is not pinned";
                let error = |_| unpinned.receive(&mut [0u8], 2, 0).unwrap_err().to_string();
                assert!((0..600).map(error).any(|error| error.ends_with(hint)));
                assert_eq!(tcp.receive(&mut [0u8], 2, 0), Ok(2));
            }
        });
}

#[test]
fn a_leaver_fails_the_messages_that_need_it_and_closing_cancels_receives() {
    let posted = std::sync::Barrier::new(2);
    Job::new(2).with(|_, settings| settings.inbox(0)).run(|world| {
        let receive = world.queue().receive([0u8], 1 - world.rank(), 1).unwrap();
        let send =
            (world.rank() == 0).then(|| world.queue().send_acknowledged([0u8], 1, 2).unwrap());
        posted.wait();
        if let Some(send) = send {
            assert_eq!(
                receive.wait().unwrap_err().to_string(),
                "rank 1 has left, but a receive with tag 1 in group world needs it"
            );
            assert_eq!(send.wait().unwrap_err().error.kind(), ErrorKind::RankLeft);
            assert_eq!(world.send(&[0u8], 1, 3).unwrap_err().kind(), ErrorKind::RankLeft);
        } else {
            world.close().unwrap();
            assert_eq!(receive.wait().unwrap_err().error.kind(), ErrorKind::Closed);
        }
    });
}

#[test]
fn pinned_and_unpinned_messages_may_share_a_tag() {
    Job::new(2).run(|world| {
        let tcp = world.with_rail("tcp").unwrap();
        for (number, group) in (0..200u32).zip([&tcp, &world].into_iter().cycle()) {
            let mut value = [number * (1 - world.rank() as u32)];
            match world.rank() {
                0 => group.send(&value, 1, 0).unwrap(),
                _ => _ = group.receive(&mut value, 0, 0).unwrap(),
            }
            assert_eq!(value, [number]);
        }
    });
}

#[test]
fn polling_with_a_short_timeout_never_breaks_off_a_message() {
    Job::new(2).over(RAILS[1]).with(|_, settings| settings.inbox(0)).run(|world| {
        let polling = world.with_timeout(Duration::from_millis(1)).unwrap();
        for round in 1..6 {
            let mut values = vec![round * (1 - world.rank() as u8); 48 << 20];
            if world.rank() == 0 {
                std::thread::sleep(MOMENT);
                world.send(&values, 1, 0).unwrap();
                continue;
            }
            while let Err(error) = polling.receive(&mut values, 0, 0) {
                assert_eq!((error.kind(), world.health()), (ErrorKind::Timeout, Ok(())));
            }
            assert_eq!([values[0], values[values.len() - 1]], [round; 2]);
        }
    });
}

#[test]
fn batches_that_are_stuck_on_a_mismatch_end_with_it() {
    Job::new(2).with(|_, settings| settings.memory(0).inbox(0)).run(|world| {
        let peer = 1 - world.rank();
        let own = vec![0u8; 1 << 20];
        let error = world.batch().send(&own, peer, 0).receive(&mut [0u8; 5], peer, 0).run();
        let error = error.unwrap_err().to_string();
        assert!(error.contains("sent 1048576 u8 elements") && error.ends_with("5 u8 elements"));
    });
}

#[test]
fn a_batch_with_no_room_posts_nothing() {
    Job::new(1).run(|world| {
        let _waiting = Vec::from_iter((0..8191).map(|_| world.queue().receive([0u8], 0, 1)));
        let error = world.batch().send(&[1u8], 0, 2).receive(&mut [0u8], 0, 2).run().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Limit);
        let error = world.with_timeout(MOMENT).unwrap().receive(&mut [0u8], 0, 2).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
    });
}

#[test]
fn a_small_message_gets_room_in_the_inbox_before_a_large_one_that_waits() {
    Job::new(2).with(|_, settings| settings.inbox(10_000)).run(|world| {
        let sizes = [5000, 4000, 9000, 3000];
        if world.rank() == 0 {
            let send = |(tag, size)| world.queue().send_acknowledged(vec![1u8; size], 1, tag);
            let mut sends = Vec::from_iter((0..).zip(sizes).map(send));
            world.barrier().unwrap();
            sends.pop().unwrap().unwrap().wait().unwrap();
            world.barrier().unwrap();
            return sends.into_iter().for_each(|send| drop(send.unwrap().wait().unwrap()));
        }
        for (tag, size) in (0..).zip(sizes) {
            if tag < 2 {
                world.barrier().unwrap();
            }
            world.receive(&mut vec![0u8; size], 0, tag).unwrap();
        }
    });
}
