//! Decides whether a call may be run [directly](allrail_direct), and takes over one that stopped halfway.

use crate::early_frames::PieceId;
use crate::plan::Compiled;
use crate::{Details, Engine, Message, Request};
use allrail_channels::Buffer;
use allrail_direct::{DirectRails, Patience, Runner};
use allrail_executor::{CallExtra, Segment};
use allrail_mailbox::Envelope;
use allrail_rail::Span;
use allrail_types::{Algorithm, DType, GroupId, Operation, Rank, Result};
use allrail_wire::{Header, Kind};

/// A call that has been run directly to its end, as its record describes it.
#[derive(Clone, Copy, Debug)]
pub struct DirectCall {
    /// The call's group.
    pub group: GroupId,
    /// That group's epoch.
    pub epoch: u32,
    /// This member's rank in the group.
    pub rank: Rank,
    /// The size of the group.
    pub ranks: u32,
    /// As in [`Finished`](crate::Finished).
    pub sequence: u64,
    /// The algorithm that ran.
    pub algorithm: Algorithm,
    /// A bit for each rail that the call used.
    pub rails: u64,
}

/// How far a call got before it had to stop. Give this to [`Engine::take_over`] at once.
#[derive(Default)]
#[must_use]
pub struct HandOver(Option<Box<(Vec<u32>, Option<Buffer>)>>);

impl HandOver {
    /// Whether any step has been run. If none has, the call may just as well be submitted later.
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.0.is_some()
    }
}

impl<T> Engine<T> {
    /// Runs a short call on the calling thread, if the engine is idle, for as long as all goes as usual.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), until this returns.
    #[inline(always)]
    pub unsafe fn run_directly(
        &mut self,
        request: &Request<'_>,
        rails: &mut impl DirectRails,
        patience: &mut impl Patience,
    ) -> Result<DirectCall, HandOver> {
        let group = &self.groups[request.group];
        // Whatever else is under way needs the rails to be polled.
        let is_idle = !self.is_busy() && self.relays.is_empty();
        let is_healthy = self.failure.is_none()
            && !self.closing
            && group.epoch == self.config.epoch
            && group.first_refused.is_none()
            && self.groups.leavers.is_empty();
        // SAFETY: the caller's promise.
        unsafe {
            match request.details {
                _ if !is_idle || !is_healthy => Err(HandOver::default()),
                Details::None if !self.config.strict => {
                    self.run_collective(request, rails, patience)
                }
                Details::Message(Message { tag, rail: None, acknowledged: false }) => {
                    self.run_message(request, tag, rails, patience).ok_or_else(HandOver::default)
                }
                _ => Err(HandOver::default()),
            }
        }
    }

    /// Submits the rest of a call that [`run_directly`](Self::run_directly) did not finish.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit). Nothing else may have been done with the engine in between.
    #[inline]
    pub unsafe fn take_over(
        &mut self,
        request: &Request<'_>,
        ticket: T,
        hand_over: HandOver,
    ) -> Result<u32> {
        // SAFETY: the caller's promise.
        let id = unsafe { self.submit(request, ticket) }?;
        if let Some((done, scratch)) = hand_over.0.map(|state| *state) {
            self.calls[id as usize].executor.resume(id, &done, scratch, &mut self.ready);
        }
        Ok(id)
    }

    /// How many messages have come before their receives, in all.
    #[inline]
    pub fn early_messages(&self) -> u64 {
        self.mailbox.early_arrivals()
    }

    #[inline(always)]
    unsafe fn run_collective(
        &mut self,
        request: &Request<'_>,
        rails: &mut impl DirectRails,
        patience: &mut impl Patience,
    ) -> Result<DirectCall, HandOver> {
        let Request { call, memory, .. } = request;
        let group = &mut self.groups[request.group];
        let sequence = group.submitted;
        let own_frames = || PieceId::of_calls(group.id.0, sequence as u32..=sequence as u32);
        if !self.early_frames.is_empty() && self.early_frames.range(own_frames()).next().is_some() {
            return Err(HandOver::default());
        }
        let compiled = self.plans.get(&mut self.planner, group, call, memory.input.is_none());
        let Ok(Compiled { plan, program: Some(program) }) = compiled else {
            return Err(HandOver::default());
        };
        let needs_scratch = plan.schedule.total_scratch_blocks() > 0;
        let scratch =
            needs_scratch.then(|| self.channels.pool().take_scratch(plan.scratch_bytes()));
        let segment = Segment {
            plan,
            memory,
            number: 0,
            scratch: scratch.as_ref().map_or(Span::EMPTY, Buffer::span),
        };
        let mut runner = Runner { channels: &mut self.channels, rails, patience, used_rails: 0 };
        // SAFETY: the caller's promise. A call with a custom reduction has no program.
        let outcome = unsafe { program.run(&segment, group.id.0, sequence as u32, &mut runner) };
        let rails = runner.used_rails;
        if let Err(done @ 1..) = outcome {
            return Err(HandOver(Some(Box::new((program.first_steps(done), scratch)))));
        }
        if let Some(scratch) = scratch {
            self.channels.pool().give_scratch(scratch);
        }
        outcome.map_err(|_| HandOver::default())?;
        group.submitted += 1;
        group.completed += 1;
        let algorithm = plan.algorithm;
        Ok(DirectCall {
            group: group.id,
            epoch: group.epoch,
            rank: group.rank,
            ranks: plan.ranks,
            sequence,
            algorithm,
            rails,
        })
    }

    /// A short message is one frame, so it is either finished or not begun.
    #[inline]
    unsafe fn run_message(
        &mut self,
        request: &Request<'_>,
        tag: u64,
        rails: &mut impl DirectRails,
        patience: &mut impl Patience,
    ) -> Option<DirectCall> {
        let Request { call, memory, .. } = request;
        let group = &self.groups[request.group];
        let peer = call.root?;
        let channel = group.members[peer as usize];
        let sends = call.operation == Operation::Send;
        let data = memory.input.unwrap_or(memory.output);
        let address = (group.id, tag);
        // The engine checks the bytes of a `bool`, and has the messages that came earlier.
        let needs_engine = || {
            call.dtype == DType::Bool || self.mailbox.first_unclaimed(address, |_| true).is_some()
        };
        if !self.is_short_message(data.len()) || (!sends && needs_engine()) {
            return None;
        }
        let number = self.mailbox.peek_number(channel, sends)?;
        let envelope = Envelope {
            id: (channel, number),
            address,
            dtype: call.dtype,
            count: call.count,
            acknowledged: false,
        };
        let header =
            Header { kind: Kind::ShortMessage as u8, len: data.len() as u32, ..envelope.frame().0 };
        let mut runner = Runner { channels: &mut self.channels, rails, patience, used_rails: 0 };
        // SAFETY: the caller's promise. The frame that is taken has the length of the buffer.
        unsafe {
            match sends {
                true => runner.send(channel, header, data.bytes()),
                false => runner
                    .receive(channel, &header, |payload| allrail_copy::copy(data.start(), payload)),
            }
            .then_some(())?;
            if let CallExtra::Source(source) = memory.extra {
                source.write(peer as usize);
            }
        }
        let rails = runner.used_rails;
        self.mailbox.skip_number(channel, sends);
        Some(DirectCall {
            group: group.id,
            epoch: group.epoch,
            rank: group.rank,
            ranks: group.members.len() as u32,
            sequence: (number as u32).into(),
            algorithm: Algorithm::Pairwise,
            rails,
        })
    }
}
