//! The ways into one rank's actors.

use actix::{Addr, MailboxError};
use allrail_barrier::{Barrier, Done, Visit, Wait};
use allrail_membership::Membership;
use allrail_plane::DataPlane;
use allrail_scheduler::Scheduler;
use allrail_settings::Progress;
use allrail_store::Post;
use allrail_types::{Error, Result};
use std::sync::Arc;

/// What all groups of one rank share.
#[derive(Clone)]
pub struct Actors {
    /// The engine and the rails, which a blocking caller borrows from their actors.
    pub plane: Arc<DataPlane>,
    /// The scheduler.
    pub scheduler: Addr<Scheduler>,
    /// The membership actor.
    pub membership: Addr<Membership>,
    /// The barrier actor.
    pub barrier: Addr<Barrier>,
    /// Carries the shard store's orders.
    pub post: Post,
    /// How progress is shown.
    pub progress: Progress,
    /// Whether the job is elastic.
    pub is_elastic: bool,
}

impl Actors {
    /// Has this rank reach a named barrier.
    pub(crate) fn reach(&self, visit: Visit, done: Done) -> Result<()> {
        self.plane.check_epoch(visit.epoch)?;
        self.barrier.do_send(Wait { visit, done, caller: self.plane.recorder().caller() });
        Ok(())
    }
}

/// The error for a message that found its actor gone.
pub fn stopped(cause: MailboxError) -> Error {
    Error::system("reach one of allrail's actors", cause)
}
