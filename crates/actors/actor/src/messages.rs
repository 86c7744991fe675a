//! What passes between the actors.

use actix::Message;
use allrail_types::{Error, GroupId, Member};
use std::sync::Arc;

/// To membership: this member has found a reason to end the job, or this epoch of an elastic one. It
/// comes back as a [`Verdict`], unless another cause came first or the rank that it blames has
/// merely left.
#[derive(Clone, Debug, Message)]
#[rtype(result = "()")]
pub struct Report {
    /// The reason.
    pub error: Error,
    /// When it was found. A later epoch may have given the seats that it blames to others.
    pub epoch: u32,
    /// Whether it rests only on silence, which an outage would explain too. It is reported again for as
    /// long as that lasts.
    pub is_silence: bool,
}

impl Report {
    /// One that rests on evidence.
    pub fn new(error: Error, epoch: u32) -> Self {
        Self { error, epoch, is_silence: false }
    }
}

/// The change from one epoch of an elastic job to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Regroup {
    /// The new epoch.
    pub epoch: u32,
    /// By seat, the epoch in which its member came in. Zero if it has none.
    pub tenants: Arc<[u32]>,
    /// What the calls of earlier epochs fail with.
    pub error: Error,
}

/// From membership: what the job has settled on.
#[derive(Clone, Debug, PartialEq, Eq, Message)]
#[rtype(result = "()")]
pub enum Verdict {
    /// The job has ended, for this first cause.
    Failed(Error),
    /// A member has left, having completed this many calls in each group.
    Left(Member, Arc<[(GroupId, u64)]>),
    /// An epoch has ended.
    Regrouped(Regroup),
}

/// What an actor has its member wait for, shown to those who cannot wait for that actor. It stays as
/// it was when the job failed.
pub type PendingCalls = Arc<parking_lot::Mutex<Vec<allrail_proto::PendingCall>>>;
