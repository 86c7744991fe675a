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
struct Attempt<'a> {
    survivors: &'a [Member],
    timeout: Duration,
    began: Instant,
}

impl Node {
    /// Ends all groups of the job, and returns a new one of `survivors`, which are ranks of the
    /// world. All of them must call this with the same list.
    pub fn shrink(&mut self, survivors: &[Member], timeout: Duration) -> Result<RawGroup> {
        let topology = self.topology.clone().ok_or_else(Error::closed)?;
        let mut join_epochs = vec![0; self.join_epochs.len()];
        for &member in survivors {
            let known = self.join_epochs.get(member as usize).filter(|&&epoch| epoch != 0);
            let Some(&epoch) = known.filter(|_| join_epochs[member as usize] == 0) else {
                let message = format!("rank {member} is not in the job, or is given twice");
                return Err(Error::invalid(message));
            };
            join_epochs[member as usize] = epoch;
        }
        let rank = survivors.iter().position(|&member| member == self.me);
        let rank =
            rank.ok_or_else(|| Error::invalid("only the ranks that stay can shrink a job"))?;
        let attempt = Attempt { survivors, timeout, began: Instant::now() };
        if let Err(error) = self.enter_next_epoch(&attempt, join_epochs) {
            // Membership may be suspended, and nothing else would then end a call.
            if self.actors.data_plane.can_move_frames() {
                self.actors.data_plane.fail(error.clone());
            }
            return Err(error);
        }
        let id = (GroupId::of_epoch(self.epoch), self.epoch);
        Ok(RawGroup::new(self.actors.clone(), topology, id, rank, survivors.into()))
    }

    fn enter_next_epoch(&mut self, attempt: &Attempt, mut join_epochs: Vec<u32>) -> Result<()> {
        let survivors = attempt.survivors;
        // Until all have come, a survivor may still need the old job to finish a call. Some may
        // have got further than others in an earlier attempt.
        let epochs = self.meet(attempt, "shrink", self.epoch)?;
        let epoch = epochs.into_iter().max().unwrap_or(self.epoch).saturating_add(1);
        self.epoch = epoch;
        self.control.run(ask(&self.actors.membership, Suspend))?;
        let has_links =
            self.control.run(ask(&self.actors.scheduler, HasLinksTo(survivors.into())))?;
        // An attempt that broke off may have reset a channel at only one of its ends.
        let is_unsure = std::mem::replace(&mut self.is_shrinking, true);
        let name = format!("compare links for epoch {epoch}");
        let have_lost_links = self.meet(attempt, &name, (is_unsure || !has_links).into())?;
        // Both ends must start a channel anew, as they do with a new member of an elastic job.
        for (&member, _) in survivors.iter().zip(have_lost_links).filter(|&(_, lost)| lost != 0) {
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
            if attempt.began.elapsed() >= attempt.timeout {
                return Err(attempt.timed_out(&[], "a link still holds the memory of an old call"));
            }
            std::thread::sleep(backoff.pause());
        }
        self.is_shrinking = false;
        self.meet(attempt, &format!("open epoch {epoch}"), 0).map(drop)
    }

    /// Exchanges a number with all survivors, whether or not the job has failed.
    fn meet(&self, attempt: &Attempt, name: &str, own: u32) -> Result<Vec<u32>> {
        let survivors = attempt.survivors;
        let names = &self.actors.data_plane.names;
        let call = BarrierCall {
            group: GroupId::of_epoch(FIRST_EPOCH).child(survivors, 0),
            epoch: self.epoch,
            members: survivors.into(),
            name: name.into(),
            value: own.to_le_bytes().into(),
            timeout: Some(CHECK_PERIOD.min(attempt.timeout)),
        };
        let number = |value: Vec<u8>| u32::from_le_bytes(value.try_into().unwrap_or_default());
        loop {
            self.actors.barrier.do_send(ClearFailure);
            let error = match self.actors.pass_barrier(call.clone()) {
                Ok(values) => return Ok(values.into_iter().map(number).collect()),
                Err(error) if error.kind() == ErrorKind::RankLeft => return Err(error),
                Err(error) => error,
            };
            allrail_actor::interrupted()?;
            let ended = ask(&self.actors.membership, FindEnded(survivors.into()));
            if let Some(member) = self.control.run(ended)? {
                return Err(names.lost(member, "its process has ended, so it must be excluded too"));
            }
            match error.kind() {
                ErrorKind::Invalid | ErrorKind::Limit | ErrorKind::Closed => return Err(error),
                ErrorKind::Timeout if attempt.began.elapsed() >= attempt.timeout => {
                    let late = Vec::from_iter(error.ranks().iter().map(|&rank| rank as Member));
                    let why =
                        format!("{} did not come, or excluded other ranks", names.many(&late));
                    return Err(attempt.timed_out(&late, &why));
                }
                // The old job's failure has ended the wait, or the others are only late.
                _ => {}
            }
        }
    }
}

impl Attempt<'_> {
    fn timed_out(&self, late: &[Member], why: &str) -> Error {
        let message = format!("shrinking timed out after {:?}: {why}", self.timeout);
        Error::blaming(ErrorKind::Timeout, late, message)
    }
}
