//! The two ways to end a step: waiting for the coordinator's decision, or going on before it.

use crate::{ElasticMember, RawStep};
use allrail_group::RawCall;
use allrail_membership::{Decision, StepVote};
use allrail_proto::Vote;
use allrail_types::{Error, ErrorKind, Op, Operation, Result};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

/// A vote that has been sent. The mutex only makes the member `Sync`.
pub(crate) type OpenVote = parking_lot::Mutex<BoxFuture<'static, Result<Decision>>>;

impl ElasticMember {
    /// Votes on the latest step, and returns whether it is committed.
    pub fn commit(&mut self, approve: bool) -> Result<bool> {
        let step = self.take_step()?;
        self.await_decision()?;
        self.commit_and_wait(&step, approve)
    }

    /// Like [`commit`](Self::commit), but returns as soon as all members have approved. The
    /// coordinator records the step while the next one runs, which cannot end before that.
    ///
    /// Every member that stays in the job gets the same answer. A member that is dropped may have
    /// applied one step more than the job, but its state is never used again.
    pub fn commit_early(&mut self, approve: bool) -> Result<bool> {
        let step = self.take_step()?;
        let is_change_planned = self.await_decision()?.is_change_planned;
        if !approve {
            return self.commit_and_wait(&step, false);
        }
        // This call ends on no member before all have approved. If the members are to change
        // after this step, they wait for the decision, or else they would take a step in vain.
        let mut must_wait = [u8::from(is_change_planned || self.is_last(step.number))];
        let call = RawCall::new(Operation::AllReduce, None, &mut must_wait).op(Op::Max);
        match step.group.call_until_interrupted(call) {
            Ok(()) if must_wait == [1] => self.commit_and_wait(&step, true),
            Ok(()) => {
                self.send_vote(Vote { is_early: true, ..self.approval(step.epoch, step.number) });
                self.applied_steps += 1;
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::Regrouped => self.resolve_doubt(&step),
            Err(error) => Err(self.fail(error)),
        }
    }

    /// The epoch has ended after this member approved `step`. Others may have heard all approvals
    /// and applied the step, in which case this member must too. The next epoch shows that.
    fn resolve_doubt(&mut self, step: &RawStep) -> Result<bool> {
        self.step = None;
        self.min_epoch = step.epoch + 1;
        while self.step.is_none() {
            let (job, epoch) = self.wait_for_epoch()?;
            if epoch.dismissed {
                break;
            }
            self.form_epoch(job, &epoch)?;
        }
        Ok(self.applied_steps > step.number)
    }

    /// Has the coordinator record the steps that the members have applied: one whose early votes
    /// were cut short, or all those of a checkpoint.
    pub(crate) fn commit_applied_steps(&mut self, epoch: u32) -> Result<()> {
        self.send_vote(self.approval(epoch, self.applied_steps - 1));
        self.await_decision().map(drop)
    }

    /// Waits for the decision on the open vote, if there is one.
    pub(crate) fn await_decision(&mut self) -> Result<Decision> {
        let Some(vote) = self.open_vote.take() else { return Ok(Decision::default()) };
        let mut vote = vote.into_inner();
        let decision = (&mut vote).now_or_never();
        let decision = decision.unwrap_or_else(|| self.startup.wait("commit", async || vote.await));
        decision.map_err(|error| self.fail(error))
    }

    fn take_step(&mut self) -> Result<RawStep> {
        let step = self.step.clone().filter(|_| std::mem::take(&mut self.awaits_vote));
        step.ok_or_else(|| Error::invalid("there is no step to commit: take the next first"))
    }

    fn commit_and_wait(&mut self, step: &RawStep, approve: bool) -> Result<bool> {
        self.send_vote(Vote { approve, ..self.approval(step.epoch, step.number) });
        let is_committed = self.await_decision()?.is_committed;
        self.applied_steps += u64::from(is_committed);
        Ok(is_committed)
    }

    fn is_last(&self, step: u64) -> bool {
        step.saturating_add(1) >= self.final_step_count
    }

    fn approval(&self, epoch: u32, step: u64) -> Vote {
        Vote { epoch, step, approve: true, last: self.is_last(step), is_early: false }
    }

    fn send_vote(&mut self, vote: Vote) {
        let actors = self.startup.actors();
        let answer =
            actors.membership.send(StepVote { vote, timeout: actors.data_plane.timeout() });
        let stopped = |cause| Error::system("reach the membership actor", cause);
        let decision = answer.map(move |answer| answer.map_err(stopped)?).boxed();
        self.open_vote = Some(decision.into());
    }
}
