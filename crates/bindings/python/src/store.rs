//! A shard store. Its calls run on the calling thread, so that the program's callbacks do too.

use crate::arguments::Unsigned;
use crate::error::{invalid, to_exception};
use crate::fork::ProcessLocal;
use crate::interrupt;
use crate::running::Running;
use crate::shards::{Callbacks, Shard, ShardBuffers, call_back, key_object};
use allrail::{Error, ErrorKind, Key, Result};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use std::io;
use std::path::PathBuf;

/// The directory, the budget, the model, the format and any objection.
#[derive(FromPyObject)]
pub struct Offer(PathBuf, Budget, String, String, Option<String>);

#[derive(FromPyObject)]
enum Budget {
    Text(String),
    Bytes(Unsigned),
}

/// The calls of `allrail.Store`, which makes them one at a time.
#[pyclass(frozen, module = "allrail._native")]
pub struct Store {
    #[pyo3(get)]
    capacity: u64,
    group: ProcessLocal<allrail::Group>,
    inner: Running<allrail::Store>,
}

impl Store {
    pub fn open(
        py: Python<'_>,
        group: &allrail::Group,
        offer: Offer,
        local: bool,
    ) -> PyResult<Self> {
        let Offer(directory, budget, model, format, objection) = offer;
        let (budget, objection) = match budget {
            Budget::Bytes(bytes) => (bytes.0, objection),
            Budget::Text(text) => match allrail_settings::parse_size(text.trim()) {
                Ok(bytes) => (bytes as u64, objection),
                Err(reason) if local => {
                    return Err(invalid(format!("the budget is {text:?}: {reason}")));
                }
                // Decline instead of raising, because the other ranks are waiting for an offer.
                Err(reason) => (0, Some(format!("its budget is {text:?}: {reason}"))),
            },
        };
        let offer = allrail::Offer::new(directory, budget).model(model).format(format);
        let offer = objection.into_iter().fold(offer, allrail::Offer::decline);
        let open =
            if local { allrail::Group::open_local_store } else { allrail::Group::open_store };
        let inner = interrupt::run_here(py, group, || open(group, &offer))?;
        Ok(Self {
            capacity: inner.capacity(),
            group: ProcessLocal::new(group.clone()),
            inner: Running::new(inner),
        })
    }

    fn take(&self) -> PyResult<allrail::Store> {
        self.inner
            .take()?
            .ok_or_else(|| to_exception(Error::new(ErrorKind::Closed, "the store is closed")))
    }

    /// Converts the arguments. If that fails, the other ranks are told, so that they do not wait.
    fn check<T>(&self, py: Python<'_>, arguments: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        arguments().or_else(|exception| {
            let reason = Error::invalid(exception.value(py).to_string());
            self.with(py, |inner| Ok(inner.refuse(reason))).and(Err(exception))
        })
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut allrail::Store) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut inner = self.take()?;
        let outcome = interrupt::run_here(py, self.group.get()?, || work(&mut inner));
        *self.inner.lock()? = Some(inner);
        outcome
    }
}

fn key(object: &Bound<'_, PyAny>) -> PyResult<Key> {
    if object.is_instance_of::<PyString>() {
        object.extract().map(Key::Name)
    } else {
        tokens(object).map(Key::Tokens)
    }
}

/// An array's own `tolist` is far faster than going through its elements.
fn tokens(object: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    let list = object.call_method0("tolist").unwrap_or_else(|_| object.clone());
    let tokens = list.extract().ok().filter(|_| !object.is_instance_of::<PyBytes>());
    tokens.ok_or_else(|| invalid("a key is a string, or a sequence of tokens from 0 to 2**32 - 1"))
}

#[pymethods]
impl Store {
    fn put(
        &self,
        py: Python<'_>,
        key: &Bound<'_, PyAny>,
        buffers: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (key, parts) =
            self.check(py, || Ok((self::key(key)?, ShardBuffers::of(&buffers, false)?)))?;
        self.with(py, move |inner| inner.put_with(key, parts.length(), |out| parts.write(out)))
    }

    fn get(&self, py: Python<'_>, key: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyBytes>>> {
        let key = self.check(py, || self::key(key))?;
        let read = |shard| call_back(|py| Ok(Shard::new(shard).read(py)?.unbind()));
        self.with(py, |inner| inner.get_with(key, read))
    }

    fn get_into(
        &self,
        py: Python<'_>,
        key: &Bound<'_, PyAny>,
        buffers: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<bool> {
        let (key, mut parts) =
            self.check(py, || Ok((self::key(key)?, ShardBuffers::of(&buffers, true)?)))?;
        let read = move |mut shard: allrail::Shard| match (shard.length(), parts.length()) {
            (has, room) if has == room => parts.fill(&mut shard),
            (has, room) => {
                Err(io::Error::other(format!("it has {has} bytes, but the buffers have {room}")))
            }
        };
        Ok(self.with(py, |inner| inner.get_with(key, read))?.is_some())
    }

    fn truncate(
        &self,
        py: Python<'_>,
        key: &Bound<'_, PyAny>,
        shorter: &Bound<'_, PyAny>,
        length: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let read = || Ok((self::key(key)?, self::key(shorter)?, length.extract::<Unsigned>()?));
        let (key, shorter, length) = self.check(py, read)?;
        self.with(py, |inner| inner.truncate(key, shorter, length.0))
    }

    fn delete(&self, py: Python<'_>, key: &Bound<'_, PyAny>) -> PyResult<bool> {
        let key = self.check(py, || self::key(key))?;
        self.with(py, |inner| inner.delete(key))
    }

    fn list(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.with(py, allrail::Store::list)?.iter().map(|key| key_object(py, key)).collect()
    }

    fn longest_prefix(&self, py: Python<'_>, tokens: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        let tokens = self.check(py, || self::tokens(tokens))?;
        self.with(py, |inner| inner.longest_prefix(&tokens))
    }

    fn serve(&self, py: Python<'_>, shards: Py<PyAny>) -> PyResult<()> {
        let inner = self.take()?;
        interrupt::run_here(py, self.group.get()?, || inner.serve(&mut Callbacks(shards, None)))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(inner) = self.inner.take()? else { return Ok(()) };
        interrupt::run_here(py, self.group.get()?, || inner.close())
    }
}
