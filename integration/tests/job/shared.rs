//! Buffers from allrail's allocator, which peers on the same host read without a copy.

use allrail::{Algorithm, Buffer, ErrorKind, Group, Op, RailThreads, Reduction};
use allrail_integration::{Job, RAILS};
use std::sync::Barrier;
use std::time::Duration;

/// The first elements of a buffer that is large enough for zero-copy sends.
#[derive(Debug)]
struct ZeroCopyBuffer(Buffer<u32>, usize);

impl ZeroCopyBuffer {
    fn new(world: &Group, count: usize) -> Self {
        Self(world.allocate(9 << 20).unwrap(), count)
    }
}

impl AsRef<[u32]> for ZeroCopyBuffer {
    fn as_ref(&self) -> &[u32] {
        &self.0[..self.1]
    }
}

impl AsMut<[u32]> for ZeroCopyBuffer {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0[..self.1]
    }
}

#[test]
fn every_kind_of_call_works_on_them_and_on_a_mix_with_heap_buffers() {
    for (rail, threads) in
        RAILS.into_iter().flat_map(|rail| [(rail, RailThreads::Off), (rail, RailThreads::On)])
    {
        Job::new(3).over(rail).with(move |_, settings| settings.rail_threads(threads)).run(
            |world| {
                let me = world.rank() as u32;
                for (round, count) in (1..).zip([0, 3, 30_003, 1_200_000, 90_000]) {
                    let mut own = ZeroCopyBuffer::new(&world, count + 1);
                    let mut heap = vec![0; count];
                    let mut room = ZeroCopyBuffer::new(&world, count);
                    let output = room.as_mut();
                    assert!(output.iter().all(|&value| value == 0));
                    let input =
                        if me == round % 4 { &mut heap[..] } else { &mut own.as_mut()[1..] };
                    let is = |values: &[u32], factor: u32| {
                        (0..).zip(values).all(|(index, &value)| value == (index + round) * factor)
                    };
                    (0..)
                        .zip(&mut *input)
                        .for_each(|(index, value)| *value = (index + round) * (me + 1));
                    // Arrive late, so that the peers' pieces come before this rank's call.
                    std::thread::sleep(Duration::from_millis(10 * u64::from(me)));
                    world.all_reduce_into(input, output, Op::Sum).unwrap();
                    assert!(is(output, 6));
                    let to = (world.rank() + 1) % 3;
                    let from = (world.rank() + 2) % 3;
                    world.batch().send(input, to, 0).receive(output, from, 0).run().unwrap();
                    assert!(is(output, from as u32 + 1));
                    world.all_reduce(input, Op::Max).unwrap();
                    assert!(is(input, 3));
                    let room = world.queue().broadcast(room, 1).unwrap().wait().unwrap();
                    assert!(is(room.as_ref(), 1));
                }
                world.close().unwrap();
            },
        );
    }
}

#[test]
fn outputs_that_are_streamed_are_whole_at_any_alignment() {
    const COUNT: u32 = (4 << 20) + 6;
    Job::new(2).run(|world| {
        let input = Vec::from_iter((0..COUNT).map(|index| index + world.rank() as u32));
        let mut room = world.allocate::<u32>(COUNT as usize + 16).unwrap();
        for start in [0, 3] {
            room.fill(u32::MAX);
            let output = &mut room[start..][..COUNT as usize];
            world.all_reduce_into(&input, output, Op::Sum).unwrap();
            assert!((0..).zip(&*output).all(|(index, &sum)| sum == 2 * index + 1));
            world.all_gather(&input[..COUNT as usize / 2], output).unwrap();
            assert!(output.iter().copied().eq((0..COUNT / 2).chain(1..=COUNT / 2)));
            assert_eq!(room.iter().filter(|&&value| value == u32::MAX).count(), 16);
        }
        world.close().unwrap();
    });
}

#[test]
fn a_rank_that_gives_up_and_reuses_its_buffer_causes_no_wrong_sum() {
    const PIECE: usize = (128 << 10) / size_of::<u32>();
    static BUFFER_REUSED: Barrier = Barrier::new(2);
    // A piece that arrives before its call is copied at once. Only a later piece is read without a
    // copy.
    for first in [0, 1] {
        Job::new(2).run(move |world| {
            let mut input = ZeroCopyBuffer::new(&world, PIECE);
            let output = vec![0; PIECE];
            input.as_mut().fill(1);
            let is_slow = world.rank() == 1;
            let sum = Reduction::custom(move |sums: &mut [u32], more: &[u32]| {
                if is_slow {
                    BUFFER_REUSED.wait();
                }
                sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
            });
            let timeout = Duration::from_secs(if is_slow { 90 } else { 2 });
            let group =
                world.with_algorithm(Algorithm::RecursiveDoubling).with_timeout(timeout).unwrap();
            if world.rank() != first {
                world.receive(&mut [0u8], first, 0).unwrap();
            }
            let call = group.queue().all_reduce_into(input, output, sum).unwrap();
            if world.rank() == first {
                // This send fails if the call has timed out meanwhile.
                let _ = world.send(&[0u8], 1 - first, 0);
            }
            let (mut input, outcome) = match call.wait() {
                Ok((input, output)) => (input, Ok(output)),
                Err(failed) => (failed.buffers.0, Err(failed.error)),
            };
            if !is_slow {
                input.as_mut().fill(1000);
                BUFFER_REUSED.wait();
            }
            match outcome {
                Ok(sums) => assert!(first == 0 && sums == [2; PIECE]),
                Err(error) => assert_ne!(error.kind(), ErrorKind::Invalid),
            }
        });
    }
}
