//! Rust bindings of the gRPC contracts in `proto/`.

#[allow(missing_docs, clippy::all, reason = "generated")]
mod generated {
    tonic::include_proto!("allrail.v1");
}

pub use generated::*;

/// The contracts as an encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors"));

/// The round number in a [`Waiting`] that stands for the vote on a step.
pub const VOTE_ROUND: u32 = u32::MAX;

use allrail_types::{Error, ErrorKind};
use fault::Kind;

const KINDS: [(ErrorKind, Kind); 13] = [
    (ErrorKind::Invalid, Kind::Invalid),
    (ErrorKind::Refused, Kind::Refused),
    (ErrorKind::Timeout, Kind::Timeout),
    (ErrorKind::RankLost, Kind::RankLost),
    (ErrorKind::RankLeft, Kind::RankLeft),
    (ErrorKind::Mismatch, Kind::Mismatch),
    (ErrorKind::Aborted, Kind::Aborted),
    (ErrorKind::Limit, Kind::Limit),
    (ErrorKind::Closed, Kind::Closed),
    (ErrorKind::Protocol, Kind::Protocol),
    (ErrorKind::System, Kind::System),
    (ErrorKind::Regrouped, Kind::Regrouped),
    (ErrorKind::Storage, Kind::Storage),
];

/// A fault's message is cut here, so that it always fits a gRPC message.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

impl From<&Error> for Fault {
    fn from(error: &Error) -> Self {
        let kind =
            KINDS.iter().find(|pair| pair.0 == error.kind()).map_or(Kind::System, |pair| pair.1);
        let mut message = error.to_string();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self {
            kind: kind.into(),
            ranks: error.ranks().iter().map(|&rank| rank as u32).collect(),
            message,
        }
    }
}

impl From<&Fault> for Error {
    fn from(fault: &Fault) -> Self {
        let kind = KINDS
            .iter()
            .find(|pair| pair.1 == fault.kind())
            .map_or(ErrorKind::System, |pair| pair.0);
        Self::blaming(kind, &fault.ranks, &*fault.message)
    }
}

impl From<notice::News> for Notice {
    fn from(news: notice::News) -> Self {
        Self { news: Some(news), epoch: 0 }
    }
}

impl Outcome {
    /// The outcome of `round`, whose values are in the order of the ranks.
    pub fn new(round: u32, by_rank: impl Iterator<Item = Vec<u8>>) -> Self {
        let mut known = std::collections::HashMap::new();
        let mut values = Vec::new();
        let position = |value| {
            *known.entry(value).or_insert_with_key(|value: &Vec<u8>| {
                values.push(value.clone());
                values.len() as u32 - 1
            })
        };
        let positions = by_rank.map(position).collect();
        Self { round, values, positions }
    }

    /// The values by rank. A position that has no value ends the list.
    pub fn by_rank(&self) -> Vec<Vec<u8>> {
        self.positions
            .iter()
            .map_while(|&position| self.values.get(position as usize).cloned())
            .collect()
    }
}

impl RankReport {
    /// Records why the job has failed, and who is at fault.
    pub fn set_failure(&mut self, error: &Error) {
        Fault { message: self.failure, ranks: self.blamed, .. } = error.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_carries_equal_values_once() {
        let by_rank = [vec![7], vec![], vec![7], vec![8], vec![]];
        let outcome = Outcome::new(1, by_rank.iter().cloned());
        assert_eq!((outcome.values.len(), outcome.by_rank()), (3, by_rank.to_vec()));
    }

    #[test]
    fn errors_cross_unchanged() {
        for (kind, _) in KINDS {
            let error = Error::blaming(kind, &[1, 5], "why");
            assert_eq!(Error::from(&Fault::from(&error)), error);
        }
    }
}
