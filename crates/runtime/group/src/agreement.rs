//! Small agreements between ranks, which need no links.

use crate::Actors;
use allrail_barrier::BarrierCall;
use allrail_settings::check_timeout;
use allrail_types::{Error, ErrorKind, Member, Result};
use sha2::{Digest, Sha256};
use std::time::Duration;

/// How an error describes each kind of agreement. The index is the first byte of a rank's value.
const KINDS: [&str; 5] = [
    "made a named barrier",
    "exchanged a record",
    "required equality",
    "sought a minimum",
    "voted",
];
/// An error shows this much of a value.
const SHOWN_BYTES: usize = 80;

/// An agreement on small values, which needs no links. Every rank of the group must begin it with
/// the same name, and then call the same method.
///
/// The method returns once all ranks have called it, with the same outcome on all. Each rank's
/// value may have at most 64 KiB.
///
/// A timeout names the ranks that are missing. It does not withdraw this rank's value, so the
/// agreement may still complete for the others. To learn its outcome, make it again with the same
/// value.
#[must_use = "nothing happens until one of its methods is called"]
pub struct Agreement {
    actors: Actors,
    barrier_call: BarrierCall,
}

/// The outcome of a [`vote`](Agreement::vote).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the vote may not have passed"]
pub struct Vote(Vec<(usize, String)>);

impl Vote {
    /// Whether no rank objected.
    pub fn passed(&self) -> bool {
        self.0.is_empty()
    }

    /// Each rank of the group that objected, with its reason.
    pub fn objections(&self) -> &[(usize, String)] {
        &self.0
    }
}

impl Agreement {
    #[doc(hidden)]
    pub fn new(actors: Actors, barrier_call: BarrierCall) -> Self {
        Self { actors, barrier_call }
    }

    /// Uses this `timeout` instead of the timeout of calls.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.barrier_call.timeout = Some(timeout);
        self
    }

    /// Gives `record` to all ranks, and returns every rank's record, in rank order.
    pub fn exchange(self, record: impl AsRef<[u8]>) -> Result<Vec<Vec<u8>>> {
        self.gather(1, record.as_ref())
    }

    /// Checks that all ranks give the same `value`. If not, fails with
    /// [`Mismatch`](ErrorKind::Mismatch), and names the ranks that differ.
    pub fn require_equal(self, value: impl AsRef<[u8]>) -> Result<()> {
        let all = self.gather(2, value.as_ref())?;
        self.compare(all.iter().map(|value| format!("gave {}", show(value))))
    }

    /// Returns the element-wise minimum of all ranks' `capacities`. A capacity of zero is an error.
    pub fn minimum(self, capacities: &[u64]) -> Result<Vec<u64>> {
        let own: Vec<_> = capacities.iter().flat_map(|capacity| capacity.to_le_bytes()).collect();
        let read = |bytes: &Vec<u8>| {
            Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes))
        };
        let all: Vec<_> = self.gather(3, &own)?.iter().map(read).collect();
        self.compare(all.iter().map(|own| format!("gave {} capacities", own.len())))?;
        let least = |index: usize| {
            let mut zeros = Vec::from_iter(
                self.members(&all).filter(|(_, own)| own[index] == 0).map(|(member, _)| member),
            );
            zeros.sort_unstable();
            all.iter().map(|own| own[index]).min().filter(|&least| least > 0).ok_or_else(|| {
                let message = format!(
                    "{}: capacity {index} is zero on {}",
                    self.title(),
                    self.actors.data_plane.names.many(&zeros)
                );
                Error::blaming(ErrorKind::Invalid, &zeros, message)
            })
        };
        (0..capacities.len()).map(least).collect()
    }

    /// Votes. `None` approves, and `Some(reason)` objects. The vote passes only if no rank objects.
    pub fn vote(self, objection: Option<&str>) -> Result<Vote> {
        let own = objection.map(|reason| format!("!{reason}")).unwrap_or_default();
        let objection = |(rank, vote): (_, Vec<u8>)| {
            Some((rank, String::from_utf8_lossy(vote.get(1..)?).into()))
        };
        Ok(Vote(
            self.gather(4, own.as_bytes())?.into_iter().enumerate().filter_map(objection).collect(),
        ))
    }

    /// Returns every rank's value, after checking that all made the same `kind` of agreement.
    fn gather(&self, kind: u8, value: &[u8]) -> Result<Vec<Vec<u8>>> {
        let timeout =
            self.barrier_call.timeout.map(|time| check_timeout("the timeout", time)).transpose()?;
        let barrier_call =
            BarrierCall { value: [&[kind], value].concat(), timeout, ..self.barrier_call.clone() };
        self.actors.data_plane.check_epoch(barrier_call.epoch)?;
        let mut all = self.actors.pass_barrier(barrier_call)?;
        let kind = |value: &Vec<u8>| KINDS.get(value.first().map_or(0, |&kind| kind.into()));
        self.compare(
            all.iter().map(|value| kind(value).unwrap_or(&"did something else").to_string()),
        )?;
        all.iter_mut().for_each(|value| _ = value.remove(0));
        Ok(all)
    }

    fn members<T>(
        &self,
        by_rank: impl IntoIterator<Item = T>,
    ) -> impl Iterator<Item = (Member, T)> {
        self.barrier_call.members.iter().copied().zip(by_rank)
    }

    fn compare(&self, phrases: impl Iterator<Item = String>) -> Result<()> {
        let mut said: Vec<_> = self.members(phrases).collect();
        said.sort_unstable();
        self.actors
            .data_plane
            .names
            .differences(said.iter().map(|(member, phrase)| (*member, phrase.as_str())))
            .map_or(Ok(()), |(odd, text)| {
                Err(Error::blaming(ErrorKind::Mismatch, &odd, format!("{}: {text}", self.title())))
            })
    }

    fn title(&self) -> String {
        format!("agreement {:?} of group {}", self.barrier_call.name, self.barrier_call.group)
    }
}

impl std::fmt::Debug for Agreement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.title())
    }
}

/// Shows a value in an error. A long one is cut short and given a hash, so that different values
/// never look alike.
fn show(value: &[u8]) -> String {
    let start = value[..value.len().min(SHOWN_BYTES)].escape_ascii();
    if value.len() <= SHOWN_BYTES {
        return format!("\"{start}\"");
    }
    let hash: String =
        Sha256::digest(value)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("\"{start}\"... ({} bytes with hash {hash})", value.len())
}
