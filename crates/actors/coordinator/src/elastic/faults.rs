//! Decides which member to drop when a member reports a fault.

use super::{ElasticState, UnreachablePair};
use allrail_proto::Trouble;
use allrail_types::{Error, ErrorKind, Member, stretch};
use std::time::Duration;

/// A member that is heard this long after it was reported lost counts as alive.
const ALIVE_AFTER: Duration = Duration::from_secs(1);

impl ElasticState {
    pub(super) fn handle_fault_report(
        &mut self,
        seat: Member,
        Trouble { epoch, fault, is_silence }: Trouble,
    ) {
        let error = Error::from(&fault.unwrap_or_default());
        let was_there = |seat: &Member| {
            self.occupants.get(seat).is_some_and(|occupant| (1..=epoch).contains(&occupant.since))
        };
        let blamed: Vec<_> =
            error.ranks().iter().map(|&seat| seat as Member).filter(was_there).collect();
        match (error.kind(), &blamed[..]) {
            (ErrorKind::System, _) => {
                self.drop_members(&Error::blaming(ErrorKind::System, &[seat], error.to_string()))
            }
            _ if self.durable.end.is_some() || self.occupants[&seat].since == 0 => {}
            (ErrorKind::RankLost, &[suspect]) => {
                let seats = [seat, suspect];
                match self.unreachable_pairs.iter_mut().find(|pair| pair.seats == seats) {
                    // Only silence is reported again, so other evidence must not be discarded with it.
                    Some(pair) => pair.is_silence &= is_silence,
                    None => {
                        let pair = UnreachablePair { seats, error, since: self.now, is_silence };
                        self.unreachable_pairs.push(pair);
                    }
                }
                self.resolve_unreachable_pairs();
            }
            _ if epoch != self.durable.epoch => {}
            (_, []) => self.regroup(Some(&error)),
            (kind, _) => self.drop_members(&Error::blaming(kind, &blamed, error.to_string())),
        }
    }

    /// Drops the member at fault for the first report that can be decided. A report based on
    /// silence is discarded if the job needs that member. It is repeated while the silence lasts.
    pub(super) fn resolve_unreachable_pairs(&mut self) {
        let culprits = self.unreachable_pairs.iter().map(|pair| self.find_culprit(pair));
        let Some((index, (culprit, error))) =
            culprits.enumerate().find_map(|(index, culprit)| Some((index, culprit?)))
        else {
            return;
        };
        if self.unreachable_pairs.remove(index).is_silence && !self.can_drop(culprit) {
            return;
        }
        self.drop_members(&error);
    }

    /// The member at fault, or `None` if that is not known yet.
    ///
    /// A suspect with no stream is at fault at once. If both are alive, the one in more unreachable
    /// pairs is at fault, so a member with a dead cable cannot get the others dropped one by one.
    fn find_culprit(&self, pair: &UnreachablePair) -> Option<(Member, Error)> {
        let UnreachablePair { seats: [reporter, suspect], error, since, .. } = pair;
        let count =
            |seat| self.unreachable_pairs.iter().filter(|pair| pair.seats.contains(&seat)).count();
        let occupant = &self.occupants[suspect];
        let is_alive =
            occupant.liveness.heard >= *since + stretch(ALIVE_AFTER, occupant.liveness.round_trip);
        if is_alive && occupant.session.is_some() && count(*reporter) > count(*suspect) {
            let how = format_args!("it cannot reach several others, as in: {error}");
            return Some((*reporter, self.names(&[*reporter]).lost(*reporter, how)));
        }
        (is_alive || occupant.session.is_none()).then(|| (*suspect, error.clone()))
    }

    pub(super) fn violation(&mut self, seat: Member, what: &str) {
        self.drop_members(&self.names(&[seat]).violation(seat, what));
    }
}
