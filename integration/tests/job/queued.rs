//! Queued calls, their handles and their buffers.

use allrail::{ErrorKind, Op};
use allrail_integration::{Job, RAILS, TEST_TIMEOUT};
use std::sync::Barrier;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

#[test]
fn the_actors_finish_calls_that_nobody_waits_for() {
    for transport in RAILS {
        Job::new(3).over(transport).run(|world| {
            let queue = |call: u32| {
                world.queue().all_reduce(vec![call; 1 + call as usize * 9973], Op::Sum).unwrap()
            };
            let handles: Vec<_> = (0..30).map(queue).collect();
            while !handles[29].is_done() {
                std::thread::sleep(Duration::from_millis(1));
            }
            for (call, handle) in (0..).zip(handles) {
                assert!(handle.is_done());
                assert!(handle.wait().unwrap().iter().all(|&element| element == 3 * call));
            }
        });
    }
}

#[test]
fn a_handle_can_be_awaited_or_waited_for_with_a_timeout() {
    let waited = Barrier::new(2);
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            waited.wait();
        }
        let handle = world.queue().all_reduce([1, 2], Op::Sum).unwrap();
        if world.rank() == 0 {
            assert!(!handle.wait_timeout(Duration::from_millis(20)));
            waited.wait();
        }
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            assert_eq!(handle.await.unwrap(), [2, 4]);
            world.close().unwrap();
        });
    });
}

#[test]
fn short_calls_agree_though_ranks_block_queue_and_come_late_at_random() {
    for size in [2, 3] {
        Job::new(size).run(|world| {
            let rank = world.rank();
            let mut own = fastrand::Rng::with_seed(rank as u64);
            let mut shared = fastrand::Rng::with_seed(99);
            for call in 0..2000u64 {
                let count = 1 << shared.u32(..12);
                let root = shared.usize(..size);
                if own.u32(..20) == 0 {
                    std::thread::sleep(Duration::from_micros(own.u64(..300)));
                }
                let mut values = vec![call + rank as u64; count];
                if own.bool() {
                    world.all_reduce(&mut values, Op::Max).unwrap();
                } else {
                    values = world.queue().all_reduce(values, Op::Max).unwrap().wait().unwrap();
                }
                assert_eq!(values, vec![call + size as u64 - 1; count]);

                values.fill(call + rank as u64);
                let sent = world.queue().send(values.clone(), (rank + 1) % size, call).unwrap();
                world.broadcast(&mut values, root).unwrap();
                assert_eq!(values, vec![call + root as u64; count]);
                let previous = (rank + size - 1) % size;
                world.receive(&mut values, previous, call).unwrap();
                assert_eq!(values, vec![call + previous as u64; count]);
                sent.wait().unwrap();
            }
        });
    }
}

/// A buffer that sends its last element to a channel when it is dropped.
struct Watched(Vec<u32>, Sender<u32>);

impl AsMut<[u32]> for Watched {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let _ = self.1.send(self.0[self.0.len() - 1]);
    }
}

#[test]
fn a_buffer_outlives_its_handle() {
    let dropped = Barrier::new(2);
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            dropped.wait();
        }
        let (sender, freed) = channel();
        drop(world.queue().all_reduce(Watched(vec![1; 1 << 20], sender.clone()), Op::Sum).unwrap());
        std::mem::forget(
            world.queue().all_reduce(Watched(vec![5; 1 << 20], sender), Op::Sum).unwrap(),
        );
        if world.rank() == 0 {
            assert!(freed.try_recv().is_err());
            dropped.wait();
        }
        assert_eq!(freed.recv_timeout(TEST_TIMEOUT), Ok(2));
        world.close().unwrap();
        assert!(freed.try_recv().is_err());
    });
}

#[test]
fn a_buffer_may_hold_the_last_handle_to_its_communicator() {
    struct Owning([u32; 1], #[expect(unused)] std::sync::Arc<allrail::Communicator>);
    impl AsMut<[u32]> for Owning {
        fn as_mut(&mut self) -> &mut [u32] {
            &mut self.0
        }
    }
    let dropped = Barrier::new(2);
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            let world = std::sync::Arc::new(world);
            drop(world.queue().all_reduce(Owning([1], world.clone()), Op::Sum).unwrap());
            drop(world);
            dropped.wait();
        } else {
            dropped.wait();
            world.all_reduce(&mut [1u32], Op::Sum).unwrap();
            assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::RankLeft);
        }
    });
}

#[test]
fn several_threads_can_call_at_once() {
    for transport in RAILS {
        let totals = Job::new(2).over(transport).run(|world| {
            let calls = |thread: u64| {
                let call = |index: u64| {
                    let values = vec![thread * 1000 + index; 3000];
                    let blocking = |mut values: Vec<_>| {
                        world.all_reduce(&mut values, Op::Sum).map(|()| values).unwrap()
                    };
                    let result = if thread.is_multiple_of(2) {
                        blocking(values)
                    } else {
                        world.queue().all_reduce(values, Op::Sum).unwrap().wait().unwrap()
                    };
                    assert!(result.iter().all(|&element| element == result[0]));
                    result[0]
                };
                (0..200).map(call).sum::<u64>()
            };
            std::thread::scope(|scope| {
                [0, 1, 2, 3]
                    .map(|thread| scope.spawn(move || calls(thread)))
                    .map(|thread| thread.join().unwrap())
            })
        });
        let inputs: u64 =
            (0..4).flat_map(|thread| (0..200).map(move |index| thread * 1000 + index)).sum();
        assert!(totals.iter().all(|total| total.iter().sum::<u64>() == 2 * inputs));
    }
}

#[test]
fn a_full_queue_refuses_at_once() {
    let full = Barrier::new(2);
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            full.wait();
        }
        let handles: Vec<_> = (0..8192).map(|_| world.queue().barrier().unwrap()).collect();
        if world.rank() == 0 {
            assert_eq!(world.queue().barrier().unwrap_err().error.kind(), ErrorKind::Limit);
            full.wait();
        }
        handles.into_iter().for_each(|handle| handle.wait().unwrap());
    });
}
