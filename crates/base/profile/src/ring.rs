//! Orders the ranks in a ring: nearest neighbour first, improved by 2-opt.

use crate::CLEAR_RATIO;
use crate::pairs::{PairSpeed, Pairs};
use allrail_types::Rank;

/// An edge is judged by the time of a message of this size, which is one piece of a large call.
const MESSAGE_BITS: f64 = 8.0 * 256.0 * 1024.0;

/// The cost of some edges.
#[derive(Clone, Copy, Default)]
struct Cost {
    /// How many edges leave a group, leave a host, and are relayed. Each count outweighs the later
    /// ones and the time, which keeps groups and hosts contiguous.
    counts: [u32; 3],
    time_us: f64,
}

impl Cost {
    fn join(self, other: Self, times: fn(f64, f64) -> f64) -> Self {
        Self {
            counts: [0, 1, 2].map(|index| self.counts[index] + other.counts[index]),
            time_us: times(self.time_us, other.time_us),
        }
    }

    fn beats(self, other: Self) -> bool {
        (self.counts, self.time_us) < (other.counts, CLEAR_RATIO * other.time_us)
    }
}

/// Each rank with the next, and the last with the first.
pub fn edges(ring: &[Rank]) -> impl Iterator<Item = [Rank; 2]> {
    (0..ring.len()).map(|place| [ring[place], ring[(place + 1) % ring.len()]])
}

/// The ring, with each group contiguous. It follows `usual` unless a change is clearly better.
pub fn find(pairs: &Pairs, groups: &[u32], hosts: &[u32], usual: &[Rank]) -> Vec<Rank> {
    let cost = |[a, b]: [Rank; 2]| {
        let PairSpeed { speed, relayed } = pairs.between(a, b);
        let differ = |labels: &[u32]| labels[a as usize] != labels[b as usize];
        Cost {
            counts: [differ(groups), differ(hosts), relayed].map(u32::from),
            time_us: speed.latency_us + MESSAGE_BITS / speed.bandwidth_mbit,
        }
    };
    let first = |labels: &[u32], rank: Rank| {
        usual.iter().position(|&other| labels[other as usize] == labels[rank as usize])
    };
    let mut kept = usual.to_vec();
    kept.sort_by_cached_key(|&rank| (first(groups, rank), first(hosts, rank)));
    let mut fresh = greedy(kept.clone(), cost);
    two_opt(&mut kept, cost);
    two_opt(&mut fresh, cost);
    // A ring runs at the pace of its slowest edge.
    let whole =
        |ring: &[Rank]| edges(ring).map(cost).fold(Cost::default(), |a, b| a.join(b, f64::max));
    let mut ring = if whole(&fresh).beats(whole(&kept)) { fresh } else { kept };
    // The first group, or the first host, may wrap around the end of the list.
    let split = |labels: &[u32]| {
        ring.iter().rposition(|&rank| labels[rank as usize] != labels[ring[0] as usize])
    };
    let start = split(groups).or_else(|| split(hosts)).map_or(0, |last| last + 1);
    ring.rotate_left(start);
    ring
}

fn greedy(mut ring: Vec<Rank>, cost: impl Fn([Rank; 2]) -> Cost) -> Vec<Rank> {
    for place in 1..ring.len() {
        let to = |next: usize| cost([ring[place - 1], ring[next]]);
        let nearer = |best, next| if to(next).beats(to(best)) { next } else { best };
        let best = (place + 1..ring.len()).fold(place, nearer);
        ring[place..=best].rotate_right(1);
    }
    ring
}

/// Reverses any stretch whose end edges then get cheaper. Each step lowers the sum, so it ends.
fn two_opt(ring: &mut [Rank], cost: impl Fn([Rank; 2]) -> Cost) {
    let both = |one, other| cost(one).join(cost(other), |a, b| a + b);
    let size = ring.len();
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (from, to) in (1..size).flat_map(|from| (from + 1..size).map(move |to| (from, to))) {
            let [a, b, c, d] = [from - 1, from, to, (to + 1) % size].map(|place| ring[place]);
            if both([a, c], [b, d]).beats(both([a, b], [c, d])) {
                ring[from..=to].reverse();
                changed = true;
            }
        }
    }
}
