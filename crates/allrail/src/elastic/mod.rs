//! A job whose members come and go between steps.

mod handover;

pub use handover::Handover;

use crate::{Group, Settings};
use allrail_group::stopped;
use allrail_membership::{Enter, Retire, StepVote};
use allrail_proto::introduction::Holding;
use allrail_proto::{Epoch, Introduction};
use allrail_settings::Config;
use allrail_startup::Startup;
use allrail_types::{Error, ErrorKind, Result};
use std::sync::Arc;

/// One member of an elastic job, which carries on when others are lost, leave or join.
///
/// The job takes one step after another. Each is committed on all of its members or on none:
///
/// ```no_run
/// # use allrail::{Elastic, Op, Settings};
/// # fn main() -> allrail::Result<()> {
/// # let mut weights = [0f32; 4];
/// let mut job = Elastic::join(Settings::new())?;
/// job.stop_after(1000);
/// while let Some(step) = job.next_step(|state| state.share("weights", &mut weights))? {
///     let mut gradient = [step.rank() as f32; 4];
///     let outcome = step.all_reduce(&mut gradient, Op::Mean);
///     if job.commit(outcome.is_ok())? {
///         weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= 0.1 * slope);
///     }
/// }
/// job.close()
/// # }
/// ```
///
/// Dropping it closes it.
pub struct Elastic {
    /// The latest step, whose group lasts for its epoch.
    step: Option<Step>,
    /// Whether that step awaits this member's vote.
    is_open: bool,
    /// Epochs below this are known to be of no use.
    least_epoch: u32,
    holding: Holding,
    steps: u64,
    has_finished: bool,
    startup: Startup,
}

/// One step of an elastic job. It dereferences to the [`Group`] of the members that take it, whose
/// calls fail with [`Regrouped`](ErrorKind::Regrouped) once its epoch has ended.
#[derive(Clone, Debug)]
pub struct Step {
    group: Group,
    number: u64,
    epoch: u32,
    names: Arc<[String]>,
}

impl Step {
    /// How many steps have been committed before it.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// It grows whenever the members change or a step fails. Sub-groups last for one epoch.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// The members' names by rank. Ranks change with the epoch, and names do not.
    pub fn names(&self) -> &[String] {
        &self.names
    }
}

impl std::ops::Deref for Step {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}

/// What a member is to do next.
pub enum Turn {
    /// Take this step.
    Step(Step),
    /// Share the state through this.
    Handover(Handover),
    /// Leave.
    End,
}

impl Elastic {
    /// Takes a seat in the job that the settings describe. It becomes a member in
    /// [`next_step`](Self::next_step).
    ///
    /// From now on the first SIGTERM does not end the process, but has it [`retire`](Self::retire).
    pub fn join(settings: Settings) -> Result<Self> {
        let (config, expected) =
            Config::resolve_elastic(settings, &allrail_settings::environment())?;
        let startup = Startup::apply(config, expected)?;
        Ok(Self {
            step: None,
            is_open: false,
            least_epoch: 0,
            holding: Holding::Initial,
            steps: u64::MAX,
            has_finished: false,
            startup,
        })
    }

    /// What the job calls this member.
    pub fn name(&self) -> &str {
        &self.startup.config().name
    }

    /// Has the job finish, for all members, with the commit that brings it to this many steps. If it
    /// has that many already, that is the next commit.
    pub fn stop_after(&mut self, steps: u64) {
        self.steps = steps;
    }

    /// Waits until the job has enough members, this one among them, and returns the step to take.
    /// `None` means that the job has finished, or that this member is to leave it as planned.
    ///
    /// `share` runs only when this member gets the job's state or gives it, and must name the same
    /// buffers in the same order on all. At the start all get the state of whichever came first.
    pub fn next_step(
        &mut self,
        mut share: impl FnMut(&Handover) -> Result<()>,
    ) -> Result<Option<Step>> {
        loop {
            match self.turn()? {
                Turn::Step(step) => return Ok(Some(step)),
                Turn::Handover(handover) => self.end_handover(&handover, share(&handover))?,
                Turn::End => return Ok(None),
            }
        }
    }

    /// Votes on the step, and returns whether it is committed, which all members learn alike. If so,
    /// apply it before asking for the next. If not, the next step has the same number.
    ///
    /// A step is committed if every member has approved it. One that fails here cannot tell.
    pub fn commit(&mut self, approve: bool) -> Result<bool> {
        let step = self.step.as_ref().filter(|_| std::mem::take(&mut self.is_open));
        let step =
            step.ok_or_else(|| Error::invalid("there is no step to commit: take the next first"))?;
        let last = step.number + 1 >= self.steps;
        let timeout = self.startup.actors().plane.timeout();
        let vote = StepVote { epoch: step.epoch, approve, last, timeout };
        let membership = self.startup.actors().membership.clone();
        let committed = self
            .startup
            .wait("commit", async move || membership.send(vote).await.map_err(stopped)?);
        committed.map_err(|error| self.quit(error))
    }

    /// Whether the steps have ended because the job has finished, with this member in its last step.
    /// Only then is its state the final one: it may also have left early, or never have come in.
    pub fn has_finished(&self) -> bool {
        self.has_finished
    }

    /// Asks to leave at the next step boundary, which costs the others no failed step. Go on until
    /// there is no next step.
    pub fn retire(&self) {
        self.retirement()();
    }

    pub(crate) fn retirement(&self) -> impl Fn() + use<> {
        let membership = self.startup.actors().membership.clone();
        move || membership.do_send(Retire)
    }

    /// Leaves at once. If the job had a next step for this member, that fails on the others. Returns
    /// the job's failure or this member's, if there was one.
    pub fn close(mut self) -> Result<()> {
        self.startup.close()
    }

    pub(crate) fn turn(&mut self) -> Result<Turn> {
        if self.is_open {
            return Err(Error::invalid(
                "the step before has not been voted on: call `commit` first",
            ));
        }
        loop {
            let (job, epoch) = self.enter()?;
            if epoch.dismissed {
                self.has_finished = epoch.finished && self.holding == Holding::Current;
                return Ok(Turn::End);
            }
            if let Some(step) = self.step.as_mut().filter(|step| step.epoch == epoch.number) {
                step.number = epoch.step;
                self.is_open = true;
                return Ok(Turn::Step(step.clone()));
            }
            self.step = None;
            let mut members = Vec::new();
            match self.startup.regroup(job, &epoch, self.holding, &mut members) {
                Ok(group) => match self.begin_epoch(Group(group), &epoch, &members) {
                    Ok(Some(handover)) => return Ok(Turn::Handover(handover)),
                    Ok(None) => {}
                    Err(error) => self.recover(error, epoch.number)?,
                },
                Err(error) if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Limit) => {
                    self.cannot_connect(error, epoch.number, &members)?
                }
                Err(error) => self.recover(error, epoch.number)?,
            }
        }
    }

    fn enter(&mut self) -> Result<(u64, Epoch)> {
        loop {
            let membership = self.startup.actors().membership.clone();
            let enter = Enter(self.least_epoch, self.startup.config().startup_timeout);
            match self
                .startup
                .wait("admit", async move || membership.send(enter).await.map_err(stopped)?)
            {
                // A coordinator that was restarted has given its seat away.
                Err(error) if error == allrail_membership::displaced() => {
                    self.startup = self.startup.apply_again()?
                }
                outcome => return outcome.map_err(|error| self.quit(error)),
            }
        }
    }

    /// Returns the handover in which this member has a part, if any.
    fn begin_epoch(
        &mut self,
        group: Group,
        epoch: &Epoch,
        members: &[Introduction],
    ) -> Result<Option<Handover>> {
        let holding: Vec<_> = members.iter().map(Introduction::holding).collect();
        let Some(party) = handover::party(&holding, group.rank()) else {
            group.abort("every member that had a whole state is lost");
            return Err(Error::closed());
        };
        self.holding =
            if party[0] == group.rank() { Holding::Current } else { Holding::Unspecified };
        let handover =
            (party.len() > 1).then(|| group.subgroup(&party).map(Handover::new)).transpose()?;
        let names = members.iter().map(|member| member.name.clone()).collect();
        self.step = Some(Step { group, number: epoch.step, epoch: epoch.number, names });
        Ok(handover)
    }

    /// `outcome` is that of sharing the buffers.
    pub(crate) fn end_handover(&mut self, handover: &Handover, outcome: Result<()>) -> Result<()> {
        match outcome.and_then(|()| handover.end()) {
            Ok(()) => self.holding = Holding::Current,
            Err(error) => match self.step.take().filter(|_| error.kind() == ErrorKind::Regrouped) {
                Some(step) => self.least_epoch = step.epoch + 1,
                None => return Err(self.quit(error)),
            },
        }
        Ok(())
    }

    /// Sees to it that an epoch which could not form has a successor, or else leaves.
    fn recover(&mut self, error: Error, epoch: u32) -> Result<()> {
        self.least_epoch = epoch + 1;
        match error.kind() {
            ErrorKind::Regrouped => {}
            ErrorKind::RankLost => {
                self.startup.actors().membership.do_send(allrail_actor::Report::new(error, epoch))
            }
            _ => return Err(self.quit(error)),
        }
        Ok(())
    }

    /// All members have found that the hosts do not fit together. The newcomers give way.
    fn cannot_connect(&mut self, error: Error, epoch: u32, members: &[Introduction]) -> Result<()> {
        if self.holding != Holding::Current {
            return Err(self.quit(error));
        }
        if members.iter().all(|member| member.holding() == Holding::Current) {
            self.startup.actors().plane.abort(error.clone());
            return Err(error);
        }
        self.least_epoch = epoch + 1;
        Ok(())
    }

    /// Takes this member out of the job for `error`, and returns the first cause.
    fn quit(&self, error: Error) -> Error {
        let plane = &self.startup.actors().plane;
        plane.health().err().unwrap_or_else(|| {
            plane.abort(Error::new(ErrorKind::System, error.to_string()));
            error
        })
    }
}

impl std::fmt::Debug for Elastic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "member {:?} on seat {}", self.name(), self.startup.config().rank)
    }
}
