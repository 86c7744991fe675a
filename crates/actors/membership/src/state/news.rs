//! Faults and departures: how a member announces its own, and applies those that are confirmed.

use super::{Action, MembershipState, StreamState, ToCoordinator};
use allrail_actor::{JobChange, Report};
use allrail_proto::Departure;
use allrail_proto::notice::News;
use allrail_types::{Error, ErrorKind, GroupId, Member, stretch};
use std::time::Duration;

/// How long the coordinator has to confirm news before the peers are told directly.
const CONFIRM_LIMIT: Duration = Duration::from_millis(250);
/// The same limit for a departure, and for a peer that seems lost but may have left. It is longer,
/// so that a busy coordinator does not make a departure look like a loss.
const DEPARTURE_LIMIT: Duration = Duration::from_secs(3);

impl MembershipState {
    /// Fails the job with `error`, unless another cause comes first. In an elastic job, the error
    /// may end only the `epoch` in which it was found.
    pub fn report(&mut self, error: &Error, epoch: u32, now: Duration) {
        self.handle_report(&Report::new(error.clone(), epoch), now);
    }

    /// Like [`report`](Self::report), for a fault whose only evidence may be silence.
    pub fn handle_report(&mut self, Report { error, epoch, is_silence }: &Report, now: Duration) {
        if *is_silence && self.elastic.is_some() {
            return self.report_silence(error, *epoch, now);
        }
        let rank = self.config.rank;
        let own = (error.kind() == ErrorKind::System).then(|| {
            Error::blaming(
                ErrorKind::System,
                &[rank],
                format!("{}: {error}", self.config.names.one(rank)),
            )
        });
        let error = own.as_ref().unwrap_or(error);
        if self.handle_survivable(error, *epoch) {
            return;
        }
        let fault = News::Fault(error.into());
        if self.has_unconfirmed_fault() {
            // A real loss is found again, but most other faults are found only once.
            if error.kind() != ErrorKind::RankLost {
                self.held_fault.get_or_insert(fault);
            }
        } else if !self.blames_only_leavers(&fault) {
            let may_have_left = error.kind() == ErrorKind::RankLost && !self.has_no_coordinator;
            let wait = if may_have_left { DEPARTURE_LIMIT } else { CONFIRM_LIMIT };
            self.announce(fault, now + stretch(wait, self.round_trip()));
        }
    }

    /// Leaves the job, having completed this many calls in each group. The coordinator gets at most
    /// half of `limit` to confirm that.
    pub fn leave(&mut self, call_counts: Vec<(GroupId, u64)>, limit: Duration, now: Duration) {
        let calls = call_counts.into_iter().map(|(group, calls)| (group.0, calls)).collect();
        // With no stream, no fault can overtake a departure, so there is nothing to wait for.
        let wait = match self.stream {
            StreamState::Up => stretch(DEPARTURE_LIMIT, self.round_trip()).min(limit / 2),
            _ => Duration::ZERO,
        };
        self.announce(News::Departure(Departure { member: self.config.rank, calls }), now + wait);
        self.tick(now);
    }

    pub(super) fn announce(&mut self, news: News, notify_at: Duration) {
        if !self.has_ended {
            self.send(ToCoordinator::Notice(news.clone().into()));
            self.unconfirmed.push((news, Some(notify_at)));
        }
    }

    /// A leaver needs nobody any more, and nobody waits to tell it who else has left. So it does
    /// not take a peer that is gone for lost.
    pub(super) fn is_leaving(&self) -> bool {
        self.unconfirmed.iter().any(|(news, _)| matches!(news, News::Departure(_)))
    }

    fn has_unconfirmed_fault(&self) -> bool {
        self.unconfirmed.iter().any(|(news, _)| matches!(news, News::Fault(_)))
    }

    /// Whether `news` reports as lost only members that have left, which is why their links closed.
    pub(super) fn blames_only_leavers(&self, news: &News) -> bool {
        let lost = reported_lost(news);
        !lost.is_empty() && lost.iter().all(|rank| self.left.contains(rank))
    }

    /// Applies a confirmed fault or departure, from the coordinator or a peer.
    pub fn apply_news(&mut self, news: News) {
        match news {
            _ if self.has_ended || self.blames_only_leavers(&news) => {}
            News::Fault(fault) => self.fail(Error::from(&fault)),
            News::Departure(Departure { member, .. }) if member == self.config.rank => self.end(),
            News::Departure(Departure { member, calls }) => {
                if member < self.config.world_size && self.left.insert(member) {
                    let unconfirmed = std::mem::take(&mut self.unconfirmed);
                    self.unconfirmed = unconfirmed
                        .into_iter()
                        .filter(|(news, _)| !self.blames_only_leavers(news))
                        .collect();
                    let is_cleared = !self.has_unconfirmed_fault();
                    if let Some(fault) = self.held_fault.take_if(|_| is_cleared) {
                        self.announce(fault, self.now + stretch(CONFIRM_LIMIT, self.round_trip()));
                    }
                    let call_counts =
                        calls.into_iter().map(|(group, calls)| (GroupId(group), calls)).collect();
                    self.actions.push_back(Action::JobChange(JobChange::Left(member, call_counts)));
                }
            }
        }
    }

    /// The coordinator will confirm nothing, so the peers need not wait for it.
    pub(super) fn notify_soon(&mut self, now: Duration) {
        let soon = now + stretch(CONFIRM_LIMIT, self.round_trip());
        let deadlines = self.unconfirmed.iter_mut().filter_map(|(_, at)| at.as_mut());
        deadlines.for_each(|at| *at = soon.min(*at));
    }

    pub(super) fn notify_unconfirmed(&mut self, now: Duration) {
        let is_leaving = self.is_leaving();
        let soon = now + stretch(DEPARTURE_LIMIT, self.round_trip());
        let not_before = self.coordinator_deadline(now).unwrap_or_default().min(soon);
        for (news, notify_at) in &mut self.unconfirmed {
            let lost = reported_lost(news);
            if !lost.is_empty() {
                // The peer may have left, and have told only the coordinator.
                notify_at.iter_mut().for_each(|at| *at = not_before.max(*at));
            }
            let is_due = notify_at.take_if(|at| now >= *at).is_some();
            if !is_due || (is_leaving && !lost.is_empty()) {
                continue;
            }
            let peers = (0..self.same_host.len() as Member).filter(|peer| {
                *peer != self.config.rank && !self.left.contains(peer) && !lost.contains(peer)
            });
            self.actions.push_back(Action::Notify(news.clone(), peers.collect()));
        }
    }
}

/// The members that `news` reports as lost.
fn reported_lost(news: &News) -> &[Member] {
    match news {
        News::Fault(fault) if Error::from(fault).kind() == ErrorKind::RankLost => &fault.ranks,
        _ => &[],
    }
}
