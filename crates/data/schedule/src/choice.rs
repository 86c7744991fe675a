//! Chooses a call's schedule spec: the order of its reduction, its levels and their algorithms.

use crate::cost::Workload;
use crate::{Hosts, Network, Order, Pattern, ScheduleSpec};
use allrail_types::Algorithm::{self, *};
use allrail_types::{Call, Compression, DType, Error, Op, Result};
use std::sync::Arc;

/// The most hosts on which reductions keep to the balanced tree. Long calls then need a link from
/// each host to every other.
const MOST_BALANCED_HOSTS: u32 = 64;

/// The kinds of link in a job, as agreed at start-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Networks {
    /// Between ranks that share memory.
    pub within: Network,
    /// Between all others.
    pub across: Network,
    /// How many cores the ranks share, if all are on one host.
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

impl Networks {
    /// The slowest kind of link among `hosts`.
    pub fn among(&self, hosts: &Hosts) -> &Network {
        if hosts.count() == 1 { &self.within } else { &self.across }
    }

    /// The spec for `call`. It depends only on what all ranks agree on.
    pub fn choose(
        &self,
        call: &Call,
        hosts: &Arc<Hosts>,
        deterministic: bool,
    ) -> Result<ScheduleSpec> {
        let pattern = Pattern::from(call.operation);
        let ranks = hosts.size();
        let order = self.order(call, hosts, deterministic);
        check(call, pattern, order == Order::ByRank)?;
        if hosts.count() > 1 && call.compression.shortens(call.dtype) {
            return Ok(compressed(call, pattern, hosts));
        }
        let widens = match order {
            Order::Balanced => !call.custom && call.dtype.is_floating() && call.dtype.size() == 2,
            // Partial means are scaled down, and small ones would underflow in `f16`.
            Order::Any => (call.dtype, call.op) == (DType::F16, Some(Op::Mean)),
            Order::ByRank => false,
        };
        let even = pattern.has_blocks() && !call.operation.is_uneven();
        let blocks = if even { ranks.into() } else { 1 };
        let load = Workload {
            pattern,
            order,
            widens,
            ranks,
            bytes: call.count.saturating_mul(call.dtype.size() as u64).saturating_mul(blocks),
            sharing: if hosts.count() > 1 { hosts.widest() } else { 1 },
            cores: self.cores.filter(|cores| (1..ranks).contains(cores)),
        };
        let piece_bytes = self.among(hosts).piece_bytes >> u8::from(widens);
        let is_one_piece = even && load.bytes <= piece_bytes as u64;
        let two_levels = hosts.count() > 1 && hosts.widest() > 1;
        let asked = match call.algorithm {
            Hierarchical if !two_levels => call.levels[usize::from(hosts.count() > 1)],
            asked => asked,
        };
        let (flat, flat_cost) = self.among(hosts).best(load, asked);
        let mut spec = ScheduleSpec {
            root: call.root.unwrap_or(0),
            order,
            widens,
            one_way: hosts.count() > 1 && self.across.one_way,
            ..ScheduleSpec::flat(pattern, flat, ranks)
        };
        if two_levels && order == Order::Balanced {
            spec.levels = self.balanced_levels(load, hosts, is_one_piece);
            spec.hosts = Some(Arc::new(hosts.in_rank_order()));
            spec.contiguous |= is_one_piece && spec.levels[1] == RecursiveDoubling;
        } else if two_levels
            && let (levels, cost) = self.best_levels(load, hosts, call.levels)
            && let pays = order == Order::Any
            && !pattern.has_blocks()
            && cost < flat_cost
            && (asked == Hierarchical || asked == Auto && pays)
        {
            spec.levels = levels;
            spec.hosts = Some(hosts.clone());
        } else {
            spec.ring = (flat == Ring && !hosts.ring.is_sorted()).then(|| hosts.clone());
            spec.contiguous |= is_one_piece;
        }
        spec.contiguous &= call.dtype.size() * ranks as usize <= piece_bytes;
        Ok(spec)
    }

    fn order(&self, call: &Call, hosts: &Hosts, deterministic: bool) -> Order {
        let rounds =
            call.dtype.is_floating() && matches!(call.op, Some(Op::Sum | Op::Mean | Op::Product));
        let all_reach_each_other = self.among(hosts).hops == 1;
        if deterministic && call.reduces() {
            Order::ByRank
        } else if (rounds || call.custom)
            && call.algorithm == Auto
            && hosts.size() > 2
            && hosts.count() <= MOST_BALANCED_HOSTS
            && all_reach_each_other
        {
            Order::Balanced
        } else {
            Order::Any
        }
    }

    /// The `asked` algorithms within and across hosts, or else the cheapest, and their cost.
    fn best_levels(
        &self,
        load: Workload,
        hosts: &Hosts,
        asked: [Algorithm; 2],
    ) -> ([Algorithm; 2], u128) {
        let load = Workload { sharing: 1, cores: None, ..load };
        // Within a host an all-reduce is a reduce and then a broadcast.
        let (pattern, passes) = match load.pattern {
            Pattern::AllReduce => (Pattern::Reduce, 2),
            pattern => (pattern, 1),
        };
        let within =
            self.within.best(Workload { pattern, ranks: hosts.widest(), ..load }, asked[0]);
        let across = self.across.best(Workload { ranks: hosts.count(), ..load }, asked[1]);
        ([within.0, across.0], passes * within.1 + across.1)
    }

    /// The cheaper of two hierarchies that keep to the balanced tree. In the first, each host reduces to
    /// one leader along a binomial tree. In the second, all ranks share that work, pairwise at both levels.
    fn balanced_levels(&self, load: Workload, hosts: &Hosts, is_one_piece: bool) -> [Algorithm; 2] {
        let level = |ranks| Workload { ranks, sharing: 1, cores: None, ..load };
        let shared_cost = self.within.cost(level(hosts.widest()), Pairwise)
            + self.across.cost(level(hosts.count()), Pairwise);
        let ((led, led_cost), can_share) = if load.pattern == Pattern::ReduceScatter {
            let all_reduce = Workload { pattern: Pattern::AllReduce, ..load };
            let (levels, cost) = self.best_levels(all_reduce, hosts, [RecursiveDoubling; 2]);
            ((levels, if is_one_piece { cost } else { u128::MAX }), true)
        } else {
            // A host with more ranks would own more blocks, and its link would carry more.
            (self.best_levels(load, hosts, [RecursiveDoubling, Auto]), hosts.is_even())
        };
        if can_share && shared_cost < led_cost { [Pairwise; 2] } else { led }
    }
}

/// The spec of a call that is compressed between `hosts`.
fn compressed(call: &Call, pattern: Pattern, hosts: &Hosts) -> ScheduleSpec {
    let two_levels = hosts.widest() > 1;
    // If every rank owned a block, the link of a host with more ranks would carry more.
    let is_led = pattern == Pattern::AllReduce && !hosts.is_even();
    ScheduleSpec {
        levels: [if is_led { RecursiveDoubling } else { Pairwise }, Pairwise],
        hosts: two_levels.then(|| Arc::new(hosts.in_rank_order())),
        widens: two_levels && call.dtype.size() == 2,
        contiguous: false,
        compression: call.compression,
        ..ScheduleSpec::flat(pattern, Pairwise, hosts.size())
    }
}

fn check(call: &Call, pattern: Pattern, by_rank: bool) -> Result<()> {
    let Call { operation, algorithm, levels, compression, .. } = *call;
    let refuse = |reason: String| Err(Error::invalid(format!("{operation}: {reason}")));
    if [algorithm, levels[0], levels[1]].contains(&Tree(0)) {
        return refuse("a tree's arity is 0, but must be at least 1".into());
    }
    if levels.contains(&Hierarchical) {
        return refuse("a level of a hierarchical algorithm cannot be hierarchical itself".into());
    }
    if compression != Compression::None && by_rank {
        return refuse(format!(
            "{compression} compression rounds differently on other hosts and at other sizes, which deterministic mode forbids"
        ));
    }
    if compression != Compression::None && !matches!(algorithm, Auto | Pairwise) {
        return refuse(format!(
            "with {compression} compression its only algorithm is pairwise, not {algorithm}"
        ));
    }
    match (algorithm, pattern) {
        (Auto | Pairwise, _) | (Centralized, Pattern::AllReduce | Pattern::Reduce) => Ok(()),
        (_, Pattern::AllToAll) => {
            refuse(format!("its only algorithm is pairwise, not {algorithm}"))
        }
        _ if by_rank => refuse(format!(
            "{algorithm} does not keep rank order in every group, as deterministic mode needs: use pairwise"
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use allrail_types::Operation;

    fn choice(
        operation: Operation,
        bytes: u64,
        hosts: u32,
        algorithm: Algorithm,
        deterministic: bool,
    ) -> Result<Algorithm> {
        let call = Call { op: Some(Op::Sum), algorithm, ..Call::new(operation, DType::U8, bytes) };
        let hosts = Arc::new(Hosts::new((0..16).map(|rank| rank * hosts / 16)));
        Networks::default().choose(&call, &hosts, deterministic).map(|spec| spec.algorithm())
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
