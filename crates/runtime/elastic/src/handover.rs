//! What a program shares its state with: other members, or a checkpoint.
#![allow(unsafe_code)]

use crate::transfer::Transfer;
use allrail_checkpoint::{Checkpoint, Snapshot};
use allrail_group::RawGroup;
use allrail_types::{DType, Element, Error, MAX_NAME_BYTES, Result};
use parking_lot::Mutex;

/// A transfer of the job's state: from members that have it to those that lack it, or to or from a
/// checkpoint. Every member shares the same buffers, in the same order.
pub struct Handover {
    pub(crate) kind: Kind,
    /// The first error. All later calls return it, so that an incomplete state is never accepted.
    failure: Mutex<Option<Error>>,
}

pub(crate) enum Kind {
    Transfer(Transfer),
    Save(Mutex<Snapshot>),
    Load(Box<Mutex<Checkpoint>>),
}

impl Handover {
    pub(crate) fn new(kind: Kind) -> Self {
        Self { kind, failure: Mutex::default() }
    }

    /// Whether this member's state is overwritten. If not, it is sent or saved.
    pub fn is_receiver(&self) -> bool {
        match &self.kind {
            Kind::Transfer(transfer) => transfer.is_receiver(),
            Kind::Save(_) => false,
            Kind::Load(_) => true,
        }
    }

    /// Sends `values`. On a receiver, overwrites them, and checks them against the senders' hashes.
    /// The name, type and length must be the same on all members. The senders must have the same
    /// values too, since each sends a part.
    pub fn share<T: Element>(&self, name: &str, values: &mut [T]) -> Result<()> {
        self.share_shaped(name, &[values.len()], values)
    }

    /// Like [`share`](Self::share). A checkpoint also records the `shape`, and checks it.
    pub fn share_shaped<T: Element>(
        &self,
        name: &str,
        shape: &[usize],
        values: &mut [T],
    ) -> Result<()> {
        self.share_named(name, || match &self.kind {
            Kind::Transfer(transfer) => transfer.share(name, values),
            Kind::Save(snapshot) => snapshot.lock().add(name, T::DTYPE, shape, bytes_of(values)),
            Kind::Load(checkpoint) => {
                let size = size_of_val(values);
                // SAFETY: any bytes make an element other than a `bool`, for which `read` leaves
                // only zeros and ones.
                let bytes =
                    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size) };
                let mut checkpoint = checkpoint.lock();
                checkpoint.check_shape(name, shape)?;
                checkpoint.read(name, T::DTYPE, bytes)
            }
        })
    }

    /// Like [`share`](Self::share), for bytes whose length only the sender knows. A receiver's
    /// `bytes` is resized.
    pub fn share_bytes(&self, name: &str, bytes: &mut Vec<u8>) -> Result<()> {
        self.share_named(name, || match &self.kind {
            Kind::Transfer(transfer) => transfer.share_bytes(name, bytes),
            Kind::Save(snapshot) => snapshot.lock().add(name, DType::U8, &[bytes.len()], bytes),
            Kind::Load(checkpoint) => {
                let mut checkpoint = checkpoint.lock();
                resize(name, bytes, checkpoint.size_of(name)?)?;
                checkpoint.read(name, DType::U8, bytes)
            }
        })
    }

    /// A group in which the transfer's calls are made, unless this is for a checkpoint.
    #[doc(hidden)]
    pub fn group(&self) -> Option<&RawGroup> {
        match &self.kind {
            Kind::Transfer(transfer) => Some(transfer.group()),
            _ => None,
        }
    }

    pub(crate) fn health(&self) -> Result<()> {
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    fn share_named(&self, name: &str, share: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut failure = self.failure.lock();
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            failure.get_or_insert(Error::invalid(format!(
                "a buffer's name has 1 to {MAX_NAME_BYTES} bytes, not {}",
                name.len()
            )));
        }
        failure.clone().map_or_else(share, Err).inspect_err(|error| *failure = Some(error.clone()))
    }
}

impl std::fmt::Debug for Handover {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handover").field("is_receiver", &self.is_receiver()).finish_non_exhaustive()
    }
}

pub(crate) fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: an element has no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

pub(crate) fn resize(name: &str, bytes: &mut Vec<u8>, count: usize) -> Result<()> {
    let room = bytes.try_reserve_exact(count.saturating_sub(bytes.len()));
    room.map_err(|cause| Error::system(format_args!("hold {count} bytes of {name:?}"), cause))?;
    bytes.resize(count, 0);
    Ok(())
}
