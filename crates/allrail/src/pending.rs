//! The handle of a queued call.

use allrail_actor::{Signal, Waiter};
use allrail_group::RawGroup;
use allrail_types::{Error, Result};
use std::cell::UnsafeCell;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// Holds a queued call's buffers at a fixed address. The call and its handle share it.
pub(crate) struct QueuedCall<B> {
    signal: Signal,
    buffers: UnsafeCell<Option<B>>,
    /// Keeps the group in being. It stays unset if the call finished as it was made.
    group: OnceLock<RawGroup>,
    _keep_alive: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: the buffers are used by the call until it has ended, and then by the one handle.
unsafe impl<B: Send> Sync for QueuedCall<B> {}

const GONE: &str = "a finished future is not used again";

impl<B> QueuedCall<B> {
    #[inline]
    pub fn new(buffers: B, keep_alive: Option<Arc<dyn Send + Sync>>) -> Arc<Self> {
        Arc::new(Self {
            signal: Signal::default(),
            buffers: UnsafeCell::new(Some(buffers)),
            group: OnceLock::new(),
            _keep_alive: keep_alive,
        })
    }

    /// Notes that the call goes on in `group`, and returns the waiter whose signal ends it.
    pub fn running_in(self: &Arc<Self>, group: &RawGroup) -> Arc<Self> {
        self.group.get_or_init(|| group.clone());
        self.clone()
    }

    /// Points to the buffers. It is valid until [`take`](Self::take).
    ///
    /// # Safety
    /// The call must not have been started, and no other thread may have it.
    pub unsafe fn buffers(&self) -> *mut B {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.buffers.get() }.as_mut().expect(GONE)
    }

    /// # Safety
    /// The call must have ended or been refused, and no other thread may be taking its buffers.
    pub unsafe fn take(&self) -> B {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.buffers.get() }.take().expect(GONE)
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
        self.0.group.get().is_none() || self.0.signal.get().is_some()
    }

    /// Waits for the call to end, and returns its buffers.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        let outcome = self.wait_until(None);
        self.finish(outcome.expect("a wait with no deadline has an outcome"))
    }

    /// Waits for at most `timeout`, and returns whether the call has ended. The call is not
    /// cancelled.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.wait_until(Instant::now().checked_add(timeout)).is_some()
    }

    #[cfg(feature = "unstable")]
    pub(crate) fn time_out(&self, timeout: Duration) {
        if let Some(group) = self.0.group.get() {
            group.data_plane().time_out(&self.0.signal, timeout);
        }
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Option<Result<()>> {
        let Some(group) = self.0.group.get() else { return Some(Ok(())) };
        group.data_plane().wait(&self.0.signal, deadline)
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<B, Failed<B>> {
        // SAFETY: the call has its outcome, and this is its only handle.
        let buffers = unsafe { self.0.take() };
        match outcome {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let has_signal = self.0.group.get().is_some();
        let outcome = if has_signal { self.0.signal.poll(context) } else { Poll::Ready(Ok(())) };
        outcome.map(|outcome| self.finish(outcome))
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
