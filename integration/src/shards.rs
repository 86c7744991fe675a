//! Offers and data for the tests of the store.

use allrail::Offer;
use std::path::Path;

/// The offer of `rank`, whose directory is in `root`.
pub fn offer(root: &Path, rank: usize, budget: u64) -> Offer {
    Offer::new(root.join(rank.to_string()), budget).model("test").format("bytes")
}

/// The bytes of a shard. They depend on `seed` and `rank`, and there are `length + rank` of them.
pub fn pattern(seed: u32, rank: usize, length: usize) -> Vec<u8> {
    let period: Vec<_> =
        (0..251).map(|index| (index * (2 * seed + 1) + rank as u32) as u8).collect();
    let mut bytes = period.repeat(length / 251 + 2);
    bytes.truncate(length + rank);
    bytes
}
