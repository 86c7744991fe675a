//! Numbers and names that come from Python.

use crate::error::invalid;
use allrail::{Algorithm, Compression};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use std::time::Duration;

/// A rank, count, tag or id. A value out of range raises `InvalidError`, not `OverflowError`.
#[derive(Clone, Copy)]
pub struct Unsigned(pub u64);

impl Unsigned {
    /// As a rank or a count.
    pub fn size(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

impl FromPyObject<'_, '_> for Unsigned {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object.extract().map(Self).map_err(|error: PyErr| {
            if error.is_instance_of::<PyOverflowError>(object.py()) {
                invalid(format!("expected a number from 0 to 2**64 - 1, but got {}", *object))
            } else {
                error
            }
        })
    }
}

/// `numbers` as ranks or counts.
pub fn sizes(numbers: Vec<Unsigned>) -> Vec<usize> {
    numbers.into_iter().map(Unsigned::size).collect()
}

/// Converts seconds to a timeout. Infinity becomes the longest timeout that allrail allows.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Ok(time.min(allrail_settings::LONGEST_TIMEOUT))
    } else {
        Err(invalid(format!("{seconds} seconds is no length of time")))
    }
}

/// The algorithm called `name`.
pub fn algorithm(name: &str) -> PyResult<Algorithm> {
    name.parse().map_err(|expected| invalid(format!("the algorithm is {name:?}: {expected}")))
}

/// The compression called `name`, if there is a name.
pub fn compression(name: Option<&str>) -> PyResult<Compression> {
    let Some(name) = name else { return Ok(Compression::None) };
    allrail_types::parse_name(name, Compression::ALL)
        .map_err(|expected| invalid(format!("the compression is {name:?}: {expected}")))
}
