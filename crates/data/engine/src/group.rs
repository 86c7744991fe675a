//! Groups and their queues.

use crate::call::CallId;
use allrail_schedule::{Hosts, Position};
use allrail_types::{Error, GroupId, Member, MemberNames, Rank, Result};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::collections::VecDeque;
use std::sync::Arc;

/// How many dropped groups are remembered, for peers that are still finishing their calls.
const REMEMBERED_GROUPS: usize = 256;
/// The most groups in [`CompletedCalls`], which has to fit in a gRPC request.
const MAX_LISTED_GROUPS: usize = 4096;

/// A group's index in one engine's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupIndex(usize);

impl GroupIndex {
    /// The group of all members.
    pub const WORLD: Self = Self(0);
}

/// How many calls a member has completed in each group. A list of over 256 groups may be incomplete.
pub type CompletedCalls = Arc<[(GroupId, u64)]>;

/// How many calls a leaver completed in `group`. `None` if an incomplete list omits the group.
pub fn completed_in(completed: &CompletedCalls, group: GroupId) -> Option<u64> {
    let listed = completed.iter().find(|(id, _)| *id == group).map(|&(_, calls)| calls);
    listed.or((completed.len() <= REMEMBERED_GROUPS).then_some(0))
}

/// What is remembered of a dropped group.
#[derive(Clone, Copy)]
pub struct Dropped {
    id: GroupId,
    pub completed: u64,
    pub first_refused: Option<(u64, Member)>,
}

pub struct Group {
    pub id: GroupId,
    pub epoch: u32,
    pub rank: Rank,
    /// The members, by rank.
    pub members: Vec<Member>,
    /// Each member's rank, sorted by member.
    ranks: Vec<(Member, Rank)>,
    pub hosts: Arc<Hosts>,
    /// The running collective, followed by those that wait for it.
    pub queue: VecDeque<CallId>,
    pub submitted: u64,
    pub completed: u64,
    /// The first call that cannot be made because a member has left, and that member.
    pub first_refused: Option<(u64, Member)>,
}

impl Group {
    #[inline]
    pub fn rank_of(&self, member: Member) -> Option<Rank> {
        let index = self.ranks.binary_search_by_key(&member, |&(member, _)| member).ok()?;
        Some(self.ranks[index].1)
    }

    /// The first call that `member` did not complete before it left. `None` if the member is not in
    /// this group, or if `completed` does not say.
    pub fn first_missed_by(&self, member: Member, completed: &CompletedCalls) -> Option<u64> {
        self.rank_of(member).and_then(|_| completed_in(completed, self.id))
    }

    /// Notes that the calls from `first` on need `leaver`. Returns false if they were refused already.
    pub fn refuse_from(&mut self, first: u64, leaver: Member) -> bool {
        let is_earlier = self.first_refused.is_none_or(|(earlier, _)| first < earlier);
        if is_earlier {
            self.first_refused = Some((first, leaver));
        }
        is_earlier
    }

    /// Why call `sequence` cannot be made, if it cannot.
    #[inline]
    pub fn refusal(&self, sequence: u64, names: &MemberNames) -> Option<Error> {
        let (first, leaver) = self.first_refused.filter(|&(first, _)| sequence >= first)?;
        Some(names.left(leaver, format_args!("call {first} of group {}", self.id)))
    }
}

#[derive(Default)]
pub struct Groups {
    groups: Slab<Group>,
    by_id: FxHashMap<GroupId, GroupIndex>,
    /// The latest groups that were dropped.
    dropped: VecDeque<Dropped>,
    /// By member, its host and its place in the ring.
    pub positions: Vec<Position>,
    /// The members that have left, and what each had completed.
    pub leavers: FxHashMap<Member, CompletedCalls>,
    /// The error of the world's first call that needed a member that had left.
    pub first_refusal: Option<Error>,
}

impl Groups {
    pub fn add(&mut self, id: GroupId, epoch: u32, rank: Rank, members: Vec<Member>) -> GroupIndex {
        let mut ranks: Vec<_> = members.iter().copied().zip(0..).collect();
        ranks.sort_unstable();
        let hosts = self.hosts_of(&members);
        let mut group = Group {
            id,
            epoch,
            rank,
            members,
            ranks,
            hosts,
            queue: VecDeque::new(),
            submitted: 0,
            completed: 0,
            first_refused: None,
        };
        for (&member, completed) in &self.leavers {
            if let Some(first) = group.first_missed_by(member, completed) {
                group.refuse_from(first, member);
            }
        }
        let index = GroupIndex(self.groups.insert(group));
        self.by_id.insert(id, index);
        index
    }

    pub fn hosts_of(&self, members: &[Member]) -> Arc<Hosts> {
        Arc::new(Hosts::positioned(members.iter().map(|&member| self.positions[member as usize])))
    }

    pub fn remove(&mut self, index: GroupIndex) -> GroupId {
        let Group { id, completed, first_refused, .. } = self.groups.remove(index.0);
        self.by_id.remove(&id);
        if self.dropped.len() == REMEMBERED_GROUPS {
            self.dropped.pop_front();
        }
        self.dropped.push_back(Dropped { id, completed, first_refused });
        id
    }

    #[inline]
    pub fn find(&self, id: GroupId) -> Option<&Group> {
        self.by_id.get(&id).map(|&index| &self[index])
    }

    pub fn index_of(&self, id: GroupId) -> Option<GroupIndex> {
        self.by_id.get(&id).copied()
    }

    /// What is remembered of a group, if it was dropped recently.
    pub fn dropped(&self, id: GroupId) -> Option<Dropped> {
        self.dropped.iter().find(|dropped| dropped.id == id).copied()
    }

    pub fn completed_calls(&self) -> Vec<(GroupId, u64)> {
        self.iter()
            .map(|group| (group.id, group.completed))
            .take(MAX_LISTED_GROUPS - self.dropped.len())
            .chain(self.dropped.iter().map(|dropped| (dropped.id, dropped.completed)))
            .collect()
    }

    pub fn indices(&self) -> Vec<GroupIndex> {
        self.groups.iter().map(|(index, _)| GroupIndex(index)).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map(|(_, group)| group)
    }

    /// Checks that the group can take another call.
    #[inline]
    pub fn admit(&mut self, index: GroupIndex, names: &MemberNames) -> Result<()> {
        self[index]
            .refusal(self[index].submitted, names)
            .map_or(Ok(()), |error| Err(self.note_refusal(index, error)))
    }

    /// Notes that a call of this group has failed because it needs a leaver. Returns `error`.
    pub fn note_refusal(&mut self, index: GroupIndex, error: Error) -> Error {
        if index == GroupIndex::WORLD {
            self.first_refusal.get_or_insert_with(|| error.clone());
        }
        error
    }
}

impl std::ops::Index<GroupIndex> for Groups {
    type Output = Group;

    #[inline]
    fn index(&self, index: GroupIndex) -> &Group {
        &self.groups[index.0]
    }
}

impl std::ops::IndexMut<GroupIndex> for Groups {
    #[inline]
    fn index_mut(&mut self, index: GroupIndex) -> &mut Group {
        &mut self.groups[index.0]
    }
}
