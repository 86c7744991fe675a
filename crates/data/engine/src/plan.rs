//! Turns a call's description into a schedule and a layout.

use crate::group::Group;
use crate::request::Details;
use allrail_direct::Program;
use allrail_executor::Plan;
use allrail_schedule::{Counts, Networks, Pattern, Schedule, ScheduleSpec};
use allrail_types::{Algorithm, Call, Compression, GroupId, Rank, Result};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::sync::Arc;

/// The most steps in all cached schedules. Beyond this, the cache is emptied.
const MAX_CACHED_STEPS: usize = 32_768;

/// The most plans, and the most steps in them, that are kept. Beyond either, all are forgotten.
const MAX_PLANS: usize = 4096;
const MAX_PLAN_STEPS: usize = 65_536;

/// All that a plan depends on, unless its call has [`Details`] beyond a message's. It is three words,
/// since hashing and comparing a whole description would take a tenth of a short call.
#[derive(PartialEq, Eq, Hash)]
struct PlanKey {
    group: GroupId,
    /// The operation, reduction, type and root, and whether the call is in place.
    tags: u64,
    /// The count. If the call has any option, this is its digest instead, which peers rely on too.
    count: u64,
}

impl PlanKey {
    #[inline]
    fn new(group: GroupId, call: &Call, in_place: bool) -> Self {
        let has_options = call.algorithm != Algorithm::Auto
            || call.compression != Compression::None
            || call.extents.is_some();
        let tags = call.operation as u64
            | call.op.map_or(0, |op| op as u64) << 8
            | u64::from(call.custom) << 13
            | u64::from(in_place) << 14
            | u64::from(has_options) << 15
            | u64::from(call.dtype.code()) << 16
            | u64::from(call.root.map_or(0, |root| root + 1)) << 40;
        Self { group, tags, count: if has_options { call.digest() } else { call.count } }
    }
}

/// A plan, and its program if the call can be run directly.
pub struct Compiled {
    pub plan: Plan,
    pub program: Option<Program>,
}

/// The plans of the calls that have been made, so that a program's mix of calls is planned only once.
#[derive(Default)]
pub struct Plans {
    indices: FxHashMap<PlanKey, usize>,
    plans: Slab<Compiled>,
    steps: usize,
}

impl Plans {
    /// The plan of `call`, which has no details beyond a message's.
    #[inline]
    pub fn get(
        &mut self,
        planner: &mut Planner,
        group: &Group,
        call: &Call,
        in_place: bool,
    ) -> Result<&Compiled> {
        match self.indices.get(&PlanKey::new(group.id, call, in_place)) {
            Some(&index) => Ok(&self.plans[index]),
            None => self.compile(planner, group, call, in_place),
        }
    }

    #[cold]
    fn compile(
        &mut self,
        planner: &mut Planner,
        group: &Group,
        call: &Call,
        in_place: bool,
    ) -> Result<&Compiled> {
        if self.plans.len() >= MAX_PLANS || self.steps > MAX_PLAN_STEPS {
            *self = Self::default();
        }
        let plan = planner.plan(group, call, Details::None, in_place)?;
        let is_direct = !call.operation.is_message() && !call.custom && group.hosts.count() == 1;
        let program =
            is_direct.then(|| Program::compile(&plan, call, in_place, &group.members)).flatten();
        self.steps += plan.schedule.steps.len();
        let index = self.plans.insert(Compiled { plan, program });
        self.indices.insert(PlanKey::new(group.id, call, in_place), index);
        Ok(&self.plans[index])
    }

    /// Frees the plans of `group`.
    pub fn forget(&mut self, group: GroupId) {
        for (_, index) in self.indices.extract_if(|key, _| key.group == group) {
            self.steps -= self.plans.remove(index).plan.schedule.steps.len();
        }
    }
}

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
            op: call.op,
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
