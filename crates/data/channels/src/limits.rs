//! Bounds on memory.

/// The most requests to send that one member may have made to another and not yet had cleared.
pub const MAX_REQUESTS_TO_SEND: u32 = 65_536;

/// The most bytes in flight on one of several striped links.
pub(crate) const LINK_WINDOW_BYTES: u64 = 16 << 20;

/// The most bytes in flight on a relayed link. This also bounds what waits in a relay.
pub(crate) const RELAY_WINDOW_BYTES: u64 = 1 << 20;

/// A relay closes a link for which it holds more than this. It exceeds the window, since a frame
/// may start just inside that.
pub(crate) const RELAY_LIMIT_BYTES: u64 = 4 * RELAY_WINDOW_BYTES;

/// How one rank's memory budget is divided. Every rank derives the same window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Each peer's credit for eager frames.
    pub window_bytes: u64,
    /// How much may be held as copies for replay.
    pub replay_bytes: usize,
    /// How much freed memory is kept for reuse.
    pub pool_bytes: usize,
    /// The size of the inbox, which holds messages for which no receive has been posted.
    pub inbox_bytes: usize,
}

impl Limits {
    /// Divides `budget_bytes` in a job of `members`.
    pub fn new(budget_bytes: usize, inbox_bytes: usize, members: u32) -> Self {
        let whole = Self::for_fast_links(budget_bytes, inbox_bytes, members);
        Self { window_bytes: whole.window_bytes.min(8 << 20), ..whole }
    }

    /// Like [`new`](Self::new), but gives each peer up to 64 MiB of credit instead of 8.
    pub fn for_fast_links(budget_bytes: usize, inbox_bytes: usize, members: u32) -> Self {
        let share = budget_bytes as u64 / 2 / u64::from(members.saturating_sub(1).max(1));
        Self {
            window_bytes: share.min(64 << 20),
            replay_bytes: budget_bytes / 4,
            pool_bytes: budget_bytes / 4,
            inbox_bytes,
        }
    }
}

/// The credit that a payload costs: what its receiver needs to hold it, bookkeeping included.
#[inline]
pub fn cost(len: usize) -> u64 {
    crate::pool::capacity(len) as u64 + 448
}
