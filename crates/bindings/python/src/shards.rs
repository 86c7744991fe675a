//! Moves a store's shards to and from Python's buffers and callbacks.

use crate::buffer::{Buffer, Owner, View};
use crate::error::{invalid, to_exception};
use crate::interrupt;
use allrail::{Error, ErrorKind, Key};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use std::io::{self, Read, Write};

/// Signal handlers run between chunks of this size.
const CHUNK_BYTES: usize = 64 << 20;

/// The buffers that make up a shard, one after another.
pub struct ShardBuffers(Vec<(View, Owner)>);

impl ShardBuffers {
    pub fn of(objects: &[Bound<'_, PyAny>], is_output: bool) -> PyResult<Self> {
        let part = |(index, object): (usize, &Bound<'_, PyAny>)| {
            let buffer = Buffer::of(object);
            let buffer = buffer
                .map_err(|refusal| refusal.raise(object.py(), format_args!("buffer {index}")))?;
            if is_output && !buffer.writable {
                return Err(invalid(format!("buffer {index} is read-only")));
            }
            // SAFETY: the view is kept with its owner, and is written only if the buffer is
            // writable. The views are used as bytes, and one at a time.
            Ok((unsafe { buffer.view() }, buffer.owner))
        };
        objects.iter().enumerate().map(part).collect::<PyResult<_>>().map(Self)
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(|(view, _)| AsRef::<[u8]>::as_ref(view).len() as u64).sum()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let chunks =
            self.0.iter().flat_map(|(view, _)| AsRef::<[u8]>::as_ref(view).chunks(CHUNK_BYTES));
        chunks
            .into_iter()
            .try_for_each(|chunk| check_interrupt(chunk).and_then(|()| out.write_all(chunk)))
    }

    pub fn fill(&mut self, shard: &mut allrail::Shard) -> io::Result<()> {
        let chunks = self
            .0
            .iter_mut()
            .flat_map(|(view, _)| AsMut::<[u8]>::as_mut(view).chunks_mut(CHUNK_BYTES));
        chunks
            .into_iter()
            .try_for_each(|chunk| check_interrupt(chunk).and_then(|()| shard.read_exact(chunk)))
    }
}

fn check_interrupt(chunk: &[u8]) -> io::Result<()> {
    let is_long = chunk.len() == CHUNK_BYTES;
    if is_long { allrail_actor::interrupted().map_err(io::Error::other) } else { Ok(()) }
}

/// This rank's part of a record. Every byte is verified by its checksum before it is returned.
#[pyclass(module = "allrail._native")]
pub struct Shard {
    inner: allrail::Shard,
    /// How many bytes it has in all.
    #[pyo3(get)]
    length: u64,
    left: u64,
}

impl Shard {
    pub fn new(inner: allrail::Shard) -> Self {
        Self { length: inner.length(), left: inner.length(), inner }
    }
}

#[pymethods]
impl Shard {
    /// Returns the bytes that have not been read yet.
    pub fn read<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = PyBytes::new_with(py, self.left as usize, |room| {
            let mut chunks = room.chunks_mut(CHUNK_BYTES);
            let fill = |chunk: &mut [u8]| {
                check_interrupt(chunk).and_then(|()| self.inner.read_exact(chunk))
            };
            py.detach(|| chunks.try_for_each(fill)).map_err(unreadable)
        })?;
        self.left = 0;
        Ok(bytes)
    }

    /// Fills the buffers with the next bytes.
    #[pyo3(signature = (*buffers))]
    fn read_into(&mut self, py: Python<'_>, buffers: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        let mut parts = ShardBuffers::of(&buffers, true)?;
        let left = self.left;
        let short =
            || invalid(format!("{left} bytes are left, but the buffers have {}", parts.length()));
        let left = left.checked_sub(parts.length()).ok_or_else(short)?;
        py.detach(|| parts.fill(&mut self.inner)).map_err(unreadable)?;
        self.left = left;
        Ok(())
    }
}

fn unreadable(cause: io::Error) -> PyErr {
    to_exception(Error::new(ErrorKind::Storage, format!("the shard cannot be read: {cause}")))
}

/// A name, or a tuple of tokens.
pub fn key_object(py: Python<'_>, key: &Key) -> PyResult<Py<PyAny>> {
    match key {
        Key::Name(name) => name.into_py_any(py),
        Key::Tokens(tokens) => PyTuple::new(py, tokens)?.into_py_any(py),
        _ => Ok(py.None()),
    }
}

/// Runs Python code for a store. An exception fails the call, and an interruption ends the job.
pub fn call_back<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> io::Result<T> {
    Python::attach(|py| {
        work(py).map_err(|exception| match exception.is_instance_of::<PyException>(py) {
            true => io::Error::other(exception.to_string()),
            false => io::Error::other(interrupt::catch(py, exception)),
        })
    })
}

/// A Python `allrail.Shards` object, and the buffers that it has supplied for the current put.
pub struct Callbacks(pub Py<PyAny>, pub Option<ShardBuffers>);

impl allrail::Shards for Callbacks {
    fn length(&mut self, key: &Key) -> io::Result<u64> {
        let parts = call_back(|py| {
            let buffers = self.0.bind(py).call_method1("supply", (key_object(py, key)?,))?;
            let is_list = buffers.is_instance_of::<PyTuple>()
                || buffers.is_instance_of::<pyo3::types::PyList>();
            ShardBuffers::of(&if is_list { buffers.extract()? } else { vec![buffers] }, false)
        })?;
        Ok(self.1.insert(parts).length())
    }

    fn supply(&mut self, _: &Key, out: &mut dyn Write) -> io::Result<()> {
        self.1.take().map_or(Ok(()), |parts| parts.write(out))
    }

    fn receive(&mut self, key: &Key, shard: allrail::Shard) -> io::Result<()> {
        call_back(|py| {
            self.0.call_method1(py, "receive", (key_object(py, key)?, Shard::new(shard))).map(drop)
        })
    }

    fn truncated_length(&mut self, key: &Key, shorter: &Key, length: u64) -> io::Result<u64> {
        call_back(|py| {
            let arguments = (key_object(py, key)?, key_object(py, shorter)?, length);
            self.0.call_method1(py, "truncated_length", arguments)?.extract(py)
        })
    }

    fn failed(&mut self, key: &Key, error: &Error) {
        self.1 = None;
        let _ = call_back(|py| {
            let told = self.0.call_method1(
                py,
                "failed",
                (key_object(py, key)?, to_exception(error.clone())),
            );
            told.map(drop).or_else(|exception| match exception.is_instance_of::<PyException>(py) {
                true => {
                    exception.write_unraisable(py, None);
                    Ok(())
                }
                false => Err(exception),
            })
        });
    }
}
