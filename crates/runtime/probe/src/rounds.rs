//! A round-robin tournament: every two ranks meet once, and nobody has two partners in a round.

/// How many rounds `size` ranks need.
pub fn count(size: usize) -> usize {
    size.next_multiple_of(2) - 1
}

/// Whom `rank` meets in `round`. If the size is odd, one sits each round out.
pub fn partner(rank: usize, size: usize, round: usize) -> Option<usize> {
    // All ranks but the last pair off around a circle. The one that is left over meets the last.
    let last = count(size);
    let partner = match rank {
        _ if rank == last => round,
        _ if rank == round => last,
        _ => (2 * round + last - rank) % last,
    };
    (partner < size).then_some(partner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_two_ranks_meet_once() {
        for (size, rank) in (1..20).flat_map(|size| (0..size).map(move |rank| (size, rank))) {
            let mut met = vec![rank];
            for round in 0..count(size) {
                let peer = partner(rank, size, round);
                assert!(peer.is_none_or(|peer| partner(peer, size, round) == Some(rank)));
                met.extend(peer);
            }
            met.sort_unstable();
            assert_eq!(met, Vec::from_iter(0..size));
        }
    }
}
