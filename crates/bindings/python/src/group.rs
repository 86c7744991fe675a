//! A handle to a group.

use crate::agreement::Agreement;
use crate::arguments::{self, Unsigned, duration, sizes};
use crate::buffer::Buffer;
use crate::calls::{self, CallArguments, Object};
use crate::diagnostics::in_callers_span;
use crate::error::to_exception;
use crate::fork::ProcessLocal;
use crate::pending::{Pending, Value, erase};
use crate::registration::Registration;
use allrail::unstable::Mode;
use pyo3::prelude::*;

/// Ranks that make calls together.
#[pyclass(frozen, module = "allrail._native")]
pub struct Group {
    // The rank and the size stay readable in a forked child, where a data loader may shard by them.
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    pub(crate) inner: ProcessLocal<allrail::Group>,
}

impl Group {
    /// Wraps `inner`.
    pub fn new(inner: allrail::Group) -> Self {
        Self { rank: inner.rank(), size: inner.size(), inner: ProcessLocal::new(inner) }
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn world_ranks(&self) -> PyResult<Vec<usize>> {
        Ok(self.inner.get()?.world_ranks())
    }

    fn allocate(&self, py: Python<'_>, bytes: Unsigned) -> PyResult<crate::memory::Memory> {
        crate::memory::Memory::new(py, self.inner.get()?, bytes.size())
    }

    fn register(&self, values: &Bound<'_, PyAny>) -> PyResult<Registration> {
        Registration::new(self.inner.get()?, values)
    }

    fn open_store(
        &self,
        py: Python<'_>,
        offer: crate::store::Offer,
        local: bool,
    ) -> PyResult<crate::store::Store> {
        crate::store::Store::open(py, self.inner.get()?, offer, local)
    }

    #[getter]
    fn rails(&self) -> PyResult<Vec<String>> {
        Ok(self.inner.get()?.rails().to_vec())
    }

    /// Queues a call.
    #[pyo3(signature = (
        operation, input=None, output=None, op="sum", peer=None, counts=None, receives=None,
        tag=Unsigned(0), residual=None, /
    ))]
    #[expect(clippy::too_many_arguments, reason = "one entry serves every operation")]
    fn start<'py>(
        &self,
        py: Python<'py>,
        operation: &str,
        input: Object<'_, 'py>,
        output: Object<'_, 'py>,
        op: &str,
        peer: Option<Unsigned>,
        counts: Option<Vec<Unsigned>>,
        receives: Option<Vec<Unsigned>>,
        tag: Unsigned,
        residual: Object<'_, 'py>,
    ) -> PyResult<Pending> {
        let arguments = CallArguments::new(operation, op, peer, [counts, receives], tag)?;
        let group = self.inner.get()?;
        let mut call = arguments.check(py, group, [input, output], Buffer::of)?;
        if let Some(residual) = residual {
            call.set_residual(py, residual)?;
        }
        in_callers_span(py, group, || call.queue(py, group))
    }

    /// Makes a call, and returns its result.
    #[pyo3(signature = (
        operation, input=None, output=None, op="sum", peer=None, counts=None, receives=None,
        tag=Unsigned(0), /
    ))]
    #[expect(clippy::too_many_arguments, reason = "one entry serves every operation")]
    fn call<'py>(
        &self,
        py: Python<'py>,
        operation: &str,
        input: Object<'_, 'py>,
        output: Object<'_, 'py>,
        op: &str,
        peer: Option<Unsigned>,
        counts: Option<Vec<Unsigned>>,
        receives: Option<Vec<Unsigned>>,
        tag: Unsigned,
    ) -> PyResult<Py<PyAny>> {
        let arguments = CallArguments::new(operation, op, peer, [counts, receives], tag)?;
        let group = self.inner.get()?;
        let call = arguments.check(py, group, [input, output], Buffer::of)?;
        in_callers_span(py, group, || call.run(py, group))?.into_object(py)
    }

    /// See [`torch::try_call`](crate::torch::try_call).
    #[expect(clippy::too_many_arguments, reason = "one entry serves every operation")]
    fn try_call_on_tensors<'py>(
        &self,
        py: Python<'py>,
        operation: &str,
        input: Object<'_, 'py>,
        output: Object<'_, 'py>,
        op: &str,
        root: Option<Unsigned>,
        queued: bool,
    ) -> PyResult<Option<Py<PyAny>>> {
        let mode = if queued { Mode::Queued } else { Mode::Blocking };
        let arguments = CallArguments::new(operation, op, root, [None, None], Unsigned(0))?;
        let group = self.inner.get()?;
        in_callers_span(py, group, || {
            crate::torch::try_call(py, group, arguments, [input, output], mode)
        })
    }

    fn broadcast_array(
        &self,
        py: Python<'_>,
        array: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Pending> {
        let group = self.inner.get()?;
        in_callers_span(py, group, || calls::broadcast_array(py, group, array))
    }

    fn named_barrier(&self, py: Python<'_>, name: &str) -> PyResult<Pending> {
        let group = self.inner.get()?;
        let call = erase(in_callers_span(py, group, || group.queue().named_barrier(name)), |()| {
            Value::Nothing
        })
        .map_err(to_exception)?;
        Ok(Pending::new(py, group, call, [None, None]))
    }

    fn agree(&self, name: &str, seconds: Option<f64>) -> PyResult<Agreement> {
        let group = self.inner.get()?;
        Agreement::new(group.agree(name), seconds, Some(group))
    }

    fn subgroup(&self, ranks: Vec<Unsigned>) -> PyResult<Self> {
        self.inner.get()?.subgroup(&sizes(ranks)).map(Self::new).map_err(to_exception)
    }

    fn with_algorithm(&self, algorithm: &str, within: Option<&str>) -> PyResult<Self> {
        let group = self.inner.get()?;
        let algorithm = arguments::algorithm(algorithm)?;
        Ok(Self::new(match within {
            Some(within) => group.with_hierarchy(arguments::algorithm(within)?, algorithm),
            None => group.with_algorithm(algorithm),
        }))
    }

    fn with_compression(&self, compression: Option<&str>) -> PyResult<Self> {
        Ok(Self::new(self.inner.get()?.with_compression(arguments::compression(compression)?)))
    }

    fn with_shape(&self, shape: Vec<Unsigned>) -> PyResult<Self> {
        Ok(Self::new(self.inner.get()?.with_shape(&sizes(shape))))
    }

    fn with_timeout(&self, seconds: f64) -> PyResult<Self> {
        self.inner.get()?.with_timeout(duration(seconds)?).map(Self::new).map_err(to_exception)
    }

    fn with_rail(&self, name: &str) -> PyResult<Self> {
        self.inner.get()?.with_rail(name).map(Self::new).map_err(to_exception)
    }
}
