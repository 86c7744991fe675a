//! A job whose members come and go between steps.

use crate::{Group, Handover, Result, Settings};
use allrail_elastic::{ElasticMember, RawStep, Turn};
use std::sync::Arc;

/// One member of an elastic job. The job carries on when members are lost, leave or join.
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
/// Dropping the member [closes](Self::close) it.
pub struct Elastic(pub(crate) ElasticMember);

/// One step of an elastic job. It dereferences to the [`Group`] of the members that take the step.
/// That group's calls fail with [`Regrouped`](crate::ErrorKind::Regrouped) once the step's epoch
/// has ended.
#[derive(Clone, Debug)]
pub struct Step {
    group: Group,
    number: u64,
    epoch: u32,
    names: Arc<[String]>,
}

impl Step {
    /// How many steps were committed before this one.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The step's epoch, which increases whenever the members change or a step fails. A sub-group
    /// lasts for one epoch.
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
    /// Takes a seat in the job that the settings describe. The process becomes a member in
    /// [`next_step`](Self::next_step).
    ///
    /// After this call, the first SIGTERM does not end the process. It makes the member
    /// [`retire`](Self::retire) instead.
    pub fn join(settings: Settings) -> Result<Self> {
        ElasticMember::join(settings).map(Self)
    }

    /// This member's name, such as `worker-2`.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The most members that the job can have.
    pub fn max_size(&self) -> usize {
        self.0.max_size()
    }

    /// Makes the job finish, for all members, once it has committed this many `steps`. If it
    /// already has, it finishes with the next commit.
    pub fn stop_after(&mut self, steps: u64) {
        self.0.stop_after(steps);
    }

    /// Waits until the job has enough members, including this one, and returns the step to take.
    /// `None` means that the job has finished, or that this member is to leave as planned.
    ///
    /// `share` runs only when this member sends, receives, saves or loads the job's state. It must
    /// name the same buffers in the same order on every member. When the job starts, all members
    /// get the state of the newest [checkpoint](Settings::checkpoints), or else of the member that
    /// came first.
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

    /// Votes on the step, and returns whether it is committed. Every member gets the same answer.
    /// Apply a committed step before asking for the next. A step that is not committed is repeated,
    /// with the same number.
    ///
    /// A step is committed if every member has approved it. If this call returns an error, the
    /// member cannot know whether the step was committed.
    pub fn commit(&mut self, approve: bool) -> Result<bool> {
        self.0.commit(approve)
    }

    /// Whether the job has finished, and this member took its last step. Only then does this member
    /// hold the final state. [`next_step`](Self::next_step) also returns `None` to a member that
    /// left early, or that never took part.
    pub fn has_finished(&self) -> bool {
        self.0.has_finished()
    }

    /// Asks to leave between two steps, so that no step fails on the other members. Keep taking
    /// steps until [`next_step`](Self::next_step) returns `None`.
    pub fn retire(&self) {
        self.0.retire_handle()();
    }

    /// Leaves the job at once. If this member was to take another step, that step fails on the
    /// others. Returns the job's failure or this member's, if there was one.
    pub fn close(mut self) -> Result<()> {
        self.0.close()
    }
}

impl std::fmt::Debug for Elastic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
