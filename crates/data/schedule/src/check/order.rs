//! Proves that the steps of one rank cannot race.

use super::defect::Defect;
use crate::{Region, Schedule, Space};
use rustc_hash::{FxHashMap, FxHashSet};

/// Checks that conflicting steps are ordered. A send reads its source until it finishes, so this
/// also shows that no source changes while a send may need it.
pub fn check(rank: usize, schedule: &Schedule) -> Result<(), Defect> {
    let mut unlocked = vec![0; schedule.steps.len()];
    schedule
        .steps
        .iter()
        .flat_map(|step| &step.unlocks)
        .for_each(|&next| unlocked[next as usize] += 1);
    if let Some(step) =
        schedule.steps.iter().zip(unlocked).position(|(step, count)| step.waits < count)
    {
        return Err(Defect::Race(format!(
            "step {step} of rank {rank} starts before all that unlock it finish"
        )));
    }
    // For each block: its last write, and the reads since.
    let mut history: FxHashMap<(Space, u32), Vec<(u32, bool)>> = FxHashMap::default();
    for (later, step) in (0..).zip(&schedule.steps) {
        let reads =
            step.action.reads().iter().flat_map(|region| region.cells()).map(|cell| (cell, false));
        let writes =
            step.action.writes().into_iter().flat_map(Region::cells).map(|cell| (cell, true));
        for (cell, writing) in reads.chain(writes) {
            let uses = history.entry(cell).or_default();
            let mut conflicts = uses.iter().filter(|&&(_, wrote)| wrote || writing);
            if let Some((earlier, _)) =
                conflicts.find(|&&(earlier, _)| !precedes(schedule, earlier, later))
            {
                return Err(Defect::Race(format!(
                    "steps {earlier} and {later} of rank {rank} race for {cell:?}"
                )));
            }
            if writing {
                uses.clear();
            }
            uses.push((later, writing));
        }
    }
    Ok(())
}

fn precedes(schedule: &Schedule, earlier: u32, later: u32) -> bool {
    let mut stack = vec![earlier];
    let mut seen = FxHashSet::default();
    while let Some(step) = stack.pop() {
        let unlocks = &schedule.steps[step as usize].unlocks;
        if step == later || unlocks.contains(&later) {
            return true;
        }
        stack.extend(unlocks.iter().filter(|&&next| next < later && seen.insert(next)));
    }
    false
}
