//! Matches what the rails deliver with the steps that wait for it.

use crate::call::{CallId, Stage};
use crate::early_frames::{EarlyFrame, PieceId};
use crate::vote::count_mismatch;
use crate::{Engine, Event};
use allrail_channels::{Buffer, ChannelId, Source};
use allrail_executor::{Phase, StepRef};
use allrail_rail::{Span, Transfer};
use allrail_schedule::{Action, Space};
use allrail_types::{GroupId, Operation, Rank};
use allrail_wire::{Header, Kind, widen};

enum Match {
    /// This step waits for the frame.
    Step(StepRef),
    /// The frame's call, segment or step has not started yet.
    Early,
    /// The frame's step has already had a request to send, or another frame is being written for it.
    Repeat,
    /// The frame's call has failed here, or its group was dropped before the call was made.
    Unwanted,
    /// The frame belongs to this running call, but does not match it.
    Mismatch(CallId),
    /// The frame belongs to the call with this sequence number, which is over or does not include the
    /// sender.
    Stray(u64),
}

impl<T> Engine<T> {
    #[inline]
    fn find(&mut self, peer: ChannelId, header: &Header) -> Match {
        let is_clear_to_send = header.kind == Kind::ClearToSend as u8;
        let (id, rank) = match self.find_call(peer, header, is_clear_to_send) {
            Ok(found) => found,
            Err(other) => return other,
        };
        let call = &mut self.calls[id as usize];
        let (step, phase) = match Stage::of(header) {
            _ if call.error.is_some() => return Match::Unwanted,
            stage if stage != call.stage && call.stage != Stage::Main => return Match::Early,
            stage if stage != call.stage => return Match::Mismatch(id),
            _ if is_clear_to_send => {
                (call.executor.plan.schedule.send_step(rank, header.slot), Phase::AwaitingClearance)
            }
            _ if header.digest != call.digest(Space::Output, rank) => return Match::Mismatch(id),
            _ => (call.executor.plan.schedule.receive_step(rank, header.slot), Phase::Posted),
        };
        let Some(step) = step else { return Match::Mismatch(id) };
        let Some(lane) = call.executor.lane_of(header.segment) else { return Match::Early };
        let at = StepRef { call: id, lane, step };
        match *call.executor.phase(at) {
            now if now == phase => Match::Step(at),
            Phase::Cleared if header.kind != Kind::RequestToSend as u8 => Match::Step(at),
            Phase::Cleared | Phase::Receiving => Match::Repeat,
            _ => Match::Early,
        }
    }

    /// The running call that a frame belongs to, and its sender's rank in that call's schedule.
    #[inline]
    fn find_call(
        &self,
        peer: ChannelId,
        header: &Header,
        is_clear_to_send: bool,
    ) -> Result<(CallId, Rank), Match> {
        if header.group == Header::MESSAGES {
            let (calls, otherwise) = if is_clear_to_send {
                (&self.sending, Match::Unwanted)
            } else {
                (&self.receiving, Match::Early)
            };
            return calls.get(&(peer, header.digest)).map(|&id| (id, 0)).ok_or(otherwise);
        }
        let Some(group) = self.groups.find(GroupId(header.group)) else {
            let dropped = self.groups.dropped(GroupId(header.group)).ok_or(Match::Early)?;
            let sequence = widen(header.sequence, dropped.completed);
            let stray = sequence < dropped.completed
                && dropped.first_refused.is_none_or(|(first, _)| sequence < first);
            return Err(if stray { Match::Stray(sequence) } else { Match::Unwanted });
        };
        let sequence = widen(header.sequence, group.completed);
        if group.first_refused.is_some_and(|(first, _)| sequence >= first) {
            return Err(Match::Unwanted);
        }
        let rank = group
            .rank_of(peer)
            .filter(|_| sequence >= group.completed)
            .ok_or(Match::Stray(sequence))?;
        let id = group.queue.front().filter(|_| sequence == group.completed).ok_or(Match::Early)?;
        Ok((*id, rank))
    }

    /// Does a frame's accounting, and returns its kind if there is more to do.
    #[inline]
    pub(crate) fn admit(&mut self, peer: ChannelId, header: &Header) -> Option<Kind> {
        self.channels.admit(peer, header).unwrap_or_else(|what| {
            self.report_violation(peer, what);
            None
        })
    }

    /// Acts on a whole frame. If `payload` is in a buffer of the pool, `owned` is that buffer.
    #[inline]
    pub(crate) fn on_frame(
        &mut self,
        peer: ChannelId,
        rail: usize,
        header: &Header,
        payload: &[u8],
        owned: &mut Option<Buffer>,
    ) {
        let Some(kind) = self.admit(peer, header) else { return };
        match kind {
            Kind::Envelope | Kind::ShortMessage => match self.on_envelope(peer, header, payload) {
                Err(what) => self.report_violation(peer, what),
                Ok(_) if kind == Kind::Envelope => {}
                Ok(number) => {
                    // Post the receive that the envelope has started, or the data would count as early.
                    let call = self.receiving.get(&(peer, number));
                    if let Some(step) = self.ready.pop_back_if(|step| call == Some(&step.call)) {
                        self.run(step);
                    }
                    let piece = Header {
                        kind: Kind::Eager as u8,
                        slot: 0,
                        group: Header::MESSAGES,
                        segment: 0,
                        digest: number,
                        ..*header
                    };
                    self.on_piece_frame(peer, rail, Kind::Eager, &piece, payload, owned);
                }
            },
            Kind::Receipt => self.on_receipt(peer, header),
            _ => self.on_piece_frame(peer, rail, kind, header, payload, owned),
        }
    }

    /// Acts on an admitted frame that carries, announces or asks for a piece.
    #[inline]
    fn on_piece_frame(
        &mut self,
        peer: ChannelId,
        rail: usize,
        kind: Kind,
        header: &Header,
        payload: &[u8],
        owned: &mut Option<Buffer>,
    ) {
        let found = self.find(peer, header);
        if let Match::Step(at) = found {
            self.time_arrival(at.call, peer, rail, header);
        }
        match (found, kind) {
            (Match::Step(at), Kind::RequestToSend) => self.send_clear_to_send(at, peer, *header),
            (Match::Step(at), Kind::ClearToSend) => self.send_cleared_piece(at, peer),
            (Match::Step(at), _) => self.deliver(at, peer, payload, owned),
            (Match::Early, Kind::Eager | Kind::RequestToSend) => {
                let keep = || owned.take().unwrap_or_else(|| self.channels.pool().copy(payload));
                let early =
                    EarlyFrame { header: *header, rail, payload: (kind == Kind::Eager).then(keep) };
                if let Some(duplicate) = self.early_frames.insert(PieceId::new(peer, header), early)
                {
                    self.report_disagreement(
                        GroupId(header.group),
                        duplicate.header.sequence.into(),
                        peer,
                    );
                }
                return;
            }
            (Match::Early, _) => self.report_violation(peer, "an answer that nothing asked for"),
            (Match::Repeat, _) => self.report_violation(peer, "the same piece under two numbers"),
            (Match::Mismatch(id), _) => self.report_mismatch(id, peer, header.digest),
            (Match::Stray(sequence), _) => {
                self.report_disagreement(GroupId(header.group), sequence, peer)
            }
            (Match::Unwanted, _) => {}
        }
        self.channels.consume(peer, header);
    }

    /// The step that waits for this frame, if it is a piece that has not come before.
    pub(crate) fn waiting_step(&mut self, peer: ChannelId, header: &Header) -> Option<StepRef> {
        let wanted = matches!(header.kind(), Some(Kind::Eager | Kind::Rendezvous))
            && self.channels.is_new(peer, header);
        // In place, a result goes where its input lay, and often is the first to acknowledge that.
        if wanted && self.channels.take_acknowledgement(peer, header) {
            self.advance();
        }
        let Match::Step(at) = wanted.then(|| self.find(peer, header))? else { return None };
        Some(at)
    }

    /// Reserves this piece's destination, if a rail may write straight to it. Returns the step and the
    /// span.
    pub(crate) fn claim_destination(
        &mut self,
        peer: ChannelId,
        header: &Header,
    ) -> Option<(StepRef, Span)> {
        let at = self.waiting_step(peer, header)?;
        let call = &mut self.calls[at.call as usize];
        let span = call
            .executor
            .view(at.lane)
            .destination(at.step)
            .filter(|span| span.len() == header.len as usize)?;
        call.buffer_refs += 1;
        *call.executor.phase(at) = Phase::Receiving;
        Some((at, span))
    }

    /// Finishes receive `at`, whose piece a rail has written straight to its destination.
    pub(crate) fn on_piece_written(
        &mut self,
        peer: ChannelId,
        rail: usize,
        header: &Header,
        at: StepRef,
    ) {
        self.time_arrival(at.call, peer, rail, header);
        let new = self.admit(peer, header).is_some();
        if new {
            self.channels.consume(peer, header);
        }
        self.release_buffer_ref(at, new);
    }

    /// Updates a call's timing for a frame that it was waiting for.
    #[inline]
    pub(crate) fn time_arrival(
        &mut self,
        id: CallId,
        peer: ChannelId,
        rail: usize,
        header: &Header,
    ) {
        let call = &mut self.calls[id as usize];
        call.timing.count_traffic(rail, 1, header.len, self.now);
        if call.timing.end_wait(self.now) {
            match call.message {
                Some(_) => call.timing.late = Some(self.channels.member(peer)),
                None => {
                    let group = &self.groups[call.index];
                    call.timing.blame(
                        header,
                        [group.rank, group.rank_of(peer).unwrap_or(0)],
                        &group.members,
                    );
                }
            }
        }
    }

    /// Tells the peer to send the piece of receive `at`.
    pub(crate) fn send_clear_to_send(&mut self, at: StepRef, peer: ChannelId, header: Header) {
        *self.calls[at.call as usize].executor.phase(at) = Phase::Cleared;
        self.channels.send(peer, Kind::ClearToSend, header, Source::None);
    }

    fn send_cleared_piece(&mut self, at: StepRef, peer: ChannelId) {
        let call = &mut self.calls[at.call as usize];
        *call.executor.phase(at) = Phase::Local;
        if let Action::Send { peer: rank, slot, from } = *call.executor.action(at) {
            let header = call.header(at.lane, rank, slot);
            let span = call.executor.view(at.lane).span(from);
            self.send_piece(at, peer, Kind::Rendezvous, header, span);
        }
    }

    /// Delivers a frame from this member to itself, and returns its length.
    #[cold]
    pub(crate) fn loop_back(&mut self, transfer: &Transfer) -> usize {
        let Transfer { link, header, memory, .. } = transfer;
        // SAFETY: a transfer's memory is valid until it is reported sent.
        self.receive(
            *link,
            header,
            unsafe { memory.slice(0..header.len as usize).bytes() },
            &mut None,
        );
        self.channels.sent(*link, header);
        header.len as usize
    }

    /// Reports that a frame with this digest does not match the running call `id`.
    #[cold]
    pub(crate) fn report_mismatch(&mut self, id: CallId, peer: ChannelId, digest: u64) {
        let call = &self.calls[id as usize];
        let block = |rank| {
            call.executor
                .plan
                .layout
                .uneven_bytes(Space::Output, rank)
                .filter(|_| call.description.operation == Operation::AllToAllUneven)
        };
        let sent = digest.wrapping_sub(call.executor.plan.digest);
        let size = call.description.dtype.size() as u64;
        match self.groups[call.index].rank_of(peer).and_then(block) {
            // The rest of the digest is equal, so the difference is the size of the sender's block.
            Some(expected) if sent < 1 << 48 => {
                self.raise_once(Event::Fault(count_mismatch(
                    &self.names,
                    call.group,
                    call.sequence,
                    (peer, sent / size),
                    (self.me, expected as u64 / size),
                )));
            }
            _ => self.report_disagreement(call.group, call.sequence, peer),
        }
    }

    #[cold]
    pub(crate) fn report_disagreement(&mut self, group: GroupId, sequence: u64, peer: ChannelId) {
        self.raise_once(Event::Disagreement { group, sequence, peer: self.channels.member(peer) });
    }

    #[cold]
    pub(crate) fn report_violation(&mut self, peer: ChannelId, what: impl std::fmt::Display) {
        let peer = self.channels.member(peer);
        self.raise_once(Event::Fault(self.names.violation(peer, what)));
    }

    /// Queues an event that ends the job, unless one has been queued before.
    fn raise_once(&mut self, event: Event) {
        if !std::mem::replace(&mut self.fault_reported, true) {
            self.events.push_back(event);
        }
    }
}
