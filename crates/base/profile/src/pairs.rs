//! The speed between every two ranks, over all the rails that they use.

use crate::{Sample, Speed};
use allrail_types::Rank;

#[derive(Clone, Copy)]
pub struct Way {
    /// The lowest latency of the pair's rails, and the sum of their bandwidths.
    pub speed: Speed,
    pub relayed: bool,
}

pub struct Pairs {
    size: usize,
    ways: Vec<Way>,
}

impl Pairs {
    pub fn new(size: usize, samples: &[Sample]) -> Self {
        let speed = Speed { latency_us: f64::INFINITY, bandwidth_mbit: 0.0 };
        let mut ways = vec![Way { speed, relayed: true }; size * size];
        for sample in samples.iter().filter(|sample| !sample.standby) {
            let [a, b] = sample.ranks.map(|rank| rank as usize);
            let Way { speed, relayed } = &mut ways[a * size + b];
            speed.latency_us = speed.latency_us.min(sample.speed.latency_us);
            speed.bandwidth_mbit += sample.speed.bandwidth_mbit;
            *relayed &= sample.rails.is_none();
            ways[b * size + a] = ways[a * size + b];
        }
        Self { size, ways }
    }

    pub fn between(&self, a: Rank, b: Rank) -> Way {
        self.ways[a as usize * self.size + b as usize]
    }
}
