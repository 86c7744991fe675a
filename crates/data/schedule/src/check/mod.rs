//! Proves that a group's schedules are correct, by running them on symbols.
//!
//! Here a send finishes only together with its receive, as in a rendezvous. That is the worst case
//! for deadlock. The checker also proves that unordered steps of a rank never conflict, so the one
//! order that it runs represents all orders.

mod compression;
mod contract;
mod defect;
mod order;
mod value;

pub use defect::Defect;

use crate::{Action, Pattern, Region, Schedule, ScheduleSpec, Space, Step};
use allrail_types::Rank;
use contract::Expected;
use rustc_hash::FxHashMap;
use value::Value;

/// Checks the schedules of all ranks, in rank order, against what `spec` promises.
pub fn check(spec: &ScheduleSpec, schedules: &[Schedule], in_place: bool) -> Result<(), Defect> {
    let widest_message = spec.widest_message();
    for (rank, schedule) in schedules.iter().enumerate() {
        order::check(rank, schedule)?;
        compression::check(spec, rank as Rank, schedule)?;
        let is_too_long = |step: &Step| match step.action {
            Action::Send { from, .. } => {
                (from.blocks as usize) << u8::from(from.is_wide()) > widest_message
            }
            _ => false,
        };
        if schedule.steps.iter().any(is_too_long) {
            return Err(Defect::Misuse(format!("rank {rank} sends more than a piece at once")));
        }
    }
    let mut run = Interpreter::new(schedules, spec.pattern == Pattern::AllToAll);
    for (rank, memory) in (0..).zip(&mut run.memory) {
        memory.extend(contract::inputs(spec, rank, spec.is_in_place(rank, in_place)));
    }
    run.finish()?;
    let ordered: Vec<_> =
        (0..spec.blocks()).map(|block| contract::ordered_reduction(spec, block)).collect();
    for ((rank, memory), schedule) in (0..).zip(&run.memory).zip(schedules) {
        let outputs = contract::outputs(spec, rank);
        let beyond =
            |&(space, at): &(Space, u32)| space == Space::Output && at as usize >= outputs.len();
        if memory.keys().any(beyond) {
            return Err(Defect::Misuse(format!(
                "rank {rank} has more output than its contract lists"
            )));
        }
        if schedule.total_scratch_blocks() + schedule.compressed_blocks as usize
            > spec.most_scratch()
        {
            return Err(Defect::Misuse(format!(
                "rank {rank} uses more scratch than `most_scratch` allows"
            )));
        }
        for (at, expected) in (0..).zip(outputs) {
            let wrong = |how| Err(Defect::WrongResult(format!("block {at} of rank {rank} {how}")));
            let Some(value) = memory.get(&(Space::Output, at)) else {
                return wrong("is never written");
            };
            match expected {
                Expected::Exactly(input) if *value != input => {
                    return wrong("is not the input that belongs there");
                }
                Expected::Reduction(block)
                    if value.block() != block || value.inputs() != spec.ranks =>
                {
                    return wrong("is not the whole reduction");
                }
                Expected::Reduction(_)
                    if ordered[value.block() as usize].as_ref().is_some_and(|own| own != value) =>
                {
                    return wrong("is not reduced and rounded in the promised order");
                }
                _ if value.compressions() > 1 + u8::from(spec.pattern == Pattern::AllReduce) => {
                    return wrong("has been compressed too often");
                }
                _ if spec.pattern == Pattern::AllReduce
                    && Some(value) != run.memory[0].get(&(Space::Output, at)) =>
                {
                    return wrong("is reduced in another order than rank 0's");
                }
                _ => {}
            }
        }
    }
    Ok(())
}

struct Interpreter<'a> {
    schedules: &'a [Schedule],
    memory: Vec<FxHashMap<(Space, u32), Value>>,
    waits: Vec<Vec<u32>>,
    ready: Vec<(Rank, u32)>,
    /// By sender, receiver and slot: the send or receive step that is waiting for its counterpart.
    unmatched: FxHashMap<(Rank, Rank, u16), u32>,
    left: usize,
    /// Whether a block is numbered by its receiver in the input, and by its sender in the output.
    transposes: bool,
}

impl<'a> Interpreter<'a> {
    fn new(schedules: &'a [Schedule], transposes: bool) -> Self {
        let waits: Vec<Vec<u32>> =
            schedules.iter().map(|s| s.steps.iter().map(|step| step.waits).collect()).collect();
        let mut ready = Vec::new();
        for (rank, waits) in (0..).zip(&waits) {
            ready.extend(
                (0..).zip(waits).filter(|&(_, &waits)| waits == 0).map(|(step, _)| (rank, step)),
            );
        }
        let left = waits.iter().map(Vec::len).sum();
        Self {
            schedules,
            memory: vec![Default::default(); schedules.len()],
            waits,
            ready,
            unmatched: Default::default(),
            left,
            transposes,
        }
    }

    fn finish(&mut self) -> Result<(), Defect> {
        while let Some((rank, step)) = self.ready.pop() {
            match *self.action(rank, step) {
                Action::Send { peer, slot, .. } => self.pair_up((rank, peer, slot), step, true)?,
                Action::Receive { peer, slot, .. } => {
                    self.pair_up((peer, rank, slot), step, false)?
                }
                Action::Copy { from, into } => {
                    self.write(rank, into, self.read(rank, from)?)?;
                    self.done(rank, step);
                }
                Action::Reduce { ref sources, into, inputs } => {
                    let sources = self.read_all(rank, sources)?;
                    self.write(rank, into, Value::reduce_all(&sources, inputs, into.is_wide())?)?;
                    self.done(rank, step);
                }
                Action::ReduceTree { ref sources, into, ref inputs } => {
                    if sources.iter().any(|source| source.is_wide()) {
                        return Err(Defect::Misuse(format!(
                            "a tree on rank {rank} has a wide leaf"
                        )));
                    }
                    let tree = |leaves: &[_]| Value::reduce_tree(leaves, false, true);
                    let sources = self.read_all(rank, sources)?;
                    self.write(rank, into, Value::by_block(&sources, |at| inputs[at], tree)?)?;
                    self.done(rank, step);
                }
                Action::Transcode { ref sources, into, ref inputs } => {
                    let sum = |operands: &[_]| Value::transcode(operands, into.is_compressed());
                    let sources = self.read_all(rank, sources)?;
                    self.write(rank, into, Value::by_block(&sources, |at| inputs[at], sum)?)?;
                    self.done(rank, step);
                }
            }
        }
        match self.unmatched.keys().min() {
            _ if self.left == 0 => Ok(()),
            Some((from, to, slot)) => Err(Defect::Deadlock(format!(
                "message {slot} from rank {from} to rank {to} never moves"
            ))),
            None => Err(Defect::Deadlock("a step waits for one that does not unlock it".into())),
        }
    }

    fn pair_up(
        &mut self,
        message: (Rank, Rank, u16),
        step: u32,
        sending: bool,
    ) -> Result<(), Defect> {
        let Some(other) = self.unmatched.remove(&message) else {
            self.unmatched.insert(message, step);
            return Ok(());
        };
        let (sender, receiver, slot) = message;
        let (send, receive) = if sending { (step, other) } else { (other, step) };
        let (&Action::Send { from, .. }, &Action::Receive { into, combine, .. }) =
            (self.action(sender, send), self.action(receiver, receive))
        else {
            return Err(Defect::Misuse(format!(
                "slot {slot} from rank {sender} to rank {receiver} is used twice"
            )));
        };
        let mut values = self.read(sender, from)?;
        if let Some(combine) = combine {
            if combine.incoming_wide != from.is_wide() {
                return Err(Defect::Misuse(format!(
                    "ranks {sender} and {receiver} differ on the width of slot {slot}"
                )));
            }
            let own = self.read(receiver, combine.with)?;
            let operands = if combine.incoming_first { [values, own] } else { [own, values] };
            values = Value::reduce_all(&operands, combine.inputs, into.is_wide())?;
        }
        self.write(receiver, into, values)?;
        self.done(sender, send);
        self.done(receiver, receive);
        Ok(())
    }

    fn action(&self, rank: Rank, step: u32) -> &'a Action {
        &self.schedules[rank as usize].steps[step as usize].action
    }

    fn done(&mut self, rank: Rank, step: u32) {
        self.left -= 1;
        for &next in &self.schedules[rank as usize].steps[step as usize].unlocks {
            let waits = &mut self.waits[rank as usize][next as usize];
            *waits -= 1;
            if *waits == 0 {
                self.ready.push((rank, next));
            }
        }
    }

    fn read(&self, rank: Rank, region: Region) -> Result<Vec<Value>, Defect> {
        let read = |(cell, block)| match self.memory[rank as usize].get(&cell) {
            Some(value) if value.block() == block => Ok(value.clone()),
            _ => Err(Defect::Misuse(format!(
                "rank {rank} reads block {block} from {cell:?}, where it is not"
            ))),
        };
        region.cells().zip(region.holds..).map(read).collect()
    }

    fn read_all(&self, rank: Rank, regions: &[Region]) -> Result<Vec<Vec<Value>>, Defect> {
        regions.iter().map(|&region| self.read(rank, region)).collect()
    }

    fn write(&mut self, rank: Rank, region: Region, values: Vec<Value>) -> Result<(), Defect> {
        let schedule = &self.schedules[rank as usize];
        let end = region.at + region.blocks;
        let allowed = match region.space {
            Space::Input => false,
            Space::Output => true,
            Space::Scratch => end <= schedule.scratch_blocks,
            Space::Wide => end <= schedule.wide_blocks,
            Space::Compressed => end <= schedule.compressed_blocks,
        };
        if !allowed
            || values.iter().any(|value| value.is_wide() != region.is_wide())
            || values.iter().any(|value| value.is_compressed() != region.is_compressed())
            || !(self.transposes
                || values.iter().map(Value::block).eq(region.holds..region.holds + region.blocks))
        {
            return Err(Defect::Misuse(format!(
                "rank {rank} writes to {region:?} what does not belong there"
            )));
        }
        self.memory[rank as usize].extend(region.cells().zip(values));
        Ok(())
    }
}
