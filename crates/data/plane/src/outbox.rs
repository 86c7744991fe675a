//! Transfers on their way from the scheduler to a rail.

use allrail_rail::{Rail, Sink, Transfer};
use parking_lot::Mutex;

/// A link must get its frames in the order in which the engine gave them out: acknowledgements
/// count them, and a relay frees their buffers by that order. So they wait here and not in the
/// actor's mailbox, where a caller that starts to drive would overtake them.
#[derive(Default)]
pub struct Outbox(Mutex<Vec<Transfer>>);

impl Outbox {
    /// Adds a transfer, under the engine's lock. Returns whether it is the only one.
    pub fn push(&self, transfer: Transfer) -> bool {
        let mut waiting = self.0.lock();
        waiting.push(transfer);
        waiting.len() == 1
    }

    /// Posts all that wait to their rail.
    #[cold]
    pub fn post(&self, rail: &mut dyn Rail, sink: &mut dyn Sink) {
        let waiting = std::mem::take(&mut *self.0.lock());
        for transfer in waiting {
            // SAFETY: the engine keeps a transfer's memory until it hears back, or its link ends,
            // and then the rail drops the transfer unread.
            unsafe { allrail_rail::submit(rail, transfer, sink) };
        }
    }
}
