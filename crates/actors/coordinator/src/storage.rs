//! Where an elastic job's state is kept: in a file, or in a record that coordinators share.

use crate::elastic::{DurableState, ElasticState, StateFile};
use allrail_types::Result;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// Where a coordinator keeps an elastic job's state.
#[derive(Clone, Debug)]
pub enum Storage {
    /// A file, which gets every commit. A successor must wait for this coordinator to release it.
    File(PathBuf),
    /// A record that a successor can take away, so that the job outlives this coordinator's host.
    Shared(Box<Claim>),
}

/// A shared record that this coordinator has just taken over.
#[derive(Clone, Debug)]
pub struct Claim {
    /// The record.
    pub record: Arc<dyn SharedRecord>,
    /// What the record had.
    pub state: DurableState,
    /// Above zero, and above the term of each earlier coordinator that may still be running.
    pub term: u32,
    /// How long such a coordinator's lease may yet last.
    pub rival_lease: Duration,
}

/// A record that only the latest coordinator can write. Both calls wait while it cannot be reached,
/// and fail once another coordinator has taken it.
pub trait SharedRecord: std::fmt::Debug + Send + Sync {
    /// Replaces the state.
    fn save(self: Arc<Self>, state: DurableState) -> BoxFuture<'static, Result<()>>;

    /// Returns when this coordinator has a lease, which is usually at once.
    fn await_lease(self: Arc<Self>) -> BoxFuture<'static, Result<()>>;
}

pub enum OpenStorage {
    File(StateFile),
    Shared(Arc<dyn SharedRecord>),
}

impl Storage {
    pub(crate) fn open(self, seed: u64) -> Result<(OpenStorage, ElasticState)> {
        Ok(match self {
            Self::File(path) => {
                let (file, state) = StateFile::open(&path)?;
                (OpenStorage::File(file), ElasticState::new(state, seed))
            }
            Self::Shared(claim) => {
                let Claim { record, state, term, rival_lease } = *claim;
                let elastic = ElasticState::take_over(state, seed, term, rival_lease);
                (OpenStorage::Shared(record), elastic)
            }
        })
    }
}

impl OpenStorage {
    pub fn save(&self, state: DurableState) -> BoxFuture<'static, Result<()>> {
        match self {
            Self::File(file) => ready(file.save(&state)).boxed(),
            Self::Shared(record) => record.clone().save(state),
        }
    }

    pub fn await_lease(&self) -> BoxFuture<'static, Result<()>> {
        match self {
            Self::File(_) => ready(Ok(())).boxed(),
            Self::Shared(record) => record.clone().await_lease(),
        }
    }
}
