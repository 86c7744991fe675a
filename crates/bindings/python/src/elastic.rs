//! A member of an elastic job. Python code runs the member's loop, so that the job's state is
//! shared from the program's own thread.

use crate::arguments::Unsigned;
use crate::buffer::Buffer;
use crate::error::{invalid, to_exception};
use crate::fork::ProcessLocal;
use crate::format::with_element;
use crate::group::Group;
use crate::interrupt::{self, Interruptible};
use crate::running::Running;
use allrail::unstable::{self, Turn};
use allrail::{Element, Error, Result};
use allrail_settings::{Environment, from_variables};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Takes a seat in an elastic job. `settings` maps the names of `ALLRAIL_*` variables to their
/// text.
#[pyfunction]
pub fn join(py: Python<'_>, settings: Environment) -> PyResult<Elastic> {
    let settings = from_variables(&settings).map_err(to_exception)?;
    let inner = interrupt::run(py, Interruptible::Unknown, || allrail::Elastic::join(settings))?;
    let retire = ProcessLocal::new(unstable::retire_handle(&inner));
    let name = inner.name().into();
    let has_finished = AtomicBool::new(false);
    let max_size = inner.max_size();
    Ok(Elastic { name, max_size, has_finished, retire, inner: Running::new(inner) })
}

/// One member of an elastic job.
#[pyclass(frozen, module = "allrail._native")]
pub struct Elastic {
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    max_size: usize,
    /// A copy of the member's flag, which can still be read after closing.
    has_finished: AtomicBool,
    retire: ProcessLocal<Box<dyn Fn() + Send + Sync>>,
    inner: Running<allrail::Elastic>,
}

impl Elastic {
    /// Runs `work` on the member. If the wait is interrupted, the thread that runs `work` keeps the
    /// member, and closes it.
    fn with<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut allrail::Elastic) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let mut inner = self.inner.take()?.ok_or_else(|| to_exception(Error::closed()))?;
        let (outcome, inner) =
            interrupt::run(py, Interruptible::Unknown, move || Ok((work(&mut inner), inner)))?;
        self.has_finished.store(inner.has_finished(), Relaxed);
        *self.inner.lock()? = Some(inner);
        outcome.map_err(to_exception)
    }
}

#[pymethods]
impl Elastic {
    fn stop_after(&self, steps: Unsigned) -> PyResult<()> {
        self.inner.lock()?.iter_mut().for_each(|inner| inner.stop_after(steps.0));
        Ok(())
    }

    /// Returns what to do next: a step as `(group, number, epoch, names)`, a `Handover`, or `None`
    /// to leave.
    fn turn(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // Starting a thread would cost a short step a percent of its time.
        let ahead = self.inner.lock()?.as_mut().and_then(unstable::run_ahead);
        match ahead.map_or_else(|| self.with(py, unstable::turn), |step| Ok(Turn::Step(step)))? {
            Turn::Step(step) => (
                Group::new(allrail::Group::clone(&step)),
                step.number(),
                step.epoch(),
                step.names(),
            )
                .into_py_any(py),
            Turn::Handover(handover) => {
                Handover(ProcessLocal::new(Arc::new(handover))).into_py_any(py)
            }
            Turn::End => Ok(py.None()),
        }
    }

    fn end_handover(&self, py: Python<'_>, handover: &Handover) -> PyResult<()> {
        let handover = handover.0.get()?.clone();
        self.with(py, move |inner| unstable::end_handover(inner, &handover, Ok(())))
    }

    fn commit(&self, py: Python<'_>, approve: bool) -> PyResult<bool> {
        self.with(py, move |inner| inner.commit(approve))
    }

    /// Runs on the calling thread, since a short step would notice the start of another.
    fn commit_early(&self, py: Python<'_>, step: &Group, approve: bool) -> PyResult<bool> {
        let group = step.inner.get()?;
        let mut inner = self.inner.take()?.ok_or_else(|| to_exception(Error::closed()))?;
        let outcome =
            interrupt::run_here(py, group, || unstable::commit_early(&mut inner, approve));
        *self.inner.lock()? = Some(inner);
        outcome
    }

    #[getter]
    fn has_finished(&self) -> bool {
        self.has_finished.load(Relaxed)
    }

    fn retire(&self) -> PyResult<()> {
        self.retire.get().map(|retire| retire())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(inner) = self.inner.take()? else { return Ok(()) };
        let outcome = interrupt::run(py, Interruptible::Unknown, || inner.close());
        crate::pending::release_orphans(py);
        outcome
    }
}

/// A transfer of the job's state between members, or to or from a checkpoint.
#[pyclass(frozen, module = "allrail._native")]
pub struct Handover(ProcessLocal<Arc<allrail::Handover>>);

impl Handover {
    fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&allrail::Handover) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let handover = self.0.get()?;
        let own = handover.clone();
        let group = unstable::group_of(handover);
        let job = group.as_ref().map_or(Interruptible::Unknown, Interruptible::Running);
        interrupt::run(py, job, move || work(&own))
    }

    fn share_as<T: Element>(&self, py: Python<'_>, name: String, buffer: Buffer) -> PyResult<()> {
        // SAFETY: `share` has checked that the buffer is writable, and its owner moves with the
        // view.
        let mut view = unsafe { buffer.view() };
        let shape = buffer.shape().to_vec();
        let owner = buffer.owner;
        let share = move |handover: &allrail::Handover| {
            Ok((handover.share_shaped::<T>(&name, &shape, view.as_mut()), owner))
        };
        self.run(py, share)?.0.map_err(to_exception)
    }
}

#[pymethods]
impl Handover {
    /// Whether this member's state is overwritten. If not, it is sent or saved.
    #[getter]
    fn is_receiver(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_receiver())
    }

    /// Whether the state goes to or comes from a checkpoint, and not another member.
    #[getter]
    fn _is_for_checkpoint(&self) -> PyResult<bool> {
        Ok(unstable::group_of(self.0.get()?).is_none())
    }

    /// Sends `values`, or overwrites them on a receiver.
    fn share(&self, py: Python<'_>, name: String, values: &Bound<'_, PyAny>) -> PyResult<()> {
        let buffer = Buffer::of(values)
            .map_err(|refusal| refusal.raise(py, format_args!("the state {name:?}")))?;
        if !buffer.writable {
            return Err(invalid(format!("the state {name:?} is read-only")));
        }
        with_element!(buffer.format, T => self.share_as::<T>(py, name, buffer))
    }

    /// Sends `data`, or receives it. Returns the sender's bytes.
    #[pyo3(signature = (name, data=Vec::new()))]
    fn share_bytes(&self, py: Python<'_>, name: String, mut data: Vec<u8>) -> PyResult<Vec<u8>> {
        self.run(py, move |handover| handover.share_bytes(&name, &mut data).map(|()| data))
    }
}
