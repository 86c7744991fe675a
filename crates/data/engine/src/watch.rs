//! Tells what calls are waiting for, so that a stall can be explained.

use crate::call::{CallId, RunningCall};
use crate::{Engine, Event, GroupIndex};
use allrail_schedule::Networks;
use allrail_types::{Call, DType, Error, ErrorKind, GroupId, Member, Op, Operation};
use std::time::Duration;

/// A running collective that has stalled or timed out.
#[derive(Clone, Debug)]
pub struct StalledCall {
    /// The call's description.
    pub call: Call,
    /// The call's group.
    pub group: GroupId,
    /// The call's position in that group.
    pub sequence: u64,
    /// How long the call has been seen running.
    pub age: Duration,
    /// The timeout that the call has exceeded, if any.
    pub overdue: Option<Duration>,
    /// The members that the call needs something from next.
    pub peers: Vec<Member>,
    /// Whether the call is in a vote of strict mode. That finds any mismatch without ending the job.
    pub votes: bool,
}

/// How far one member has got with one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStatus {
    /// The member has not made the call.
    Absent,
    /// The member has dropped the group without making the call.
    Dropped,
    /// The member has made the call, which is unfinished.
    Pending(Call),
    /// The call cannot be made, since it needs this member, which has left.
    NeedsLeaver(Member),
    /// The call is over.
    Past,
}

impl<T> RunningCall<T> {
    /// Adds `elapsed` to the call's age. Returns the age, and the timeout that it has exceeded, if any.
    fn add_age(
        &mut self,
        elapsed: Duration,
        timeout: Option<Duration>,
    ) -> (Duration, Option<Duration>) {
        let age = *self.age.insert(self.age.map_or(Duration::ZERO, |age| age + elapsed));
        (age, self.timeout.or(timeout).filter(|&timeout| age >= timeout))
    }
}

impl<T> Engine<T> {
    /// Adds `elapsed` to the age of each running call that was seen before. Ends the messages that have
    /// timed out, and the collectives that wait for a leaver. Returns the collectives that have timed
    /// out, or that are at least `stalled` old.
    pub fn watch(
        &mut self,
        elapsed: Duration,
        stalled: Duration,
        timeout: Option<Duration>,
    ) -> Vec<StalledCall> {
        self.watch_messages(elapsed, stalled, timeout);
        self.end_waits_for_leavers();
        let mut waiting = Vec::new();
        for group in self.groups.iter() {
            let Some(&id) = group.queue.front() else { continue };
            let call = &mut self.calls[id as usize];
            let (age, overdue) = call.add_age(elapsed, timeout);
            if age < stalled && overdue.is_none() {
                continue;
            }
            let mut peers: Vec<_> = call.awaited(group).collect();
            peers.sort_unstable();
            peers.dedup();
            waiting.push(StalledCall {
                call: call.description,
                group: group.id,
                sequence: call.sequence,
                age,
                overdue,
                peers,
                votes: self.config.strict && call.vote.is_some(),
            });
        }
        waiting
    }

    /// Makes the message whose ticket satisfies `is_it` time out now, as if it had had this `timeout`.
    pub fn time_out(&mut self, timeout: Duration, is_it: impl Fn(&T) -> bool) {
        for id in self.open_messages() {
            let call = &mut self.calls[id as usize];
            if call.ticket.as_ref().is_some_and(&is_it) {
                call.timeout = Some(timeout);
                call.age = Some(timeout);
            }
        }
    }

    /// Adds `elapsed` to a message's age, and returns the timeout that it has exceeded, if any.
    fn age_message(
        &mut self,
        id: CallId,
        elapsed: Duration,
        stalled: Duration,
        timeout: Option<Duration>,
    ) -> Option<Duration> {
        let call = &self.calls[id as usize];
        let (Some(mut state), Some(_)) = (call.message, &call.ticket) else { return None };
        let receiving = state.channel.filter(|_| call.description.operation == Operation::Receive);
        // If the data is going to the inbox, one of the engine's own calls is receiving it.
        let receiver = receiving.and_then(|channel| self.receiving.get(&(channel, state.number)));
        let segments = receiver
            .map_or(0, |&receiver| self.calls[receiver as usize].executor.started_segments());
        let call = &mut self.calls[id as usize];
        if std::mem::replace(&mut state.watched_segments, segments) != segments {
            call.age = None;
        }
        let (age, mut overdue) = call.add_age(elapsed, timeout);
        if receiving.is_some() {
            // A timeout in mid-message ends the job, which a short timeout for polling should not do.
            overdue = overdue
                .zip(timeout)
                .map(|(own, shared)| own.max(shared).max(stalled))
                .filter(|&limit| age >= limit);
        }
        // This is a search, so do it once a second. It only warns, since a match may still come.
        let is_due = age >= stalled && age.as_secs() != age.saturating_sub(elapsed).as_secs();
        if is_due
            && !state.warned
            && let Some(hint) = self.pinning_hint(id)
        {
            state.warned = true;
            let text = format!(
                "{} still waits on {}: {hint}",
                self.describe_message(id),
                self.names.one(self.me)
            );
            self.events.push_back(Event::Warning(text));
        }
        self.calls[id as usize].message = Some(state);
        overdue
    }

    fn watch_messages(&mut self, elapsed: Duration, stalled: Duration, timeout: Option<Duration>) {
        for id in self.open_messages() {
            let Some(limit) = self.age_message(id, elapsed, stalled, timeout) else { continue };
            let setting = if Some(limit) == timeout { " (ALLRAIL_TIMEOUT)" } else { "" };
            let call = &mut self.calls[id as usize];
            let peer =
                call.description.root.map(|rank| self.groups[call.index].members[rank as usize]);
            let started = call.message.is_some_and(|state| state.channel.is_some());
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
            // A message that has started cannot be cancelled, so the job fails. An unmatched receive
            // can.
            if started {
                self.events.push_back(Event::Fault(error))
            } else {
                self.fail_message(id, error)
            }
        }
    }

    /// How far this member has got with call `sequence` of `group`.
    pub fn call_status(&self, group: GroupId, sequence: u64) -> CallStatus {
        let live = self.groups.find(group);
        let dropped = self.groups.dropped(group);
        let first_refused = live
            .and_then(|live| live.first_refused)
            .or(dropped.and_then(|dropped| dropped.first_refused));
        if let Some((_, leaver)) = first_refused.filter(|&(first, _)| sequence >= first) {
            return CallStatus::NeedsLeaver(leaver);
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
        // On a host with too few cores, other collectives still use the links of the usual all-reduce.
        let actual = self.planner.networks;
        let uncrowded = Networks { cores: None, ..self.planner.networks };
        // Long sums of floats may need a link to every rank. Those links are dialled when first used.
        let calls =
            [(uncrowded, DType::F32, 0), (uncrowded, DType::U8, 1 << 40), (actual, DType::F32, 0)];
        for (networks, dtype, count) in calls {
            let spec = networks.choose(
                &Call { op: Some(Op::Sum), ..Call::new(Operation::AllReduce, dtype, count) },
                &world.hosts,
                self.config.deterministic,
            );
            peers.extend(
                spec.iter()
                    .flat_map(|spec| spec.schedule(world.rank, true).peers().collect::<Vec<_>>()),
            );
        }
        peers.into_iter().map(|rank| world.members[rank as usize]).collect()
    }
}
