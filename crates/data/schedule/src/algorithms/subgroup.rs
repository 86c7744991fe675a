//! The ranks that run one level of an algorithm.

use crate::builder::Incoming;
use allrail_types::Rank;

/// Some of a group's ranks. `me` is the index among them of the rank whose schedule is being written.
#[derive(Clone, Copy)]
pub struct Subgroup<'a> {
    pub ranks: &'a [Rank],
    pub me: u32,
    /// If each member represents a host, the ranks of each host.
    pub hosts: Option<&'a [Vec<Rank>]>,
}

impl<'a> Subgroup<'a> {
    /// A subgroup whose members represent only themselves.
    pub fn new(ranks: &'a [Rank], me: u32) -> Self {
        Self { ranks, me, hosts: None }
    }

    pub fn len(self) -> u32 {
        self.ranks.len() as u32
    }

    pub fn rank(self, index: u32) -> Rank {
        self.ranks[index as usize]
    }

    /// The members in a subtree of the balanced tree: `member`, and those a multiple of `stride` away.
    pub fn leaves(self, member: u32, stride: u32) -> impl Iterator<Item = u32> {
        (member % stride..self.len()).step_by(stride as usize)
    }

    /// Describes the partial result over `members` that member `sender` sends.
    pub fn incoming(
        self,
        sender: u32,
        members: impl IntoIterator<Item = u32>,
        first: bool,
    ) -> Incoming {
        let mut count = 0;
        let mut inputs = 0;
        for member in members {
            count += 1;
            inputs += self.hosts.map_or(1, |hosts| hosts[member as usize].len() as u32);
        }
        Incoming { peer: self.rank(sender), inputs, is_partial: count > 1, first }
    }

    /// Describes the other half of this member's subtree of the balanced tree, which member `sender` sends.
    pub fn sibling(self, sender: u32, stride: u32) -> Incoming {
        self.incoming(sender, self.leaves(self.me ^ stride, 2 * stride), self.me & stride != 0)
    }

    /// The distances between partners in the balanced tree, from its leaves to its root.
    pub fn strides(self) -> impl Iterator<Item = u32> {
        (0..self.len().next_power_of_two().ilog2()).rev().map(|level| 1 << level)
    }
}
