//! A schedule as a flat list of instructions, with its peers, offsets and operands resolved.

use crate::{DirectRails, Patience, Runner};
use allrail_channels::ChannelId;
use allrail_executor::{CallExtra, Plan, Segment};
use allrail_reduce::{Form, Operands};
use allrail_schedule::{Action, Region, Space};
use allrail_types::{Call, DType, Member};
use allrail_wire::{Header, Kind};
use std::collections::BTreeSet;

/// A schedule with more steps gains little from being run directly.
const MAX_STEPS: usize = 256;
/// A longer piece is left to the [`Segment`], which prefetches it.
const SHORT_BYTES: u32 = 1024;

/// A region's place: in the input (0), the output (1) or the scratch memory (2).
#[derive(Clone, Copy)]
struct Place {
    buffer: u8,
    start: u32,
    len: u32,
}

/// What is done with a piece that has come.
enum Arrival {
    Copy(Place),
    /// Reduce it with `own` into `into`. The piece is the operand on this `side`.
    Reduce {
        into: Place,
        own: Place,
        side: usize,
        operands: Operands,
    },
    /// Whatever the schedule's step says.
    Other,
}

enum Instruction {
    Send {
        peer: ChannelId,
        slot: u16,
        from: Place,
    },
    Receive {
        peer: ChannelId,
        slot: u16,
        len: u32,
        arrival: Arrival,
    },
    Copy {
        from: Place,
        into: Place,
    },
    /// Any other step within this rank.
    Local,
}

/// The steps of a call of one segment, in the order in which they are run.
pub struct Program {
    /// Each instruction, with its step's index in the schedule.
    instructions: Box<[(u32, Instruction)]>,
    /// How much of each of the three buffers the instructions use.
    extents: [usize; 3],
}

impl Program {
    /// Compiles the `plan` of `call` for a group of these `members`. Returns `None` if it is too long.
    pub fn compile(plan: &Plan, call: &Call, in_place: bool, members: &[Member]) -> Option<Self> {
        let steps = &plan.schedule.steps;
        if plan.layout.segments() > 1 || steps.len() > MAX_STEPS {
            return None;
        }
        let mut extents = [0; 3];
        let mut place = |region: Region| {
            let buffer = match region.space {
                Space::Input if !in_place => 0,
                Space::Input | Space::Output => 1,
                Space::Scratch | Space::Wide | Space::Compressed => 2,
            };
            let range = plan.locate(region, 0);
            extents[usize::from(buffer)] = range.end.max(extents[usize::from(buffer)]);
            Place { buffer, start: range.start as u32, len: range.len() as u32 }
        };
        let instruction = |index: u32| match steps[index as usize].action {
            Action::Send { peer, slot, from } => {
                Instruction::Send { peer: members[peer as usize], slot, from: place(from) }
            }
            Action::Receive { peer, slot, into: region, combine } => {
                let into = place(region);
                let is_wide = combine.map_or(region.is_wide(), |combine| combine.incoming_wide);
                let len = into.len >> u8::from(region.is_wide()) << u8::from(is_wide);
                let arrival = match combine {
                    None if call.dtype != DType::Bool => Arrival::Copy(into),
                    Some(combine)
                        if len <= SHORT_BYTES
                            && !(is_wide || region.is_wide() || combine.with.is_wide()) =>
                    {
                        let [first, rest] =
                            combine.inputs.map(|inputs| Form { inputs, wide: false });
                        let result = Form { inputs: first.inputs + rest.inputs, wide: false };
                        let operands = Operands { first, rest, result, ranks: plan.ranks };
                        Arrival::Reduce {
                            into,
                            own: place(combine.with),
                            side: usize::from(!combine.incoming_first),
                            operands,
                        }
                    }
                    _ => Arrival::Other,
                };
                Instruction::Receive { peer: members[peer as usize], slot, len, arrival }
            }
            Action::Copy { from, into } => {
                Instruction::Copy { from: place(from), into: place(into) }
            }
            _ => Instruction::Local,
        };
        let order = order(plan);
        let instructions =
            order.iter().copied().zip(order.iter().copied().map(instruction)).collect();
        extents
            .iter()
            .all(|&bytes| u32::try_from(bytes).is_ok())
            .then_some(Self { instructions, extents })
    }

    /// The indices in the schedule of the first `count` instructions' steps.
    pub fn first_steps(&self, count: usize) -> Vec<u32> {
        self.instructions[..count].iter().map(|&(step, _)| step).collect()
    }

    /// Runs the program as call `sequence` of `group`. If it must stop early, the error is the number
    /// of instructions that it has finished.
    ///
    /// # Safety
    /// The segment must have this program's plan, and valid memory with no custom reduction.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        segment: &Segment<'_>,
        group: u64,
        sequence: u32,
        runner: &mut Runner<'_, impl DirectRails, impl Patience>,
    ) -> Result<(), usize> {
        let memory = segment.memory;
        let buffers = [memory.input.unwrap_or(memory.output), memory.output, segment.scratch];
        let [input, output, scratch] = self.extents;
        assert!(
            input <= buffers[0].len() && output <= buffers[1].len() && scratch <= buffers[2].len()
        );
        let starts =
            [buffers[0].start(), buffers[1].start(), buffers[2].start(), std::ptr::null_mut()];
        let at =
            |place: Place| starts[usize::from(place.buffer & 3)].wrapping_add(place.start as usize);
        let kind = Kind::Eager as u8;
        let header =
            Header { kind, group, sequence, digest: segment.plan.digest, ..Header::default() };
        for (done, &(step, ref instruction)) in self.instructions.iter().enumerate() {
            // SAFETY: the caller's promise. Each place is within its buffer, as asserted above, and each
            // instruction comes after all steps that its own waits for.
            let finished = unsafe {
                match *instruction {
                    Instruction::Send { peer, slot, from } => {
                        let piece = std::slice::from_raw_parts(at(from), from.len as usize);
                        runner.send(peer, Header { slot, ..header }, piece)
                    }
                    Instruction::Receive { peer, slot, len, ref arrival } => {
                        let take = |piece: &[u8]| match (arrival, memory.extra) {
                            (&Arrival::Copy(into), _) => allrail_copy::copy(at(into), piece),
                            (
                                &Arrival::Reduce { into, own, side, ref operands },
                                CallExtra::Kernel(kernel),
                            ) => {
                                let mut sources = [at(own).cast_const(); 2];
                                sources[side & 1] = piece.as_ptr();
                                kernel.apply(at(into), &sources, piece.len(), operands)
                            }
                            _ => receive_by_schedule(segment, step, piece),
                        };
                        runner.receive(peer, &Header { slot, len, ..header }, take)
                    }
                    Instruction::Copy { from, into } => {
                        allrail_executor::copy(
                            at(into),
                            at(from),
                            into.len.min(from.len) as usize,
                            false,
                        );
                        true
                    }
                    Instruction::Local => run_by_schedule(segment, step),
                }
            };
            if !finished {
                return Err(done);
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`Segment::receive`].
#[inline(never)]
unsafe fn receive_by_schedule(segment: &Segment<'_>, step: u32, piece: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe { segment.receive(step, piece) }.expect("the length is checked, and kernels cannot fail")
}

/// # Safety
/// As for [`Segment::run_local`].
#[inline(never)]
unsafe fn run_by_schedule(segment: &Segment<'_>, step: u32) -> bool {
    // SAFETY: the caller's promise.
    unsafe { segment.run_local(step) }.is_ok()
}

/// The order in which to run the steps. Of those that can run, sends go first, since a peer may be
/// waiting. Receives go last, since they wait themselves.
fn order(plan: &Plan) -> Vec<u32> {
    let steps = &plan.schedule.steps;
    let priority = |index: u32| match steps[index as usize].action {
        Action::Send { .. } => (0, index),
        Action::Receive { .. } => (2, index),
        _ => (1, index),
    };
    let mut waits = Vec::from_iter(steps.iter().map(|step| step.waits));
    let first = (0..steps.len() as u32).filter(|&index| waits[index as usize] == 0);
    let mut ready = BTreeSet::from_iter(first.map(priority));
    let mut order = Vec::with_capacity(steps.len());
    while let Some((_, index)) = ready.pop_first() {
        order.push(index);
        for &next in &steps[index as usize].unlocks {
            waits[next as usize] -= 1;
            ready.extend((waits[next as usize] == 0).then(|| priority(next)));
        }
    }
    order
}
