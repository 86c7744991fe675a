//! The life of a call: submitted, started, finished and handed back.

use crate::call::{CallId, RunningCall, Stage};
use crate::early_frames::PieceId;
use crate::request::{Details, Finished, Request};
use crate::{Engine, GroupIndex};
use allrail_executor::Executor;
use allrail_schedule::Space;
use allrail_types::{Error, ErrorKind, Result};

/// The most unfinished calls of one communicator.
pub const MAX_QUEUED_CALLS: usize = 8192;

impl<T> Engine<T> {
    /// Queues a collective behind the others of its group, or posts a message. Returns a handle for
    /// [`ticket`](Self::ticket). A refused call takes no place in the group's order.
    ///
    /// # Safety
    /// The input must be readable and unchanged, the output must be the engine's alone, and its `CallExtra`
    /// must stay valid. This holds until the call comes out of [`next_finished`](Self::next_finished),
    /// or until the engine is dropped with every link fenced.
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
        if self.unfinished >= MAX_QUEUED_CALLS {
            let message = format!(
                "{MAX_QUEUED_CALLS} calls are unfinished: wait for one before queueing another"
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        if let Details::Message(message) = request.details {
            return self.submit_message(request, message, ticket);
        }
        if let Err(error) = self.groups.admit(request.group, &self.names) {
            // A peer may have left because this same call cannot be planned. That is the better error.
            let group = &self.groups[request.group];
            let in_place = request.memory.input.is_none();
            self.planner.plan(group, &request.call, request.details, in_place)?;
            return Err(error);
        }
        let id = self.allocate_call(request, Some(ticket))?;
        if self.config.strict || matches!(request.details, Details::Tensor(_)) {
            self.begin_vote(id, request.details);
        }
        let group = &mut self.groups[request.group];
        self.calls[id as usize].sequence = group.submitted;
        group.submitted += 1;
        group.queue.push_back(id);
        if group.queue.len() == 1 {
            self.start(id);
        }
        Ok(id)
    }

    /// Finds an entry in `calls` for a new call. The entry of the last finished call often has the right plan already.
    #[inline]
    pub(crate) fn allocate_call(
        &mut self,
        request: &Request<'_>,
        ticket: Option<T>,
    ) -> Result<CallId> {
        let group = &self.groups[request.group];
        let in_place = request.memory.input.is_none();
        let reusable = matches!(request.details, Details::None | Details::Message(_));
        let fits = |call: &RunningCall<T>| {
            call.plan_is_reusable
                && reusable
                && (call.group, call.epoch) == (group.id, group.epoch)
                && call.description == request.call
                && call.executor.memory.input.is_none() == in_place
        };
        let id = match self.free.pop_if(|&mut id| fits(&self.calls[id as usize])) {
            Some(id) => id,
            None => self.plan_call(request, reusable)?,
        };
        self.unfinished += usize::from(ticket.is_some());
        let call = &mut self.calls[id as usize];
        call.index = request.group;
        call.executor.memory = request.memory;
        call.timeout = request.timeout;
        call.ticket = ticket;
        call.plan_is_reusable = reusable;
        call.timing.reset();
        Ok(id)
    }

    fn plan_call(&mut self, request: &Request<'_>, reusable: bool) -> Result<CallId> {
        let group = &self.groups[request.group];
        let in_place = request.memory.input.is_none();
        let plan = match reusable {
            true => self.plans.get(&mut self.planner, group, &request.call, in_place)?.plan.clone(),
            false => self.planner.plan(group, &request.call, request.details, in_place)?,
        };
        let rank = group.rank;
        if let Some(id) = self.free.pop() {
            let call = &mut self.calls[id as usize];
            call.description = request.call;
            call.executor.plan = plan;
            call.group = group.id;
            call.epoch = group.epoch;
            call.rank = rank;
            return Ok(id);
        }
        self.calls.push(RunningCall {
            description: request.call,
            executor: Executor::new(plan, request.memory),
            timeout: None,
            ticket: None,
            index: request.group,
            group: group.id,
            epoch: group.epoch,
            sequence: 0,
            rank,
            plan_is_reusable: false,
            stage: Stage::Main,
            vote: None,
            message: None,
            buffer_refs: 0,
            error: None,
            age: None,
            timing: Default::default(),
        });
        Ok(self.calls.len() as CallId - 1)
    }

    /// Fails unless the engine could take a batch of this many calls.
    pub fn check_room(&self, calls: usize) -> Result<()> {
        if !self.keeps_arrived_data() {
            self.check_open()?;
        }
        if self.unfinished + calls > MAX_QUEUED_CALLS {
            let text = format!(
                "a batch of {calls} would make more than {MAX_QUEUED_CALLS} calls unfinished: wait for some first"
            );
            return Err(Error::new(ErrorKind::Limit, text));
        }
        Ok(())
    }

    /// The ticket of an unfinished call.
    pub fn ticket(&mut self, handle: u32) -> &mut T {
        self.calls[handle as usize].ticket.as_mut().expect("submitted calls have tickets")
    }

    /// Hands back the call that finished first.
    #[inline]
    pub fn next_finished(&mut self) -> Option<Finished<'_, T>> {
        let id = self.finished.pop_front()?;
        self.free.push(id);
        self.unfinished -= 1;
        self.calls[id as usize].summary()
    }

    /// Runs a call's plan.
    #[inline]
    pub(crate) fn start(&mut self, id: CallId) {
        let call = &mut self.calls[id as usize];
        call.timing.begin(self.now);
        let lanes = call.lanes_at(self.distance, &self.config);
        call.executor.start(lanes, self.channels.pool());
        if !self.early_frames.is_empty() && call.message.is_none() && !self.early_frames_fit(id) {
            return;
        }
        for lane in 0..lanes as u32 {
            if !self.calls[id as usize].executor.next_segment(id, lane, &mut self.ready) {
                self.finish_if_done(id);
            }
        }
    }

    /// Checks the frames that came before a call against its description. Reports any mismatch.
    fn early_frames_fit(&mut self, id: CallId) -> bool {
        let call = &self.calls[id as usize];
        let group = &self.groups[call.index];
        let sequence = call.sequence as u32;
        let odd = self
            .early_frames
            .range(PieceId::of_calls(call.group.0, sequence..=sequence))
            .find(|(piece, early)| {
                let fits = |rank| early.header.digest == call.digest(Space::Output, rank);
                if Stage::of(&early.header) == call.stage {
                    !group.rank_of(piece.peer).is_some_and(fits)
                } else {
                    call.stage == Stage::Main
                }
            });
        let Some((&PieceId { peer, .. }, early)) = odd else { return true };
        self.report_mismatch(id, peer, early.header.digest);
        false
    }

    /// If a call has nothing left to wait for, finishes it, or starts what follows this stage of its
    /// vote.
    #[inline]
    pub(crate) fn finish_if_done(&mut self, id: CallId) {
        let call = &mut self.calls[id as usize];
        let waits = call.executor.is_running()
            || call.message.as_ref().is_some_and(|state| state.awaits_receipt);
        if call.buffer_refs > 0 || (waits && call.error.is_none()) {
            return;
        }
        call.executor.stop(self.channels.pool());
        if call.vote.is_some() && !self.end_vote_stage(id) {
            return self.start(id);
        }
        self.finish(id);
    }

    #[inline]
    fn finish(&mut self, id: CallId) {
        let call = &mut self.calls[id as usize];
        call.age = None;
        let index = call.index;
        if call.ticket.is_some() {
            self.finished.push_back(id)
        } else {
            self.free.push(id)
        }
        if call.message.is_some() {
            return self.finish_message(id);
        }
        // A withdrawn call has left the queue already.
        let group = &mut self.groups[index];
        if group.queue.pop_front_if(|&mut front| front == id).is_some() {
            group.completed += 1;
            if let Some(&next) = group.queue.front() {
                self.start(next);
            }
        }
    }
}
