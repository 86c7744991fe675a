//! Writes one rank's schedule for any [`ScheduleSpec`].

mod compressed;
mod doubling;
mod forward;
mod halving;
mod reductions;
mod subgroup;
mod tree_reduction;
mod trees;

use crate::builder::{Builder, Operand};
use crate::{Pattern, Region, Schedule, ScheduleSpec, Space};
use allrail_types::{Algorithm, Rank};
use forward::Side;
use subgroup::Subgroup;
use trees::Node;

struct Writer<'a> {
    builder: Builder,
    spec: &'a ScheduleSpec,
    all: Subgroup<'a>,
    /// The input and output buffers, as if each had every block.
    input: Region,
    output: Region,
}

impl ScheduleSpec {
    /// The schedule of `rank`. Its messages do not depend on `in_place`, so ranks may differ in that.
    /// In a send or a receive, the one peer is rank 0.
    pub fn schedule(&self, rank: Rank, in_place: bool) -> Schedule {
        let ranks: Vec<_> = (0..self.ranks).collect();
        let output = Region { space: Space::Output, at: 0, blocks: self.blocks(), holds: 0 };
        let space = if self.is_in_place(rank, in_place) { Space::Output } else { Space::Input };
        let input = Region { space, ..output };
        let mut writer = Writer {
            builder: Builder::new(self.widens),
            spec: self,
            all: Subgroup::new(&ranks, rank),
            input,
            output,
        };
        match self.pattern {
            Pattern::AllReduce | Pattern::Reduce | Pattern::ReduceScatter if self.ranks == 1 => {
                // Not a copy, since a reduction also makes NaNs and truth values canonical.
                writer.builder.reduce(&[Operand { region: input, inputs: 1 }], output);
            }
            _ if self.is_compressed() => writer.compressed(),
            Pattern::AllReduce => writer.all_reduce(output),
            Pattern::Reduce => writer.reduce(),
            Pattern::Broadcast => writer.broadcast(),
            Pattern::AllGather => writer.all_gather(),
            Pattern::ReduceScatter => writer.reduce_scatter(),
            Pattern::Gather | Pattern::Scatter => writer.gather_or_scatter(),
            Pattern::AllToAll => writer.all_to_all(),
            Pattern::Send => writer.builder.send(0, input),
            Pattern::Receive => writer.builder.receive(0, output),
        }
        writer.builder.finish()
    }
}

impl Writer<'_> {
    /// The region for a `buffer` that holds only this rank's block.
    fn own_block(&self, buffer: Region) -> Region {
        Region { at: 0, ..buffer.part(self.all.me, 1) }
    }

    fn uses_halving(&self) -> bool {
        matches!(self.spec.algorithm(), Algorithm::RecursiveDoubling | Algorithm::RecursiveHalving)
    }

    /// The tree of each rank's block, rooted at that rank.
    fn owners_trees(&self) -> Vec<Node> {
        let spec = self.spec;
        let me = self.all.me;
        if let Algorithm::Centralized | Algorithm::Tree(_) = spec.algorithm() {
            let node = spec.node(me, 0);
            return spec
                .directions(me, 0)
                .into_iter()
                .map(|toward| node.rerooted(toward))
                .collect();
        }
        (0..spec.ranks).map(|owner| spec.node(me, owner)).collect()
    }

    /// With several blocks, each rank gets one from the root and passes it to the rest.
    fn broadcast(&mut self) {
        let me = self.all.me;
        let root = self.spec.root;
        for block in 0..self.output.blocks {
            let owner = (root + block) % self.spec.ranks;
            let mut node = self.spec.node(me, owner);
            if owner != root && me == owner {
                node = node.rerooted(Some(root));
            } else if owner != root && me == root {
                node = node.rerooted(None);
            }
            forward::spread(&mut self.builder, &node, self.output.part(block, 1));
        }
    }

    fn all_gather(&mut self) {
        if self.input != self.output {
            self.builder.copy(self.own_block(self.input), self.output.part(self.all.me, 1));
        }
        if self.uses_halving() {
            return halving::all_gather(
                &mut self.builder,
                self.all,
                self.output,
                self.spec.contiguous,
            );
        }
        for (block, node) in (0..).zip(self.owners_trees()) {
            forward::spread(&mut self.builder, &node, self.output.part(block, 1));
        }
    }

    /// Each block follows the tree's path between its owner and the root.
    fn gather_or_scatter(&mut self) {
        let gathers = self.spec.pattern == Pattern::Gather;
        let (all_blocks, one_block) =
            if gathers { (self.output, self.input) } else { (self.input, self.output) };
        let parent = self.spec.node(self.all.me, self.spec.root).parent;
        for (block, toward) in (0..).zip(self.spec.directions(self.all.me, self.spec.root)) {
            if toward.is_none() || toward != parent {
                let whole = all_blocks.part(block, 1);
                let below = toward.map_or(Side::End(self.own_block(one_block)), Side::Peer);
                let above = parent.map_or(Side::End(whole), Side::Peer);
                let (from, to) = if gathers { (below, above) } else { (above, below) };
                forward::pass(&mut self.builder, from, to, whole);
            }
        }
    }

    /// Each rank starts with its next neighbour, so that they do not all send to one at once.
    fn all_to_all(&mut self) {
        let me = self.all.me;
        let ranks = self.spec.ranks;
        for step in 1..ranks {
            let to = (me + step) % ranks;
            let from = (me + ranks - step) % ranks;
            self.builder.send(to, self.input.part(to, 1));
            self.builder.receive(from, self.output.part(from, 1));
        }
        self.builder.copy(self.input.part(me, 1), self.output.part(me, 1));
    }
}
