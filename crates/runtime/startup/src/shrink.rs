//! Lets some ranks of a fixed job go on without the others, on the links that they have.
//!
//! The job may have failed, and its coordinator may have gone with rank 0. So the survivors agree
//! among themselves, at named barriers, and afterwards watch each other by pings.

use crate::Node;
use allrail_actor::Regroup;
use allrail_barrier::{BarrierCall, ClearFailure};
use allrail_group::{RawGroup, ask};
use allrail_membership::{FindEnded, Shrink, Suspend};
use allrail_scheduler::HasLinksTo;
use allrail_types::{Backoff, Error, ErrorKind, GroupId, Member, Result};
use std::time::{Duration, Instant};

/// How long the survivors wait for each other before they check that all still exist.
const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// The epoch in which the job's ranks count as having joined, since zero means a vacant seat.
pub(crate) const FIRST_EPOCH: u32 = 1;

/// One attempt to shrink the job.
struct Meeting<'a> {
    survivors: &'a [Member],
    epoch: u32,
    timeout: Duration,
    began: Instant,
}

impl Node {
    /// Ends all groups of the job, and returns a new one of `survivors`, which are ranks of the
    /// world. All of them must call this with the same list, and have made equally many attempts.
    pub fn shrink(&mut self, survivors: &[Member], timeout: Duration) -> Result<RawGroup> {
        let topology = self.topology.clone().ok_or_else(Error::closed)?;
        let mut join_epochs = vec![0; self.join_epochs.len()];
        for &member in survivors {
            let known = self.join_epochs.get(member as usize).filter(|&&epoch| epoch != 0);
            let Some(&epoch) = known.filter(|_| join_epochs[member as usize] == 0) else {
                return Err(Error::invalid(format!(
                    "rank {member} is not in the job, or is given twice"
                )));
            };
            join_epochs[member as usize] = epoch;
        }
        let rank = survivors.iter().position(|&member| member == self.me);
        let rank =
            rank.ok_or_else(|| Error::invalid("only the ranks that stay can shrink a job"))?;
        self.epoch += 1;
        let meeting = Meeting { survivors, epoch: self.epoch, timeout, began: Instant::now() };
        if let Err(error) = self.enter(&meeting, join_epochs) {
            // Membership may be suspended, and nothing else would then end a call.
            if self.actors.data_plane.can_move_frames() {
                self.actors.data_plane.fail(error.clone());
            }
            return Err(error);
        }
        let id = (GroupId::of_epoch(meeting.epoch), meeting.epoch);
        Ok(RawGroup::new(self.actors.clone(), topology, id, rank, survivors.into()))
    }

    fn enter(&mut self, meeting: &Meeting, mut join_epochs: Vec<u32>) -> Result<()> {
        let &Meeting { survivors, epoch, .. } = meeting;
        // Until all have come, a survivor may still need the old job to finish a call.
        self.meet(meeting, "shrink", false)?;
        self.control.run(ask(&self.actors.membership, Suspend))?;
        let has_links =
            self.control.run(ask(&self.actors.scheduler, HasLinksTo(survivors.into())))?;
        // An attempt that broke off may have reset a channel at only one of its ends.
        let is_unsure = std::mem::replace(&mut self.is_shrinking, true);
        let have_lost_links =
            self.meet(meeting, "shrink: compare links", is_unsure || !has_links)?;
        // Both ends must start a channel anew, as they do with a new member of an elastic job.
        for (&member, _) in survivors.iter().zip(have_lost_links).filter(|&(_, has_lost)| has_lost)
        {
            join_epochs[member as usize] = epoch;
        }
        self.join_epochs.clone_from(&join_epochs);
        let error = Error::new(ErrorKind::Regrouped, "this group has ended, as the job has shrunk");
        let regroup = Regroup { epoch, join_epochs: join_epochs.into(), error };
        self.control.run(ask(&self.actors.membership, Shrink(regroup)))?;
        // The answer shows that the scheduler has entered the epoch.
        self.control.run(ask(&self.actors.scheduler, HasLinksTo(Vec::new())))?;
        let mut backoff = Backoff::new(Duration::from_micros(100), CHECK_PERIOD);
        while !self.actors.data_plane.open_epoch(epoch)? {
            allrail_actor::interrupted()?;
            std::thread::sleep(backoff.pause());
        }
        self.is_shrinking = false;
        self.meet(meeting, "shrink: open the epoch", false).map(drop)
    }

    /// Exchanges a flag with all survivors, whether or not the job has failed.
    fn meet(&self, meeting: &Meeting, name: &str, flag: bool) -> Result<Vec<bool>> {
        let &Meeting { survivors, epoch, timeout, began } = meeting;
        loop {
            self.actors.barrier.do_send(ClearFailure);
            let call = BarrierCall {
                group: GroupId::of_epoch(epoch).child(survivors, 0),
                epoch,
                members: survivors.into(),
                name: name.into(),
                value: vec![flag.into()],
                timeout: Some(CHECK_PERIOD.min(timeout)),
            };
            let error = match self.actors.pass_barrier(call) {
                Ok(values) => return Ok(values.iter().map(|value| value[..] == [1]).collect()),
                Err(error) if error.kind() == ErrorKind::RankLeft => return Err(error),
                Err(error) => error,
            };
            allrail_actor::interrupted()?;
            let names = &self.actors.data_plane.names;
            let ended = ask(&self.actors.membership, FindEnded(survivors.into()));
            if let Some(member) = self.control.run(ended)? {
                return Err(names.lost(member, "its process has ended, so it must be excluded too"));
            }
            if began.elapsed() >= timeout && error.kind() == ErrorKind::Timeout {
                let late = Vec::from_iter(error.ranks().iter().map(|&rank| rank as Member));
                let message = format!(
                    "shrinking timed out after {timeout:?}: {} did not come, or excluded other ranks",
                    names.many(&late)
                );
                return Err(Error::blaming(ErrorKind::Timeout, &late, message));
            }
        }
    }
}
