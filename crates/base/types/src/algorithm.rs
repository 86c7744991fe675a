//! The names of the algorithms.

use crate::Error;
use std::fmt;

/// The pattern in which ranks exchange data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Chosen from the call's size and the group's layout.
    Auto,
    /// Everything goes through one rank: the root, or else rank 0.
    Centralized,
    /// A tree in which each rank has this many children, at least one.
    Tree(u16),
    /// Data passes from neighbour to neighbour.
    Ring,
    /// Partners exchange all the data that they have, which doubles in each round.
    RecursiveDoubling,
    /// Partners at halving distances exchange half of what they have.
    RecursiveHalving,
    /// Every rank exchanges one block with every other.
    Pairwise,
    /// Within each host, then across hosts.
    Hierarchical,
}

impl Algorithm {
    /// Every algorithm. The tree in this list is binary.
    pub const ALL: &[Self] = &[
        Self::Auto,
        Self::Centralized,
        Self::Tree(2),
        Self::Ring,
        Self::RecursiveDoubling,
        Self::RecursiveHalving,
        Self::Pairwise,
        Self::Hierarchical,
    ];

    /// Their names, in the same order.
    pub const NAMES: [&str; 8] = [
        "auto",
        "centralized",
        "tree",
        "ring",
        "recursive-doubling",
        "recursive-halving",
        "pairwise",
        "hierarchical",
    ];

    fn index(self) -> usize {
        let same_kind =
            |other: &Self| std::mem::discriminant(other) == std::mem::discriminant(&self);
        Self::ALL.iter().position(same_kind).expect("the list is complete")
    }

    pub(crate) fn code(self) -> u32 {
        self.index() as u32 | if let Self::Tree(arity) = self { u32::from(arity) << 8 } else { 0 }
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Some(match *Self::ALL.get(code as usize & 0xff)? {
            Self::Tree(_) => Self::Tree((code >> 8) as u16),
            other => other,
        })
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tree(arity) => write!(f, "tree:{arity}"),
            _ => f.pad(Self::NAMES[self.index()]),
        }
    }
}

/// Reads what `Display` writes. A bare `tree` is binary.
impl std::str::FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, arity) =
            text.split_once(':').map_or((text, None), |(name, arity)| (name, Some(arity)));
        let name = crate::parse_name(name, &Self::NAMES).map_err(Error::invalid)?;
        match (Self::ALL[Self::NAMES.iter().position(|known| *known == name).unwrap_or(0)], arity) {
            (algorithm, None) => Ok(algorithm),
            (Self::Tree(_), Some(arity)) => match arity.trim().parse() {
                Ok(arity @ 1..) => Ok(Self::Tree(arity)),
                _ => Err(Error::invalid("a tree's arity is between 1 and 65535")),
            },
            _ => Err(Error::invalid("only a tree has an arity")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_codes_round_trip() {
        for &algorithm in Algorithm::ALL.iter().chain(&[Algorithm::Tree(300)]) {
            assert_eq!(algorithm.to_string().to_uppercase().parse(), Ok(algorithm));
            assert_eq!(Algorithm::from_code(algorithm.code()), Some(algorithm));
        }
        assert!("tree:0".parse::<Algorithm>().unwrap_err().to_string().contains("arity"));
    }
}
