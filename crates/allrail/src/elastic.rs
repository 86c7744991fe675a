//! A job whose members come and go between steps.

use crate::{Group, Handover, Result, Settings};
use allrail_elastic::{ElasticMember, RawStep, Turn};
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
pub struct Elastic(pub(crate) ElasticMember);

/// One step of an elastic job. It dereferences to the [`Group`] of the members that take it, whose
/// calls fail with [`Regrouped`](crate::ErrorKind::Regrouped) once its epoch has ended.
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

impl From<RawStep> for Step {
    fn from(RawStep { group, number, epoch, names }: RawStep) -> Self {
        Self { group: Group(group), number, epoch, names }
    }
}

impl std::ops::Deref for Step {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}

impl Elastic {
    /// Takes a seat in the job that the settings describe. It becomes a member in
    /// [`next_step`](Self::next_step).
    ///
    /// From now on the first SIGTERM does not end the process, but has it [`retire`](Self::retire).
    pub fn join(settings: Settings) -> Result<Self> {
        ElasticMember::join(settings).map(Self)
    }

    /// What the job calls this member.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Has the job finish, for all members, with the commit that brings it to this many steps. If it
    /// has that many already, that is the next commit.
    pub fn stop_after(&mut self, steps: u64) {
        self.0.stop_after(steps);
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
            match self.0.turn()? {
                Turn::Step(step) => return Ok(Some(step)),
                Turn::Handover(handover) => self.0.end_handover(&handover, share(&handover))?,
                Turn::End => return Ok(None),
            }
        }
    }

    /// Votes on the step, and returns whether it is committed, which all members learn alike. If so,
    /// apply it before asking for the next. If not, the next step has the same number.
    ///
    /// A step is committed if every member has approved it. One that fails here cannot tell.
    pub fn commit(&mut self, approve: bool) -> Result<bool> {
        self.0.commit(approve)
    }

    /// Whether the steps have ended because the job has finished, with this member in its last step.
    /// Only then is its state the final one: it may also have left early, or never have come in.
    pub fn has_finished(&self) -> bool {
        self.0.has_finished()
    }

    /// Asks to leave at the next step boundary, which costs the others no failed step. Go on until
    /// there is no next step.
    pub fn retire(&self) {
        self.0.retirement()();
    }

    /// Leaves at once. If the job had a next step for this member, that fails on the others. Returns
    /// the job's failure or this member's, if there was one.
    pub fn close(mut self) -> Result<()> {
        self.0.close()
    }
}

impl std::fmt::Debug for Elastic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
