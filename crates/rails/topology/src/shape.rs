//! How the hosts are cabled.

use crate::graph::Graph;
use allrail_types::{Error, ErrorKind, Member, MemberNames, Result};

/// How the hosts are cabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Each to every other.
    Mesh,
    /// Each to two others, in one loop.
    Ring,
    /// In one line.
    Chain,
    /// In any other way.
    Irregular,
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Mesh => "mesh",
            Self::Ring => "ring",
            Self::Chain => "chain",
            Self::Irregular => "partial mesh",
        })
    }
}

/// The shape of a connected graph.
fn detect(hosts: &Graph) -> Shape {
    let degrees = || hosts.0.iter().map(Vec::len);
    match (degrees().min(), degrees().max()) {
        _ if hosts.non_edges().next().is_none() => Shape::Mesh,
        (Some(2), Some(2)) => Shape::Ring,
        (Some(1), Some(2)) => Shape::Chain,
        _ => Shape::Irregular,
    }
}

/// The shape of connected `hosts`, and their order in a ring. `firsts` has each host's first rank.
pub(crate) fn resolve(
    hosts: &Graph,
    declared: Option<Shape>,
    firsts: &[Member],
    names: &MemberNames,
) -> Result<(Shape, Vec<u32>)> {
    let found = detect(hosts);
    let in_order = || (0..hosts.len()).collect();
    let order = match declared {
        None if found == Shape::Mesh && hosts.edges().all(|edge| edge.2 == hosts.0[0][0].1) => {
            Some(in_order())
        }
        None => hosts.tour(true).or_else(|| hosts.tour(false)).or_else(|| Some(in_order())),
        Some(Shape::Mesh) => (found == Shape::Mesh).then(in_order),
        Some(shape) => hosts.tour(shape == Shape::Ring),
    };
    let shape = declared.unwrap_or(found);
    order.map(|order| (shape, order)).ok_or_else(|| {
        let ends: Vec<_> =
            (0..hosts.len()).filter(|&host| hosts.0[host as usize].len() == 1).collect();
        let (a, b) = match ends[..] {
            [a, b, ..] if shape == Shape::Ring => (a, b),
            _ => hosts.non_edges().next().unwrap_or_default(),
        };
        let a = firsts[a as usize];
        let b = firsts[b as usize];
        let message = format!(
            "ALLRAIL_SHAPE is {shape}, but the hosts form a {found}: no rail joins {}",
            names.many(&[a, b])
        );
        Error::blaming(ErrorKind::Mismatch, &[a, b], message)
    })
}
