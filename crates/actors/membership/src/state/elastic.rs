//! A member's part in an elastic job: it follows the epochs, and votes on each step.

use super::{Action, ElasticProgress, MembershipState, Round, StreamState, ToCoordinator};
use allrail_actor::{JobChange, Regroup};
use allrail_proto::notice::News;
use allrail_proto::{Commit, Empty, Epoch, PendingCall, Trouble, VOTE_ROUND, View, Vote};
use allrail_types::{Error, ErrorKind, GroupId};
use std::time::Duration;

/// The most fault reports that are kept to be sent again on a new stream.
const MAX_FAULT_REPORTS: usize = 64;

impl MembershipState {
    /// Waits for an epoch of at least `least` that has enough members, or for dismissal.
    pub fn await_epoch(&mut self, least: u32, timeout: Duration, now: Duration) {
        self.begin(Round { number: 0, part: None, task: "came", timeout, since: now });
        let Some(elastic) = &mut self.elastic else { return };
        elastic.wanted = Some(least);
        if elastic.epoch.number == 0 {
            self.send(ToCoordinator::Readiness(Empty {}));
        }
        self.try_finish_wait();
    }

    /// Votes on a step.
    pub fn vote(&mut self, vote: Vote, timeout: Duration, now: Duration) {
        if self.elastic.as_ref().is_none_or(|elastic| elastic.epoch.number != vote.epoch) {
            // No step is committed without this member's vote.
            return self.actions.push_back(Action::Decided(false));
        }
        let part = Some(ToCoordinator::Vote(vote));
        self.begin(Round { number: VOTE_ROUND, part, task: "voted", timeout, since: now });
    }

    /// Asks to be dismissed at the next step boundary.
    pub fn retire(&mut self) {
        self.elastic.iter_mut().for_each(|elastic| elastic.retiring = true);
        self.send(ToCoordinator::Retirement(Empty {}));
    }

    /// Why `epoch` has ended, if it has.
    pub(super) fn end_of(&self, epoch: u32) -> Option<Error> {
        self.elastic.as_ref().filter(|elastic| elastic.epoch.number != epoch)?.cause.clone()
    }

    /// Repeats on a new stream the messages that the previous stream may have lost.
    pub(super) fn resend_elastic(&mut self) {
        let Some(elastic) = &self.elastic else { return };
        let retirement = elastic.retiring.then_some(ToCoordinator::Retirement(Empty {}));
        let readiness = elastic.wanted.map(|_| ToCoordinator::Readiness(Empty {}));
        let fault_reports = elastic.fault_reports.iter().cloned().map(ToCoordinator::Trouble);
        let all: Vec<_> = fault_reports.chain(retirement).chain(readiness).collect();
        if elastic.wanted.is_none() && self.round.take_if(|round| round.number == 0).is_some() {
            self.actions.push_back(Action::Admitted(View::default()));
        }
        all.into_iter().for_each(|message| self.send(message));
    }

    pub(super) fn show_admission_wait(&mut self, present: u32) {
        let (Some(elastic), Some(application)) = (&mut self.elastic, &self.config.application)
        else {
            return;
        };
        elastic.waiting_for = match application.min_size {
            least if present < least => {
                format!("more members: the job has {present} of at least {least}")
            }
            _ => "a step boundary at which the job has room".into(),
        };
        self.actions.push_back(Action::Progress(format!("waiting for {}", elastic.waiting_for)));
    }

    pub(super) fn enter_epoch(&mut self, epoch: Epoch) {
        let Some(elastic) = self.elastic.as_mut().filter(|_| !self.has_ended) else { return };
        let before = elastic.epoch.number;
        let step = epoch.step;
        if epoch.number > before && !elastic.epoch.dismissed {
            let Some(join_epochs) = join_epochs(&epoch, self.config.rank, self.config.world_size)
            else {
                let message = "the coordinator's epoch does not fit this job";
                return self.fail(Error::new(ErrorKind::Protocol, message));
            };
            for (&seat, &since) in epoch.seats.iter().zip(&epoch.since) {
                if since > before && seat != self.config.rank {
                    self.config.names.forget(seat);
                }
            }
            let (ranks, why) =
                epoch.cause.as_ref().map_or((&[][..], " as planned".into()), |cause| {
                    (&cause.ranks[..], format!(": {}", cause.message))
                });
            let message = format!("epoch {before} has ended{why}");
            let error = Error::blaming(ErrorKind::Regrouped, ranks, message);
            // A report of a lost peer stays valid for as long as that peer is still a member.
            elastic.fault_reports.retain(|Trouble { epoch, fault, .. }| {
                let stays = |&seat: &u32| {
                    join_epochs.get(seat as usize).is_some_and(|since| (1..=*epoch).contains(since))
                };
                fault.iter().any(|fault| {
                    Error::from(fault).kind() == ErrorKind::RankLost
                        && fault.ranks.iter().any(stays)
                })
            });
            let regroup = Regroup {
                epoch: epoch.number,
                join_epochs: join_epochs.into(),
                error: error.clone(),
            };
            let dismissed = epoch.dismissed;
            elastic.epoch = epoch;
            elastic.cause = Some(error.clone());
            self.admitted = true;
            if dismissed {
                self.go_without_coordinator();
            }
            self.actions.push_back(Action::JobChange(JobChange::Regrouped(regroup)));
            if self.round.take_if(|round| (1..VOTE_ROUND).contains(&round.number)).is_some() {
                self.actions.push_back(Action::RoundEnded(Err(error)));
            }
        }
        self.record_commit(step);
    }

    /// Whether the latest commit said that the members are to change.
    pub fn is_change_planned(&self) -> bool {
        self.elastic.as_ref().is_some_and(|elastic| elastic.is_change_planned)
    }

    pub(super) fn handle_commit(&mut self, Commit { step, is_change_planned }: Commit) {
        self.elastic.iter_mut().for_each(|elastic| elastic.is_change_planned = is_change_planned);
        self.record_commit(step);
    }

    /// Records that `step` steps have been committed.
    fn record_commit(&mut self, step: u64) {
        let Some(elastic) = &mut self.elastic else { return };
        elastic.epoch.step = elastic.epoch.step.max(step);
        self.try_finish_wait();
    }

    /// Ends the vote or the wait for an epoch, if the coordinator's messages have decided it.
    fn try_finish_wait(&mut self) {
        let Some(ElasticProgress { epoch, wanted, .. }) = &mut self.elastic else { return };
        let action = match self.round.as_ref().map(|round| &round.part) {
            Some(Some(ToCoordinator::Vote(vote)))
                if epoch.step > vote.step || epoch.number > vote.epoch =>
            {
                Action::Decided(epoch.step > vote.step)
            }
            Some(None)
                if wanted
                    .take_if(|least| epoch.dismissed || (epoch.running && epoch.number >= *least))
                    .is_some() =>
            {
                let job = self.welcome.as_ref().map_or(0, |welcome| welcome.job);
                Action::Entered(job, epoch.clone())
            }
            _ => return,
        };
        self.round = None;
        self.actions.push_back(action);
    }

    /// Handles `error` and returns true, if the job is elastic and can survive such an error.
    pub(super) fn handle_survivable(&mut self, error: &Error, epoch: u32) -> bool {
        use ErrorKind::{Mismatch, Protocol, RankLeft, RankLost, System, Timeout};
        let Some(elastic) = self.elastic.as_mut().filter(|_| !self.has_ended) else { return false };
        match error.kind() {
            System => self.fail(error.clone()),
            // A member that has been dropped may answer a question about its last call late, and
            // differently. A real mismatch comes again when the step is repeated.
            Mismatch if epoch < elastic.epoch.number => {}
            RankLost | RankLeft | Timeout | Protocol => {
                let report = Trouble { epoch, fault: Some(error.into()), is_silence: false };
                let blamed = |report: &Trouble| {
                    report.fault.as_ref().map(|fault| (fault.kind, fault.ranks.clone()))
                };
                let is_new =
                    elastic.fault_reports.iter().all(|known| blamed(known) != blamed(&report));
                if is_new && elastic.fault_reports.len() < MAX_FAULT_REPORTS {
                    let is_current = epoch == elastic.epoch.number;
                    elastic.fault_reports.extend(is_current.then(|| report.clone()));
                    self.send(ToCoordinator::Trouble(report));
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
            let fault = Some(error.into());
            self.send(ToCoordinator::Trouble(Trouble { epoch, fault, is_silence: true }));
        }
    }

    /// The message for the coordinator when this member fails. An elastic job continues without it.
    pub(super) fn failure_message(&self, error: &Error) -> ToCoordinator {
        let Some(elastic) = &self.elastic else {
            return ToCoordinator::Notice(News::Fault(error.into()).into());
        };
        let rank = self.config.rank;
        let own =
            self.config.names.blame(ErrorKind::System, rank, format_args!("has failed: {error}"));
        let fault = Some((&own).into());
        ToCoordinator::Trouble(Trouble { epoch: elastic.epoch.number, fault, is_silence: false })
    }

    pub(super) fn check_elastic_deadlines(&mut self, now: Duration) {
        let Some(elastic) = &mut self.elastic else { return };
        let is_away = !matches!(self.stream, StreamState::Up);
        let needs = is_away && (self.round.is_some() || !elastic.fault_reports.is_empty());
        elastic.blocked_since = needs.then(|| elastic.blocked_since.unwrap_or(now));
        let overdue = self.round.as_mut().filter(|round| now - round.since >= round.timeout);
        let silence = || {
            format!("no word from the coordinator at {}: {}", self.config.coordinator, self.problem)
        };
        let message = match overdue {
            _ if elastic
                .blocked_since
                .is_some_and(|since| now - since >= self.config.startup_timeout) =>
            {
                format!("timed out after {:?}: {}", self.config.startup_timeout, silence())
            }
            Some(Round { number: 0, timeout, .. }) if is_away => {
                format!("timed out after {timeout:?}: {}", silence())
            }
            Some(Round { number: 0, timeout, .. }) => {
                format!("timed out after {timeout:?} of waiting for {}", elastic.waiting_for)
            }
            Some(round) if !is_away && !self.missing.is_empty() => {
                let Epoch { number, step, .. } = elastic.epoch;
                let late = self.config.names.many(&self.missing);
                let Round { timeout, task, .. } = &*round;
                let is_vote = round.number == VOTE_ROUND;
                let setting = if is_vote { "ALLRAIL_TIMEOUT" } else { "ALLRAIL_STARTUP_TIMEOUT" };
                let message = format!(
                    "step {step} timed out after {timeout:?}: {late} never {task} ({setting})"
                );
                round.since = now;
                let error = Error::blaming(ErrorKind::Timeout, &self.missing, message);
                return self.report(&error, number, now);
            }
            _ => return,
        };
        self.fail(Error::new(ErrorKind::Timeout, message + " (ALLRAIL_STARTUP_TIMEOUT)"));
    }

    /// The vote or the round in which this member waits for others, for status reports.
    pub fn pending(&self, now: Duration) -> Option<PendingCall> {
        let epoch = &self.elastic.as_ref()?.epoch;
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
fn join_epochs(epoch: &Epoch, me: u32, seats: u32) -> Option<Vec<u32>> {
    let mut join_epochs = vec![0; seats as usize];
    for (&seat, &since) in epoch.seats.iter().zip(&epoch.since) {
        *join_epochs.get_mut(seat as usize).filter(|known| **known == 0 && since != 0)? = since;
    }
    (epoch.seats.len() == epoch.since.len() && (join_epochs[me as usize] == 0) == epoch.dismissed)
        .then_some(join_epochs)
}
