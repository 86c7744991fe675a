//! Tuning profiles: their text, and how they follow from measurements. Nothing here does I/O.

mod derive;
mod groups;
mod pairs;
mod read;
mod ring;
mod stored;
#[cfg(test)]
mod tests;
mod write;

pub use derive::ProbeResults;
pub use pairs::Sample;
pub use stored::ProfileFile;

use allrail_settings::Transport;
use allrail_types::{Error, ErrorKind, Rank, Result, mix};
use std::ops::RangeInclusive;

/// The version of the format that is written, and the newest that is read.
pub const VERSION: i64 = 1;
/// The longest text of a profile.
pub const MAX_BYTES: usize = 32 << 20;
/// The most ranks that are probed, since the pairs grow with the square of that.
pub const MAX_PROBED_RANKS: usize = 128;

/// A figure outside these ranges is a mistake, such as one in the wrong unit.
const LATENCY_US: RangeInclusive<f64> = 0.001..=1e7;
const BANDWIDTH_MBIT: RangeInclusive<f64> = 0.001..=1e7;

/// One time beats another only if it is below this fraction of it. A smaller difference is noise.
const CLEAR_RATIO: f64 = 0.8;

/// How a job is tuned. It displays as the text of its file.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// The transport that it was made for.
    pub transport: Transport,
    /// Every rank, in the order in which ring algorithms pass data on.
    pub ring: Vec<Rank>,
    /// The ranks, divided into the groups that hierarchical algorithms treat as hosts.
    pub groups: Vec<Vec<Rank>>,
    /// By rank, the names of its rails, best first.
    pub rails: Vec<Vec<String>>,
    /// The cost model within a group. `None` keeps the built-in model.
    pub within: Option<Speed>,
    /// The cost model between groups. `None` keeps the built-in model.
    pub across: Option<Speed>,
    /// The measurements behind the other fields, for information only.
    pub measurements: Vec<Measurement>,
}

/// How fast a link is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    /// The one-way time of a short message, in microseconds.
    pub latency_us: f64,
    /// Millions of bits of payload a second, in one direction.
    pub bandwidth_mbit: f64,
}

/// The speed of one rail between two ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Measurement {
    /// The two ends.
    pub ranks: [Rank; 2],
    /// The rail at each end. `None` if the pair is relayed.
    pub rails: Option<[String; 2]>,
    /// What was measured.
    pub speed: Speed,
}

impl Speed {
    /// The latency in the cost model's unit.
    pub fn latency_ns(self) -> u64 {
        ((self.latency_us * 1e3).round() as u64).max(1)
    }

    /// The bandwidth in the cost model's unit.
    pub fn transfer_ns_per_kib(self) -> u64 {
        ((8192e3 / self.bandwidth_mbit).round() as u64).max(1)
    }
}

impl Profile {
    /// By rank, the lowest rank of its group.
    pub fn labels(&self) -> Vec<Rank> {
        let mut labels = vec![0; self.ring.len()];
        for group in &self.groups {
            let lowest = group.iter().copied().min().unwrap_or(0);
            group.iter().for_each(|&rank| labels[rank as usize] = lowest);
        }
        labels
    }

    /// The positions in `names` of the rails of `rank`, best first. Each comes once.
    pub fn preference(&self, rank: usize, names: &[String]) -> Vec<usize> {
        let mut order: Vec<_> = (0..names.len()).collect();
        order.sort_by_key(|&rail| {
            let place = self.rails[rank].iter().position(|typed| is_same_rail(typed, &names[rail]));
            place.unwrap_or(usize::MAX)
        });
        order
    }

    /// A digest of the fields that have an effect. Comments, spelling and measurements may differ.
    pub fn digest(&self) -> u64 {
        let word = |hash, text: &str| text.bytes().fold(mix(hash, 256), |h, b| mix(h, b.into()));
        let ranks = self.ring.iter().copied().chain(self.labels());
        let hash = ranks.fold(word(0, &self.transport.to_string()), |h, rank| mix(h, rank.into()));
        let hash = self.rails.iter().fold(hash, |hash, rails| {
            rails.iter().fold(mix(hash, 257), |hash, name| word(hash, &canonical_name(name)))
        });
        let figures = |speed: Speed| [speed.latency_ns(), speed.transfer_ns_per_kib()];
        let models = [self.within, self.across].map(|speed| speed.map_or([0; 2], figures));
        models.into_iter().flatten().fold(hash, mix)
    }
}

/// Refuses to probe a job of too many `ranks`.
pub fn check_probed_ranks(ranks: usize) -> Result<()> {
    if ranks > MAX_PROBED_RANKS {
        let message = format!("the probe measures at most {MAX_PROBED_RANKS} ranks, not {ranks}");
        return Err(Error::new(ErrorKind::Limit, message));
    }
    Ok(())
}

/// A rail's name in lower case and without `tcp:`, since people may type `eth0` for `tcp:eth0`.
fn canonical_name(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase();
    name.strip_prefix("tcp:").unwrap_or(&name).to_owned()
}

fn is_same_rail(typed: &str, name: &str) -> bool {
    canonical_name(typed) == canonical_name(name)
}
