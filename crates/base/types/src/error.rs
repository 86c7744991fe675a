//! The one error type.

use crate::Rank;
use std::sync::Arc;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is wrong. Nothing was sent.
    Invalid,
    /// The coordinator would not admit this rank.
    Refused,
    /// A wait timed out. The ranks that it waited for may still be alive.
    Timeout,
    /// A rank died, froze or cannot be reached.
    RankLost,
    /// A rank that was still needed closed its communicator.
    RankLeft,
    /// Ranks disagree about a call or a setting.
    Mismatch,
    /// A rank aborted the job.
    Aborted,
    /// A stated limit was exceeded.
    Limit,
    /// This communicator is closed.
    Closed,
    /// A peer sent something that the protocol forbids.
    Protocol,
    /// The operating system refused something, or a part of allrail stopped.
    System,
    /// The call's epoch of an elastic job has ended. The job goes on with the next.
    Regrouped,
    /// A shard is damaged, or a store's disk or callback has failed.
    Storage,
}

/// A failure, with the ranks at fault. Cheap to clone.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, as ranks of the world, or as seats in an elastic job. Empty if no rank
    /// is at fault.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// Makes an error of your own, such as for a callback to return. It blames no rank.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::blaming(kind, &[], message)
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    #[doc(hidden)]
    pub fn system(doing: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::System, format!("cannot {doing}: {cause}"))
    }

    #[doc(hidden)]
    pub fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the communicator is closed")
    }

    #[doc(hidden)]
    pub fn blaming(kind: ErrorKind, ranks: &[Rank], message: impl Into<String>) -> Self {
        let ranks = ranks.iter().map(|&rank| rank as usize).collect();
        Self(Arc::new(Details { kind, ranks, message: message.into() }))
    }
}

// `main` and `unwrap` print this form, so it has to read well.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}
