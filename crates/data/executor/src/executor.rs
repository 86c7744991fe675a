//! The lanes of a call, and the state of each of their steps.

use crate::{Memory, Plan, Segment};
use allrail_channels::{Buffer, BufferOwner, CallId, Pool};
use allrail_rail::Span;
use allrail_schedule::Action;
use allrail_types::Rank;
use std::collections::VecDeque;

/// An executor keeps a step table of up to this size for its next call.
const KEPT_STEPS: usize = 256;
const HINTS: usize = 128;

/// One step of one running segment.
#[derive(Clone, Copy, Debug)]
pub struct StepRef {
    /// The call.
    pub call: CallId,
    /// The lane that runs the segment.
    pub lane: u32,
    /// The index of the step in the schedule.
    pub step: u32,
}

impl From<StepRef> for BufferOwner {
    #[inline]
    fn from(at: StepRef) -> Self {
        Self { call: at.call, part: [at.lane, at.step] }
    }
}

impl From<BufferOwner> for StepRef {
    #[inline]
    fn from(BufferOwner { call, part: [lane, step] }: BufferOwner) -> Self {
        Self { call, lane, step }
    }
}

/// What an unfinished step is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// A step that waits for no peer: only for other steps, or for its frame to be sent.
    Local,
    /// A receive that waits for its piece, or for the request to send it.
    Posted,
    /// A receive that has sent its clear to send.
    Cleared,
    /// A receive whose destination a rail is writing to.
    Receiving,
    /// A send that waits for a clear to send.
    AwaitingClearance,
}

#[derive(Clone, Copy)]
struct StepState {
    /// How many earlier steps must still finish before this one runs.
    waits: u32,
    phase: Phase,
}

/// A lane runs one segment after another.
#[derive(Clone, Copy)]
struct Lane {
    segment: u32,
    steps_left: u32,
}

/// Runs a plan on some memory. It can be started again once it has been stopped.
pub struct Executor {
    /// The plan to run. It may change only while the executor is stopped.
    pub plan: Plan,
    /// The memory to read and write. It may change only while the executor is stopped.
    pub memory: Memory,
    /// Empty while the executor is stopped.
    lanes: Vec<Lane>,
    /// By segment modulo [`HINTS`], the lane that took the latest such segment. This saves a search.
    latest_lanes: [u8; HINTS],
    busy_lanes: u32,
    next_segment: usize,
    /// The steps of the first lane, then those of the second, and so on.
    steps: Vec<StepState>,
    scratch: Option<Buffer>,
}

impl Executor {
    /// An executor that is stopped.
    pub fn new(plan: Plan, memory: Memory) -> Self {
        Self {
            plan,
            memory,
            lanes: Vec::new(),
            latest_lanes: [0; HINTS],
            busy_lanes: 0,
            next_segment: 0,
            steps: Vec::new(),
            scratch: None,
        }
    }

    /// Sets up this many lanes. Each must then be given its [`next_segment`](Self::next_segment).
    #[inline]
    pub fn start(&mut self, lanes: usize, pool: &mut Pool) {
        self.lanes.resize(lanes, Lane { segment: 0, steps_left: 0 });
        self.busy_lanes = lanes as u32;
        self.next_segment = 0;
        let idle = StepState { waits: 0, phase: Phase::Local };
        self.steps.resize(lanes * self.plan.schedule.steps.len(), idle);
        if let bytes @ 1.. = self.plan.scratch_bytes() {
            self.scratch = Some(pool.take_scratch(lanes * bytes));
        }
    }

    /// Forgets all steps, and returns the scratch memory to `pool`.
    #[inline]
    pub fn stop(&mut self, pool: &mut Pool) {
        if let Some(scratch) = self.scratch.take() {
            pool.give_scratch(scratch);
        }
        self.lanes.clear();
        self.busy_lanes = 0;
        self.steps.clear();
        self.steps.shrink_to(KEPT_STEPS);
    }

    /// Whether any lane has steps left.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.busy_lanes > 0
    }

    /// Gives `lane` the next segment, and adds that segment's first steps to `ready`. Returns false
    /// if no segment is left.
    ///
    /// Every rank takes segments in order. So the earliest unfinished segment always runs on all
    /// ranks, even if they have different numbers of lanes.
    #[inline]
    pub fn next_segment(&mut self, call: CallId, lane: u32, ready: &mut VecDeque<StepRef>) -> bool {
        if self.next_segment == self.plan.layout.segments() {
            self.busy_lanes -= 1;
            return false;
        }
        let steps = &self.plan.schedule.steps;
        self.lanes[lane as usize] =
            Lane { segment: self.next_segment as u32, steps_left: steps.len() as u32 };
        self.latest_lanes[self.next_segment % HINTS] = lane as u8;
        self.next_segment += 1;
        let states = &mut self.steps[lane as usize * steps.len()..];
        for ((index, step), state) in (0..).zip(steps).zip(states) {
            *state = StepState { waits: step.waits, phase: Phase::Local };
            if step.waits == 0 {
                ready.push_back(StepRef { call, lane, step: index });
            }
        }
        true
    }

    /// Finishes a step, and adds the steps that can now run to `ready`. Returns false if its lane
    /// has nothing more to do.
    #[inline]
    pub fn complete(&mut self, at: StepRef, ready: &mut VecDeque<StepRef>) -> bool {
        let steps = &self.plan.schedule.steps;
        let states = &mut self.steps[at.lane as usize * steps.len()..];
        states[at.step as usize].phase = Phase::Local;
        for &step in &steps[at.step as usize].unlocks {
            states[step as usize].waits -= 1;
            if states[step as usize].waits == 0 {
                ready.push_back(StepRef { step, ..at });
            }
        }
        let lane = &mut self.lanes[at.lane as usize];
        lane.steps_left -= 1;
        lane.steps_left > 0 || self.next_segment(at.call, at.lane, ready)
    }

    /// What a step does.
    #[inline]
    pub fn action(&self, at: StepRef) -> &Action {
        &self.plan.schedule.steps[at.step as usize].action
    }

    /// What a step is waiting for.
    #[inline]
    pub fn phase(&mut self, at: StepRef) -> &mut Phase {
        &mut self.steps[at.lane as usize * self.plan.schedule.steps.len() + at.step as usize].phase
    }

    /// The segment that `lane` is running.
    #[inline]
    pub fn segment(&self, lane: u32) -> u32 {
        self.lanes[lane as usize].segment
    }

    /// The lane that is running `segment`, if any is.
    #[inline]
    pub fn lane_of(&self, segment: u32) -> Option<u32> {
        let runs_it = |lane: &Lane| lane.segment == segment;
        let hint = usize::from(self.latest_lanes[segment as usize % HINTS]);
        let hinted = self.lanes.get(hint).is_some_and(runs_it).then_some(hint);
        hinted.or_else(|| self.lanes.iter().position(runs_it)).map(|lane| lane as u32)
    }

    /// How many segments have been started.
    pub fn started_segments(&self) -> usize {
        self.next_segment
    }

    /// Whether a segment has yet to start, or a send waits for a clear to send.
    pub fn has_unsent_pieces(&self) -> bool {
        self.next_segment < self.plan.layout.segments()
            || self.steps.iter().any(|step| step.phase == Phase::AwaitingClearance)
    }

    /// The ranks that the running steps are waiting for, with repeats.
    pub fn awaited_ranks(&self) -> impl Iterator<Item = Rank> {
        let steps = self.plan.schedule.steps.iter().cycle().zip(&self.steps);
        let waiting = steps.filter(|(_, state)| state.phase != Phase::Local);
        waiting.filter_map(|(step, _)| match step.action {
            Action::Send { peer, .. } | Action::Receive { peer, .. } => Some(peer),
            _ => None,
        })
    }

    /// The segment that `lane` is running, and its memory.
    #[inline]
    pub fn view(&self, lane: u32) -> Segment<'_> {
        let scratch = self.scratch.as_ref().map_or(Span::EMPTY, |scratch| {
            let bytes = self.plan.scratch_bytes();
            scratch.span().slice(lane as usize * bytes..(lane as usize + 1) * bytes)
        });
        Segment { plan: &self.plan, memory: &self.memory, number: self.segment(lane), scratch }
    }

    /// Takes over a call of one segment that has just been started, but whose `done` steps were run
    /// elsewhere, with this `scratch` memory. `ready` must hold no other call's steps.
    pub fn resume(
        &mut self,
        call: CallId,
        done: &[u32],
        scratch: Option<Buffer>,
        ready: &mut VecDeque<StepRef>,
    ) {
        self.scratch = scratch;
        for &step in done {
            self.complete(StepRef { call, lane: 0, step }, ready);
        }
        ready.retain(|at| !done.contains(&at.step));
    }
}
