//! Takes one member of an elastic job through its epochs, handovers and steps.
//!
//! `allrail::Elastic` is a thin layer over [`ElasticMember`], and documents what users see of it.

mod handover;

pub use handover::Handover;

use allrail_group::{RawGroup, ask};
use allrail_membership::{Enter, Retire, StepVote};
use allrail_proto::introduction::Holding;
use allrail_proto::{Epoch, Introduction};
use allrail_settings::{Config, Settings};
use allrail_startup::Startup;
use allrail_types::{Error, ErrorKind, Result};
use std::sync::Arc;

/// One member of an elastic job.
pub struct ElasticMember {
    /// The latest step, whose group lasts for its epoch.
    step: Option<RawStep>,
    /// Whether the latest step awaits this member's vote.
    awaits_vote: bool,
    /// The lowest epoch that this member may still enter. Earlier ones have failed.
    min_epoch: u32,
    /// Which state this member has: its initial one, the job's current one, or a partly overwritten
    /// one.
    holding: Holding,
    /// The number of committed steps at which the job finishes.
    final_step_count: u64,
    has_finished: bool,
    startup: Startup,
}

/// One step of an elastic job.
#[derive(Clone)]
pub struct RawStep {
    /// The members that take the step.
    pub group: RawGroup,
    /// How many steps were committed before this one.
    pub number: u64,
    /// The epoch to which the step belongs.
    pub epoch: u32,
    /// The members' names, by rank.
    pub names: Arc<[String]>,
}

/// What a member is to do next.
pub enum Turn<S> {
    /// Take this step.
    Step(S),
    /// Send or receive the job's state, and then end the handover.
    Handover(Handover),
    /// Leave the job, which has finished or has dismissed this member.
    End,
}

impl ElasticMember {
    /// Takes a seat in the job that the settings describe.
    pub fn join(settings: Settings) -> Result<Self> {
        let (config, expected) =
            Config::resolve_elastic(settings, &allrail_settings::environment())?;
        let startup = Startup::take_seat(config, expected)?;
        Ok(Self {
            step: None,
            awaits_vote: false,
            min_epoch: 0,
            holding: Holding::Initial,
            final_step_count: u64::MAX,
            has_finished: false,
            startup,
        })
    }

    /// This member's name.
    pub fn name(&self) -> &str {
        &self.startup.config().name
    }

    /// Makes the job finish once it has committed this many `steps`.
    pub fn stop_after(&mut self, steps: u64) {
        self.final_step_count = steps;
    }

    /// Votes on the latest step, and returns whether it is committed.
    pub fn commit(&mut self, approve: bool) -> Result<bool> {
        let step = self.step.as_ref().filter(|_| std::mem::take(&mut self.awaits_vote));
        let step =
            step.ok_or_else(|| Error::invalid("there is no step to commit: take the next first"))?;
        let last = step.number + 1 >= self.final_step_count;
        let timeout = self.startup.actors().data_plane.timeout();
        let vote = StepVote { epoch: step.epoch, approve, last, timeout };
        let vote = ask(&self.startup.actors().membership, vote);
        self.startup.wait("commit", vote).flatten().map_err(|error| self.fail(error))
    }

    /// Whether the job has finished, with this member in its last step.
    pub fn has_finished(&self) -> bool {
        self.has_finished
    }

    /// Returns a function that asks for this member to leave between two steps.
    pub fn retire_handle(&self) -> impl Fn() + use<> {
        let membership = self.startup.actors().membership.clone();
        move || membership.do_send(Retire)
    }

    /// Leaves at once.
    pub fn close(&mut self) -> Result<()> {
        self.startup.close()
    }

    /// Waits until this member has something to do. If a new epoch has begun, connects its members
    /// first.
    pub fn turn<S: From<RawStep>>(&mut self) -> Result<Turn<S>> {
        if self.awaits_vote {
            return Err(Error::invalid(
                "the step before has not been voted on: call `commit` first",
            ));
        }
        loop {
            let (job, epoch) = self.wait_for_epoch()?;
            if epoch.dismissed {
                self.has_finished = epoch.finished && self.holding == Holding::Current;
                return Ok(Turn::End);
            }
            if let Some(step) = self.step.as_mut().filter(|step| step.epoch == epoch.number) {
                step.number = epoch.step;
                self.awaits_vote = true;
                return Ok(Turn::Step(step.clone().into()));
            }
            self.step = None;
            let mut members = Vec::new();
            match self.startup.regroup(job, &epoch, self.holding, &mut members) {
                Ok(group) => match self.begin_epoch(group, &epoch, &members) {
                    Ok(Some(handover)) => return Ok(Turn::Handover(handover)),
                    Ok(None) => {}
                    Err(error) => self.recover(error, epoch.number)?,
                },
                Err(error) if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Limit) => {
                    self.fail_to_connect(error, epoch.number, &members)?
                }
                Err(error) => self.recover(error, epoch.number)?,
            }
        }
    }

    fn wait_for_epoch(&mut self) -> Result<(u64, Epoch)> {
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

    /// Prepares the epoch's first step. Returns the handover in which this member takes part, if
    /// any.
    fn begin_epoch(
        &mut self,
        group: RawGroup,
        epoch: &Epoch,
        members: &[Introduction],
    ) -> Result<Option<Handover>> {
        let holding: Vec<_> = members.iter().map(Introduction::holding).collect();
        let Some(ranks) = handover::handover_ranks(&holding, group.rank()) else {
            group.abort("every member that had a whole state is lost");
            return Err(Error::closed());
        };
        self.holding =
            if ranks[0] == group.rank() { Holding::Current } else { Holding::Unspecified };
        let handover =
            (ranks.len() > 1).then(|| group.subgroup(&ranks).map(Handover::new)).transpose()?;
        let names = members.iter().map(|member| member.name.clone()).collect();
        self.step = Some(RawStep { group, number: epoch.step, epoch: epoch.number, names });
        Ok(handover)
    }

    /// Ends a [`Turn::Handover`], and must follow each. `outcome` is the result of sharing the
    /// buffers.
    pub fn end_handover(&mut self, handover: &Handover, outcome: Result<()>) -> Result<()> {
        match outcome.and_then(|()| handover.end()) {
            Ok(()) => self.holding = Holding::Current,
            Err(error) => match self.step.take().filter(|_| error.kind() == ErrorKind::Regrouped) {
                Some(step) => self.min_epoch = step.epoch + 1,
                None => return Err(self.fail(error)),
            },
        }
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

    /// Takes this member out of the job because of `error`. Returns the first cause of failure,
    /// which may be an earlier error.
    fn fail(&self, error: Error) -> Error {
        let data_plane = &self.startup.actors().data_plane;
        data_plane.health().err().unwrap_or_else(|| {
            data_plane.abort(Error::new(ErrorKind::System, error.to_string()));
            error
        })
    }
}

impl std::fmt::Debug for ElasticMember {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "member {:?} on seat {}", self.name(), self.startup.config().rank)
    }
}
