//! Carries out the steps of running calls.

use crate::channel::{ChannelId, Replay, Source};
use crate::job::{JobId, Lane, Phase, StepRef, StepState};
use crate::output::copy;
use crate::stash::PieceId;
use crate::{Engine, Event};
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
        let (mut bytes, mut progress) = (0, false);
        loop {
            if let Some((step, finishes)) = self.channels.memory.returned.pop_front() {
                self.end_loan(step, finishes);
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
    pub(crate) fn next_segment(&mut self, id: JobId, lane: u32) {
        let job = &mut self.jobs[id as usize];
        if job.next_segment == job.plan.layout.segments() {
            job.busy_lanes -= 1;
            return self.settle(id);
        }
        let steps = &job.plan.schedule.steps;
        job.lanes[lane as usize] =
            Lane { segment: job.next_segment as u32, steps_left: steps.len() as u32 };
        job.next_segment += 1;
        let states = &mut job.steps[lane as usize * steps.len()..];
        for ((index, step), state) in (0..).zip(steps).zip(states) {
            *state = StepState { waits: step.waits, phase: Phase::Local };
            if step.waits == 0 {
                self.ready.push_back(StepRef { job: id, lane, step: index });
            }
        }
    }

    /// Starts a step, and returns the bytes that it moved locally.
    #[inline]
    fn run(&mut self, at: StepRef) -> usize {
        let job = &self.jobs[at.job as usize];
        let channel = job.transit.and_then(|transit| transit.channel);
        let member =
            |rank| channel.unwrap_or_else(|| self.groups[job.index].members[rank as usize]);
        // Only the first segment sends empty pieces: they carry the digest.
        let skipped = |span: Span| span.is_empty() && job.lanes[at.lane as usize].segment > 0;
        let mut moved = 0;
        match job.plan.schedule.steps[at.step as usize].action {
            Action::Send { peer, slot, from } => {
                let span = job.span(at.lane, from);
                // After a failure a call may still finish, but passes nothing on.
                if !skipped(span) && self.failure.is_none() {
                    self.send(at, member(peer), job.header(at.lane, peer, slot), span);
                    return 0;
                }
            }
            Action::Receive { peer, slot, into, .. } => {
                if !skipped(job.span(at.lane, into)) {
                    return self.post_receive(at, member(peer), job.header(at.lane, peer, slot));
                }
            }
            Action::Reduce { ref sources, into, inputs } => {
                let wide = [sources[0], sources[sources.len() - 1], into].map(Region::is_wide);
                let operands = job.operands(inputs, sources.len(), wide);
                let (streams, into) = (job.streams(at, into), job.span(at.lane, into));
                let start = |&source| job.span(at.lane, source).start().cast_const();
                let sources: SmallVec<[_; 16]> = sources.iter().map(start).collect();
                // SAFETY: every step that touches this memory has finished or waits for this one.
                if !unsafe { job.reduce(into, &sources, 0, &operands, streams) } {
                    self.reduction_failed();
                    return 0;
                }
                moved = into.len() * sources.len();
            }
            Action::ReduceTree { ref sources, into, ref inputs } => {
                let (streams, into) = (job.streams(at, into), job.span(at.lane, into));
                let leaf =
                    |(&source, &inputs)| Leaf { start: job.span(at.lane, source).start(), inputs };
                let leaves: SmallVec<[_; 16]> = sources.iter().zip(inputs).map(leaf).collect();
                // SAFETY: as above.
                unsafe { job.reduce_tree(into, &leaves, streams) };
                moved = into.len() * leaves.len();
            }
            Action::Copy { from, into } => {
                let streams = job.streams(at, into);
                let (from, into) = (job.span(at.lane, from), job.span(at.lane, into));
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
        match self.channels.offer(peer) {
            Ok(()) => {
                self.jobs[at.job as usize].state(at).phase = Phase::Offered;
                self.channels.send(peer, Kind::Offer, header, Source::None);
            }
            Err(error) => self.channels.events.push_back(Event::Fault(error)),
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
        let job = &mut self.jobs[at.job as usize];
        job.loans += 1;
        let replay = match job.copies_for_replay() {
            true => Replay::Copy,
            false if self.distance > FAR => Replay::CopyIfRoom,
            false => Replay::Loan,
        };
        self.channels.send(peer, kind, header, Source::Piece { span, step: at, replay });
    }

    #[inline]
    fn post_receive(&mut self, at: StepRef, peer: ChannelId, header: Header) -> usize {
        self.jobs[at.job as usize].state(at).phase = Phase::Posted;
        if self.stash.is_empty() {
            return 0;
        }
        let Some(early) = self.stash.remove(&PieceId::new(peer, &header)) else { return 0 };
        self.channels.consume(peer, &early.header);
        self.jobs[at.job as usize].timing.carry(early.rail, 1, early.header.len, self.now);
        match early.payload {
            None => self.ask(at, peer, header),
            Some(buffer) => {
                // SAFETY: the buffer is whole, and no rail has it.
                self.deliver(at, peer, unsafe { buffer.span().bytes() });
                self.channels.memory.pool.give(buffer);
            }
        }
        early.header.len as usize
    }

    /// Where a rail may put the piece of receive `at` by itself: not if it is to be reduced or checked.
    #[inline]
    pub(crate) fn destination(&self, at: StepRef) -> Option<Span> {
        let job = &self.jobs[at.job as usize];
        match job.plan.schedule.steps[at.step as usize].action {
            Action::Receive { into, combine: None, .. } if !job.moves_bools() => {
                Some(job.span(at.lane, into))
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
        let job = &self.jobs[at.job as usize];
        let Action::Receive { into, combine, .. } =
            job.plan.schedule.steps[at.step as usize].action
        else {
            unreachable!("only receives are posted");
        };
        let into_wide = into.is_wide();
        let piece_wide = combine.map_or(into_wide, |combine| combine.incoming_wide);
        let (streams, into) = (job.streams(at, into), job.span(at.lane, into));
        if into.len() << u8::from(piece_wide) != piece.len() << u8::from(into_wide) {
            self.disagree(job.group, job.sequence, peer);
            return false;
        }
        if let Some(combine) = combine {
            let own = job.span(at.lane, combine.with).start().cast_const();
            let side = usize::from(!combine.incoming_first);
            let mut sources = [own; 2];
            let mut wide = [combine.with.is_wide(), combine.with.is_wide(), into_wide];
            sources[side] = piece.as_ptr();
            wide[side] = piece_wide;
            let operands = job.operands(combine.inputs, 2, wide);
            // SAFETY: a posted receive has finished waiting for the steps that touch its memory.
            if !unsafe { job.reduce(into, &sources, side, &operands, streams) } {
                self.reduction_failed();
                return false;
            }
        } else if job.moves_bools() {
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
        let job = &mut self.jobs[at.job as usize];
        job.loans -= 1;
        if job.error.is_none() && finishes_step {
            self.complete(at);
        } else {
            self.settle(at.job);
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
        self.channels.events.push_back(Event::Fault(error));
    }

    #[inline]
    pub(crate) fn complete(&mut self, at: StepRef) {
        let job = &mut self.jobs[at.job as usize];
        let steps = &job.plan.schedule.steps;
        let states = &mut job.steps[at.lane as usize * steps.len()..];
        states[at.step as usize].phase = Phase::Local;
        for &step in &steps[at.step as usize].unlocks {
            states[step as usize].waits -= 1;
            if states[step as usize].waits == 0 {
                self.ready.push_back(StepRef { step, ..at });
            }
        }
        let lane = &mut job.lanes[at.lane as usize];
        lane.steps_left -= 1;
        if lane.steps_left == 0 {
            self.next_segment(at.job, at.lane);
        }
    }
}
