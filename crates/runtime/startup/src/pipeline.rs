//! Sizes the engine's pieces, lanes and credit for the job's links and this rank's threads.

use crate::Startup;
use allrail_engine::{EngineConfig, Limits};
use allrail_settings::Config;
use allrail_topology::Topology;
use std::time::Duration;

/// From this round trip on, the kernel's buffer limits a connection. A ring then gains from sending
/// in both directions.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(200);
/// Striping needs many short pieces in flight, so that each link can get its share.
const STRIPED_PIECE_BYTES: usize = 64 << 10;
const STRIPED_LANES: usize = 96;
/// From this rate on, even a long piece passes in under 0.1 ms. Short ones would only add work, as
/// they do on RDMA at any rate.
const FAST_GIGABITS: u32 = 25;
/// The rate that one lane fills on a LAN, where a piece is acknowledged within 0.2 ms.
const GIGABITS_PER_LANE: u32 = 10;
/// RDMA handles frames in runs of up to 8, and needs several runs in flight. Other fast links get as many.
const LEAST_FAST_LANES: usize = 32;

impl Startup {
    pub(super) fn engine_config(&self, topology: &Topology) -> EngineConfig {
        let Config { memory, inbox, world_size, strict, deterministic, .. } = self.config;
        let is_fast = topology.gigabits >= FAST_GIGABITS || topology.has_rdma;
        let limits = if is_fast { Limits::for_fast_links } else { Limits::new };
        let mut config = EngineConfig {
            epoch: self.view.epoch,
            limits: limits(memory.0, inbox.0, world_size as u32),
            strict,
            deterministic,
            ..EngineConfig::default()
        };
        config.networks.across.hops = topology.hops;
        config.networks.cores = self.shared_cores;
        // Behind a switch, both directions of a ring would compete for one port.
        config.networks.across.one_way = topology.switched && topology.round_trip < LONG_ROUND_TRIP;
        let for_links =
            (topology.gigabits / GIGABITS_PER_LANE).saturating_mul(topology.widest) as usize;
        if topology.widest == 1 {
            let least = if is_fast { LEAST_FAST_LANES } else { 0 };
            let threads = 1 + self.node.data_threads.workers.len();
            config.speed = threads.max(for_links.max(least).div_ceil(config.lanes));
        } else if is_fast {
            config.lanes = for_links.max(LEAST_FAST_LANES);
        } else {
            config.networks.across.piece_bytes = STRIPED_PIECE_BYTES;
            config.lanes = STRIPED_LANES;
        }
        config
    }
}
