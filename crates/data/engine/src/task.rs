//! Long copies and reductions, which the engine hands out so that they run outside its lock.
//!
//! A task holds a reference to its call's memory, as a frame in a rail does. So the call cannot end
//! before the task has come back.

use crate::Engine;
use allrail_channels::{Buffer, ChannelId, is_leg};
use allrail_executor::{OwnedSegment, Phase, StepError, StepRef};
use allrail_rail::{LinkId, Span};
use allrail_wire::Header;

/// A shorter copy or reduction takes less time than handing it to another thread.
pub const LEAST_TASK_BYTES: usize = 32 << 10;

/// One copy or reduction. [`Engine::finish_task`] must follow its [`run`](Self::run).
pub struct Task(Work);

enum Work {
    Step(Step),
    /// Copies a frame that no step waits for yet, since its rail needs the memory back.
    Keep {
        link: LinkId,
        header: Header,
        payload: Span,
        copy: Buffer,
    },
}

struct Step {
    at: StepRef,
    segment: OwnedSegment,
    /// For a receive: the piece, and its sender.
    piece: Option<(Span, ChannelId)>,
    /// The piece's memory, unless that is a rail's.
    buffer: Option<Buffer>,
    outcome: Result<(), StepError>,
}

impl Task {
    /// Does the work. It needs no lock.
    ///
    /// # Safety
    /// The task must run only once, and its engine must outlast the run. For a task from
    /// [`Engine::begin_frame`], so must the payload.
    pub unsafe fn run(&mut self) {
        // SAFETY: the call's memory is valid until the task is finished, and every other step that
        // touches the same bytes has finished or waits for this one.
        unsafe {
            match &mut self.0 {
                Work::Step(Step { at, segment, piece, outcome, .. }) => {
                    *outcome = match piece {
                        Some((piece, _)) => segment.view().receive(at.step, piece.bytes()),
                        None => segment.view().run_local(at.step).map(drop),
                    }
                }
                Work::Keep { payload, copy, .. } => {
                    allrail_copy::copy(copy.span().start(), payload.bytes())
                }
            }
        }
    }
}

impl<T> Engine<T> {
    /// How many tasks wait for a thread.
    #[inline]
    pub fn waiting_tasks(&self) -> usize {
        self.tasks.len()
    }

    /// The oldest task that waits for a thread.
    ///
    /// No task may be running while the engine fails or regroups, since that frees memory.
    pub fn take_task(&mut self) -> Option<Task> {
        while let Some(task) = self.tasks.pop_front() {
            match &task.0 {
                Work::Step(step) if self.calls[step.at.call as usize].error.is_some() => {
                    self.finish_task(task, true)
                }
                _ => return Some(task),
            }
        }
        None
    }

    /// Begins to receive a whole frame whose payload is in a rail's memory. The link must last until
    /// the task is finished.
    pub fn begin_frame(&mut self, link: LinkId, header: &Header, payload: &[u8]) -> Option<Task> {
        let peer = (!is_leg(link)).then(|| self.channels.channel_of(link));
        let peer = peer.filter(|&peer| self.channels.link_receiving(peer, header).is_none());
        let payload = Span::of(payload);
        let Some(at) = peer.and_then(|peer| self.waiting_step(peer, header)) else {
            let copy = self.channels.pool().take(payload.len());
            return Some(Task(Work::Keep { link, header: *header, payload, copy }));
        };
        let (peer, rail) = self.channels.on_frame(link, header);
        self.admit(peer, header)?;
        self.time_arrival(at.call, peer, rail, header);
        self.channels.consume(peer, header);
        Some(self.task_for(at, Some((payload, peer)), None))
    }

    /// Takes back a task that has run. If the sender of a zero-copy piece has changed that meanwhile,
    /// `is_intact` is false.
    pub fn finish_task(&mut self, Task(work): Task, is_intact: bool) {
        match work {
            Work::Step(Step { at, piece, buffer, outcome, .. }) => {
                buffer.into_iter().for_each(|buffer| self.channels.pool().give(buffer));
                let sender = piece.map(|(_, sender)| sender);
                if let Err(error) = outcome {
                    self.report_step_error(at, sender, error);
                } else if let Some(sender) = sender.filter(|_| !is_intact) {
                    // The destination may also have been an input, so a replay could not repair it.
                    self.report_violation(sender, "it took a piece back while that was being read");
                }
                self.release_buffer_ref(at, outcome.is_ok() && is_intact);
            }
            Work::Keep { copy, .. } if !is_intact => self.channels.pool().give(copy),
            Work::Keep { link, header, copy, .. } => self.receive_buffer(link, &header, copy),
        }
    }

    /// Queues step `at` as a task. If it is a receive, `piece` has its payload and its sender.
    #[cold]
    pub(crate) fn queue_task(&mut self, at: StepRef, piece: Option<(Buffer, ChannelId)>) {
        let view = piece.as_ref().map(|(buffer, sender)| (buffer.span(), *sender));
        let task = self.task_for(at, view, piece.map(|(buffer, _)| buffer));
        self.tasks.push_back(task);
    }

    /// Runs a task that no other thread has taken. Returns about how many bytes that moved.
    #[cold]
    pub(crate) fn run_waiting_task(&mut self) -> usize {
        let Some(mut task) = self.take_task() else { return 0 };
        // SAFETY: a queued task refers to no rail's memory.
        unsafe { task.run() };
        self.finish_task(task, true);
        self.config.networks.across.piece_bytes
    }

    fn task_for(
        &mut self,
        at: StepRef,
        piece: Option<(Span, ChannelId)>,
        buffer: Option<Buffer>,
    ) -> Task {
        let call = &mut self.calls[at.call as usize];
        call.buffer_refs += 1;
        *call.executor.phase(at) = Phase::Local;
        let segment = call.executor.view(at.lane).into();
        Task(Work::Step(Step { at, segment, piece, buffer, outcome: Ok(()) }))
    }
}
