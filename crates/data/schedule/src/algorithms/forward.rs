//! Moves one block along a tree, without reducing it.

use super::trees::Node;
use crate::Region;
use crate::builder::Builder;
use allrail_types::Rank;

/// Copies a block from the root to every rank.
pub fn spread(builder: &mut Builder, node: &Node, block: Region) {
    if let Some(parent) = node.parent {
        builder.receive(parent, block);
    }
    node.children.iter().rev().for_each(|&child| builder.send(child, block));
}

/// Where a block comes from, or goes to, on one rank of its path.
#[derive(Clone, Copy)]
pub enum Side {
    /// The path goes on to this rank.
    Peer(Rank),
    /// The path ends here.
    End(Region),
}

/// Passes a block one step along its path. Any scratch space for it has the extent of `like`.
pub fn pass(builder: &mut Builder, from: Side, to: Side, like: Region) {
    match (from, to) {
        (Side::End(from), Side::End(into)) => builder.copy(from, into),
        (Side::End(from), Side::Peer(peer)) => builder.send(peer, from),
        (Side::Peer(peer), Side::End(into)) => builder.receive(peer, into),
        (Side::Peer(from), Side::Peer(to)) => {
            let room = builder.scratch(like);
            builder.receive(from, room);
            builder.send(to, room);
        }
    }
}
