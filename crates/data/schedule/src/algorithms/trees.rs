//! The trees along which blocks travel.
//!
//! Most algorithms differ only in their tree. A ring, for example, reduces each block along a chain that
//! ends at the block's owner. The result then goes back along that chain, or onward round the ring.

use super::Subgroup;
use crate::builder::Incoming;
use crate::{Hosts, ScheduleSpec};
use allrail_types::{Algorithm, Rank};
use std::ops::Range;

/// One rank's neighbours in a tree.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub parent: Option<Rank>,
    /// Smallest subtree first, which is the order in which their reductions are ready.
    pub children: Vec<Rank>,
}

impl Node {
    /// The same neighbours with the root moved: to beyond `toward`, or to this rank if that is `None`.
    pub fn rerooted(&self, toward: Option<Rank>) -> Self {
        let neighbours = self.children.iter().copied().chain(self.parent);
        Self { parent: toward, children: neighbours.filter(|&rank| Some(rank) != toward).collect() }
    }
}

impl Subgroup<'_> {
    /// This member's neighbours in the tree of `algorithm` that is rooted at member `root`.
    pub fn node(self, algorithm: Algorithm, root: u32) -> Node {
        node(algorithm, self.len(), root, self.me, |index| self.rank(index))
    }

    /// For a reduction along that tree: what this member's children send it, and its parent.
    pub fn branches(self, algorithm: Algorithm, root: u32) -> (Vec<Incoming>, Option<Rank>) {
        let size = self.len();
        let node = node(algorithm, size, root, self.me, |index| index);
        let incoming = |child: u32| {
            let positions = subtree(algorithm, size, (child + size - root) % size);
            self.incoming(
                child,
                positions.into_iter().flatten().map(|at| (at + root) % size),
                false,
            )
        };
        (node.children.into_iter().map(incoming).collect(), node.parent.map(|at| self.rank(at)))
    }

    /// Like [`branches`](Self::branches), for a binomial tree that follows the balanced tree. Each
    /// subtree is reduced on its first member, or on `root` if it contains that.
    pub fn balanced_branches(self, root: u32) -> (Vec<Incoming>, Option<Rank>) {
        let holder = |member: u32, stride: u32| match member % stride {
            first if first == root % stride => root,
            first => first,
        };
        let mut children = Vec::new();
        for stride in self.strides() {
            if holder(self.me, stride) != self.me {
                return (children, Some(self.rank(holder(self.me, stride))));
            }
            if (self.me ^ stride) % (2 * stride) < self.len() {
                children.push(self.sibling(holder(self.me ^ stride, 2 * stride), stride));
            }
        }
        (children, None)
    }

    /// This member's neighbours in the chain from `root` that runs round the ring the other way.
    pub fn backward_chain(self, root: u32) -> Node {
        let mirror = |index| (self.len() - index) % self.len();
        node(Algorithm::Ring, self.len(), mirror(root), mirror(self.me), |index| {
            self.rank(mirror(index))
        })
    }
}

/// The most children that a member has, or `None` for a binomial tree.
fn arity(algorithm: Algorithm, size: u32) -> Option<u32> {
    match algorithm {
        Algorithm::Ring => Some(1),
        Algorithm::Tree(arity) => Some(arity.into()),
        Algorithm::RecursiveDoubling | Algorithm::RecursiveHalving => None,
        _ => Some(size),
    }
}

/// The positions in the subtree at `place`, which is not the root. Positions are counted from the root.
fn subtree(algorithm: Algorithm, size: u32, place: u32) -> Vec<Range<u32>> {
    let end = match arity(algorithm, size) {
        None => size.min(place + (1 << place.trailing_zeros())),
        Some(1) => size,
        Some(arity) => {
            let child = |place: u32| size.min(place.saturating_mul(arity).saturating_add(1));
            let below = |level: &Range<u32>| Some(child(level.start)..child(level.end));
            let levels = std::iter::successors(Some(place..place + 1), below);
            return levels.take_while(|level| !level.is_empty()).collect();
        }
    };
    Vec::from_iter(Some(place..end))
}

fn node(algorithm: Algorithm, size: u32, root: u32, me: u32, rank: impl Fn(u32) -> Rank) -> Node {
    let place = (me + size - root) % size;
    let rank = |place: u32| rank((place + root) % size);
    let Some(arity) = arity(algorithm, size) else {
        let steps = (0..place.trailing_zeros()).map(|bit| place + (1 << bit));
        return Node {
            parent: (place > 0).then(|| rank(place & (place - 1))),
            children: steps.take_while(|&child| child < size).map(rank).collect(),
        };
    };
    let first = place * arity + 1;
    Node {
        parent: (place > 0).then(|| rank((place - 1) / arity)),
        children: (first..size.min(first + arity)).rev().map(rank).collect(),
    }
}

impl ScheduleSpec {
    /// The neighbours of `rank` in the tree that is rooted at `root`.
    pub(crate) fn node(&self, rank: Rank, root: Rank) -> Node {
        if let Some(Hosts { ring, positions, .. }) = self.ring.as_deref() {
            return Subgroup::new(ring, positions[rank as usize])
                .node(Algorithm::Ring, positions[root as usize]);
        }
        let Some(Hosts { ranks, locations, .. }) = self.hosts.as_deref() else {
            return node(self.levels[0], self.ranks, root, rank, |rank| rank);
        };
        let (host, local_rank) = locations[rank as usize];
        let (root_host, root_index) = locations[root as usize];
        // Each host's leader has the root's local rank, so different roots use different leaders.
        let leader_index = |host: u32| root_index % ranks[host as usize].len() as u32;
        let mut within = Subgroup::new(&ranks[host as usize], local_rank)
            .node(self.levels[0], leader_index(host));
        if within.parent.is_none() {
            let leader = |host: u32| ranks[host as usize][leader_index(host) as usize];
            let across = node(self.levels[1], ranks.len() as u32, root_host, host, leader);
            within.parent = across.parent;
            within.children.extend(across.children);
        }
        within
    }

    /// For every rank, the neighbour of `rank` that leads to it in the tree rooted at `root`.
    pub(crate) fn directions(&self, rank: Rank, root: Rank) -> Vec<Option<Rank>> {
        let node = self.node(rank, root);
        let mut toward = vec![node.parent; self.ranks as usize];
        toward[rank as usize] = None;
        for child in node.children {
            let mut below = vec![child];
            while let Some(next) = below.pop() {
                toward[next as usize] = Some(child);
                below.extend(self.node(next, root).children);
            }
        }
        toward
    }
}
