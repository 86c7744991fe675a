//! Tells what calls are waiting for, so that a stall can be explained.

use crate::call::{CallId, RunningCall};
use crate::{Engine, Event, GroupIndex};
use allrail_schedule::Networks;
use allrail_types::{Call, DType, Error, ErrorKind, GroupId, Member, Op, Operation};
use std::time::Duration;

/// A collective that is running.
#[derive(Clone, Debug)]
pub struct Waiting {
    /// Its description.
    pub call: Call,
    /// Its group.
    pub group: GroupId,
    /// Its position in that group.
    pub sequence: u64,
    /// How long it has been seen running.
    pub age: Duration,
    /// The timeout that it has exceeded, if it has.
    pub overdue: Option<Duration>,
    /// The members that it needs something from next.
    pub peers: Vec<Member>,
    /// Whether it is in a vote that all ranks will join, and that settles any difference unharmed.
    pub votes: bool,
}

/// Where one member stands with one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStatus {
    /// It has not made the call.
    Absent,
    /// It has dropped the group without making the call.
    Dropped,
    /// It has made the call, which is unfinished.
    Pending(Call),
    /// The call cannot be made, since it needs this member, which has left.
    Deserted(Member),
    /// The call is over.
    Past,
}

impl<T> RunningCall<T> {
    /// Returns its age, and the timeout that it has exceeded.
    fn grow(
        &mut self,
        elapsed: Duration,
        timeout: Option<Duration>,
    ) -> (Duration, Option<Duration>) {
        let age = *self.age.insert(self.age.map_or(Duration::ZERO, |age| age + elapsed));
        (age, self.timeout.or(timeout).filter(|&timeout| age >= timeout))
    }
}

impl<T> Engine<T> {
    /// Ages the running calls that it has seen before by `elapsed`. Ends the messages that have
    /// timed out and the collectives that wait for a leaver. Returns the collectives that have timed
    /// out, or reached the age of `stalled`.
    pub fn watch(
        &mut self,
        elapsed: Duration,
        stalled: Duration,
        timeout: Option<Duration>,
    ) -> Vec<Waiting> {
        self.watch_messages(elapsed, stalled, timeout);
        self.end_waits_for_leavers();
        let mut waiting = Vec::new();
        for group in self.groups.iter() {
            let Some(&id) = group.queue.front() else { continue };
            let call = &mut self.calls[id as usize];
            let (age, overdue) = call.grow(elapsed, timeout);
            if age < stalled && overdue.is_none() {
                continue;
            }
            let mut peers: Vec<_> = call.awaited(group).collect();
            peers.sort_unstable();
            peers.dedup();
            waiting.push(Waiting {
                call: call.description,
                group: group.id,
                sequence: call.sequence,
                age,
                overdue,
                peers,
                votes: self.rules.strict && call.vote.is_some(),
            });
        }
        waiting
    }

    /// Has the message whose ticket `is_it` time out now, as if it had had this `timeout`.
    pub fn time_out(&mut self, timeout: Duration, is_it: impl Fn(&T) -> bool) {
        for id in self.open_messages() {
            let call = &mut self.calls[id as usize];
            if call.ticket.as_ref().is_some_and(&is_it) {
                call.timeout = Some(timeout);
                call.age = Some(timeout);
            }
        }
    }

    /// Ages a message, and returns the timeout that it has exceeded.
    fn age_message(
        &mut self,
        id: CallId,
        elapsed: Duration,
        stalled: Duration,
        timeout: Option<Duration>,
    ) -> Option<Duration> {
        let call = &self.calls[id as usize];
        let (Some(mut transit), Some(_)) = (call.transit, &call.ticket) else { return None };
        let receiving =
            transit.channel.filter(|_| call.description.operation == Operation::Receive);
        // The engine's own call takes in a message that is held in the inbox.
        let taker = receiving.and_then(|channel| self.receiving.get(&(channel, transit.number)));
        let segments =
            taker.map_or(0, |&taker| self.calls[taker as usize].executor.started_segments());
        let call = &mut self.calls[id as usize];
        if std::mem::replace(&mut transit.watched_segments, segments) != segments {
            call.age = None;
        }
        let (age, mut overdue) = call.grow(elapsed, timeout);
        if receiving.is_some() {
            // Giving up now would end the job, which a short timeout for polling does not ask for.
            overdue = overdue
                .zip(timeout)
                .map(|(own, shared)| own.max(shared).max(stalled))
                .filter(|&limit| age >= limit);
        }
        // Once a second, since looking takes a search. A fitting message may still come, so it is no error.
        let looks = age >= stalled && age.as_secs() != age.saturating_sub(elapsed).as_secs();
        if looks
            && !transit.warned
            && let Some(hint) = self.pinned_otherwise(id)
        {
            transit.warned = true;
            let text = format!(
                "{} still waits on {}: {hint}",
                self.describe_message(id),
                self.names.one(self.me)
            );
            self.events.push_back(Event::Warning(text));
        }
        self.calls[id as usize].transit = Some(transit);
        overdue
    }

    fn watch_messages(&mut self, elapsed: Duration, stalled: Duration, timeout: Option<Duration>) {
        for id in self.open_messages() {
            let Some(limit) = self.age_message(id, elapsed, stalled, timeout) else { continue };
            let setting = if Some(limit) == timeout { " (ALLRAIL_TIMEOUT)" } else { "" };
            let call = &mut self.calls[id as usize];
            let peer =
                call.description.root.map(|rank| self.groups[call.index].members[rank as usize]);
            let started = call.transit.is_some_and(|transit| transit.channel.is_some());
            let sends = call.description.operation == Operation::Send;
            call.age = None;
            let who = peer.map_or("no rank sent it".into(), |peer| {
                let part = if started && !sends { "all of " } else { "" };
                format!(
                    "{} did not {} {part}it",
                    self.names.one(peer),
                    if sends { "receive" } else { "send" }
                )
            });
            let text = format!(
                "{} timed out after {limit:?} on {}: {who}{setting}",
                self.describe_message(id),
                self.names.one(self.me)
            );
            let error = Error::blaming(ErrorKind::Timeout, peer.as_slice(), text);
            // Half a message cannot be taken back, but a receive that has none is free to go.
            if started {
                self.events.push_back(Event::Fault(error))
            } else {
                self.give_up(id, error)
            }
        }
    }

    /// Where this member stands with call `sequence` of `group`.
    pub fn call_status(&self, group: GroupId, sequence: u64) -> CallStatus {
        let live = self.groups.find(group);
        let dropped = self.groups.dropped(group);
        let ends = live.and_then(|live| live.ends).or(dropped.and_then(|dropped| dropped.ends));
        if let Some((_, leaver)) = ends.filter(|&(first, _)| sequence >= first) {
            return CallStatus::Deserted(leaver);
        }
        if let Some(dropped) = dropped {
            return if sequence < dropped.completed {
                CallStatus::Past
            } else {
                CallStatus::Dropped
            };
        }
        let Some(group) = live.filter(|group| sequence < group.submitted) else {
            return CallStatus::Absent;
        };
        let pending =
            sequence.checked_sub(group.completed).and_then(|index| group.queue.get(index as usize));
        pending.map_or(CallStatus::Past, |&id| {
            CallStatus::Pending(self.calls[id as usize].description)
        })
    }

    /// The members of `group`, by rank.
    pub fn members(&self, group: GroupId) -> &[Member] {
        self.groups.find(group).map_or(&[], |group| &group.members)
    }

    /// The peers that a group's all-reduces talk to, small or large.
    pub fn default_peers(&self, group: GroupIndex) -> Vec<Member> {
        let world = &self.groups[group];
        let mut peers = Vec::new();
        // The other calls of a crowded host use the links that an all-reduce would otherwise.
        let actual = self.planner.networks;
        let roomy = Networks { cores: None, ..self.planner.networks };
        // Long sums of floats may need a link to every rank, so those are dialled when first used.
        let calls = [(roomy, DType::F32, 0), (roomy, DType::U8, 1 << 40), (actual, DType::F32, 0)];
        for (networks, dtype, count) in calls {
            let spec = networks.choose(
                &Call { op: Some(Op::Sum), ..Call::new(Operation::AllReduce, dtype, count) },
                &world.hosts,
                self.rules.deterministic,
            );
            peers.extend(
                spec.iter()
                    .flat_map(|spec| spec.schedule(world.rank, true).peers().collect::<Vec<_>>()),
            );
        }
        peers.into_iter().map(|rank| world.members[rank as usize]).collect()
    }
}
