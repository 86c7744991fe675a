//! Transfers on their way from the engine to a rail.

use allrail_rail::{Rail, Sink, Transfer};
use parking_lot::Mutex;

/// Tells a rail's actor that its outbox has frames to post.
#[derive(actix::Message)]
#[rtype(result = "()")]
pub struct Transfers;

/// One rail's transfers, in the engine's order. A link must get its frames in that order, since
/// acknowledgements count them and a relay frees their buffers in order. If they waited in the actor's
/// mailbox instead, a caller that starts to drive could overtake them.
#[derive(Default)]
pub struct Outbox(Mutex<Vec<Transfer>>);

impl Outbox {
    /// Adds a transfer. Call this under the engine's lock. Returns whether the outbox was empty.
    pub fn push(&self, transfer: Transfer) -> bool {
        let mut waiting = self.0.lock();
        waiting.push(transfer);
        waiting.len() == 1
    }

    /// Submits all waiting transfers to their rail.
    #[cold]
    pub fn post(&self, rail: &mut dyn Rail, sink: &mut dyn Sink) {
        let waiting = std::mem::take(&mut *self.0.lock());
        for transfer in waiting {
            // SAFETY: the engine keeps a transfer's memory until it is reported sent or its link ends.
            // In the second case the rail drops the transfer unread.
            unsafe { allrail_rail::submit(rail, transfer, sink) };
        }
    }
}
