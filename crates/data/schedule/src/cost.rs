//! The latency and bandwidth model that compares algorithms on one kind of link.

use crate::{Order, Pattern};
use allrail_types::Algorithm::{self, *};

/// The model of one kind of link. It uses only integers, so that every rank makes the same choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    /// The time that a message takes, whatever its size. Half of it is the sender's own work.
    pub latency_ns: u64,
    /// The cost of moving a KiB.
    pub transfer_ns_per_kib: u64,
    /// The cost of reducing a KiB, on top of moving it.
    pub reduce_ns_per_kib: u64,
    /// The longest message.
    pub piece_bytes: usize,
    /// The most links on the path between two ranks. Only neighbours in the ring are sure to need just one.
    pub hops: u32,
    /// Whether a ring is to send in only one direction.
    pub one_way: bool,
}

/// A call as the model sees it.
#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub pattern: Pattern,
    pub order: Order,
    /// Whether partial results take twice the bytes.
    pub widens: bool,
    pub ranks: u32,
    /// The size of the larger of the call's buffers.
    pub bytes: u64,
    /// How many ranks share one host's link.
    pub sharing: u32,
    /// How many cores the ranks share, if there are fewer cores than ranks.
    pub cores: Option<u32>,
}

impl Workload {
    /// The average size of the buffer in the messages of `algorithm`.
    fn bytes_in(self, algorithm: Algorithm) -> u128 {
        let bytes = u128::from(self.bytes);
        let rounds = u128::from(self.ranks.next_power_of_two().ilog2());
        // Inputs and results are never wide.
        match algorithm {
            _ if !self.widens || self.ranks <= 2 => bytes,
            RecursiveDoubling => 2 * bytes - bytes / rounds,
            RecursiveHalving => bytes + bytes / 3,
            _ => bytes,
        }
    }
}

/// The cost of a context switch between ranks that share a core.
const SWITCH_NS: u128 = 2000;
/// The most ranks for which shared cores make `centralized` a candidate. Its root needs memory for
/// a link to each.
const MOST_CENTRALIZED_RANKS: u32 = 16;

impl Network {
    pub(crate) fn cost(&self, load: Workload, algorithm: Algorithm) -> u128 {
        let n = u128::from(load.ranks);
        let bytes = load.bytes_in(algorithm);
        let log = u128::from(load.ranks.next_power_of_two().ilog2());
        let share = bytes * (n - 1) / n;
        let odd = u128::from(!load.ranks.is_power_of_two());
        let piece = bytes.min(self.piece_bytes as u128);
        // Steps in a row, and the messages and bytes of the busiest rank, for one pass over the data.
        let (steps, messages, moved) = match (algorithm, load.pattern) {
            (RecursiveDoubling, Pattern::AllReduce) => (log + odd, log + odd, (log + odd) * bytes),
            (Ring, Pattern::Reduce | Pattern::Broadcast) => {
                (n - 1, n - 1, bytes + n.saturating_sub(2) * piece)
            }
            (RecursiveDoubling, Pattern::Reduce | Pattern::Broadcast) => (log, log, log * bytes),
            (Pairwise, Pattern::Reduce) if n > 2 => (2, n, bytes),
            (Pairwise, Pattern::Reduce | Pattern::Broadcast) => (2, 2 * (n - 1), 2 * share),
            (Ring, _) => (n - 1, n - 1, share),
            (Pairwise, _) => (1, n - 1, share),
            (Centralized, _) => (1, n - 1, (n - 1) * bytes),
            _ => (log, log, share + odd * share / 2),
        };
        let passes = if load.pattern == Pattern::AllReduce && algorithm != RecursiveDoubling {
            2
        } else {
            1
        };
        // Only a ring avoids contention for a host's link, since one rank of each host talks to the
        // next host.
        let contention = if algorithm == Ring || n == 2 { 8 } else { 9 * u128::from(load.sharing) };
        let reduces =
            matches!(load.pattern, Pattern::AllReduce | Pattern::Reduce | Pattern::ReduceScatter);
        // Relays forward the traffic of other ranks as well as their own.
        let hops = if algorithm == Ring { 1 } else { u128::from(self.hops) };
        passes * (steps * hops + messages) * 512 * u128::from(self.latency_ns)
            + passes * moved * u128::from(self.transfer_ns_per_kib) * contention * hops / 8
            + moved * u128::from(self.reduce_ns_per_kib) * u128::from(reduces)
    }

    /// The cost of an all-reduce whose ranks share `cores`. It counts the work of all ranks
    /// together, and the time that each step waits for a core.
    fn shared_core_cost(&self, load: Workload, algorithm: Algorithm, cores: u128) -> u128 {
        let n = u128::from(load.ranks);
        let log = u128::from(load.ranks.next_power_of_two().ilog2());
        // Steps in a row, all messages, all bytes in buffers, and how many eighths of a core they use.
        let (steps, messages, buffers, eighths) = match algorithm {
            RecursiveDoubling => (log, n * log, n * log, 7 * cores),
            RecursiveHalving => (2 * log, 2 * n * log, 2 * (n - 1), 7 * cores),
            Ring => (2 * (n - 1), 2 * n * (n - 1), 2 * (n - 1), 8 * cores),
            Pairwise => (2, 2 * n * (n - 1), 2 * (n - 1), 7 * cores),
            // Half of the work is the root's.
            _ => (2, 2 * (n - 1), 2 * (n - 1), 8 * cores.min(2)),
        };
        let work = messages * 1024 * u128::from(self.latency_ns)
            + buffers * load.bytes_in(algorithm) * u128::from(self.transfer_ns_per_kib);
        steps * 1024 * SWITCH_NS * n / cores + 8 * work / eighths
    }

    /// Whether a broadcast is so short, and its group so small, that the root should send to every
    /// rank itself. That costs about as much as a tree, and no rank waits for another that is late
    /// or has exited.
    fn is_direct(&self, load: Workload) -> bool {
        load.bytes <= 1024 && (3..=8).contains(&load.ranks) && self.hops == 1
    }

    /// The `asked` algorithm, or the cheapest if `asked` is `Auto`, and its cost.
    pub(crate) fn best(&self, load: Workload, asked: Algorithm) -> (Algorithm, u128) {
        let cores = load.cores.filter(|_| load.pattern == Pattern::AllReduce);
        let by_rank = load.order == Order::ByRank;
        // Two operands give the same bits in any order. With more, a ring departs from the balanced tree.
        let long = if load.order == Order::Balanced && load.ranks > 2 { Pairwise } else { Ring };
        let candidates: &[_] = match load.pattern {
            _ if asked != Auto => &[asked],
            // Two ranks that exchange their inputs can each reduce both, which saves a step.
            Pattern::AllReduce if by_rank && load.ranks == 2 => &[RecursiveDoubling, Pairwise],
            Pattern::AllReduce | Pattern::Reduce if by_rank => &[Centralized, Pairwise],
            Pattern::ReduceScatter if by_rank => &[Pairwise],
            Pattern::AllReduce if cores.is_some() && load.ranks <= MOST_CENTRALIZED_RANKS => {
                &[RecursiveDoubling, long, RecursiveHalving, Centralized]
            }
            Pattern::AllReduce => &[RecursiveDoubling, long, RecursiveHalving],
            Pattern::Broadcast if self.is_direct(load) => &[Centralized],
            Pattern::Reduce | Pattern::Broadcast | Pattern::AllGather => &[RecursiveDoubling, long],
            Pattern::ReduceScatter => &[RecursiveHalving, long],
            // The root handles every block in any tree, so intermediate ranks would only add steps.
            Pattern::Gather | Pattern::Scatter => &[Centralized],
            Pattern::AllToAll | Pattern::Send | Pattern::Receive => &[Pairwise],
        };
        let cost = |algorithm| match cores {
            Some(cores) => self.shared_core_cost(load, algorithm, cores.into()),
            None => self.cost(load, algorithm),
        };
        let costs = candidates.iter().map(|&algorithm| (algorithm, cost(algorithm)));
        costs.min_by_key(|&(_, cost)| cost).expect("there is a candidate")
    }
}
