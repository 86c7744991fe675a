//! Finds hosts that are much nearer to each other than to the rest, such as those of one rack.

use crate::pairs::Pairs;
use allrail_types::Rank;
use std::collections::BTreeMap;

/// A gap in latency is clear if it is this many times the latency below it, and this wide.
const GAP_RATIO: f64 = 4.0;
const GAP_US: f64 = 50.0;

/// By rank, a label for its group. Without a clear gap each host is a group.
pub fn find(pairs: &Pairs, hosts: &[u32]) -> Vec<u32> {
    // Noise only adds latency, so take the minimum over two hosts' ranks. Leave out relayed pairs,
    // whose latency says nothing about where the hosts are.
    let mut latencies = BTreeMap::<_, f64>::new();
    for (a, b) in (0..hosts.len()).flat_map(|a| (0..hosts.len()).map(move |b| (a, b))) {
        let pair = pairs.between(a as Rank, b as Rank);
        if hosts[a] != hosts[b] && !pair.relayed {
            let least = latencies.entry((hosts[a], hosts[b])).or_insert(f64::INFINITY);
            *least = least.min(pair.speed.latency_us);
        }
    }
    let mut sorted: Vec<_> = latencies.values().copied().collect();
    sorted.sort_by(f64::total_cmp);
    let mut gaps: Vec<_> = sorted.windows(2).map(|step| (step[1] / step[0], step)).collect();
    gaps.retain(|(ratio, step)| *ratio >= GAP_RATIO && step[1] - step[0] >= GAP_US);
    gaps.sort_by(|a, b| b.0.total_cmp(&a.0));
    let split = |&(_, step): &(f64, &[f64])| {
        let near = |a, b| a == b || latencies.get(&(a, b)).is_some_and(|&us| us <= step[0]);
        cliques(hosts, near)
    };
    gaps.iter().find_map(split).unwrap_or_else(|| hosts.to_vec())
}

/// Labels each rank with the first host that is near it. `None` unless that divides the hosts into
/// sets whose members are near each other and no other host.
fn cliques(hosts: &[u32], near: impl Fn(u32, u32) -> bool) -> Option<Vec<u32>> {
    let first = |&own: &u32| hosts.iter().copied().find(|&other| near(own, other));
    let labels: Vec<_> = hosts.iter().map(first).collect::<Option<_>>()?;
    let fits = |a: usize, b: usize| near(hosts[a], hosts[b]) == (labels[a] == labels[b]);
    (0..hosts.len()).all(|a| (0..a).all(|b| fits(a, b))).then_some(labels)
}
