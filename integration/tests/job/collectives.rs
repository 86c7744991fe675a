//! Real runs of every collective, compared with a plain reference.

use allrail::{Algorithm, DType, Group, Op, Plain, Tensor};
use allrail_integration::{Job, RAILS};
use allrail_types::Operation::{self, *};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

#[derive(Clone, Debug)]
struct Case {
    operation: Operation,
    algorithm: Algorithm,
    within: Option<Algorithm>,
    op: Op,
    root: usize,
    queued: bool,
    in_place: bool,
    /// Indexed by sender, then by receiver. Even calls use only the first count. Uneven calls other
    /// than all-to-all use only the first row.
    counts: Vec<Vec<usize>>,
}

fn cases(size: usize) -> impl Strategy<Value = Case> {
    let operations = Operation::ALL
        .iter()
        .copied()
        .filter(|operation| !matches!(operation, Barrier | BroadcastTensor | Send | Receive));
    let algorithms = || {
        prop::sample::select([Algorithm::ALL, &[Algorithm::Tree(1), Algorithm::Tree(3)]].concat())
    };
    let count = prop_oneof![3 => 0..4usize, 3 => 0..300usize, 1 => 30_000..70_000usize];
    let counts = prop::collection::vec(prop::collection::vec(count, size), size);
    let ops = prop::sample::select(vec![Op::Sum, Op::Mean, Op::Max, Op::Xor]);
    let all = (
        prop::sample::select(operations.collect::<Vec<_>>()),
        algorithms(),
        algorithms(),
        ops,
        0..size,
        any::<[bool; 2]>(),
        counts,
    );
    all.prop_map(|(operation, algorithm, within, op, root, [queued, in_place], counts)| {
        let algorithm = if matches!(operation, AllToAll | AllToAllUneven) {
            Algorithm::Pairwise
        } else {
            algorithm
        };
        let within = (algorithm != Algorithm::Hierarchical
            && within != Algorithm::Hierarchical
            && root % 2 == 1)
            .then_some(within);
        Case {
            operation,
            algorithm,
            within: within.filter(|_| algorithm != Algorithm::Pairwise),
            op,
            root,
            queued,
            in_place,
            counts,
        }
    })
}

fn value(rank: usize, index: usize) -> i64 {
    (index as i64 * 2_654_435_761 + rank as i64 * 40_503) % 1_000_003 - 500_000
}

impl Case {
    /// In an all-to-all, the count that `from` sends to `to`. Otherwise the length of the block of
    /// `to`.
    fn count(&self, from: usize, to: usize) -> usize {
        match self.operation {
            AllToAllUneven => self.counts[from][to],
            operation if operation.is_uneven() => self.counts[0][to],
            _ => self.counts[0][0],
        }
    }

    fn input(&self, rank: usize) -> Vec<i64> {
        let len = match self.operation {
            AllReduce | Reduce | Broadcast | AllGather | AllGatherUneven | Gather
            | GatherUneven => self.count(0, rank),
            _ => (0..self.counts.len()).map(|to| self.count(rank, to)).sum(),
        };
        (0..len).map(|index| value(rank, index)).collect()
    }

    fn reference(&self, rank: usize) -> Vec<i64> {
        let inputs: Vec<_> = (0..self.counts.len()).map(|rank| self.input(rank)).collect();
        let reduce = |index: usize| {
            let values = inputs.iter().map(|input| input[index]);
            match self.op {
                Op::Max => values.max().unwrap(),
                Op::Xor => values.fold(0, |a, b| a ^ b),
                Op::Mean => values.sum::<i64>() / inputs.len() as i64,
                _ => values.sum(),
            }
        };
        let block = |from| {
            let start = (0..rank).map(|to| self.count(from, to)).sum();
            start..start + self.count(from, rank)
        };
        match self.operation {
            Reduce if rank != self.root && self.in_place => inputs[rank].clone(),
            Reduce | Gather | GatherUneven if rank != self.root => Vec::new(),
            AllReduce | Reduce => (0..inputs[0].len()).map(reduce).collect(),
            Broadcast => inputs[self.root].clone(),
            Scatter | ScatterUneven => inputs[self.root][block(0)].to_vec(),
            ReduceScatter | ReduceScatterUneven => block(0).map(reduce).collect(),
            AllToAll | AllToAllUneven => inputs
                .iter()
                .enumerate()
                .flat_map(|(from, input)| &input[block(from)])
                .copied()
                .collect(),
            _ => inputs.concat(),
        }
    }

    fn run(&self, world: &Group, output_len: usize) -> allrail::Result<Vec<i64>> {
        let group = self.within.map_or(world.with_algorithm(self.algorithm), |within| {
            world.with_hierarchy(within, self.algorithm)
        });
        let op = self.op;
        let root = self.root;
        let rank = world.rank();
        let mut input = self.input(rank);
        let mut output = vec![i64::MIN; output_len];
        let counts = &self.counts[0];
        macro_rules! call {
            ($name:ident($($argument:expr),*)) => {
                if self.queued { group.queue().$name(input, output, $($argument),*)?.wait()?.1 } else { group.$name(&input, &mut output, $($argument),*).map(|()| output)? }
            };
            ($name:ident($($argument:expr),*) on $values:ident) => {
                if self.queued { group.queue().$name($values, $($argument),*)?.wait()? } else { group.$name(&mut $values, $($argument),*).map(|()| $values)? }
            };
        }
        Ok(match self.operation {
            AllReduce if self.in_place => call!(all_reduce(op) on input),
            AllReduce => call!(all_reduce_into(op)),
            Reduce if self.in_place => call!(reduce(op, root) on input),
            Reduce => call!(reduce_into(op, root)),
            Broadcast => call!(broadcast(root) on input),
            AllGather if self.in_place => {
                output[rank * input.len()..][..input.len()].copy_from_slice(&input);
                call!(all_gather_in_place() on output)
            }
            AllGather => call!(all_gather()),
            AllGatherUneven => call!(all_gather_uneven(counts)),
            Gather => call!(gather(root)),
            GatherUneven => call!(gather_uneven(counts, root)),
            Scatter => call!(scatter(root)),
            ScatterUneven => call!(scatter_uneven(counts, root)),
            ReduceScatter => call!(reduce_scatter(op)),
            ReduceScatterUneven => call!(reduce_scatter_uneven(counts, op)),
            AllToAll => call!(all_to_all()),
            Barrier | BroadcastTensor | Send | Receive => {
                unreachable!("these have tests of their own")
            }
            AllToAllUneven => {
                let (sends, receives): (_, Vec<_>) =
                    (&self.counts[rank], self.counts.iter().map(|row| row[rank]).collect());
                if self.queued {
                    group.queue().all_to_all_uneven(input, sends, output, &receives)?.wait()?.1
                } else {
                    group
                        .all_to_all_uneven(&input, sends, &mut output, &receives)
                        .map(|()| output)?
                }
            }
        })
    }
}

/// Runs the cases that `seed` gives, on every rank of `job`.
fn compare(job: &Job, size: usize, seed: u8) {
    let mut runner = TestRunner::new_with_rng(
        Config::default(),
        TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]),
    );
    let cases: Vec<_> =
        (0..120).map(|_| cases(size).new_tree(&mut runner).unwrap().current()).collect();
    job.run(|world| {
        for case in &cases {
            let expected = case.reference(world.rank());
            let got = case
                .run(&world, expected.len())
                .unwrap_or_else(|error| panic!("{error}: {case:?}"));
            assert!(got == expected, "rank {} is wrong in {case:?}", world.rank());
        }
    });
}

#[test]
fn random_calls_match_the_reference_on_both_rails() {
    for (seed, transport) in (0..).zip(RAILS) {
        [1, 2, 3, 5].into_iter().for_each(|size| {
            compare(&Job::new(size).over(transport), size, 10 * seed + size as u8)
        });
    }
}

#[test]
fn they_match_on_several_hosts_in_strict_mode_and_with_little_memory() {
    // A rank that offers only TCP shares memory with nobody, and so is a host of its own.
    let job = Job::new(5)
        .with(|rank, settings| if rank % 3 == 1 { settings.transport(RAILS[1]) } else { settings });
    compare(&job, 5, 100);
    compare(&job.with(|_, settings| settings.strict(true).memory(100_000)), 5, 101);
}

#[test]
fn any_plain_type_can_be_moved() {
    Job::new(3).run(|world| {
        let own = vec![[world.rank() as u8, 7, 9]; 20_001];
        let mut all = vec![[0u8; 3]; 60_003];
        world.all_gather(Plain::slice(&own), Plain::slice_mut(&mut all)).unwrap();
        assert!(
            all.iter()
                .enumerate()
                .all(|(index, element)| *element == [(index / 20_001) as u8, 7, 9])
        );
        let error = world.all_reduce(Plain::slice_mut(&mut all), Op::Sum).unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot reduce 3-byte plain data with sum: it has no built-in ops"
        );
    });
}

#[test]
fn a_tensor_brings_its_shape_and_type_and_needs_exactly_one_source() {
    for transport in RAILS {
        Job::new(3).over(transport).run(|world| {
            let values: Vec<u16> = (0..300_000).map(|index| index as u16).collect();
            let tensor = |sources: &[usize]| sources.contains(&world.rank()).then(|| Tensor::new(values.clone(), &[3, 100, 1000]).unwrap());
            let refusal = |sources| world.broadcast_tensor(&mut tensor(sources)).unwrap_err().to_string();
            assert_eq!(refusal(&[]), "call 0 of group world: no rank passed a tensor to broadcast, but exactly one rank must");
            assert!(refusal(&[0, 2]).starts_with("call 1 of group world: ranks 0 and 2 passed a tensor"));
            let got = world.queue().broadcast_tensor(tensor(&[2])).unwrap().wait().unwrap().unwrap();
            assert_eq!((got.dtype(), got.shape()), (DType::U16, &[3, 100, 1000][..]));
            assert!(got.values::<u16>().unwrap() == values && got.values::<i16>().is_err());
            let mut scalar = (world.rank() == 0).then(|| Tensor::new(vec![2.5f64], &[]).unwrap());
            world.broadcast_tensor(&mut scalar).unwrap();
            assert_eq!(scalar.unwrap().values::<f64>().unwrap(), [2.5]);
        });
    }
}

#[test]
#[ignore = "needs 13 GiB of memory: run `just test-large`"]
fn large_counts_exceed_two_to_the_31() {
    const COUNT: usize = (1 << 31) + 4099;
    let fill = |values: &mut [u8], factor: usize| {
        values
            .chunks_mut(65_521)
            .zip(1..)
            .for_each(|(chunk, number)| chunk.fill((number * factor) as u8))
    };
    let holds = |values: &[u8], factor: usize| {
        values
            .chunks(65_521)
            .zip(1..)
            .all(|(chunk, number)| chunk == vec![(number * factor) as u8; chunk.len()])
    };
    for transport in RAILS {
        Job::new(2).over(transport).run(|world| {
            let mut one = vec![0; COUNT];
            let mut two = vec![0; 2 * COUNT];
            let rank = world.rank();
            fill(&mut one, 1 + rank);
            world.all_reduce(&mut one, Op::Sum).unwrap();
            assert!(holds(&one, 3));
            fill(&mut one, 5 + rank);
            world.all_gather(&one, &mut two).unwrap();
            assert!(holds(&two[..COUNT], 5) && holds(&two[COUNT..], 6));
            world.reduce_scatter_uneven(&two, &mut one, &[COUNT; 2], Op::Sum).unwrap();
            assert!(holds(&one, 10 + 2 * rank));
            world
                .batch()
                .send(&one, 1 - rank, 0)
                .receive(&mut two[..COUNT], None, 0)
                .run()
                .unwrap();
            assert!(holds(&two[..COUNT], 12 - 2 * rank));
            world.broadcast(&mut one, 1).unwrap();
            assert!(holds(&one, 12));
        });
    }
}
