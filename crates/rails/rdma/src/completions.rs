//! How the connections of one rail share its completion queue.

use crate::connection;
use dashmap::DashMap;
use ibverbs::ibv_wc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tokio::sync::mpsc;

/// The completions that one connection can have waiting, plus half as many for one that it has replaced.
pub const COMPLETIONS_PER_CONNECTION: usize = 3 * connection::DEPTH;
/// Beside its links, a rail has room for this many that are being opened.
pub const MAX_OPENING: usize = 64;

/// The size of the completion queue of a rail that has room for `links`.
pub fn queue_size(links: usize) -> usize {
    (links + 2 * MAX_OPENING) * COMPLETIONS_PER_CONNECTION
}

/// The connections that use the queue.
#[derive(Default)]
pub struct CompletionUsers {
    pub count: AtomicUsize,
    /// Where to forward the completions of connections that are still in their handshake, by serial number.
    pub in_handshake: DashMap<u32, mpsc::UnboundedSender<ibv_wc>>,
}

/// One connection's share of the completion queue, which must never overflow.
pub struct CompletionShare(pub Arc<CompletionUsers>, pub u32);

impl Drop for CompletionShare {
    fn drop(&mut self) {
        self.0.in_handshake.remove(&self.1);
        self.0.count.fetch_sub(1, Relaxed);
    }
}
