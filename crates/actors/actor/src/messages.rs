//! The messages between a rank's actors.

use actix::Message;
use allrail_types::{Error, GroupId, Member};
use std::sync::Arc;

/// Tells the membership actor of a fault that ends the job, or an elastic job's epoch.
///
/// The fault comes back as a [`JobChange`], unless another came first or the blamed rank only left.
#[derive(Clone, Debug, Message)]
#[rtype(result = "()")]
pub struct Report {
    /// The fault.
    pub error: Error,
    /// The epoch in which it was found. Later epochs may give the blamed seats to other members.
    pub epoch: u32,
    /// Whether the only evidence is silence, which a network outage would also explain. Such a
    /// fault is reported repeatedly while the silence lasts.
    pub is_silence: bool,
}

impl Report {
    /// A report with firmer evidence than silence.
    pub fn new(error: Error, epoch: u32) -> Self {
        Self { error, epoch, is_silence: false }
    }
}

/// The change from one epoch of a job to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Regroup {
    /// The new epoch.
    pub epoch: u32,
    /// For each seat, the epoch in which its member joined. Zero for an empty seat.
    pub join_epochs: Arc<[u32]>,
    /// What the calls of earlier epochs fail with.
    pub error: Error,
}

/// A decision about the whole job, which the membership actor sends to the other actors.
#[derive(Clone, Debug, PartialEq, Eq, Message)]
#[rtype(result = "()")]
pub enum JobChange {
    /// The job has failed. The error is the first cause.
    Failed(Error),
    /// A member has left, having completed this many calls in each group.
    Left(Member, Arc<[(GroupId, u64)]>),
    /// An epoch has ended.
    Regrouped(Regroup),
    /// A fixed job goes on without some of its ranks, even if it had failed.
    Shrunk(Regroup),
}

/// The calls that an actor is waiting on, shared so that status reports need not ask the actor. The
/// list is not updated after the job has failed.
pub type PendingCalls = Arc<parking_lot::Mutex<Vec<allrail_proto::PendingCall>>>;
