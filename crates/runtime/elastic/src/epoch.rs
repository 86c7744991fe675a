//! Enters an epoch: connects its members, and decides where their state comes from.

use crate::handover::Kind;
use crate::transfer::Transfer;
use crate::{ElasticMember, RawStep};
use allrail_group::{RawGroup, ask};
use allrail_membership::Enter;
use allrail_proto::introduction::Holding;
use allrail_proto::{Epoch, Introduction};
use allrail_types::{Error, ErrorKind, Result};
use std::cmp::Reverse;

/// Which ranks the job's state comes from.
#[derive(Debug, PartialEq)]
enum Source {
    Members(Vec<usize>),
    /// The newest checkpoint, which this rank can read.
    Checkpoint(usize),
    /// The state with which this rank's program began.
    Initial(usize),
}

/// `None` if there is no whole state.
fn find_source(members: &[Introduction]) -> Option<Source> {
    let ranks =
        |holding| (0..members.len()).filter(move |&rank| members[rank].holding() == holding);
    let holders = Vec::from_iter(ranks(Holding::Current));
    if !holders.is_empty() {
        return Some(Source::Members(holders));
    }
    let checkpoints = members.iter().zip(0..);
    let newest = checkpoints.filter_map(|(member, rank)| Some((member.checkpoint?, Reverse(rank))));
    let reader = newest.max().map(|(_, Reverse(rank))| Source::Checkpoint(rank));
    reader.or_else(|| ranks(Holding::Initial).next().map(Source::Initial))
}

impl ElasticMember {
    pub(crate) fn wait_for_epoch(&mut self) -> Result<(u64, Epoch)> {
        loop {
            let enter = Enter(self.min_epoch, self.startup.config().startup_timeout);
            match self
                .startup
                .wait("admit", ask(&self.startup.actors().membership, enter))
                .flatten()
            {
                // A restarted coordinator has given this member's seat to another.
                Err(error) if error == allrail_membership::displaced() => {
                    self.startup = self.startup.take_new_seat()?
                }
                outcome => return outcome.map_err(|error| self.fail(error)),
            }
        }
    }

    /// Connects the members of `epoch`. If that succeeds, this member has a step again.
    pub(crate) fn form_epoch(&mut self, job: u64, epoch: &Epoch) -> Result<()> {
        self.step = None;
        self.handovers.clear();
        let folder = self.saver.as_ref().filter(|_| self.holding != Holding::Current);
        let checkpoint = folder.map_or(Ok(None), |saver| saver.folder.newest_step());
        let own = Introduction {
            holding: self.holding.into(),
            applied_steps: self.applied_steps,
            checkpoint: checkpoint.map_err(|error| self.fail(error))?,
            ..Introduction::default()
        };
        let mut members = Vec::new();
        match self.startup.regroup(job, epoch, own, &mut members) {
            Ok(group) => self
                .begin_epoch(group, epoch, &members)
                .or_else(|error| self.recover(error, epoch.number)),
            Err(error) if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Limit) => {
                self.fail_to_connect(error, epoch.number, &members)
            }
            Err(error) => self.recover(error, epoch.number),
        }
    }

    /// Plans this member's handovers, and prepares the epoch's first step.
    fn begin_epoch(
        &mut self,
        group: RawGroup,
        epoch: &Epoch,
        members: &[Introduction],
    ) -> Result<()> {
        let Some(source) = find_source(members) else {
            let reason = "every member that had a whole state is lost";
            // With checkpoints the job starts over, once new members have taken these ones' place.
            if self.saver.is_none() {
                group.abort(reason);
            }
            return Err(Error::new(ErrorKind::System, reason));
        };
        let holders = match &source {
            Source::Members(ranks) => ranks,
            Source::Checkpoint(rank) | Source::Initial(rank) => std::slice::from_ref(rank),
        };
        let transfer = Transfer::new(&group, holders)?;
        match (&source, &self.saver) {
            _ if !holders.contains(&group.rank()) => self.holding = Holding::Unspecified,
            (Source::Checkpoint(_), Some(saver)) => {
                let checkpoint = saver.folder.open_newest(|line| self.startup.warn(&line))?;
                self.holding = Holding::Unspecified;
                self.handovers.push_back(Kind::Load(Box::new(checkpoint.into())));
            }
            (Source::Initial(_), Some(saver)) => {
                let folder = saver.folder.path().display();
                self.startup.warn(&format!("{folder} has no checkpoint, so the job starts anew"));
                self.holding = Holding::Current;
            }
            _ => {
                // Only a member that is in doubt about an early commit can be behind the others.
                let applied = holders.iter().map(|&rank| members[rank].applied_steps);
                self.applied_steps = applied.max().unwrap_or_default();
                self.holding = Holding::Current;
            }
        }
        self.handovers.extend(transfer.map(Kind::Transfer));
        self.saver.iter_mut().for_each(|saver| saver.set_in_charge(group.rank() == 0));
        let names = members.iter().map(|member| member.name.clone()).collect();
        self.step = Some(RawStep { group, number: self.applied_steps, epoch: epoch.number, names });
        Ok(())
    }

    /// Handles an `epoch` that could not form. If another epoch can mend the `error`, makes sure
    /// that one follows. Otherwise this member leaves.
    fn recover(&mut self, error: Error, epoch: u32) -> Result<()> {
        self.min_epoch = epoch + 1;
        match error.kind() {
            ErrorKind::Regrouped => {}
            ErrorKind::RankLost => {
                self.startup.actors().membership.do_send(allrail_actor::Report::new(error, epoch))
            }
            _ => return Err(self.fail(error)),
        }
        Ok(())
    }

    /// Handles an `epoch` whose hosts cannot be connected, which all of its members find alike. The
    /// members without the job's state leave. If all have the state, the job fails.
    fn fail_to_connect(
        &mut self,
        error: Error,
        epoch: u32,
        members: &[Introduction],
    ) -> Result<()> {
        if self.holding != Holding::Current {
            return Err(self.fail(error));
        }
        if members.iter().all(|member| member.holding() == Holding::Current) {
            self.startup.actors().data_plane.abort(error.clone());
            return Err(error);
        }
        self.min_epoch = epoch + 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Holding::{Current, Initial, Unspecified};
    use super::*;

    fn source(members: &[(Holding, Option<u64>)]) -> Option<Source> {
        let introduce = |&(holding, checkpoint): &(Holding, _)| Introduction {
            holding: holding.into(),
            checkpoint,
            ..Introduction::default()
        };
        find_source(&Vec::from_iter(members.iter().map(introduce)))
    }

    #[test]
    fn members_come_before_checkpoints_and_those_before_an_initial_state() {
        let mixed = [(Current, None), (Initial, Some(9)), (Current, None)];
        assert_eq!(source(&mixed), Some(Source::Members(vec![0, 2])));
        let folders = [(Initial, Some(3)), (Unspecified, Some(5)), (Initial, Some(5))];
        assert_eq!(source(&folders), Some(Source::Checkpoint(1)));
        assert_eq!(source(&[(Unspecified, None), (Initial, None)]), Some(Source::Initial(1)));
        assert_eq!(source(&[(Unspecified, None)]), None);
    }
}
