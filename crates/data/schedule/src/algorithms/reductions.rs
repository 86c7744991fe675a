//! All-reduce, reduce and reduce-scatter.

use super::tree_reduction::TreeReduction;
use super::{Subgroup, Writer, doubling, forward, halving};
use crate::builder::{Incoming, Operand};
use crate::{Hosts, Region, Space};
use allrail_types::{Algorithm, Rank};

fn input(region: Region) -> Operand {
    Operand { region, inputs: 1 }
}

impl<'a> Writer<'a> {
    /// The subgroup of a flat algorithm, and the index of `rank` in it.
    fn flat_subgroup(&self, rank: Rank) -> (Subgroup<'a>, u32) {
        match self.spec.ring.as_deref() {
            Some(Hosts { ring, positions, .. }) => {
                (Subgroup::new(ring, positions[self.all.me as usize]), positions[rank as usize])
            }
            None => (self.all, rank),
        }
    }

    /// Reduces `own` over this rank's host, towards the rank at index `local_rank` on that host.
    pub(super) fn reduce_within(
        &mut self,
        hosts: &Hosts,
        local_rank: u32,
        own: Region,
        into: Option<Region>,
    ) -> Option<Operand> {
        let (host, me) = hosts.locations[self.all.me as usize];
        let group = Subgroup::new(&hosts.ranks[host as usize], me);
        let reduction = TreeReduction { builder: &mut self.builder, own: input(own), into };
        reduction.run(group, self.spec.levels[0], local_rank % group.len(), self.spec.order)
    }

    /// Reduces `own` over the group, towards `owner`, which gets the result. The leaders are those
    /// of [`ScheduleSpec::node`](crate::ScheduleSpec::node).
    fn reduce_to(&mut self, owner: Rank, own: Region, into: Option<Region>) -> Option<Operand> {
        let spec = self.spec;
        let Some(hosts) = &spec.hosts else {
            let (group, root) = self.flat_subgroup(owner);
            let reduction = TreeReduction { builder: &mut self.builder, own: input(own), into };
            return reduction.run(group, spec.levels[0], root, spec.order);
        };
        let (root, local_rank) = hosts.locations[owner as usize];
        let own = self.reduce_within(hosts, local_rank, own, into)?;
        let leaders = hosts.leaders(local_rank);
        let into = into.or(Some(own.region).filter(|region| region.space == Space::Scratch));
        let group = self.across(hosts, &leaders);
        TreeReduction { builder: &mut self.builder, own, into }.run(
            group,
            spec.levels[1],
            root,
            spec.order,
        )
    }

    fn across<'b>(&self, hosts: &'b Hosts, leaders: &'b [Rank]) -> Subgroup<'b> {
        Subgroup {
            ranks: leaders,
            me: hosts.locations[self.all.me as usize].0,
            hosts: Some(&hosts.ranks),
        }
    }

    pub(super) fn all_reduce(&mut self, output: Region) {
        let spec = self.spec;
        if spec.levels[1] == Algorithm::Pairwise {
            for (block, owner) in (0..).zip(spec.owners()) {
                let result = output.part(block, 1);
                self.reduce_to(owner, self.input.part(block, 1), Some(result));
                forward::spread(&mut self.builder, &spec.node(self.all.me, owner), result);
            }
            return;
        }
        let Some(hosts) = &spec.hosts else {
            return self.all_reduce_among(self.flat_subgroup(0).0, input(self.input), output);
        };
        let len = if spec.levels[1] == Algorithm::RecursiveDoubling { output.blocks } else { 1 };
        let parts = (0..output.blocks).step_by(len as usize);
        let mut total = None;
        for first in parts.clone() {
            let own = self.input.part(first, len);
            let into = output.part(first, len);
            total = self.reduce_within(hosts, 0, own, Some(into));
        }
        if let Some(Operand { inputs, .. }) = total {
            let region = if inputs == 1 { self.input } else { output };
            let leaders = hosts.leaders(0);
            self.all_reduce_among(self.across(hosts, &leaders), Operand { region, inputs }, output);
        }
        let (host, local_rank) = hosts.locations[self.all.me as usize];
        let within = Subgroup::new(&hosts.ranks[host as usize], local_rank).node(spec.levels[0], 0);
        for first in parts {
            forward::spread(&mut self.builder, &within, output.part(first, len));
        }
    }

    fn all_reduce_among(&mut self, group: Subgroup<'_>, own: Operand, output: Region) {
        let spec = self.spec;
        let builder = &mut self.builder;
        match spec.levels[1] {
            Algorithm::RecursiveDoubling => doubling::all_reduce(builder, group, own, output),
            Algorithm::RecursiveHalving => {
                let result = output.part(group.me, 1);
                halving::reduce_scatter(builder, group, own, Some(output), result, spec.contiguous);
                halving::all_gather(builder, group, output, spec.contiguous);
            }
            algorithm => {
                for block in 0..output.blocks {
                    let own = Operand { region: own.region.part(block, 1), ..own };
                    let result = output.part(block, 1);
                    TreeReduction { builder, own, into: Some(result) }
                        .run(group, algorithm, block, spec.order);
                    let node = match algorithm {
                        Algorithm::Ring if spec.one_way => group.backward_chain(block),
                        _ => group.node(algorithm, block),
                    };
                    forward::spread(builder, &node, result);
                }
            }
        }
    }

    /// In a pairwise reduce, each owner passes its block on to the root.
    pub(super) fn reduce(&mut self) {
        let me = self.all.me;
        let root = self.spec.root;
        let is_pairwise = self.spec.levels[1] == Algorithm::Pairwise;
        for (block, owner) in (0..).zip(if is_pairwise { self.spec.owners() } else { vec![root] }) {
            let result = self.output.part(block, 1);
            let into = (me == root).then_some(result);
            match self.reduce_to(owner, self.input.part(block, 1), into) {
                Some(total) if me != root => self.builder.send(root, total.region),
                None if me == root => self.builder.receive(owner, result),
                _ => {}
            }
        }
    }

    pub(super) fn reduce_scatter(&mut self) {
        let spec = self.spec;
        let me = self.all.me;
        let result = self.own_block(self.output);
        if spec.hosts.is_some() && spec.contiguous {
            // A short call needs far fewer messages as an all-reduce.
            let whole = self.builder.scratch(self.input);
            self.all_reduce(whole);
            return self.builder.copy(whole.part(me, 1), result);
        }
        if self.uses_halving() {
            let own = input(self.input);
            let builder = &mut self.builder;
            return halving::reduce_scatter(builder, self.all, own, None, result, spec.contiguous);
        }
        if let Algorithm::Centralized | Algorithm::Tree(_) = spec.algorithm() {
            return self.reduce_scatter_on_one_tree(result);
        }
        for owner in 0..spec.ranks {
            self.reduce_to(owner, self.input.part(owner, 1), (owner == me).then_some(result));
        }
    }

    /// Each block flows to its owner along the same tree.
    fn reduce_scatter_on_one_tree(&mut self, result: Region) {
        let directions = self.spec.directions(self.all.me, 0);
        for (block, node) in (0..).zip(self.owners_trees()) {
            let incoming = |&peer: &Rank| {
                let inputs =
                    directions.iter().filter(|&&toward| toward == Some(peer)).count() as u32;
                Incoming { peer, inputs, is_partial: inputs > 1, first: false }
            };
            let children: Vec<_> = node.children.iter().map(incoming).collect();
            let own = input(self.input.part(block, 1));
            let into = node.parent.is_none().then_some(result);
            TreeReduction { builder: &mut self.builder, own, into }
                .reduce_from(&children, node.parent);
        }
    }
}
