//! The settings of an engine.

use allrail_channels::Limits;
use allrail_schedule::Networks;

/// How an engine runs its calls.
#[derive(Clone, Copy, Debug)]
pub struct EngineConfig {
    /// The present epoch. Zero in a fixed job.
    pub epoch: u32,
    /// The cost model of the links, from which algorithms are chosen.
    pub networks: Networks,
    /// The bounds on memory.
    pub limits: Limits,
    /// Whether every collective votes before it moves data.
    pub strict: bool,
    /// Whether reductions go in rank order.
    pub deterministic: bool,
    /// The most segments of one call that run at once, on a LAN. Members may differ in this.
    pub lanes: usize,
    /// How many times more segments run at once, to keep fast links or several threads busy. Members may
    /// differ in this too.
    pub speed: usize,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            epoch: 0,
            networks: Networks::default(),
            limits: Limits::default(),
            strict: false,
            deterministic: false,
            lanes: 4,
            speed: 1,
        }
    }
}
