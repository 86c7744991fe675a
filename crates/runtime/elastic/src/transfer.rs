//! Sends the job's state from the members that have it to those that lack it.
//!
//! A long buffer is cut into one stripe for each sender. Each sender has a group with all
//! receivers, in which it broadcasts the buffer's header, its stripe, and that stripe's hash.

use crate::handover::bytes_of;
use allrail_group::{RawCall, RawGroup};
use allrail_types::{
    DType, Element, Error, ErrorKind, MAX_NAME_BYTES, Member, MemberNames, Operation, Plain, Result,
};
use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

/// A receiver needs a thread for each sender.
const MAX_SENDERS: usize = 8;
/// A shorter buffer comes from the first sender alone.
const MIN_STRIPED_BYTES: usize = 256 << 10;
/// Each piece is hashed while it is in the cache, and while the next is on its way.
const PIECE_BYTES: usize = 1 << 20;

/// One member's part in a transfer.
pub(crate) struct Transfer {
    /// The group of each sender, in which that has rank 0. A sender has only its own.
    groups: Vec<RawGroup>,
    /// This member's position among the senders. `None` on a receiver.
    position: Option<usize>,
    senders: usize,
}

/// Describes a buffer. A header with no name follows the last, and its count is the state's step.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    count: u64,
    dtype: u32,
    name_bytes: u32,
    name: [u8; MAX_NAME_BYTES],
}

impl Header {
    fn new<T: Element>(name: &str, values: &[T]) -> Self {
        let count = values.len() as u64;
        let dtype = T::DTYPE.code();
        let mut header = Self { count, dtype, name_bytes: name.len() as u32, ..Self::zeroed() };
        header.name[..name.len()].copy_from_slice(name.as_bytes());
        header
    }

    fn describe(&self) -> String {
        let name =
            String::from_utf8_lossy(&self.name[..MAX_NAME_BYTES.min(self.name_bytes as usize)]);
        match DType::from_code(self.dtype) {
            Some(dtype) if !name.is_empty() => {
                format!("{name:?} of {} {dtype} elements", self.count)
            }
            _ => "no more buffers".into(),
        }
    }

    /// Returns the header of `group`'s sender, which is this one on that sender.
    fn share(self, group: &RawGroup) -> Result<Self> {
        let mut header = [Plain(self)];
        broadcast(group, &mut header).map(|()| header[0].0)
    }

    /// Checks that this header, from `group`'s sender, describes the buffer that this member has.
    fn check(&self, group: &RawGroup, own: &Self) -> Result<()> {
        let theirs = self.describe();
        let own = own.describe();
        let message = || format!("the job's state has {theirs} where this member has {own}");
        let mismatch = || Error::blaming(ErrorKind::Mismatch, &group.members()[..1], message());
        (theirs == own).then_some(()).ok_or_else(mismatch)
    }

    fn verify(&self, hashes: [[u8; 32]; 2], sender: Member, names: &MemberNames) -> Result<()> {
        let message =
            || format!("{} has come from {} with another hash", self.describe(), names.one(sender));
        let damaged = || Error::blaming(ErrorKind::Protocol, &[sender], message());
        (hashes[0] == hashes[1]).then_some(()).ok_or_else(damaged)
    }
}

impl Transfer {
    /// This member's part in sending the state from these ranks of `group` to all the others, or
    /// `None` if it has no part.
    pub fn new(group: &RawGroup, holders: &[usize]) -> Result<Option<Self>> {
        let receivers = Vec::from_iter((0..group.size()).filter(|rank| !holders.contains(rank)));
        let senders = &holders[..holders.len().min(MAX_SENDERS)];
        let position = senders.iter().position(|&rank| rank == group.rank());
        let own_senders = match position {
            _ if receivers.contains(&group.rank()) => senders,
            Some(position) if !receivers.is_empty() => &senders[position..=position],
            _ => return Ok(None),
        };
        let with_receivers =
            |&sender: &usize| group.subgroup(&[&[sender], &receivers[..]].concat());
        let groups = own_senders.iter().map(with_receivers).collect::<Result<_>>()?;
        Ok(Some(Self { groups, position, senders: senders.len() }))
    }

    pub fn is_receiver(&self) -> bool {
        self.position.is_none()
    }

    pub fn group(&self) -> &RawGroup {
        &self.groups[0]
    }

    pub fn share<T: Element>(&self, name: &str, values: &mut [T]) -> Result<()> {
        let header = Header::new(name, values);
        let announce = |group| header.share(group)?.check(group, &header);
        let share = |group, stripe: &mut [T]| {
            announce(group).and_then(|()| share_stripe(group, &header, stripe))
        };
        if size_of_val(values) < MIN_STRIPED_BYTES {
            return if self.meets_first_sender() { share(self.group(), values) } else { Ok(()) };
        }
        let length = values.len().div_ceil(self.senders);
        let stripes = values.chunks_mut(length).skip(self.position.unwrap_or(0));
        let mut stripes = self.groups.iter().zip(stripes);
        let Some((group, stripe)) = stripes.next() else { return Ok(()) };
        // If the buffer is not what the first sender has, the others may send nothing.
        announce(group)?;
        std::thread::scope(|scope| {
            let start = |(group, stripe)| {
                let thread = std::thread::Builder::new().name("allrail-handover".into());
                let started = thread.spawn_scoped(scope, move || share(group, stripe));
                started.map_err(|cause| Error::system("start a thread", cause))
            };
            let threads = stripes.map(start).collect::<Result<Vec<_>>>()?;
            share_stripe(group, &header, stripe)?;
            threads.into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }

    /// The bytes come from the first sender alone, since equal values may be encoded differently.
    pub fn share_bytes(&self, name: &str, bytes: &mut Vec<u8>) -> Result<()> {
        if !self.meets_first_sender() {
            return Ok(());
        }
        let own = Header::new(name, bytes);
        let header = own.share(self.group())?;
        header.check(self.group(), &Header { count: header.count, ..own })?;
        crate::handover::resize(name, bytes, header.count as usize)?;
        share_stripe(self.group(), &header, bytes)
    }

    /// Checks that no buffer is left, and returns the senders' `step`.
    pub fn end(&self, step: u64) -> Result<u64> {
        let own = Header { count: step, ..Header::zeroed() };
        self.groups.iter().try_fold(step, |_, group| {
            let header = own.share(group)?;
            header.check(group, &own).map(|()| header.count)
        })
    }

    fn meets_first_sender(&self) -> bool {
        self.position.is_none_or(|position| position == 0)
    }
}

fn broadcast<T: Element>(group: &RawGroup, values: &mut [T]) -> Result<()> {
    group.call(RawCall::new(Operation::Broadcast, None, values).root(0))
}

fn share_stripe<T: Element>(group: &RawGroup, header: &Header, stripe: &mut [T]) -> Result<()> {
    let mut hash = Sha256::new();
    for piece in stripe.chunks_mut(PIECE_BYTES / size_of::<T>()) {
        broadcast(group, piece)?;
        hash.update(bytes_of(piece));
    }
    let own: [u8; 32] = hash.finalize().into();
    let mut sent = own;
    broadcast(group, &mut sent)?;
    header.verify([sent, own], group.members()[0], &group.data_plane().names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stripe_that_differs_from_its_hash_is_refused() {
        let header = Header::new("w", &[1u32, 2]);
        let names = MemberNames::elastic([(3, "worker-1".into())]);
        assert_eq!(header.verify([[7; 32]; 2], 3, &names), Ok(()));
        assert_eq!(
            header.verify([[7; 32], [8; 32]], 3, &names).unwrap_err().to_string(),
            r#""w" of 2 u32 elements has come from worker-1 with another hash"#
        );
    }
}
