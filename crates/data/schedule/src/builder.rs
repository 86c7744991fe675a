//! Turns a sequential program into a schedule.

use crate::{Action, Combine, Region, Schedule, Space, Step};
use allrail_types::Rank;
use rustc_hash::FxHashMap;

/// Collects one rank's actions in program order. Only memory orders the steps: a step waits for the earlier
/// steps that write what it touches, or that read what it writes. All other steps may overlap.
#[derive(Default)]
pub(crate) struct Builder {
    schedule: Schedule,
    cells: FxHashMap<(Space, u32), Uses>,
    sent: FxHashMap<Rank, u16>,
    received: FxHashMap<Rank, u16>,
    /// Whether partial results are wide.
    pub widens: bool,
}

/// An input or a partial result that this rank holds.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub region: Region,
    /// How many ranks' inputs are in it.
    pub inputs: u32,
}

/// An input or a partial result that a peer sends.
#[derive(Clone, Copy)]
pub(crate) struct Incoming {
    pub peer: Rank,
    /// How many ranks' inputs are in it.
    pub inputs: u32,
    /// Whether it is the result of earlier steps at the same level: within hosts, or across them. Such a
    /// piece is wide if the call widens 16-bit floats.
    pub is_partial: bool,
    /// Whether it is the left operand.
    pub first: bool,
}

#[derive(Default)]
struct Uses {
    writer: Option<u32>,
    readers: Vec<u32>,
}

impl Builder {
    pub fn new(widens: bool) -> Self {
        Self { widens, ..Self::default() }
    }

    /// Space for a partial result: `spare` if that has the right width, and otherwise new blocks.
    pub fn partial(&mut self, like: Region, spare: Option<Region>) -> Region {
        match spare {
            Some(spare) if spare.is_wide() == self.widens => spare,
            _ if !self.widens => self.scratch(like),
            _ => {
                let at = self.schedule.wide_blocks;
                self.schedule.wide_blocks += like.blocks;
                Region { space: Space::Wide, at, ..like }
            }
        }
    }

    /// Fresh scratch space of the same extent as `like`.
    pub fn scratch(&mut self, like: Region) -> Region {
        let at = self.schedule.scratch_blocks;
        self.schedule.scratch_blocks += like.blocks;
        Region { space: Space::Scratch, at, ..like }
    }

    /// Fresh space for the block `like`, compressed.
    pub fn compressed(&mut self, like: Region) -> Region {
        let at = self.schedule.compressed_blocks;
        self.schedule.compressed_blocks += 1;
        Region { space: Space::Compressed, at, ..like }
    }

    pub fn send(&mut self, peer: Rank, from: Region) {
        let slot = next_slot(&mut self.sent, peer);
        let from = self.original(from).unwrap_or(from);
        let step = self.push(Action::Send { peer, slot, from });
        self.schedule.sends.push((peer, slot, step));
    }

    pub fn receive(&mut self, peer: Rank, into: Region) {
        self.push_receive(peer, into, None);
    }

    /// Receives `incoming`, and reduces it with `own`.
    pub fn combine(&mut self, own: Operand, incoming: Incoming, into: Region) -> Operand {
        let combine = Combine {
            with: own.region,
            incoming_first: incoming.first,
            incoming_wide: incoming.is_partial && self.widens,
            inputs: match incoming.first {
                true => [incoming.inputs, own.inputs],
                false => [own.inputs, incoming.inputs],
            },
        };
        self.push_receive(incoming.peer, into, Some(combine));
        Operand { region: into, inputs: own.inputs + incoming.inputs }
    }

    /// Reduces `sources` from left to right. All but the first must be equally wide, and hold equally
    /// many inputs. With one source, this narrows a wide value.
    pub fn reduce(&mut self, sources: &[Operand], into: Region) -> Operand {
        self.push(Action::Reduce {
            sources: sources.iter().map(|source| source.region).collect(),
            into,
            inputs: [sources[0].inputs, sources[sources.len() - 1].inputs],
        });
        Operand { region: into, inputs: sources.iter().map(|source| source.inputs).sum() }
    }

    /// Reduces `sources` along the balanced tree.
    pub fn reduce_tree(&mut self, sources: &[Operand], into: Region) -> Operand {
        self.push(Action::ReduceTree {
            sources: sources.iter().map(|source| source.region).collect(),
            into,
            inputs: sources.iter().map(|source| source.inputs).collect(),
        });
        Operand { region: into, inputs: sources.iter().map(|source| source.inputs).sum() }
    }

    /// Adds `sources`. Any of them may be compressed, and so may `into`.
    pub fn transcode(&mut self, sources: &[Operand], into: Region) {
        self.push(Action::Transcode {
            sources: sources.iter().map(|source| source.region).collect(),
            into,
            inputs: sources.iter().map(|source| source.inputs).collect(),
        });
    }

    pub fn copy(&mut self, from: Region, into: Region) {
        if from != into {
            self.push(Action::Copy { from, into });
        }
    }

    pub fn finish(mut self) -> Schedule {
        if self.schedule.steps.is_empty() {
            // A segment ends with its last step, so it needs one.
            let nothing = Region { space: Space::Scratch, at: 0, blocks: 0, holds: 0 };
            self.push(Action::Copy { from: nothing, into: nothing });
        }
        self.schedule.sends.sort_unstable();
        self.schedule.receives.sort_unstable();
        self.schedule
    }

    /// The part of the input that `region` is a copy of, if any. A send from there need not wait
    /// for the copy.
    fn original(&self, region: Region) -> Option<Region> {
        let writer = |cell| self.cells.get(&cell)?.writer;
        let step = writer((region.space, region.at))?;
        let Action::Copy { from, into } = self.schedule.steps[step as usize].action else {
            return None;
        };
        let is_intact = into == region && region.cells().all(|cell| writer(cell) == Some(step));
        (is_intact && from.space == Space::Input).then_some(from)
    }

    fn push_receive(&mut self, peer: Rank, into: Region, combine: Option<Combine>) {
        let slot = next_slot(&mut self.received, peer);
        let step = self.push(Action::Receive { peer, slot, into, combine });
        self.schedule.receives.push((peer, slot, step));
    }

    fn push(&mut self, action: Action) -> u32 {
        let index = self.schedule.steps.len() as u32;
        let mut earlier = Vec::new();
        for cell in action.reads().iter().flat_map(|region| region.cells()) {
            let uses = self.cells.entry(cell).or_default();
            earlier.extend(uses.writer);
            uses.readers.push(index);
        }
        for cell in action.writes().into_iter().flat_map(Region::cells) {
            let uses = self.cells.entry(cell).or_default();
            earlier.extend(uses.writer.replace(index));
            earlier.extend(uses.readers.drain(..).filter(|&reader| reader != index));
        }
        earlier.sort_unstable();
        earlier.dedup();
        for &step in &earlier {
            self.schedule.steps[step as usize].unlocks.push(index);
        }
        let waits = earlier.len() as u32;
        self.schedule.steps.push(Step { action, waits, unlocks: Default::default() });
        index
    }
}

fn next_slot(counts: &mut FxHashMap<Rank, u16>, peer: Rank) -> u16 {
    let count = counts.entry(peer).or_default();
    *count += 1;
    *count - 1
}
