//! The latency and bandwidth model that picks an algorithm.

use crate::{Hosts, Pattern, Recipe};
use allrail_types::Algorithm::{self, *};
use allrail_types::{Call, Error, Result};
use std::sync::Arc;

/// What the model knows of one kind of link. It uses only integers, so every rank chooses alike.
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
    /// The most links between two ranks. Only neighbours in the ring are sure to have just one.
    pub hops: u32,
    /// Whether a ring is to send in only one direction.
    pub one_way: bool,
}

/// The links of a job, as agreed at start-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Networks {
    /// Between ranks that share memory.
    pub within: Network,
    /// Between all others.
    pub across: Network,
    /// How many cores all ranks take turns on, if they are on one host.
    pub cores: Option<u32>,
}

impl Default for Networks {
    fn default() -> Self {
        Self {
            within: Network {
                latency_ns: 300,
                transfer_ns_per_kib: 100,
                reduce_ns_per_kib: 0,
                piece_bytes: 128 << 10,
                hops: 1,
                one_way: false,
            },
            across: Network {
                latency_ns: 10_000,
                transfer_ns_per_kib: 400,
                reduce_ns_per_kib: 40,
                piece_bytes: 256 << 10,
                hops: 1,
                one_way: false,
            },
            cores: None,
        }
    }
}

/// A call as the model sees it.
#[derive(Clone, Copy)]
struct Load {
    pattern: Pattern,
    ranks: u32,
    /// In the whole of the larger buffer.
    bytes: u64,
    /// How many ranks share one host's link.
    sharing: u32,
    /// How many cores they have, if that is fewer than ranks.
    cores: Option<u32>,
}

/// What it takes to give a core to another rank.
const SWITCH_NS: u128 = 2000;
/// A root has a link to every rank, and each takes memory.
const MOST_AROUND_A_ROOT: u32 = 16;

impl Network {
    fn cost(&self, load: Load, algorithm: Algorithm) -> u128 {
        let (n, bytes, log) = (
            u128::from(load.ranks),
            u128::from(load.bytes),
            u128::from(load.ranks.next_power_of_two().ilog2()),
        );
        let (share, odd) = (bytes * (n - 1) / n, u128::from(!load.ranks.is_power_of_two()));
        let piece = bytes.min(self.piece_bytes as u128);
        // Steps in a row, and the messages and bytes of the busiest rank, for one pass over the data.
        let (steps, messages, moved) = match (algorithm, load.pattern) {
            (RecursiveDoubling, Pattern::AllReduce) => (log + odd, log + odd, (log + odd) * bytes),
            (Ring, Pattern::Reduce | Pattern::Broadcast) => {
                (n - 1, n - 1, bytes + n.saturating_sub(2) * piece)
            }
            (RecursiveDoubling, Pattern::Reduce | Pattern::Broadcast) => (log, log, log * bytes),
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
        // Only neighbours keep out of each other's way: in a ring one rank of a host talks to the next.
        let crowding = if algorithm == Ring || n == 2 { 8 } else { 9 * u128::from(load.sharing) };
        let reduces =
            matches!(load.pattern, Pattern::AllReduce | Pattern::Reduce | Pattern::ReduceScatter);
        // Those between pass on the traffic of all others, beside their own.
        let hops = if algorithm == Ring { 1 } else { u128::from(self.hops) };
        passes * (steps * hops + messages) * 512 * u128::from(self.latency_ns)
            + passes * moved * u128::from(self.transfer_ns_per_kib) * crowding * hops / 8
            + moved * u128::from(self.reduce_ns_per_kib) * u128::from(reduces)
    }

    /// The cost of an all-reduce whose ranks take turns on `cores`: what counts is the work of all of
    /// them, and that every step waits for its turn.
    fn crowded_cost(&self, load: Load, algorithm: Algorithm, cores: u128) -> u128 {
        let (n, log) = (u128::from(load.ranks), u128::from(load.ranks.next_power_of_two().ilog2()));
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
            + buffers * u128::from(load.bytes) * u128::from(self.transfer_ns_per_kib);
        steps * 1024 * SWITCH_NS * n / cores + 8 * work / eighths
    }

    /// `asked`, or the cheapest if that is automatic, and its cost.
    fn best(&self, load: Load, asked: Algorithm, ordered: bool) -> (Algorithm, u128) {
        let cores = load.cores.filter(|_| load.pattern == Pattern::AllReduce);
        let candidates: &[_] = match load.pattern {
            _ if asked != Auto => &[asked],
            // Two ranks that swap their inputs can each fold both, which saves a step.
            Pattern::AllReduce if ordered && load.ranks == 2 => &[RecursiveDoubling, Pairwise],
            Pattern::AllReduce | Pattern::Reduce if ordered => &[Centralized, Pairwise],
            Pattern::ReduceScatter if ordered => &[Pairwise],
            Pattern::AllReduce if cores.is_some() && load.ranks <= MOST_AROUND_A_ROOT => {
                &[RecursiveDoubling, Ring, RecursiveHalving, Centralized]
            }
            Pattern::AllReduce => &[RecursiveDoubling, Ring, RecursiveHalving],
            Pattern::Reduce | Pattern::Broadcast | Pattern::AllGather => &[RecursiveDoubling, Ring],
            Pattern::ReduceScatter => &[RecursiveHalving, Ring],
            // The root handles every block whatever the tree, so relays would only add steps.
            Pattern::Gather | Pattern::Scatter => &[Centralized],
            Pattern::AllToAll | Pattern::Send | Pattern::Receive => &[Pairwise],
        };
        let cost = |algorithm| match cores {
            Some(cores) => self.crowded_cost(load, algorithm, cores.into()),
            None => self.cost(load, algorithm),
        };
        let costs = candidates.iter().map(|&algorithm| (algorithm, cost(algorithm)));
        costs.min_by_key(|&(_, cost)| cost).expect("there is a candidate")
    }
}

impl Networks {
    /// The slowest kind of link among `hosts`.
    pub fn among(&self, hosts: &Hosts) -> &Network {
        if hosts.count() == 1 { &self.within } else { &self.across }
    }

    /// The recipe for `call`, which depends on nothing that ranks may differ in.
    pub fn choose(&self, call: &Call, hosts: &Arc<Hosts>, deterministic: bool) -> Result<Recipe> {
        let (pattern, ranks, ordered) =
            (Pattern::from(call.operation), hosts.size(), deterministic && call.reduces());
        check(call, pattern, ordered)?;
        let even = pattern.has_blocks() && !call.operation.is_uneven();
        let bytes = call.count.saturating_mul(call.dtype.size() as u64).saturating_mul(if even {
            ranks.into()
        } else {
            1
        });
        let load = Load {
            pattern,
            ranks,
            bytes,
            sharing: if hosts.count() > 1 { hosts.widest() } else { 1 },
            cores: self.cores.filter(|cores| (1..ranks).contains(cores)),
        };
        let two_levels = hosts.count() > 1 && hosts.widest() > 1;
        let asked = match call.algorithm {
            Hierarchical if !two_levels => call.levels[usize::from(hosts.count() > 1)],
            asked => asked,
        };
        let (flat, flat_cost) = self.among(hosts).best(load, asked, ordered);

        // Within a host an all-reduce is a reduce and then a broadcast.
        let (inner, passes) =
            if pattern == Pattern::AllReduce { (Pattern::Reduce, 2) } else { (pattern, 1) };
        let within = self.within.best(
            Load { pattern: inner, ranks: hosts.widest(), bytes, sharing: 1, cores: None },
            call.levels[0],
            false,
        );
        let across = self.across.best(
            Load { ranks: hosts.count(), sharing: 1, cores: None, ..load },
            call.levels[1],
            false,
        );
        let pays = asked == Auto
            && !ordered
            && !pattern.has_blocks()
            && passes * within.1 + across.1 < flat_cost;

        let mut recipe =
            Recipe { root: call.root.unwrap_or(0), ordered, ..Recipe::flat(pattern, flat, ranks) };
        if two_levels && (asked == Hierarchical || pays) {
            (recipe.levels, recipe.hosts) = ([within.0, across.0], Some(hosts.clone()));
        } else if flat == Ring && !hosts.ring.is_sorted() {
            recipe.ring = Some(hosts.clone());
        }
        recipe.one_way = hosts.count() > 1 && self.across.one_way;
        if even && recipe.hosts.is_none() {
            recipe.contiguous = bytes <= self.among(hosts).piece_bytes as u64;
        }
        recipe.contiguous &= call.dtype.size() * ranks as usize <= self.among(hosts).piece_bytes;
        Ok(recipe)
    }
}

fn check(call: &Call, pattern: Pattern, ordered: bool) -> Result<()> {
    let Call { operation, algorithm, levels, .. } = *call;
    let refuse = |reason: String| Err(Error::invalid(format!("{operation}: {reason}")));
    if [algorithm, levels[0], levels[1]].contains(&Tree(0)) {
        return refuse("a tree's arity is 0, but must be at least 1".into());
    }
    if levels.contains(&Hierarchical) {
        return refuse("a level of a hierarchical algorithm cannot be hierarchical itself".into());
    }
    match (algorithm, pattern) {
        (Auto | Pairwise, _) | (Centralized, Pattern::AllReduce | Pattern::Reduce) => Ok(()),
        (_, Pattern::AllToAll) => {
            refuse(format!("its only algorithm is pairwise, not {algorithm}"))
        }
        _ if ordered => refuse(format!(
            "{algorithm} does not keep rank order in every group, as deterministic mode needs: use pairwise"
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_types::{DType, Op, Operation};

    fn choice(
        operation: Operation,
        bytes: u64,
        hosts: u32,
        algorithm: Algorithm,
        deterministic: bool,
    ) -> Result<Algorithm> {
        let call = Call { op: Some(Op::Sum), algorithm, ..Call::new(operation, DType::U8, bytes) };
        let hosts = Arc::new(Hosts::new((0..16).map(|rank| rank * hosts / 16)));
        Networks::default().choose(&call, &hosts, deterministic).map(|recipe| recipe.algorithm())
    }

    #[test]
    fn small_calls_save_steps_and_large_ones_save_bytes() {
        for operation in [Operation::AllReduce, Operation::Broadcast, Operation::AllGather] {
            for hosts in [1, 16] {
                assert_eq!(choice(operation, 8, hosts, Auto, false), Ok(RecursiveDoubling));
                assert_eq!(choice(operation, 64 << 20, hosts, Auto, false), Ok(Ring));
            }
        }
        assert_eq!(choice(Operation::AllReduce, 8, 2, Auto, false), Ok(Hierarchical));
        assert_eq!(choice(Operation::AllReduce, 8, 2, Ring, false), Ok(Ring));
        assert_eq!(choice(Operation::AllReduce, 64 << 20, 2, Auto, true), Ok(Pairwise));
    }

    #[test]
    fn ranks_that_take_turns_on_their_cores_send_the_fewest_messages() {
        let choice = |bytes, cores| {
            let call = Call::new(Operation::AllReduce, DType::U8, bytes);
            let networks = Networks { cores: Some(cores), ..Networks::default() };
            networks.choose(&call, &Arc::new(Hosts::new([0; 8])), false).unwrap().algorithm()
        };
        assert_eq!([choice(8, 2), choice(64 << 20, 4)], [Centralized, Ring]);
        assert_eq!(choice(8, 8), RecursiveDoubling);
    }

    #[test]
    fn an_algorithm_that_cannot_do_the_call_is_refused() {
        let refusal = |operation, algorithm, deterministic| {
            choice(operation, 8, 1, algorithm, deterministic).unwrap_err().to_string()
        };
        assert!(refusal(Operation::Reduce, Tree(0), false).contains("arity is 0"));
        assert!(refusal(Operation::AllToAll, Ring, false).contains("only algorithm is pairwise"));
        assert!(
            refusal(Operation::AllReduce, Ring, true).contains("ring does not keep rank order")
        );
    }
}
