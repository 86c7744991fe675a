//! Writes one rank's schedule for any recipe.

mod bisect;
mod doubling;
mod flows;
mod trees;

use crate::builder::Builder;
use crate::{Hosts, Pattern, Recipe, Region, Schedule, Space};
use allrail_types::{Algorithm, Rank};
use flows::{Fold, Side};
use trees::Node;

/// Some of a group's ranks, and the position among them of the one whose schedule is written.
#[derive(Clone, Copy)]
struct Team<'a> {
    ranks: &'a [Rank],
    me: u32,
}

impl Team<'_> {
    fn len(self) -> u32 {
        self.ranks.len() as u32
    }

    fn rank(self, index: u32) -> Rank {
        self.ranks[index as usize]
    }
}

struct Writer<'a> {
    builder: Builder,
    recipe: &'a Recipe,
    all: Team<'a>,
    /// The buffers, as if they had every block.
    input: Region,
    output: Region,
}

pub fn build(recipe: &Recipe, rank: Rank, in_place: bool) -> Schedule {
    let ranks: Vec<_> = (0..recipe.ranks).collect();
    let output = Region { space: Space::Output, at: 0, blocks: recipe.blocks(), holds: 0 };
    let input = if in_place { output } else { Region { space: Space::Input, ..output } };
    let mut writer = Writer {
        builder: Builder::default(),
        recipe,
        all: Team { ranks: &ranks, me: rank },
        input,
        output,
    };
    match recipe.pattern {
        Pattern::AllReduce => writer.all_reduce(),
        Pattern::Reduce => writer.reduce(),
        Pattern::Broadcast => writer.broadcast(),
        Pattern::AllGather => writer.all_gather(),
        Pattern::ReduceScatter => writer.reduce_scatter(),
        Pattern::Gather | Pattern::Scatter => writer.gather_or_scatter(),
        Pattern::AllToAll => writer.all_to_all(),
        Pattern::Send => writer.builder.send(0, input),
        Pattern::Receive => writer.builder.receive(0, output, None),
    }
    writer.builder.finish()
}

impl Writer<'_> {
    fn fold(&self, block: u32, into: Option<Region>) -> Fold {
        Fold {
            own: self.input.part(block, 1),
            into,
            last: true,
            ordered: self.recipe.ordered.then_some(self.all.me),
        }
    }

    /// A buffer that has only this rank's block.
    fn narrow(&self, buffer: Region) -> Region {
        Region { at: 0, ..buffer.part(self.all.me, 1) }
    }

    fn bisects(&self) -> bool {
        matches!(
            self.recipe.algorithm(),
            Algorithm::RecursiveDoubling | Algorithm::RecursiveHalving
        )
    }

    /// The tree of each rank's block, rooted at that rank.
    fn owners_trees(&self) -> Vec<Node> {
        let (recipe, me) = (self.recipe, self.all.me);
        if let Algorithm::Centralized | Algorithm::Tree(_) = recipe.algorithm() {
            let node = recipe.node(me, 0);
            return recipe
                .directions(me, 0)
                .into_iter()
                .map(|toward| node.rerooted(toward))
                .collect();
        }
        (0..recipe.ranks).map(|owner| recipe.node(me, owner)).collect()
    }

    fn all_reduce(&mut self) {
        if let Some(Hosts { ring, places, .. }) = self.recipe.ring.as_deref() {
            return self.all_reduce_among(Team { ranks: ring, me: places[self.all.me as usize] });
        }
        let Some(hosts) = &self.recipe.hosts else { return self.all_reduce_among(self.all) };
        let (host, seat) = hosts.seats[self.all.me as usize];
        let within =
            Team { ranks: &hosts.ranks[host as usize], me: seat }.node(self.recipe.levels[0], 0);
        for block in 0..self.output.blocks {
            let fold = Fold { last: false, ..self.fold(block, Some(self.output.part(block, 1))) };
            flows::reduce(&mut self.builder, &within, fold);
        }
        if !within.children.is_empty() {
            self.input = self.output;
        }
        if seat == 0 {
            let leaders: Vec<_> = hosts.ranks.iter().map(|ranks| ranks[0]).collect();
            self.all_reduce_among(Team { ranks: &leaders, me: host });
        }
        (0..self.output.blocks).for_each(|block| {
            flows::spread(&mut self.builder, &within, self.output.part(block, 1))
        });
    }

    fn all_reduce_among(&mut self, team: Team<'_>) {
        let (input, output) = (self.input, self.output);
        match self.recipe.levels[1] {
            Algorithm::RecursiveDoubling if team.len() > 1 => {
                doubling::all_reduce(&mut self.builder, team, input, output)
            }
            Algorithm::RecursiveHalving => {
                bisect::reduce_scatter(
                    &mut self.builder,
                    team,
                    input,
                    output,
                    output.part(team.me, 1),
                    self.recipe.contiguous,
                );
                bisect::all_gather(&mut self.builder, team, output, self.recipe.contiguous);
            }
            algorithm => {
                for block in 0..output.blocks {
                    let (node, result) = (team.node(algorithm, block), output.part(block, 1));
                    let fold = self.fold(block, Some(result));
                    flows::reduce(&mut self.builder, &node, fold);
                    let goes_on = algorithm == Algorithm::Ring && self.recipe.one_way;
                    let node = if goes_on { team.backward_chain(block) } else { node };
                    flows::spread(&mut self.builder, &node, result);
                }
            }
        }
    }

    /// With several blocks, each rank reduces one and passes it to the root.
    fn reduce(&mut self) {
        let (me, root) = (self.all.me, self.recipe.root);
        for block in 0..self.output.blocks {
            let (owner, result) = ((root + block) % self.recipe.ranks, self.output.part(block, 1));
            let fold = self.fold(block, (me == root).then_some(result));
            let reduced = flows::reduce(&mut self.builder, &self.recipe.node(me, owner), fold);
            if owner != root && me == owner {
                self.builder.send(root, reduced);
            } else if owner != root && me == root {
                self.builder.receive(owner, result, None);
            }
        }
    }

    /// With several blocks, each rank gets one from the root and passes it to the rest.
    fn broadcast(&mut self) {
        let (me, root) = (self.all.me, self.recipe.root);
        for block in 0..self.output.blocks {
            let owner = (root + block) % self.recipe.ranks;
            let mut node = self.recipe.node(me, owner);
            if owner != root && me == owner {
                node = node.rerooted(Some(root));
            } else if owner != root && me == root {
                node = node.rerooted(None);
            }
            flows::spread(&mut self.builder, &node, self.output.part(block, 1));
        }
    }

    fn all_gather(&mut self) {
        if self.input != self.output {
            self.builder.copy(self.narrow(self.input), self.output.part(self.all.me, 1));
        }
        if self.bisects() {
            return bisect::all_gather(
                &mut self.builder,
                self.all,
                self.output,
                self.recipe.contiguous,
            );
        }
        for (block, node) in (0..).zip(self.owners_trees()) {
            flows::spread(&mut self.builder, &node, self.output.part(block, 1));
        }
    }

    fn reduce_scatter(&mut self) {
        let result = self.narrow(self.output);
        if self.bisects() {
            let work = self.builder.scratch(self.input);
            return bisect::reduce_scatter(
                &mut self.builder,
                self.all,
                self.input,
                work,
                result,
                self.recipe.contiguous,
            );
        }
        for (block, node) in (0..).zip(self.owners_trees()) {
            let fold = self.fold(block, (block == self.all.me).then_some(result));
            flows::reduce(&mut self.builder, &node, fold);
        }
    }

    /// Each block follows the tree's path between its owner and the root.
    fn gather_or_scatter(&mut self) {
        let gathers = self.recipe.pattern == Pattern::Gather;
        let (wide, narrow) =
            if gathers { (self.output, self.input) } else { (self.input, self.output) };
        let parent = self.recipe.node(self.all.me, self.recipe.root).parent;
        for (block, toward) in (0..).zip(self.recipe.directions(self.all.me, self.recipe.root)) {
            if toward.is_none() || toward != parent {
                let whole = wide.part(block, 1);
                let below = toward.map_or(Side::End(self.narrow(narrow)), Side::Peer);
                let above = parent.map_or(Side::End(whole), Side::Peer);
                let (from, to) = if gathers { (below, above) } else { (above, below) };
                flows::pass(&mut self.builder, from, to, whole);
            }
        }
    }

    /// Each rank starts with its next neighbour, so that they do not all send to one at once.
    fn all_to_all(&mut self) {
        let (me, ranks) = (self.all.me, self.recipe.ranks);
        for step in 1..ranks {
            let (to, from) = ((me + step) % ranks, (me + ranks - step) % ranks);
            self.builder.send(to, self.input.part(to, 1));
            self.builder.receive(from, self.output.part(from, 1), None);
        }
        self.builder.copy(self.input.part(me, 1), self.output.part(me, 1));
    }
}
