//! Decides which member to drop when a member reports a fault.

use super::ElasticState;
use allrail_proto::Trouble;
use allrail_types::{Error, ErrorKind, Member, stretch};
use std::time::Duration;

/// A member that is heard this long after it was reported lost counts as alive.
const PROOF_OF_LIFE: Duration = Duration::from_secs(1);

/// A report that one member cannot reach another, which still has its seat.
pub(super) struct UnreachablePair {
    /// The seats of the reporter and of the suspect.
    pub parties: [Member; 2],
    error: Error,
    since: Duration,
    /// Whether the only evidence is silence.
    is_silence: bool,
}

impl ElasticState {
    pub(super) fn trouble(&mut self, seat: Member, Trouble { epoch, fault, is_silence }: Trouble) {
        let error = Error::from(&fault.unwrap_or_default());
        let was_there = |seat: &Member| {
            self.tenants.get(seat).is_some_and(|tenant| (1..=epoch).contains(&tenant.since))
        };
        let blamed: Vec<_> =
            error.ranks().iter().map(|&seat| seat as Member).filter(was_there).collect();
        match (error.kind(), &blamed[..]) {
            (ErrorKind::System, _) => {
                self.drop_members(&Error::blaming(ErrorKind::System, &[seat], error.to_string()))
            }
            _ if self.ledger.end.is_some() || self.tenants[&seat].since == 0 => {}
            (ErrorKind::RankLost, &[accused]) => {
                if self.unreachable_pairs.iter().all(|pair| pair.parties != [seat, accused]) {
                    self.unreachable_pairs.push(UnreachablePair {
                        parties: [seat, accused],
                        error,
                        since: self.now,
                        is_silence,
                    });
                }
                self.settle_unreachable_pairs();
            }
            _ if epoch != self.ledger.epoch => {}
            (_, []) => self.regroup(Some(&error)),
            (kind, _) => self.drop_members(&Error::blaming(kind, &blamed, error.to_string())),
        }
    }

    /// Drops the member at fault for the first report that can be decided. A report based on
    /// silence is discarded if the job needs that member. The reporter repeats it while the silence
    /// lasts.
    pub(super) fn settle_unreachable_pairs(&mut self) {
        let verdicts = self.unreachable_pairs.iter().map(|pair| self.judge(pair));
        let Some((index, (culprit, error))) =
            verdicts.enumerate().find_map(|(index, verdict)| Some((index, verdict?)))
        else {
            return;
        };
        if self.unreachable_pairs.remove(index).is_silence && !self.is_spare(culprit) {
            return;
        }
        self.drop_members(&error);
    }

    /// The member at fault, or `None` if that is not known yet.
    ///
    /// A suspect with no stream is at fault at once. If both are alive, the one in more unreachable
    /// pairs is at fault, so that a member with a dead cable cannot get the others dropped one by
    /// one.
    fn judge(&self, pair: &UnreachablePair) -> Option<(Member, Error)> {
        let UnreachablePair { parties: [accuser, accused], error, since, .. } = pair;
        let count = |seat| {
            self.unreachable_pairs.iter().filter(|pair| pair.parties.contains(&seat)).count()
        };
        let tenant = &self.tenants[accused];
        let is_alive =
            tenant.liveness.heard >= *since + stretch(PROOF_OF_LIFE, tenant.liveness.round_trip);
        if is_alive && tenant.session.is_some() && count(*accuser) > count(*accused) {
            let how = format_args!("it cannot reach several others, as in: {error}");
            return Some((*accuser, Error::lost(*accuser, how)));
        }
        (is_alive || tenant.session.is_none()).then(|| (*accused, error.clone()))
    }

    pub(super) fn violation(&mut self, seat: Member, what: &str) {
        let message = format!("rank {seat} broke the protocol: {what}");
        self.drop_members(&Error::blaming(ErrorKind::Protocol, &[seat], message));
    }
}
