//! A member's part in an elastic job: it follows the epochs, and votes on each step.

use super::{Action, Link, Out, Round, State};
use allrail_actor::{Regroup, Verdict};
use allrail_proto::notice::News;
use allrail_proto::{Empty, Epoch, PendingCall, Trouble, VOTE_ROUND, View, Vote};
use allrail_types::{Error, ErrorKind, GroupId, Ranks};
use std::time::Duration;

/// The most fault reports that are kept to be sent again on a new stream.
const MAX_TROUBLES: usize = 64;

/// What only a member of an elastic job knows.
#[derive(Default)]
pub(super) struct Steps {
    /// The latest epoch, with the latest count of committed steps.
    pub epoch: Epoch,
    /// Why the previous epoch ended.
    cause: Option<Error>,
    /// The lowest acceptable epoch, while the member waits for one.
    wanted: Option<u32>,
    /// What that wait is for, in words.
    queue: String,
    /// The reported faults that no new epoch has resolved yet.
    troubles: Vec<Trouble>,
    retiring: bool,
    /// Since when the member has needed the coordinator and had no stream to it.
    stranded: Option<Duration>,
}

impl State {
    /// Waits for an epoch of at least `least` that has enough members, or for dismissal.
    pub fn await_epoch(&mut self, least: u32, timeout: Duration, now: Duration) {
        self.begin(Round { number: 0, part: None, task: "came", timeout, since: now });
        let Some(steps) = &mut self.steps else { return };
        steps.wanted = Some(least);
        if steps.epoch.number == 0 {
            self.send(Out::Readiness(Empty {}));
        }
        self.settle();
    }

    /// Votes on the next step, which this member has taken in `epoch`.
    pub fn vote(
        &mut self,
        epoch: u32,
        approve: bool,
        last: bool,
        timeout: Duration,
        now: Duration,
    ) {
        let Some(steps) = self.steps.as_ref().filter(|steps| steps.epoch.number == epoch) else {
            // No step is committed without this member's vote.
            return self.actions.push_back(Action::Decided(false));
        };
        let part = Some(Out::Vote(Vote { epoch, step: steps.epoch.step, approve, last }));
        self.begin(Round { number: VOTE_ROUND, part, task: "voted", timeout, since: now });
    }

    /// Asks to be dismissed at the next step boundary.
    pub fn retire(&mut self) {
        self.steps.iter_mut().for_each(|steps| steps.retiring = true);
        self.send(Out::Retirement(Empty {}));
    }

    /// Why `epoch` has ended, if it has.
    pub(super) fn end_of(&self, epoch: u32) -> Option<Error> {
        self.steps.as_ref().filter(|steps| steps.epoch.number != epoch)?.cause.clone()
    }

    /// Repeats on a new stream the messages that the previous stream may have lost.
    pub(super) fn resume(&mut self) {
        let Some(steps) = &self.steps else { return };
        let retirement = steps.retiring.then_some(Out::Retirement(Empty {}));
        let readiness = steps.wanted.map(|_| Out::Readiness(Empty {}));
        let troubles = steps.troubles.iter().cloned().map(Out::Trouble);
        let all: Vec<_> = troubles.chain(retirement).chain(readiness).collect();
        if steps.wanted.is_none() && self.round.take_if(|round| round.number == 0).is_some() {
            self.actions.push_back(Action::Admitted(View::default()));
        }
        all.into_iter().for_each(|message| self.send(message));
    }

    pub(super) fn show_queue(&mut self, present: u32) {
        let (Some(steps), Some(application)) = (&mut self.steps, &self.setup.application) else {
            return;
        };
        steps.queue = match application.min_size {
            least if present < least => {
                format!("more members: the job has {present} of at least {least}")
            }
            _ => "a step boundary at which the job has room".into(),
        };
        self.actions.push_back(Action::Progress(format!("waiting for {}", steps.queue)));
    }

    pub(super) fn enter(&mut self, epoch: Epoch) {
        let Some(steps) = self.steps.as_mut().filter(|_| !self.over) else { return };
        let before = steps.epoch.number;
        let step = epoch.step;
        if epoch.number > before && !steps.epoch.dismissed {
            let Some(tenants) = tenants(&epoch, self.setup.rank, self.setup.world_size) else {
                let message = "the coordinator's epoch does not fit this job";
                return self.fail(Error::new(ErrorKind::Protocol, message));
            };
            let (ranks, why) =
                epoch.cause.as_ref().map_or((&[][..], " as planned".into()), |cause| {
                    (&cause.ranks[..], format!(": {}", cause.message))
                });
            let error = Error::blaming(
                ErrorKind::Regrouped,
                ranks,
                format!("epoch {before} has ended{why}"),
            );
            // A report of a lost peer stays valid for as long as that peer is still a member.
            steps.troubles.retain(|Trouble { epoch, fault, .. }| {
                let stays = |&seat: &u32| {
                    tenants.get(seat as usize).is_some_and(|since| (1..=*epoch).contains(since))
                };
                fault.iter().any(|fault| {
                    Error::from(fault).kind() == ErrorKind::RankLost
                        && fault.ranks.iter().any(stays)
                })
            });
            let regroup =
                Regroup { epoch: epoch.number, tenants: tenants.into(), error: error.clone() };
            let dismissed = epoch.dismissed;
            steps.epoch = epoch;
            steps.cause = Some(error.clone());
            self.admitted = true;
            if dismissed {
                self.go_without_coordinator();
            }
            self.actions.push_back(Action::Verdict(Verdict::Regrouped(regroup)));
            if self.round.take_if(|round| (1..VOTE_ROUND).contains(&round.number)).is_some() {
                self.actions.push_back(Action::Agreed(Err(error)));
            }
        }
        self.count(step);
    }

    /// Records that `step` steps have been committed.
    pub(super) fn count(&mut self, step: u64) {
        self.steps.iter_mut().for_each(|steps| steps.epoch.step = steps.epoch.step.max(step));
        self.settle();
    }

    /// Ends the vote or the wait for an epoch, if the coordinator's messages have decided it.
    fn settle(&mut self) {
        let Some(Steps { epoch, wanted, .. }) = &mut self.steps else { return };
        let action = match self.round.as_ref().map(|round| &round.part) {
            Some(Some(Out::Vote(vote))) if epoch.step > vote.step || epoch.number > vote.epoch => {
                Action::Decided(epoch.step > vote.step)
            }
            Some(None)
                if wanted
                    .take_if(|least| epoch.dismissed || (epoch.running && epoch.number >= *least))
                    .is_some() =>
            {
                Action::Entered(
                    self.welcome.as_ref().map_or(0, |welcome| welcome.job),
                    epoch.clone(),
                )
            }
            _ => return,
        };
        self.round = None;
        self.actions.push_back(action);
    }

    /// Handles `error` and returns true, if the job is elastic and can continue after such an
    /// error.
    pub(super) fn survives(&mut self, error: &Error, epoch: u32) -> bool {
        use ErrorKind::{Protocol, RankLeft, RankLost, System, Timeout};
        let Some(steps) = self.steps.as_mut().filter(|_| !self.over) else { return false };
        match error.kind() {
            System => self.fail(error.clone()),
            RankLost | RankLeft | Timeout | Protocol => {
                let trouble = Trouble { epoch, fault: Some(error.into()), is_silence: false };
                let blamed = |trouble: &Trouble| {
                    trouble.fault.as_ref().map(|fault| (fault.kind, fault.ranks.clone()))
                };
                let is_news = steps.troubles.iter().all(|known| blamed(known) != blamed(&trouble));
                if is_news && steps.troubles.len() < MAX_TROUBLES {
                    steps.troubles.extend((epoch == steps.epoch.number).then(|| trouble.clone()));
                    self.send(Out::Trouble(trouble));
                }
            }
            _ => return false,
        }
        true
    }

    /// Reports a silent peer. The report is not repeated on a later stream: the silence may end
    /// with the outage, and is reported again if not.
    pub(super) fn report_silence(&mut self, error: &Error, epoch: u32, now: Duration) {
        if self.has_heard_steadily(now) {
            self.send(Out::Trouble(Trouble { epoch, fault: Some(error.into()), is_silence: true }));
        }
    }

    /// The message for the coordinator when this member fails. An elastic job continues without it.
    pub(super) fn last_words(&self, error: &Error) -> Out {
        let Some(steps) = &self.steps else { return Out::Notice(News::Fault(error.into()).into()) };
        let rank = self.setup.rank;
        let own =
            Error::blaming(ErrorKind::System, &[rank], format!("rank {rank} has failed: {error}"));
        let fault = Some((&own).into());
        Out::Trouble(Trouble { epoch: steps.epoch.number, fault, is_silence: false })
    }

    pub(super) fn watch_steps(&mut self, now: Duration) {
        let Some(steps) = &mut self.steps else { return };
        let is_away = !matches!(self.link, Link::Up);
        let needs = is_away && (self.round.is_some() || !steps.troubles.is_empty());
        steps.stranded = needs.then(|| steps.stranded.unwrap_or(now));
        let overdue = self.round.as_mut().filter(|round| now - round.since >= round.timeout);
        let silence = || {
            format!("no word from the coordinator at {}: {}", self.setup.coordinator, self.problem)
        };
        let message = match overdue {
            _ if steps.stranded.is_some_and(|since| now - since >= self.setup.patience) => {
                format!("timed out after {:?}: {}", self.setup.patience, silence())
            }
            Some(Round { number: 0, timeout, .. }) if is_away => {
                format!("timed out after {timeout:?}: {}", silence())
            }
            Some(Round { number: 0, timeout, .. }) => {
                format!("timed out after {timeout:?} of waiting for {}", steps.queue)
            }
            Some(round) if !is_away && !self.missing.is_empty() => {
                let Epoch { number, step, .. } = steps.epoch;
                let late = Ranks(&self.missing);
                let Round { timeout, task, .. } = &*round;
                let is_vote = round.number == VOTE_ROUND;
                let setting = if is_vote { "ALLRAIL_TIMEOUT" } else { "ALLRAIL_STARTUP_TIMEOUT" };
                let message = format!(
                    "step {step} timed out after {timeout:?}: {late} never {task} ({setting})"
                );
                round.since = now;
                return self.report(
                    &Error::blaming(ErrorKind::Timeout, &self.missing, message),
                    number,
                    now,
                );
            }
            _ => return,
        };
        self.fail(Error::new(ErrorKind::Timeout, message + " (ALLRAIL_STARTUP_TIMEOUT)"));
    }

    /// The vote or the round in which this member waits for others, for status reports.
    pub fn pending(&self, now: Duration) -> Option<PendingCall> {
        let epoch = &self.steps.as_ref()?.epoch;
        let round = self.round.as_ref()?;
        let name = if round.number == VOTE_ROUND { "commit" } else { "regroup" };
        (!self.missing.is_empty()).then(|| PendingCall {
            group: GroupId::of_epoch(epoch.number).to_string(),
            sequence: epoch.step,
            operation: name.into(),
            seconds: (now - round.since).as_secs_f64(),
            needs: self.missing.clone(),
            barrier: Some(name.into()),
            awaited: true,
            ..PendingCall::default()
        })
    }
}

/// For each seat, the epoch in which its member joined. `None` if `epoch` is inconsistent, or if it
/// neither includes nor dismisses seat `me`.
fn tenants(epoch: &Epoch, me: u32, seats: u32) -> Option<Vec<u32>> {
    let mut tenants = vec![0; seats as usize];
    for (&seat, &since) in epoch.seats.iter().zip(&epoch.since) {
        *tenants.get_mut(seat as usize).filter(|known| **known == 0 && since != 0)? = since;
    }
    (epoch.seats.len() == epoch.since.len() && (tenants[me as usize] == 0) == epoch.dismissed)
        .then_some(tenants)
}
