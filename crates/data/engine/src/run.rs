//! Carries out the steps of running calls.

use crate::call::{CallId, Lane, Phase, StepRef, StepState};
use crate::output::copy;
use crate::stash::PieceId;
use crate::{Engine, Event};
use allrail_channels::{ChannelId, Replay, Source};
use allrail_rail::Span;
use allrail_reduce::Leaf;
use allrail_schedule::{Action, Region};
use allrail_types::{Error, ErrorKind};
use allrail_wire::{Header, Kind};
use smallvec::SmallVec;

/// How much local copying and reducing one [`Engine::advance`] does before others get a turn.
const TURN_BYTES: usize = 1 << 20;

/// At this distance, a round trip of 5 ms, an acknowledgement takes far longer than a copy.
const FAR: usize = 10;

impl<T> Engine<T> {
    /// Runs the steps that can run. Returns whether there were any.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let mut bytes = 0;
        let mut progress = false;
        loop {
            if let Some((lender, finishes)) = self.channels.next_returned() {
                self.end_loan(lender.into(), finishes);
            } else if bytes >= TURN_BYTES {
                return progress;
            } else if let Some(step) = self.ready.pop_front() {
                bytes += self.run(step);
            } else if let Some(transfer) = self.channels.next_loopback() {
                bytes += self.loop_back(&transfer);
            } else {
                return progress;
            }
            progress = true;
        }
    }

    /// Gives `lane` the next segment. Every rank takes segments in order, so the earliest
    /// unfinished one always runs everywhere, whatever the number of lanes.
    #[inline]
    pub(crate) fn next_segment(&mut self, id: CallId, lane: u32) {
        let call = &mut self.calls[id as usize];
        if call.next_segment == call.plan.layout.segments() {
            call.busy_lanes -= 1;
            return self.settle(id);
        }
        let steps = &call.plan.schedule.steps;
        call.lanes[lane as usize] =
            Lane { segment: call.next_segment as u32, steps_left: steps.len() as u32 };
        call.next_segment += 1;
        let states = &mut call.steps[lane as usize * steps.len()..];
        for ((index, step), state) in (0..).zip(steps).zip(states) {
            *state = StepState { waits: step.waits, phase: Phase::Local };
            if step.waits == 0 {
                self.ready.push_back(StepRef { call: id, lane, step: index });
            }
        }
    }

    /// Starts a step, and returns the bytes that it moved locally.
    #[inline]
    fn run(&mut self, at: StepRef) -> usize {
        let call = &self.calls[at.call as usize];
        let channel = call.transit.and_then(|transit| transit.channel);
        let member =
            |rank| channel.unwrap_or_else(|| self.groups[call.index].members[rank as usize]);
        // Only the first segment sends empty pieces: they carry the digest.
        let skipped = |span: Span| span.is_empty() && call.lanes[at.lane as usize].segment > 0;
        let mut moved = 0;
        match call.plan.schedule.steps[at.step as usize].action {
            Action::Send { peer, slot, from } => {
                let span = call.span(at.lane, from);
                // After a failure a call may still finish, but passes nothing on.
                if !skipped(span) && self.failure.is_none() {
                    self.send(at, member(peer), call.header(at.lane, peer, slot), span);
                    return 0;
                }
            }
            Action::Receive { peer, slot, into, .. } => {
                if !skipped(call.span(at.lane, into)) {
                    return self.post_receive(at, member(peer), call.header(at.lane, peer, slot));
                }
            }
            Action::Reduce { ref sources, into, inputs } => {
                let wide = [sources[0], sources[sources.len() - 1], into].map(Region::is_wide);
                let operands = call.operands(inputs, sources.len(), wide);
                let streams = call.streams(at, into);
                let into = call.span(at.lane, into);
                let start = |&source| call.span(at.lane, source).start().cast_const();
                let sources: SmallVec<[_; 16]> = sources.iter().map(start).collect();
                // SAFETY: every step that touches this memory has finished or waits for this one.
                if !unsafe { call.reduce(into, &sources, 0, &operands, streams) } {
                    self.reduction_failed();
                    return 0;
                }
                moved = into.len() * sources.len();
            }
            Action::ReduceTree { ref sources, into, ref inputs } => {
                let streams = call.streams(at, into);
                let into = call.span(at.lane, into);
                let leaf =
                    |(&source, &inputs)| Leaf { start: call.span(at.lane, source).start(), inputs };
                let leaves: SmallVec<[_; 16]> = sources.iter().zip(inputs).map(leaf).collect();
                // SAFETY: as above.
                unsafe { call.reduce_tree(into, &leaves, streams) };
                moved = into.len() * leaves.len();
            }
            Action::Copy { from, into } => {
                let streams = call.streams(at, into);
                let from = call.span(at.lane, from);
                let into = call.span(at.lane, into);
                // SAFETY: as above.
                unsafe { copy(into.start(), from.start(), into.len().min(from.len()), streams) };
                moved = into.len();
            }
        }
        self.complete(at);
        moved
    }

    #[inline]
    fn send(&mut self, at: StepRef, peer: ChannelId, header: Header, span: Span) {
        if self.channels.spend(peer, span.len()) {
            return self.lend(at, peer, Kind::Eager, header, span);
        }
        match self.channels.request_to_send(peer) {
            Ok(()) => {
                self.calls[at.call as usize].state(at).phase = Phase::AwaitingClearance;
                self.channels.send(peer, Kind::RequestToSend, header, Source::None);
            }
            Err(error) => self.events.push_back(Event::Fault(error)),
        }
    }

    /// Sends a piece. Its step finishes when the loan ends.
    #[inline]
    pub(crate) fn lend(
        &mut self,
        at: StepRef,
        peer: ChannelId,
        kind: Kind,
        header: Header,
        span: Span,
    ) {
        let call = &mut self.calls[at.call as usize];
        call.loans += 1;
        let replay = match call.copies_for_replay() {
            true => Replay::Copy,
            false if self.distance > FAR => Replay::CopyIfRoom,
            false => Replay::Loan,
        };
        self.channels.send(peer, kind, header, Source::Piece { span, lender: at.into(), replay });
    }

    #[inline]
    fn post_receive(&mut self, at: StepRef, peer: ChannelId, header: Header) -> usize {
        self.calls[at.call as usize].state(at).phase = Phase::Posted;
        if self.stash.is_empty() {
            return 0;
        }
        let Some(early) = self.stash.remove(&PieceId::new(peer, &header)) else { return 0 };
        self.channels.consume(peer, &early.header);
        self.calls[at.call as usize].timing.carry(early.rail, 1, early.header.len, self.now);
        match early.payload {
            None => self.ask(at, peer, header),
            Some(buffer) => {
                // SAFETY: the buffer is whole, and no rail has it.
                self.deliver(at, peer, unsafe { buffer.span().bytes() });
                self.channels.pool().give(buffer);
            }
        }
        early.header.len as usize
    }

    /// Where a rail may put the piece of receive `at` by itself: not if it is to be reduced or checked.
    #[inline]
    pub(crate) fn destination(&self, at: StepRef) -> Option<Span> {
        let call = &self.calls[at.call as usize];
        match call.plan.schedule.steps[at.step as usize].action {
            Action::Receive { into, combine: None, .. } if !call.moves_bools() => {
                Some(call.span(at.lane, into))
            }
            _ => None,
        }
    }

    /// Finishes the posted receive `at` with a whole piece.
    #[inline]
    pub(crate) fn deliver(&mut self, at: StepRef, peer: ChannelId, piece: &[u8]) {
        if self.fill(at, peer, piece) {
            self.complete(at);
        }
    }

    /// Copies or reduces it into its destination, and returns whether that has worked.
    #[inline]
    pub(crate) fn fill(&mut self, at: StepRef, peer: ChannelId, piece: &[u8]) -> bool {
        let call = &self.calls[at.call as usize];
        let Action::Receive { into, combine, .. } =
            call.plan.schedule.steps[at.step as usize].action
        else {
            unreachable!("only receives are posted");
        };
        let into_wide = into.is_wide();
        let piece_wide = combine.map_or(into_wide, |combine| combine.incoming_wide);
        let streams = call.streams(at, into);
        let into = call.span(at.lane, into);
        if into.len() << u8::from(piece_wide) != piece.len() << u8::from(into_wide) {
            self.disagree(call.group, call.sequence, peer);
            return false;
        }
        if let Some(combine) = combine {
            let own = call.span(at.lane, combine.with).start().cast_const();
            let side = usize::from(!combine.incoming_first);
            let mut sources = [own; 2];
            let mut wide = [combine.with.is_wide(), combine.with.is_wide(), into_wide];
            sources[side] = piece.as_ptr();
            wide[side] = piece_wide;
            let operands = call.operands(combine.inputs, 2, wide);
            // SAFETY: a posted receive has finished waiting for the steps that touch its memory.
            if !unsafe { call.reduce(into, &sources, side, &operands, streams) } {
                self.reduction_failed();
                return false;
            }
        } else if call.moves_bools() {
            // SAFETY: as above.
            let bools = unsafe { into.bytes_mut() };
            bools.iter_mut().zip(piece).for_each(|(value, byte)| *value = u8::from(*byte != 0));
        } else {
            // SAFETY: as above.
            unsafe { copy(into.start(), piece.as_ptr(), piece.len(), streams) };
        }
        true
    }

    #[inline]
    pub(crate) fn end_loan(&mut self, at: StepRef, finishes_step: bool) {
        let call = &mut self.calls[at.call as usize];
        call.loans -= 1;
        if call.error.is_none() && finishes_step {
            self.complete(at);
        } else {
            self.settle(at.call);
        }
    }

    /// The step is left unfinished, so that no rank gets a result.
    #[cold]
    fn reduction_failed(&mut self) {
        let error = Error::blaming(
            ErrorKind::Aborted,
            &[self.me],
            format!("rank {}'s custom reduction panicked", self.me),
        );
        self.events.push_back(Event::Fault(error));
    }

    #[inline]
    pub(crate) fn complete(&mut self, at: StepRef) {
        let call = &mut self.calls[at.call as usize];
        let steps = &call.plan.schedule.steps;
        let states = &mut call.steps[at.lane as usize * steps.len()..];
        states[at.step as usize].phase = Phase::Local;
        for &step in &steps[at.step as usize].unlocks {
            states[step as usize].waits -= 1;
            if states[step as usize].waits == 0 {
                self.ready.push_back(StepRef { step, ..at });
            }
        }
        let lane = &mut call.lanes[at.lane as usize];
        lane.steps_left -= 1;
        if lane.steps_left == 0 {
            self.next_segment(at.call, at.lane);
        }
    }
}
