//! Names for ranks, members and groups.

/// A position in a group, counted from zero.
pub type Rank = u32;

/// The most ranks in one job.
pub const MAX_WORLD_SIZE: u32 = 16_384;

/// The longest name of a member or a barrier.
pub const MAX_NAME_BYTES: usize = 256;

/// The number that identifies a process in all groups: its world rank in a fixed job, and its seat
/// in an elastic one. Links and frame numbers are kept by member, because each group numbers its
/// ranks differently.
pub type Member = u32;

/// Identifies a group on all of its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u64);

impl GroupId {
    /// The group of all ranks.
    pub const WORLD: Self = Self(0);

    /// The group of all members in one epoch of an elastic job. Epochs count from 1.
    pub fn of_epoch(epoch: u32) -> Self {
        Self(epoch.into())
    }

    /// The id of a sub-group with these `members`. `uses` counts the earlier sub-groups of this
    /// group that had the same members.
    pub fn child(self, members: &[Member], uses: u64) -> Self {
        let seed = mix(mix(self.0, uses), members.len() as u64);
        Self(members.iter().fold(seed, |hash, &member| mix(hash, member.into())))
    }
}

impl std::fmt::Display for GroupId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::WORLD => f.write_str("world"),
            Self(epoch) if epoch >> 32 == 0 => write!(f, "epoch-{epoch}"),
            Self(id) => write!(f, "{id:016x}"),
        }
    }
}

/// Folds `word` into `hash`. Hosts compare the results, so this function is part of the protocol. A
/// library's hasher would not do, since it may change between versions.
#[inline]
pub const fn mix(hash: u64, word: u64) -> u64 {
    let x = (hash.rotate_left(23) ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x ^ (x >> 29)
}

/// A hash of `text` that is the same on every host and in every release.
pub fn hash_text(text: &str) -> u64 {
    text.bytes().fold(0, |hash, byte| mix(hash, byte.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_id_depends_on_parent_members_order_and_use() {
        let first = GroupId::WORLD.child(&[0, 1], 0);
        let ids = [
            GroupId::WORLD,
            first,
            GroupId::WORLD.child(&[0, 1], 1),
            GroupId::WORLD.child(&[1, 0], 0),
            GroupId::WORLD.child(&[0, 1, 2], 0),
            first.child(&[0, 1], 0),
        ];
        let distinct: std::collections::BTreeSet<_> = ids.iter().collect();
        assert_eq!(distinct.len(), ids.len());
    }
}
