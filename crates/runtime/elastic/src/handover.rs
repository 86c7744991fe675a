//! Gives the job's state to the members that lack it.
#![allow(unsafe_code)]

use allrail_group::{RawCall, RawGroup};
use allrail_proto::introduction::Holding;
use allrail_types::{
    DType, Element, Error, ErrorKind, MAX_NAME_BYTES, Member, MemberNames, Operation, Plain, Result,
};
use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// A transfer of the job's state from one member that has it to some that lack it. Each of them
/// shares the same buffers, in the same order.
#[derive(Debug)]
pub struct Handover {
    /// The members that take part. Rank 0 is the sender.
    group: RawGroup,
    /// The first error. All later calls return it, so that an incomplete state is never accepted.
    failure: Mutex<Option<Error>>,
}

/// Describes a buffer, and is sent before it. A header of all zeros follows the last buffer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    count: u64,
    dtype: u32,
    name_bytes: u32,
    name: [u8; MAX_NAME_BYTES],
    hash: [u8; 32],
}

impl Header {
    fn new<T: Element>(name: &str, values: &[T]) -> Result<Self> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(Error::invalid(format!(
                "a buffer's name has 1 to {MAX_NAME_BYTES} bytes, not {}",
                name.len()
            )));
        }
        let count = values.len() as u64;
        let dtype = T::DTYPE.code();
        let name_bytes = name.len() as u32;
        let mut header = Self { count, dtype, name_bytes, ..Self::zeroed() };
        header.name[..name.len()].copy_from_slice(name.as_bytes());
        Ok(header)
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

    /// Checks that this header, from `sender`, describes the buffer that this member expects.
    fn check(&self, sender: u32, expected: &Self) -> Result<()> {
        let theirs = self.describe();
        let own = expected.describe();
        let message = || format!("the job's state has {theirs} where this member has {own}");
        (theirs == own)
            .then_some(())
            .ok_or_else(|| Error::blaming(ErrorKind::Mismatch, &[sender], message()))
    }

    fn verify<T: Element>(&self, sender: Member, values: &[T], names: &MemberNames) -> Result<()> {
        let message =
            || format!("{} has come from {} with another hash", self.describe(), names.one(sender));
        (hash(values) == self.hash)
            .then_some(())
            .ok_or_else(|| Error::blaming(ErrorKind::Protocol, &[sender], message()))
    }
}

fn hash<T: Element>(values: &[T]) -> [u8; 32] {
    // SAFETY: an element has no padding.
    Sha256::digest(unsafe {
        std::slice::from_raw_parts(values.as_ptr().cast::<u8>(), size_of_val(values))
    })
    .into()
}

impl Handover {
    pub(super) fn new(group: RawGroup) -> Self {
        Self { group, failure: Mutex::default() }
    }

    /// Whether this member receives the state. If not, it sends it.
    pub fn is_receiver(&self) -> bool {
        self.group.rank() != 0
    }

    /// Sends `values`. On a receiver, overwrites them, and checks them against the sender's hash.
    /// The name, type and length must be the same on the sender and its receivers.
    pub fn share<T: Element>(&self, name: &str, values: &mut [T]) -> Result<()> {
        self.unless_failed(|| {
            let own = Header::new(name, values)?;
            let header = self.share_header(own, values)?;
            header.check(self.sender(), &own)?;
            self.transfer(&header, values)
        })
    }

    /// Like [`share`](Self::share), for bytes whose length only the sender knows. A receiver's
    /// `bytes` is resized.
    pub fn share_bytes(&self, name: &str, bytes: &mut Vec<u8>) -> Result<()> {
        self.unless_failed(|| {
            let own = Header::new(name, bytes)?;
            let header = self.share_header(own, bytes)?;
            header.check(self.sender(), &Header { count: header.count, ..own })?;
            let count = header.count as usize;
            let room = bytes.try_reserve_exact(count.saturating_sub(bytes.len()));
            room.map_err(|cause| Error::system(format_args!("hold {}", header.describe()), cause))?;
            bytes.resize(count, 0);
            self.transfer(&header, bytes)
        })
    }

    pub(super) fn end(&self) -> Result<()> {
        self.unless_failed(|| {
            self.broadcast(Header::zeroed())?.check(self.sender(), &Header::zeroed())
        })
    }

    #[doc(hidden)]
    pub fn group(&self) -> &RawGroup {
        &self.group
    }

    fn unless_failed(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut failure = self.failure.lock();
        failure.clone().map_or_else(work, Err).inspect_err(|error| *failure = Some(error.clone()))
    }

    fn sender(&self) -> u32 {
        self.group.members()[0]
    }

    fn share_header<T: Element>(&self, own: Header, values: &[T]) -> Result<Header> {
        self.broadcast(if self.is_receiver() { own } else { Header { hash: hash(values), ..own } })
    }

    fn broadcast(&self, header: Header) -> Result<Header> {
        let mut header = [Plain(header)];
        self.broadcast_values(&mut header).map(|()| header[0].0)
    }

    fn broadcast_values<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.group.call(RawCall::new(Operation::Broadcast, None, values).root(0))
    }

    fn transfer<T: Element>(&self, header: &Header, values: &mut [T]) -> Result<()> {
        self.broadcast_values(values)?;
        if self.is_receiver() {
            header.verify(self.sender(), values, &self.group.data_plane().names)
        } else {
            Ok(())
        }
    }
}

/// The ranks of the handover in which `rank` takes part, with the sender first. The ranks that need
/// the state are divided evenly among those that have it. `None` if no rank has a complete state.
pub(super) fn handover_ranks(holding: &[Holding], rank: usize) -> Option<Vec<usize>> {
    let ranks = |wanted| (0..holding.len()).filter(move |&rank| holding[rank] == wanted);
    let mut senders: Vec<_> = ranks(Holding::Current).collect();
    if senders.is_empty() {
        senders.push(ranks(Holding::Initial).next()?);
    }
    let receivers: Vec<_> =
        (0..holding.len()).filter(|rank| senders.binary_search(rank).is_err()).collect();
    let place = senders.binary_search(&rank).or_else(|_| receivers.binary_search(&rank)).ok()?
        % senders.len();
    Some(
        [senders[place]]
            .into_iter()
            .chain(receivers.into_iter().skip(place).step_by(senders.len()))
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::Holding::{Current, Initial, Unspecified};
    use super::*;

    #[test]
    fn receivers_are_divided_among_senders_and_an_incomplete_state_is_never_sent() {
        let handovers = |holding: &[Holding]| {
            Vec::from_iter((0..holding.len()).map(|rank| handover_ranks(holding, rank).unwrap()))
        };
        let first = vec![0, 1, 4];
        let second = vec![2, 3];
        assert_eq!(
            handovers(&[Current, Unspecified, Current, Initial, Initial]),
            [&first, &first, &second, &second, &first].map(Vec::clone)
        );
        assert_eq!(handovers(&[Unspecified, Initial]), [[1, 0], [1, 0]]);
        assert_eq!(handovers(&[Current, Current]), [[0], [1]]);
        assert_eq!(handover_ranks(&[Unspecified], 0), None);
    }

    #[test]
    fn a_buffer_that_differs_from_its_hash_is_refused() {
        let header = Header { hash: hash(&[1u32, 2]), ..Header::new("w", &[1u32, 2]).unwrap() };
        let names = MemberNames::elastic([(3, "worker-1".into())]);
        assert_eq!(header.verify(3, &[1u32, 2], &names), Ok(()));
        let error = header.verify(3, &[1u32, 3], &names).unwrap_err();
        assert_eq!(
            error.to_string(),
            r#""w" of 2 u32 elements has come from worker-1 with another hash"#
        );
    }
}
