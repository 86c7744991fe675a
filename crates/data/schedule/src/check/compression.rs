//! Proves what compression needs of each rank's steps.

use super::defect::Defect;
use crate::{Action, Schedule, ScheduleSpec};
use allrail_types::Rank;
use rustc_hash::FxHashSet;

/// Checks that exactly the messages between hosts are compressed, that each step suits the kernel,
/// and that no two steps share a block of the residual.
pub fn check(spec: &ScheduleSpec, rank: Rank, schedule: &Schedule) -> Result<(), Defect> {
    let misuse = |how| Err(Defect::Misuse(format!("rank {rank} {how}")));
    let mut compressed = FxHashSet::default();
    for step in &schedule.steps {
        match step.action {
            Action::Send { peer, from, .. } => {
                let should = spec.is_compressed() && spec.host(peer) != spec.host(rank);
                if from.is_compressed() != should {
                    return misuse("must compress what leaves its host, and nothing else");
                }
            }
            Action::Transcode { into, ref inputs, .. } => {
                if into.blocks != 1 {
                    return misuse("transcodes several blocks at once");
                }
                if inputs.len() > 1 && inputs.iter().sum::<u32>() != spec.ranks {
                    return misuse("adds compressed values to less than the whole reduction");
                }
                if into.is_compressed() && !compressed.insert(into.holds) {
                    return misuse("compresses one block twice");
                }
            }
            _ => {}
        }
    }
    Ok(())
}
