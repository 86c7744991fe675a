//! Takes one member of an elastic job through its epochs, handovers and steps.
//!
//! `allrail::Elastic` is a thin layer over [`ElasticMember`], and documents what users see of it.

mod commit;
mod epoch;
mod handover;
mod saver;
mod transfer;

pub use handover::Handover;

use allrail_checkpoint::Folder;
use allrail_group::RawGroup;
use allrail_membership::Retire;
use allrail_proto::introduction::Holding;
use allrail_settings::{Config, Settings};
use allrail_startup::Startup;
use allrail_types::{Error, ErrorKind, Result};
use commit::OpenVote;
use handover::Kind;
use saver::Saver;
use std::collections::VecDeque;
use std::sync::Arc;

/// One member of an elastic job.
pub struct ElasticMember {
    /// The latest step, whose group lasts for its epoch.
    step: Option<RawStep>,
    /// Whether the latest step awaits this member's vote.
    awaits_vote: bool,
    /// The vote whose decision this member has yet to read.
    open_vote: Option<OpenVote>,
    /// The lowest epoch that this member may still enter. Earlier ones have failed.
    min_epoch: u32,
    /// Which state this member has: its initial one, the job's current one, or a partly overwritten
    /// one.
    holding: Holding,
    /// How many steps have led to that state. The coordinator may not have recorded them all yet.
    applied_steps: u64,
    /// The handovers that precede the next step.
    handovers: VecDeque<Kind>,
    /// The number of committed steps at which the job finishes.
    final_step_count: u64,
    has_finished: bool,
    is_dismissed: bool,
    startup: Startup,
    /// Set if the job has checkpoints. It is dropped last, so that no member waits for the disk.
    saver: Option<Saver>,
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
    /// Send, receive, save or load the job's state, and then end the handover.
    Handover(Handover),
    /// Leave the job, which has finished or has dismissed this member.
    End,
}

impl ElasticMember {
    /// Takes a seat in the job that the settings describe.
    pub fn join(settings: Settings) -> Result<Self> {
        let (config, expected) =
            Config::resolve_elastic(settings, &allrail_settings::environment())?;
        let folder = config.checkpoints.as_deref().map(Folder::open).transpose()?;
        let saver = folder.map(|folder| Saver::new(folder, config.checkpoint_interval));
        let startup = Startup::take_seat(config, expected)?;
        Ok(Self {
            step: None,
            awaits_vote: false,
            open_vote: None,
            min_epoch: 0,
            holding: Holding::Initial,
            applied_steps: 0,
            handovers: VecDeque::new(),
            final_step_count: u64::MAX,
            has_finished: false,
            is_dismissed: false,
            startup,
            saver,
        })
    }

    /// This member's name.
    pub fn name(&self) -> &str {
        &self.startup.config().name
    }

    /// The most members that the job can have.
    pub fn max_size(&self) -> usize {
        self.startup.config().max_size
    }

    /// Makes the job finish once it has committed this many `steps`.
    pub fn stop_after(&mut self, steps: u64) {
        self.final_step_count = steps;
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

    /// Leaves at once, and then waits for a checkpoint that is being written.
    pub fn close(&mut self) -> Result<()> {
        let outcome = self.startup.close();
        self.check_saver(Saver::wait);
        outcome
    }

    /// Waits until this member has something to do. If a new epoch has begun, connects its members
    /// first.
    pub fn turn<S: From<RawStep>>(&mut self) -> Result<Turn<S>> {
        if self.awaits_vote {
            return Err(Error::invalid(
                "the step before has not been voted on: call `commit` first",
            ));
        }
        if let Some(step) = self.run_ahead() {
            return Ok(Turn::Step(step.into()));
        }
        loop {
            if let Some(kind) = self.handovers.pop_front() {
                return Ok(Turn::Handover(Handover::new(kind)));
            }
            if self.is_dismissed {
                return Ok(Turn::End);
            }
            if self.catch_up()?
                && let Some(step) = self.begin_step()
            {
                return Ok(Turn::Step(step.into()));
            }
        }
    }

    /// Returns the next step, if it can begin while the coordinator records an early commit. This
    /// never waits.
    pub fn run_ahead(&mut self) -> Option<RawStep> {
        self.check_saver(Saver::poll);
        let is_next = self.open_vote.is_some() && !self.awaits_vote && !self.is_checkpoint_due();
        self.step.as_ref().filter(|step| is_next && step.group.check_epoch().is_ok())?;
        self.begin_step()
    }

    fn begin_step(&mut self) -> Option<RawStep> {
        let step = self.step.as_mut()?;
        step.number = self.applied_steps;
        self.awaits_vote = true;
        Some(step.clone())
    }

    /// Asks the coordinator where the job stands, and does the next thing that must precede a step.
    /// Returns true if there is none.
    fn catch_up(&mut self) -> Result<bool> {
        self.await_decision()?;
        let (job, epoch) = self.wait_for_epoch()?;
        if epoch.dismissed {
            let has_state = self.holding == Holding::Current;
            self.is_dismissed = true;
            self.has_finished = epoch.finished && has_state;
            if epoch.must_save && has_state && self.saver.is_some() {
                self.check_saver(Saver::wait);
                self.handovers.push_back(Kind::Save(Default::default()));
            }
        } else if self.step.as_ref().is_none_or(|step| step.epoch != epoch.number) {
            self.form_epoch(job, &epoch)?;
        } else if self.applied_steps > epoch.step {
            self.commit_applied_steps(epoch.number)?;
        } else if self.is_checkpoint_due() {
            self.handovers.push_back(Kind::Save(Default::default()));
        } else {
            return Ok(true);
        }
        Ok(false)
    }

    /// Ends a [`Turn::Handover`], and must follow each. `outcome` is the result of sharing the
    /// buffers.
    pub fn end_handover(&mut self, handover: &Handover, outcome: Result<()>) -> Result<()> {
        match outcome.and(handover.health()).and_then(|()| self.complete(&handover.kind)) {
            Ok(()) => self.holding = Holding::Current,
            Err(error) => match self.step.take().filter(|_| error.kind() == ErrorKind::Regrouped) {
                Some(step) => self.min_epoch = step.epoch + 1,
                None => return Err(self.fail(error)),
            },
        }
        Ok(())
    }

    fn complete(&mut self, handover: &Kind) -> Result<()> {
        match handover {
            Kind::Transfer(transfer) => self.applied_steps = transfer.end(self.applied_steps)?,
            Kind::Load(checkpoint) => {
                let checkpoint = checkpoint.lock();
                checkpoint.check_all_read()?;
                self.applied_steps = checkpoint.step;
                let path = checkpoint.path.display();
                self.startup
                    .warn(&format!("the job resumes at step {} from {path}", checkpoint.step));
            }
            Kind::Save(snapshot) => {
                let snapshot = std::mem::take(&mut *snapshot.lock());
                let step = self.applied_steps;
                match &self.saver {
                    // No later checkpoint could make up for this one, so its failure is an error.
                    Some(saver) if self.is_dismissed => saver.folder.save(step, snapshot)?,
                    _ => self.check_saver(|saver| saver.start(step, snapshot)),
                }
            }
        }
        Ok(())
    }

    fn is_checkpoint_due(&self) -> bool {
        self.saver.as_ref().is_some_and(|saver| saver.is_due(self.applied_steps))
    }

    /// Warns if `action` fails. The job goes on, and tries again after the interval.
    fn check_saver(&mut self, action: impl FnOnce(&mut Saver) -> Result<()>) {
        if let Some(Err(error)) = self.saver.as_mut().map(action) {
            self.startup.warn(&format!("a checkpoint is not saved: {error}"));
        }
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
