//! Reduces one block towards the root of a tree.

use super::Subgroup;
use crate::builder::{Builder, Incoming, Operand};
use crate::spec::is_star;
use crate::{Order, Region, Space};
use allrail_types::{Algorithm, Rank};

/// One rank's part in reducing a block.
pub struct TreeReduction<'a> {
    pub builder: &'a mut Builder,
    /// This rank's contribution.
    pub own: Operand,
    /// Where the root's result goes. Other ranks may use it as working space. `None` means scratch space.
    pub into: Option<Region>,
}

/// A subtree of a star's balanced tree.
enum Subtree {
    Here(Operand),
    /// A leaf that has yet to be received.
    Remote(Incoming),
}

impl TreeReduction<'_> {
    /// Reduces within `group` towards member `root`, which gets the result.
    pub fn run(
        self,
        group: Subgroup<'_>,
        algorithm: Algorithm,
        root: u32,
        order: Order,
    ) -> Option<Operand> {
        if group.len() == 1 {
            return Some(self.own);
        }
        if order == Order::Any || !is_star(algorithm) {
            let (children, parent) = match order {
                Order::Balanced => group.balanced_branches(root),
                _ => group.branches(algorithm, root),
            };
            return self.reduce_from(&children, parent);
        }
        if group.me != root {
            return self.reduce_from(&[], Some(group.rank(root)));
        }
        Some(self.at_centre(group, order))
    }

    /// Reduces `own` with one child after another. Sends the result to `parent`, or returns it if
    /// there is none.
    pub fn reduce_from(mut self, children: &[Incoming], parent: Option<Rank>) -> Option<Operand> {
        let mut total = self.own;
        let mut spare = self.into;
        for (count, &child) in (1..).zip(children) {
            let into = if parent.is_none() && count == children.len() {
                self.result(spare)
            } else {
                *spare.insert(self.builder.partial(total.region, spare))
            };
            total = self.builder.combine(total, child, into);
        }
        let Some(parent) = parent else { return Some(total) };
        self.builder.send(parent, total.region);
        None
    }

    /// Where the root's result goes: `into`, or else `spare` unless that is wide, or else new
    /// scratch space.
    fn result(&mut self, spare: Option<Region>) -> Region {
        let spare = spare.filter(|spare| !spare.is_wide());
        self.into.or(spare).unwrap_or_else(|| self.builder.scratch(self.own.region))
    }

    fn receive_operand(&mut self, incoming: Incoming) -> Operand {
        let region = self.builder.scratch(self.own.region);
        self.builder.receive(incoming.peer, region);
        Operand { region, inputs: incoming.inputs }
    }

    /// The steps of a star's centre, which does the whole reduction.
    fn at_centre(mut self, group: Subgroup<'_>, order: Order) -> Operand {
        // Whole blocks of wide partial results would cost more than keeping every operand.
        let has_wide_partials = self.builder.widens && group.len() > 2;
        if order == Order::Balanced && !has_wide_partials {
            return self.merge(group, 0, 1);
        }
        let source = |member| match member == group.me {
            true => self.own,
            false => self.receive_operand(group.incoming(member, [member], false)),
        };
        let sources: Vec<_> = (0..group.len()).map(source).collect();
        let into = self.result(None);
        match order {
            Order::Balanced => self.builder.reduce_tree(&sources, into),
            _ => self.builder.reduce(&sources, into),
        }
    }

    /// The subtree of the members that are a multiple of `stride` after `first`.
    fn subtree(&mut self, group: Subgroup<'_>, first: u32, stride: u32) -> Subtree {
        if first + stride < group.len() {
            Subtree::Here(self.merge(group, first, stride))
        } else if first == group.me {
            Subtree::Here(self.own)
        } else {
            Subtree::Remote(group.incoming(first, [first], false))
        }
    }

    /// Like [`subtree`](Self::subtree), for a subtree that has two halves.
    fn merge(&mut self, group: Subgroup<'_>, first: u32, stride: u32) -> Operand {
        let halves = [first, first + stride].map(|first| self.subtree(group, first, 2 * stride));
        let (left, right) = match halves {
            [Subtree::Here(left), right] => (left, right),
            [Subtree::Remote(left), Subtree::Here(right)] => {
                (right, Subtree::Remote(Incoming { first: true, ..left }))
            }
            [Subtree::Remote(left), right] => (self.receive_operand(left), right),
        };
        // `into` may still hold this rank's contribution, so only a step that includes that may
        // overwrite it.
        let own_path = self.into.filter(|_| group.me % stride == first);
        let spare = Some(left.region).filter(|region| region.space == Space::Scratch).or(own_path);
        let into = match stride {
            1 => self.result(spare),
            _ => self.builder.partial(left.region, spare),
        };
        match right {
            Subtree::Here(right) => self.builder.reduce(&[left, right], into),
            Subtree::Remote(incoming) => self.builder.combine(left, incoming, into),
        }
    }
}
