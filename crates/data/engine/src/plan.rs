//! Turns a call's description into a schedule and a layout.

use crate::group::Group;
use crate::request::Details;
use allrail_executor::Plan;
use allrail_schedule::{Counts, Networks, Pattern, Schedule, ScheduleSpec};
use allrail_types::{Algorithm, Call, Rank, Result};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The most steps in all cached schedules. Beyond this, the cache is emptied.
const MAX_CACHED_STEPS: usize = 32_768;

#[derive(Default)]
pub struct Planner {
    pub networks: Networks,
    pub deterministic: bool,
    /// The world's piece size, since a message may arrive for a group that does not exist here yet.
    pub message_piece_bytes: usize,
    schedules: FxHashMap<(ScheduleSpec, Rank, bool), Arc<Schedule>>,
    cached_steps: usize,
}

impl Planner {
    pub fn plan(
        &mut self,
        group: &Group,
        call: &Call,
        details: Details<'_>,
        in_place: bool,
    ) -> Result<Plan> {
        let (spec, rank, digest) = if call.operation.is_message() {
            (ScheduleSpec::flat(Pattern::from(call.operation), Algorithm::Pairwise, 1), 0, 0)
        } else {
            (
                self.networks.choose(call, &group.hosts, self.deterministic)?,
                group.rank,
                call.digest(),
            )
        };
        let counts = match details {
            Details::Counts(input, output) => Counts::Uneven(input, output),
            _ => Counts::Even(call.count as usize),
        };
        let piece_bytes = if call.operation.is_message() {
            self.message_piece_bytes
        } else {
            self.networks.among(&group.hosts).piece_bytes
        };
        let layout = spec.layout(counts, call.dtype.size(), piece_bytes);
        Ok(Plan {
            algorithm: spec.algorithm(),
            schedule: self.schedule(spec, rank, in_place),
            layout,
            digest,
            dtype: call.dtype,
            ranks: group.members.len() as u32,
        })
    }

    fn schedule(&mut self, spec: ScheduleSpec, rank: Rank, in_place: bool) -> Arc<Schedule> {
        if self.cached_steps > MAX_CACHED_STEPS {
            self.schedules = FxHashMap::default();
            self.cached_steps = 0;
        }
        let make = |(spec, ..): &(ScheduleSpec, _, _)| {
            let schedule = spec.schedule(rank, in_place);
            self.cached_steps += schedule.steps.len();
            Arc::new(schedule)
        };
        self.schedules.entry((spec, rank, in_place)).or_insert_with_key(make).clone()
    }
}
