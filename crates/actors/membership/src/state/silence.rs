//! Heartbeats, and whom a member blames for silence: the coordinator, a peer or itself.

use super::{Action, Link, Out, State};
use allrail_actor::{SILENCE_WARNING, is_outnumbered, lost_to_silence, silence_limit};
use allrail_proto::notice::News;
use allrail_proto::{Echo, Heartbeat, Pong};
use allrail_types::{Error, ErrorKind, Member, Ranks, stretch};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The longest time between heartbeats.
const BEAT_PERIOD: Duration = Duration::from_millis(500);
/// When the coordinator has not answered for this long, a member starts to ping its peers.
const OVERDUE: Duration = Duration::from_secs(2);
/// Queues and losses make some round trips this many times as long as others. A higher peak was an
/// outage or a pause, and must not slow down the next failover.
const MOST_PEAK_RATIO: u32 = 32;
/// How many peers on other hosts are pinged to find out which side is cut off.
const WITNESSES: usize = 3;

/// What a member has learnt from heartbeats and pings.
#[derive(Default)]
pub(super) struct Hearing {
    /// When the coordinator last spoke, and since when it has done so without a long gap.
    pub heard: Duration,
    steady_since: Duration,
    beat_at: Duration,
    /// This member's round trip to the coordinator. The estimate rises at once, and falls slowly.
    own_round_trip: Option<Duration>,
    /// The job's longest round trip.
    pub round_trip: Duration,
    /// The peer that is watched while there is no coordinator, and when it last answered.
    watched: Option<(Member, Duration)>,
    /// When each peer that was pinged last answered, and whether it heard the coordinator then.
    answers: BTreeMap<Member, (Duration, bool)>,
    /// The ranks that were silent at the latest check.
    silent: BTreeSet<Member>,
}

impl State {
    /// The job's longest round trip.
    pub fn round_trip(&self) -> Duration {
        self.hearing.round_trip
    }

    /// This member's answer to a ping.
    pub fn pong(&self, now: Duration) -> Pong {
        Pong {
            left: self.over,
            hears_coordinator: !self.over && now - self.hearing.heard < self.overdue_after(),
            fault: self.cause.as_ref().filter(|_| self.steps.is_none()).map(Into::into),
        }
    }

    /// Handles a peer's answer to a ping. `pong` is `None` if the peer's process is gone.
    pub fn pinged(&mut self, peer: Member, pong: Option<Pong>, now: Duration) {
        let Some(Pong { hears_coordinator, fault, .. }) = pong else {
            let error = Error::lost(peer, "its process ended without closing its communicator");
            return self.report(&error, 0, now);
        };
        self.hearing.answers.insert(peer, (now, hears_coordinator));
        if let Some((_, heard)) = self.hearing.watched.as_mut().filter(|watched| watched.0 == peer)
        {
            *heard = now;
        }
        fault.into_iter().for_each(|fault| self.hear(News::Fault(fault)));
    }

    fn timeout(&self) -> Duration {
        self.setup.heartbeat_timeout.time
    }

    fn overdue_after(&self) -> Duration {
        stretch(OVERDUE, self.round_trip()).min(self.timeout() / 4)
    }

    pub(super) fn hear_coordinator(&mut self, now: Duration) {
        if now - self.hearing.heard >= self.timeout() / 2 {
            self.hearing.steady_since = now;
        }
        self.hearing.heard = now;
        self.hearing.watched = None;
    }

    /// Whether this member has heard the coordinator throughout the last timeout. If not, its own
    /// network may be why a peer was silent.
    pub(super) fn has_heard_steadily(&self, now: Duration) -> bool {
        let Hearing { heard, steady_since, .. } = self.hearing;
        now - heard < self.timeout() / 2 && now - steady_since >= self.timeout()
    }

    pub(super) fn beat(&mut self, now: Duration) {
        self.hearing.beat_at = now + BEAT_PERIOD.min(self.timeout() / 20);
        let round_trip_us = self.hearing.own_round_trip.unwrap_or_default().as_micros() as u64;
        self.send(Out::Heartbeat(Heartbeat { sent_us: now.as_micros() as u64, round_trip_us }));
    }

    pub(super) fn take_echo(&mut self, echo: Echo, now: Duration) {
        let sample = now.saturating_sub(Duration::from_micros(echo.sent_us));
        let before = self.hearing.own_round_trip;
        let own = before.map_or(sample, |before| (7 * before + sample) / 8);
        let own = own.clamp(sample, sample.saturating_mul(MOST_PEAK_RATIO));
        self.hearing.own_round_trip = Some(own);
        self.hearing.round_trip = own
            .max(Duration::from_micros(echo.round_trip_us))
            .min(allrail_grpc::RoundTrip::LONGEST);
        if before.is_none() {
            // Report the first measurement at once: the others need it for the rest of start-up.
            self.beat(now);
        }
        let silent = BTreeSet::from_iter(echo.silent);
        // Only the lowest rank on this side warns. In an elastic job the coordinator does instead.
        let me = self.setup.rank;
        let is_apart = |rank| silent.contains(&rank) != silent.contains(&me);
        let is_first = (0..me).all(|rank| is_apart(rank) || self.left.contains(&rank));
        self.note_silent(silent, is_first && self.steps.is_none());
    }

    fn note_silent(&mut self, mut silent: BTreeSet<Member>, warns: bool) {
        silent.retain(|rank| !self.left.contains(rank));
        let new = Vec::from_iter(silent.difference(&self.hearing.silent).copied());
        self.hearing.silent = silent;
        let what = match new[..] {
            [] => return,
            [rank] if rank == self.setup.rank => "has heard no other host",
            _ if new.contains(&self.setup.rank) => "have heard no other host",
            [_] => "has sent no heartbeat",
            _ => "have sent no heartbeat",
        };
        let who = Ranks(&new);
        let timeout = self.timeout();
        let line = format!(
            "{who} {what} for {SILENCE_WARNING:?}; the job waits up to {timeout:?} (ALLRAIL_HEARTBEAT_TIMEOUT)"
        );
        self.actions.extend(warns.then_some(Action::Warn(line)));
    }

    /// Sends heartbeats and pings, and warns of or reports a rank that is silent.
    pub(super) fn watch_silence(&mut self, now: Duration) {
        if now >= self.hearing.beat_at {
            self.beat(now);
            self.ping_peers(now);
        }
        let watched = self.hearing.watched.filter(|(peer, _)| !self.left.contains(peer));
        let suspect = self.needs_rank_0().then_some((0, self.hearing.heard)).or(watched);
        let Some((suspect, heard)) = suspect else { return };
        let culprit = if self.is_cut_off(now) { self.setup.rank } else { suspect };
        if now - heard >= silence_limit(self.timeout()) && self.unconfirmed.is_empty() {
            let error = self.blame_for_silence(suspect, now);
            self.announce(News::Fault((&error).into()), now);
        } else if now - self.hearing.heard >= SILENCE_WARNING {
            let is_silent = now - heard >= SILENCE_WARNING;
            // Every rank notices that rank 0 is silent, so only the first on each host warns.
            let is_apart = |rank| !self.beside.get(rank as usize).is_some_and(|&beside| beside);
            let is_first = !self.needs_rank_0()
                || (1..self.setup.rank).all(|rank| is_apart(rank) || self.left.contains(&rank));
            self.note_silent(BTreeSet::from_iter(is_silent.then_some(culprit)), is_first);
        }
    }

    fn blame_for_silence(&self, suspect: Member, now: Duration) -> Error {
        let me = self.setup.rank;
        let timeout = self.timeout();
        if self.is_cut_off(now) {
            lost_to_silence(me, "heard no other host", timeout)
        } else if self.needs_rank_0() && self.recent_answers(now).any(|hears| hears) {
            lost_to_silence(me, "been the only one not to hear rank 0", timeout)
        } else {
            lost_to_silence(suspect, "sent no heartbeat", timeout)
        }
    }

    /// For each peer that has answered recently, whether it hears the coordinator.
    fn recent_answers(&self, now: Duration) -> impl Iterator<Item = bool> {
        let answers = self.hearing.answers.values();
        answers.filter(move |(at, _)| now - *at < self.timeout() / 4).map(|&(_, hears)| hears)
    }

    /// Whether this member hears neither the coordinator nor another host, and its own host has
    /// fewer than half of the ranks.
    fn is_cut_off(&self, now: Duration) -> bool {
        let since =
            (now.saturating_sub(SILENCE_WARNING.min(self.timeout()) / 2)).max(self.hearing.heard);
        let present = || (0..).zip(&self.beside).filter(|(rank, _)| !self.left.contains(rank));
        let has_answered =
            |rank| self.hearing.answers.get(&rank).is_some_and(|&(at, _)| at >= since);
        since > self.hearing.heard
            && is_outnumbered(present().filter(|peer| *peer.1).count(), present().count())
            && present().all(|(rank, &is_local)| is_local || !has_answered(rank))
    }

    /// While no coordinator counts heartbeats, each member pings the next. If the watched rank is
    /// silent, the member also pings a few other hosts, to find out which side is cut off.
    fn ping_peers(&mut self, now: Duration) {
        let me = self.setup.rank;
        let size = self.beside.len() as u32;
        // The coordinator's silence counts towards the peer's, as both may have stopped together.
        let since = now.saturating_sub(self.overdue_after()).max(self.hearing.heard);
        if matches!(self.link, Link::Up) && since == self.hearing.heard {
            return;
        }
        let others =
            (1..size).map(|step| (me + step) % size).filter(|peer| !self.left.contains(peer));
        let Some(next) = others.clone().next() else { return };
        let watched =
            self.hearing.watched.filter(|watched| watched.0 == next).unwrap_or((next, since));
        let heard = if self.needs_rank_0() { self.hearing.heard } else { watched.1 };
        let mut peers = BTreeSet::from([next]);
        if now - heard >= self.overdue_after() {
            let remote = Vec::from_iter(others.filter(|&peer| !self.beside[peer as usize]));
            peers.extend(remote.iter().step_by(remote.len().div_ceil(WITNESSES).max(1)));
        }
        self.hearing.watched = Some(watched);
        self.actions.extend(peers.into_iter().map(Action::Ping));
    }

    /// Blames this member for a lost peer, if this member was suspended or cut off for about the
    /// timeout. The others have then dropped it without being able to tell it, and so seem lost.
    pub(super) fn take_blame(&self, error: Error, now: Duration) -> Error {
        let me = self.setup.rank;
        let timeout = self.timeout();
        let is_long = |gap: Duration| gap >= timeout * 3 / 4;
        if error.kind() != ErrorKind::RankLost
            || self.steps.is_some()
            || error.ranks() == [me as usize]
        {
            error
        } else if self.just_suspended.is_some_and(is_long) {
            // Keep the original error, which is the real cause if the whole job was suspended.
            let own = lost_to_silence(me, "sent no heartbeat", timeout);
            Error::blaming(
                own.kind(),
                &[me],
                format!("{own}, and on waking has found that {error}"),
            )
        } else if self.needs_rank_0() && is_long(now - self.hearing.heard) && self.is_cut_off(now) {
            lost_to_silence(me, "heard no other host", timeout)
        } else {
            error
        }
    }
}
