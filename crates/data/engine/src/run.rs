//! Carries out the steps of running calls.

use crate::early_frames::PieceId;
use crate::{Engine, Event};
use allrail_channels::{Buffer, ChannelId, MAX_REQUESTS_TO_SEND, Replay, Source};
use allrail_executor::{Phase, StepError, StepRef};
use allrail_rail::Span;
use allrail_schedule::Action;
use allrail_types::{Error, ErrorKind};
use allrail_wire::{Header, Kind};

/// How much one [`Engine::advance`] copies and reduces before it lets the driver do other work.
const TURN_BYTES: usize = 1 << 20;

/// Beyond this `Engine::distance`, a round trip of 5 ms, an acknowledgement takes far longer than a
/// copy.
const FAR: usize = 10;

impl<T> Engine<T> {
    /// Runs the steps that can run. Returns whether there were any.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let mut bytes = 0;
        let mut progress = false;
        loop {
            if let Some((owner, finishes)) = self.channels.next_returned() {
                self.release_buffer_ref(owner.into(), finishes);
            } else if bytes >= TURN_BYTES {
                return progress;
            } else if let Some(step) = self.ready.pop_front() {
                bytes += self.run(step);
            } else if let Some(transfer) = self.channels.next_loopback() {
                bytes += self.loop_back(&transfer);
            } else if self.has_own_tasks() {
                bytes += self.run_waiting_task();
            } else {
                return progress;
            }
            progress = true;
        }
    }

    /// Starts a step, and returns the bytes that it moved locally.
    #[inline]
    pub(crate) fn run(&mut self, at: StepRef) -> usize {
        let call = &self.calls[at.call as usize];
        let channel = call.message.and_then(|state| state.channel);
        let member =
            |rank| channel.unwrap_or_else(|| self.groups[call.index].members[rank as usize]);
        // Only the first segment sends empty pieces, so that the peer can compare their digest.
        let skipped = |span: Span| span.is_empty() && call.executor.segment(at.lane) > 0;
        let mut moved = 0;
        match *call.executor.action(at) {
            Action::Send { peer, slot, from } => {
                let span = call.executor.view(at.lane).span(from);
                // After the job has failed, a call may still finish, but it sends nothing.
                if !skipped(span) && self.failure.is_none() {
                    self.send(at, member(peer), call.header(at.lane, peer, slot), span);
                    return 0;
                }
            }
            Action::Receive { peer, slot, into, .. } => {
                if !skipped(call.executor.view(at.lane).span(into)) {
                    return self.post_receive(at, member(peer), call.header(at.lane, peer, slot));
                }
            }
            _ if self.is_worth_a_task(call.executor.plan.layout.block_bytes()) => {
                self.queue_task(at, None);
                return 0;
            }
            // SAFETY: the step is ready, and a call's memory is valid until the call has finished.
            _ => match unsafe { call.executor.view(at.lane).run_local(at.step) } {
                Ok(bytes) => moved = bytes,
                Err(error) => {
                    self.report_step_error(at, None, error);
                    return 0;
                }
            },
        }
        self.complete(at);
        moved
    }

    #[inline]
    fn send(&mut self, at: StepRef, peer: ChannelId, header: Header, span: Span) {
        if self.channels.spend(peer, span.len()) {
            return self.send_piece(at, peer, Kind::Eager, header, span);
        }
        if !self.channels.request_to_send(peer) {
            return self.too_many_requests(peer);
        }
        *self.calls[at.call as usize].executor.phase(at) = Phase::AwaitingClearance;
        self.channels.send(peer, Kind::RequestToSend, header, Source::None);
    }

    #[cold]
    fn too_many_requests(&mut self, channel: ChannelId) {
        let peer = self.channels.member(channel);
        let name = self.names.one(peer);
        let message =
            format!("more than {MAX_REQUESTS_TO_SEND} pieces wait for {name} to receive them");
        self.events.push_back(Event::Fault(Error::blaming(ErrorKind::Limit, &[peer], message)));
    }

    /// Queues a piece, zero-copy. Its step finishes when the channel no longer refers to the buffer.
    #[inline]
    pub(crate) fn send_piece(
        &mut self,
        at: StepRef,
        peer: ChannelId,
        kind: Kind,
        header: Header,
        span: Span,
    ) {
        let call = &mut self.calls[at.call as usize];
        call.buffer_refs += 1;
        let replay = match call.copies_for_replay() {
            true => Replay::Copy,
            false if self.distance > FAR => Replay::CopyIfRoom,
            false => Replay::ZeroCopy,
        };
        self.channels.send(peer, kind, header, Source::Piece { span, owner: at.into(), replay });
    }

    #[inline]
    fn post_receive(&mut self, at: StepRef, peer: ChannelId, header: Header) -> usize {
        *self.calls[at.call as usize].executor.phase(at) = Phase::Posted;
        if self.early_frames.is_empty() {
            return 0;
        }
        let Some(early) = self.early_frames.remove(&PieceId::new(peer, &header)) else { return 0 };
        self.channels.consume(peer, &early.header);
        self.calls[at.call as usize].timing.count_traffic(
            early.rail,
            1,
            early.header.len,
            self.now,
        );
        match early.payload {
            None => self.send_clear_to_send(at, peer, header),
            Some(buffer) => {
                self.with_buffer(buffer, |this, piece, owned| this.deliver(at, peer, piece, owned))
            }
        }
        early.header.len as usize
    }

    #[inline]
    fn is_worth_a_task(&self, bytes: usize) -> bool {
        self.task_bytes.is_some_and(|least| bytes >= least)
    }

    /// Copies or reduces a whole piece into the destination of the posted receive `at`. If the piece is
    /// in a buffer of the pool, `owned` is that buffer.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        at: StepRef,
        peer: ChannelId,
        piece: &[u8],
        owned: &mut Option<Buffer>,
    ) {
        if let Some(buffer) = owned.take_if(|_| self.is_worth_a_task(piece.len())) {
            return self.queue_task(at, Some((buffer, peer)));
        }
        let segment = self.calls[at.call as usize].executor.view(at.lane);
        // SAFETY: the receive is posted, and a call's memory is valid until the call has finished.
        match unsafe { segment.receive(at.step, piece) } {
            Ok(()) => self.complete(at),
            Err(error) => self.report_step_error(at, Some(peer), error),
        }
    }

    #[inline]
    pub(crate) fn release_buffer_ref(&mut self, at: StepRef, finishes_step: bool) {
        let call = &mut self.calls[at.call as usize];
        call.buffer_refs -= 1;
        if call.error.is_none() && finishes_step {
            self.complete(at);
        } else {
            self.finish_if_done(at.call);
        }
    }

    /// Reports why step `at` has failed, which is a receive if it has a `sender`. The step stays
    /// unfinished, so that no rank gets a result.
    #[cold]
    pub(crate) fn report_step_error(
        &mut self,
        at: StepRef,
        sender: Option<ChannelId>,
        error: StepError,
    ) {
        if let (StepError::WrongLength, Some(sender)) = (error, sender) {
            let call = &self.calls[at.call as usize];
            return self.report_disagreement(call.group, call.sequence, sender);
        }
        let error = Error::blaming(
            ErrorKind::Aborted,
            &[self.me],
            format!("{}'s custom reduction panicked", self.names.one(self.me)),
        );
        self.events.push_back(Event::Fault(error));
    }

    #[inline]
    pub(crate) fn complete(&mut self, at: StepRef) {
        if !self.calls[at.call as usize].executor.complete(at, &mut self.ready) {
            self.finish_if_done(at.call);
        }
    }
}
