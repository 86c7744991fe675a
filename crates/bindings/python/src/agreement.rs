//! Agreements between ranks.

use crate::arguments::{Unsigned, duration};
use crate::error::invalid;
use crate::fork::ProcessLocal;
use crate::interrupt::{self, Interruptible};
use crate::running::Running;
use pyo3::prelude::*;

/// One agreement that is about to be made.
#[pyclass(frozen, module = "allrail._native")]
pub struct Agreement {
    inner: Running<allrail::Agreement>,
    /// The group to abort on an interrupt. There is none before the ranks have connected.
    group: Option<ProcessLocal<allrail::Group>>,
}

impl Agreement {
    pub fn new(
        inner: allrail::Agreement,
        seconds: Option<f64>,
        group: Option<&allrail::Group>,
    ) -> PyResult<Self> {
        let inner = match seconds {
            Some(seconds) => inner.with_timeout(duration(seconds)?),
            None => inner,
        };
        Ok(Self { inner: Running::new(inner), group: group.cloned().map(ProcessLocal::new) })
    }

    fn make<T: Send + 'static>(
        &self,
        py: Python<'_>,
        make: impl FnOnce(allrail::Agreement) -> allrail::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.inner.take()?.ok_or_else(|| invalid("this agreement has been made"))?;
        let group = self.group.as_ref().map(ProcessLocal::get).transpose()?;
        interrupt::run(
            py,
            group.map_or(Interruptible::Unknown, Interruptible::Running),
            move || make(inner),
        )
    }
}

#[pymethods]
impl Agreement {
    fn exchange(&self, py: Python<'_>, record: Vec<u8>) -> PyResult<Vec<Vec<u8>>> {
        self.make(py, |inner| inner.exchange(record))
    }

    fn require_equal(&self, py: Python<'_>, value: Vec<u8>) -> PyResult<()> {
        self.make(py, |inner| inner.require_equal(value))
    }

    fn minimum(&self, py: Python<'_>, capacities: Vec<Unsigned>) -> PyResult<Vec<u64>> {
        self.make(py, move |inner| {
            inner.minimum(&Vec::from_iter(capacities.iter().map(|whole| whole.0)))
        })
    }

    fn vote(&self, py: Python<'_>, objection: Option<String>) -> PyResult<Vec<(usize, String)>> {
        self.make(py, move |inner| Ok(inner.vote(objection.as_deref())?.objections().to_vec()))
    }
}
