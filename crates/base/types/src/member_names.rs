//! What messages call the processes of a job.

use crate::{Error, ErrorKind, Member, Ranks};
use parking_lot::RwLock;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

/// A message lists at most this many names, and then counts the rest.
const LISTED: usize = 8;

/// What messages call the processes of a job. Clones share one table.
///
/// A fixed job, which is the default, uses ranks, as in `rank 3`. An elastic job uses names, as in
/// `worker-2`. A number would be ambiguous there, since ranks change with every epoch and seats are
/// reused.
#[derive(Clone, Debug, Default)]
pub struct MemberNames(Option<Arc<RwLock<BTreeMap<Member, String>>>>);

impl MemberNames {
    /// The names of a fixed job.
    pub const RANKS: Self = Self(None);

    /// The names of an elastic job, given by seat.
    pub fn elastic(names: impl IntoIterator<Item = (Member, String)>) -> Self {
        Self(Some(Arc::new(RwLock::new(names.into_iter().collect()))))
    }

    /// Gives these seats of an elastic job new names. The other seats keep the names of their last members.
    pub fn update(&self, names: impl IntoIterator<Item = (Member, String)>) {
        if let Some(table) = &self.0 {
            table.write().extend(names);
        }
    }

    /// Forgets the name on `seat`, because a new member has taken the seat.
    pub fn forget(&self, seat: Member) {
        if let Some(table) = &self.0 {
            table.write().remove(&seat);
        }
    }

    /// The names of an elastic job by seat. A fixed job has none.
    pub fn table(&self) -> BTreeMap<Member, String> {
        self.0.as_ref().map(|table| table.read().clone()).unwrap_or_default()
    }

    /// The inverse of [`table`](Self::table).
    pub fn from_table(table: BTreeMap<Member, String>) -> Self {
        if table.is_empty() { Self::RANKS } else { Self::elastic(table) }
    }

    /// Names one member, as in `rank 3` or `worker-2`.
    pub fn one(&self, member: Member) -> String {
        let Some(table) = &self.0 else { return format!("rank {member}") };
        table.read().get(&member).cloned().unwrap_or_else(|| format!("the member on seat {member}"))
    }

    /// Names several members, as in `ranks 0 and 2-7` or `worker-1 and worker-2`. They must be in
    /// ascending order.
    pub fn many(&self, members: &[Member]) -> String {
        if self.0.is_none() {
            return Ranks(members).to_string();
        }
        let mut names: Vec<_> =
            members.iter().take(LISTED).map(|&member| self.one(member)).collect();
        names.extend((members.len() > LISTED).then(|| format!("{} more", members.len() - LISTED)));
        match &names[..] {
            [] => "no member".into(),
            [only] => only.clone(),
            [rest @ .., last] => format!("{} and {last}", rest.join(", ")),
        }
    }

    /// An error that blames `member`, and whose message is its name followed by `what`.
    pub fn blame(&self, kind: ErrorKind, member: Member, what: impl Display) -> Error {
        Error::blaming(kind, &[member], format!("{} {what}", self.one(member)))
    }

    /// The error for a member that has died or cannot be reached.
    pub fn lost(&self, member: Member, how: impl Display) -> Error {
        self.blame(ErrorKind::RankLost, member, format_args!("is lost: {how}"))
    }

    /// Like [`lost`](Self::lost), and also names the `witness` that noticed the loss.
    pub fn seen_lost(&self, member: Member, how: impl Display, witness: Member) -> Error {
        self.lost(member, format_args!("{how} (seen by {})", self.one(witness)))
    }

    /// The error for a member that has left, though something needs it.
    pub fn left(&self, member: Member, needed_by: impl Display) -> Error {
        self.blame(ErrorKind::RankLeft, member, format_args!("has left, but {needed_by} needs it"))
    }

    /// The error for a member that has sent something that the protocol forbids.
    pub fn violation(&self, member: Member, what: impl Display) -> Error {
        self.blame(ErrorKind::Protocol, member, format_args!("broke the protocol: {what}"))
    }

    /// Compares one phrase from each member, given in ascending order of member.
    ///
    /// If the phrases differ, returns the members to blame and a text such as `rank 1 passed f64,
    /// ranks 0 and 2-7 passed f32`. All are blamed except those with the most common phrase. If
    /// there is a tie for that, all are blamed.
    pub fn differences<'a>(
        &self,
        said: impl Iterator<Item = (Member, &'a str)>,
    ) -> Option<(Vec<Member>, String)> {
        let mut sides = BTreeMap::<_, Vec<_>>::new();
        said.for_each(|(rank, phrase)| sides.entry(phrase).or_default().push(rank));
        let mut sides: Vec<_> = sides.into_iter().collect();
        sides.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
        let [.., (_, second), (_, largest)] = &sides[..] else { return None };
        let odd_sides =
            if largest.len() > second.len() { &sides[..sides.len() - 1] } else { &sides[..] };
        let mut odd: Vec<_> = odd_sides.iter().flat_map(|(_, ranks)| ranks).copied().collect();
        odd.sort_unstable();
        let parts: Vec<_> =
            sides.iter().map(|(phrase, ranks)| format!("{} {phrase}", self.many(ranks))).collect();
        Some((odd, parts.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smaller_sides_are_odd() {
        let compare = |phrases: &[&'static str]| {
            MemberNames::RANKS.differences((0..).zip(phrases.iter().copied()))
        };
        assert_eq!(compare(&["a", "a"]), None);
        assert_eq!(compare(&["a", "b", "a"]), Some((vec![1], "rank 1 b, ranks 0 and 2 a".into())));
        assert_eq!(compare(&["b", "a"]), Some((vec![0, 1], "rank 0 b, rank 1 a".into())));
    }

    #[test]
    fn an_elastic_job_names_members_and_never_says_rank() {
        let names = MemberNames::elastic([(0, "worker-2".into())]);
        names.clone().update([(2, "worker-0".into())]);
        let error = names.seen_lost(0, "it has exited", 2);
        assert_eq!(error.to_string(), "worker-2 is lost: it has exited (seen by worker-0)");
        assert_eq!(error.ranks(), [0]);
        assert_eq!(names.many(&[0, 1, 2]), "worker-2, the member on seat 1 and worker-0");
        assert!(names.many(&Vec::from_iter(0..11)).ends_with("seat 7 and 3 more"));
    }
}
