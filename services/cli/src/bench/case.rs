//! The sizes of one rank's buffers in a measured call, and the output that the call must give.

use allrail_types::Operation::{self, *};

/// A contiguous part of the expected output.
pub struct OutputPart {
    /// The rank whose input this part is a copy of. `None` if it is the reduction of all inputs.
    pub rank: Option<usize>,
    /// The index in that input at which the part starts.
    pub offset: usize,
    pub len: usize,
}

pub struct Case {
    /// The element count that bandwidth is computed from. As in nccl-tests, it is the length of the
    /// larger buffer.
    pub count: usize,
    pub input_len: usize,
    /// The length of each rank's block. In an all-to-all, the length that this rank sends to each
    /// rank.
    pub counts: Vec<usize>,
    /// The parts of the whole output, in order.
    pub expected: Vec<OutputPart>,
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
        let one = |rank, offset, len| vec![OutputPart { rank, offset, len }];
        let each = |offset: &dyn Fn(usize) -> usize| {
            let part =
                |other| OutputPart { rank: Some(other), offset: offset(other), len: counts[other] };
            (0..ranks).map(part).collect()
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
            AllReduce | Reduce | Barrier => (count, count, one(None, 0, count)),
        };
        Self { count, input_len, counts, expected }
    }

    pub fn output_len(&self) -> usize {
        self.expected.iter().map(|part| part.len).sum()
    }
}

/// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
pub fn bus_factor(operation: Operation, ranks: usize) -> f64 {
    let share = (ranks - 1) as f64 / ranks as f64;
    match operation {
        AllReduce => 2.0 * share,
        Reduce | Broadcast | BroadcastTensor | Send | Receive => 1.0,
        AllGather | AllGatherUneven | Gather | GatherUneven | Scatter | ScatterUneven
        | ReduceScatter | ReduceScatterUneven | AllToAll | AllToAllUneven | Barrier => share,
    }
}
