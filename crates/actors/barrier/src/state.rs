//! The state machine for named barriers and agreements. It has no sockets or clock.

use allrail_types::{Error, ErrorKind, GroupId, MAX_NAME_BYTES, Member, MemberNames, Result, mix};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

/// The longest value that a member may contribute, and the most bytes that all open rounds hold.
const MAX_VALUE_BYTES: usize = (64 << 10) + 1;
const MAX_HELD_BYTES: usize = 256 << 20;
/// The most barriers that some member has reached and this member has not passed.
const MAX_OPEN_ROUNDS: usize = 4096;
/// The most names whose generation is remembered.
const MAX_NAMES: usize = 1 << 20;
/// How many dropped groups are remembered, to tell them from groups that do not exist yet.
const REMEMBERED_GROUPS: usize = 16_384;

/// One generation of one barrier.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoundId {
    /// The barrier's group.
    pub group: GroupId,
    /// The barrier's name.
    pub name: String,
    /// How often the barrier has been passed before.
    pub generation: u64,
}

/// The arguments of one member's call to a named barrier.
#[derive(Clone, Debug)]
pub struct BarrierCall {
    /// The barrier's group.
    pub group: GroupId,
    /// The group's epoch.
    pub epoch: u32,
    /// The group's members, by rank.
    pub members: Vec<Member>,
    /// The barrier's name.
    pub name: String,
    /// The value for the other members. It is empty unless the barrier is an agreement.
    pub value: Vec<u8>,
    /// Overrides the communicator's timeout.
    pub timeout: Option<Duration>,
}

/// What the state machine asks its actor to do.
#[derive(Debug, PartialEq)]
pub enum Action<W> {
    /// Send this member's arrival and value to these members. Report each success to
    /// [`BarrierState::delivered`].
    Announce(RoundId, Vec<Member>, Vec<u8>),
    /// A wait has ended, with every member's value by rank.
    Finish(W, Result<Vec<Vec<u8>>>),
    /// Report the members that are late in this epoch, so that an elastic job drops them.
    Report(Error, u32),
}

pub(crate) struct Round<W> {
    /// Only a member's first value is kept, since others may already have passed with it.
    arrived: BTreeMap<Member, Vec<u8>>,
    bytes: usize,
    wait: Option<PendingWait<W>>,
}

impl<W> Round<W> {
    fn record_arrival(&mut self, member: Member, value: Vec<u8>) {
        self.arrived.entry(member).or_insert_with(|| {
            self.bytes += value.len();
            value
        });
    }
}

struct PendingWait<W> {
    waiter: W,
    members: Vec<Member>,
    missing: BTreeSet<Member>,
    /// The members that have not been told of this arrival. The wait ends only once all have, so
    /// that this member may exit straight afterwards.
    uninformed: BTreeSet<Member>,
    since: Duration,
    timeout: Option<Duration>,
}

/// One member's barriers. `W` identifies a waiting caller.
pub struct BarrierState<W> {
    me: Member,
    world_size: u32,
    /// How often each barrier was passed, by group and the hash of its name.
    generations: HashMap<(GroupId, u64), u64>,
    pub(crate) rounds: HashMap<RoundId, Round<W>>,
    left: BTreeSet<Member>,
    /// The most recently dropped groups, as a set and oldest first.
    dropped: (HashSet<GroupId>, VecDeque<GroupId>),
    /// The timeout of the waits that have none of their own.
    pub timeout: Option<Duration>,
    /// What its errors call the members.
    pub names: MemberNames,
    failure: Option<Error>,
    /// An elastic job's current epoch, and the error that ended the previous one.
    regrouped: Option<(u32, Error)>,
    /// For the actor to carry out, in order.
    pub actions: VecDeque<Action<W>>,
}

fn key(group: GroupId, name: &str) -> (GroupId, u64) {
    (group, name.bytes().fold(0, |hash, byte| mix(hash, byte.into())))
}

impl<W> BarrierState<W> {
    /// The state of member `me`.
    pub fn new(me: Member, world_size: u32) -> Self {
        Self {
            me,
            world_size,
            generations: Default::default(),
            rounds: Default::default(),
            left: Default::default(),
            dropped: Default::default(),
            timeout: None,
            names: MemberNames::RANKS,
            failure: None,
            regrouped: None,
            actions: Default::default(),
        }
    }

    /// How often this member has passed the barrier.
    pub fn generation(&self, group: GroupId, name: &str) -> u64 {
        self.generations.get(&key(group, name)).copied().unwrap_or(0)
    }

    fn open(&mut self, id: &RoundId, value: &[u8]) -> Result<&mut Round<W>> {
        let limit = |what| Err(Error::new(ErrorKind::Limit, what));
        if id.name.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "a barrier's name has at most {MAX_NAME_BYTES} bytes, not {}",
                id.name.len()
            )));
        }
        if value.len() > MAX_VALUE_BYTES {
            return limit("a rank's part of an agreement has at most 64 KiB".into());
        }
        if !value.is_empty()
            && self.rounds.values().map(|round| round.bytes).sum::<usize>() > MAX_HELD_BYTES
        {
            return limit(format!("open agreements hold {} MiB already", MAX_HELD_BYTES >> 20));
        }
        if self.rounds.len() >= MAX_OPEN_ROUNDS && !self.rounds.contains_key(id) {
            return limit(format!("{MAX_OPEN_ROUNDS} named barriers are open already"));
        }
        if self.generations.len() >= MAX_NAMES && id.generation == 0 {
            return limit(format!("{MAX_NAMES} barrier names are in use already: reuse one"));
        }
        Ok(self.rounds.entry(id.clone()).or_insert_with(|| Round {
            arrived: BTreeMap::new(),
            bytes: 0,
            wait: None,
        }))
    }

    /// Starts this member's wait at a barrier.
    pub fn wait(&mut self, barrier_call: BarrierCall, waiter: W, now: Duration) {
        let BarrierCall { group, epoch, members, name, value, timeout } = barrier_call;
        let me = self.me;
        let id = RoundId { generation: self.generation(group, &name), group, name };
        let ended = self.regrouped.clone().filter(|(present, _)| epoch < *present);
        let refusal = self.failure.clone().or(ended.map(|(_, error)| error));
        let round = refusal.map_or_else(|| self.open(&id, &value), Err).and_then(|round| {
            let problem = if round.wait.is_some() {
                "is already waiting at"
            } else if round.arrived.get(&me).is_some_and(|first| *first != value) {
                "has timed out with another value, and must repeat that at"
            } else {
                return Ok(round);
            };
            Err(Error::invalid(format!("this rank {problem} barrier {:?}", id.name)))
        });
        let round = match round {
            Ok(round) => round,
            Err(error) => return self.actions.push_back(Action::Finish(waiter, Err(error))),
        };
        if !value.is_empty() {
            round.record_arrival(me, value.clone());
        }
        let others: BTreeSet<_> = members.iter().copied().filter(|&member| member != me).collect();
        let missing = others.iter().copied().filter(|member| !round.arrived.contains_key(member));
        let missing = missing.collect();
        let uninformed = others.clone();
        round.wait =
            Some(PendingWait { waiter, members, missing, uninformed, since: now, timeout });
        self.actions.push_back(Action::Announce(id.clone(), others.into_iter().collect(), value));
        self.try_finish(&id, now);
    }

    /// Records another member's arrival. No member can be more than one generation ahead.
    pub fn arrive(
        &mut self,
        id: &RoundId,
        member: Member,
        value: Vec<u8>,
        now: Duration,
    ) -> Result<()> {
        let current = self.generation(id.group, &id.name);
        let wanted = member < self.world_size && !self.dropped.0.contains(&id.group);
        if wanted && (current..=current + 1).contains(&id.generation) {
            let round = self.open(id, &value)?;
            round.record_arrival(member, value);
            if let Some(wait) = &mut round.wait {
                wait.missing.remove(&member);
            }
            self.try_finish(id, now);
        }
        Ok(())
    }

    /// Whether `member` still has to be told of this member's arrival.
    pub fn is_uninformed(&self, id: &RoundId, member: Member) -> bool {
        let wait = self.rounds.get(id).and_then(|round| round.wait.as_ref());
        wait.is_some_and(|wait| wait.uninformed.contains(&member)) && !self.left.contains(&member)
    }

    /// Records that `member` has received this member's arrival.
    pub fn delivered(&mut self, id: &RoundId, member: Member, now: Duration) {
        if let Some(wait) = self.rounds.get_mut(id).and_then(|round| round.wait.as_mut()) {
            wait.uninformed.remove(&member);
            self.try_finish(id, now);
        }
    }

    /// Records that `member` has left the job.
    pub fn left(&mut self, member: Member, now: Duration) {
        self.left.insert(member);
        self.tick(now);
    }

    /// Moves an elastic job to `epoch`, and fails every current wait with `error`.
    pub fn regroup(&mut self, epoch: u32, error: Error) {
        let waits = self.rounds.drain().filter_map(|(_, round)| round.wait);
        self.actions.extend(waits.map(|wait| Action::Finish(wait.waiter, Err(error.clone()))));
        self.regrouped = Some((epoch, error));
    }

    /// Fails every current and later wait, since the job has failed.
    pub fn fail(&mut self, error: Error, now: Duration) {
        self.failure.get_or_insert(error);
        self.tick(now);
    }

    /// Lets later waits succeed again, so that the survivors of a failure can agree.
    pub fn clear_failure(&mut self) {
        self.failure = None;
    }

    /// Frees the state of a dropped group.
    pub fn forget(&mut self, group: GroupId) {
        self.generations.retain(|key, _| key.0 != group);
        self.rounds.retain(|id, round| id.group != group || round.wait.is_some());
        let (dropped, order) = &mut self.dropped;
        if order.len() == REMEMBERED_GROUPS
            && let Some(oldest) = order.pop_front()
        {
            dropped.remove(&oldest);
        }
        dropped.insert(group);
        order.push_back(group);
    }

    /// Whether this member waits at any barrier.
    pub fn is_waiting(&self) -> bool {
        self.rounds.values().any(|round| round.wait.is_some())
    }

    /// Each barrier that this member waits at, since when, and who is missing.
    pub fn waits(&self) -> impl Iterator<Item = (&RoundId, Duration, &BTreeSet<Member>)> {
        self.rounds.iter().filter_map(|(id, round)| {
            round.wait.as_ref().map(|wait| (id, wait.since, &wait.missing))
        })
    }

    /// Ends the waits that have an outcome, such as a timeout.
    pub fn tick(&mut self, now: Duration) {
        for id in Vec::from_iter(self.rounds.keys().cloned()) {
            self.try_finish(&id, now);
        }
    }

    /// Ends the wait at this round, if it has an outcome.
    fn try_finish(&mut self, id: &RoundId, now: Duration) {
        let Some(round) = self.rounds.get_mut(id) else { return };
        let Some(wait) = &mut round.wait else { return };
        let barrier = || format!("barrier {:?} of group {}", id.name, id.group);
        let outcome = if let Some(error) = &self.failure {
            Err(error.clone())
        } else if wait.missing.is_empty() && wait.uninformed.is_subset(&self.left) {
            let take = |member| round.arrived.remove(member).unwrap_or_default();
            Ok(wait.members.iter().map(take).collect())
        } else if let Some(&leaver) = wait.missing.intersection(&self.left).next() {
            Err(self.names.left(leaver, barrier()))
        } else if let Some(timeout) =
            wait.timeout.or(self.timeout).filter(|&timeout| now - wait.since >= timeout)
        {
            let (late, how) = if wait.missing.is_empty() {
                (&wait.uninformed, "did not answer")
            } else {
                (&wait.missing, "did not arrive")
            };
            let late: Vec<_> = late.iter().copied().collect();
            let setting = if wait.timeout.is_none() { " (ALLRAIL_TIMEOUT)" } else { "" };
            let message = format!(
                "{} timed out after {timeout:?}: {} {how}{setting}",
                barrier(),
                self.names.many(&late)
            );
            let error = Error::blaming(ErrorKind::Timeout, &late, message);
            if let Some((epoch, _)) = self.regrouped.as_ref().filter(|_| wait.timeout.is_none()) {
                wait.since = now;
                return self.actions.push_back(Action::Report(error, *epoch));
            }
            Err(error)
        } else {
            return;
        };
        let passed = outcome.is_ok();
        self.actions.extend(round.wait.take().map(|wait| Action::Finish(wait.waiter, outcome)));
        if passed {
            self.generations.insert(key(id.group, &id.name), id.generation + 1);
        }
        if passed || round.arrived.is_empty() {
            self.rounds.remove(id);
        }
    }
}
