//! How a rail spreads its copies and system calls over spare cores.

use crate::Sink;
use parking_lot::Mutex;

/// The threads that may help a rail.
pub trait Helpers {
    /// Runs `work` on the calling thread, and on up to `others` more that are free. Returns when
    /// every run has ended.
    fn share(&mut self, others: usize, work: &(dyn Fn(&mut dyn Sink) + Sync));
}

/// Runs `work` on each of `items`: in any order if `sink` has helpers, and otherwise in turn.
pub fn in_parallel<T: Send>(
    sink: &mut dyn Sink,
    items: &mut [T],
    work: impl Fn(&mut T, &mut dyn Sink) + Sync,
) {
    let count = items.len();
    let Some(helpers) = sink.helpers().filter(|_| count > 1) else {
        return items.iter_mut().for_each(|item| work(item, sink));
    };
    let items = Mutex::new(items.iter_mut());
    let next = || items.lock().next();
    helpers.share(count - 1, &|sink| std::iter::from_fn(next).for_each(|item| work(item, sink)));
}
