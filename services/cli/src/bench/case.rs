//! One rank's buffers for an operation of a given size, and what its output must hold.

use allrail_types::Operation::{self, *};

/// A stretch of the output.
pub struct Stretch {
    /// Whose input it repeats. `None` for the reduction of all.
    pub rank: Option<usize>,
    /// Where in that input it starts.
    pub offset: usize,
    pub len: usize,
}

pub struct Case {
    /// The elements that bandwidth is computed from: all of the larger buffer, as in nccl-tests.
    pub count: usize,
    pub input_len: usize,
    /// Each rank's block, or in an all-to-all what this rank sends to each.
    pub counts: Vec<usize>,
    /// In order. They make up the whole output.
    pub expected: Vec<Stretch>,
}

impl Case {
    pub fn new(operation: Operation, count: usize, rank: usize, ranks: usize, root: usize) -> Self {
        let block = count / ranks;
        // Uneven blocks are a half, one and one and a half times the even one.
        let size =
            |place: usize| if operation.is_uneven() { block * (1 + place % 3) / 2 } else { block };
        let all_to_all = matches!(operation, AllToAll | AllToAllUneven);
        let counts: Vec<_> =
            (0..ranks).map(|other| size(other + if all_to_all { rank } else { 0 })).collect();
        let total = counts.iter().sum();
        let own = counts[rank];
        let before = counts[..rank].iter().sum();
        let one = |rank, offset, len| vec![Stretch { rank, offset, len }];
        let each = |offset: &dyn Fn(usize) -> usize| {
            (0..ranks)
                .map(|other| Stretch {
                    rank: Some(other),
                    offset: offset(other),
                    len: counts[other],
                })
                .collect()
        };
        let (count, input_len, expected) = match operation {
            Reduce if rank != root => (count, count, Vec::new()),
            Broadcast | BroadcastTensor => (count, count, one(Some(root), 0, count)),
            Gather | GatherUneven if rank != root => (total, own, Vec::new()),
            AllGather | AllGatherUneven | Gather | GatherUneven => (total, own, each(&|_| 0)),
            Scatter | ScatterUneven => {
                (total, if rank == root { total } else { 0 }, one(Some(root), before, own))
            }
            ReduceScatter | ReduceScatterUneven => (total, total, one(None, before, own)),
            AllToAll | AllToAllUneven => {
                (total, total, each(&|sender| (0..rank).map(|other| size(sender + other)).sum()))
            }
            Send | Receive => (count, count, one(Some((rank + ranks - 1) % ranks), 0, count)),
            _ => (count, count, one(None, 0, count)),
        };
        Self { count, input_len, counts, expected }
    }

    pub fn output_len(&self) -> usize {
        self.expected.iter().map(|stretch| stretch.len).sum()
    }
}

/// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
pub fn bus_factor(operation: Operation, ranks: usize) -> f64 {
    let share = (ranks - 1) as f64 / ranks as f64;
    match operation {
        AllReduce => 2.0 * share,
        Reduce | Broadcast | BroadcastTensor | Send | Receive => 1.0,
        _ => share,
    }
}
