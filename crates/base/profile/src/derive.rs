//! Derives a profile from the probe's measurements.

use crate::pairs::{Pairs, Sample};
use crate::{BANDWIDTH_MBIT, CLEAR_RATIO, LATENCY_US, Measurement, Profile, Speed, groups, ring};
use allrail_settings::Transport;
use allrail_types::Rank;
use std::ops::RangeInclusive;

/// What the probe found.
#[derive(Clone, Debug)]
pub struct ProbeResults {
    /// The job's transport.
    pub transport: Transport,
    /// By rank, the names of its rails.
    pub rails: Vec<Vec<String>>,
    /// By rank, a label that is the same for those that share memory.
    pub hosts: Vec<u32>,
    /// The untuned ring, which stays unless another is clearly better.
    pub ring: Vec<Rank>,
    /// At least one for each pair of ranks.
    pub samples: Vec<Sample>,
}

impl ProbeResults {
    /// Derives the profile with exactly specified arithmetic only, so all ranks get the same one.
    pub fn derive(&self) -> Profile {
        let pairs = Pairs::new(self.hosts.len(), &self.samples);
        let labels = groups::find(&pairs, &self.hosts);
        let ring = ring::find(&pairs, &labels, &self.hosts, &self.ring);
        let groups = ring.chunk_by(|&a, &b| labels[a as usize] == labels[b as usize]);
        let groups: Vec<_> = groups.map(<[_]>::to_vec).collect();
        let inner = groups.iter().flat_map(|group| group.windows(2)).map(|edge| [edge[0], edge[1]]);
        let outer = ring::edges(&ring).filter(|&[a, b]| labels[a as usize] != labels[b as usize]);
        let within = slowest(&pairs, inner);
        let across = slowest(&pairs, outer);
        let measurement = |&Sample { ranks, rails, speed, .. }: &Sample| Measurement {
            ranks,
            rails: rails
                .map(|rails| [0, 1].map(|end| self.rails[ranks[end] as usize][rails[end]].clone())),
            speed: rounded(speed),
        };
        Profile {
            transport: self.transport,
            rails: (0..ring.len() as Rank).map(|rank| self.rail_order(rank)).collect(),
            measurements: self.samples.iter().map(measurement).collect(),
            ring,
            groups,
            within,
            across,
        }
    }

    /// The rank's rails by mean bandwidth. A rail overtakes an earlier one only if clearly faster.
    fn rail_order(&self, rank: Rank) -> Vec<String> {
        let names = &self.rails[rank as usize];
        let mut totals = vec![(0.0, 0.0); names.len()];
        for Sample { ranks, rails, speed, .. } in &self.samples {
            if let (Some(end), Some(rails)) = (ranks.iter().position(|&end| end == rank), rails) {
                totals[rails[end]].0 += speed.bandwidth_mbit;
                totals[rails[end]].1 += 1.0;
            }
        }
        let mean = |rail: usize| totals[rail].0 / f64::max(totals[rail].1, 1.0);
        let mut order = Vec::new();
        for rail in 0..names.len() {
            let place = order.iter().position(|&other| mean(other) < CLEAR_RATIO * mean(rail));
            order.insert(place.unwrap_or(order.len()), rail);
        }
        order.into_iter().map(|rail| names[rail].clone()).collect()
    }
}

/// The worst latency and the worst bandwidth of `edges`. The cost model accounts for relays itself,
/// so relayed edges count only if there is no direct one.
fn slowest(pairs: &Pairs, edges: impl Iterator<Item = [Rank; 2]>) -> Option<Speed> {
    let speeds: Vec<_> = edges.map(|[a, b]| pairs.between(a, b)).collect();
    let relayed = speeds.iter().all(|pair| pair.relayed);
    let worse = |a: Speed, b: Speed| Speed {
        latency_us: a.latency_us.max(b.latency_us),
        bandwidth_mbit: a.bandwidth_mbit.min(b.bandwidth_mbit),
    };
    speeds
        .iter()
        .filter(|pair| pair.relayed == relayed)
        .map(|pair| pair.speed)
        .reduce(worse)
        .map(rounded)
}

/// Rounds to three significant digits, within the range that a profile may hold.
fn rounded(speed: Speed) -> Speed {
    let round = |value: f64, range: RangeInclusive<f64>| {
        let value = value.max(*range.start()).min(*range.end());
        format!("{value:.2e}").parse().unwrap_or(value)
    };
    Speed {
        latency_us: round(speed.latency_us, LATENCY_US),
        bandwidth_mbit: round(speed.bandwidth_mbit, BANDWIDTH_MBIT),
    }
}
