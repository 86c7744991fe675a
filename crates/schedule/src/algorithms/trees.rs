//! The trees along which blocks travel.
//!
//! Most algorithms differ only in these. A ring, for one, reduces each block along a chain that
//! ends at the block's owner, and spreads it back along the same chain, or on round the ring.

use super::Team;
use crate::{Hosts, Recipe};
use allrail_types::{Algorithm, Rank};

/// One rank's neighbours in a tree.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub parent: Option<Rank>,
    /// Smallest subtree first, which is the order in which their reductions are ready.
    pub children: Vec<Rank>,
}

impl Node {
    /// The same neighbours when the root is moved to somewhere past `toward`, or to this rank.
    pub fn rerooted(&self, toward: Option<Rank>) -> Self {
        let neighbours = self.children.iter().copied().chain(self.parent);
        Self { parent: toward, children: neighbours.filter(|&rank| Some(rank) != toward).collect() }
    }
}

impl Team<'_> {
    /// This member's place in the tree of `algorithm` that is rooted at member `root`.
    pub fn node(self, algorithm: Algorithm, root: u32) -> Node {
        node(algorithm, self.len(), root, self.me, |index| self.rank(index))
    }

    /// Its place in the chain from `root` that runs round the ring the other way.
    pub fn backward_chain(self, root: u32) -> Node {
        let mirror = |index| (self.len() - index) % self.len();
        node(Algorithm::Ring, self.len(), mirror(root), mirror(self.me), |index| {
            self.rank(mirror(index))
        })
    }
}

fn node(algorithm: Algorithm, size: u32, root: u32, me: u32, rank: impl Fn(u32) -> Rank) -> Node {
    let place = (me + size - root) % size;
    let rank = |place: u32| rank((place + root) % size);
    let arity = match algorithm {
        Algorithm::Ring => 1,
        Algorithm::Tree(arity) => u32::from(arity),
        Algorithm::RecursiveDoubling | Algorithm::RecursiveHalving => {
            let steps = (0..place.trailing_zeros()).map(|bit| place + (1 << bit));
            return Node {
                parent: (place > 0).then(|| rank(place & (place - 1))),
                children: steps.take_while(|&child| child < size).map(rank).collect(),
            };
        }
        _ => size,
    };
    let first = place * arity + 1;
    Node {
        parent: (place > 0).then(|| rank((place - 1) / arity)),
        children: (first..size.min(first + arity)).rev().map(rank).collect(),
    }
}

impl Recipe {
    /// The place of `rank` in the tree that is rooted at `root`.
    pub(crate) fn node(&self, rank: Rank, root: Rank) -> Node {
        if let Some(Hosts { ring, places, .. }) = self.ring.as_deref() {
            return Team { ranks: ring, me: places[rank as usize] }
                .node(Algorithm::Ring, places[root as usize]);
        }
        let Some(Hosts { ranks, seats, .. }) = self.hosts.as_deref() else {
            return node(self.levels[0], self.ranks, root, rank, |rank| rank);
        };
        let ((host, seat), (root_host, root_seat)) = (seats[rank as usize], seats[root as usize]);
        // The rank in the root's seat leads each host, so different roots use different leaders.
        let leader_seat = |host: u32| root_seat % ranks[host as usize].len() as u32;
        let mut within =
            Team { ranks: &ranks[host as usize], me: seat }.node(self.levels[0], leader_seat(host));
        if within.parent.is_none() {
            let leader = |host: u32| ranks[host as usize][leader_seat(host) as usize];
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
