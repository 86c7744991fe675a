//! Waits that release the GIL, and end when a signal handler raises.

use crate::error::to_exception;
use allrail::{Error, ErrorKind, Result};
use pyo3::prelude::*;
use std::cell::{OnceCell, RefCell};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How often a wait runs Python's signal handlers. A call's wait spins for a while each time.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(250);
/// How long an interrupt's exception is delayed, so that the other ranks can be told of the abort.
const JOIN_LIMIT: Duration = Duration::from_millis(500);

thread_local! {
    /// On a thread that [`run`] started: the error to stop with, once the caller is interrupted.
    static REASON: OnceCell<Arc<OnceLock<Error>>> = const { OnceCell::new() };
    /// `Some` inside [`run_here`]. The inner value is the exception that a signal handler raised.
    static CAUGHT: RefCell<Option<Option<PyErr>>> = const { RefCell::new(None) };
}

/// Makes allrail's own waits, such as those of start-up, end when their caller is interrupted.
pub fn watch() {
    allrail_actor::watch_interrupts(|| {
        let reason = REASON.with(|reason| reason.get()?.get().cloned());
        reason.map_or(Ok(()), Err)?;
        match CAUGHT.with_borrow(|caught| caught.as_ref().map(Option::is_some)) {
            None => Ok(()),
            Some(true) => Err(Error::new(ErrorKind::Aborted, "it was interrupted")),
            Some(false) => Python::attach(|py| {
                py.check_signals().map_err(|to_exception| catch(py, to_exception))
            }),
        }
    });
}

/// Runs `work` on this thread without the GIL, for work that is brief or calls back into Python. If a signal
/// handler raises in one of its waits, the job is aborted.
pub fn run_here<T: Send>(
    py: Python<'_>,
    group: &allrail::Group,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let outer = CAUGHT.replace(Some(None));
    let outcome = py.detach(work);
    let Some(exception) = CAUGHT.replace(outer).flatten() else {
        return outcome.map_err(to_exception);
    };
    abort(py, group, &exception);
    Err(exception)
}

/// Makes [`run_here`] end with `exception`.
pub fn catch(py: Python<'_>, exception: PyErr) -> Error {
    let error = Error::new(ErrorKind::Aborted, describe(py, &exception));
    CAUGHT.set(Some(Some(exception)));
    error
}

/// The job that an interrupt aborts.
pub enum Interruptible<'a> {
    /// There is no job, or this process has no rank in it yet.
    Unknown,
    /// A job that is starting, in which this process has the given rank.
    Starting(usize),
    /// The job of this group.
    Running(&'a allrail::Group),
}

/// Runs `work` on a new thread, so that the caller can stop waiting however `work` blocks. If a
/// signal handler raises, `job` is aborted, and the result is dropped on that thread.
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    job: Interruptible<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (done, mut outcome) = mpsc::sync_channel(0);
    let reason = Arc::new(OnceLock::new());
    let watched = reason.clone();
    let worker = spawn(move || {
        REASON.with(|reason| _ = reason.set(watched));
        let _ = done.send(work());
    })
    .map_err(to_exception)?;
    let exception = loop {
        let outcome = &mut outcome;
        match py.detach(move || outcome.recv_timeout(SIGNAL_INTERVAL)) {
            Ok(outcome) => return outcome.map_err(to_exception),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(to_exception(Error::new(
                    ErrorKind::System,
                    "a thread of allrail panicked",
                )));
            }
        }
        if let Err(exception) = py.check_signals() {
            break exception;
        }
    };
    drop(outcome);
    let how = describe(py, &exception);
    let _ = reason.set(match job {
        Interruptible::Starting(rank) => {
            let message = format!("rank {rank} aborted: {how}");
            Error::blaming(ErrorKind::Aborted, &[rank as u32], message)
        }
        _ => Error::new(ErrorKind::Aborted, how),
    });
    match job {
        Interruptible::Running(group) => abort(py, group, &exception),
        _ => join_briefly(py, &worker),
    }
    Err(exception)
}

/// Ends the job, or this member's part in an elastic one, because a signal handler raised `exception`.
pub fn abort(py: Python<'_>, group: &allrail::Group, exception: &PyErr) {
    let reason = describe(py, exception);
    let handle = group.clone();
    let told = reason.clone();
    // An abort can take seconds if the coordinator is frozen.
    match spawn(move || allrail::unstable::interrupt(&handle, &told)) {
        Ok(worker) => join_briefly(py, &worker),
        Err(_) => py.detach(|| allrail::unstable::interrupt(group, &reason)),
    }
}

/// Drops `value` on a thread of its own, and waits a little for that.
pub fn discard(py: Python<'_>, value: impl Send + 'static) {
    if let Ok(worker) = spawn(move || drop(value)) {
        join_briefly(py, &worker);
    }
}

fn describe(py: Python<'_>, exception: &PyErr) -> String {
    let name = exception.get_type(py).name();
    name.map_or_else(|_| "interrupted".into(), |name| format!("interrupted by {name}"))
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name("allrail-python".into());
    builder.spawn(work).map_err(|cause| Error::system("start a thread", cause))
}

fn join_briefly(py: Python<'_>, worker: &JoinHandle<()>) {
    let deadline = Instant::now() + JOIN_LIMIT;
    py.detach(|| {
        while !worker.is_finished() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    });
}
