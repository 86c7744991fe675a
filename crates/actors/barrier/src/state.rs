//! The state machine for named barriers and agreements. It has no sockets or clock.

use crate::wait::PendingWait;
use allrail_types::{
    Error, ErrorKind, GroupId, MAX_NAME_BYTES, Member, MemberNames, Result, hash_text,
};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// The longest value that a member may contribute, and the most bytes that all open rounds hold.
const MAX_VALUE_BYTES: usize = (64 << 10) + 1;
const MAX_HELD_BYTES: usize = 256 << 20;
/// The most bytes of values in one message, counting 16 for each member. It fits a gRPC request.
const MAX_NEWS_BYTES: usize = 192 << 10;
/// In a larger group than this, members relay each other's arrivals.
const RADIX: usize = 16;
/// The most that a timeout is put off, so that all members can tell each other directly.
const DIRECT_LIMIT: Duration = Duration::from_secs(1);
/// How long a member that knows of a leaver tries to tell the others, before its own wait fails.
const LEAVER_LIMIT: Duration = Duration::from_secs(5);
/// The most barriers that some member has reached and this member has not passed.
const MAX_OPEN_ROUNDS: usize = 4096;
/// The most names whose generation is remembered.
const MAX_NAMES: usize = 1 << 20;
/// How many passed rounds are remembered, for members that are still in them.
const REMEMBERED_ROUNDS: usize = 256;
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
    /// Send each of these members its [`BarrierState::news_for`], until there is none or that is
    /// [`BarrierState::delivered`].
    Announce(RoundId, Vec<Member>),
    /// A wait has ended, with every member's value by rank.
    Finish(W, Result<Vec<Vec<u8>>>),
    /// Report the members that are late in this epoch, so that an elastic job drops them.
    Report(Error, u32),
}

pub(crate) struct Round<W> {
    /// Only a member's first value is kept, since others may already have passed with it.
    arrived: BTreeMap<Member, Arc<[u8]>>,
    bytes: usize,
    /// What other members' [`News`] have said.
    is_direct: bool,
    leaver: Option<Member>,
    wait: Option<PendingWait<W>>,
}

impl<W> Round<W> {
    fn record_arrival(&mut self, member: Member, value: Arc<[u8]>) {
        self.arrived.entry(member).or_insert_with(|| {
            self.bytes += value.len();
            value
        });
    }
}

/// What one member tells another about a round.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct News {
    /// Members that have arrived, and their values.
    pub values: Vec<(Member, Arc<[u8]>)>,
    /// Whether the sender is telling every member itself. The receiver then does so too.
    pub is_direct: bool,
    /// A member that has left the job without arriving.
    pub leaver: Option<Member>,
}

/// One member's barriers. `W` identifies a waiting caller.
pub struct BarrierState<W> {
    me: Member,
    world_size: u32,
    /// How often each barrier was passed, by group and the hash of its name.
    generations: HashMap<(GroupId, u64), u64>,
    pub(crate) rounds: HashMap<RoundId, Round<W>>,
    /// The latest rounds with relays that this member has passed, and its value in each.
    passed: VecDeque<(RoundId, Arc<[u8]>)>,
    left: BTreeSet<Member>,
    /// The most recently dropped groups, as a set and oldest first.
    dropped: (HashSet<GroupId>, VecDeque<GroupId>),
    /// The timeout of the waits that have none of their own.
    pub timeout: Option<Duration>,
    /// The largest group in which every member tells every other. The same on all members.
    pub radix: usize,
    /// What its errors call the members.
    pub names: MemberNames,
    failure: Option<Error>,
    /// An elastic job's current epoch, and the error that ended the previous one.
    regrouped: Option<(u32, Error)>,
    /// For the actor to carry out, in order.
    pub actions: VecDeque<Action<W>>,
}

fn key(group: GroupId, name: &str) -> (GroupId, u64) {
    (group, hash_text(name))
}

impl<W> BarrierState<W> {
    /// The state of member `me`.
    pub fn new(me: Member, world_size: u32) -> Self {
        Self {
            me,
            world_size,
            generations: Default::default(),
            rounds: Default::default(),
            passed: Default::default(),
            left: Default::default(),
            dropped: Default::default(),
            timeout: None,
            radix: RADIX,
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
            is_direct: false,
            leaver: None,
            wait: None,
        }))
    }

    /// Starts this member's wait at a barrier.
    pub fn wait(&mut self, barrier_call: BarrierCall, waiter: W, now: Duration) {
        let BarrierCall { group, epoch, members, name, value, timeout } = barrier_call;
        let me = self.me;
        let radix = self.radix;
        let id = RoundId { generation: self.generation(group, &name), group, name };
        let ended = self.regrouped.clone().filter(|(present, _)| epoch < *present);
        let refusal = self.failure.clone().or(ended.map(|(_, error)| error));
        let round = refusal.map_or_else(|| self.open(&id, &value), Err).and_then(|round| {
            let problem = if round.wait.is_some() {
                "is already waiting at"
            } else if round.arrived.get(&me).is_some_and(|first| **first != *value) {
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
            round.record_arrival(me, value.into());
        }
        let mut wait = PendingWait::new(waiter, (me, members), radix, timeout, now);
        wait.missing.retain(|member| !round.arrived.contains_key(member));
        round.wait = Some(wait);
        self.advance(&id, now);
    }

    /// This member's value, if it has passed this round and the sender of `news` may lack that. A relay
    /// that has stopped may have kept it from the sender.
    pub fn answer(&self, id: &RoundId, news: &News) -> Option<Arc<[u8]>> {
        let mut passed = self.passed.iter().filter(|_| news.is_direct);
        passed.find(|(other, _)| other == id).map(|(_, value)| value.clone())
    }

    /// Records another member's news. No member can be more than one generation ahead.
    pub fn arrive(&mut self, id: &RoundId, mut news: News, now: Duration) -> Result<()> {
        let current = self.generation(id.group, &id.name);
        if self.dropped.0.contains(&id.group) || !(current..=current + 1).contains(&id.generation) {
            return Ok(());
        }
        news.values.retain(|&(member, _)| member < self.world_size && member != self.me);
        let longest =
            news.values.iter().map(|(_, value)| &value[..]).max_by_key(|value| value.len());
        let Some(longest) = longest else { return Ok(()) };
        let round = self.open(id, longest)?;
        round.is_direct |= news.is_direct;
        round.leaver = round.leaver.or(news.leaver);
        for (member, value) in news.values {
            round.record_arrival(member, value);
            if let Some(wait) = &mut round.wait {
                wait.missing.remove(&member);
            }
        }
        self.advance(id, now);
        Ok(())
    }

    /// What `member` is to be told next, if anything.
    pub fn news_for(&self, id: &RoundId, member: Member) -> Option<News> {
        let round = self.rounds.get(id).filter(|_| !self.left.contains(&member))?;
        let wait = round.wait.as_ref()?;
        let value = |&member| (member, round.arrived.get(&member).cloned().unwrap_or_default());
        let mut bytes = 0;
        let fits = |(_, value): &(_, Arc<[u8]>)| {
            bytes += 16 + value.len();
            bytes <= MAX_NEWS_BYTES
        };
        Some(News {
            values: wait.unsent.get(&member)?.iter().map(value).take_while(fits).collect(),
            is_direct: wait.direct_since.is_some(),
            leaver: wait.leaver.map(|(leaver, _)| leaver),
        })
    }

    /// Records that `member` has received `news`, and its [`answer`](Self::answer).
    pub fn delivered(
        &mut self,
        id: &RoundId,
        member: Member,
        (news, answer): (&News, Option<Arc<[u8]>>),
        now: Duration,
    ) {
        if let Some(value) = answer {
            // If the value exceeds a limit, its member stays missing.
            let _ = self.arrive(id, News { values: vec![(member, value)], ..News::default() }, now);
        }
        let Some(wait) = self.rounds.get_mut(id).and_then(|round| round.wait.as_mut()) else {
            return;
        };
        let Some(mut rest) = wait.unsent.remove(&member) else { return };
        let told = BTreeSet::from_iter(news.values.iter().map(|&(member, _)| member));
        rest.retain(|member| !told.contains(member));
        let is_outdated = (news.is_direct, news.leaver.is_some())
            != (wait.direct_since.is_some(), wait.leaver.is_some());
        rest.extend((is_outdated && rest.is_empty()).then_some(self.me));
        if !rest.is_empty() {
            wait.unsent.insert(member, rest);
            wait.to_call.push(member);
        }
        self.advance(id, now);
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

    /// Each barrier that this member waits at, since when, and whom it has not heard of.
    pub fn waits(&self) -> impl Iterator<Item = (&RoundId, Duration, &BTreeSet<Member>)> {
        self.rounds.iter().filter_map(|(id, round)| {
            round.wait.as_ref().map(|wait| (id, wait.since, &wait.missing))
        })
    }

    /// Ends the waits that have an outcome, such as a timeout.
    pub fn tick(&mut self, now: Duration) {
        for id in Vec::from_iter(self.rounds.keys().cloned()) {
            self.advance(&id, now);
        }
    }

    /// Sends what the wait at this round can send, and ends it if it has an outcome.
    ///
    /// A rank that is late or gone holds up the arrivals that it should relay. So the wait becomes direct
    /// when half of its timeout has passed, or when a relay has left.
    fn advance(&mut self, id: &RoundId, now: Duration) {
        let Some(round) = self.rounds.get_mut(id) else { return };
        let Some(wait) = &mut round.wait else { return };
        wait.relay();
        if wait.leaver.is_none() {
            let defaulters = Vec::from_iter(wait.defaulters(&self.left));
            let is_missing = |member: &Member| wait.missing.contains(member);
            if let Some(leaver) = round.leaver.filter(is_missing) {
                // This member may leave next, and must not seem to be the one that did not arrive.
                wait.leaver = Some((leaver, now));
                wait.tell_hops();
            } else if let Some(leaver) = defaulters.iter().copied().find(is_missing) {
                // Only the receivers of its hops can tell that a leaver has not passed.
                wait.leaver = Some((leaver, now));
                wait.tell_all();
            } else if !defaulters.is_empty() {
                wait.go_direct(now);
            }
        }
        let is_late =
            wait.timeout.or(self.timeout).is_some_and(|timeout| now - wait.since >= timeout / 2);
        if is_late || round.is_direct {
            wait.go_direct(now);
        }
        if !wait.to_call.is_empty() {
            self.actions.push_back(Action::Announce(id.clone(), std::mem::take(&mut wait.to_call)));
        }
        self.try_finish(id, now);
    }

    /// Ends the wait at this round, if it has an outcome.
    fn try_finish(&mut self, id: &RoundId, now: Duration) {
        let Some(round) = self.rounds.get_mut(id) else { return };
        let Some(wait) = &mut round.wait else { return };
        let barrier = || format!("barrier {:?} of group {}", id.name, id.group);
        let timeout = wait.timeout.or(self.timeout);
        let has_told = |&(_, since): &(_, Duration)| {
            wait.has_told_all(&self.left)
                || now - since >= LEAVER_LIMIT
                || timeout.is_some_and(|timeout| now - wait.since >= timeout)
        };
        let leaver = wait.leaver.filter(has_told).map(|(leaver, _)| leaver);
        let is_over = |&timeout: &Duration| {
            let least =
                if wait.has_relays() { DIRECT_LIMIT.min(timeout / 2) } else { Duration::ZERO };
            now - wait.since >= timeout
                && wait.direct_since.is_some_and(|since| now - since >= least)
        };
        let outcome = if let Some(error) = &self.failure {
            Err(error.clone())
        } else if wait.missing.is_empty() && wait.has_told_all(&self.left) {
            if wait.has_relays() {
                self.passed.truncate(REMEMBERED_ROUNDS - 1);
                self.passed.push_front((
                    id.clone(),
                    round.arrived.get(&self.me).cloned().unwrap_or_default(),
                ));
            }
            let take = |member| round.arrived.remove(member).unwrap_or_default().to_vec();
            Ok(wait.members.iter().map(take).collect())
        } else if let Some(leaver) = leaver {
            Err(self.names.left(leaver, barrier()))
        } else if let Some(timeout) = timeout.filter(is_over) {
            let (late, how) = if wait.missing.is_empty() {
                (Vec::from_iter(wait.unsent.keys().copied()), "did not answer")
            } else {
                // A leaver that is still missing has passed, and its relay is at fault.
                let present = Vec::from_iter(wait.missing.difference(&self.left).copied());
                (
                    if present.is_empty() {
                        wait.missing.iter().copied().collect()
                    } else {
                        present
                    },
                    "did not arrive",
                )
            };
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
