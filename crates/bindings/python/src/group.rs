//! A handle to a group.

use crate::agreement::Agreement;
use crate::arguments::{self, Unsigned, duration, sizes};
use crate::calls::{self, CallArguments};
use crate::diagnostics::in_callers_span;
use crate::error::{invalid, to_exception};
use crate::fork::ProcessLocal;
use crate::pending::{Pending, Value, erase};
use allrail::Op;
use pyo3::prelude::*;

/// Ranks that make calls together. Every call is queued, so that waiting can be interrupted.
#[pyclass(frozen, module = "allrail._native")]
pub struct Group {
    // The rank and the size stay readable in a forked child, where a data loader may shard by them.
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    inner: ProcessLocal<allrail::Group>,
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

    #[pyo3(signature = (
        operation, input=None, output=None, op="sum", peer=None, counts=None, receives=None,
        tag=Unsigned(0)
    ))]
    #[expect(clippy::too_many_arguments, reason = "one entry serves every operation")]
    fn start(
        &self,
        py: Python<'_>,
        operation: &str,
        input: Option<&Bound<'_, PyAny>>,
        output: Option<&Bound<'_, PyAny>>,
        op: &str,
        peer: Option<Unsigned>,
        counts: Option<Vec<Unsigned>>,
        receives: Option<Vec<Unsigned>>,
        tag: Unsigned,
    ) -> PyResult<Pending> {
        // `parse_name` allocates, so it is kept for unusual spellings and mistakes.
        let exact = Op::ALL.iter().copied().find(|known| known.name() == op);
        let op = exact.map_or_else(|| allrail_types::parse_name(op, Op::ALL), Ok).map_err(
            |expected| invalid(format!("{operation}: the reduction is {op:?}: {expected}")),
        )?;
        let peer = peer.map(Unsigned::size);
        let counts = counts.map(sizes);
        let receives = receives.map(sizes);
        let request = CallArguments { name: operation, op, peer, counts, receives, tag: tag.0 };
        let group = self.inner.get()?;
        in_callers_span(py, group, || request.start(py, group, input, output))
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
