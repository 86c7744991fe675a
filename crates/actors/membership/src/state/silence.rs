//! Heartbeats, and whom a member blames for silence: the coordinator, a peer or itself.

use super::{Action, Heartbeats, MembershipState, StreamState, ToCoordinator};
use allrail_actor::{SILENCE_WARNING, is_outnumbered, lost_to_silence, silence_limit};
use allrail_proto::notice::News;
use allrail_proto::{Echo, Heartbeat, Pong};
use allrail_types::{Error, ErrorKind, Member, stretch};
use std::collections::BTreeSet;
use std::time::Duration;

/// The longest time between heartbeats.
const HEARTBEAT_PERIOD: Duration = Duration::from_millis(500);
/// When the coordinator has not answered for this long, a member starts to ping its peers.
const OVERDUE: Duration = Duration::from_secs(2);
/// Queues and losses make some round trips this many times as long as others. A higher peak was an
/// outage or a pause, and must not slow down the next failover.
const MAX_PEAK_RATIO: u32 = 32;
/// How many peers on other hosts are pinged to find out which side is cut off.
const REMOTE_PINGS: usize = 3;

impl MembershipState {
    /// The job's longest round trip.
    pub fn round_trip(&self) -> Duration {
        self.heartbeats.round_trip
    }

    /// This member's answer to a ping.
    pub fn pong(&self, now: Duration) -> Pong {
        Pong {
            left: self.has_ended,
            hears_coordinator: !self.has_ended
                && now - self.heartbeats.heard < self.overdue_after(),
            fault: self.cause.as_ref().filter(|_| self.elastic.is_none()).map(Into::into),
            ..Pong::default()
        }
    }

    /// Handles a peer's answer to a ping. `pong` is `None` if the peer's process is gone.
    pub fn pinged(&mut self, peer: Member, pong: Option<Pong>, now: Duration) {
        let Some(Pong { hears_coordinator, fault, .. }) = pong else {
            let error =
                self.config.names.lost(peer, "its process ended without closing its communicator");
            return self.report(&error, 0, now);
        };
        self.heartbeats.answers.insert(peer, (now, hears_coordinator));
        if let Some((_, heard)) =
            self.heartbeats.watched.as_mut().filter(|watched| watched.0 == peer)
        {
            *heard = now;
        }
        fault.into_iter().for_each(|fault| self.apply_news(News::Fault(fault)));
    }

    fn timeout(&self) -> Duration {
        self.config.heartbeat_timeout.time
    }

    fn overdue_after(&self) -> Duration {
        stretch(OVERDUE, self.round_trip()).min(self.timeout() / 4)
    }

    /// When to stop waiting for a coordinator that has fallen silent, if it has.
    pub(super) fn coordinator_deadline(&self, now: Duration) -> Option<Duration> {
        let heard = self.heartbeats.heard;
        (!self.has_no_coordinator && now - heard >= self.overdue_after())
            .then(|| heard + silence_limit(self.timeout()))
    }

    pub(super) fn note_coordinator_heard(&mut self, now: Duration) {
        if now - self.heartbeats.heard >= self.timeout() / 2 {
            self.heartbeats.steady_since = now;
        }
        self.heartbeats.heard = now;
        self.heartbeats.watched = None;
    }

    /// Whether this member has heard the coordinator throughout the last timeout. If not, its own
    /// network may be why a peer was silent.
    pub(super) fn has_heard_steadily(&self, now: Duration) -> bool {
        let Heartbeats { heard, steady_since, .. } = self.heartbeats;
        now - heard < self.timeout() / 2 && now - steady_since >= self.timeout()
    }

    pub(super) fn send_heartbeat(&mut self, now: Duration) {
        self.heartbeats.next_heartbeat_at = now + HEARTBEAT_PERIOD.min(self.timeout() / 20);
        let round_trip_us = self.heartbeats.own_round_trip.unwrap_or_default().as_micros() as u64;
        self.send(ToCoordinator::Heartbeat(Heartbeat {
            sent_us: now.as_micros() as u64,
            round_trip_us,
        }));
    }

    pub(super) fn handle_echo(&mut self, echo: Echo, now: Duration) {
        let sample = now.saturating_sub(Duration::from_micros(echo.sent_us));
        let before = self.heartbeats.own_round_trip;
        let own = before.map_or(sample, |before| (7 * before + sample) / 8);
        let own = own.clamp(sample, sample.saturating_mul(MAX_PEAK_RATIO));
        self.heartbeats.own_round_trip = Some(own);
        self.heartbeats.round_trip = own
            .max(Duration::from_micros(echo.round_trip_us))
            .min(allrail_grpc::RoundTrip::LONGEST);
        if before.is_none() {
            // Report the first measurement at once: the others need it for the rest of start-up.
            self.send_heartbeat(now);
        }
        let silent = BTreeSet::from_iter(echo.silent);
        // Only the lowest rank on this side warns. In an elastic job the coordinator does instead.
        let me = self.config.rank;
        let is_apart = |rank| silent.contains(&rank) != silent.contains(&me);
        let is_first = (0..me).all(|rank| is_apart(rank) || self.left.contains(&rank));
        self.note_silent(silent, is_first && self.elastic.is_none());
    }

    fn note_silent(&mut self, mut silent: BTreeSet<Member>, warns: bool) {
        silent.retain(|rank| !self.left.contains(rank));
        let new = Vec::from_iter(silent.difference(&self.heartbeats.silent).copied());
        self.heartbeats.silent = silent;
        let what = match new[..] {
            [] => return,
            [rank] if rank == self.config.rank => "has heard no other host",
            _ if new.contains(&self.config.rank) => "have heard no other host",
            [_] => "has sent no heartbeat",
            _ => "have sent no heartbeat",
        };
        let who = self.config.names.many(&new);
        let timeout = self.timeout();
        let line = format!(
            "{who} {what} for {SILENCE_WARNING:?}; the job waits up to {timeout:?} (ALLRAIL_HEARTBEAT_TIMEOUT)"
        );
        self.actions.extend(warns.then_some(Action::Warn(line)));
    }

    /// Sends heartbeats and pings, and warns of or reports a rank that is silent.
    pub(super) fn watch_silence(&mut self, now: Duration) {
        if now >= self.heartbeats.next_heartbeat_at {
            self.send_heartbeat(now);
            self.ping_peers(now);
        }
        let watched = self.heartbeats.watched.filter(|(peer, _)| !self.left.contains(peer));
        let suspect =
            self.is_coordinator_in_rank_0().then_some((0, self.heartbeats.heard)).or(watched);
        let Some((suspect, heard)) = suspect else { return };
        let culprit = if self.is_cut_off(now) { self.config.rank } else { suspect };
        if now - heard >= silence_limit(self.timeout()) && self.unconfirmed.is_empty() {
            let error = self.blame_for_silence(suspect, now);
            self.announce(News::Fault((&error).into()), now);
        } else if now - self.heartbeats.heard >= SILENCE_WARNING {
            let is_silent = now - heard >= SILENCE_WARNING;
            // Every rank notices that rank 0 is silent, so only the first on each host warns.
            let is_apart =
                |rank| !self.same_host.get(rank as usize).is_some_and(|&same_host| same_host);
            let is_first = !self.is_coordinator_in_rank_0()
                || (1..self.config.rank).all(|rank| is_apart(rank) || self.left.contains(&rank));
            self.note_silent(BTreeSet::from_iter(is_silent.then_some(culprit)), is_first);
        }
    }

    fn blame_for_silence(&self, suspect: Member, now: Duration) -> Error {
        let me = self.config.rank;
        let timeout = self.timeout();
        if self.is_cut_off(now) {
            lost_to_silence(&self.config.names, me, "heard no other host", timeout)
        } else if self.is_coordinator_in_rank_0() && self.recent_answers(now).any(|hears| hears) {
            lost_to_silence(&self.config.names, me, "been the only one not to hear rank 0", timeout)
        } else {
            lost_to_silence(&self.config.names, suspect, "sent no heartbeat", timeout)
        }
    }

    /// For each peer that has answered recently, whether it hears the coordinator.
    fn recent_answers(&self, now: Duration) -> impl Iterator<Item = bool> {
        let answers = self.heartbeats.answers.values();
        answers.filter(move |(at, _)| now - *at < self.timeout() / 4).map(|&(_, hears)| hears)
    }

    /// Whether this member hears neither the coordinator nor another host, and its own host has
    /// fewer than half of the ranks.
    fn is_cut_off(&self, now: Duration) -> bool {
        let since = (now.saturating_sub(SILENCE_WARNING.min(self.timeout()) / 2))
            .max(self.heartbeats.heard);
        let present = || (0..).zip(&self.same_host).filter(|(rank, _)| !self.left.contains(rank));
        let has_answered =
            |rank| self.heartbeats.answers.get(&rank).is_some_and(|&(at, _)| at >= since);
        since > self.heartbeats.heard
            && is_outnumbered(present().filter(|peer| *peer.1).count(), present().count())
            && present().all(|(rank, &is_local)| is_local || !has_answered(rank))
    }

    /// While no coordinator counts heartbeats, each member pings the next. If the watched rank is
    /// silent, the member also pings a few other hosts, to find out which side is cut off.
    fn ping_peers(&mut self, now: Duration) {
        let me = self.config.rank;
        let size = self.same_host.len() as u32;
        // The coordinator's silence counts towards the peer's, as both may have stopped together.
        let since = now.saturating_sub(self.overdue_after()).max(self.heartbeats.heard);
        if matches!(self.stream, StreamState::Up) && since == self.heartbeats.heard {
            return;
        }
        let others =
            (1..size).map(|step| (me + step) % size).filter(|peer| !self.left.contains(peer));
        let Some(next) = others.clone().next() else { return };
        let watched =
            self.heartbeats.watched.filter(|watched| watched.0 == next).unwrap_or((next, since));
        let heard = if self.is_coordinator_in_rank_0() { self.heartbeats.heard } else { watched.1 };
        let mut peers = BTreeSet::from([next]);
        if now - heard >= self.overdue_after() {
            let remote = Vec::from_iter(others.filter(|&peer| !self.same_host[peer as usize]));
            peers.extend(remote.iter().step_by(remote.len().div_ceil(REMOTE_PINGS).max(1)));
        }
        self.heartbeats.watched = Some(watched);
        self.actions.extend(peers.into_iter().map(Action::Ping));
    }

    /// Blames this member for a lost peer, if this member was suspended or cut off for about the
    /// timeout. The others have then dropped it without being able to tell it, and so seem lost.
    pub(super) fn blame_self_if_dropped(&self, error: Error, now: Duration) -> Error {
        let me = self.config.rank;
        let timeout = self.timeout();
        let is_long = |gap: Duration| gap >= timeout * 3 / 4;
        if error.kind() != ErrorKind::RankLost
            || self.elastic.is_some()
            || error.ranks() == [me as usize]
        {
            error
        } else if self.just_suspended.is_some_and(is_long) {
            // Keep the original error, which is the real cause if the whole job was suspended.
            let own = lost_to_silence(&self.config.names, me, "sent no heartbeat", timeout);
            let message = format!("{own}, and on waking has found that {error}");
            Error::blaming(own.kind(), &[me], message)
        } else if self.is_coordinator_in_rank_0()
            && is_long(now - self.heartbeats.heard)
            && self.is_cut_off(now)
        {
            lost_to_silence(&self.config.names, me, "heard no other host", timeout)
        } else {
            error
        }
    }
}
