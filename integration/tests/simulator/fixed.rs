//! The engines of a fixed job, under every kind of call.

use crate::SeedGuard;
use crate::network::Cluster;
use allrail_engine::{CallExtra, Details, GroupIndex, Memory, Message, Request};
use allrail_rail::Span;
use allrail_reduce::Kernel;
use allrail_types::{Algorithm, Call, Compression, DType, Op, Operation, mix};
use std::time::Duration;

const CALLS: usize = 8;
/// Faults stop after `FAULTY_STEPS`. All calls must then finish within `CALM_STEPS`.
const FAULTY_STEPS: u32 = 20_000;
const CALM_STEPS: u32 = 2_000_000;

/// One rank's buffers for one call, and what it must get.
struct Case {
    input: Vec<u32>,
    output: Vec<u32>,
    expected: Vec<u32>,
    is_finished: bool,
}

impl Case {
    /// Checks the result, and takes the buffers back: whatever still reads them will show in a sum.
    fn finish(&mut self, call: &Call, rank: usize) {
        assert!(self.output == self.expected, "{call:?} is wrong on rank {rank}");
        self.input.fill(0xbad);
        self.output.fill(0xbad);
        self.is_finished = true;
    }
}

fn value(call: usize, rank: usize, index: usize) -> u32 {
    mix(mix(call as u64, rank as u64), index as u64) as u32
}

/// Submits `call` with the ticket `number`. A send and the receive after it shift data by one rank.
fn submit(cluster: &mut Cluster<usize>, rank: usize, number: usize, mut call: Call) -> Case {
    use Operation::*;
    let count = call.count as usize;
    let size = cluster.engines.len();
    // In a compressed call, each value is zero or as large as any other, so that nothing is rounded.
    let float = |magnitude: usize, index| {
        (((value(number, 0, index) % 3) as f32 - 1.0) * magnitude as f32).to_bits()
    };
    let of = |rank, range: std::ops::Range<usize>| {
        range.map(move |index| match call.compression {
            Compression::None => {
                value(number - usize::from(call.operation == Receive), rank, index)
            }
            _ => float(rank + 1, index),
        })
    };
    let total = |index| match call.compression {
        Compression::None => {
            (0..size).fold(0u32, |sum, rank| sum.wrapping_add(value(number, rank, index)))
        }
        _ => float(size * (size + 1) / 2, index),
    };
    let sum = |range: std::ops::Range<usize>| range.map(total).collect();
    let root = call.root.unwrap_or(0) as usize;
    let own = rank * count..(rank + 1) * count;
    let (input_len, expected): (_, Vec<_>) = match call.operation {
        AllReduce => (count, sum(0..count)),
        ReduceScatter => (count * size, sum(own)),
        Broadcast => (count, of(root, 0..count).collect()),
        Gather => (
            count,
            (0..size).filter(|_| rank == root).flat_map(|rank| of(rank, 0..count)).collect(),
        ),
        AllToAll => (count * size, (0..size).flat_map(|sender| of(sender, own.clone())).collect()),
        Send => (count, Vec::new()),
        _ => (0, of((rank + size - 1) % size, 0..count).collect()),
    };
    let input: Vec<_> = of(rank, 0..input_len).collect();
    let in_place =
        call.operation == Broadcast || (call.operation == AllReduce && cluster.rng.bool());
    let mut case = Case {
        output: if in_place { input.clone() } else { vec![0; expected.len()] },
        input,
        expected,
        is_finished: false,
    };
    let mut details = Details::None;
    if call.operation.is_message() {
        call.root = (call.operation == Send).then_some(((rank + 1) % size) as u32);
        details =
            Details::Message(Message { tag: 7, rail: None, acknowledged: cluster.rng.bool() });
    }
    let extra = CallExtra::Kernel(Kernel::new(call.dtype, Op::Sum).unwrap());
    let input = (!in_place).then(|| Span::of(&case.input));
    let memory = Memory::new(input, Span::of_mut(&mut case.output), extra);
    let request = Request { group: GroupIndex::WORLD, call, memory, details, timeout: None };
    // SAFETY: the case keeps its vectors, untouched, until the call has finished.
    unsafe {
        match cluster.run_directly(rank, &request) {
            Ok(()) => case.finish(&call, rank),
            Err(rest) => _ = cluster.engines[rank].take_over(&request, number, rest).unwrap(),
        }
    }
    case
}

fn program(cluster: &mut Cluster<usize>) -> Vec<Call> {
    use Operation::*;
    let rng = &mut cluster.rng;
    let mut calls = Vec::new();
    while calls.len() < CALLS {
        let limit = [3, 100, 1000][rng.usize(..3)];
        let mut call = Call::new(
            rng.choice([AllReduce, ReduceScatter, Broadcast, Gather, AllToAll, Send, Send])
                .unwrap(),
            DType::U32,
            rng.u64(..limit),
        );
        call.op = matches!(call.operation, AllReduce | ReduceScatter).then_some(Op::Sum);
        call.root = matches!(call.operation, Broadcast | Gather)
            .then(|| rng.u32(..cluster.engines.len() as u32));
        if call.operation != AllToAll && !cluster.deterministic {
            call.algorithm = *rng.choice(Algorithm::ALL).unwrap();
        }
        if call.op.is_some() && !cluster.deterministic && rng.u32(..4) == 0 {
            call.dtype = DType::F32;
            call.algorithm = Algorithm::Auto;
            call.compression = rng.choice([Compression::Bf16, Compression::Int8]).unwrap();
        }
        calls.push(call);
        calls.extend((call.operation == Send).then_some(Call { operation: Receive, ..call }));
    }
    calls
}

/// Returns the cluster, once all calls have finished.
fn run(seed: u64, prepare: fn(&mut Cluster<usize>)) -> Cluster<usize> {
    let _seed = SeedGuard(seed);
    let mut cluster = Cluster::<usize>::fixed(seed);
    prepare(&mut cluster);
    let size = cluster.engines.len();
    let calls = program(&mut cluster);
    let mut cases: Vec<Vec<Case>> = (0..size).map(|_| Vec::new()).collect();
    let mut unfinished = size * calls.len();
    for step in 0..FAULTY_STEPS + CALM_STEPS {
        if step == FAULTY_STEPS {
            cluster.reset_one_in = 0;
        }
        let rank = cluster.rng.usize(..size);
        let number = cases[rank].len();
        // A rank whose calls have finished is quicker to make the next, as a blocking caller is.
        let one_in = if cases[rank].iter().all(|case| case.is_finished) { 10 } else { 100 };
        if number < calls.len() && cluster.rng.u32(..one_in) == 0 {
            let case = cases[rank].push_mut(submit(&mut cluster, rank, number, calls[number]));
            unfinished -= usize::from(case.is_finished);
        }
        cluster.step();
        assert_eq!(cluster.events, [], "a peer that is alive and reachable is lost");
        while let Some(finished) = cluster.engines[rank].next_finished() {
            assert_eq!(finished.error, None);
            cases[rank][*finished.ticket].finish(finished.call, rank);
            unfinished -= 1;
        }
        if unfinished == 0 {
            assert!(
                cases
                    .iter()
                    .flatten()
                    .all(|case| case.output.iter().all(|&element| element == 0xbad)),
                "seed {seed}: a late write"
            );
            return cluster;
        }
    }
    panic!("seed {seed}: {unfinished} calls never finished");
}

#[test]
fn results_survive_delay_resets_silence_relays_and_scarce_credit() {
    let run = |seed| run(seed, |_| {}).resets;
    match crate::variable("SEED") {
        Some(seed) => drop(run(seed)),
        None => {
            assert!((0..600).map(run).sum::<u32>() > 1000, "the simulator injects too few faults")
        }
    }
}

#[test]
fn no_peer_is_lost_to_seconds_of_queue_or_to_starved_processes() {
    let seeds = crate::variable("SEED").map_or(0..60, |seed| seed..seed + 1);
    for seed in seeds {
        run(seed, |cluster| {
            cluster.reset_one_in = 0;
            cluster.has_tcp_info = true;
            cluster.step_time = Duration::from_millis(1);
            cluster.bandwidth = Some(cluster.rng.u32(200..5000));
            cluster.queue = Duration::from_millis(cluster.rng.u64(..4000));
            cluster.starvation = Duration::from_secs(cluster.rng.u64(..5));
            cluster.timeouts.no_path = Duration::from_secs(12);
        });
    }
}

#[test]
fn results_are_right_wherever_a_direct_call_is_handed_to_the_engine() {
    let prepare = |cluster: &mut Cluster<usize>| {
        cluster.use_shared_memory();
        // Let the links come up.
        (0..2000).for_each(|_| cluster.step());
    };
    let run = |seed| run(seed, prepare).direct_calls;
    if let Some(seed) = crate::variable("SEED") {
        run(seed);
        return;
    }
    let add = |sum: [u32; 2], own: [u32; 2]| [sum[0] + own[0], sum[1] + own[1]];
    let [whole, partial] = (0..crate::variable("SEEDS").unwrap_or(1500)).map(run).fold([0; 2], add);
    println!("{whole} calls were run directly, and {partial} were handed over halfway");
    assert!(whole > 1000 && partial > 1000, "too few calls are direct: {whole} and {partial}");
}
