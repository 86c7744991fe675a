//! One member's wait at a barrier: who is missing, and what it has yet to tell whom.

use crate::relays::{Hop, hops};
use allrail_types::Member;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub struct PendingWait<W> {
    pub waiter: W,
    pub members: Vec<Member>,
    rank: usize,
    /// The members whose arrival has not been heard of. Until the wait is direct, some may have arrived.
    pub missing: BTreeSet<Member>,
    hops: Vec<Hop>,
    /// How many hops have been sent, and how many ranks in a row, back from this one, have arrived.
    sent_hops: usize,
    known: usize,
    /// For each member that a message is on its way to, the arrivals that it has yet to get. The wait
    /// ends only once there is none, so that this member may exit straight afterwards.
    pub unsent: BTreeMap<Member, Vec<Member>>,
    /// The members that have just been added to `unsent`.
    pub to_call: Vec<Member>,
    /// Since when this member has told every other itself. A late or lost rank then hides no other.
    pub direct_since: Option<Duration>,
    /// A member that has left without arriving, and when this one learnt that.
    pub leaver: Option<(Member, Duration)>,
    pub since: Duration,
    pub timeout: Option<Duration>,
}

impl<W> PendingWait<W> {
    pub fn new(
        waiter: W,
        (me, members): (Member, Vec<Member>),
        radix: usize,
        timeout: Option<Duration>,
        now: Duration,
    ) -> Self {
        Self {
            waiter,
            rank: members.iter().position(|&member| member == me).unwrap_or(0),
            missing: members.iter().copied().filter(|&member| member != me).collect(),
            hops: hops(members.len(), radix),
            sent_hops: 0,
            known: 1,
            unsent: BTreeMap::new(),
            to_call: Vec::new(),
            direct_since: (members.len() <= radix).then_some(now),
            leaver: None,
            members,
            since: now,
            timeout,
        }
    }

    /// Whether some arrivals reach this member only through others.
    pub fn has_relays(&self) -> bool {
        self.hops.len() + 1 < self.members.len()
    }

    /// The member that is `steps` ranks before this one.
    fn before(&self, steps: usize) -> Member {
        self.members[(self.rank + self.members.len() - steps) % self.members.len()]
    }

    /// Queues a message to `member`, or adds to the one that is on its way.
    fn tell(&mut self, member: Member, arrivals: Vec<Member>) {
        match self.unsent.entry(member) {
            Entry::Occupied(mut entry) => entry.get_mut().extend(arrivals),
            Entry::Vacant(entry) => {
                entry.insert(arrivals);
                self.to_call.push(member);
            }
        }
    }

    /// Queues the hops whose arrivals are all known.
    pub fn relay(&mut self) {
        let size = self.members.len();
        while self.known < size && !self.missing.contains(&self.before(self.known)) {
            self.known += 1;
        }
        while let Some(&hop) =
            self.hops.get(self.sent_hops).filter(|hop| hop.arrivals <= self.known)
        {
            self.sent_hops += 1;
            let arrivals = (0..hop.arrivals).map(|steps| self.before(steps)).collect();
            self.tell(self.before(size - hop.distance), arrivals);
        }
    }

    /// Queues a message to the receiver of each hop, whether or not that hop is ready.
    pub fn tell_hops(&mut self) {
        for hop in self.hops.clone() {
            self.tell(self.before(self.members.len() - hop.distance), vec![self.before(0)]);
        }
    }

    /// Queues a message to every other member.
    pub fn tell_all(&mut self) {
        for steps in 1..self.members.len() {
            self.tell(self.before(steps), vec![self.before(0)]);
        }
    }

    /// Makes the wait direct, unless it is.
    pub fn go_direct(&mut self, now: Duration) {
        if self.direct_since.is_none() {
            self.direct_since = Some(now);
            self.tell_all();
        }
    }

    /// The members that have `left` and still owe this one a hop. A member that passes has made all its
    /// hops, so these have not passed.
    pub fn defaulters<'a>(&'a self, left: &'a BTreeSet<Member>) -> impl Iterator<Item = Member> {
        let is_owed = |hop: &&Hop| {
            let mut steps = hop.distance..hop.distance + hop.arrivals;
            left.contains(&self.before(hop.distance))
                && steps.any(|steps| self.missing.contains(&self.before(steps)))
        };
        self.hops.iter().filter(is_owed).map(|hop| self.before(hop.distance))
    }

    /// Whether every message has been delivered, except to members that have `left`.
    pub fn has_told_all(&self, left: &BTreeSet<Member>) -> bool {
        self.unsent.keys().all(|member| left.contains(member))
    }
}
