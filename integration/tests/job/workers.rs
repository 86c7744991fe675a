//! Ranks whose workers and rail threads share the copying and arithmetic.

use crate::rails::sum;
use allrail::{Algorithm, Compression, ErrorKind, Op, RailThreads, Reduction, Transport};
use allrail_integration::{Job, RAILS, TEST_TIMEOUT};
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The fewest `u32`s for which a blocking call is left to the workers.
const LARGE: usize = 4 << 20;

fn job(size: usize, transport: Transport) -> Job {
    let job = Job::new(size).over(transport);
    job.with(|_, settings| settings.workers(2).rail_threads(RailThreads::On))
}

/// Waits for a call without driving it, so that the actors do all the work.
fn leave_to_actors<B>(pending: allrail::Pending<B>) -> Result<B, allrail::Failed<B>> {
    while !pending.is_done() {
        std::thread::sleep(Duration::from_millis(1));
    }
    pending.wait()
}

#[test]
fn results_are_right_on_every_rail_and_with_several_connections() {
    for (transport, connections) in [(Transport::Shm, 1), (Transport::Tcp, 1), (Transport::Tcp, 4)]
    {
        let job = job(3, transport).with(move |_, settings| settings.connections(connections));
        job.run(|world| {
            let rank = world.rank();
            [LARGE as u32 + 77, 5].into_iter().for_each(|count| sum(&world, count));
            for algorithm in [Algorithm::Ring, Algorithm::Pairwise, Algorithm::RecursiveHalving] {
                let values = Vec::from_iter((0..700_001).map(|index| index + rank as u32));
                let pending = world.with_algorithm(algorithm).queue().all_reduce(values, Op::Sum);
                let values = leave_to_actors(pending.unwrap()).unwrap();
                assert!(values.into_iter().eq((0..700_001).map(|index| 3 * index + 3)));
            }
            let compressed = world.with_compression(Compression::Bf16);
            let pending = compressed.queue().all_reduce(vec![rank as f32; 700_001], Op::Sum);
            assert!(leave_to_actors(pending.unwrap()).unwrap() == vec![3.0; 700_001]);
            // This one goes through the inbox, since no receive waits for it.
            world.send(&vec![rank as u8; 3 << 20], (rank + 1) % 3, 0).unwrap();
            world.barrier().unwrap();
            let mut received = vec![9; 3 << 20];
            let sender = world.receive(&mut received, (rank + 2) % 3, 0).unwrap();
            assert!(received == vec![sender as u8; 3 << 20]);
            world.close().unwrap();
        });
    }
}

#[test]
fn two_threads_reduce_at_once_while_the_engine_is_unlocked() {
    for transport in RAILS {
        job(3, transport).run(|world| {
            let running = Arc::new(AtomicUsize::new(0));
            let has_overlapped = Arc::new(AtomicBool::new(false));
            let threads = Arc::new(Mutex::new(HashSet::new()));
            let shared = (running, has_overlapped.clone(), threads.clone());
            let add = Reduction::custom(move |into: &mut [u32], other: &[u32]| {
                let (running, has_overlapped, threads) = &shared;
                threads.lock().unwrap().insert(std::thread::current().id());
                // Under the engine's lock, no second reduction could ever start meanwhile.
                has_overlapped.fetch_or(running.fetch_add(1, SeqCst) > 0, SeqCst);
                if !has_overlapped.load(SeqCst) {
                    std::thread::sleep(Duration::from_millis(20));
                }
                into.iter_mut().zip(other).for_each(|(into, other)| *into += other);
                running.fetch_sub(1, SeqCst);
            });
            let mut values = vec![1; LARGE];
            world.with_algorithm(Algorithm::Pairwise).all_reduce(&mut values, &add).unwrap();
            assert!(values == vec![3; LARGE]);
            assert!(has_overlapped.load(SeqCst) && threads.lock().unwrap().len() > 1);
        });
    }
}

#[test]
fn a_failed_call_keeps_its_buffer_until_the_workers_have_let_go() {
    for transport in RAILS {
        job(3, transport).run(|world| {
            let [started, ended] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
            let counters = [started.clone(), ended.clone()];
            let slow = Reduction::custom(move |_: &mut [u32], _: &[u32]| {
                counters[0].fetch_add(1, SeqCst);
                std::thread::sleep(Duration::from_millis(50));
                counters[1].fetch_add(1, SeqCst);
            });
            let group = world.with_algorithm(Algorithm::Pairwise);
            let pending = group.queue().all_reduce(vec![1; LARGE], &slow).unwrap();
            // Every rank has made its call, so the abort refuses none.
            let _ = world.named_barrier("made");
            let began = Instant::now();
            while world.rank() == 0 && started.load(SeqCst) == 0 {
                assert!(began.elapsed() < TEST_TIMEOUT);
                std::thread::yield_now();
            }
            if world.rank() == 0 {
                world.abort("on purpose");
            }
            let failed = leave_to_actors(pending).err().unwrap();
            assert_eq!(allrail::Error::from(failed).kind(), ErrorKind::Aborted);
            assert_eq!(started.load(SeqCst), ended.load(SeqCst));
        });
    }
}
