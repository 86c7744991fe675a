//! The handle of a queued call.

use allrail_actor::{Signal, Waiter};
use allrail_group::RawGroup;
use allrail_types::{Error, Result};
use parking_lot::Mutex;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// Holds a queued call's buffers at a fixed address. The call and its handle share it.
pub(crate) struct QueuedCall<B> {
    signal: Signal,
    buffers: Mutex<Option<B>>,
    group: RawGroup,
    _keep_alive: Option<Arc<dyn Send + Sync>>,
}

const GONE: &str = "a finished future is not used again";

impl<B> QueuedCall<B> {
    pub fn new(
        group: &RawGroup,
        buffers: B,
        keep_alive: Option<Arc<dyn Send + Sync>>,
    ) -> Arc<Self> {
        let signal = Signal::default();
        let buffers = Mutex::new(Some(buffers));
        Arc::new(Self { signal, buffers, group: group.clone(), _keep_alive: keep_alive })
    }

    /// Points to the buffers. It is valid until [`take`](Self::take).
    pub fn buffers(&self) -> *mut B {
        self.buffers.lock().as_mut().expect(GONE)
    }

    pub fn take(&self) -> B {
        self.buffers.lock().take().expect(GONE)
    }
}

impl<B: Send> Waiter for QueuedCall<B> {
    fn signal(&self) -> &Signal {
        &self.signal
    }
}

/// The handle of a queued call. It can be polled, waited for, or awaited in any async runtime.
///
/// Dropping the handle does not cancel the call, which frees its buffers when it ends.
#[must_use = "the call's buffers and its error come back through this"]
pub struct Pending<B>(pub(crate) Arc<QueuedCall<B>>);

impl<B> Pending<B> {
    /// Whether the call has ended, so that [`wait`](Self::wait) returns at once.
    pub fn is_done(&self) -> bool {
        self.0.signal.get().is_some()
    }

    /// Waits for the call to end, and returns its buffers.
    pub fn wait(self) -> Result<B, Failed<B>> {
        let outcome = self.0.group.data_plane().wait(&self.0.signal, None);
        self.finish(outcome.expect("a wait with no deadline has an outcome"))
    }

    /// Waits for at most `timeout`, and returns whether the call has ended. The call is not
    /// cancelled.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let deadline = Instant::now().checked_add(timeout);
        self.0.group.data_plane().wait(&self.0.signal, deadline).is_some()
    }

    #[cfg(feature = "unstable")]
    pub(crate) fn time_out(&self, timeout: Duration) {
        self.0.group.data_plane().time_out(&self.0.signal, timeout);
    }

    fn finish(&self, outcome: Result<()>) -> Result<B, Failed<B>> {
        let buffers = self.0.take();
        match outcome {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.signal.poll(context).map(|outcome| self.finish(outcome))
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("done", &self.is_done()).finish()
    }
}

/// A queued call's error, with its buffers. `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Failed<B> {
    /// Why the call failed.
    pub error: Error,
    /// The call's buffers. An output may be partly written, unless the call was refused at once.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}
