//! What each operation starts with, and must end with.

use super::value::Value;
use crate::{Order, Pattern, ScheduleSpec, Space};
use allrail_types::Rank;

/// What a block of the output must hold.
pub enum Expected {
    /// One rank's input.
    Exactly(Value),
    /// The reduction of this block of every input.
    Reduction(u32),
}

/// The blocks that `rank` passes in.
pub fn inputs(spec: &ScheduleSpec, rank: Rank, in_place: bool) -> Vec<((Space, u32), Value)> {
    let space =
        if in_place || spec.pattern == Pattern::Broadcast { Space::Output } else { Space::Input };
    match spec.pattern {
        Pattern::Broadcast | Pattern::Scatter if rank != spec.root => Vec::new(),
        Pattern::AllGather | Pattern::Gather => {
            vec![((space, if in_place { rank } else { 0 }), Value::input(rank, rank))]
        }
        _ => (0..spec.blocks()).map(|block| ((space, block), Value::input(rank, block))).collect(),
    }
}

/// What `rank` must find in each block of its output.
pub fn outputs(spec: &ScheduleSpec, rank: Rank) -> Vec<Expected> {
    let each = |at: &dyn Fn(u32) -> Expected| (0..spec.blocks()).map(at).collect();
    let input = |rank, block| Expected::Exactly(Value::input(rank, block));
    match spec.pattern {
        Pattern::Reduce | Pattern::Gather if rank != spec.root => Vec::new(),
        Pattern::AllReduce | Pattern::Reduce => each(&Expected::Reduction),
        Pattern::ReduceScatter => vec![Expected::Reduction(rank)],
        Pattern::Broadcast => each(&|block| input(spec.root, block)),
        Pattern::AllGather | Pattern::Gather => each(&|block| input(block, block)),
        Pattern::Scatter => vec![input(spec.root, rank)],
        Pattern::AllToAll => each(&|sender| input(sender, rank)),
        Pattern::Send | Pattern::Receive => Vec::new(),
    }
}

/// The expected reduction of `block`, if the spec fixes its order.
pub fn ordered_reduction(spec: &ScheduleSpec, block: u32) -> Option<Value> {
    let inputs = |ranks: &Vec<Rank>| ranks.iter().map(|&rank| Value::input(rank, block)).collect();
    let all: Vec<_> = inputs(&(0..spec.ranks).collect());
    let balanced = |operands: Vec<_>| Value::reduce_tree(&operands, false, spec.widens).ok();
    let operands = match (spec.order, &spec.hosts) {
        (Order::Any, _) => return None,
        _ if spec.order == Order::ByRank || spec.ranks == 1 => {
            return Value::reduce(&all, false).ok();
        }
        (_, None) => all,
        (_, Some(hosts)) => {
            let hosts = hosts.in_rank_order().ranks;
            hosts.iter().map(|ranks| balanced(inputs(ranks))).collect::<Option<_>>()?
        }
    };
    balanced(operands)
}
