//! The handle of a queued call, which keeps the call's Python objects alive.
//!
//! allrail's threads see only addresses. The objects are released here, under the GIL.

use crate::arguments::duration;
use crate::array::Array;
use crate::buffer::Owner;
use crate::error::to_exception;
use crate::fork::ProcessLocal;
use crate::interrupt::{self, SIGNAL_INTERVAL};
use allrail::{Failed, Result, Tensor};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// The result of a successful call.
#[derive(Clone)]
pub enum Value {
    Nothing,
    Sender(usize),
    Tensor(Arc<Tensor>),
}

impl Value {
    /// The result as Python gets it.
    #[inline]
    pub fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Nothing => Ok(py.None()),
            Self::Sender(rank) => rank.into_py_any(py),
            Self::Tensor(tensor) => Array(tensor).into_py_any(py),
        }
    }
}

/// A queued call, with the type of its buffers erased. Several threads may use it at once.
pub trait Call: Send + Sync {
    /// The call's outcome, if it has ended.
    fn outcome(&self) -> Option<&Result<Value>>;
    /// Returns when the call has ended, or after `time`.
    fn wait(&self, time: Duration);
    /// Makes a send or receive time out at once, as if `time` had been its timeout.
    fn time_out(&self, time: Duration);
}

struct Queued<B> {
    pending: RwLock<Option<allrail::Pending<B>>>,
    value: fn(B) -> Value,
    outcome: OnceLock<Result<Value>>,
}

impl<B: Send> Call for Queued<B> {
    fn outcome(&self) -> Option<&Result<Value>> {
        let running = self.pending.read().ok()?.as_ref().is_some_and(|call| !call.is_done());
        // The call has ended, so waiting threads are about to release their read locks.
        let collect = || {
            let call = self.pending.write().unwrap_or_else(PoisonError::into_inner).take();
            Ok((self.value)(call.expect("only the first takes it").wait()?))
        };
        (!running).then(|| self.outcome.get_or_init(collect))
    }

    fn wait(&self, time: Duration) {
        if let Ok(Some(call)) = self.pending.read().as_deref() {
            call.wait_timeout(time);
        }
    }

    fn time_out(&self, time: Duration) {
        if let Ok(Some(call)) = self.pending.read().as_deref() {
            allrail::unstable::time_out(call, time);
        }
    }
}

/// Erases the type of a call's buffers. `value` turns the buffers into the call's result.
pub fn erase<B: Send + 'static>(
    queued: Result<allrail::Pending<B>, Failed<B>>,
    value: fn(B) -> Value,
) -> Result<Arc<dyn Call>> {
    Ok(Arc::new(Queued { pending: RwLock::new(Some(queued?)), value, outcome: OnceLock::new() }))
}

/// What must stay alive until a call ends.
struct Resources {
    call: Arc<dyn Call>,
    /// For aborting the job. It is dropped when the call ends, so that the group can be freed.
    group: allrail::Group,
    _owners: [Option<Owner>; 2],
}

/// The resources of running calls whose handles were dropped. The mutex is locked only under the
/// GIL, so Python's `fork` never finds it locked.
static ORPHANS: Mutex<VecDeque<ProcessLocal<Resources>>> = Mutex::new(VecDeque::new());

/// Do not drop [`Resources`] under the guard, since that runs Python code.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Releases the first orphan and returns true if its call has ended. Otherwise moves it to the
/// back.
fn release_orphan() -> bool {
    let Some(orphan) = lock(&ORPHANS).pop_front() else { return false };
    let running = orphan.own().is_some_and(|resources| resources.call.outcome().is_none());
    if running {
        lock(&ORPHANS).push_back(orphan);
    }
    !running
}

/// Releases orphans up to the first whose call is still running. Every new call does this.
#[inline]
pub fn release_ended_orphans(_: Python<'_>) {
    while release_orphan() {}
}

/// Releases every orphan whose call has ended.
pub fn release_orphans(_: Python<'_>) {
    let count = lock(&ORPHANS).len();
    (0..count).for_each(|_| _ = release_orphan());
}

/// A queued call.
#[pyclass(frozen, weakref, module = "allrail._native")]
pub struct Pending {
    call: ProcessLocal<Arc<dyn Call>>,
    resources: Mutex<Option<ProcessLocal<Resources>>>,
}

impl Pending {
    /// The handle of `call`, which uses the memory of `owners`.
    pub fn new(
        py: Python<'_>,
        group: &allrail::Group,
        call: Arc<dyn Call>,
        owners: [Option<Owner>; 2],
    ) -> Self {
        release_ended_orphans(py);
        let resources = Resources { call: call.clone(), group: group.clone(), _owners: owners };
        Self {
            call: ProcessLocal::new(call),
            resources: Mutex::new(Some(ProcessLocal::new(resources))),
        }
    }

    fn outcome(&self) -> PyResult<Option<&Result<Value>>> {
        let outcome = self.call.get()?.outcome();
        if outcome.is_some() {
            let resources = lock(&self.resources).take();
            drop(resources);
        }
        Ok(outcome)
    }

    /// Waits for the call to end, and returns its result.
    pub fn value(&self, py: Python<'_>) -> PyResult<Value> {
        loop {
            if let Some(outcome) = self.wait_slice(py, SIGNAL_INTERVAL)? {
                return outcome.clone().map_err(to_exception);
            }
        }
    }

    /// Waits at most `time`, and then runs the signal handlers if the call is still running.
    fn wait_slice(&self, py: Python<'_>, time: Duration) -> PyResult<Option<&Result<Value>>> {
        if let Some(outcome) = self.outcome()? {
            return Ok(Some(outcome));
        }
        let call = self.call.get()?;
        py.detach(|| call.wait(time));
        let outcome = self.outcome()?;
        if outcome.is_none()
            && let Err(exception) = py.check_signals()
        {
            let group = lock(&self.resources)
                .as_ref()
                .and_then(|resources| Some(resources.own()?.group.clone()));
            group.inspect(|group| interrupt::abort(py, group, &exception));
            return Err(exception);
        }
        Ok(outcome)
    }
}

#[pymethods]
impl Pending {
    /// Whether the call has ended, so that `wait` returns at once.
    fn done(&self) -> PyResult<bool> {
        Ok(self.outcome()?.is_some())
    }

    /// Waits at most `seconds`, and returns whether the call has ended. It does not cancel the
    /// call.
    fn wait_for(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let deadline = Instant::now() + duration(seconds)?;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let ended = self.wait_slice(py, left.min(SIGNAL_INTERVAL))?.is_some();
            if ended || left <= SIGNAL_INTERVAL {
                return Ok(ended);
            }
        }
    }

    fn _time_out(&self, seconds: f64) -> PyResult<()> {
        self.call.get()?.time_out(duration(seconds)?);
        Ok(())
    }

    /// Waits for the call to end. Returns its result or raises its error, every time.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.value(py)?.into_object(py)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let resources = self.resources.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        let running = self.call.own().is_some_and(|call| call.outcome().is_none());
        if running {
            lock(&ORPHANS).extend(resources);
        }
    }
}
