//! Which of a group's ranks are on the same host, and in which order they make a ring.

use allrail_types::Rank;
use rustc_hash::FxHashMap;

/// Where one member is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Any label that is the same for the members of one host.
    pub host: u32,
    /// The member's position in the job's ring.
    pub place: u32,
}

/// A group's ranks by host. Here a host is a set of ranks that share memory, or that a profile
/// groups.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hosts {
    /// Each host's ranks. The hosts and their ranks are both in ring order.
    pub(crate) ranks: Vec<Vec<Rank>>,
    /// Each rank's host, and its local rank: its index among that host's ranks.
    pub(crate) locations: Vec<(u32, u32)>,
    /// The ranks in ring order, and each rank's position in that order.
    pub(crate) ring: Vec<Rank>,
    pub(crate) positions: Vec<u32>,
}

impl Hosts {
    /// Takes any label for the host of each rank in turn. The ring is in rank order.
    pub fn new(labels: impl IntoIterator<Item = u32>) -> Self {
        Self::positioned((0..).zip(labels).map(|(place, host)| Position { host, place }))
    }

    /// Takes the position of each rank in turn.
    pub fn positioned(given: impl IntoIterator<Item = Position>) -> Self {
        let given: Vec<_> = given.into_iter().collect();
        let mut ring: Vec<Rank> = (0..given.len() as Rank).collect();
        ring.sort_by_key(|&rank| given[rank as usize].place);
        let mut numbers = FxHashMap::default();
        let mut ranks = Vec::<Vec<Rank>>::new();
        let mut locations = vec![(0, 0); ring.len()];
        let mut positions = vec![0; ring.len()];
        for (place, &rank) in (0..).zip(&ring) {
            let host = *numbers.entry(given[rank as usize].host).or_insert_with(|| {
                ranks.push(Vec::new());
                ranks.len() - 1
            });
            locations[rank as usize] = (host as u32, ranks[host].len() as u32);
            positions[rank as usize] = place;
            ranks[host].push(rank);
        }
        Self { ranks, locations, ring, positions }
    }

    /// How many hosts there are.
    pub fn count(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// The same hosts, with a ring in rank order.
    pub(crate) fn in_rank_order(&self) -> Self {
        Self::new(self.locations.iter().map(|&(host, _)| host))
    }

    /// Each host's rank with this local rank. On a host with fewer ranks, the index wraps round.
    pub(crate) fn leaders(&self, local_rank: u32) -> Vec<Rank> {
        self.ranks.iter().map(|ranks| ranks[local_rank as usize % ranks.len()]).collect()
    }

    /// Whether all hosts have the same number of ranks.
    pub(crate) fn is_even(&self) -> bool {
        self.count() * self.widest() == self.size()
    }

    pub(crate) fn size(&self) -> u32 {
        self.locations.len() as u32
    }

    /// The most ranks on one host.
    pub(crate) fn widest(&self) -> u32 {
        self.ranks.iter().map(Vec::len).max().unwrap_or(0) as u32
    }
}
