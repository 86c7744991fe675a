//! The speed between every two ranks, over all the rails that they use.

use crate::Speed;
use allrail_types::Rank;

/// The speed of one rail between two ranks.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The two ends.
    pub ranks: [Rank; 2],
    /// The number of the rail at each end. `None` if the pair is relayed.
    pub rails: Option<[usize; 2]>,
    /// Whether the pair has a better kind of rail, and so uses this only if that fails.
    pub standby: bool,
    /// What was measured.
    pub speed: Speed,
}

#[derive(Clone, Copy)]
pub struct PairSpeed {
    /// The lowest latency of the pair's rails, and the sum of their bandwidths.
    pub speed: Speed,
    pub relayed: bool,
}

pub struct Pairs {
    size: usize,
    speeds: Vec<PairSpeed>,
}

impl Pairs {
    pub fn new(size: usize, samples: &[Sample]) -> Self {
        let speed = Speed { latency_us: f64::INFINITY, bandwidth_mbit: 0.0 };
        let mut speeds = vec![PairSpeed { speed, relayed: true }; size * size];
        for sample in samples.iter().filter(|sample| !sample.standby) {
            let [a, b] = sample.ranks.map(|rank| rank as usize);
            let PairSpeed { speed, relayed } = &mut speeds[a * size + b];
            speed.latency_us = speed.latency_us.min(sample.speed.latency_us);
            speed.bandwidth_mbit += sample.speed.bandwidth_mbit;
            *relayed &= sample.rails.is_none();
            speeds[b * size + a] = speeds[a * size + b];
        }
        Self { size, speeds }
    }

    pub fn between(&self, a: Rank, b: Rank) -> PairSpeed {
        self.speeds[a as usize * self.size + b as usize]
    }
}
