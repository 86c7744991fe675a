//! Joining a job, and leaving it.

use crate::agreement::Agreement;
use crate::arguments::{Unsigned, duration};
use crate::error::{invalid, to_exception};
use crate::fork::ProcessLocal;
use crate::group::Group;
use crate::interrupt::{self, Interruptible};
use crate::pending;
use crate::running::Running;
use allrail::{Error, Result};
use allrail_settings::{Config, Environment, environment, from_variables};
use pyo3::prelude::*;

/// Returns once every rank has been admitted. `settings` maps `ALLRAIL_*` names to values.
#[pyfunction]
pub fn admit(py: Python<'_>, settings: Environment) -> PyResult<Admitted> {
    let settings = from_variables(&settings).map_err(to_exception)?;
    let config = Config::resolve(settings.clone(), &environment()).map_err(to_exception)?;
    let admitted =
        interrupt::run(py, Interruptible::Unknown, || allrail::Communicator::admit(settings))?;
    Ok(Admitted {
        rank: admitted.rank(),
        size: admitted.size(),
        close_timeout: config.close_timeout.time.as_secs_f64(),
        inner: Running::new(admitted),
    })
}

/// Joins a job of `nodes` processes with one rank for each of `ids`.
#[pyfunction]
pub fn connect_node(
    py: Python<'_>,
    settings: Environment,
    nodes: Unsigned,
    ids: Vec<Unsigned>,
) -> PyResult<Vec<Communicator>> {
    let settings = from_variables(&settings).map_err(to_exception)?;
    let ids: Vec<_> = ids.into_iter().map(|id| id.0).collect();
    let connect = move || allrail::Communicator::connect_node(settings, nodes.size(), &ids);
    Ok(interrupt::run(py, Interruptible::Unknown, connect)?
        .into_iter()
        .map(Communicator::new)
        .collect())
}

/// A rank after all ranks have been admitted, and before it has opened its links.
#[pyclass(frozen, module = "allrail._native")]
pub struct Admitted {
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    /// In seconds.
    #[pyo3(get)]
    close_timeout: f64,
    inner: Running<allrail::Admitted>,
}

#[pymethods]
impl Admitted {
    fn agree(&self, name: &str, seconds: Option<f64>) -> PyResult<Agreement> {
        let agreement = self.inner.lock()?.as_ref().map(|admitted| admitted.agree(name));
        Agreement::new(
            agreement.ok_or_else(|| invalid("connect was already called"))?,
            seconds,
            None,
        )
    }

    fn connect(&self, py: Python<'_>) -> PyResult<Communicator> {
        let admitted = self.inner.take()?.ok_or_else(|| invalid("connect was already called"))?;
        interrupt::run(py, Interruptible::Starting(self.rank), || admitted.connect())
            .map(Communicator::new)
    }
}

/// One rank's membership of a job.
#[pyclass(frozen, module = "allrail._native")]
pub struct Communicator {
    #[pyo3(get)]
    rank: usize,
    /// Outlives `inner`, so that a close can be aborted.
    world: ProcessLocal<allrail::Group>,
    inner: Running<allrail::Communicator>,
}

impl Communicator {
    fn new(inner: allrail::Communicator) -> Self {
        let world = ProcessLocal::new(allrail::Group::clone(&inner));
        Self { rank: inner.rank(), world, inner: Running::new(inner) }
    }

    fn with<T>(&self, action: impl FnOnce(&allrail::Communicator) -> Result<T>) -> PyResult<T> {
        let outcome = self.inner.lock()?.as_ref().ok_or_else(Error::closed).and_then(action);
        outcome.map_err(to_exception)
    }
}

#[pymethods]
impl Communicator {
    fn world(&self) -> PyResult<Group> {
        Ok(Group::new(self.world.get()?.clone()))
    }

    fn health(&self) -> PyResult<()> {
        self.with(allrail::Communicator::health)
    }

    fn set_timeout(&self, seconds: Option<f64>) -> PyResult<()> {
        let timeout = seconds.map(duration).transpose()?;
        self.with(|inner| inner.set_timeout(timeout))
    }

    fn rank_of(&self, id: Unsigned) -> PyResult<usize> {
        self.with(|inner| inner.rank_of(id.0))
    }

    fn keep_links_after_loss(&self) -> PyResult<()> {
        self.with(|inner| {
            allrail::unstable::keep_links_after_loss(inner);
            Ok(())
        })
    }

    /// If the wait is interrupted, its thread keeps the communicator, and closes it.
    fn shrink(&self, py: Python<'_>, survivors: Vec<u32>, seconds: f64) -> PyResult<Group> {
        let timeout = duration(seconds)?;
        let mut inner = self.inner.take()?.ok_or_else(|| to_exception(Error::closed()))?;
        let shrink =
            move || Ok((allrail::unstable::shrink(&mut inner, &survivors, timeout), inner));
        let (outcome, inner) = interrupt::run(py, Interruptible::Unknown, shrink)?;
        *self.inner.lock()? = Some(inner);
        outcome.map(Group::new).map_err(to_exception)
    }

    fn abort(&self, py: Python<'_>, reason: String) -> PyResult<()> {
        let world = self.world.get()?.clone();
        interrupt::run(py, Interruptible::Unknown, move || {
            world.abort(&reason);
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(inner) = self.inner.take()? else { return Ok(()) };
        let outcome =
            interrupt::run(py, Interruptible::Running(self.world.get()?), || inner.close());
        pending::release_orphans(py);
        outcome
    }
}
