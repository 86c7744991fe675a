//! A call's way through the engine: submitted, started, finished and handed back.

use crate::job::{Job, JobId, Lane, Phase, StepState};
use crate::limits::MAX_QUEUED_CALLS;
use crate::request::{Details, Finished, Request};
use crate::stash::PieceId;
use crate::vote::Stage;
use crate::{Engine, GroupIndex};
use allrail_schedule::Space;
use allrail_types::{Error, ErrorKind, Result};

/// A finished job keeps a step table up to this size for the next call.
const KEPT_STEPS: usize = 256;
/// How many finished jobs are searched for one that has the plan of a new call.
const RECENT_JOBS: usize = 4;

impl<T> Engine<T> {
    /// Queues a call behind the others of its group, or posts a message, and returns a handle to
    /// its ticket. A refused call takes no place in the group's order.
    ///
    /// # Safety
    /// Until the call comes out of [`next_finished`](Self::next_finished), or the engine is
    /// dropped with every link fenced, its input must be readable and unchanged, its output must be
    /// the engine's alone, and its helper must stay good.
    #[inline]
    pub unsafe fn submit(&mut self, request: &Request<'_>, ticket: T) -> Result<u32> {
        if let Err(error) = self.check_open() {
            if self.may_have_arrived(request) {
                let id = self.enqueue(request, ticket)?;
                self.finish_from_arrived_data();
                return Ok(id);
            }
            let first_cause =
                self.health().filter(|_| request.group == GroupIndex::WORLD && !self.closing);
            return Err(first_cause.cloned().unwrap_or(error));
        }
        self.enqueue(request, ticket)
    }

    #[inline]
    fn enqueue(&mut self, request: &Request<'_>, ticket: T) -> Result<u32> {
        self.check_epoch(self.groups[request.group].epoch)?;
        if self.calls >= MAX_QUEUED_CALLS {
            let message = format!(
                "{MAX_QUEUED_CALLS} calls are unfinished: wait for one before queueing another"
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        if let Details::Message(message) = request.details {
            return self.submit_message(request, message, ticket);
        }
        if let Err(error) = self.groups.admit(request.group) {
            // A peer may have left because this very call was refused, and that is the better cause.
            let (group, in_place) = (&self.groups[request.group], request.memory.input.is_none());
            self.planner.plan(group, &request.call, request.details, in_place)?;
            return Err(error);
        }
        let id = self.job_for(request, Some(ticket))?;
        if self.rules.strict || matches!(request.details, Details::Tensor(_)) {
            self.call_vote(id, request.details);
        }
        let group = &mut self.groups[request.group];
        self.jobs[id as usize].sequence = group.submitted;
        group.submitted += 1;
        group.queue.push_back(id);
        if group.queue.len() == 1 {
            self.start(id);
        }
        Ok(id)
    }

    /// Takes a job that has finished lately. Programs repeat themselves, so its plan often fits.
    #[inline]
    pub(crate) fn job_for(&mut self, request: &Request<'_>, ticket: Option<T>) -> Result<JobId> {
        let (group, in_place) = (&self.groups[request.group], request.memory.input.is_none());
        let plain = matches!(request.details, Details::None | Details::Message(_));
        let fits = |job: &Job<T>| {
            job.plan_is_plain
                && plain
                && (job.group, job.epoch) == (group.id, group.epoch)
                && job.call == request.call
                && job.memory.input.is_none() == in_place
        };
        let mut recent = self.free.iter().enumerate().rev().take(RECENT_JOBS);
        let id = match recent.find(|&(_, &id)| fits(&self.jobs[id as usize])) {
            Some((index, _)) => self.free.swap_remove(index),
            None => self.plan_job(request)?,
        };
        self.calls += usize::from(ticket.is_some());
        let job = &mut self.jobs[id as usize];
        (job.index, job.memory, job.timeout, job.ticket, job.plan_is_plain) =
            (request.group, request.memory, request.timeout, ticket, plain);
        job.timing.reset();
        Ok(id)
    }

    fn plan_job(&mut self, request: &Request<'_>) -> Result<JobId> {
        let group = &self.groups[request.group];
        let plan = self.planner.plan(
            group,
            &request.call,
            request.details,
            request.memory.input.is_none(),
        )?;
        let (rank, ranks) = (group.rank, group.members.len() as u32);
        if let Some(id) = self.free.pop() {
            let job = &mut self.jobs[id as usize];
            (job.call, job.plan, job.group, job.epoch, job.rank, job.ranks) =
                (request.call, plan, group.id, group.epoch, rank, ranks);
            return Ok(id);
        }
        self.jobs.push(Job {
            call: request.call,
            memory: request.memory,
            timeout: None,
            ticket: None,
            index: request.group,
            group: group.id,
            epoch: group.epoch,
            sequence: 0,
            rank,
            ranks,
            plan,
            plan_is_plain: false,
            stage: Stage::Main,
            vote: None,
            transit: None,
            lanes: Vec::new(),
            busy_lanes: 0,
            next_segment: 0,
            steps: Vec::new(),
            scratch: None,
            loans: 0,
            error: None,
            age: None,
            timing: Default::default(),
        });
        Ok(self.jobs.len() as JobId - 1)
    }

    /// Fails unless it could take a batch of this many calls.
    pub fn check_room(&self, calls: usize) -> Result<()> {
        if !self.keeps_arrived_data() {
            self.check_open()?;
        }
        if self.calls + calls > MAX_QUEUED_CALLS {
            let text = format!(
                "a batch of {calls} would make more than {MAX_QUEUED_CALLS} calls unfinished: wait for some first"
            );
            return Err(Error::new(ErrorKind::Limit, text));
        }
        Ok(())
    }

    /// The ticket of an unfinished call.
    pub fn ticket(&mut self, handle: u32) -> &mut T {
        self.jobs[handle as usize].ticket.as_mut().expect("submitted calls have tickets")
    }

    /// Hands back the call that finished first.
    #[inline]
    pub fn next_finished(&mut self) -> Option<Finished<'_, T>> {
        let id = self.finished.pop_front()?;
        self.free.push(id);
        self.calls -= 1;
        self.jobs[id as usize].summary()
    }

    /// Runs a job's plan.
    #[inline]
    pub(crate) fn start(&mut self, id: JobId) {
        let job = &mut self.jobs[id as usize];
        job.timing.begin(self.now);
        let lanes = job.lanes_at(self.distance, &self.rules);
        job.lanes.resize(lanes, Lane { segment: 0, steps_left: 0 });
        (job.busy_lanes, job.next_segment) = (lanes as u32, 0);
        job.steps.resize(
            lanes * job.plan.schedule.steps.len(),
            StepState { waits: 0, phase: Phase::Local },
        );
        if job.plan.schedule.room_blocks() > 0 {
            job.scratch =
                Some(self.channels.memory.pool.take_scratch(lanes * job.scratch_bytes_per_lane()));
        }
        if !self.stash.is_empty() && job.transit.is_none() && !self.early_frames_fit(id) {
            return;
        }
        (0..lanes as u32).for_each(|lane| self.next_segment(id, lane));
    }

    /// Compares the frames that came before a call with its description.
    fn early_frames_fit(&mut self, id: JobId) -> bool {
        let job = &self.jobs[id as usize];
        let (group, sequence) = (&self.groups[job.index], job.sequence as u32);
        let odd = self.stash.range(PieceId::of_calls(job.group.0, sequence..=sequence)).find(
            |(piece, early)| {
                let fits = |rank| early.header.digest == job.digest(Space::Output, rank);
                if Stage::of(&early.header) == job.stage {
                    !group.rank_of(piece.peer).is_some_and(fits)
                } else {
                    job.stage == Stage::Main
                }
            },
        );
        let Some((&PieceId { peer, .. }, early)) = odd else { return true };
        self.misfit(id, peer, early.header.digest);
        false
    }

    /// Moves a job on if it has nothing left to wait for.
    #[inline]
    pub(crate) fn settle(&mut self, id: JobId) {
        let job = &mut self.jobs[id as usize];
        let waits = job.busy_lanes > 0
            || job.transit.as_ref().is_some_and(|transit| transit.awaits_receipt);
        if job.loans > 0 || (waits && job.error.is_none()) {
            return;
        }
        if let Some(scratch) = job.scratch.take() {
            self.channels.memory.pool.give_scratch(scratch);
        }
        job.lanes.clear();
        job.steps.clear();
        if job.vote.is_some() && !self.count_vote(id) {
            return self.start(id);
        }
        self.finish(id);
    }

    #[inline]
    fn finish(&mut self, id: JobId) {
        let job = &mut self.jobs[id as usize];
        job.steps.shrink_to(KEPT_STEPS);
        (job.age, job.busy_lanes) = (None, 0);
        let index = job.index;
        if job.ticket.is_some() {
            self.finished.push_back(id)
        } else {
            self.free.push(id)
        }
        if job.transit.is_some() {
            return self.finish_message(id);
        }
        // One that was withdrawn has left the queue already.
        let group = &mut self.groups[index];
        if group.queue.pop_front_if(|&mut front| front == id).is_some() {
            group.completed += 1;
            if let Some(&next) = group.queue.front() {
                self.start(next);
            }
        }
    }
}
